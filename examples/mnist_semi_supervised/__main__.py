"""Learn MNIST from a few labels, and from the rule that every other image shows one digit too."""

from __future__ import annotations

from itertools import count
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, fit, percent, take
from examples.common.comparison import binary_loss, threshold
from examples.common.mnist import FILES, DigitNetwork, load_mnist
from examples.common.options import positive

LABELLED_A_STEP, UNLABELLED_A_STEP = 32, 96


def draw_labelled(rows: Rows, labels: int) -> Rows:
    """Images and one-hot targets, as evenly spread over the digits as they can be."""
    images, digits = take(rows, torch.randperm(len(rows[0])))
    one_hot = functional.one_hot(digits, 10).float()
    turn = (one_hot.cumsum(0) * one_hot).sum(1)
    return take((images, one_hot), turn.argsort(stable=True)[:labels])


def main(argv: list[str] | None = None) -> Results:
    parser = example_parser("mnist_semi_supervised", __doc__, epochs=2, data=FILES)
    parser.add_argument("--labels", type=positive, default=100, help="default: %(default)s")
    options = parser.parse_args(argv)
    train, _, test = load_mnist(options.data)
    logic = kcompile.SemanticLoss(kcompile.compile(Path(__file__).with_name("rules.kr")))
    results = Results()
    results.add("commonest digit", {"right %": percent(test[1] == train[1].mode().values)})

    def run(name: str, weight: float) -> None:
        labelled, network = draw_labelled(train, options.labels), DigitNetwork()
        steps, ramp_steps = count(1), options.epochs * len(train[0]) / UNLABELLED_A_STEP / 2

        def loss(unlabelled: Tensor) -> Tensor:
            images, targets = take(labelled, torch.randint(len(labelled[0]), (LABELLED_A_STEP,)))
            if not weight:
                return binary_loss(network(images), targets)
            logits = network(torch.cat([images, unlabelled]))
            # The rule rewards any confident answer, so the labels get a head start.
            penalty = weight * min(1, next(steps) / ramp_steps) * logic(logits[len(images) :])
            return binary_loss(logits[: len(images)], targets) + penalty

        # Choosing an epoch would take more labels, so the last one counts.
        curve = fit(
            network,
            loss,
            train[:1],
            epochs=options.epochs,
            batch_size=UNLABELLED_A_STEP,
            learning_rate=3e-3,
            weight_decay=0.05,
            one_cycle=True,
            label=name,
        )
        with torch.no_grad():
            logits = torch.cat([network(part) for part in test[0].split(250)])
        metrics = {
            "right %": percent(logic.rules.predict(logits).argmax(-1) == test[1]),
            "valid before predict %": percent(logic.rules.satisfied(threshold(logits))),
        }
        results.add(name, metrics, curve)

    for seed in range(options.seeds):
        for name, weight in (("network alone", 0.0), ("semantic loss", 1.0)):
            torch.manual_seed(seed)
            run(name, weight)
    results.show(options.out / f"{options.labels}_labels.png", "right %", "training loss")
    return results


if __name__ == "__main__":
    main()
