"""Friends and smokers: one first-order rule over every pair of people, on generated towns."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import kcompile
from examples.common import Results, example_parser, fit, percent
from examples.common.options import positive

FEATURES = 50
LABELLED = 20
FRIENDS_ALIKE, FRIENDS_UNLIKE = 8, 1
STRENGTHS = (0.1, 0.3, 1)


class Town(NamedTuple):
    features: Tensor
    smokes: Tensor
    friends: Tensor


def generate_town(people: int) -> Town:
    """Half of the people smoke. Each feature hints at it weakly, and most friends are alike."""
    smokes = torch.rand(people) < 0.5
    features = torch.randn(people, FEATURES) + 0.2 * (2 * smokes[:, None] - 1)
    chance = torch.where(smokes[:, None] == smokes, FRIENDS_ALIKE, FRIENDS_UNLIKE) * 2 / people
    friends = (torch.rand(people, people) < chance).triu(1)
    return Town(features, smokes, friends | friends.T)


def accuracy(model: nn.Module, town: Town) -> float:
    return percent((model(town.features)[:, 0] > 0) == town.smokes)


def train(
    logic: kcompile.FuzzyLoss, strength: float, town: Town, valid: Town, epochs: int
) -> tuple[nn.Module, list[float]]:
    model = nn.Linear(FEATURES, 1)
    # The rule's truth is a mean over all pairs, of which only the friends can be false.
    strength /= town.friends.float().mean().item()

    def loss(_: Tensor) -> Tensor:
        logits = model(town.features)[:, 0]
        task = binary_cross_entropy_with_logits(logits[:LABELLED], town.smokes[:LABELLED].float())
        if not strength:
            return task
        return task + strength * logic({"smokes": logits}, {"friends": town.friends})

    def score() -> float:
        return accuracy(model, valid)

    whole = (torch.zeros(1),)
    return model, fit(model, loss, whole, epochs=epochs, learning_rate=0.03, score=score)


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser("smokers", __doc__, epochs=150, data=None)
    parser.add_argument("--people", type=positive, default=600, help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    rules = kcompile.compile(Path(__file__).with_name("rules.kr"))
    logic = kcompile.FuzzyLoss(rules, implication="material")
    results = Results(decimals=1)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        people = arguments.people
        town, valid, test = map(generate_town, (people, people // 3, 3 * people))
        commonest = town.smokes[:LABELLED].mode().values
        results.add("commonest class", {"accuracy": percent(test.smokes == commonest)})
        for method, strengths in (("network alone", [0]), ("with FuzzyLoss", STRENGTHS)):
            runs = []
            for strength in strengths:
                torch.manual_seed(seed)
                runs.append(train(logic, strength, town, valid, arguments.epochs))
            model, curve = max(runs, key=lambda run: max(run[1]))
            results.add(method, {"accuracy": accuracy(model, test)}, curve)
    results.show(arguments.out / "accuracy.png", "accuracy")
    return results


if __name__ == "__main__":
    main()
