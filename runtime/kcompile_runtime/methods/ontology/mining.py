"""The search for frequent, closed patterns whose labels come from a hierarchy.

Shapes grow an edge at a time. For each, the matches are listed once, and the labellings are then
searched by intersecting sets of matches.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.sparse import csr_array

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.methods.ontology.hierarchy import Parents, ancestors
from kcompile_runtime.methods.ontology.matching import ADVICE, BitTable, Flags, Graphs, Shape, Words

Labelling = tuple[int, ...]
Found = dict[Shape, dict[Labelling, int]]
"""The support of each labelling of each shape."""


class LabelVocabulary(NamedTuple):
    """The labels that patterns may use. `above[a, b]`: a is a strict ancestor of b."""

    labels: list[Hashable]
    above: Flags

    @classmethod
    def frequent(cls, graphs: Graphs, parents: Parents, least: int) -> LabelVocabulary:
        """Labels that occur, or have one below them that occurs, in `least` graphs or more."""
        labels = sorted(ancestors(parents, graphs.labels), key=repr)
        present = graphs.presence() @ _covering(labels, graphs.labels, parents).T
        labels = [
            label for label, n in zip(labels, (present != 0).sum(0), strict=True) if n >= least
        ]
        covers = _covering(labels, labels, parents).toarray()
        # Of labels that lie above each other, and so mean the same, the first stands for all.
        first = np.flatnonzero(~np.tril(covers & covers.T, -1).any(1))
        above = (covers & ~covers.T)[np.ix_(first, first)]
        return cls([labels[at] for at in first], above)

    def covers(self, graphs: Graphs, parents: Parents) -> Flags:
        return np.asarray(_covering(self.labels, graphs.labels, parents).toarray())


def _covering(upper: Sequence[Hashable], lower: Sequence[Hashable], parents: Parents) -> csr_array:
    rows = {label: row for row, label in enumerate(upper)}
    pairs = [
        (rows[ancestor], column)
        for column, label in enumerate(lower)
        for ancestor in ancestors(parents, [label])
        if ancestor in rows
    ]
    places = tuple(np.array(pairs, np.int64).reshape(-1, 2).T)
    return csr_array((np.ones(len(pairs), bool), places), shape=(len(upper), len(lower)))


class Search:
    def __init__(
        self, graphs: Graphs, covers: Flags, above: Flags, least: int, max_candidates: int
    ) -> None:
        self.graphs = graphs
        self.covers = covers
        self.above = above
        self.least = least
        self.max_candidates = max_candidates
        self.candidates = 0
        self.found: Found = {}
        self._seen: dict[tuple[int, ...], list[Shape]] = {}

    def run(self, max_edges: int) -> Found:
        """The closed patterns: none with a narrower label or one more edge is as frequent."""
        self._grow(Shape((), self.graphs.directed), self.graphs.single_nodes(), max_edges)
        closed = {shape: dict(labellings) for shape, labellings in self.found.items()}
        for shape, labellings in self.found.items():
            for smaller, slots in self._reductions(shape):
                for labels, support in labellings.items():
                    rest = _canonical([labels[slot] for slot in slots], smaller)
                    if closed[smaller].get(rest) == support:
                        del closed[smaller][rest]
        return {shape: labellings for shape, labellings in closed.items() if labellings}

    def _grow(self, shape: Shape, matches: Ints, max_edges: int) -> None:
        table = BitTable(self.graphs, matches, self.covers)
        if len(table.graphs) < self.least:
            return
        self.found[shape] = {}
        # Only matches of a frequent pattern can grow into those of a larger one.
        matches = matches[table.flags(self._label(shape, table, matches))]
        for larger in shape.extensions() if len(shape.edges) < max_edges else ():
            alike = self._seen.setdefault(_degrees(larger.graph), [])
            if not any(next(seen.placements(larger.graph), None) for seen in alike):
                alike.append(larger)
                self._grow(larger, self.graphs.extend(matches, larger), max_edges)

    def _label(self, shape: Shape, table: BitTable, matches: Ints) -> Words:
        """Record the shape's frequent patterns that no narrower label keeps as frequent.

        Returns the matches of all its frequent patterns.
        """
        used = np.zeros(table.width, np.uint64)

        def choose(chosen: Labelling, slots: Ints, labels: Ints, sets: Words) -> None:
            """Row k has the matches that remain if `labels[k]` is put in `slots[k]` as well."""
            slot = len(chosen)
            for row in np.flatnonzero(slots == slot):
                self._spend()
                current, label = sets[row], int(labels[row])
                # Rows for slots that are already filled hold the narrower labels.
                open_rows = np.flatnonzero((slots != slot) | self.above[label, labels])
                remaining, filled = sets[open_rows] & current, slots[open_rows] <= slot
                if (remaining[filled] == current).all(1).any():
                    continue
                supports = table.support(remaining)
                if slot + 1 < matches.shape[1]:
                    kept = supports >= self.least
                    rows = open_rows[kept]
                    choose((*chosen, label), slots[rows], labels[rows], remaining[kept])
                    continue
                np.bitwise_or(used, current, out=used)
                support = int(table.support(current))
                if support not in supports:
                    self.found[shape][_canonical((*chosen, label), shape)] = support

        options = [
            (slot, label, words)
            for slot, items in enumerate(matches.T)
            for label in np.flatnonzero(self.covers[:, np.unique(self.graphs.codes[items])].any(1))
            if table.support(words := table.admitted(slot, int(label))) >= self.least
        ]
        if options:
            slots, labels, sets = map(np.array, zip(*options, strict=True))
            choose((), slots, labels, sets)
        return used

    def _spend(self) -> None:
        self.candidates += 1
        if self.candidates > self.max_candidates:
            raise LimitError(
                f"the search tried more than max_candidates={self.max_candidates:,} patterns",
                hint=ADVICE,
            )

    def _reductions(self, shape: Shape) -> Iterator[tuple[Shape, list[int]]]:
        """Each shape that is left without one edge, and the slots of `shape` that it keeps."""
        for edge in shape.edges:
            graph = shape.graph.copy()
            graph.remove_edge(*edge)
            loose = list(nx.isolates(graph))
            for dropped in loose or [None]:
                rest = graph.subgraph(set(graph) - {dropped})
                for smaller in self._seen.get(_degrees(rest), []) if rest.edges else self.found:
                    slots = next(smaller.placements(rest), None)
                    if slots and smaller in self.found:
                        yield smaller, slots


def _canonical(labels: Sequence[int], shape: Shape) -> Labelling:
    return min(tuple(labels[slot] for slot in symmetry) for symmetry in shape.symmetries)


def _degrees(graph: nx.Graph) -> tuple[int, ...]:
    return tuple(sorted(degree for _, degree in graph.degree))
