"""What one term of a sum can add, and which of its values do so."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np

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
        # How many of the least values it takes to meet the domain, and how many to cover it.
        least = bisect_left(counts, True, key=lambda count: (below(count) & domain) != 0)
        most = bisect_left(counts, True, key=lambda count: (below(count) & domain) == domain)
        return self.values[least - 1], self.values[most - 1]


def _prefixes(table: tuple[int, ...], values: list[int]) -> Callable[[int], int]:
    """From a count to the mask of the table's entries that are among so many least values."""
    size = len(table)
    if len(values) == size:
        if list(table) == values:
            return lambda count: (1 << count) - 1
        if list(table) == values[::-1]:
            # The least values come last, so the mask has the highest `count` bits.
            return lambda count: ((1 << count) - 1) << (size - count)
    rank_of = {value: rank for rank, value in enumerate(values)}
    ranks = np.fromiter(map(rank_of.__getitem__, table), np.int32, size)
    return lambda count: int.from_bytes(
        np.packbits(ranks < count, bitorder="little").tobytes(), "little"
    )


weights_of = lru_cache(maxsize=4096)(Weights)


@lru_cache(maxsize=65536)
def span_of(weights: Weights, domain: int) -> tuple[int, int]:
    return weights.span(domain)
