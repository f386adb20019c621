"""An order embedding that is computed up the circuit: and adds, or takes the maximum."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.methods.embeddings.atoms import Atoms, Models, atoms_of, models_of
from kcompile_runtime.methods.embeddings.embedder import Embedder, Groups
from kcompile_runtime.methods.embeddings.nogoods import find_violations
from kcompile_runtime.methods.embeddings.vocabulary import Vocabulary

_Prepared = list[tuple[Models, Tensor]]
_PULL = 0.3
_ATOMS_FOR_FULL_PULL = 400
_SEPARATED = 1e-3
_SHARPNESS = 4
_UNSHARPENED = 0.125
_MOST_SEARCHES = 1024
_MISSED = 0.5


class OrderEmbedder(Embedder[_Prepared]):
    """q(prediction) is the atoms' learned vectors, weighted by their sharpened probabilities.

    q(rules) is the coordinatewise maximum of q over the rules' models, and the distance is
    ‖relu(q(prediction) - q(rules))‖. Whatever the weights, every model is at distance 0. Training
    finds vectors that put the other assignments outside.
    """

    encoder = "order"
    _default_epochs = 10
    _default_learning_rate = 0.05
    _pairs_per_step = 1024

    def __init__(self, names: Sequence[str], mixing: Tensor, dimension: int | None = None) -> None:
        dimension = dimension or min(max(2 * len(names), 256), 1024)
        super().__init__(Vocabulary(names, mixing, dimension), dimension)

    def distance(self, rules: Tensor, predictions: Tensor) -> Tensor:
        distance: Tensor = torch.linalg.vector_norm((predictions - rules).relu(), dim=-1)
        return distance

    def _encode(self, probabilities: Tensor, atoms: Atoms, vectors: Tensor) -> Tensor:
        # An average of models is at distance 0 even if its likeliest values break a rule, so the
        # prediction is sharpened first. The part left as it was keeps a gradient when confident.
        sharp = atoms.normalize(probabilities**_SHARPNESS, (1 - probabilities) ** _SHARPNESS)
        return sharp.lerp(probabilities, _UNSHARPENED) @ vectors.to(probabilities.dtype)

    def _prepare(self, rule_sets: Sequence[Compiled]) -> _Prepared:
        find = self.vocabulary.find
        return [(models_of(compiled), find(atoms_of(compiled).names)) for compiled in rule_sets]

    def _encode_rules(self, prepared: _Prepared) -> Tensor:
        # Each coordinate is one max-sum pass over the circuit. The model that attains the maximum
        # gives its value and its gradient.
        vectors, tops = self.vocabulary().T, []
        for models, rows in prepared:
            weights = vectors.index_select(1, rows)
            tops.append((models.best(weights.detach().cpu()).to(weights) * weights).sum(1))
        return torch.stack(tops)

    def _objective(self, prepared: _Prepared, groups: Groups) -> Tensor:
        """max(1 - excess, 0) for each violating assignment, in one coordinate.

        Valid assignments are at distance 0, so this bounds the triplet loss from above. Unlike
        that loss, it has a gradient for an assignment that is still at distance 0.
        """
        tops = self._encode_rules(prepared).split([len(pairs.valid) for _, pairs in groups])
        shortfalls = []
        for top, (atoms, pairs) in zip(tops, groups, strict=True):
            vectors = self._vectors(atoms)
            valid, invalid = (side.to(vectors.dtype) for side in pairs)
            with torch.no_grad():
                chosen = _coordinates(invalid, valid, vectors, top)
            weights = torch.nn.functional.embedding(chosen, vectors.T.contiguous())
            shortfalls.append(1 - (invalid * weights).sum(-1) + top.gather(1, chosen))
        return torch.cat(shortfalls).relu().mean()

    @torch.no_grad()
    def _initialize(self, groups: Groups) -> None:
        """Each coordinate starts at one change of an atom that is seen to break the rules."""
        table = self.vocabulary.table
        seen = torch.zeros(2, len(table))
        for atoms, (valid, invalid) in groups:
            changes = torch.stack([invalid & ~valid, valid & ~invalid & atoms.is_bool])
            near = changes.count_nonzero((0, 3)) == 1
            seen[:, self.vocabulary.find(atoms.names)] += changes[:, near].count_nonzero(1)
        ranked = seen.flatten().argsort(descending=True, stable=True)
        coordinates = torch.arange(self.dimension)
        starts = ranked[coordinates % seen.count_nonzero().clamp(min=1)]
        torch.nn.init.normal_(table, std=0.5 / len(table))
        # `seen` counts the atoms that were turned on, and then those that were turned off.
        changed_atoms, turned_off = starts % len(table), starts >= len(table)
        table[changed_atoms, coordinates] = torch.where(turned_off, -1.0, 1.0)

    @torch.no_grad()
    def _after_step(self, groups: Groups, learning_rate: float) -> None:
        """Every stray weight raises the maximum over the models, so among many atoms the noise of
        the steps would hide each violation. Pull the weights in use towards 0, as an L1 term does.
        """
        table = self.vocabulary.table
        pull = torch.zeros(len(table), 1)
        for atoms, _ in groups:
            strength = _PULL * min(1, len(atoms.names) / _ATOMS_FOR_FULL_PULL)
            pull[self.vocabulary.find(atoms.names)] = strength * learning_rate
        table.sub_(table.clamp(-pull, pull))

    @torch.no_grad()
    def _cover_rare_violations(self, rule_sets: Sequence[Compiled]) -> None:
        """A nogood, as a coordinate, puts every assignment that holds it at 1 or further."""
        searches, columns = max(1, _MOST_SEARCHES // len(rule_sets)), []
        for compiled in rule_sets[:_MOST_SEARCHES]:
            rows, nogoods = find_violations(compiled, searches)
            if len(rows):
                atoms, top = atoms_of(compiled), self._encode_rules(self._prepare([compiled]))
                missed = nogoods[self.distance(top, rows @ self._vectors(atoms)) < _MISSED]
                by_name = torch.zeros(len(self.vocabulary.positions), len(missed))
                columns.append(by_name.index_copy(0, self.vocabulary.find(atoms.names), missed.T))
        if columns:
            self.vocabulary.widen(torch.cat(columns, 1))
            self.dimension = self.vocabulary.table.shape[1]


def _coordinates(invalid: Tensor, valid: Tensor, vectors: Tensor, top: Tensor) -> Tensor:
    """The coordinate that is to separate each violating assignment.

    It is the one that the assignment exceeds the most. If there is none, the rise from the valid
    partner counts too, or every pair would go to a coordinate whose weights are all near 0.
    """
    excess, chosen = (invalid @ vectors - top.unsqueeze(1)).max(-1)
    inside = excess < _SEPARATED
    stretched = (2 * invalid - valid)[inside]
    chosen[inside] = (stretched @ vectors - top[inside.nonzero()[:, 0]]).argmax(-1)
    return chosen
