"""Telling the facts that store an ontology or a recursion from those that a user declared."""

from __future__ import annotations

from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Fact

PREFIX = "ontology "
"""Starts the name of each fact that stores an ontology. No declared name holds a space."""
LEFT_OUT = PREFIX + "left out"
CALLS_PREFIX = "calls of "
"""Starts the name of each fact that lists the calls of a recursive define."""


def own_facts(program: Program) -> list[Fact]:
    """The facts that a user can name, without those that the compiler made."""
    made = (PREFIX, CALLS_PREFIX)
    return [fact for fact in program.facts.values() if not fact.name.startswith(made)]


def left_out(program: Program) -> dict[str, int]:
    """How many axioms of each kind the rules do not express in full."""
    fact = program.facts.get(LEFT_OUT)
    if fact is None or len(fact.domains) != 2:
        return {}
    return {fact.domains[0].label(kind): count for kind, count in fact.rows.tolist()}
