"""The path constraint, and its states in the frontier method.

Take two nodes with marks `a` and `c`, and an edge `b` between them, read in that order. A true `a`
starts a fragment of the path, with its loose end at the first node. A true `b` moves that end to
the second, and the first node leaves the frontier. A true `c` completes the path. Any other values
leave a loose end behind or no path at all, so the circuit is `a and b and c`. In a larger graph,
all values that leave the same loose ends on the frontier share one state, and so one gate.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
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
from kcompile.cnf.gate_encodings import Conditions, simple_path
from kcompile.cnf.logic_gates import Gates
from kcompile.support.native import Array

_FULL, _UNTOUCHED, _OUTSIDE = -1, 0, 1


class Path(NamedTuple):
    """The used edges form one simple path, of at least one edge, whose ends are the marked nodes.

    `used` and `marked` are distinct bool variables, one for each of the undirected `edges` and one
    for each node. `result` is as in `Linear`.
    """

    edges: tuple[tuple[int, int], ...]
    used: tuple[int, ...]
    marked: tuple[int, ...]
    result: int | None
    rule: int

    @property
    def is_on_graph(self) -> bool:
        return True

    def scope(self) -> list[int]:
        result = [] if self.result is None else [self.result]
        return [*self.used, *self.marked, *result]

    def length(self) -> int:
        return len(self.scope())

    def renamed(self, names: Mapping[int, int], rule: int = 0) -> Path:
        used = tuple([names[variable] for variable in self.used])
        marked = tuple([names[variable] for variable in self.marked])
        result = None if self.result is None else names[self.result]
        return Path(self.edges, used, marked, result, rule)

    def substituted(self, substitution: Substitution) -> Path:
        names = {variable: substitution.variable(variable) for variable in self.scope()}
        return self.renamed(names, self.rule)

    def required_bools(self) -> list[int]:
        return self.scope()

    def says_exactly_one(self, exclusive: Set[tuple[int, ...]]) -> bool:
        return False

    def simplified(self, domains: list[int]) -> Path:
        path = self._replace(result=open_result(self.result, domains))
        names = {variable: unless_fixed(variable, domains) for variable in path.scope()}
        return path.renamed(names, self.rule)

    def determines(self, unknown: Sequence[int], domains: Sequence[int]) -> bool:
        return list(unknown) == [self.result]

    def neighbourhoods(self, domains: Sequence[int]) -> list[list[int]]:
        """For each node, the variables of its mark and its edges that can be true."""
        stars: list[list[int]] = [[] for _ in self.marked]
        for variable, ends in _links(self, domains):
            for node in set(ends):
                stars[node].append(variable)
        return [star for star in stars if star]

    def as_linear(self, sizes: Sequence[int]) -> None:
        return None

    def shape(self) -> Hashable:
        return self.edges, len(self.marked)

    def clauses(
        self, gates: Gates, values: Sequence[Sequence[int]], most_spread: int
    ) -> Conditions:
        is_true = [literals[1] for literals in values]
        first_mark = len(self.used)
        used, marked = is_true[:first_mark], is_true[first_mark : first_mark + len(self.marked)]
        return simple_path(gates, self.edges, used, marked, most_spread)

    def automaton(self, domains: Sequence[int], position: Sequence[int]) -> Automaton:
        return PathAutomaton(self, domains, position)


def _links(path: Path, domains: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """Each variable that can be true, with the nodes it touches: an edge's two, or a mark's one."""
    edges = zip(path.used, path.edges, strict=True)
    marks = [(variable, (node,)) for node, variable in enumerate(path.marked)]
    links = [(variable, ends) for variable, ends in (*marks, *edges) if domains[variable] & IS_TRUE]
    # An automaton needs something to read.
    return links or [*marks[:1]]


class PathAutomaton(BatchAutomaton):
    """A mark counts as an edge from its node to the outside.

    The frontier is the nodes with some of their variables read and some unread. Each has a column
    of the state while it is there: `_UNTOUCHED` if no used edge touches it, `_FULL` if two do, and
    otherwise the column of its fragment's far end. Column `_OUTSIDE` says that the path is whole.
    """

    def __init__(self, path: Path, domains: Sequence[int], position: Sequence[int]) -> None:
        links = sorted(_links(path, domains), key=lambda link: position[link[0]])
        last_step = {node: step for step, (_, ends) in enumerate(links) for node in ends}
        columns: dict[int, int] = {}
        free: list[int] = []
        self._ends: list[list[int]] = []
        self._leaving: list[list[int]] = []
        for step, (_, ends) in enumerate(links):
            for node in ends:
                if node not in columns:
                    columns[node] = free.pop() if free else _OUTSIDE + 1 + len(columns)
            self._ends.append([columns[node] for node in ends])
            leaving = [columns.pop(node) for node in dict.fromkeys(ends) if last_step[node] == step]
            self._leaving.append(leaving)
            free += leaving
        width = 1 + max(free)
        first_state = np.zeros(width, np.min_scalar_type(-width))
        super().__init__([variable for variable, _ in links], [2] * len(links), first_state)

    def advance(self, step: int, states: Array, value: int) -> tuple[Array, Array]:
        mates = states.copy()
        is_valid = _join(mates, *self._ends[step]) if value else np.ones(len(mates), np.bool_)
        for column in self._leaving[step]:
            # No fragment may end at a node that nothing more can touch.
            is_valid &= mates[:, column] <= _UNTOUCHED
            mates[:, column] = _UNTOUCHED
        if step + 1 == len(self.variables):
            return np.where(is_valid & (mates[:, _OUTSIDE] != 0), HOLDS, FAILS), mates
        return np.where(is_valid, UNDECIDED, FAILS), mates


def _join(mates: Array, one: int, other: int = _OUTSIDE) -> Array:
    """Use an edge between two columns in every state, and tell in which states that is valid."""
    far, other_far = (np.full(len(mates), column, mates.dtype) for column in (one, other))
    is_valid: Array = mates[:, _OUTSIDE] == 0
    for ends, column in ((far, one), (other_far, other)):
        if column != _OUTSIDE:
            np.copyto(ends, mates[:, column], where=mates[:, column] != _UNTOUCHED)
    is_valid &= (far != _FULL) & (other_far != _FULL) & (other_far != one) & (one != other)
    if other == _OUTSIDE:
        is_valid &= (mates == _OUTSIDE).sum(axis=1) < 2
    mates[:, one] = mates[:, other] = _FULL
    rows = np.flatnonzero(is_valid)
    far, other_far = far[rows], other_far[rows]
    mates[rows, far], mates[rows, other_far] = other_far, far
    mates[:, _OUTSIDE] = 0
    whole = rows[(far == _OUTSIDE) & (other_far == _OUTSIDE)]
    is_valid[whole] = (mates[whole] <= _UNTOUCHED).all(axis=1)
    mates[whole] = 0
    mates[whole, _OUTSIDE] = _FULL
    return is_valid
