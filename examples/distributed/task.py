"""A model that learns its soft rules' weights, and data that follows the written ones."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import kcompile

RULES = Path(__file__).with_name("rules.kr")
FEATURES = 8


class Classifier(nn.Module):
    """The loss is a submodule that `forward` calls, so its weights are averaged like any other."""

    def __init__(self) -> None:
        super().__init__()
        rules = kcompile.compile(RULES).learn_weights()
        nn.init.zeros_(rules.weights)  # Forget the written weights, to see them come back.
        self.network = nn.Linear(FEATURES, len(rules.columns))
        self.likelihood = kcompile.ConstrainedNLLLoss(rules)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.likelihood(self.network(features), labels)


def make_dataset(rows: int = 20_000) -> TensorDataset:
    """The same rows in every process."""
    rules, generator = kcompile.compile(RULES), torch.Generator().manual_seed(0)
    features = torch.randn(rows, FEATURES, generator=generator)
    logits = features @ torch.randn(FEATURES, len(rules.columns), generator=generator) / 3
    return TensorDataset(features, rules.sample(logits, 1, generator=generator)[0])


def save_rules(model: Classifier, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.likelihood.rules.save(folder / "learned.pt")
    print(f"{model.likelihood.rules}\nwrote {folder / 'learned.pt'}")
