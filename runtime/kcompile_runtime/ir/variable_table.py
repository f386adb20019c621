"""The one numbering of the circuits' variables, their leaves, their columns and SAT literals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.ir.symbols import Ints, Kind, Variable


def first_of_each(lengths: Ints) -> Ints:
    """Where each of some consecutive runs starts: `[2, 3, 1]` gives `[0, 2, 5]`."""
    return np.cumsum(lengths) - lengths


class VariableTable:
    """Numbers the elements of the outputs, then of the observed variables, then the indicators.

    A bool `a` and a choice `c` of three values are the circuit variables 0 and 1, and have:

    | statement   | a is false | a is true | c is 0 | c is 1 | c is 2 |
    | ----------- | ---------- | --------- | ------ | ------ | ------ |
    | leaf        | 0          | 1         | 2      | 3      | 4      |
    | column      |            | 0         | 1      | 2      | 3      |
    | SAT literal | -1         | 1         | 2      | 3      | 4      |
    """

    def __init__(
        self, outputs: Sequence[Variable], observed: Sequence[Variable] = (), indicators: int = 0
    ) -> None:
        self.outputs, self.observed, self.indicators = list(outputs), list(observed), indicators
        self.declared = self.outputs + self.observed

    @cached_property
    def sizes(self) -> Ints:
        """How many values each circuit variable has."""
        sizes = [variable.choices for variable in self.declared]
        return np.array([*sizes, 2], np.int64).repeat(self._elements)

    @cached_property
    def one_hot(self) -> NDArray[np.bool_]:
        """Whether each is a choice, which has a column and a SAT variable for each value."""
        is_choice = [variable.kind is Kind.CHOICE for variable in self.declared]
        return np.array([*is_choice, False]).repeat(self._elements)

    @cached_property
    def widths(self) -> Ints:
        """How many columns, and so how many SAT variables, each has."""
        return np.where(self.one_hot, self.sizes, 1)

    @cached_property
    def first_leaves(self) -> Ints:
        return first_of_each(self.sizes)

    @cached_property
    def column_variables(self) -> Ints:
        """The circuit variable of each column."""
        return np.repeat(np.arange(len(self.widths)), self.widths)

    @cached_property
    def column_values(self) -> Ints:
        """The position of the value that each column scores. A bool's column scores true."""
        owners = self.column_variables
        offsets = np.arange(len(owners)) - first_of_each(self.widths)[owners]
        return np.where(self.one_hot[owners], offsets, 1)

    @cached_property
    def leaf_literals(self) -> Ints:
        """The SAT literal of each leaf, in DIMACS numbering."""
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        values = np.arange(len(owners)) - self.first_leaves[owners]
        firsts = first_of_each(self.widths)[owners] + 1
        signs = np.where(values == 1, 1, -1)
        return np.where(self.one_hot[owners], firsts + values, firsts * signs)

    def literals(self, positions: Ints) -> list[int]:
        """What is known of the first variables, as SAT literals. A position below 0 is unknown."""
        known = np.flatnonzero(positions >= 0)
        return list(self.leaf_literals[self.first_leaves[known] + positions[known]].tolist())

    @property
    def _elements(self) -> list[int]:
        return [*(variable.elements for variable in self.declared), self.indicators]
