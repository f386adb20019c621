"""One comparison of a weighted sum, which is answered by convolutions and has no circuit."""

from __future__ import annotations

from typing import NamedTuple

from kcompile_runtime.ir.symbols import Ints

MAX_SPAN = 2**17
"""The most that the outputs' steps may add up to."""
MAX_GIVEN_SPAN = 2**60


class LongSum(NamedTuple):
    """`low <= sum(steps[leaf] for each variable's leaf) <= high`.

    The leaves are those of `VariableTable`, and no step is negative.
    """

    steps: Ints
    low: int
    high: int
