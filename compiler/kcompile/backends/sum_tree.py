"""Compiles one linear constraint as a balanced tree of partial sums.

Take `a + b + c == 2` over bools, halved into `a` and `b + c`. Going up, the halves can reach the
sums 0 to 1 and 0 to 2. Going down, a total of 2 wants the pairs (0, 2) and (1, 1), and each wanted
sum wants pairs of its own halves. Going up again, each wanted sum gets a gate:

    two = b and c
    one = (not b and c) or (b and not c)
    root = (not a and two) or (a and one)

Under an inequality, neighbouring sums that fare alike share a gate, as one range.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from kcompile.backends.prepare.component import Component
from kcompile.backends.race import WORK_PER_YIELD, Attempt
from kcompile.circuits.builder import FEW_SETS
from kcompile.cnf.constraints import Linear
from kcompile.cnf.constraints.protocols import IS_FALSE, IS_TRUE
from kcompile.cnf.constraints.sum_bounds import Weights, span_of, weights_of
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget, batch_checked, checked

Range = tuple[int, int]
"""The start and stop of a slice of a segment's sums."""

# More would take seconds to sort, and far longer to make gates for.
_MOST_SUMS = 2**22


@dataclass
class _Segment:
    """Some adjacent terms, the sums they can reach, and the ranges that a gate is wanted for."""

    start: int
    stop: int
    halves: tuple[_Segment, _Segment] | None = None
    sums: list[int] = field(default_factory=list)
    wanted: dict[Range, list[tuple[Range, Range]]] = field(default_factory=dict)
    gates: dict[Range, int] = field(default_factory=dict)

    def range_of(self, low: int, high: int) -> Range:
        return bisect_left(self.sums, low), bisect_right(self.sums, high)


class _Summand(NamedTuple):
    """A term whose `amounts` are measured from its `origin`, up or down, and end at the cap."""

    weights: Weights
    domain: int
    origin: int
    sign: int
    amounts: list[int]

    def mask(self, start: int, stop: int, cap: int) -> int:
        """The values that give a slice of the amounts."""
        low, high = self.amounts[start], self.amounts[stop - 1]
        if high == cap:
            high = self.weights.values[-1] - self.weights.values[0]
        ends = sorted((self.origin + self.sign * low, self.origin + self.sign * high))
        return self.weights.between(*ends) & self.domain


def count(component: Component, linear: Linear, budget: Budget) -> Attempt:
    """The linear constraint is the component's only one, and no variable is existential."""
    terms, low, high, cap = _from_zero(linear, component.domains, budget)
    segments = _segments(len(terms), budget)
    work = 0
    for segment in reversed(segments):
        if segment.halves is None:
            segment.sums = terms[segment.start].amounts
            continue
        if segment is segments[0]:
            # Only the ends of its ranges are read, and all its sums would be the costliest to list.
            ends = (0, low - 1, low, high, high + 1, cap)
            segment.sums = sorted({end for end in ends if 0 <= end <= cap})
            continue
        left, right = segment.halves
        reached: set[int] = set()
        for first in left.sums:
            below_cap = right.sums[: bisect_left(right.sums, cap - first)]
            reached.update([first + second for second in below_cap])
            if len(below_cap) < len(right.sums):
                reached.add(cap)
            if len(reached) > _MOST_SUMS:
                return None
            work += 2 + len(below_cap) // 4
            if work > WORK_PER_YIELD:
                yield work, 0.0
                work = 0
        segment.sums = sorted(reached)

    top = segments[0]
    start, stop = top.range_of(low, high)
    result = IS_TRUE if linear.result is None else component.domains[linear.result]
    cases = [(IS_TRUE, (start, stop)), (IS_FALSE, (0, start)), (IS_FALSE, (stop, len(top.sums)))]
    cases = [
        (truth, (start, stop)) for truth, (start, stop) in cases if truth & result and start < stop
    ]
    top.wanted = {sums: [] for _, sums in cases}
    for done, segment in enumerate(segments):
        if segment.halves is not None:
            for sums in segment.wanted:
                segment.wanted[sums] = _products(segment, *segment.halves, sums, cap, budget)
                work += 3 + len(segment.halves[0].sums)
                if work > WORK_PER_YIELD:
                    yield work, 0.5 * done / len(segments)
                    work = 0

    builder = component.builder(budget)
    for done, segment in enumerate(reversed(segments)):
        are_few = len(segment.wanted) <= FEW_SETS
        for (start, stop), products in segment.wanted.items():
            if segment.halves is None:
                mask = terms[segment.start].mask(start, stop, cap)
                gate = builder.literal(linear.terms[segment.start][0], mask, are_few)
            else:
                left, right = segment.halves
                gate = builder.disjoin(
                    [
                        builder.product(left.gates[firsts], right.gates[seconds])
                        for firsts, seconds in products
                    ]
                )
            segment.gates[start, stop] = gate
            work += 2 + len(products)
            if work > WORK_PER_YIELD:
                yield work, 0.5 + 0.5 * done / len(segments)
                work = 0
    yield work, 1.0
    if linear.result is None:
        return builder.circuit(builder.disjoin([top.gates[sums] for _, sums in cases]))
    root = builder.disjoin(
        builder.product(builder.literal(linear.result, truth), top.gates[sums])
        for truth, sums in cases
    )
    return builder.circuit(root)


def _from_zero(
    linear: Linear, domains: tuple[int, ...], budget: Budget
) -> tuple[list[_Summand], int, int, int]:
    """The terms, with amounts from 0 up; the bounds; and a cap.

    All sums from the cap up fare alike, and count as the cap. The sum is measured from its least
    or from its most, whichever makes the cap lower.
    """
    spans = [
        span_of(weights_of(table), domains[variable])
        for variable, table in checked(linear.terms, budget)
    ]
    least, most = map(sum, zip(*spans, strict=True))
    upward = (linear.low - least, linear.high - least)
    downward = (most - linear.high, most - linear.low)

    def cap_of(bounds: tuple[int, int]) -> int:
        return max(0, bounds[1] + 1 if bounds[1] < most - least else bounds[0])

    is_upward = cap_of(upward) <= cap_of(downward)
    bounds = upward if is_upward else downward
    cap = cap_of(bounds)
    terms = []
    sign = 1 if is_upward else -1
    for (variable, table), span in checked(zip(linear.terms, spans, strict=True), budget):
        domain, origin = domains[variable], min(span) if is_upward else max(span)
        amounts = {min(cap, sign * (table[value] - origin)) for value in bits(domain)}
        terms.append(_Summand(weights_of(table), domain, origin, sign, sorted(amounts)))
    return terms, *bounds, cap


def _segments(terms: int, budget: Budget) -> list[_Segment]:
    """A balanced tree over the terms, parents first."""
    segments = [_Segment(0, terms)]
    for segment in checked(segments, budget):
        if segment.stop - segment.start > 1:
            middle = (segment.start + segment.stop) // 2
            segment.halves = (_Segment(segment.start, middle), _Segment(middle, segment.stop))
            segments.extend(segment.halves)
    return segments


def _products(
    segment: _Segment, left: _Segment, right: _Segment, sums: Range, cap: int, budget: Budget
) -> list[tuple[Range, Range]]:
    """The pairs of the halves' ranges that make up a range. They become wanted in turn."""
    low, high = segment.sums[sums[0]], segment.sums[sums[1] - 1]
    if high == cap:
        high = 2 * cap
    products = []
    start = 0
    lefts = batch_checked(left.sums, budget) if len(left.sums) > WORK_PER_YIELD else left.sums
    for seconds, firsts in groupby(right.range_of(low - first, high - first) for first in lefts):
        stop = start + len(list(firsts))
        if seconds[0] < seconds[1]:
            products.append(((start, stop), seconds))
            left.wanted[start, stop] = []
            right.wanted[seconds] = []
        start = stop
    return products
