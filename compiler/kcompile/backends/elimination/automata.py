"""Sums and paths as automata that read their variables one at a time, in any order."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Protocol

from kcompile.backends.prepare.sum_bounds import IS_FALSE, IS_TRUE, span_of, weights_of
from kcompile.cnf.constraints import Linear, Path

_OUTSIDE = -1
_FULL = -2
_COMPLETE = "complete"


class Reader(Protocol):
    """Decides a constraint, its `result` aside, by the time it has read all its `variables`."""

    variables: list[int]
    start: Any
    most_states: int

    def read(self, step: int, state: Any) -> tuple[int, Iterable[tuple[int, Any]]]:
        """The mask of values that make it hold, and each mask that leads on, with its next state.

        Any other value breaks it.
        """


class SumReader:
    """The state is the sum so far."""

    def __init__(self, linear: Linear, domains: Sequence[int], position: Sequence[int]) -> None:
        terms = sorted(linear.terms, key=lambda term: position[term[0]])
        self.variables = [variable for variable, _ in terms]
        self.start = 0
        self._low, self._high = linear.low, linear.high
        self._weights = [weights_of(table) for _, table in terms]
        spans = list(map(span_of, self._weights, map(domains.__getitem__, self.variables)))[::-1]
        self._least_from = [0, *accumulate(least for least, _ in spans)][::-1]
        self._most_from = [0, *accumulate(most for _, most in spans)][::-1]
        self.most_states = max(linear.high - self._least_from[0], 0) + 1

    def read(self, step: int, state: int) -> tuple[int, Iterable[tuple[int, int]]]:
        weights = self._weights[step]
        values, mask = weights.values, weights.mask
        low, high = self._low - state, self._high - state
        least, most = self._least_from[step + 1], self._most_from[step + 1]
        first, last = bisect_left(values, low - most), bisect_right(values, high - least)
        holding = weights.between(low - least, high - most)
        undecided: Sequence[int] = range(first, last)
        if holding:
            below, above = bisect_left(values, low - least), bisect_right(values, high - most)
            undecided = [*range(first, below), *range(above, last)]
        return holding, ((mask(index), state + values[index]) for index in undecided)


def links_of(path: Path, domains: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """Each variable that can be true, with the nodes it touches: an edge's two, or a mark's one."""
    edges = zip(path.used, path.edges, strict=True)
    marks = [(variable, (node,)) for node, variable in enumerate(path.marked)]
    links = [(variable, ends) for variable, ends in (*marks, *edges) if domains[variable] & IS_TRUE]
    # A reader needs something to read.
    return links or [*marks[:1]]


class PathReader:
    """The frontier method. A mark counts as an edge from its node to the outside.

    The frontier is the nodes with some of their variables read and some unread. The state gives
    each a mate: itself if no used edge touches it, `_FULL` if two do, and otherwise the far end of
    its fragment of the path.
    """

    most_states = 2**32

    def __init__(self, path: Path, domains: Sequence[int], position: Sequence[int]) -> None:
        links = sorted(links_of(path, domains), key=lambda link: position[link[0]])
        self.variables = [variable for variable, _ in links]
        self.start: tuple[int, ...] = ()
        self._ends = [ends for _, ends in links]
        last_step = {node: step for step, ends in enumerate(self._ends) for node in ends}
        self._leaving = [
            [node for node in dict.fromkeys(ends) if last_step[node] == step]
            for step, ends in enumerate(self._ends)
        ]
        self._frontiers: list[list[int]] = [[]]

    def read(self, step: int, state: Any) -> tuple[int, list[tuple[int, Any]]]:
        is_last = step + 1 == len(self.variables)
        if state is _COMPLETE:
            return (IS_FALSE, []) if is_last else (0, [(IS_FALSE, _COMPLETE)])
        ends = self._ends[step]
        mates = dict(zip(self._frontier(step), state, strict=True))
        for node in ends:
            mates.setdefault(node, node)
        skipped = self._leave(step, mates.copy())
        joined = _join(mates, *ends)
        if is_last:
            return IS_TRUE if joined is _COMPLETE else 0, []
        taken = self._leave(step, joined) if isinstance(joined, dict) else joined
        moves = ((IS_FALSE, skipped), (IS_TRUE, taken))
        return 0, [move for move in moves if move[1] is not None]

    def _frontier(self, step: int) -> list[int]:
        # Made on demand: in a bad order, all the frontiers together are quadratic.
        while len(self._frontiers) <= step:
            done = len(self._frontiers) - 1
            nodes = dict.fromkeys([*self._frontiers[done], *self._ends[done]])
            self._frontiers.append([node for node in nodes if node not in self._leaving[done]])
        return self._frontiers[step]

    def _leave(self, step: int, mates: dict[int, int]) -> tuple[int, ...] | None:
        """The next state, unless a fragment ends at a node that nothing more can touch."""
        for node in self._leaving[step]:
            if mates.pop(node) not in (node, _FULL):
                return None
        return tuple(mates.values())


def _join(mates: dict[int, int], one: int, other: int = _OUTSIDE) -> dict[int, int] | str | None:
    """The mates once an edge is used, `_COMPLETE` if it finishes the path, or None if it cannot."""
    far, other_far = mates[one], mates.get(other, _OUTSIDE)
    if _FULL in (far, other_far) or one in (other, other_far):
        return None
    if other == _OUTSIDE and list(mates.values()).count(_OUTSIDE) == 2:
        return None
    mates[one] = _FULL
    if other != _OUTSIDE:
        mates[other] = _FULL
    if far == other_far == _OUTSIDE:
        return _COMPLETE if all(mate in (node, _FULL) for node, mate in mates.items()) else None
    if far != _OUTSIDE:
        mates[far] = other_far
    if other_far != _OUTSIDE:
        mates[other_far] = far
    return mates


def reader_of(constraint: Linear | Path, domains: Sequence[int], position: Sequence[int]) -> Reader:
    if isinstance(constraint, Linear):
        return SumReader(constraint, domains, position)
    return PathReader(constraint, domains, position)
