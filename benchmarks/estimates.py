"""The estimates of split rules, beside the exact circuit of the same rules.

python -m benchmarks.estimates DATA_FOLDER
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import kcompile
from benchmarks.compilation_workloads import Workload, held_out, tuned
from examples.common import fit, mlp
from kcompile.backends import portfolio, splitter
from kcompile.pipeline import compile_program

ROWS = 32
# Rules this small would otherwise keep nearly everything in one circuit, which is too easy.
TABLE_BITS = 5
# Or a single row without any error would carry the mean.
MOST_GAIN = 1000
TUNED = (
    "GO cellular component",
    "8 x 8 assignment, bools",
    "sudoku 4 x 4",
    "outlines, 6 x 6 pixels",
    "4-colouring, dodecahedron",
    "8 queens",
)
HELD_OUT = (
    "GO molecular function",
    "permutations of 10",
    "random 3-CNF, 40 variables",
    "roster, 4 nurses x 7 days",
    "dominoes on 8 x 8",
    "dominating sets, 6 x 6 grid",
)


def compile_both(workload: Workload) -> tuple[kcompile.Rules, kcompile.Rules]:
    """The exact rules, and the same split as if one circuit were out of reach."""
    with tempfile.TemporaryDirectory() as folder:
        path, constants = workload.write(Path(folder)), dict(workload.constants)
        exact = kcompile.compile(path, constants=constants)
        with (
            patch.object(portfolio, "WORK_BEFORE_SPLITTING", -math.inf),
            patch.object(splitter, "_WIDEST_TABLE_BITS", TABLE_BITS),
        ):
            return exact, kcompile.compile(path, constants=constants, split=True)


def trained_logits(exact: kcompile.Rules) -> Tensor:
    """What a network says of new rows, once it has learned to see valid answers through noise."""
    width = len(exact.columns)
    answers = exact.sample(torch.zeros(width), 512 + ROWS)
    features = answers + 0.5 * torch.randn_like(answers)
    network, no_rules = (
        mlp(width, 128, width),
        kcompile.Rules(compile_program(replace(exact.program, rules=()))),
    )
    loss = kcompile.ConstrainedNLLLoss(no_rules)
    rows = features[ROWS:], answers[ROWS:]
    fit(network, lambda x, y: loss(network(x), y), rows, epochs=40, learning_rate=5e-3)
    return network(features[:ROWS]).detach()


def losses_and_gradients(parts: list[kcompile.Rules], logits: Tensor) -> tuple[Tensor, Tensor]:
    x = logits.double().requires_grad_()
    losses = torch.stack([kcompile.SemanticLoss(part, "none")(x) for part in parts]).sum(0)
    return losses.detach(), torch.autograd.grad(losses.sum(), x)[0]


def compare(exact: kcompile.Rules, split: kcompile.Rules, logits: Tensor) -> list[float]:
    """The means of: the true loss, two errors, two cosines, and the gap between the bounds."""
    compiled = split.compiled
    alone = [replace(compiled, circuits=(each,), is_split=False) for each in compiled.circuits]
    true, gradient = losses_and_gradients([exact], logits)
    found = [
        losses_and_gradients(parts, logits) for parts in (list(map(kcompile.Rules, alone)), [split])
    ]
    lower, upper = split.log_prob_bounds(logits.double())
    assert (lower <= -true + 1e-6).all() and (-true - 1e-6 <= upper).all()
    errors = [(losses - true).abs() for losses, _ in found]
    cosines = [torch.cosine_similarity(each, gradient) for _, each in found]
    return [float(each.mean()) for each in (true, *errors, *cosines, upper - lower)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    workloads = {each.name: each for each in tuned(options.data) + held_out()}
    for title, names in (("tuned", TUNED), ("held out", HELD_OUT)):
        columns = "logits | true loss | error of the sum | error | times less | cosine of the sum"
        print(f"\n| {title} | {columns} | cosine | gap of the bounds |\n|{' --- |' * 9}")
        gains = []
        for name in names:
            torch.manual_seed(0)
            exact, split = compile_both(workloads[name])
            split.effort = options.effort
            untrained = torch.randn(ROWS, len(exact.columns))
            for kind, logits in (("untrained", untrained), ("trained", trained_logits(exact))):
                true, summed, error, summed_cosine, cosine, gap = compare(exact, split, logits)
                gains.append(min(summed / max(error, 1e-12), MOST_GAIN))
                print(
                    f"| {name} | {kind} | {true:.1f} | {summed:.2f} | {error:.3f} | {gains[-1]:.0f}"
                    f" | {summed_cosine:.3f} | {cosine:.3f} | {gap:.1f} |",
                    flush=True,
                )
        print(f"| geometric mean | | | | | {statistics.geometric_mean(gains):.0f} | | | |")


if __name__ == "__main__":
    main()
