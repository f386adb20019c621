"""The LENSR embedder of Xie et al. (2019): a graph network over the rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from kcompile_runtime.errors import check_choice, check_number
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.methods.embeddings.atoms import Atoms, GraphBuilder, atoms_of
from kcompile_runtime.methods.embeddings.embedder import Embedder, Groups
from kcompile_runtime.methods.embeddings.gcn import (
    GraphBatch,
    TypedConvolution,
    and_penalty,
    convolve_assignment,
    or_penalty,
)
from kcompile_runtime.methods.embeddings.rule_graphs import NodeType, graph_of
from kcompile_runtime.methods.embeddings.triplets import triplet_loss
from kcompile_runtime.methods.embeddings.vocabulary import Vocabulary
from kcompile_runtime.torch_compat.eager import cpu_by_default

FORMS = ("formula", "cnf", "ddnnf")
_WIDTH = 50
_LAYERS = 3

_Prepared = tuple[GraphBatch, Tensor]


class LensrEmbedder(Embedder[_Prepared]):
    """q is the global node's output after three graph convolutions; the distance is ‖q - q'‖².

    A prediction is the graph of one and-node over a leaf for each variable. That leaf's feature is
    its values' vectors weighted by their probabilities, where false has the negated vector of true.
    """

    encoder = "lensr"
    _default_epochs = 20
    _default_learning_rate = 0.005
    _pairs_per_step = 256

    def __init__(
        self,
        formula_graph: GraphBuilder,
        names: Sequence[str],
        mixing: Tensor,
        dimension: int | None = None,
        form: str = "ddnnf",
        typed: bool = True,
        regularizer: float = 0.0,
    ) -> None:
        super().__init__(Vocabulary(names, mixing, _WIDTH), dimension or 100)
        check_choice("form", form, FORMS)
        self._formula_graph = formula_graph
        self.form, self.typed = form, bool(typed)
        self.regularizer = check_number("regularizer", regularizer)
        # The leaf type's own feature stands for every auxiliary variable.
        self.type_features = nn.Parameter(torch.randn(len(NodeType), _WIDTH) / _WIDTH**0.5)
        widths = pairwise([_WIDTH] * _LAYERS + [self.dimension])
        self.layers = nn.ModuleList(TypedConvolution(*ends, typed) for ends in widths)

    def distance(self, rules: Tensor, predictions: Tensor) -> Tensor:
        return (predictions - rules).square().sum(-1)

    def _encode(self, probabilities: Tensor, atoms: Atoms, vectors: Tensor) -> Tensor:
        dtype = probabilities.dtype
        signed = torch.where(atoms.is_bool, 2 * probabilities - 1, probabilities)
        leaves = signed.unsqueeze(-1) * vectors.to(dtype)
        if atoms.has_choices:
            sums = leaves.new_zeros((*leaves.shape[:-2], atoms.scalars, _WIDTH))
            leaves = sums.index_add(-2, atoms.owners, leaves)
        of_global, _, of_and, *_ = self.type_features.to(dtype)
        layers = cast("list[TypedConvolution]", list(self.layers))
        return convolve_assignment(layers, leaves, of_and, of_global)

    def _prepare(self, rule_sets: Sequence[Compiled]) -> _Prepared:
        """The graphs, and each node's row among the types' features and then the names' vectors."""
        with cpu_by_default():
            graphs = [graph_of(compiled, self.form, self._formula_graph) for compiled in rule_sets]
            batch = GraphBatch(graphs, self.type_features.device)
        known = [self.vocabulary.find(atoms_of(compiled).names) for compiled in rule_sets]
        names = nn.utils.rnn.pad_sequence(known, batch_first=True)[batch.graph, batch.column]
        return batch, torch.where(batch.column < 0, batch.types, len(NodeType) + names)

    def _encode_nodes(self, prepared: _Prepared) -> Tensor:
        """`[nodes, dimension]`, the global nodes first."""
        batch, rows = prepared
        features = torch.cat([self.type_features, self.vocabulary()])
        z: Tensor = features.index_select(0, rows) * batch.sign.unsqueeze(1)
        for depth, layer in enumerate(self.layers):
            z = layer(z.relu() if depth else z, batch)
        return z

    def _encode_rules(self, prepared: _Prepared) -> Tensor:
        return self._encode_nodes(prepared)[: prepared[0].graphs]

    def _objective(self, prepared: _Prepared, groups: Groups) -> Tensor:
        """The triplet loss, plus the weighted regulariser's mean over the rule sets."""
        batch, nodes = prepared[0], self._encode_nodes(prepared)
        loss = triplet_loss(*self.distance(nodes[: batch.graphs, None], self._encode_pairs(groups)))
        if not self.regularizer:
            return loss
        penalty = or_penalty(nodes, batch) + and_penalty(nodes, batch)
        return loss + self.regularizer * penalty / batch.graphs

    def _initialize(self, groups: Groups) -> None:
        nn.init.normal_(self.vocabulary.table, std=_WIDTH**-0.5)

    def _settings(self) -> Mapping[str, Any]:
        own = {"form": self.form, "typed": self.typed, "regularizer": self.regularizer}
        return {**super()._settings(), **own}
