"""An order embedding that is computed up the circuit: and adds, or takes the maximum."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kcompile_runtime.embeddings.atoms import Atoms, Models, atoms_of, models_of
from kcompile_runtime.embeddings.embedder import Embedder, Vocabulary
from kcompile_runtime.embeddings.triplets import Pairs
from kcompile_runtime.ir.compiled import Compiled

_Prepared = list[tuple[Models, Tensor]]
SHRINK = 0.3
NOISE = 0.5
PULL = 1.0


class OrderEmbedder(Embedder[_Prepared]):
    """q(prediction) is the sum of the atoms' learned vectors, weighted by their probabilities.

    q(rules) is the coordinatewise maximum of q over the rules' models, and the distance is
    ‖relu(q(prediction) - q(rules))‖. Whatever the weights, every model is at distance 0. Training
    finds vectors that put the other assignments outside.
    """

    encoder = "order"
    learning_rate = 0.05
    pairs_per_step = 1024

    def __init__(
        self, names: Sequence[str], supplied: Tensor, dimension: int | None = None
    ) -> None:
        dimension = dimension or min(max(2 * len(names), 256), 1024)
        super().__init__(Vocabulary(names, supplied, dimension), dimension)

    def distance(self, rules: Tensor, predictions: Tensor) -> Tensor:
        distance: Tensor = torch.linalg.vector_norm((predictions - rules).relu(), dim=-1)
        return distance

    def encode(self, probabilities: Tensor, atoms: Atoms, vectors: Tensor) -> Tensor:
        return probabilities @ vectors.to(probabilities.dtype)

    def prepare(self, rule_sets: Sequence[Compiled]) -> _Prepared:
        find = self.vocabulary.find
        return [(models_of(it), find(atoms_of(it).names)) for it in rule_sets]

    def encode_rules(self, prepared: _Prepared) -> Tensor:
        # Each coordinate is one max-sum pass over the circuit. The model that attains the maximum
        # gives its value and its gradient.
        vectors, tops = self.vocabulary().T, []
        for models, rows in prepared:
            weights = vectors.index_select(1, rows)
            tops.append((models.best(weights.detach().cpu()).to(weights) * weights).sum(1))
        return torch.stack(tops)

    def objective(self, prepared: _Prepared, groups: Sequence[tuple[Atoms, Pairs]]) -> Tensor:
        """max(1 - excess, 0) for each violating assignment, in one coordinate.

        Valid assignments are at distance 0, so this bounds the triplet loss from above. Unlike
        that loss, it has a gradient for an assignment that is still at distance 0.
        """
        tops = self.encode_rules(prepared).split([len(pairs.valid) for _, pairs in groups])
        shortfalls = []
        for top, (atoms, pairs) in zip(tops, groups, strict=True):
            vectors, invalid = self.vectors(atoms), pairs.invalid.float()
            with torch.no_grad():
                # The coordinate is the one with the highest excess plus rise from the valid
                # partner. Excess alone would send every pair to a coordinate that is all zeros.
                stretched = invalid + PULL * (invalid - pairs.valid.float())
                chosen = (stretched @ vectors - top.unsqueeze(1)).argmax(-1)
            weights = torch.nn.functional.embedding(chosen, vectors.T.contiguous())
            shortfalls.append(1 - (invalid * weights).sum(-1) + top.gather(1, chosen))
        return torch.cat(shortfalls).relu().mean()

    def initialize(self, groups: Sequence[tuple[Atoms, Pairs]]) -> None:
        """Each coordinate starts at one change of a column that is seen to break the rules."""
        names = len(self.vocabulary.positions)
        seen = torch.zeros(2, names)
        for atoms, (valid, invalid) in groups:
            changes = torch.stack([invalid & ~valid, valid & ~invalid & atoms.is_bool])
            near = changes.sum((0, 3)) == 1
            seen[:, self.vocabulary.find(atoms.names)] += changes[:, near].sum(1)
        ranked = seen.flatten().argsort(descending=True, stable=True)[
            : max(1, int(seen.count_nonzero()))
        ]
        starts = ranked[torch.arange(self.dimension) % len(ranked)]
        vectors = NOISE / names * torch.randn(names, self.dimension)
        vectors[starts % names, torch.arange(self.dimension)] = 1 - 2.0 * (starts // names)
        self.vocabulary.start_at(vectors)

    @torch.no_grad()
    def after_step(self, learning_rate: float) -> None:
        # Every stray weight raises the maximum over the models, so weights shrink towards 0.
        learned = self.vocabulary.learned
        learned.copy_(torch.nn.functional.softshrink(learned, SHRINK * learning_rate))
