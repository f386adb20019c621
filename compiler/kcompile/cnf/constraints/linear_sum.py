"""The linear constraint: a sum within bounds."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from kcompile.cnf.constraints.protocols import (
    IS_EITHER,
    IS_FALSE,
    IS_TRUE,
    Automaton,
    Substitution,
    Term,
    open_result,
    unless_fixed,
)
from kcompile.cnf.constraints.sum_bounds import span_of, weights_of
from kcompile.cnf.gate_encodings import Conditions, sum_within
from kcompile.cnf.logic_gates import Gates
from kcompile.support.bit_masks import MANY_VALUES, bits

_MOST_JOINT_VALUES = 4096


class Linear(NamedTuple):
    """`low <= sum(table[value of variable] for variable, table in terms) <= high`.

    No variable occurs twice. With a `result`, which is a bool variable not among the terms, the
    sum is free, and the result is true exactly when the sum lies within the bounds.
    """

    terms: tuple[Term, ...]
    low: int
    high: int
    result: int | None
    rule: int

    @property
    def is_on_graph(self) -> bool:
        return False

    def scope(self) -> list[int]:
        return [variable for variable, _ in self.terms] + self.required_bools()

    def length(self) -> int:
        """A term that can add many different amounts counts as that many literals."""
        large = [table for _, table in self.terms if len(table) > MANY_VALUES]
        amounts = [len(weights_of(table).values) for table in large]
        return len(self.scope()) + sum([count for count in amounts if count > MANY_VALUES])

    def renamed(self, names: Mapping[int, int], rule: int = 0) -> Linear:
        terms = tuple(sorted([(names[variable], table) for variable, table in self.terms]))
        result = None if self.result is None else names[self.result]
        return Linear(terms, self.low, self.high, result, rule)

    def substituted(self, substitution: Substitution) -> Linear:
        tables: dict[int, tuple[int, ...]] = {}
        for term in self.terms:
            variable, table = substitution.term(*term)
            if variable in tables:
                table = tuple(map(sum, zip(table, tables[variable], strict=True)))
            tables[variable] = table
        result = None if self.result is None else substitution.variable(self.result)
        return Linear(tuple(tables.items()), self.low, self.high, result, self.rule)

    def required_bools(self) -> list[int]:
        return [] if self.result is None else [self.result]

    def says_exactly_one(self, exclusive: Set[tuple[int, ...]]) -> bool:
        must_be_one = self.low == self.high == 1 and self.result is None
        return must_be_one and all(table == (0, 1) for _, table in self.terms)

    def simplified(self, domains: list[int]) -> Linear | None:
        terms = []
        settled = least = most = 0
        for variable, table in self.terms:
            lightest, heaviest = span_of(weights_of(table), domains[variable])
            if lightest == heaviest:
                settled += lightest
            else:
                terms.append((variable, table))
                least += lightest
                most += heaviest
        low, high = max(self.low - settled, least), min(self.high - settled, most)
        if low > high or (low, high) == (least, most):
            return None
        result = open_result(self.result, domains)
        if result is not None:
            result = unless_fixed(result, domains)
        return Linear(tuple(terms), low, high, result, self.rule)

    def determines(self, unknown: Sequence[int], domains: Sequence[int]) -> bool:
        """Terms are fixed if any two of their sums lie further apart than the bounds do."""
        if self.result is not None:
            return list(unknown) == [self.result]
        if math.prod(domains[variable].bit_count() for variable in unknown) > _MOST_JOINT_VALUES:
            return False
        tables = dict(self.terms)
        amounts = [
            [tables[variable][value] for value in bits(domains[variable])] for variable in unknown
        ]
        sums = sorted(map(sum, product(*amounts)))
        return all(larger - smaller > self.high - self.low for smaller, larger in pairwise(sums))

    def neighbourhoods(self, domains: Sequence[int]) -> list[list[int]]:
        return [self.scope()]

    def as_linear(self, sizes: Sequence[int]) -> Linear:
        return self

    def shape(self) -> Hashable:
        return tuple([table for _, table in self.terms]), self.low, self.high

    def clauses(
        self, gates: Gates, values: Sequence[Sequence[int]], most_spread: int
    ) -> Conditions:
        terms = [(values[place], table) for place, (_, table) in enumerate(self.terms)]
        return sum_within(gates, terms, self.low, self.high)

    def automaton(self, domains: Sequence[int], position: Sequence[int]) -> Automaton:
        return SumAutomaton(self, domains, position)


class SumAutomaton:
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


class BoundsPropagator:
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
