"""Compiles one component: races the methods that suit it, and keeps the cheapest circuit."""

from __future__ import annotations

from functools import cached_property

from kcompile.backends import orders
from kcompile.backends.builder import FALSE
from kcompile.backends.component import Component, scope
from kcompile.backends.counting import as_linear, count
from kcompile.backends.elimination import eliminate
from kcompile.backends.preprocess import unsatisfiable
from kcompile.backends.search import Index, search
from kcompile.backends.work import Built, Entrant, Race
from kcompile.budget import Budget
from kcompile.cnf.model import Clause, Path
from kcompile.passes import shrink
from kcompile_runtime.ir.circuit import Circuit

_HEAD_START_PER_LITERAL = 60
_MOST_SEARCH_LITERALS = 200_000


class Strategies:
    def __init__(self, component: Component, budget: Budget) -> None:
        self.component = component
        self.budget = budget
        self.count = len(component.sizes)
        self.literals = sum(len(scope(each)) for each in component.constraints)

    @cached_property
    def scopes(self) -> list[list[int]]:
        return orders.local_scopes(self.component)

    @cached_property
    def min_fill(self) -> list[int]:
        return orders.min_fill(self.scopes, range(self.count), self.budget)

    @cached_property
    def index(self) -> Index:
        return Index(self.component)

    def frontier(self, start: int, greedy: bool) -> list[int]:
        order = orders.frontier(self.count, self.scopes, start, self.budget, greedy=greedy)
        return orders.with_pendants_last(order, self.component)

    def entrants(self) -> list[Entrant]:
        c, n = self.component, self.count
        first = c.constraints[0]
        late = _HEAD_START_PER_LITERAL * self.literals
        if len(c.constraints) == 1 and not c.existential and not isinstance(first, Path):
            linear = as_linear(first, c.sizes) if isinstance(first, Clause) else first
            return [
                Entrant(lambda: count(c, linear)),
                Entrant(lambda: eliminate(c, range(n)), late),
            ]
        starts = [
            lambda: eliminate(c, self.min_fill),
            lambda: eliminate(c, self.frontier(self.scopes[0][0], True)),
            lambda: eliminate(c, self.frontier(self.scopes[0][0], False)),
            lambda: eliminate(c, range(n)),
        ]
        if not any(isinstance(each, Path) for each in c.constraints):
            starts.append(lambda: search(self.index, [0.0] * n))
        return [Entrant(start, late * (at > 0)) for at, start in enumerate(starts)]


def compile_component(
    component: Component, most_work: float, polish: int, share: float, budget: Budget
) -> Circuit | None:
    race = Race(Strategies(component, budget).entrants(), budget)
    first = race.next_finished(most_work, share=share)
    if first is None:
        return None
    if first[1][1] == FALSE:
        raise unsatisfiable()
    finished: list[Built] = [first[1]]
    limits = race.work + polish, race.clock + polish
    while other := race.next_finished(*limits):
        finished.append(other[1])
    return min((shrink(*each, budget) for each in finished), key=lambda circuit: circuit.edges)
