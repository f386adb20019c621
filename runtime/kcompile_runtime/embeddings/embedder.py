"""What the two encoders share: the variables' vectors and the public methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kcompile_runtime.embeddings.atoms import Atoms
from kcompile_runtime.embeddings.triplets import Pairs
from kcompile_runtime.errors import InputError, did_you_mean, listing
from kcompile_runtime.files import FilePath
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.losses.base import as_rules
from kcompile_runtime.rules import Rules
from kcompile_runtime.tensors import Given, Tensors

RuleSets = Rules | FilePath | Sequence[Rules | FilePath]
Prepared = TypeVar("Prepared")


def as_rule_sets(rules: RuleSets) -> list[Rules]:
    if isinstance(rules, str) or not isinstance(rules, Sequence):
        return [as_rules(rules)]
    if not rules:
        raise InputError("expected at least one rule set, not an empty list")
    return [as_rules(it) for it in rules]


class Epoch(NamedTuple):
    """The training objective, and the triplet loss and the AUC on the validation pairs."""

    loss: float
    validation_loss: float
    validation_auc: float


class Vocabulary(nn.Module):
    """A vector for each column's name. The first names have learned vectors. The last
    `len(supplied)` have the user's, through a learned linear map."""

    supplied: Tensor

    def __init__(self, names: Sequence[str], supplied: Tensor, width: int) -> None:
        super().__init__()
        self.positions = {name: at for at, name in enumerate(names)}
        self.register_buffer("supplied", supplied)
        self.learned = nn.Parameter(torch.zeros(len(names) - len(supplied), width))
        self.projection = nn.Parameter(torch.zeros(supplied.shape[1], width))

    def forward(self) -> Tensor:
        """`[names, width]`."""
        if not len(self.supplied):
            return self.learned
        return torch.cat([self.learned, self.supplied @ self.projection])

    @torch.no_grad()
    def start_at(self, vectors: Tensor) -> None:
        """Set the vectors, as nearly as the supplied features allow."""
        learned, rest = vectors.split([len(self.learned), len(self.supplied)])
        self.learned.copy_(learned)
        self.projection.copy_(torch.linalg.pinv(self.supplied) @ rest)

    def find(self, names: Sequence[str]) -> Tensor:
        unknown = [name for name in names if name not in self.positions]
        if unknown:
            raise InputError(
                f"the embedder has no vector for {listing(map(repr, unknown))}",
                hint=did_you_mean(unknown[0], self.positions)
                or "train it on rules that declare these variables, or supply their features",
            )
        return torch.tensor([self.positions[it] for it in names], device=self.learned.device)


class Embedder(nn.Module, ABC, Generic[Prepared]):
    """Maps rule sets and predictions into one space. `train_embedder` makes one.

    A variable is known by its column's name, so any rule set over known names can be embedded.
    """

    encoder: ClassVar[str]
    learning_rate: ClassVar[float]
    pairs_per_step: ClassVar[int]

    def __init__(self, vocabulary: Vocabulary, dimension: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.dimension = dimension
        self.history: list[Epoch] = []

    @property
    def kept(self) -> Epoch:
        """The epoch whose weights the embedder has."""
        return min(self.history, key=lambda epoch: epoch.validation_loss)

    def embed_rules(self, rules: RuleSets) -> Tensor:
        """`[dimension]`, or `[rule sets, dimension]` for a list."""
        embedded = self.encode_rules(self.prepare([it.compiled for it in as_rule_sets(rules)]))
        return (
            embedded if isinstance(rules, Sequence) and not isinstance(rules, str) else embedded[0]
        )

    def embed(
        self, rules: Rules | FilePath, x: Tensors, given: Given = None, inputs: str = "logits"
    ) -> Tensor:
        """Predictions as `[..., dimension]`. Of `rules`, only the declarations are read."""
        rules = as_rules(rules)
        atoms = Atoms(rules.compiled).to(self.vocabulary.learned.device)
        return self.encode(atoms.probabilities(rules, x, given, inputs), atoms, self.vectors(atoms))

    def save(self, path: FilePath) -> None:
        from kcompile_runtime.embeddings.storage import save_embedder

        save_embedder(self, path)

    def vectors(self, atoms: Atoms) -> Tensor:
        """`[atoms, width]`."""
        vectors: Tensor = self.vocabulary()
        return vectors.index_select(0, self.vocabulary.find(atoms.names))

    @abstractmethod
    def distance(self, rules: Tensor, predictions: Tensor) -> Tensor:
        """From embedded rules to embedded predictions. Their leading axes broadcast."""

    @abstractmethod
    def encode(self, probabilities: Tensor, atoms: Atoms, vectors: Tensor) -> Tensor:
        """`[..., atoms]` to `[..., dimension]`, in the type of `probabilities`."""

    @abstractmethod
    def prepare(self, rule_sets: Sequence[Compiled]) -> Prepared:
        """The part of embedding these rule sets that training does not change."""

    @abstractmethod
    def encode_rules(self, prepared: Prepared) -> Tensor:
        """`[rule sets, dimension]`."""

    @abstractmethod
    def objective(self, prepared: Prepared, groups: Sequence[tuple[Atoms, Pairs]]) -> Tensor:
        """The training loss. `groups` has the rule sets' pairs, in runs with the same atoms."""

    @abstractmethod
    def initialize(self, groups: Sequence[tuple[Atoms, Pairs]]) -> None:
        """Draw the first weights, given the training pairs."""

    def after_step(self, learning_rate: float) -> None:
        """Adjust the weights after each step of the optimiser."""

    def settings(self) -> Mapping[str, Any]:
        """The constructor's keywords."""
        return {"dimension": self.dimension}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
