"""Loss and gradient against KLay on large and deep circuits, with time for each edge and memory.

Both read the same circuit, which kcompile writes as a file.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

import kcompile
from benchmarks.circuits import klay_loss
from benchmarks.timing import duration, print_header, print_row, race, with_gradient
from kcompile.export.write_foreign import write_foreign
from kcompile.support.budget import Budget

PERMUTATION = "output x[8, 8]: bool\n" + "\n".join(
    f"rule: forall i in 0..7: exactly_one({line})" for line in ("x[i, :]", "x[:, i]")
)
RULES = {
    "permutation matrix, 8 x 8": PERMUTATION,
    "30 of 300": "output x[300]: bool\nrule: count(x) == 30",
    "170 of 3,000": "output x[3000]: bool\nrule: count(x) == 170",
}
CHAIN = "parity chain"
"""Written by hand as a file: the compiler would balance it."""


def write_chain(path: Path, length: int) -> None:
    """Two layers for each variable: the parities of the variables so far."""
    lines, even, odd = ["L -1", "L 1"], 0, 1
    for variable in range(2, length + 1):
        false, true = len(lines), len(lines) + 1
        lines += [f"L -{variable}", f"L {variable}"]
        lines += [f"A 2 {literal} {rest}" for literal in (false, true) for rest in (even, odd)]
        lines += [f"O {variable} 2 {true + 1} {true + 4}", f"O {variable} 2 {true + 2} {true + 3}"]
        even, odd = len(lines) - 2, len(lines) - 1
    path.write_text("\n".join([f"nnf {len(lines)} {12 * (length - 1)} {length}", *lines, ""]))


def loss_of(contender: str, file: Path) -> Callable[[Tensor], Tensor]:
    if contender == "KLay":
        return klay_loss(file.with_suffix(".d4.nnf"))
    return kcompile.SemanticLoss(file.with_suffix(".pt"))


def peak_megabytes(contender: str, file: Path, x: Tensor) -> float:
    """What loading and one step add to a fresh process's peak. It reads Linux's /proc."""
    torch.set_num_threads(1)
    before = psutil.Process().memory_info().rss
    with_gradient(loss_of(contender, file), x)()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return (1024 * int(status["VmHWM"].split()[0]) - before) / 1e6


def stream_nanoseconds(floats: int) -> float:
    """One multiply-add of a float64 dot product. Loss and gradient need about one an edge."""
    import numba

    @numba.njit(fastmath=True)
    def dot(left: np.ndarray, right: np.ndarray, repeats: int) -> float:
        total = 0.0
        for _ in range(repeats):
            for at in range(len(left)):
                total += left[at] * right[at]
        return total

    (left, right), repeats = np.ones((2, floats)), 2**24 // floats
    return 1e9 * race({"dot": lambda: dot(left, right, repeats)})["dot"] / 2**24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    batch = parser.parse_args().batch
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_header("circuit", "edges", "depth", "KLay", "kcompile", "ratio", "ns an edge and row")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "circuit.nnf"
        for name in (CHAIN, *RULES):
            write_chain(file, 1001)
            rules = kcompile.compile(file) if name == CHAIN else kcompile.compile_text(RULES[name])
            rules.save(file.with_suffix(".pt"))
            write_foreign(rules.compiled, file.with_suffix(".d4.nnf"), Budget())
            x = torch.randn(batch, len(rules.columns)) - 2
            steps = {it: with_gradient(loss_of(it, file), x) for it in ("KLay", "kcompile")}
            torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=1e-4)
            peer, ours = race(steps, rounds=3).values()
            cells = duration(peer), duration(ours), f"{peer / ours:.0f}"
            each = f"{1e9 * ours / rules.edges / batch:.2f}"
            print_row(name, f"{rules.edges:,}", depth(rules), *cells, each)
        del steps
        print_header("peak memory on the last circuit", "MB")
        for contender in ("KLay", "kcompile"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                print_row(
                    contender, f"{fresh.submit(peak_megabytes, contender, file, x).result():.0f}"
                )
    print_header("a dot product that reads", "ns a multiply-add")
    for place, floats in (("16 KB", 2**10), ("256 KB", 2**14), ("8 MB", 2**19), ("256 MB", 2**24)):
        print_row(place, f"{stream_nanoseconds(floats):.2f}")


def depth(rules: kcompile.Rules) -> int:
    (circuit,) = rules.compiled.circuits
    depths, children = [0] * circuit.leaves, circuit.children.tolist()
    for start, stop in pairwise(circuit.starts.tolist()):
        depths.append(1 + max(depths[child] for child in children[start:stop]))
    return depths[-1]


if __name__ == "__main__":
    main()
