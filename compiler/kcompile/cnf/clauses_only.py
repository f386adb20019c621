"""Rules as clauses, for a solver to judge rows by. No circuit is compiled."""

from __future__ import annotations

from kcompile.cnf.encode import encode
from kcompile.cnf.plain_clauses import to_clauses
from kcompile.grounding.grounder import ground
from kcompile.support.budget import Budget
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.conditions import with_known_conditions
from kcompile_runtime.ir.program import Program


def compile_clauses(program: Program, budget: Budget | None = None) -> Compiled:
    budget = budget or Budget()
    budget.rules = program.rules
    logic, conditions = with_known_conditions(program, check=budget.check)
    encoding = encode(ground(logic, budget), budget)
    clauses = to_clauses(encoding, budget)
    return Compiled(program, (), encoding.indicator_rules, clauses, conditions)
