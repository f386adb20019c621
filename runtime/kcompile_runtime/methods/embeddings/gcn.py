"""LENSR's graph convolution and regularisers (Xie et al. 2019), on batches of sparse graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kcompile_runtime.methods.embeddings.rule_graphs import NodeType
from kcompile_runtime.torch_compat.geometric import Batch, Data, cumsum, gcn_norm, to_undirected


class GraphBatch:
    """Graphs side by side, with all that does not depend on the weights worked out once.

    Nodes are ordered by type, so that a typed layer is one product for each type, and node g is
    the global node of graph g.
    """

    def __init__(self, graphs: Sequence[Data], device: torch.device) -> None:
        batch = Batch.from_data_list(list(graphs)).to(device)
        self.graphs = len(graphs)
        self.types, order = batch.node_type.sort(stable=True)
        self.counts: list[int] = self.types.bincount(minlength=len(NodeType)).tolist()
        self.graph, self.column, self.sign = (
            batch.batch[order],
            batch.column[order],
            batch.sign[order],
        )
        nodes = len(order)
        self.edges = order.argsort()[batch.edge_index]
        to_global = torch.stack([self.graph, torch.arange(nodes, device=device)])[:, self.graphs :]
        undirected = to_undirected(torch.cat([self.edges, to_global], 1), num_nodes=nodes)
        (rows, neighbours), weights = gcn_norm(undirected, num_nodes=nodes, dtype=torch.float64)
        by_row = rows.argsort(stable=True)
        self._neighbours, self._weights = neighbours[by_row], weights[by_row]
        self._starts = cumsum(rows.bincount())[:-1]

    def spread(self, z: Tensor) -> Tensor:
        """D^-1/2 (A + I) D^-1/2 z."""
        weights = self._weights.to(z.dtype)
        return functional.embedding_bag(
            self._neighbours, z, self._starts, mode="sum", per_sample_weights=weights
        )

    @cached_property
    def or_children(self) -> tuple[Tensor, Tensor]:
        """The or-nodes' children in one list, and how many each has."""
        return self._children(NodeType.OR)

    @cached_property
    def and_children(self) -> list[tuple[Tensor, Tensor]]:
        """Tables `[and-nodes, fan-in]` of children, less than half padding, with their masks."""
        children, fan_ins = self._children(NodeType.AND)
        starts, widths = cumsum(fan_ins)[:-1], 2 ** fan_ins.clamp(min=1).log2().ceil().long()
        tables = []
        for width in widths[fan_ins > 1].unique().tolist():
            chosen, steps = widths == width, torch.arange(width, device=children.device)
            present = steps < fan_ins[chosen, None]
            tables.append((children[(starts[chosen, None] + steps) * present], present))
        return tables

    def _children(self, node_type: NodeType) -> tuple[Tensor, Tensor]:
        parents, children = self.edges[:, self.types[self.edges[0]] == node_type]
        fan_ins = parents.bincount(minlength=len(self.types))[self.types == node_type]
        return children[parents.argsort(stable=True)], fan_ins


class _Spread(torch.autograd.Function):
    """The adjacency is symmetric, so the backward pass is the forward pass and needs no sort."""

    @staticmethod
    def forward(context: Any, z: Tensor, batch: GraphBatch) -> Tensor:
        context.batch = batch
        return batch.spread(z.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.batch.spread(gradient.contiguous()), None


class TypedConvolution(nn.Module):
    """D^-1/2 (A + I) D^-1/2 Z W, where each row of Z meets the W of its node's type."""

    def __init__(self, inputs: int, outputs: int, typed: bool) -> None:
        super().__init__()
        scale = math.sqrt(2 / inputs)
        self.weight = nn.Parameter(
            scale * torch.randn(len(NodeType) if typed else 1, inputs, outputs)
        )

    def _weights(self, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """W for each node type, in their order."""
        return self.weight.to(dtype).expand(len(NodeType), -1, -1).unbind()

    def forward(self, z: Tensor, batch: GraphBatch) -> Tensor:
        by_type = zip(z.split(batch.counts), self._weights(z.dtype), strict=True)
        messages = torch.cat([part @ weight for part, weight in by_type])
        spread: Tensor = _Spread.apply(messages, batch)  # type: ignore[no-untyped-call]
        return spread


def convolve_assignment(
    layers: Sequence[TypedConvolution], leaves: Tensor, conjunction: Tensor, whole: Tensor
) -> Tensor:
    """The global node's output for graphs of one and-node over `leaves`, `[..., n, features]`.

    The graph is always the same, so the layers are applied in closed form. A leaf has degree 3;
    the and-node and the global node have degree n + 2, and the same neighbours.
    """
    degree = leaves.shape[-2] + 2
    across = 1 / math.sqrt(3 * degree)
    for layer in layers:
        of_global, of_leaf, of_and, *_ = layer._weights(leaves.dtype)
        hubs = conjunction @ of_and + whole @ of_global
        whole = across * leaves.sum(-2) @ of_leaf + hubs / degree
        if layer is not layers[-1]:
            own = leaves @ (of_leaf / 3)
            leaves = own.add_(across * hubs.unsqueeze(-2)).relu_()
            conjunction = whole = whole.relu()
    return whole


def or_penalty(z: Tensor, batch: GraphBatch) -> Tensor:
    """‖Σ children - 1‖², summed over the or-nodes."""
    children, fan_ins = batch.or_children
    owners = torch.repeat_interleave(fan_ins)
    sums = z.new_zeros(len(fan_ins), z.shape[1]).index_add(0, owners, z.index_select(0, children))
    return (sums - 1).square().sum()


def and_penalty(z: Tensor, batch: GraphBatch) -> Tensor:
    """‖VᵀV - diag(VᵀV)‖², summed over the and-nodes, where V has a column for each child."""
    total = z.new_zeros(())
    for children, present in batch.and_children:
        rows = functional.embedding(children, z) * present.unsqueeze(-1)
        fan_in, width = rows.shape[1:]
        if fan_in <= width:
            total = total + 2 * (rows @ rows.mT).triu(1).square().sum()
        else:
            # VVᵀ has the norm of VᵀV, and its size does not grow with the fan-in.
            total = total + (rows.mT @ rows).square().sum() - rows.square().sum(-1).square().sum()
    return total
