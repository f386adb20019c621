"""Describing compiled rules: the phrases that every summary shares, and a `Rules`' own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape

from kcompile_runtime.errors import many, printable
from kcompile_runtime.ir.compiled import Compiled, Mode
from kcompile_runtime.ir.ontology_facts import own_facts
from kcompile_runtime.ir.program import Factor, Rule
from kcompile_runtime.ir.symbols import Fact, Variable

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
    mode = mode_text(compiled)
    return f"{mode}, {many(compiled.edges, 'edge')}" if compiled.circuits else mode


def _rows(compiled: Compiled, weights: Sequence[float]) -> list[tuple[str, str]]:
    program, remaining = compiled.program, iter(weights)
    variables = [
        (f"{variable.role} {variable.name}", _type(variable))
        for variable in program.variables.values()
    ]
    facts = [(f"fact {fact.name}", size_text(fact)) for fact in own_facts(program)]
    rules = [(_heading(rule, remaining), rule.text) for rule in program.rules]
    factors = [
        (f"factor {name}{axes_text(each)}", each.text) for name, each in program.factors.items()
    ]
    queries = [(f"query {name}", query.text) for name, query in program.queries.items()]
    rows = []
    for section, noun in (
        (variables, "variables"),
        (facts, "facts"),
        (rules, "rules"),
        (queries, "queries"),
        (factors, "factors"),
    ):
        rows += [(one_line(label), one_line(text)) for label, text in section[:_MOST_ROWS]]
        if len(section) > _MOST_ROWS:
            rows.append(("…", f"and {len(section) - _MOST_ROWS:,} more {noun}"))
    return rows


def _heading(rule: Rule, weights: Iterator[float]) -> str:
    name = "" if rule.name == rule.text else f" {rule.name}"
    return f"rule{name}{weight_text(None if rule.weight is None else next(weights))}"


def _type(variable: Variable) -> str:
    values = type_text(variable)
    return f"{axes_text(variable)} of {values}" if variable.axes else values


def mode_text(compiled: Compiled) -> str:
    """Such as "exact" or "split into 3 circuits"."""
    if compiled.mode is Mode.SPLIT:
        return f"split into {len(compiled.circuits)} circuits"
    return str(compiled.mode)


def axes_text(array: Variable | Factor) -> str:
    """Such as "[9, Row]", where an unsized domain has its name; "" for a scalar."""
    pairs = zip(array.axes, array.shape, strict=True)
    sizes = (axis.name if axis and size < 0 else str(size) for axis, size in pairs)
    return f"[{', '.join(sizes)}]" if array.axes else ""


def type_text(variable: Variable) -> str:
    """The name of a choice's domain, or else "bool" or "real"."""
    return variable.domain.name if variable.domain else str(variable.kind)


def size_text(fact: Fact) -> str:
    return many(fact.size, "tuple")


def weight_text(weight: float | None) -> str:
    """What follows a rule's name: nothing for a hard rule."""
    return "" if weight is None else f" weight {weight:g}"


def one_line(text: str, width: int = _WIDEST_CELL) -> str:
    """Users' text without line breaks or control characters, cut to a width."""
    text = printable(" ".join(text.split())[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"
