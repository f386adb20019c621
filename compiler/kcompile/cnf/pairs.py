"""Terms of a sum that depend on the same two quantities, as one table.

`price * pick` and `abs(a - b)` arrive as a formula for each step of their value. One auxiliary for
the value compiles far faster than a bool for each step. A quantity is a variable or another sum, so
`(a + b) * c` and `a * b * c` are tables over a pair too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import Any

import numpy as np

from kcompile.cnf.tabulate import Disjunction
from kcompile.grounding.ground_formulas import (
    Carry,
    FormulaBuilder,
    Iff,
    Junction,
    Node,
    Terms,
    Within,
)
from kcompile.grounding.ground_sums import mask_table, quotient

Quantity = int | Carry
Carriers = Mapping[Quantity, tuple[int, tuple[int, ...]]]
"""For each quantity, a variable, and the quantity at each of that variable's values."""

_FEWEST_TERMS = 3
_MOST_VALUES_PER_TERM = 4
_MOST_CELLS = 2**17
_CELLS_PER_WORK = 2**9
_LARGEST_SUM = 2**62


class PairTables:
    """Finds the terms that read one pair of quantities, and tabulates their sum."""

    def __init__(self, formulas: FormulaBuilder) -> None:
        self._formulas = formulas
        self._read: dict[tuple[Node, bool], tuple[Quantity, ...] | None] = {}
        self.sum_of = cache(lambda within: quotient(formulas, within.terms, 0, 1))

    def group(self, terms: Terms) -> tuple[Terms, dict[tuple[Quantity, ...], Terms]]:
        """The terms that are best left alone, and the others by the one or two that they read."""
        groups: dict[tuple[Quantity, ...], Terms] = {}
        if len(terms) < _FEWEST_TERMS:
            return terms, groups
        for by_sums, count in ((True, 1), (False, 2), (True, 2)):
            found: dict[frozenset[Quantity], tuple[tuple[Quantity, ...], list[Any]]] = {}
            for term in terms:
                read = isinstance(term[0], Node) and self._quantities(term[0], by_sums)
                if read and len(read) == count:
                    found.setdefault(frozenset(read), (read, []))[1].append(term)
            chosen = {
                read: tuple(group) for read, group in found.values() if self._pays(read, group)
            }
            if chosen:
                grouped = {operand for group in chosen.values() for operand, _ in group}
                terms = tuple(term for term in terms if term[0] not in grouped)
                groups |= chosen
        return terms, groups

    def tabulate(self, terms: Terms, carriers: Carriers) -> tuple[list[int], Any]:
        """The carriers' variables, the smaller first, and an array of the sum over their values."""
        sizes = self._formulas.sizes
        variables = sorted(
            {variable for variable, _ in carriers.values()},
            key=lambda variable: (sizes[variable], variable),
        )
        shape = [sizes[variable] for variable in variables]
        positions = dict(zip(variables, np.indices(shape, sparse=True), strict=True))
        known = {
            key: np.array(table)[positions[variable]] for key, (variable, table) in carriers.items()
        }
        return variables, _PairValues(self, self._formulas, known, shape).sum(terms)

    def clauses(self, positions: Any, pair: list[int], variable: int) -> Iterator[Disjunction]:
        """Those that give the variable the position that the table has for the pair's values.

        They say what each position asks of the pair, since the best orders put the variable first.
        """
        full, (first, second) = self._formulas.full, pair
        cells: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for row, entries in enumerate(positions.tolist()):
            for column, position in enumerate(entries):
                cells[position][row] |= 1 << column
        for position, rows in cells.items():
            self._formulas.spend(len(rows))
            otherwise = variable, full[variable] ^ (1 << position)
            alike: dict[int, int] = defaultdict(int)
            for row, columns in rows.items():
                alike[columns] |= 1 << row
            if (some_row := sum(alike.values())) != full[first]:
                yield (first, some_row), otherwise
            for columns, among in alike.items():
                if columns != full[second]:
                    unless = [(first, full[first] ^ among)] if len(alike) > 1 else []
                    yield *unless, (second, columns), otherwise

    def _pays(self, read: tuple[Quantity, ...], terms: list[Any]) -> bool:
        sizes = [
            quantity.size if isinstance(quantity, Carry) else self._formulas.sizes[quantity]
            for quantity in read
        ]
        sums = [quantity.size for quantity in read if isinstance(quantity, Carry)]
        return (
            len(terms) >= max(_FEWEST_TERMS, max(sums, default=0) / _MOST_VALUES_PER_TERM)
            and math.prod(sizes) <= _MOST_CELLS
            and sum(max(table) for _, table in terms) < _LARGEST_SUM
        )

    def _quantities(self, part: Any, by_sums: bool) -> tuple[Quantity, ...] | None:
        """The variables that a formula or an operand reads, or with `by_sums` its sums as wholes.

        None for more than two, a path or a carry.
        """
        if not isinstance(part, Node):
            return (part if isinstance(part, int) else part[0],)
        if by_sums and isinstance(part, Within):
            return (self.sum_of(part),)
        if (part, by_sums) not in self._read:
            read: tuple[Quantity, ...] = ()
            for inner in _parts(part):
                more = self._quantities(inner, by_sums)
                read = tuple(dict.fromkeys(read + more)) if more else ()
                if len(read) not in (1, 2):
                    read = ()
                    break
            self._read[part, by_sums] = read or None
        return self._read[part, by_sums]


class _PairValues:
    """Values for each value of a variable or a pair, as arrays that broadcast to the shape."""

    def __init__(
        self,
        pairs: PairTables,
        formulas: FormulaBuilder,
        quantities: dict[Any, Any],
        shape: list[int],
    ) -> None:
        self._pairs, self._formulas = pairs, formulas
        self._known = quantities
        self._shape = shape

    def sum(self, terms: Terms) -> Any:
        """A product's terms are conjunctions, which are added up by their first part."""
        by_first: dict[Any, Any] = defaultdict(int)
        for operand, table in terms:
            self._formulas.spend(1)
            parts = _parts(operand) if isinstance(operand, Junction) and not operand.is_or else ()
            if len(parts) == 2 and not table[0]:
                first, second = parts
                by_first[first] = by_first[first] + np.int64(table[1]) * self._values(second)
            else:
                by_first[True] = by_first[True] + np.array(table)[self._values(operand)]
        total = np.zeros(self._shape, np.int64) + by_first.pop(True, 0)
        for first, rest in by_first.items():
            self._formulas.spend(total.size // _CELLS_PER_WORK)
            total += self._values(first) * rest
        return total

    def _values(self, part: Any) -> Any:
        """A variable's positions, or a formula's 0 and 1."""
        # Nested arithmetic reads each of its parts many times.
        if part not in self._known:
            self._known[part] = self._truths(part)
            self._formulas.spend(self._known[part].size // _CELLS_PER_WORK)
        return self._known[part]

    def _truths(self, formula: Any) -> Any:
        if isinstance(formula, tuple):
            table = mask_table(formula[1], self._formulas.sizes[formula[0]])
            return np.array(table, np.int8)[self._known[formula[0]]]
        if isinstance(formula, Within):
            whole = self._pairs.sum_of(formula)
            if whole not in self._known:
                self._known[whole] = self.sum(formula.terms)
            total = self._known[whole]
            inside = (formula.low <= total) & (total <= formula.high)
            return (inside == formula.inside).astype(np.int8)
        inner = map(self._values, _parts(formula))
        if isinstance(formula, Iff):
            differ = reduce(np.bitwise_xor, inner)
            return 1 - differ
        return reduce(np.bitwise_or if formula.is_or else np.bitwise_and, inner)


def _parts(node: Node) -> tuple[Any, ...]:
    if isinstance(node, Junction):
        return node.literals + node.nodes
    if isinstance(node, Iff):
        return node.left, node.right
    if isinstance(node, Within) and node.total < _LARGEST_SUM:
        return tuple(operand for operand, _ in node.terms)
    return ()
