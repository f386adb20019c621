"""Placing an acyclic graph in layers, with few crossings and short edges."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

_COLUMN_GAP, _ROW_GAP = 14, 44
_SWEEPS = 12

Point = tuple[float, float]


class Placement(NamedTuple):
    """Each node's top left corner, and each edge's points, which alternate between the top and the
    bottom of a layer's gap. The picture starts at (0, 0)."""

    corners: list[Point]
    routes: list[list[Point]]
    width: float
    height: float


def lay_out(sizes: Sequence[Point], edges: Sequence[tuple[int, int]]) -> Placement:
    """Every edge points down. `sizes` has each node's width and height."""
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(sizes)))
    graph.add_edges_from(edges)
    layers = [list(layer) for layer in nx.topological_generations(graph)]
    level = {node: depth for depth, layer in enumerate(layers) for node in layer}
    widths = [width for width, _ in sizes]
    chains = []
    for parent, child in edges:
        # An edge keeps a slot in each layer that it passes, so that it crosses no box.
        slots = range(len(widths), len(widths) + level[child] - level[parent] - 1)
        for depth, slot in enumerate(slots, level[parent] + 1):
            layers[depth].append(slot)
            widths.append(0)
        chains.append([parent, *slots, child])
    centres = _centres(
        layers, widths, nx.DiGraph(edge for chain in chains for edge in pairwise(chain))
    )

    heights = [max(sizes[node][1] for node in layer if node < len(sizes)) for layer in layers]
    tops = [0.0, *np.cumsum(np.add(heights, _ROW_GAP)).tolist()]
    routes = []
    for chain in chains:
        route = [(centres[chain[0]], tops[level[chain[0]]] + sizes[chain[0]][1])]
        for depth, (upper, lower) in enumerate(pairwise(chain), level[chain[0]] + 1):
            route += [(centres[upper], tops[depth] - _ROW_GAP), (centres[lower], tops[depth])]
        routes.append(route)
    return Placement(
        [(centres[node] - widths[node] / 2, tops[level[node]]) for node in range(len(sizes))],
        routes,
        max(centre + widths[node] / 2 for node, centre in centres.items()),
        tops[-1] - _ROW_GAP,
    )


def _centres(layers: list[list[int]], widths: list[float], links: nx.DiGraph) -> dict[int, float]:
    """Sweep down and up, moving each node towards the mean of its neighbours."""
    centres = dict.fromkeys(range(len(widths)), 0.0)
    links.add_nodes_from(centres)
    for sweep in range(_SWEEPS):
        neighbours = links.pred if sweep % 2 == 0 else links.to_undirected(as_view=True).adj
        for layer in layers if sweep % 2 == 0 else reversed(layers):
            wanted = {
                node: fmean(centres[near] for near in neighbours[node] or [node]) for node in layer
            }
            layer.sort(key=wanted.__getitem__)
            room = np.array([widths[node] + _COLUMN_GAP for node in layer])
            packed = room.cumsum() - room / 2
            # The least-squares move that keeps the order and the gaps.
            shifts = isotonic_regression([wanted[node] for node in layer] - packed).x
            centres.update(zip(layer, (packed + shifts).tolist(), strict=True))
    left = min(centre - widths[node] / 2 for node, centre in centres.items())
    return {node: centre - left for node, centre in centres.items()}
