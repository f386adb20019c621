"""The rules' share of a training step of the MNIST addition example.

python -m benchmarks.addition_step
"""

from __future__ import annotations

from itertools import pairwise
from time import perf_counter

import numpy as np
import torch

import kcompile
from benchmarks.timing import duration, print_header, print_row
from examples.mnist_addition.__main__ import IMAGES_A_STEP, RULES, WithRules, add

STEPS = 60


def time_step(model: WithRules, length: int) -> tuple[float, float]:
    """Median seconds of a step and of its logic, timed in place so that caches are as in use."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images = torch.rand(IMAGES_A_STEP // (2 * length), 2, length, 28, 28)
    given = {"total": add(torch.randint(10, images.shape[:3]))}
    times = []
    for _ in range(STEPS):
        marks = [perf_counter()]
        optimizer.zero_grad()
        logits = model.reader(images)
        marks.append(perf_counter())
        cut = logits.detach().requires_grad_()
        model.logic({"digit": cut}, given=given).backward()
        marks.append(perf_counter())
        logits.backward(cut.grad)
        optimizer.step()
        marks.append(perf_counter())
        times.append([end - start for start, end in pairwise(marks)])
    return np.median(np.sum(times, 1)), np.median(times, 0)[1]


def main() -> None:
    torch.set_num_threads(1)
    print_header("digits", "edges", "step", "loss and its gradient", "share")
    for length in (1, 2, 4, 15):
        rules = kcompile.compile(RULES, constants={"N": length})
        step, logic = time_step(WithRules(rules), length)
        print_row(
            length, f"{rules.edges:,}", duration(step), duration(logic), f"{logic / step:.1%}"
        )


if __name__ == "__main__":
    main()
