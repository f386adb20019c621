"""Regression from twenty noisy labels, with a range and monotonicity on unlabelled cars."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import kcompile
from examples.common import Results, example_parser, fit, mlp, read_lines, standardize, take

FEATURES = ("displacement", "horsepower", "weight", "cylinders", "acceleration", "model_year")
LABELLED, VALIDATED = 20, 20
NOISE = 6.0
STRENGTHS = (0.3, 1, 3)


class Economy(nn.Module):
    """Miles per gallon, starting from the labels' mean."""

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.network = mlp(len(FEATURES), 64, 64, 1)
        self.mean, self.scale = labels.nanmean().item(), 10.0

    def forward(self, features: Tensor) -> Tensor:
        return self.mean + self.scale * self.network(features)[:, 0]


def read_cars(folder: Path) -> tuple[Tensor, Tensor]:
    """The cars whose features are all known."""
    cars = [
        [car[column] for column in (*FEATURES, "mpg")]
        for car in csv.DictReader(read_lines(folder / "mpg.csv"))
    ]
    table = torch.tensor([[float(cell) for cell in car] for car in cars if all(car)])
    return table[:, :-1], table[:, -1]


def error(predicted: Tensor, true: Tensor) -> float:
    return (predicted - true).square().mean().sqrt().item()


def train(
    physics: kcompile.NumericLoss,
    strength: float,
    rows: tuple[Tensor, ...],
    valid: tuple[Tensor, ...],
    epochs: int,
) -> tuple[nn.Module, list[float]]:
    model = Economy(rows[1])

    def loss(features: Tensor, labels: Tensor) -> Tensor:
        mpg, known = model(features), ~labels.isnan()
        task = (mpg[known] - labels[known]).square().mean() / NOISE
        # Standardising keeps each feature's order, which is all that monotonicity looks at.
        given = dict(zip(FEATURES[:3], features.T, strict=False))
        return task + strength * physics({"mpg": mpg}, given) if strength else task

    def score() -> float:
        return -error(model(valid[0]), valid[1])

    options = {"epochs": epochs, "batch_size": None, "learning_rate": 3e-3}
    return model, fit(model, loss, rows, score=score, **options)


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("auto_mpg", __doc__, epochs=100, data="mpg.csv").parse_args(argv)
    physics = kcompile.NumericLoss(kcompile.compile(Path(__file__).with_name("rules.kr")))
    cars = read_cars(arguments.data)
    results = Results()
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        order = torch.randperm(len(cars[0]))
        parts = [take(cars, rows) for rows in order.tensor_split([VALIDATED, len(order) * 6 // 10])]
        (valid_x, valid_y), (x, y), (test_x, test_y) = parts
        x, valid_x, test_x = standardize(x, valid_x, test_x)
        y, valid_y = (labels + NOISE * torch.randn(len(labels)) for labels in (y, valid_y))
        y[LABELLED:] = torch.nan
        results.add("mean label", {"error": error(y.nanmean(), test_y)})
        for method, strengths in (("network alone", [0]), ("with NumericLoss", STRENGTHS)):
            runs = []
            for strength in strengths:
                torch.manual_seed(seed)
                runs.append(train(physics, strength, (x, y), (valid_x, valid_y), arguments.epochs))
            model, curve = max(runs, key=lambda run: max(run[1]))
            results.add(method, {"error": error(model(test_x), test_y)}, curve)
    results.show(arguments.out / "error.png", "error", "minus the validation error")
    return results


if __name__ == "__main__":
    main()
