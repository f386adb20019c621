"""The path constraint, and the frontier method that compiles it.

Take two nodes with marks `a` and `c`, and an edge `b` between them, read in that order. A true `a`
starts a fragment of the path, with its loose end at the first node. A true `b` moves that end to
the second, and the first node leaves the frontier. A true `c` completes the path. Any other values
leave a loose end behind or no path at all, so the circuit is `a and b and c`. In a larger graph,
all values that leave the same loose ends on the frontier share one state, and so one gate.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from kcompile.cnf.constraints.protocols import (
    IS_FALSE,
    IS_TRUE,
    Automaton,
    Substitution,
    open_result,
    unless_fixed,
)
from kcompile.cnf.gate_encodings import Conditions, simple_path
from kcompile.cnf.logic_gates import Gates

_OUTSIDE = -1
_FULL = -2
_COMPLETE = "complete"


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


class PathAutomaton:
    """The frontier method. A mark counts as an edge from its node to the outside.

    The frontier is the nodes with some of their variables read and some unread. The state gives
    each a mate: itself if no used edge touches it, `_FULL` if two do, and otherwise the far end of
    its fragment of the path.
    """

    most_states = 2**32

    def __init__(self, path: Path, domains: Sequence[int], position: Sequence[int]) -> None:
        links = sorted(_links(path, domains), key=lambda link: position[link[0]])
        self.variables = [variable for variable, _ in links]
        self.start: tuple[int, ...] = ()
        self._ends = [ends for _, ends in links]
        last_step = {node: step for step, ends in enumerate(self._ends) for node in ends}
        self._leaving = [
            [node for node in dict.fromkeys(ends) if last_step[node] == step]
            for step, ends in enumerate(self._ends)
        ]
        self._frontiers: list[list[int]] = [[]]

    def read(self, step: int, state: Any) -> tuple[int, list[tuple[int, Any]]]:
        is_last = step + 1 == len(self.variables)
        if state is _COMPLETE:
            return (IS_FALSE, []) if is_last else (0, [(IS_FALSE, _COMPLETE)])
        ends = self._ends[step]
        mates = dict(zip(self._frontier(step), state, strict=True))
        for node in ends:
            mates.setdefault(node, node)
        skipped = self._leave(step, mates.copy())
        joined = _join(mates, *ends)
        if is_last:
            return IS_TRUE if joined is _COMPLETE else 0, []
        taken = self._leave(step, joined) if isinstance(joined, dict) else joined
        moves = ((IS_FALSE, skipped), (IS_TRUE, taken))
        return 0, [move for move in moves if move[1] is not None]

    def _frontier(self, step: int) -> list[int]:
        # Made on demand: in a bad order, all the frontiers together are quadratic.
        while len(self._frontiers) <= step:
            done = len(self._frontiers) - 1
            nodes = dict.fromkeys([*self._frontiers[done], *self._ends[done]])
            self._frontiers.append([node for node in nodes if node not in self._leaving[done]])
        return self._frontiers[step]

    def _leave(self, step: int, mates: dict[int, int]) -> tuple[int, ...] | None:
        """The next state, unless a fragment ends at a node that nothing more can touch."""
        for node in self._leaving[step]:
            if mates.pop(node) not in (node, _FULL):
                return None
        return tuple(mates.values())


def _join(mates: dict[int, int], one: int, other: int = _OUTSIDE) -> dict[int, int] | str | None:
    """The mates once an edge is used, `_COMPLETE` if it finishes the path, or None if it cannot."""
    far, other_far = mates[one], mates.get(other, _OUTSIDE)
    if _FULL in (far, other_far) or one in (other, other_far):
        return None
    if other == _OUTSIDE and list(mates.values()).count(_OUTSIDE) == 2:
        return None
    mates[one] = _FULL
    if other != _OUTSIDE:
        mates[other] = _FULL
    if far == other_far == _OUTSIDE:
        return _COMPLETE if all(mate in (node, _FULL) for node, mate in mates.items()) else None
    if far != _OUTSIDE:
        mates[far] = other_far
    if other_far != _OUTSIDE:
        mates[other_far] = far
    return mates
