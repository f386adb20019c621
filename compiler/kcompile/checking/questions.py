"""The SAT questions of `check`, about rules that are known to be satisfiable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kcompile.checking.linear_rules import LinearTheory
from kcompile.support.budget import Budget
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.solvers.sat import RuleSolver, Undecided, holding, truths_of

_PATIENCE = 10
"""How many of the solver's pauses a question may take before the others have had their turn."""


class Questions(RuleSolver):
    """`impossible` and `redundant` grow as answers come in, so they outlive a spent budget."""

    def __init__(self, clauses: Clauses, budget: Budget, arithmetic: LinearTheory | None) -> None:
        super().__init__(clauses, budget.check)
        self._arithmetic = arithmetic
        if arithmetic:
            self.solver.append_formula(arithmetic.axioms)
        self.impossible: list[int] = []
        """Literals that no model has."""
        self.redundant: dict[int, list[int]] = {}
        """Rules that can all go together, each with rules that imply it."""
        self._budget = budget
        self._unseen = np.zeros(0, np.int64)
        self._seen: set[int] = set()
        self._last_variable = self.switch(max(self.rules, default=0))
        self._clauses: dict[int, list[list[int]]] = defaultdict(list)
        for clause, owner in zip(clauses.as_lists(), clauses.owners.tolist(), strict=True):
            self._clauses[owner].append(clause)
        self._in_force = dict.fromkeys(self.rules)

    def solve(self, rules: Iterable[int], literals: Sequence[int] = ()) -> bool:
        """A model counts only if some reals fit its inequalities."""
        if not self._arithmetic:
            return super().solve(rules, literals)
        rules = list(rules)
        while True:
            self.solver.set_phases(self._arithmetic.phases())
            if not super().solve(rules, literals):
                return False
            if not (clause := self._arithmetic.refutation(self.solver.get_model())):
                return True
            self.solver.add_clause(clause)

    def ask(
        self, question: Callable[[int], None], subjects: Sequence[int], patient: bool
    ) -> list[int]:
        """Put a question about each subject. Unless `patient`, hard ones are given back."""
        postponed = []
        self.pauses = None if patient else _PATIENCE
        for done, subject in enumerate(subjects):
            self._budget.fraction = done / len(subjects)
            try:
                question(subject)
            except Undecided:
                postponed.append(subject)
        self.pauses = None
        return postponed

    def watch(self, literals: Ints) -> None:
        """Say which literals `can_occur` will be asked about. One model settles many of them."""
        self._unseen = literals

    def can_occur(self, literal: int) -> None:
        if literal in self._seen:
            return
        self.solver.set_phases(self._unseen.tolist())
        if not self.solve(self._in_force, [literal]):
            self.impossible.append(literal)
            self._unseen = self._unseen[self._unseen != literal]
            return
        truths = truths_of(self.solver.get_model(), self.variables)
        holds = holding(self._unseen, truths)
        self._seen.update(self._unseen[holds].tolist())
        self._unseen = self._unseen[~holds]

    def is_needed(self, rule: int) -> None:
        others = [other for other in self._in_force if other != rule]
        broken = self._breaking(self._clauses[rule])
        if not self.solve(others, broken):
            self.redundant[rule] = self.minimal(self.blamed(others), broken)
            del self._in_force[rule]

    def always_hold(self, literals: Sequence[int], consequences: Iterable[int]) -> bool:
        """Whether these literals alone make every hard rule and the consequences hold."""
        clauses = [clause for rule in self.rules for clause in self._clauses[rule]]
        return not self.solve((), [*literals, *self._breaking([*clauses, *zip(consequences)])])

    def _breaking(self, clauses: Sequence[Sequence[int]]) -> list[int]:
        """Assumptions under which one of the clauses is false."""
        if len(clauses) == 1:
            return [-literal for literal in clauses[0]]
        some, *each = range(self._last_variable + 1, self._last_variable + len(clauses) + 2)
        self._last_variable += len(clauses) + 1
        self.solver.add_clause([-some, *each])
        for false, clause in zip(each, clauses, strict=True):
            for literal in clause:
                self.solver.add_clause([-false, -literal])
        return [some]
