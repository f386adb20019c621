"""Classifying animals from ten labels, with textbook rules on the unlabelled ones."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent, read_lines, take

# The file's columns, after each animal's name and before its class.
TRAITS = (
    "hair", "feathers", "eggs", "milk", "airborne", "aquatic", "predator", "toothed",
    "backbone", "breathes", "venomous", "fins", "legs", "tail", "domestic", "catsize",
)  # fmt: skip
LABELLED = 10
STRENGTHS = (0.3, 1, 3)


def read_animals(folder: Path) -> tuple[Tensor, Tensor]:
    lines = [line.split(",")[1:] for line in read_lines(folder / "zoo.data") if line]
    table = torch.tensor([[float(cell) for cell in line] for line in lines])
    return table[:, :-1] / table[:, :-1].amax(0).clamp_min(1), table[:, -1].long() - 1


def givens(rules: kcompile.Rules, traits: Tensor) -> dict[str, Tensor]:
    return {given.name: traits[:, TRAITS.index(given.name)] for given in rules.layout.givens}


def accuracy(model: nn.Module, traits: Tensor, classes: Tensor) -> float:
    return percent(model(traits).argmax(1) == classes)


def train(
    logic: kcompile.FuzzyLoss,
    strength: float,
    rows: tuple[Tensor, ...],
    valid: tuple[Tensor, ...],
    epochs: int,
) -> tuple[nn.Module, list[float]]:
    model = mlp(len(TRAITS), 32, 7)

    def loss(traits: Tensor, classes: Tensor) -> Tensor:
        logits = model(traits)
        task = cross_entropy(logits, classes)  # It skips the rows whose class is -100.
        return task + strength * logic(logits, givens(logic.rules, traits)) if strength else task

    def score() -> float:
        return accuracy(model, *valid)

    options = {"epochs": epochs, "batch_size": None, "learning_rate": 0.02}
    return model, fit(model, loss, rows, score=score, **options)


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("zoo", __doc__, epochs=80, data="zoo.data").parse_args(argv)
    rules = kcompile.compile(Path(__file__).with_name("rules.kr"), circuit=False)
    logic = kcompile.FuzzyLoss(rules)
    animals = read_animals(arguments.data)
    results = Results(decimals=1)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        order = torch.randperm(len(animals[0]))
        cuts = [len(order) * 50 // 100, len(order) * 65 // 100]
        (traits, classes), valid, test = (take(animals, rows) for rows in order.tensor_split(cuts))
        commonest = classes[:LABELLED].mode().values
        results.add("commonest class", {"accuracy": percent(test[1] == commonest)})
        classes[LABELLED:] = -100
        for method, strengths in (("network alone", [0]), ("with FuzzyLoss", STRENGTHS)):
            runs = []
            for strength in strengths:
                torch.manual_seed(seed)
                runs.append(train(logic, strength, (traits, classes), valid, arguments.epochs))
            model, curve = max(runs, key=lambda run: max(run[1]))
            report = rules.report(model(test[0]), givens(rules, test[0]))
            metrics = {"accuracy": accuracy(model, *test), "valid": percent(report.valid)}
            results.add(method, metrics, curve)
    print("\nThe true classes against the rules:")
    print(rules.report({"class": animals[1]}, givens(rules, animals[0])))
    results.show(arguments.out / "accuracy.png", "accuracy")
    return results


if __name__ == "__main__":
    main()
