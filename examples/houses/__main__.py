"""Filling in the missing cells of house sales, so that every completed row obeys the rules."""

from __future__ import annotations

import contextlib
import csv
import io
import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

import kcompile
from examples.common import Results, Rows, example_parser, fit, mlp, percent, read_lines, split_rows

MISSING = 0.3
STRENGTHS = (0.1, 1.0)
HERE = Path(__file__).parent
Layer = Callable[[Tensor, Tensor], Tensor]
"""From completed rows and which of their cells are known, to corrected rows."""


def read_houses(path: Path, columns: Sequence[str]) -> Tensor:
    rows = csv.DictReader(read_lines(path))
    return torch.tensor([[float(row[column]) for column in columns] for row in rows])


def shield(columns: list[str]) -> Layer:
    """PiShield takes no disjunction or guard, so it gets the one equation and may move any cell."""
    from pishield.shield_layer import build_shield_layer

    names = ("sqft_living", "sqft_above", "sqft_basement")
    whole, above, below = (f"y_{columns.index(name)}" for name in names)
    ordering = " ".join(f"y_{at}" for at in range(len(columns)))
    lines = f"{whole} - {above} - {below} >= 0", f"{above} + {below} - {whole} >= 0"
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (path := Path(folder) / "area.txt").write_text("\n".join([f"ordering {ordering}", *lines]))
        layer = build_shield_layer(len(columns), str(path), requirements_type="linear")
    return lambda houses, _: layer(houses)


class Imputer(torch.nn.Module):
    def __init__(self, houses: Tensor, layer: Layer | None) -> None:
        super().__init__()
        self.mean, self.deviation, self.layer = houses.mean(0), deviations(houses), layer
        self.network = mlp(2 * houses.shape[1], 128, 128, houses.shape[1])

    def forward(self, houses: Tensor, known: Tensor) -> Tensor:
        seen = torch.where(known, (houses - self.mean) / self.deviation, 0)
        guesses = self.network(torch.cat([seen, known], 1)) * self.deviation + self.mean
        completed = torch.where(known, houses, guesses)
        return self.layer(completed, known) if self.layer else completed

    def error(self, completed: Tensor, houses: Tensor, known: Tensor) -> Tensor:
        """The squared error in standard deviations, for each missing cell."""
        return ((completed - houses) / self.deviation).square().sum() / (~known).sum()


def deviations(houses: Tensor) -> Tensor:
    return houses.std(0).clamp_min(0.01)


def hide(houses: Tensor) -> Tensor:
    """Which cells are known."""
    return torch.rand_like(houses) > MISSING


def train(
    model: Imputer, penalty: Callable[[Tensor], Tensor] | None, rows: Rows, valid: Rows, epochs: int
) -> list[float]:
    def loss(houses: Tensor) -> Tensor:
        completed = model(houses, known := hide(houses))
        return model.error(completed, houses, known) + (penalty(completed) if penalty else 0)

    def score() -> float:
        return -model.error(model(*valid), *valid).item()

    options = {"epochs": epochs, "batch_size": 256, "learning_rate": 0.01, "one_cycle": True}
    return fit(model, loss, rows, score=score, **options)


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("houses", __doc__, epochs=15, data="houses.csv").parse_args(argv)
    rules, imputing = (kcompile.compile(HERE / name) for name in ("rules.kr", "imputing.kr"))
    columns = [name.removeprefix("house[").removesuffix("]") for name in rules.columns]
    houses = read_houses(arguments.data / "houses.csv", columns)
    print(kcompile.compile(HERE / "published.kr").report(houses))
    torch.manual_seed(0)
    rows, (valid,), (test,) = split_rows((houses,), 0.8, 0.9)
    scale, numeric = deviations(rows[0]), kcompile.NumericLoss(rules)
    # Each rule's violation is in the units of its sides, so it is divided by a typical one.
    units = numeric.violation(rows[0] + scale * torch.randn_like(rows[0])).mean(0).clamp_min(1)

    def project(completed: Tensor, known: Tensor) -> Tensor:
        return imputing.project(
            completed, {"known": known, "value": completed.detach()}, scale=scale
        )

    def penalty(strength: float) -> Callable[[Tensor], Tensor]:
        return lambda completed: strength * (numeric.violation(completed) / units).sum(1).mean()

    methods = {"no rules": (None, None)}
    methods |= {f"NumericLoss x {each:g}": (None, penalty(each)) for each in STRENGTHS}
    if find_spec("pishield"):
        methods["PiShield"] = shield(columns), None
    methods["project"] = project, None
    results = Results(decimals=3)

    def add(method: str, model: Imputer, known: Tensor, curve: Sequence[float] = ()) -> None:
        completed = model(test, known).detach()
        broken = rules.report(completed)["area"].rate
        is_valid = imputing.satisfied(completed, {"known": known, "value": test})
        metrics = {"valid (%)": percent(is_valid), "area adds up (%)": 100 * (1 - broken)}
        error = model.error(completed, test, known).sqrt().item()
        results.add(method, {**metrics, "error": error}, curve)

    for seed in range(arguments.seeds):
        for method, (layer, extra) in methods.items():
            torch.manual_seed(seed)
            known, model = hide(test), Imputer(rows[0], layer)
            add(
                method,
                model,
                known,
                train(model, extra, rows, (valid, hide(valid)), arguments.epochs),
            )
            if method == "no rules":
                model.layer = project
                add("no rules, then project", model, known)
    results.show(arguments.out / "valid.png", "valid (%)", "minus the validation error")
    return results


if __name__ == "__main__":
    main()
