"""Read sudoku boards of handwritten digits, from a few labels and unlabelled solved boards."""

from __future__ import annotations

from itertools import count
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, fit, percent, take
from examples.common.mnist import FILES, DigitNetwork, load_mnist
from examples.common.options import positive

LABELLED_A_STEP, BOARDS_A_STEP = 32, 2


def draw_boards(rules: kcompile.Rules, rows: Rows, boards: int) -> Rows:
    """Random solved boards: an image for each cell, and its digit less 1."""
    images, digits = rows
    cells = rules.sample(torch.zeros(len(rules.columns)), boards)
    side = round(len(rules.columns) ** (1 / 3))
    positions = cells.view(boards, side * side, side).argmax(-1)
    chosen = torch.zeros_like(positions)
    for position in range(side):
        pool = (digits == position + 1).nonzero()[:, 0]
        is_here = positions == position
        chosen[is_here] = pool[torch.randint(len(pool), (int(is_here.sum()),))]
    return images[chosen], positions


def draw_labelled(rows: Rows, side: int, labels: int) -> Rows:
    """Images and their digits less 1, as evenly spread over a board's digits as they can be."""
    images, digits = take(rows, torch.randperm(len(rows[0])))
    each = [(digits == digit).nonzero()[:labels, 0] for digit in range(1, side + 1)]
    chosen = torch.stack([some[: min(map(len, each))] for some in each], 1).flatten()[:labels]
    return images[chosen], digits[chosen] - 1


def main(argv: list[str] | None = None) -> Results:
    parser = example_parser("visual_sudoku", __doc__, epochs=1, data=FILES)
    parser.add_argument("--labels", type=positive, default=100, help="default: %(default)s")
    parser.add_argument("--boards", type=positive, default=1000, help="default: %(default)s")
    parser.add_argument("--test-boards", type=positive, default=200, help="default: %(default)s")
    parser.add_argument("--box", type=int, choices=[2, 3], default=3, help="a box's side")
    options = parser.parse_args(argv)
    train, _, test = load_mnist(options.data)
    path, side = Path(__file__).with_name("rules.kr"), options.box**2
    rules = kcompile.compile(path, constants={"BOX": options.box}, split=True)
    logic, results = kcompile.SemanticLoss(rules), Results(decimals=1)
    torch.manual_seed(0)
    unlabelled, _ = draw_boards(rules, train, options.boards)
    test_boards, solutions = draw_boards(rules, test, options.test_boards)

    def judge(name: str, answers: Tensor, curve: list[float]) -> None:
        is_right = answers.view(*solutions.shape, side).argmax(-1) == solutions
        metrics = {"boards right %": percent(is_right.all(1)), "digits right %": percent(is_right)}
        results.add(name, metrics, curve)

    def run(name: str, uses_rules: bool) -> None:
        labelled, network = draw_labelled(train, side, options.labels), DigitNetwork(side)
        steps, ramp_steps = count(1), options.epochs * options.boards / BOARDS_A_STEP / 4

        def loss(boards: Tensor) -> Tensor:
            images, digits = take(labelled, torch.randint(len(labelled[0]), (LABELLED_A_STEP,)))
            if not uses_rules:
                return functional.cross_entropy(network(images), digits)
            logits = network(torch.cat([images, boards.flatten(0, 1)]))
            penalty = logic(logits[len(images) :].view(len(boards), -1)) / side**2
            # The rules fit any renaming of the digits, so the labels get a head start.
            weight = min(1, next(steps) / ramp_steps)
            return functional.cross_entropy(logits[: len(images)], digits) + weight * penalty

        curve = fit(
            network,
            loss,
            (unlabelled,),
            epochs=options.epochs,
            batch_size=BOARDS_A_STEP,
            learning_rate=3e-3,
            weight_decay=0.05,
            one_cycle=True,
            label=name,
        )
        with torch.no_grad():
            logits = torch.cat([network(part) for part in test_boards.split(4)]).flatten(1)
        judge(name, logits, curve)
        judge(f"{name}, and predict", rules.predict(logits, timeout=2), [])

    for seed in range(options.seeds):
        for name, uses_rules in (("network alone", False), ("semantic loss", True)):
            torch.manual_seed(seed)
            run(name, uses_rules)
    results.show(options.out / "boards.png", "boards right %", "training loss")
    return results


if __name__ == "__main__":
    main()
