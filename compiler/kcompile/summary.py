"""Describing compiled rules, for people and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from kcompile_runtime.errors import Span, listing, many, printable
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.description import axes_text, mode_text, size_text, type_text, weight_text
from kcompile_runtime.ir.ontology_facts import left_out, own_facts
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.symbols import Kind, Role, Variable

_LONGEST_SHOWN = 10**24
# Python's own JSON reader refuses a longer integer.
_LONGEST_JSON_NUMBER = 10**4300
_LINE_WIDTH = 160


class Summary(NamedTuple):
    """What takes time to find, or is not in the compiled file."""

    model_count: int | None
    notes: Sequence[str]


def summarize(compiled: Compiled, notes: Sequence[str] = ()) -> Summary:
    countable = compiled.exact and not compiled.program.hard_rules_over_reals()
    return Summary(compiled.model_count() if countable else None, notes)


def why_no_circuit(program: Program) -> str | None:
    """The reason that the program cannot have a circuit, if there is one."""
    if all(variable.kind is Kind.REAL for variable in program.variables.values()):
        return "all variables are real" if program.variables else "there are only facts"
    return None


def summary_lines(compiled: Compiled, summary: Summary, with_circuit: bool = True) -> list[str]:
    program, count = compiled.program, summary.model_count
    outputs, columns = listing(map(_declared, program.with_role(Role.OUTPUT))), _columns(program)
    facts = own_facts(program)
    dropped = [f"{kind} ({axioms:,})" for kind, axioms in left_out(program).items()]
    entries = [
        ("columns", f"{columns:,}" if columns else ""),
        ("outputs", outputs),
        ("givens", listing(map(_declared, program.with_role(Role.GIVEN)))),
        ("hidden", listing(map(_declared, program.with_role(Role.HIDDEN)))),
        ("facts", listing(f"{fact.name} ({size_text(fact)})" for fact in facts)),
        (
            "factors",
            listing(factor.name + axes_text(factor) for factor in program.factors.values()),
        ),
        ("rules", _rule_counts(compiled)),
        ("queries", listing(program.queries)),
        ("circuit", _circuit(compiled) if with_circuit else ""),
        ("models", "" if count is None else _count(count)),
        ("left out", f"axioms by kind: {', '.join(dropped)}" if dropped else ""),
        *(("note", note) for note in summary.notes),
    ]
    return [f"  {label:9}{printable(text)}" for label, text in entries if text]


def detail_lines(program: Program, most: int | None) -> Iterator[str]:
    """The columns and the rules, at most `most` of each."""
    columns = (f"{at:<4} {name}" for at, name in enumerate(_column_names(program)))
    yield from _section("columns", columns, _columns(program) or 0, most)
    yield from _section("rules", map(_rule_line, program.rules), len(program.rules), most)


def as_json(compiled: Compiled, summary: Summary) -> str:
    program, count = compiled.program, summary.model_count
    fits = count is None or count < _LONGEST_JSON_NUMBER
    description = {
        "columns": None if _columns(program) is None else list(_column_names(program)),
        "variables": list(map(_variable_json, program.variables.values())),
        "facts": {fact.name: fact.size for fact in program.facts.values()},
        "rules": [_rule_json(rule, program) for rule in program.rules],
        "factors": {
            name: [None if size < 0 else size for size in factor.shape]
            for name, factor in program.factors.items()
        },
        "queries": {name: query.text for name, query in program.queries.items()},
        "exact": compiled.exact or bool(compiled.long_sum),
        "circuits": len(compiled.circuits),
        "edges": compiled.edges,
        "model_count": count if fits else str(Decimal(count or 0)),
        "left_out": left_out(program),
        "notes": list(summary.notes),
    }
    return json.dumps(description, indent=2)


def _variable_json(variable: Variable) -> dict[str, Any]:
    return {
        "name": variable.name,
        "role": str(variable.role),
        "shape": [axis.size for axis in variable.axes],
        "type": type_text(variable),
        "values": list(variable.domain.values or ()) if variable.domain else None,
    }


def _rule_json(rule: Rule, program: Program) -> dict[str, Any]:
    return {
        "name": rule.name,
        "weight": rule.weight,
        "numeric": program.is_numeric(rule),
        "file": rule.span.file,
        "line": rule.span.line,
        "text": rule.text,
    }


def _columns(program: Program) -> int | None:
    outputs = program.with_role(Role.OUTPUT)
    sized = all(output.sized for output in outputs)
    return sum(output.elements * output.width for output in outputs) if sized else None


def _column_names(program: Program) -> Iterator[str]:
    for output in program.with_role(Role.OUTPUT):
        yield from output.column_names()


def _declared(variable: Variable) -> str:
    name = variable.name + axes_text(variable)
    return name if variable.kind is Kind.BOOL else f"{name}: {type_text(variable)}"


def _rule_counts(compiled: Compiled) -> str:
    program = compiled.program
    soft = sum(rule.weight is not None for rule in program.rules)
    numeric = len(compiled.left_out)
    counts = {"hard": len(program.rules) - soft, "soft": soft}
    text = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"
    where = "not in the circuit" if compiled.circuits else "for NumericLoss"
    return f"{text} ({numeric:,} over reals, {where})" if numeric else text


def _circuit(compiled: Compiled) -> str:
    edges = many(compiled.edges, "edge")
    if compiled.exact:
        return f"{mode_text(compiled)}, {edges}"
    if compiled.circuits:
        return f"not exact: {mode_text(compiled)}, so probabilities are estimates; {edges}"
    if compiled.long_sum:
        return f"none is needed: {mode_text(compiled)}"
    if compiled.on_demand:
        return f"{mode_text(compiled)}, on first use"
    program = compiled.program
    reason = why_no_circuit(program) or "it was not asked for"
    logical = not all(map(program.is_numeric, program.rules))
    return f"none, because {reason}" + ("; train with FuzzyLoss" if logical else "")


def _count(count: int) -> str:
    if count < _LONGEST_SHOWN:
        return f"{count:,}"
    exponent, fraction = divmod(math.log10(count), 1)
    return f"about {10**fraction:.3f}e{exponent:.0f}"


def _rule_line(rule: Rule) -> str:
    weight = weight_text(rule.weight)
    text = "" if rule.text in ("", rule.name) else f": {rule.text}"
    return f"{Span(rule.span.file, rule.span.line)}  {rule.name}{weight}{text}"


def _section(title: str, lines: Iterable[str], total: int, most: int | None) -> Iterator[str]:
    if total:
        yield f"\n{title}"
        for line in islice(lines, most):
            yield f"  {printable(line if most is None else line[:_LINE_WIDTH])}"
    if most is not None and total > most:
        yield f"  and {total - most:,} more; --all lists them"
