"""A SAT solver over a program's clauses, in which each hard rule can be switched on or off."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses

_CONFLICTS_PER_CHECK = 2000


class RuleSolver:
    """`check` is called often during a search, and stops it by raising."""

    def __init__(self, clauses: Clauses, check: Callable[[], None] = lambda: None) -> None:
        from pysat.solvers import Solver

        self.variables = clauses.variables
        self.rules: list[int] = np.unique(clauses.owners[clauses.owners != STRUCTURAL]).tolist()
        """The hard rules that have clauses. The others always hold."""
        self._check = check
        self._solver = Solver(name="glucose4")
        for clause, owner in zip(clauses.as_lists(), clauses.owners.tolist(), strict=True):
            if owner != STRUCTURAL:
                clause.append(-self.switch(owner))
            self._solver.add_clause(clause)

    def switch(self, rule: int) -> int:
        """The literal that puts a rule in force."""
        return self.variables + 1 + rule

    def solve(self, rules: Iterable[int], literals: Sequence[int] = ()) -> bool:
        """Whether these rules and literals can all hold."""
        assumptions = [*map(self.switch, rules), *literals]
        while True:
            self._check()
            self._solver.conf_budget(_CONFLICTS_PER_CHECK)
            answer: bool | None = self._solver.solve_limited(assumptions)
            if answer is not None:
                return answer

    def conflict(self, literals: Sequence[int] = ()) -> list[int]:
        """Rules that cannot all hold with the literals, though any fewer can. Empty if all can."""
        if self.solve(self.rules, literals):
            return []
        needed: list[int] = []
        candidates = self._blamed(self.rules)
        while candidates:
            rule = candidates.pop()
            if self.solve([*needed, *candidates], literals):
                needed.append(rule)
            else:
                candidates = self._blamed(candidates)
        return sorted(needed)

    def _blamed(self, rules: Sequence[int]) -> list[int]:
        core = set(self._solver.get_core() or ())
        return [rule for rule in rules if self.switch(rule) in core]
