"""Noisy pictures of dashes and two dots on a grid, half of them with the dots joined."""

from __future__ import annotations

import networkx as nx
import torch
from torch import Tensor

CELL = 6
"""Pixels between neighbouring nodes."""
_NOISE = 0.25


def draw_pictures(count: int, side: int, edges: Tensor, seed: int) -> tuple[Tensor, ...]:
    """(pictures, labels, dots, dashes). `edges` is `[edges, 2]`, the lower node first."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    dots, dashes = torch.zeros(count, side * side), torch.zeros(count, len(edges))
    for row, label in enumerate(labels.tolist()):
        is_joined = None
        while is_joined != label:
            dashes[row] = torch.rand(len(edges), generator=random) < 0.5
            ends = torch.randperm(side * side, generator=random)[:2].tolist()
            graph = nx.Graph(edges[dashes[row] > 0].tolist())
            graph.add_nodes_from(ends)
            is_joined = nx.has_path(graph, *ends)
        dots[row, ends] = 1

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, 1, 1, generator=random)

    pixels = torch.arange(side * CELL) + 0.5

    def blob(node: Tensor, height: float, width: float) -> Tensor:
        """A stroke near a place on the grid, with its own offset and brightness in each picture."""
        down = pixels[:, None] - (node[0] + 0.5) * CELL - uniform(-0.7, 0.7)
        across = pixels - (node[1] + 0.5) * CELL - uniform(-0.7, 0.7)
        return uniform(0.6, 1) * (-((down / height) ** 2)).exp() * (-((across / width) ** 2)).exp()

    places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).float()
    pictures = _NOISE * torch.randn(count, side * CELL, side * CELL, generator=random)
    for node, place in enumerate(places):
        pictures += 1.5 * dots[:, node, None, None] * blob(place, 1.5, 1.5)
    for edge, (one, other) in enumerate(edges.tolist()):
        size = (0.8, 2.0) if other == one + 1 else (2.0, 0.8)
        pictures += dashes[:, edge, None, None] * blob(places[[one, other]].mean(0), *size)
    return pictures[:, None], labels, dots, dashes
