"""Compiles one component: races the attempts that suit it, and keeps the cheapest circuit."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from kcompile.backends.builder import FALSE
from kcompile.backends.component import Component
from kcompile.backends.hidden import classify
from kcompile.backends.one_hot import merge_one_hot
from kcompile.backends.preprocess import unsatisfiable
from kcompile.backends.resolution import resolve
from kcompile.backends.strategies import Strategies
from kcompile.backends.work import Built, Race, run_alone
from kcompile.budget import Budget
from kcompile.passes import shrink
from kcompile_runtime.ir.circuit import Circuit

# A GPU runs a circuit layer by layer. At this depth, that is taken to double the cost.
_DEPTH_THAT_DOUBLES = 2_000
_DEEP = 500
_SHRINK_WORK_PER_EDGE = 5


def best_circuit(
    component: Component, most_work: float, spare_work: int, share: float, budget: Budget
) -> Circuit | None:
    """None if no attempt finishes within `most_work`.

    Once one has, `spare_work` goes into looking for a smaller circuit. The component stands for
    this `share` of the stage's progress.
    """
    component = resolve(classify(component, budget), budget)
    strategies = Strategies(component, budget)
    entrants = strategies.entrants()
    if merged := merge_one_hot(component, budget):
        unmerged = entrants[0]._replace(delay=entrants[-1].delay, pace=0.2)
        entrants = [
            each._replace(start=partial(merged.restoring, each.start))
            for each in Strategies(merged.component, budget).entrants()
        ]
        entrants.append(unmerged)
    race = Race(entrants, budget)
    first = race.first_finished(most_work, share)
    if first is None:
        return None
    if first.built[1] == FALSE:
        raise unsatisfiable()
    rivals = race.others_finished(spare_work - (race.work - first.work), first.work)
    del race
    candidates = [_Candidate.of(built) for built in (first.built, *rivals)]
    depth = min(candidates, key=_Candidate.cost).depth
    if depth > _DEEP:
        shallow = run_alone(strategies.shallow(depth), 2 * first.work, budget)
        if shallow is not None:
            candidates.append(_Candidate.of(shallow))
    return _cheapest(candidates, spare_work, budget)


class _Candidate(NamedTuple):
    built: Built
    edges: int
    depth: int

    @classmethod
    def of(cls, built: Built) -> _Candidate:
        builder, root = built
        depths = [0] * (builder.leaves + len(builder.children))
        edges = 0
        for gate in builder.reachable(root):
            children = builder.children[gate - builder.leaves]
            depths[gate] = 1 + max(map(depths.__getitem__, children))
            edges += len(children)
        return cls(built, edges, depths[root] if edges else 0)

    def cost(self) -> float:
        return self.edges * (1 + self.depth / _DEPTH_THAT_DOUBLES)


def _cheapest(candidates: list[_Candidate], spare_work: int, budget: Budget) -> Circuit:
    """Shrink the cheapest, and as many of the others as have a chance and can be afforded."""
    distinct = {candidate.cost(): candidate for candidate in candidates}
    best, *others = sorted(distinct.values(), key=_Candidate.cost)
    shrunk = [shrink(best.built, budget)]
    for other in others:
        spare_work -= _SHRINK_WORK_PER_EDGE * other.edges
        if spare_work < 0 or other.cost() > 1.5 * best.cost():
            break
        shrunk.append(shrink(other.built, budget))
    if len(shrunk) > 1:
        shrunk.sort(key=lambda built: _Candidate.of(built).cost())
    builder, root = shrunk[0]
    return builder.circuit(root)
