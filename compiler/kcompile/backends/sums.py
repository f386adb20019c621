"""Reasoning about the bounds of a linear sum."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import or_

from kcompile.cnf.model import Linear

IS_FALSE, IS_TRUE, IS_EITHER = 0b01, 0b10, 0b11
"""The domains of a bool."""


class Weights:
    """What one term can add: its distinct `values` in order, and the mask that gives each."""

    def __init__(self, table: tuple[int, ...]) -> None:
        masks: dict[int, int] = {}
        for position, weight in enumerate(table):
            masks[weight] = masks.get(weight, 0) | 1 << position
        self.values = sorted(masks)
        self.masks = [masks[weight] for weight in self.values]
        self._below = [0, *accumulate(self.masks, or_)]

    def between(self, low: int, high: int) -> int:
        """The mask of the values that add from `low` to `high`."""
        below_high = self._below[bisect_right(self.values, high)]
        return below_high & ~self._below[bisect_left(self.values, low)]

    def span(self, domain: int) -> tuple[int, int]:
        """The least and the most that a value in the domain adds."""
        least = bisect_left(self._below, True, key=lambda mask: mask & domain != 0)
        most = bisect_left(self._below, True, key=lambda mask: mask & domain == domain)
        return self.values[least - 1], self.values[most - 1]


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
