"""Tables and plots of several runs."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor


def percent(flags: Tensor) -> float:
    return 100 * flags.double().mean().item()


class Results:
    """Each method's metrics over the seeds. It prints as a Markdown table."""

    def __init__(self, decimals: int = 2) -> None:
        self.decimals = decimals
        self.runs: dict[str, dict[str, list[float]]] = {}
        self.curves: dict[str, list[Sequence[float]]] = {}

    def record(self, method: str, metrics: Mapping[str, float]) -> None:
        for metric, value in metrics.items():
            self.runs.setdefault(method, {}).setdefault(metric, []).append(float(value))

    def add(self, method: str, metrics: Mapping[str, float], curve: Sequence[float] = ()) -> None:
        """Record one run and print it. `curve` is what `fit` returned."""
        self.record(method, metrics)
        if curve:
            self.curves.setdefault(method, []).append(curve)
        shown = (f"{metric} {value:.{self.decimals}f}" for metric, value in metrics.items())
        print(f"{method}: {', '.join(shown)}", flush=True)

    def mean(self, method: str, metric: str) -> float:
        return statistics.fmean(self.runs[method][metric])

    def spread(self, method: str, metric: str) -> float:
        """The sample standard deviation, or 0 for a single run."""
        values = self.runs[method][metric]
        return statistics.stdev(values) if len(values) > 1 else 0.0

    def __str__(self) -> str:
        metrics = list(dict.fromkeys(metric for run in self.runs.values() for metric in run))
        rows = [["method", *metrics]]
        rows += [
            [method, *(self._cell(method, metric) for metric in metrics)] for method in self.runs
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    def _cell(self, method: str, metric: str) -> str:
        if metric not in self.runs[method]:
            return ""
        mean = f"{self.mean(method, metric):.{self.decimals}f}"
        if len(self.runs[method][metric]) == 1:
            return mean
        return f"{mean} ± {self.spread(method, metric):.{self.decimals}f}"

    def show(self, path: Path, metric: str, curve: str = "validation score") -> None:
        """Print the table, and plot one metric beside the training curves, if there are any."""
        print(f"\n{self}\n")
        methods = [method for method, run in self.runs.items() if metric in run]
        colors = {method: f"C{at}" for at, method in enumerate(self.runs)}
        with figure(path, panels=2 if self.curves else 1) as (bars, *lines):
            drawn = bars.barh(
                methods,
                [self.mean(method, metric) for method in methods],
                xerr=[self.spread(method, metric) for method in methods],
                color=[colors[method] for method in methods],
            )
            bars.bar_label(drawn, fmt=f"%.{self.decimals}f", padding=4)
            bars.set(xlabel=metric, xmargin=0.15)
            bars.invert_yaxis()
            for axes in lines:
                for method, runs in self.curves.items():
                    for seed, values in enumerate(runs):
                        epochs, label = range(1, len(values) + 1), None if seed else method
                        axes.plot(epochs, values, color=colors[method], label=label, linewidth=1)
                axes.set(xlabel="epoch", ylabel=curve)
                axes.legend()


@contextmanager
def figure(path: Path, panels: int = 1) -> Iterator[list[Any]]:
    """Matplotlib axes side by side, saved to `path` at the end. No display is needed."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise SystemExit('error: plots need matplotlib: pip install ".[plot]"') from None

    with rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        canvas = Figure(figsize=(1 + 5.5 * panels, 4), layout="constrained")
        yield list(canvas.subplots(1, panels, squeeze=False)[0])
        path.parent.mkdir(parents=True, exist_ok=True)
        canvas.savefig(path, dpi=120)
    print(f"wrote {path}")
