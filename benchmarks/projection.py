"""`project` beside PiShield, cvxpylayers and DAQP, on rule files in PiShield's format.

python -m benchmarks.projection DATA/linear_rules [NAME ...]
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import io
import itertools
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

SCALES = (1e-3, 1e-1, 1.0, 1e2, 1e4, 1e6)
Layer = Callable[[Tensor], Tensor]
_TERM = re.compile(r"([+-]?)(\d*\.?\d*)y_(\d+)")


class Inequality(NamedTuple):
    """`row @ y >= bound`, or `>` if it is strict."""

    row: np.ndarray
    bound: float
    is_strict: bool

    def __str__(self) -> str:
        terms = " + ".join(f"{self.row[at]} * y[{at}]" for at in np.flatnonzero(self.row))
        return f"{terms} {'>' if self.is_strict else '>='} {self.bound}"


def read_clauses(path: Path) -> list[list[Inequality]]:
    ordering, *lines = path.read_text().strip().splitlines()
    width = len(ordering.split()) - 1

    def inequality(text: str) -> Inequality:
        left, symbol, right = re.split("(>=|>)", text.replace(" ", ""))
        row = np.zeros(width)
        for sign, size, column in _TERM.findall(left):
            row[int(column)] += float(sign + (size or "1"))
        if left.startswith("neg"):
            return Inequality(-row, -float(right), symbol == ">=")
        return Inequality(row, float(right), symbol == ">")

    return [[inequality(text) for text in line.split(" or ")] for line in lines]


def pishield(path: Path, width: int) -> Layer:
    from pishield.shield_layer import build_shield_layer

    with contextlib.redirect_stdout(io.StringIO()):
        return build_shield_layer(width, str(path), requirements_type="linear")


def cvxpylayers(rows: np.ndarray, bounds: np.ndarray) -> Layer:
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer
    from scipy.sparse import csr_array

    x, y = cvxpy.Parameter(rows.shape[1]), cvxpy.Variable(rows.shape[1])
    problem = cvxpy.Problem(
        cvxpy.Minimize(cvxpy.sum_squares(y - x)), [csr_array(rows) @ y >= bounds]
    )
    layer = CvxpyLayer(problem, parameters=[x], variables=[y])
    return lambda points: layer(points)[0]


def reference(clauses: list[list[Inequality]], x: np.ndarray) -> np.ndarray:
    """DAQP's nearest point over every choice of branches, in each group of linked rules."""
    import daqp
    from scipy.sparse.csgraph import connected_components

    uses = np.array([np.any([each.row for each in clause], 0) for clause in clauses])
    count, groups = connected_components(uses @ uses.T)
    nearest = x.copy()
    for group in range(count):
        columns, least = uses[groups == group].any(0), np.full(len(x), np.inf)
        linked = [clause for clause, at in zip(clauses, groups, strict=True) if at == group]
        for way in itertools.product(*linked):
            rows = np.array([each.row[columns] for each in way])
            # It has no strict inequality. This gap is just wide enough for it to see.
            lower = np.array([each.bound + 1e-8 * each.is_strict for each in way])
            upper, senses = np.full(len(way), 1e30), np.zeros(len(way), ctypes.c_int)
            for at, point in enumerate(x[:, columns]):
                problem = np.eye(len(point)), -point, rows, upper, lower, senses
                y, _, status, _ = daqp.solve(*problem, primal_tol=1e-9)
                if status < 0:
                    break  # No point meets these branches, in any row.
                if (distance := np.square(y - point).sum()) < least[at]:
                    least[at], nearest[at, columns] = distance, y
    return nearest


def compare(path: Path) -> None:
    clauses = read_clauses(path)
    width = len(clauses[0][0].row)
    lines = ("rule: " + " or ".join(map(str, clause)) for clause in clauses)
    rules = kcompile.compile_text("\n".join([f"output y[{width}]: real", *lines]))
    torch.manual_seed(0)
    x, pull = torch.randn(2, 256 if width < 100 else 16, width)
    samples = torch.cat([scale * torch.randn(1000, width) for scale in SCALES])
    valid = [rules.satisfied(rules.project(each)) for each in (samples, samples.double())]
    few = x[:4].double()
    gap = np.abs(rules.project(few).numpy() - reference(clauses, few.numpy())).max()
    print(
        f"\n{path.stem}: {width} columns, {len(clauses)} rules, batch {len(x)}. "
        f"{torch.cat(valid).sum():,} of {2 * len(samples):,} rows are valid at scales from "
        f"{SCALES[0]:g} to {SCALES[-1]:g}, in float32 and float64. It is {gap:.0e} from DAQP."
    )
    layers: dict[str, Layer] = {"project": rules.project}
    if all(len(clause) == 1 for clause in clauses):  # Neither peer takes a disjunction.
        rows, bounds, _ = map(np.array, zip(*(clause[0] for clause in clauses), strict=True))
        layers |= {"PiShield": pishield(path, width), "cvxpylayers": cvxpylayers(rows, bounds)}

    def loss(layer: Layer, points: Tensor) -> Tensor:
        return (layer(points) * pull).sum()

    times = race({name: with_gradient(partial(loss, each), x) for name, each in layers.items()}, 9)
    own = (rules.project(x) - x).norm(dim=1)
    print_header("layer", "with gradient", "ratio", "valid", "distance", "valid and nearer")
    for name, layer in layers.items():
        moved = layer(x).detach().float()
        is_valid, distances = rules.satisfied(moved), (moved - x).norm(dim=1)
        print_row(
            name,
            duration(times[name]),
            f"{times[name] / times['project']:.1f}",
            f"{is_valid.float().mean():.0%}",
            f"{distances.mean():.2f}",
            int((is_valid & (distances < own * (1 - 1e-6))).sum()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of rule files, each NAME.txt")
    parser.add_argument("names", nargs="*", help="(default: all)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="cvxpy|moreau")
    for path in sorted(arguments.data.glob("*.txt")):
        if path.stem in arguments.names or not arguments.names:
            compare(path)


if __name__ == "__main__":
    main()
