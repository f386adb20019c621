"""Classify papers from few labels, with a `LaplacianLoss` that makes linked papers agree.

The network reads only a paper's words: the citations reach it through the loss alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent
from examples.common.facts import compile_facts


class Setting(NamedTuple):
    weight: float = 0.0
    dropout: float = 0.0


# The validation papers choose one for each method. The loss would penalise dropout's noise too.
SETTINGS = {
    "network alone": [Setting(), Setting(dropout=0.5)],
    "with LaplacianLoss": [Setting(weight) for weight in (3, 10, 30, 100)],
}


def train(
    data: dict[str, Tensor],
    smooth: kcompile.LaplacianLoss,
    setting: Setting,
    seed: int,
    epochs: int,
) -> tuple[list[float], float]:
    """The validation accuracy after each epoch, and the test accuracy of the best epoch."""
    torch.manual_seed(seed)
    x, y = data["x"].float().to_sparse(), data["y"]
    model = mlp(x.shape[1], 32, int(y.max()) + 1, dropout=setting.dropout)

    def loss(labelled: Tensor) -> Tensor:
        logits = model(x)
        return cross_entropy(logits[labelled], y[labelled]) + setting.weight * smooth(
            logits.softmax(1)
        )

    def accuracy(part: str) -> float:
        return percent(model(x)[data[part]].argmax(1) == y[data[part]])

    curve = fit(
        model,
        loss,
        (data["train"],),
        epochs=epochs,
        batch_size=None,
        learning_rate=0.01,
        weight_decay=1.0,
        score=lambda: accuracy("valid"),
    )
    return curve, accuracy("test")


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("cora", __doc__, epochs=200, data="cora.npz").parse_args(argv)
    with np.load(arguments.data / "cora.npz") as archive:
        data = {name: torch.from_numpy(array).long() for name, array in archive.items()}
    source, papers = Path(__file__).with_name("rules.kr"), {"PAPERS": len(data["x"])}
    rules = compile_facts(source, arguments.out, papers, citations=data["edges"].tolist())
    smooth = kcompile.LaplacianLoss(rules, "cites")

    results = Results(decimals=1)
    commonest = data["y"][data["valid"]].mode().values
    results.add("commonest class", {"accuracy": percent(data["y"][data["test"]] == commonest)})
    for method, settings in SETTINGS.items():
        best = max(
            settings, key=lambda setting: max(train(data, smooth, setting, 0, arguments.epochs)[0])
        )
        print(f"{method} uses {best}")
        for seed in range(arguments.seeds):
            curve, accuracy = train(data, smooth, best, seed, arguments.epochs)
            results.add(method, {"accuracy": accuracy}, curve)
    results.show(arguments.out / "accuracy.png", "accuracy", "validation accuracy")
    return results


if __name__ == "__main__":
    main()
