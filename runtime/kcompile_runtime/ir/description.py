"""How compiled rules look in a terminal and in a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from kcompile_runtime.errors import many, printable
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.ontology_facts import own_facts
from kcompile_runtime.ir.program import Rule
from kcompile_runtime.ir.symbols import Variable

_MOST_ROWS = 12
_WIDEST_CELL = 80


def as_text(compiled: Compiled, weights: Sequence[float]) -> str:
    rows = _rows(compiled, weights)
    width = max((len(label) for label, _ in rows), default=0)
    lines = "".join(f"\n  {label:{width}}  {text}".rstrip() for label, text in rows)
    return f"Rules({_headline(compiled)}{lines}\n)"


def as_html(compiled: Compiled, weights: Sequence[float]) -> str:
    cell = '<td style="text-align: left"><code>{}</code></td>'
    rows = "".join(
        f"<tr>{cell.format(escape(label))}{cell.format(escape(text))}</tr>"
        for label, text in _rows(compiled, weights)
    )
    return f"<table><caption>Rules: {_headline(compiled)}</caption>{rows}</table>"


def _headline(compiled: Compiled) -> str:
    if not compiled.circuits:
        return "no circuit"
    form = "exact" if compiled.exact else f"split into {len(compiled.circuits)} circuits"
    return f"{form}, {many(compiled.edges, 'edge')}"


def _rows(compiled: Compiled, weights: Sequence[float]) -> list[tuple[str, str]]:
    program, remaining = compiled.program, iter(weights)
    variables = [
        (f"{variable.role} {variable.name}", _type(variable))
        for variable in program.variables.values()
    ]
    facts = [(f"fact {fact.name}", many(fact.size, "tuple")) for fact in own_facts(program)]
    rules = [(_heading(rule, remaining), rule.text) for rule in program.rules]
    rows = []
    for section, noun in ((variables, "variables"), (facts, "facts"), (rules, "rules")):
        rows += [(one_line(label), one_line(text)) for label, text in section[:_MOST_ROWS]]
        if len(section) > _MOST_ROWS:
            rows.append(("…", f"and {len(section) - _MOST_ROWS:,} more {noun}"))
    return rows


def _heading(rule: Rule, weights: Iterator[float]) -> str:
    name = "" if rule.name == rule.text else f" {rule.name}"
    return f"rule{name}" + ("" if rule.weight is None else f" weight {next(weights):g}")


def _type(variable: Variable) -> str:
    axes = ", ".join(axis.name if axis.size is None else str(axis.size) for axis in variable.axes)
    values = variable.domain.name if variable.domain else str(variable.kind)
    return f"[{axes}] of {values}" if axes else values


def one_line(text: str, width: int = _WIDEST_CELL) -> str:
    """Users' text without line breaks or control characters, cut to a width."""
    text = printable(" ".join(text.split())[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"
