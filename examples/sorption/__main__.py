"""A sorption isotherm's terms as features, and the error beyond the training range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import kcompile
from examples.common import Results, Rows, example_parser, fit, mlp, standardize

NOISE = 0.02


def measure(count: int, pressures: tuple[float, float], temperatures: tuple[float, float]) -> Rows:
    """Rows of (pressure, temperature, carbon content), and the uptake in mmol/g, without noise.

    The solid has two kinds of site, and neither has the constants of the rule file.
    """
    ranges = pressures, temperatures, (0.5, 1.0)
    pressure, temperature, carbon = (torch.empty(count).uniform_(*ends) for ends in ranges)

    def site(affinity: float, heat: float) -> Tensor:
        load = affinity * (heat / 8.314 * (1 / temperature - 1 / 300)).exp() * pressure
        return load / (1 + load)

    uptake = carbon * (1.5 * site(1.5, 15000) + 2.5 * site(0.25, 10000))
    return torch.stack([pressure, temperature, carbon], 1), uptake


def errors(
    features: Callable[[Tensor], Tensor], parts: list[Rows], epochs: int
) -> dict[str, float]:
    """`parts` are the training and validation rows, and the tests inside and outside the range."""
    train, valid, *tests = zip(
        standardize(*(features(rows) for rows, _ in parts)), (y for _, y in parts), strict=True
    )
    model = mlp(train[0].shape[1], 32, 32, 1)

    def error(x: Tensor, y: Tensor) -> Tensor:
        return (model(x)[:, 0] - y).square().mean()

    options = {"epochs": epochs, "batch_size": 64, "learning_rate": 0.01, "one_cycle": True}
    fit(model, error, train, score=lambda: -error(*valid).item(), **options)
    names = "inside", "at higher pressure", "at higher temperature"
    return {name: error(*test).sqrt().item() for name, test in zip(names, tests, strict=True)}


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("sorption", __doc__, epochs=150, data=None).parse_args(argv)
    rules = kcompile.compile(Path(__file__).with_name("rules.kr"))

    def terms(rows: Tensor) -> Tensor:
        given = {"pressure": rows[:, 0], "temperature": rows[:, 1]}
        names = "coverage", "root_coverage"
        return torch.stack([rules.evaluate({}, name, given) for name in names], 1)

    methods = {
        "inputs alone": lambda rows: rows,
        "inputs and terms": lambda rows: torch.cat([rows, terms(rows)], 1),
        "terms for pressure and temperature": lambda rows: torch.cat([rows[:, 2:], terms(rows)], 1),
    }
    results, low, cool = Results(decimals=3), (0.1, 4.0), (290.0, 330.0)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        measured = [measure(count, low, cool) for count in (256, 64)]
        parts = [(rows, uptake + NOISE * torch.randn_like(uptake)) for rows, uptake in measured]
        parts += [
            measure(1000, *ends) for ends in [(low, cool), ((4, 15), cool), (low, (330, 400))]
        ]
        for method, features in methods.items():
            results.add(method, errors(features, parts, arguments.epochs))
    results.show(arguments.out / "error.png", "at higher pressure")
    return results


if __name__ == "__main__":
    main()
