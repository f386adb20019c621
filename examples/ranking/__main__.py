"""Predict how someone ranks four kinds of sushi from how they rank six others."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, mlp, percent, read_lines, split_rows
from examples.common.comparison import Method, binary_loss, compare, threshold

KNOWN_ITEMS, WANTED_ITEMS = [1, 2, 3, 5, 7, 8], [4, 6, 9, 10]


def load_sushi(folder: Path) -> Rows:
    """Each distinct ranking as two flat permutation matrices, with a row for each item."""
    lines = [line for line in read_lines(folder / "sushi.soc")[12:] if line]
    places = torch.tensor([[int(item) for item in line.split(",")[1:]] for line in lines]).argsort()
    ranks = [
        places[:, torch.tensor(items) - 1].argsort().argsort()
        for items in (KNOWN_ITEMS, WANTED_ITEMS)
    ]
    return tuple(functional.one_hot(rank).flatten(1).float() for rank in ranks)


def main(argv: list[str] | None = None) -> Results:
    options = example_parser("ranking", __doc__, epochs=10, data="sushi.soc").parse_args(argv)
    train, valid, test = split_rows(load_sushi(options.data), 0.6, 0.8)

    rules = kcompile.compile(Path(__file__).with_name("rules.kr"))
    penalty = kcompile.SemanticLoss(rules)
    methods = {
        "network alone": Method(binary_loss, threshold),
        "semantic loss": Method(lambda x, y: binary_loss(x, y) + penalty(x), threshold),
        "network alone, predict": Method(binary_loss, rules.predict),
        "constrained likelihood, predict": Method(
            kcompile.ConstrainedNLLLoss(rules), rules.predict
        ),
    }

    def judge(answers: Tensor, targets: Tensor) -> dict[str, float]:
        return {
            "wholly right %": percent((answers == targets).all(-1)),
            "valid %": percent(rules.satisfied(answers)),
        }

    results = Results()
    rankings, counts = train[1].unique(dim=0, return_counts=True)
    results.add("commonest ranking", judge(rankings[counts.argmax()].expand_as(test[1]), test[1]))
    compare(
        results,
        methods,
        lambda: nn.Sequential(nn.Dropout(0.3), mlp(36, 128, 16, dropout=0.5)),
        (train, valid, test),
        judge,
        options.seeds,
        epochs=options.epochs,
        learning_rate=3e-3,
        weight_decay=1.0,
        one_cycle=True,
    )
    results.show(options.out / "ranking.png", "wholly right %", "wholly right %, validation")
    return results


if __name__ == "__main__":
    main()
