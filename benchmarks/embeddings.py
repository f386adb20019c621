"""Time logic embeddings: `python -m benchmarks.embeddings`.

An epoch of LENSR against dense matrices that take one graph at a time, training with default
settings, and the loss beside the semantic loss.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

import kcompile
from benchmarks.timing import duration, race, with_gradient
from examples.synthetic_formulas.data import random_formulas
from kcompile.logic_embeddings import formula_graph
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.methods.embeddings.atoms import Atoms, atoms_of
from kcompile_runtime.methods.embeddings.lensr import LensrEmbedder
from kcompile_runtime.methods.embeddings.rule_graphs import NodeType, ddnnf_graph
from kcompile_runtime.methods.embeddings.training import TripletBatch, make_batches, run_epoch
from kcompile_runtime.methods.embeddings.triplets import Pairs, draw_pairs, triplet_loss

TEN_VARIABLES = """
output x[10]: bool
rule: forall i in 0..3: x[i] -> x[i + 1] or x[i + 5]
rule: 3 <= count(x) <= 6
rule: x[0] xor x[9]
"""
TREE = "output x[{0}]: bool\nrule: forall i in 1..{0} - 1: x[i] -> x[(i - 1) // 4]"


class DenseGraph:
    """The normalised adjacency as a full matrix, built once. Node 0 is the global node."""

    def __init__(self, types: Tensor, edges: Tensor) -> None:
        self.types = types
        self.by_type = [(int(it), (types == it)[:, None]) for it in types.unique()]
        children = torch.zeros(len(types), len(types)).index_put(tuple(edges), torch.ones(()))
        self.or_children = children[types == NodeType.OR]
        self.and_children = [row.nonzero()[:, 0] for row in children[types == NodeType.AND]]
        joined = children + children.T + torch.eye(len(types))
        joined[0] = joined[:, 0] = 1
        scale = joined.sum(1).rsqrt()
        self.adjacency = scale[:, None] * joined * scale

    def convolve(self, embedder: LensrEmbedder, z: Tensor) -> Tensor:
        for depth, layer in enumerate(embedder.layers):
            z = z.relu() if depth else z
            z = self.adjacency @ sum(mask * (z @ layer.weight[it]) for it, mask in self.by_type)
        return z


@cache
def dense_rules(compiled: Compiled) -> DenseGraph:
    graph = ddnnf_graph(compiled)
    return DenseGraph(graph.node_type, graph.edge_index)


@cache
def dense_assignment(variables: int) -> DenseGraph:
    types = torch.tensor([NodeType.GLOBAL, NodeType.AND] + [NodeType.LEAF] * variables)
    return DenseGraph(
        types, torch.stack([torch.ones(variables), torch.arange(variables) + 2]).long()
    )


class DenseLensr(LensrEmbedder):
    """The same objective over bool variables, with one formula or assignment at a time."""

    def _prepare(self, rule_sets: Sequence[Compiled]) -> Sequence[Compiled]:
        return rule_sets

    def _objective(
        self, prepared: Sequence[Compiled], groups: Sequence[tuple[Atoms, Pairs]]
    ) -> Tensor:
        ((atoms, pairs),) = groups
        vectors, star = self._vectors(atoms), dense_assignment(atoms.scalars)
        hubs, losses = self.type_features[star.types[:2]], []
        for compiled, *sides in zip(prepared, *pairs, strict=True):
            graph, dense = ddnnf_graph(compiled), dense_rules(compiled)
            leaves = vectors[graph.column] * graph.sign[:, None]
            z = torch.where(graph.column[:, None] < 0, self.type_features[dense.types], leaves)
            z = dense.convolve(self, z)
            points = [
                star.convolve(self, torch.cat([hubs, (2.0 * row[:, None] - 1) * vectors]))[0]
                for row in torch.cat(sides)
            ]
            loss = triplet_loss(*self.distance(z[0], torch.stack(points)).chunk(2))
            penalty = (dense.or_children @ z - 1).square().sum()
            for children in dense.and_children:
                v = z[children]
                penalty = penalty + 2 * (v @ v.T).triu(1).square().sum()
            losses.append(loss + self.regularizer * penalty)
        return torch.stack(losses).mean()


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def time_epoch(variables: int) -> None:
    rule_sets = [it.compiled for it in random_formulas(512, variables).rules]
    names = atoms_of(rule_sets[0]).names
    sparse, dense = (
        kind(formula_graph, names, torch.zeros(0, 0), regularizer=0.1)
        for kind in (LensrEmbedder, DenseLensr)
    )
    sparse._initialize([])
    dense.load_state_dict(sparse.state_dict())
    members = [(it, draw_pairs(it, 8)) for it in rule_sets[:32]]
    checks = [(it, TripletBatch(it, members)) for it in (sparse, dense)]
    torch.testing.assert_close(*(it._objective(on.prepared, on.groups) for it, on in checks))
    for compiled in rule_sets:
        dense_rules(compiled)
    timings = []
    for embedder, repeats in ((sparse, 4), (dense, 1)):
        optimizer = torch.optim.Adam(embedder.parameters(), fused=True)
        epoch = partial(run_epoch, embedder, make_batches(embedder, rule_sets, 1), optimizer)
        timings.append(min(seconds(epoch) for _ in range(repeats)))
    print(
        f"epoch, {len(rule_sets)} formulas of {variables} variables: "
        f"{timings[0]:.3f} s, dense {timings[1]:.2f} s, {timings[1] / timings[0]:.0f} times",
        flush=True,
    )


def time_training() -> None:
    rules = kcompile.compile_text(TEN_VARIABLES)
    for encoder in ("order", "lensr"):
        started = time.perf_counter()
        kept = kcompile.train_embedder(rules, encoder=encoder).kept
        print(
            f"training on ten variables, {encoder}: {time.perf_counter() - started:.1f} s, "
            f"AUC {kept.validation_auc:.3f}",
            flush=True,
        )


def time_loss(labels: int) -> None:
    rules = kcompile.compile_text(TREE.format(labels))
    losses = {"semantic": kcompile.SemanticLoss(rules)}
    for encoder in ("order", "lensr"):
        embedder = kcompile.train_embedder(rules, encoder=encoder, epochs=1)
        losses[encoder] = kcompile.EmbeddingLoss(rules, embedder)
    logits = torch.randn(128, labels)
    timings = race({name: with_gradient(loss, logits) for name, loss in losses.items()})
    shown = ", ".join(f"{name} {duration(it)}" for name, it in timings.items())
    print(f"forward and backward, 128 rows of {labels} labels: {shown}", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    time_training()
    for variables in (6, 20):
        time_epoch(variables)
    for labels in (40, 500):
        time_loss(labels)


if __name__ == "__main__":
    main()
