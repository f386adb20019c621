"""Loss and gradient through SemanticLoss, against the faster of eager and compiled KLay."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import geometric_mean

import torch

import kcompile
from benchmarks.circuits import SDDS, klay_loss, own_compilation
from benchmarks.timing import duration, print_header, print_row, race, with_gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--eager", action="store_true", help="skip KLay's slow compilation")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    print_header("rules", "batch", "KLay", "same SDD", "ratio", "own compilation", "ratio")
    ratios: dict[str, list[float]] = {"same": [], "own": []}
    for name, file in SDDS.items():
        sdd = options.data / file
        rules = {"same": kcompile.compile(sdd), "own": own_compilation(name, options.data)}
        losses = {"eager": klay_loss(sdd)}
        if not options.eager:
            # Otherwise earlier circuits count against the limit on recompilations.
            torch.compiler.reset()
            losses["compiled"] = klay_loss(sdd, compiled=True)
        for source, it in rules.items():
            it.kernel = options.kernel
            losses[source] = kcompile.SemanticLoss(it)
        for batch in (1, 128, 1024):
            x = torch.randn(batch, len(rules["same"].columns))
            steps = {contender: with_gradient(loss, x) for contender, loss in losses.items()}
            for step in steps.values():
                torch.testing.assert_close(step(), steps["eager"](), rtol=1e-5, atol=1e-5)
            seconds = race(steps)
            peer = min(("eager", "compiled"), key=lambda it: seconds.get(it, torch.inf))
            cells = []
            for source, found in ratios.items():
                found.append(seconds[peer] / seconds[source])
                cells += [duration(seconds[source]), f"{found[-1]:.0f}"]
            print_row(name, batch, f"{duration(seconds[peer])} ({peer})", *cells)
    same, own = (f"{geometric_mean(found):.0f}" for found in ratios.values())
    print_row("geometric mean", "", "", "", same, "", own)


if __name__ == "__main__":
    main()
