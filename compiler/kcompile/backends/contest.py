"""Compiles one component: races the attempts that suit it, and keeps the cheapest circuit."""

from __future__ import annotations

from functools import partial

from kcompile.backends.builder import FALSE
from kcompile.backends.component import Component
from kcompile.backends.hidden import classify
from kcompile.backends.one_hot import merge_one_hot
from kcompile.backends.preprocess import unsatisfiable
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
    component = classify(component, budget)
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
    best = _cheapest([first.built, *rivals], spare_work, budget)
    if len(best.is_or) > _DEEP and _depth(best) > _DEEP:
        shallow = run_alone(strategies.shallow(), 2 * first.work, budget)
        if shallow is not None:
            best = min(best, shrink(*shallow, budget), key=_cost)
    return best


def _cheapest(candidates: list[Built], spare_work: int, budget: Budget) -> Circuit:
    """Shrink the smallest, and as many of the others as have a chance and can be afforded."""
    if len(candidates) == 1:
        return shrink(*candidates[0], budget)
    raw = [(builder.circuit(root), (builder, root)) for builder, root in candidates]
    by_cost = sorted({_cost(circuit): (circuit.edges, built) for circuit, built in raw}.items())
    (least, (_, built)), *others = by_cost
    shrunk = [shrink(*built, budget)]
    for cost, (edges, built) in others:
        spare_work -= _SHRINK_WORK_PER_EDGE * edges
        if spare_work < 0 or cost > 1.5 * least:
            break
        shrunk.append(shrink(*built, budget))
    return min(shrunk, key=_cost)


def _cost(circuit: Circuit) -> float:
    return circuit.edges * (1 + _depth(circuit) / _DEPTH_THAT_DOUBLES)


def _depth(circuit: Circuit) -> int:
    depths = [0] * circuit.leaves
    children, starts = circuit.children.tolist(), circuit.starts.tolist()
    for gate in range(len(starts) - 1):
        below = children[starts[gate] : starts[gate + 1]]
        depths.append(1 + max(map(depths.__getitem__, below), default=0))
    return depths[-1]
