"""Findings as lines of text, and as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kcompile.checking.findings import Findings, Futile, Value
from kcompile.checking.instances import Instance, quoted
from kcompile_runtime.errors import listing, many
from kcompile_runtime.ir.program import Program, Rule

_ALL_FALSE = (
    "predicting false for every bool output satisfies all the rules, so their loss alone can "
    "teach a network to do just that; train it beside a loss on labels"
)


def report_lines(file: str, program: Program, findings: Findings, most: int | None) -> list[str]:
    """For rules that do not conflict. Each section shows `most` entries and counts the rest."""
    count = many(len(program.rules), "rule")
    verdict = "no errors" if findings.satisfiable is None else "satisfiable"
    lines = [f"{file}: {count}, {verdict}"]
    sections = {
        "values that can never occur": [_never(*entry) for entry in findings.impossible.items()],
        "outputs that no rule mentions": findings.unmentioned,
        "redundant rules": [_redundant(*entry) for entry in findings.redundant.items()],
        "rules that a free hidden variable makes idle": list(map(str, findings.idle)),
        "soft rules that the hard rules decide": list(map(_futile, findings.futile)),
    }
    for title, entries in sections.items():
        if entries:
            lines += [f"{title}:", *(f"    {entry}" for entry in entries[:most])]
        if most is not None and len(entries) > most:
            lines.append(f"    and {len(entries) - most:,} more; --all lists them")
    return lines + [f"note: {note}" for note in _notes(program, findings)]


def _notes(program: Program, findings: Findings) -> list[str]:
    notes = [_ALL_FALSE] * findings.all_false
    if not program.sized:
        notes.append("a domain has no size, so what the rules imply was not checked")
    elif findings.unchecked:
        rules = listing(findings.unchecked, 3)
        notes.append(f"these rules over reals were not checked, and may conflict: {rules}")
    if findings.unfinished:
        topics = listing(findings.unfinished)
        notes.append(f"the budget ran out before these checks ended: {topics}; raise --timeout")
    return notes


def _never(name: str, values: Sequence[Value]) -> str:
    if isinstance(values[0], bool):
        return f"{name} is always {quoted(not values[0])}"
    return f"{name} is never {listing(map(quoted, values), 12)}"


def _redundant(rule: Rule, implied_by: Sequence[Rule]) -> str:
    others = listing(f"'{other.name}'" for other in implied_by)
    return f"{rule} follows from {others}" if others else f"{rule} always holds"


def _futile(futile: Futile) -> str:
    if not futile.always_broken:
        return f"{futile.rule} always holds"
    share = f" in {futile.always_broken:,} of its {futile.instances:,} instances"
    return f"{futile.rule} is always broken{share * (futile.instances > 1)}"


def instance_line(instance: Instance) -> str:
    where = ", ".join(f"{name} = {quoted(value)}" for name, value in instance.where.items())
    return f"{where}: {instance.formula}" if where else instance.formula


def as_dict(findings: Findings) -> dict[str, Any]:
    return {
        "satisfiable": findings.satisfiable,
        "conflict": list(map(_place, findings.conflict)),
        "impossible": findings.impossible,
        "unmentioned": findings.unmentioned,
        "redundant": [
            {**_place(rule), "implied_by": [other.name for other in others]}
            for rule, others in findings.redundant.items()
        ],
        "decided_soft_rules": [
            {**futile._asdict(), **_place(futile.rule)} for futile in findings.futile
        ],
        "idle": [
            {
                "rules": list(map(_place, idle.rules)),
                "when": idle.case and str(idle.case),
                "hidden": idle.hidden,
            }
            for idle in findings.idle
        ],
        "all_false": findings.all_false,
        "unchecked": list(map(_place, findings.unchecked)),
        "unfinished": findings.unfinished,
    }


def _place(rule: Rule) -> dict[str, Any]:
    return {"rule": rule.name, "file": rule.span.file, "line": rule.span.line}
