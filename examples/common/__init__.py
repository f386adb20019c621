"""What the examples share: options, a training loop, a table of results and plots."""

from examples.common.data import Rows, read_lines, split_rows, standardize, take
from examples.common.networks import mlp
from examples.common.options import example_parser
from examples.common.results import Results, figure, percent
from examples.common.training import fit

__all__ = [
    "Results",
    "Rows",
    "example_parser",
    "figure",
    "fit",
    "mlp",
    "percent",
    "read_lines",
    "split_rows",
    "standardize",
    "take",
]
