"""Several diagrams, read together along one order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kcompile.backends.frontier.diagram import Diagram
from kcompile.cnf.constraints.batch_automaton import FAILS, HOLDS, UNDECIDED, BatchAutomaton
from kcompile.support.native import Array


class Conjunction(BatchAutomaton):
    """Each diagram has a column of the state, from its first variable to its last.

    A column that no diagram has is `HOLDS`.
    """

    def __init__(
        self, diagrams: Sequence[Diagram], domains: Sequence[int], position: Sequence[int]
    ) -> None:
        readers: dict[int, list[tuple[int, int]]] = {}
        for number, diagram in enumerate(diagrams):
            for step, variable in enumerate(diagram.variables):
                readers.setdefault(variable, []).append((number, step))
        variables = sorted(readers, key=position.__getitem__)
        columns: dict[int, int] = {}
        free: list[int] = []
        self._tables: list[list[tuple[int, Array]]] = []
        for variable in variables:
            tables = []
            for number, step in readers[variable]:
                table = diagrams[number].tables[step]
                if not step:
                    columns[number] = free.pop() if free else len(columns)
                    table = table[[FAILS, diagrams[number].start]]
                tables.append((columns[number], table))
            self._tables.append(tables)
            for number, step in readers[variable]:
                if step + 1 == len(diagrams[number].tables):
                    free.append(columns.pop(number))
        most = max(len(table) for diagram in diagrams for table in diagram.tables)
        self._domains = [domains[variable] for variable in variables]
        sizes = [domain.bit_length() for domain in self._domains]
        super().__init__(variables, sizes, np.full(len(free), HOLDS, np.min_scalar_type(most)))

    def advance(self, step: int, states: Array, value: int) -> tuple[Array, Array]:
        place = (self._domains[step] & ((1 << value) - 1)).bit_count()
        following = states.copy()
        is_valid = np.ones(len(states), np.bool_)
        for column, table in self._tables[step]:
            following[:, column] = reached = table[:, place].take(states[:, column])
            is_valid &= reached != FAILS
        is_last = step + 1 == len(self.variables)
        return np.where(is_valid, HOLDS if is_last else UNDECIDED, FAILS), following
