"""Reasoning about the bounds of a linear sum."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from kcompile.cnf.constraints import Linear

IS_FALSE, IS_TRUE, IS_EITHER = 0b01, 0b10, 0b11
"""The domains of a bool."""

_MOST_STORED_BITS = 2**22


class Weights:
    """What one term can add: its distinct `values` in order, and the `mask` that gives each."""

    def __init__(self, table: tuple[int, ...]) -> None:
        self.values = sorted(set(table))
        below = _prefixes(table, self.values)
        self._below: Callable[[int], int] = below
        self.mask: Callable[[int], int] = lambda index: below(index + 1) ^ below(index)
        # All the masks together are quadratic in a large domain.
        if len(self.values) * len(table) <= _MOST_STORED_BITS:
            stored = list(map(below, range(len(self.values) + 1)))
            self._below = stored.__getitem__
            self.mask = [before ^ after for before, after in pairwise(stored)].__getitem__

    def between(self, low: int, high: int) -> int:
        """The mask of the values that add from `low` to `high`."""
        start, stop = bisect_left(self.values, low), bisect_right(self.values, high)
        return self._below(stop) ^ self._below(start) if start < stop else 0

    def span(self, domain: int) -> tuple[int, int]:
        """The least and the most that a value in the domain adds."""
        counts, below = range(len(self.values) + 1), self._below
        least = bisect_left(counts, True, key=lambda count: below(count) & domain != 0)
        most = bisect_left(counts, True, key=lambda count: below(count) & domain == domain)
        return self.values[least - 1], self.values[most - 1]


def _prefixes(table: tuple[int, ...], values: list[int]) -> Callable[[int], int]:
    """From a count to the mask of the table's entries that are among so many least values."""
    size = len(table)
    if len(values) == size:
        if list(table) == values:
            return lambda count: (1 << count) - 1
        if list(table) == values[::-1]:
            return lambda count: (1 << count) - 1 << size - count
    rank_of = {value: rank for rank, value in enumerate(values)}
    ranks = np.fromiter(map(rank_of.__getitem__, table), np.int32, size)
    return lambda count: int.from_bytes(
        np.packbits(ranks < count, bitorder="little").tobytes(), "little"
    )


weights_of = lru_cache(maxsize=4096)(Weights)


@lru_cache(maxsize=65536)
def span_of(weights: Weights, domain: int) -> tuple[int, int]:
    return weights.span(domain)


class Sum:
    """A linear constraint, ready to be asked about many domains."""

    def __init__(self, linear: Linear) -> None:
        self.low, self.high = linear.low, linear.high
        self.weights = [weights_of(table) for _, table in linear.terms]

    def narrow(self, domains: Sequence[int], result: int) -> tuple[list[int], int, Hashable]:
        """Drop the values that the bounds rule out, given each term's domain and the result's.

        Gives the terms' domains, the result's (0 on a conflict), and what the constraint still
        asks of the terms that can vary, which is None if it asks nothing.
        """
        spans = list(map(span_of, self.weights, domains))
        least = most = settled = 0
        for lightest, heaviest in spans:
            least += lightest
            most += heaviest
            if lightest == heaviest:
                settled += lightest
        low, high = self.low, self.high
        if low <= least and most <= high:
            return list(domains), result & IS_TRUE, None
        if most < low or high < least or high < low:
            return list(domains), result & IS_FALSE, None
        residue = (result, settled)
        if result == IS_EITHER or (result == IS_FALSE and least < low and high < most):
            return list(domains), result, residue
        if result == IS_FALSE:
            low, high = (least, low - 1) if least < low else (high + 1, most)
        slack = min(high - least, most - low)
        narrowed = [
            domain
            if heaviest - lightest <= slack
            else domain & weights.between(low - most + heaviest, high - least + lightest)
            for weights, domain, (lightest, heaviest) in zip(
                self.weights, domains, spans, strict=True
            )
        ]
        return narrowed, result if all(narrowed) else 0, residue
