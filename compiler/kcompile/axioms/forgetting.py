"""Removing variables from clauses by resolution, so that what they entail of the rest stays."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable

Clause = frozenset[int]

_SPARE_CLAUSES = 64
_SPARE_PAIRS = 100_000
_ANY_SUBSUMER = 200


def eliminate(clauses: Iterable[Clause], kept: int, check: Callable[[], None]) -> list[Clause]:
    """Clauses with the same models over the variables 1 to `kept`, the others being free to choose.

    A variable whose removal would multiply the clauses stays.
    """
    store = _Store(check)
    for clause in clauses:
        store.add(clause)
    variables = {abs(literal) for literal in store.containing if abs(literal) > kept}
    queue = sorted((store.growth(variable), variable) for variable in variables)
    while queue:
        growth, variable = heapq.heappop(queue)
        if variable not in variables or growth != store.growth(variable):
            continue
        positive, negative = store.containing[variable], store.containing[-variable]
        old = sorted(positive | negative, key=sorted) if growth <= _SPARE_PAIRS else []
        if not old or (growth > _SPARE_CLAUSES and any(len(clause) > 2 for clause in old)):
            continue
        variables.remove(variable)
        new = [(a | b) - {variable, -variable} for a in positive for b in negative]
        for clause in old:
            store.remove(clause)
        for clause in sorted(new, key=lambda literals: (len(literals), sorted(literals))):
            store.add(clause)
        for other in {abs(literal) for clause in old for literal in clause} & variables:
            heapq.heappush(queue, (store.growth(other), other))
    left = sorted(store.clauses, key=lambda literals: (len(literals), sorted(literals)))
    store = _Store(check)
    for clause in left:
        store.add(clause)
    return [clause for clause in left if clause in store.clauses]


class _Store:
    def __init__(self, check: Callable[[], None]) -> None:
        self.check = check
        self.clauses: set[Clause] = set()
        self.containing: defaultdict[int, set[Clause]] = defaultdict(set)

    def growth(self, variable: int) -> int:
        positive, negative = len(self.containing[variable]), len(self.containing[-variable])
        return positive * negative - positive - negative

    def add(self, clause: Clause) -> None:
        """Keep the clause, unless it always holds or a quick look finds one that implies it."""
        self.check()
        if any(-literal in clause or frozenset({literal}) in self.clauses for literal in clause):
            return
        if len(clause) > 2:
            lists = (self.containing[literal] for literal in clause)
            if any(
                subsumer <= clause for few in lists if len(few) < _ANY_SUBSUMER for subsumer in few
            ):
                return
        self.clauses.add(clause)
        for literal in clause:
            self.containing[literal].add(clause)

    def remove(self, clause: Clause) -> None:
        self.clauses.remove(clause)
        for literal in clause:
            self.containing[literal].remove(clause)
