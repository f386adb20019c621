"""Labelled graphs as arrays, and all the places where an unlabelled shape lies in them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kcompile_runtime.errors import InputError, LimitError
from kcompile_runtime.ir.symbols import Ints

Edge = tuple[int, int]
Words = NDArray[np.uint64]
Flags = NDArray[np.bool_]
_WORD_BITS = 64
ADVICE = "lower max_edges, raise min_support, or raise the limit"


@dataclass(frozen=True)
class Shape:
    """A connected graph. Each edge touches an earlier one's node, and nodes are numbered as met.

    Its *slots* are its nodes and then its edges. A pattern puts a label in each.
    """

    edges: tuple[Edge, ...]
    directed: bool

    @cached_property
    def nodes(self) -> int:
        return 1 + max(map(max, self.edges), default=0)

    @cached_property
    def graph(self) -> nx.Graph:
        graph = nx.DiGraph() if self.directed else nx.Graph()
        graph.add_nodes_from(range(self.nodes))
        graph.add_edges_from(
            (u, v, {"slot": self.nodes + k}) for k, (u, v) in enumerate(self.edges)
        )
        return graph

    @cached_property
    def symmetries(self) -> list[list[int]]:
        return list(self.placements(self.graph))

    def placements(self, graph: nx.Graph) -> Iterator[list[int]]:
        """For each way in which this shape is all of `graph`, the slot there of each slot here."""
        matcher = nx.isomorphism.DiGraphMatcher if self.directed else nx.isomorphism.GraphMatcher
        for image in matcher(self.graph, graph).isomorphisms_iter():
            nodes = [image[node] for node in range(self.nodes)]
            yield nodes + [graph[image[u]][image[v]]["slot"] for u, v in self.edges]

    def extensions(self) -> Iterator[Shape]:
        for v in range(self.nodes + 1):
            for u in range(min(v, self.nodes)):
                for edge in [(u, v), (v, u)] if self.directed else [(u, v)]:
                    if not self.graph.has_edge(*edge):
                        yield Shape((*self.edges, edge), self.directed)


class Graphs:
    """Many graphs as one. An *item* is a node or an arc; an undirected edge is two arcs."""

    def __init__(self, graphs: Iterable[nx.Graph], attribute: str, max_matches: int) -> None:
        self.max_matches = max_matches
        self.directed = False
        owners: list[int] = []
        nodes: list[Hashable] = []
        arcs: list[tuple[int, int, Hashable]] = []
        self.size = 0
        for at, graph in enumerate(graphs):
            self._check(graph, at, attribute)
            self.size += 1
            number = {node: len(nodes) + k for k, node in enumerate(graph)}
            owners += [at] * len(graph)
            nodes += [label for _, label in graph.nodes(attribute)]
            for node, neighbours in graph.adjacency():
                arcs += [
                    (number[node], number[v], edge.get(attribute)) for v, edge in neighbours.items()
                ]
        self.owners = np.array(owners, np.int64)
        labels = [*nodes, *(arc[2] for arc in arcs)]
        self.labels = list(dict.fromkeys(labels))
        codes = {label: code for code, label in enumerate(self.labels)}
        self.codes = np.array([codes[label] for label in labels], np.int64)
        """The position in `labels` of each item's label."""
        self._ends = np.array([arc[:2] for arc in arcs], np.int64).reshape(-1, 2).T
        self._by_end = [np.argsort(end, kind="stable") for end in self._ends]
        self._degrees = [np.bincount(end, minlength=len(nodes)) for end in self._ends]

    def _check(self, graph: Any, at: int, attribute: str) -> None:
        if not isinstance(graph, nx.Graph) or graph.is_multigraph():
            raise InputError(
                f"graph {at} must be a networkx Graph or DiGraph, not {type(graph).__name__}"
            )
        if at and graph.is_directed() != self.directed:
            raise InputError(f"graph {at} and graph 0 must both be directed, or neither")
        self.directed = graph.is_directed()
        if nx.number_of_selfloops(graph):
            raise InputError(f"graph {at} has an edge from a node to itself")
        for node, label in graph.nodes(attribute):
            if label is None:
                raise InputError(
                    f"node {node!r} of graph {at} has no '{attribute}'",
                    hint="name the attribute that holds the labels with attribute=",
                )

    def presence(self) -> csr_array:
        """Whether each graph has each of `labels`."""
        places = np.concatenate([self.owners, self.owners[self._ends[0]]]), self.codes
        return csr_array((np.ones(len(self.codes), bool), places), (self.size, len(self.labels)))

    def single_nodes(self) -> Ints:
        """The matches of the shape with no edge. A match is a row with an item for each slot."""
        return np.arange(len(self.owners))[:, None]

    def extend(self, matches: Ints, shape: Shape) -> Ints:
        """The matches of `shape`, from those of the shape without its last edge."""
        edge = shape.edges[-1]
        known = matches.shape[1] - len(shape.edges) + 1
        side = int(edge[0] >= known)
        degrees, start = self._degrees[side], matches[:, edge[side]]
        counts = degrees[start]
        if counts.sum() > self.max_matches:
            raise LimitError(
                f"a shape of {len(shape.edges)} edges has {counts.sum():,} candidate matches, "
                f"and max_matches is {self.max_matches:,}",
                hint=ADVICE,
            )
        rows = np.repeat(np.arange(len(matches)), counts)
        offsets = (np.cumsum(degrees) - degrees)[start] - (np.cumsum(counts) - counts)
        arcs = self._by_end[side][np.arange(len(rows)) + offsets[rows]]
        reached = self._ends[1 - side][arcs]
        if shape.nodes == known:
            fits = reached == matches[rows, edge[1 - side]]
        else:
            fits = (matches[rows, :known] != reached[:, None]).all(1)
        old, added = matches[rows[fits]], [reached[fits]] * (shape.nodes - known)
        return np.column_stack(
            [old[:, :known], *added, old[:, known:], len(self.owners) + arcs[fits]]
        )


class BitTable:
    """Sets of matches as bits. Each graph's matches start a new word, so graphs count quickly."""

    def __init__(self, graphs: Graphs, matches: Ints, covers: Flags) -> None:
        """`covers[label, code]` says whether a pattern's label admits a graph's label."""
        self._covers = covers
        self._codes = graphs.codes[matches]
        self.graphs, counts = np.unique(graphs.owners[matches[:, 0]], return_counts=True)
        words = (counts + _WORD_BITS - 1) // _WORD_BITS
        self.starts = np.cumsum(words) - words
        self.width = int(words.sum())
        shifts = _WORD_BITS * self.starts - (np.cumsum(counts) - counts)
        self._places = np.arange(len(matches)) + np.repeat(shifts, counts)

    def admitted(self, slot: int, label: int) -> Words:
        """The matches whose item in the slot has this label or one below it."""
        flags = np.zeros(_WORD_BITS * self.width, bool)
        flags[self._places] = self._covers[label][self._codes[:, slot]]
        return np.packbits(flags).view(np.uint64)

    def support(self, sets: Words) -> Ints:
        """How many graphs have a match in each set."""
        present = np.bitwise_or.reduceat(sets, self.starts, axis=-1) != 0
        return np.asarray(present.sum(-1))

    def counts(self, words: Words) -> Ints:
        """How many matches of the set each of `graphs` has."""
        return np.add.reduceat(np.bitwise_count(words), self.starts, dtype=np.int64)

    def flags(self, words: Words) -> Flags:
        return np.asarray(np.unpackbits(words.view(np.uint8))[self._places], bool)
