"""Builds circuits gate by gate, keeping one copy of each distinct gate."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate, chain, compress
from weakref import proxy

import numpy as np

from kcompile.support.bit_masks import (
    MANY_VALUES,
    Bounds,
    bits,
    compact,
    highest_bit,
    lowest_bit,
    members,
)
from kcompile.support.budget import Budget, batch_checked
from kcompile_runtime.ir.gate_graph import Circuit

FALSE = -2
TRUE = -1
"""The constants sort before every other node, `FALSE` first."""

FEW_SETS = 4
"""So few sets of one variable's values have little to share."""


# Longer masks take much memory, and their hashes repeat every 61 bits.
_MOST_CACHED_VALUES = 1024
_MOST_FLAT_VALUES = 5
_GATES_PER_CHECK = 1024


class ValueSums:
    """Sums of a `term` over sets of one variable's values, which share their partial sums.

    All the prefixes together take linear size and logarithmic depth, as do all the suffixes, all
    the windows of one width, and all the sets that lack one value.
    """

    def __init__(self, builder: CircuitBuilder, size: int, term: Callable[[int], int]) -> None:
        self._builder = builder
        self._size = size
        self._padded = 1 << (size - 1).bit_length()
        """The size, rounded up to a power of two."""
        self._term = term
        self._by_bounds: dict[Bounds, int] = {(): FALSE}
        self._by_part: dict[tuple[int, int], int] = {}

    def over(self, values: Bounds | int, start: int = 0) -> int:
        """The sum over what `compact` gives, with its values counted from `start`."""
        if isinstance(values, int):
            return self._scattered(values, start)
        bounds = [start + bound for bound in values]
        if sum(bounds[1::2]) - sum(bounds[::2]) <= _MOST_FLAT_VALUES:
            return self._builder.disjoin(map(self._term, members(tuple(bounds))))
        if bounds[-1] == self._size:
            bounds[-1] = self._padded
        return self._runs(tuple(bounds))

    def _scattered(self, mask: int, start: int) -> int:
        if mask.bit_count() <= MANY_VALUES:
            return self._builder.disjoin([self._term(start + value) for value in bits(mask)])
        node = self._by_part.get((start, mask))
        if node is None:
            half = highest_bit(mask.bit_length() - 1)
            lower = self.over(compact(mask & ((1 << half) - 1)), start)
            upper = self.over(compact(mask >> half), start + half)
            node = self._by_part[start, mask] = self._builder.disjoin((lower, upper))
        return node

    def _runs(self, bounds: Bounds) -> int:
        node = self._by_bounds.get(bounds)
        if node is None:
            node = self._by_bounds[bounds] = self._peeled(bounds)
        return node

    def _peeled(self, bounds: Bounds) -> int:
        """The smallest aligned block at the end of a run, plus the rest."""
        if bounds[0] >= self._size:
            return FALSE
        if bounds[0] + 1 == bounds[-1]:
            return self._term(bounds[0])
        alignments = [lowest_bit(bound) or self._padded for bound in bounds]
        length = min(alignments)
        at = alignments.index(length)
        if bounds[0] + length == bounds[-1]:
            length //= 2
        run, is_stop = divmod(at, 2)
        start, stop = bounds[2 * run : 2 * run + 2]
        if is_stop:
            block, shortened = (stop - length, stop), (start, stop - length)
        else:
            block, shortened = (start, start + length), (start + length, stop)
        remainder = shortened if length != stop - start else ()
        rest = (*bounds[: 2 * run], *remainder, *bounds[2 * run + 2 :])
        return self._builder.disjoin((self._runs(block), self._runs(rest)))


class CircuitBuilder:
    """Nodes are `FALSE`, `TRUE`, or numbered as in `Circuit`: leaves first, then gates.

    Constants and gates with one child are folded away. The caller sees to it that the children of
    an and-gate share no variable, and that those of an or-gate exclude one another.
    """

    def __init__(self, sizes: Iterable[int], budget: Budget | None = None) -> None:
        self.sizes = [int(size) for size in sizes]
        self.first_leaves = [0, *accumulate(self.sizes)]
        self.leaves = self.first_leaves[-1]
        self.is_or: list[bool] = []
        self.children: list[tuple[int, ...]] = []
        """Of each gate, sorted. Gate g is node `leaves + g`."""
        self._ands: dict[tuple[int, ...], int] = {}
        self._ors: dict[tuple[int, ...], int] = {}
        self._literals: dict[tuple[int, int], int] = {}
        self._value_sums: dict[int, ValueSums] = {}
        self._budget = budget
        self._reached: tuple[int, list[int]] = (FALSE, [])

    def leaf(self, variable: int, value: int) -> int:
        """The variable has this value."""
        return self.first_leaves[variable] + value if self.sizes[variable] > 1 else TRUE

    def literal(self, variable: int, mask: int, is_one_of_few: bool = False) -> int:
        """The variable has a value whose bit is set in the mask.

        Literals of many values are made of parts that they can share, unless they are few.
        """
        if self.sizes[variable] > _MOST_CACHED_VALUES:
            return self._any_of(variable, mask, is_one_of_few)
        node = self._literals.get((variable, mask))
        if node is None:
            node = self._literals[variable, mask] = self._any_of(variable, mask, is_one_of_few)
        return node

    def variable_of(self, leaf: int) -> int:
        return bisect_right(self.first_leaves, leaf) - 1

    def conjoin(self, nodes: Iterable[int]) -> int:
        key = tuple(sorted(nodes))
        if key and key[0] < 0:
            if key[0] == FALSE:
                return FALSE
            key = key[key.count(TRUE) :]
        if len(key) < 2:
            return key[0] if key else TRUE
        node = self._ands.get(key)
        if node is None:
            node = self._ands[key] = self._add(False, key)
        return node

    def product(self, one: int, other: int) -> int:
        """`conjoin` for two nodes, which is most of what the back ends ask for."""
        key = (one, other) if one < other else (other, one)
        if key[0] < 0:
            return FALSE if key[0] == FALSE else key[1]
        node = self._ands.get(key)
        if node is None:
            node = self._ands[key] = self._add(False, key)
        return node

    def disjoin(self, nodes: Iterable[int]) -> int:
        key = tuple(sorted(nodes))
        if key and key[0] < 0:
            key = key[key.count(FALSE) :]
            if key and key[0] == TRUE:
                return TRUE
        if len(key) < 2:
            return key[0] if key else FALSE
        if key[-1] < self.leaves and self._are_all_values(key):
            return TRUE
        node = self._ors.get(key)
        if node is None:
            node = self._ors[key] = self._add(True, key)
        return node

    def reachable(self, root: int) -> list[int]:
        """The gates at and below the root, as nodes, children first."""
        leaves, children = self.leaves, self.children
        if root < leaves:
            return []
        if root != self._reached[0]:
            seen = bytearray(root + 1)
            seen[root] = True
            for gate in batch_checked(range(root, leaves - 1, -1), self._budget):
                if seen[gate]:
                    for child in children[gate - leaves]:
                        seen[child] = True
            self._reached = root, list(compress(range(leaves, root + 1), seen[leaves:]))
        return self._reached[1]

    def circuit(self, root: int) -> Circuit:
        """What lies below the root."""
        leaves = self.leaves
        gates = self.reachable(root)
        if gates:
            is_or = [self.is_or[gate - leaves] for gate in batch_checked(gates, self._budget)]
            rows = [self.children[gate - leaves] for gate in gates]
        else:
            # A circuit ends in a gate: an empty `or` is false, and an empty `and` true.
            is_or = [root == FALSE]
            rows = [() if root in (FALSE, TRUE) else (root,)]
        starts = np.array([0, *accumulate(map(len, rows))], np.int64)
        children = np.fromiter(
            chain.from_iterable(batch_checked(rows, self._budget)), np.int64, starts[-1]
        )
        inner = children >= leaves
        children[inner] = leaves + np.searchsorted(gates, children[inner])
        return Circuit(np.array(self.sizes, np.int64), np.array(is_or, np.bool_), starts, children)

    def _any_of(self, variable: int, mask: int, is_one_of_few: bool) -> int:
        count = mask.bit_count()
        if count >= self.sizes[variable]:
            return TRUE
        leaf = self.first_leaves[variable].__add__
        if self._budget:
            self._budget.check()
        if count <= MANY_VALUES or is_one_of_few:
            return self.disjoin(map(leaf, bits(mask)))
        if variable not in self._value_sums:
            # A cycle would keep a discarded builder alive, as the collector is off.
            self._value_sums[variable] = ValueSums(proxy(self), self.sizes[variable], leaf)
        return self._value_sums[variable].over(compact(mask))

    def _add(self, is_or: bool, children: tuple[int, ...]) -> int:
        gate = len(self.is_or)
        self.is_or.append(is_or)
        self.children.append(children)
        if not gate % _GATES_PER_CHECK and self._budget:
            self._budget.check()
        return self.leaves + gate

    def _are_all_values(self, leaves: tuple[int, ...]) -> bool:
        variable = self.variable_of(leaves[0])
        return len(leaves) == self.sizes[variable] and leaves[-1] < self.first_leaves[variable + 1]
