"""A SAT solver over a program's clauses, in which each hard rule can be switched on or off."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses
from kcompile_runtime.ir.symbols import Ints

_CONFLICTS_PER_CHECK = 2000
_CLAUSES_PER_CHECK = 10_000


class Undecided(Exception):
    """A search took more pauses than it was allowed."""


def new_solver() -> Any:
    from pysat.solvers import Solver

    return Solver(name="glucose4")


def solve(
    solver: Any, assumptions: Sequence[int], check: Callable[[], None], pauses: int | None = None
) -> bool:
    """Whether the solver's clauses can hold. It pauses to call `check`, which may raise."""
    for _ in count() if pauses is None else range(pauses):
        check()
        solver.conf_budget(_CONFLICTS_PER_CHECK)
        # Otherwise pysat takes Ctrl-C for itself, and raises an error of its own.
        answer: bool | None = solver.solve_limited(assumptions, expect_interrupt=True)
        if answer is not None:
            return answer
    raise Undecided


def holding(literals: Ints, truths: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which literals hold, given the truth of each SAT variable."""
    return np.asarray(truths[np.abs(literals) - 1] == (literals > 0))


def truths_of(model: Sequence[int], variables: int) -> NDArray[np.bool_]:
    """A solver's model leaves out variables that it never saw. They count as false."""
    literals, truths = np.array(model, np.int64), np.zeros(variables, np.bool_)
    truths[literals[(literals > 0) & (literals <= variables)] - 1] = True
    return truths


class RuleSolver:
    def __init__(self, clauses: Clauses, check: Callable[[], None] = lambda: None) -> None:
        self.variables = clauses.variables
        self.rules: list[int] = np.unique(clauses.owners[clauses.owners != STRUCTURAL]).tolist()
        """The hard rules that have clauses. The others always hold."""
        self.pauses: int | None = None
        """How long a search may take before it raises `Undecided`."""
        self.check = check
        """Called at each pause. It may raise."""
        self.solver = new_solver()
        # At exit this runs while pysat can still free it.
        weakref.finalize(self, self.solver.delete)
        owned = zip(clauses.as_lists(), clauses.owners.tolist(), strict=True)
        for at, (clause, owner) in enumerate(owned):
            if at % _CLAUSES_PER_CHECK == 0:
                check()
            if owner != STRUCTURAL:
                clause.append(-self.switch(owner))
            self.solver.add_clause(clause)

    def switch(self, rule: int) -> int:
        """The literal that puts a rule in force."""
        return self.variables + 1 + rule

    def solve(self, rules: Iterable[int], literals: Sequence[int] = ()) -> bool:
        """Whether these rules and literals can all hold."""
        # A switch that is left open may be tried, and then a hard rule slows an easy question.
        chosen, first = set(rules), self.switch(0)
        switches = [first + rule if rule in chosen else -first - rule for rule in self.rules]
        return solve(self.solver, [*switches, *literals], self.check, self.pauses)

    def conflict(self, literals: Sequence[int] = ()) -> list[int]:
        """Rules that cannot all hold with the literals, though any fewer can. Empty if all can."""
        if self.solve(self.rules, literals):
            return []
        return self.minimal(self.blamed(self.rules), literals)

    def minimal(self, rules: Sequence[int], literals: Sequence[int]) -> list[int]:
        """Drop rules from some that refuse the literals, until none can be spared."""
        needed: list[int] = []
        candidates = list(rules)
        while candidates:
            rule = candidates.pop()
            if self.solve([*needed, *candidates], literals):
                needed.append(rule)
            else:
                candidates = self.blamed(candidates)
        return sorted(needed)

    def blamed(self, rules: Sequence[int]) -> list[int]:
        """Those of the rules that the last, failed, search depended on."""
        core = set(self.solver.get_core() or ())
        return [rule for rule in rules if self.switch(rule) in core]
