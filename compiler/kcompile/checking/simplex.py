"""Whether bounds on linear sums can all hold, in exact arithmetic.

This is the simplex method in the form that Dutertre and de Moura (2006) gave it for SMT solvers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

Number = int | Fraction
Value = tuple[Number, Number]
"""`(a, b)` is a + b δ for an infinitesimal δ, so that `x < 3` is `x <= (3, -1)`."""


class Bound(NamedTuple):
    """`reason` is the caller's name for it."""

    unknown: int
    is_upper: bool
    value: Value
    reason: int


class Simplex:
    """Keeps a point between questions, so that one like the last is quickly answered.

    Each *basic* unknown has a row, which gives it as a sum of those that are not basic.
    """

    def __init__(self, unknowns: int, check: Callable[[], None]) -> None:
        self.point: list[Value] = [(0, 0)] * unknowns
        self._check = check
        self._rows: dict[int, dict[int, Number]] = {}
        self._readers: dict[int, set[int]] = defaultdict(set)

    def define(self, coefficients: Mapping[int, Number]) -> int:
        """A new unknown that equals a sum of the first ones. Call it before any question."""
        unknown = len(self.point)
        self.point.append((0, 0))
        self._rows[unknown] = dict(coefficients)
        for other in coefficients:
            self._readers[other].add(unknown)
        return unknown

    def conflict(self, bounds: Iterable[Bound]) -> list[int]:
        """The reasons of some bounds that cannot all hold. Empty if `point` now meets them all."""
        lower: dict[int, Bound] = {}
        upper: dict[int, Bound] = {}
        for bound in bounds:
            side = upper if bound.is_upper else lower
            if bound.unknown not in side or _breaks(side[bound.unknown].value, bound):
                side[bound.unknown] = bound
        for unknown in lower.keys() & upper.keys():
            if lower[unknown].value > upper[unknown].value:
                return [lower[unknown].reason, upper[unknown].reason]

        def broken(unknown: int) -> Bound | None:
            own = lower.get(unknown), upper.get(unknown)
            return next((end for end in own if end and _breaks(self.point[unknown], end)), None)

        def stop(unknown: int, upwards: bool) -> Bound | None:
            end = (upper if upwards else lower).get(unknown)
            return end if end and end.value == self.point[unknown] else None

        suspects = lower.keys() | upper.keys()
        for unknown in suspects - self._rows.keys():
            if target := broken(unknown):
                self._move(unknown, _plus(target.value, self.point[unknown], -1))
        # Sparse pivots come first. Then Bland's rule, the least index, makes sure of an end.
        sparse_pivots = len(self.point)
        pending = sorted(suspects, reverse=True)
        while pending:
            basic = pending.pop()
            if not (target := broken(basic)):
                continue
            self._check()
            row = self._rows[basic]
            stops = {other: stop(other, (row[other] > 0) != target.is_upper) for other in row}
            free = [other for other, end in stops.items() if not end]
            if not free:
                return [target.reason, *(end.reason for end in stops.values() if end)]
            sparse_pivots -= 1
            entering = min(free, key=self._density) if sparse_pivots > 0 else min(free)
            gap = _plus(target.value, self.point[basic], -1)
            self._move(entering, _plus((0, 0), gap, Fraction(1) / row[entering]))
            pending += [entering, *self._readers[entering]]
            self._pivot(basic, entering)
            if sparse_pivots <= 1:
                pending = sorted(set(pending), reverse=True)
        return []

    def _density(self, unknown: int) -> tuple[int, int]:
        return len(self._readers[unknown]), unknown

    def _move(self, unknown: int, step: Value) -> None:
        point = self.point
        point[unknown] = _plus(point[unknown], step, 1)
        for basic in self._readers[unknown]:
            point[basic] = _plus(point[basic], step, self._rows[basic][unknown])

    def _pivot(self, leaving: int, entering: int) -> None:
        row = self._rows.pop(leaving)
        for other in row:
            self._readers[other].discard(leaving)
        scale = Fraction(-1) / row.pop(entering)
        solved = {other: factor * scale for other, factor in row.items()} | {leaving: -scale}
        self._rows[entering] = {entering: 1}
        for basic in [*self._readers.pop(entering), entering]:
            self._check()
            target = self._rows[basic]
            weight = target.pop(entering)
            for other, factor in solved.items():
                if total := target.get(other, 0) + weight * factor:
                    target[other] = total
                    self._readers[other].add(basic)
                else:
                    del target[other]
                    self._readers[other].discard(basic)


def _breaks(value: Value, bound: Bound) -> bool:
    return value > bound.value if bound.is_upper else value < bound.value


def _plus(value: Value, other: Value, factor: Number) -> Value:
    return value[0] + factor * other[0], value[1] + factor * other[1]
