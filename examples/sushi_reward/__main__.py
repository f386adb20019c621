"""Learn each person's reward for four kinds of sushi from pairwise choices, with `PreferenceLoss`.

The network sees how the person ranks six other kinds. Each ranking of the four gives six pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import kcompile
from examples.common import Results, Rows, example_parser, fit, mlp, percent, split_rows
from examples.ranking.__main__ import load_sushi

FIRST, SECOND = torch.triu_indices(4, 4, 1)
METRIC = "pairs right %"


def choices(rewards: Tensor) -> Tensor:
    """For each pair: 1 if the first is better, 0 if the second is, and 0.5 for a tie."""
    return ((rewards[:, FIRST] - rewards[:, SECOND]).sign() + 1) / 2


def accuracy(rewards: Tensor, ranks: Tensor) -> float:
    return percent(1 - (choices(rewards) - choices(-ranks)).abs())


def from_pairs(rewards: Tensor, ranks: Tensor) -> Tensor:
    return kcompile.PreferenceLoss()(rewards[:, FIRST], rewards[:, SECOND], choices(-ranks))


def from_favourites(rewards: Tensor, ranks: Tensor) -> Tensor:
    return nn.functional.cross_entropy(rewards, ranks.argmin(1))


def learn(loss: Callable[..., Tensor], train: Rows, valid: Rows, epochs: int) -> nn.Module:
    model = mlp(36, 128, 4, dropout=0.5)
    fit(
        model,
        lambda person, ranks: loss(model(person), ranks),
        train,
        epochs=epochs,
        learning_rate=5e-3,
        one_cycle=True,
        score=lambda: accuracy(model(valid[0]), valid[1]),
    )
    return model


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser("sushi_reward", __doc__, epochs=20, data="sushi.soc")
    arguments = parser.parse_args(argv)
    people, wanted = load_sushi(arguments.data)
    train, valid, (people, ranks) = split_rows((people, wanted.view(-1, 4, 4).argmax(2)), 0.6, 0.8)

    results = Results(decimals=1)
    popularity = -train[1].float().mean(0, keepdim=True)
    results.add("one order for everyone", {METRIC: accuracy(popularity, ranks)})
    for method, loss in (("favourites only", from_favourites), ("PreferenceLoss", from_pairs)):
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            model = learn(loss, train, valid, arguments.epochs)
            results.add(method, {METRIC: accuracy(model(people), ranks)})
    results.show(arguments.out / "pairs.png", METRIC)
    return results


if __name__ == "__main__":
    main()
