"""The constraint that some nodes are connected, and the frontier method that compiles it.

A state parts the frontier into the pieces that the edges so far have joined, and says which pieces
hold a marked node. A marked piece that leaves the frontier can grow no more, so it must be the only
one, then and later.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple

import numpy as np

from kcompile.cnf.constraints.batch_automaton import FAILS, HOLDS, UNDECIDED, BatchAutomaton
from kcompile.cnf.constraints.protocols import (
    IS_TRUE,
    Automaton,
    Substitution,
    open_result,
    unless_fixed,
)
from kcompile.cnf.gate_encodings import Conditions, one_piece
from kcompile.cnf.logic_gates import Gates
from kcompile.support.native import Array


class Connected(NamedTuple):
    """The used edges join all the marked nodes.

    `used` and `marked` are as in `Path`. If `used` is None, the edges between marks are used.
    """

    edges: tuple[tuple[int, int], ...]
    used: tuple[int, ...] | None
    marked: tuple[int, ...]
    result: int | None
    rule: int
    is_connectivity: bool = True
    """Tuples compare by their items alone, and the others are those of a `Path`."""

    @property
    def is_on_graph(self) -> bool:
        return True

    def scope(self) -> list[int]:
        result = [] if self.result is None else [self.result]
        return [*self.marked, *(self.used or ()), *result]

    def length(self) -> int:
        return len(self.marked) + len(self.edges) + 1

    def renamed(self, names: Mapping[int, int], rule: int = 0) -> Connected:
        used = self.used and tuple([names[variable] for variable in self.used])
        marked = tuple([names[variable] for variable in self.marked])
        result = None if self.result is None else names[self.result]
        return Connected(self.edges, used, marked, result, rule)

    def substituted(self, substitution: Substitution) -> Connected:
        names = {variable: substitution.variable(variable) for variable in self.scope()}
        return self.renamed(names, self.rule)

    def required_bools(self) -> list[int]:
        return self.scope()

    def says_exactly_one(self, exclusive: Set[tuple[int, ...]]) -> bool:
        return False

    def simplified(self, domains: list[int]) -> Connected:
        connected = self._replace(result=open_result(self.result, domains))
        names = {variable: unless_fixed(variable, domains) for variable in connected.scope()}
        return connected.renamed(names, self.rule)

    def determines(self, unknown: Sequence[int], domains: Sequence[int]) -> bool:
        return list(unknown) == [self.result]

    def neighbourhoods(self, domains: Sequence[int]) -> list[list[int]]:
        """For each node, the variables that touch it. Without `used`, each node and each edge."""
        stars = [[variable] for variable in self.marked]
        if self.used is None:
            stars += [[self.marked[node] for node in dict.fromkeys(ends)] for ends in self.edges]
        for variable, ends in zip(self.used or (), self.edges, strict=False):
            for node in set(ends):
                stars[node].append(variable)
        possible = ([each for each in star if domains[each] & IS_TRUE] for star in stars)
        return [star for star in possible if star]

    def as_linear(self, sizes: Sequence[int]) -> None:
        return None

    def shape(self) -> Hashable:
        return self.edges, len(self.marked), self.used is None

    def clauses(
        self, gates: Gates, values: Sequence[Sequence[int]], most_spread: int
    ) -> Conditions:
        is_true, nodes = [literals[1] for literals in values], len(self.marked)
        marked, used = is_true[:nodes], is_true[nodes : nodes + len(self.edges)]
        if self.used is None:
            used = [gates.all((marked[one], marked[other])) for one, other in self.edges]
        return one_piece(gates, self.edges, used, marked, most_spread)

    def automaton(self, domains: Sequence[int], position: Sequence[int]) -> Automaton:
        return PiecesAutomaton(self, domains, position)


class _Link(NamedTuple):
    """If the variable is true, it marks a node or none, and joins pairs of nodes."""

    variable: int
    marks: int | None
    joins: list[tuple[int, int]]

    def nodes(self) -> list[int]:
        marked = [] if self.marks is None else [self.marks]
        return list(dict.fromkeys([*marked, *(node for pair in self.joins for node in pair)]))


def _steps(connected: Connected, domains: Sequence[int], position: Sequence[int]) -> list[_Link]:
    """The variables that can be true, in their order. An automaton needs something to read."""
    marks = [_Link(variable, node, []) for node, variable in enumerate(connected.marked)]
    steps = marks + [
        _Link(variable, None, [ends])
        for variable, ends in zip(connected.used or (), connected.edges, strict=False)
    ]
    for ends in connected.edges if connected.used is None else ():
        if all(domains[connected.marked[node]] & IS_TRUE for node in ends):
            later = max(ends, key=lambda node: position[connected.marked[node]])
            marks[later].joins.append(ends)
    steps = [step for step in steps if domains[step.variable] & IS_TRUE] or marks[:1]
    return sorted(steps, key=lambda step: position[step.variable])


class PiecesAutomaton(BatchAutomaton):
    """Each node holds a column of the state while it is on the frontier.

    A piece is named by the column of its node that leaves last, so names need no renumbering. A
    column has twice its piece's name, plus 1 if that piece is marked. One more says whether a
    marked piece has left.
    """

    def __init__(
        self, connected: Connected, domains: Sequence[int], position: Sequence[int]
    ) -> None:
        self._steps = steps = _steps(connected, domains, position)
        self._joins_only_marked = connected.used is None
        last_steps = {node: at for at, step in enumerate(steps) for node in step.nodes()}
        self._last_mark = max(
            (at for at, step in enumerate(steps) if step.marks is not None), default=0
        )
        self._leaving: list[list[int]] = [[] for _ in steps]
        for node, at in last_steps.items():
            self._leaving[at].append(node)
        order = list(chain(*self._leaving))
        self._columns: dict[int, int] = {}
        first_steps: dict[int, int] = {}
        free: list[int] = []
        width = 0
        for at, step in enumerate(steps):
            for node in step.nodes():
                if first_steps.setdefault(node, at) == at:
                    self._columns[node] = heappop(free) if free else width
                    width = max(width, self._columns[node] + 1)
            for node in self._leaving[at]:
                heappush(free, self._columns[node])
        # For each node, in the order of leaving: its column, and its first and last steps.
        tables = (self._columns, first_steps, last_steps)
        self._stays = np.array([[table[node] for node in order] for table in tables])
        self._apart = (2 * np.arange(width)).astype(np.min_scalar_type(-2 * width))
        first_state = np.append(self._apart, self._apart.dtype.type(0))
        super().__init__([step.variable for step in steps], [2] * len(steps), first_state)

    def advance(self, step: int, states: Array, value: int) -> tuple[Array, Array]:
        following = states.copy()
        pieces, has_left = following[:, :-1], following[:, -1] > 0
        fails = np.zeros(len(states), bool)
        _, marks, joins = self._steps[step]
        if value and marks is not None:
            fails |= has_left
            pieces |= pieces == pieces[:, self._columns[marks], None]
        for ends in joins if value else ():
            self._join(step, pieces, *(pieces[:, self._columns[node], None] for node in ends))
        for node in self._leaving[step]:
            column = self._columns[node]
            ends_marked = pieces[:, column] == 2 * column + 1
            fails |= has_left & ends_marked
            has_left |= ends_marked
            pieces[:, column] = 2 * column
        marked_pieces = (pieces == self._apart + 1).sum(1) + has_left
        fails |= has_left & (marked_pieces > 1)
        # Once the marked piece has left, no edge matters.
        pieces[has_left], following[:, -1] = self._apart, has_left
        holds = (marked_pieces <= 1) & (step >= self._last_mark)
        return np.where(fails, FAILS, np.where(holds, HOLDS, UNDECIDED)), following

    def _join(self, step: int, pieces: Array, one: Array, other: Array) -> None:
        ranks = self._ranks_by_column(step)
        joined = np.where(ranks[one >> 1] > ranks[other >> 1], one, other) | ((one | other) & 1)
        members = (pieces == one) | (pieces == other)
        if self._joins_only_marked:
            members &= (one & other & 1) > 0
        np.copyto(pieces, joined, where=members)

    def _ranks_by_column(self, step: int) -> Array:
        """The order in which the nodes now on the frontier will leave it."""
        columns, firsts, lasts = self._stays
        present = np.flatnonzero((firsts <= step) & (step <= lasts))
        ranks = np.zeros(len(self._apart), np.int64)
        ranks[columns[present]] = present
        return ranks
