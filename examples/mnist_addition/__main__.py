"""Learn to read digits from the sums of handwritten numbers alone, with no digit labelled."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, fit, mlp, percent
from examples.common.mnist import FILES, DigitNetwork, load_mnist
from examples.common.options import positive

RULES = Path(__file__).with_name("rules.kr")
IMAGES_A_STEP = 128


class WithRules(nn.Module):
    """The network reads digits, and the rules tie them to the sum."""

    def __init__(self, rules: kcompile.Rules) -> None:
        super().__init__()
        self.reader = DigitNetwork()
        self.logic = kcompile.SemanticLoss(rules)

    def loss(self, images: Tensor, total: Tensor) -> Tensor:
        return self.logic({"digit": self.reader(images)}, given={"total": total})

    def answer(self, readings: Tensor) -> Tensor:
        return add(readings.argmax(-1))


class WithoutRules(nn.Module):
    """The same reader, with two more layers that must learn addition too."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.reader = DigitNetwork()
        self.adder = nn.Sequential(
            nn.Flatten(), mlp(20 * length, 256, 256, 10 * (length + 1)), nn.Unflatten(1, (10, -1))
        )

    def loss(self, images: Tensor, total: Tensor) -> Tensor:
        return functional.cross_entropy(self.adder(self.reader(images)), total)

    def answer(self, readings: Tensor) -> Tensor:
        return self.adder(readings).argmax(1)


def add(digits: Tensor) -> Tensor:
    """The digits of the sums `[rows, N + 1]` of the pairs of numbers `[rows, 2, N]`."""
    total = functional.pad(digits.sum(1), (0, 1))
    for at in range(digits.shape[-1]):
        total[:, at + 1] += total[:, at] // 10
    return total % 10


def draw_pairs(images: int, length: int, rounds: int) -> Tensor:
    """Image indices `[sums, 2, length]`. Each round uses an image in at most one sum."""
    generator, used = torch.Generator().manual_seed(0), images - images % (2 * length)
    orders = [torch.randperm(images, generator=generator)[:used] for _ in range(rounds)]
    return torch.cat(orders).view(-1, 2, length)


@torch.no_grad()
def sums_right(model: WithRules | WithoutRules, rows: Rows, length: int) -> float:
    """As many sums as images, since one round of long sums is too small a sample."""
    images, digits = rows
    pairs = draw_pairs(len(images), length, rounds=2 * length)
    readings = torch.cat([model.reader(part) for part in images.split(250)])
    return percent((model.answer(readings[pairs]) == add(digits[pairs])).all(-1))


def main(argv: list[str] | None = None) -> Results:
    parser = example_parser("mnist_addition", __doc__, epochs=4, data=FILES)
    parser.add_argument("--digits", type=positive, default=2, help="of each number (default: 2)")
    parser.add_argument("--only", choices=["with-rules", "without-rules"], help="default: both")
    options = parser.parse_args(argv)
    length = options.digits
    (images, digits), valid, test = load_mnist(options.data)
    pairs = draw_pairs(len(images), length, rounds=1)
    train = images[pairs], add(digits[pairs])
    rules = kcompile.compile(RULES, constants={"N": length})

    results = Results()
    totals, counts = train[1].unique(dim=0, return_counts=True)
    test_totals = add(test[1][draw_pairs(len(test[1]), length, rounds=2 * length)])
    guessed = (test_totals == totals[counts.argmax()]).all(-1)
    results.add("commonest sum", {"sums right %": percent(guessed)})

    def run(name: str, model: WithRules | WithoutRules) -> None:
        curve = fit(
            model,
            model.loss,
            train,
            epochs=options.epochs,
            batch_size=max(1, IMAGES_A_STEP // (2 * length)),
            learning_rate=6e-3,
            weight_decay=0.05,
            one_cycle=True,
            score=lambda: sums_right(model, valid, length),
            label=name,
        )
        results.add(name, {"sums right %": sums_right(model, test, length)}, curve)

    for seed in range(options.seeds):
        if options.only != "with-rules":
            torch.manual_seed(seed)
            run("network alone", WithoutRules(length))
        if options.only != "without-rules":
            torch.manual_seed(seed)
            run("semantic loss", WithRules(rules))
    results.show(options.out / f"{length}_digits.png", "sums right %", "sums right %, validation")
    return results


if __name__ == "__main__":
    main()
