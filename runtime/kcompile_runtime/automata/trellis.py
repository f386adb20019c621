"""What a sweep along a chain is given, and what each device's sweep offers."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kcompile_runtime.automata.chain import Arcs, Chain, Floats


class PlacedChain(NamedTuple):
    """A chain, with its states' letters on a device."""

    chain: Chain
    labels: Tensor


class Problem(NamedTuple):
    """Rows of letters' scores. With a target, a second run keeps to its known letters."""

    placed: PlacedChain
    arcs: Arcs
    scores: Tensor
    """[rows, positions, letters], contiguous, in float32 or float64."""
    lengths: Tensor
    target: Tensor | None
    floor: float
    """A sum below this is found from logarithms."""
    maximise: bool

    @property
    def runs(self) -> int:
        return 1 if self.target is None else 2


class Trellis(Protocol):
    """A finished sweep along each row. It takes each score less the largest at its position."""

    totals: Floats
    """[2, rows]: the first run's log-weight; the second's, or else that of all words."""
    lengths: NDArray[np.int64]

    def gradients(self, upstream: Floats, wants_flows: bool) -> tuple[Tensor, Floats | None]:
        """Those of `upstream · totals`, by the scores and by the arcs' log-weights."""

    def descend(self, uniforms: Tensor | None) -> Tensor:
        """[draws, rows, positions]: the letters of the best path, or of drawn ones."""

    def alphas(self) -> Tensor:
        """[rows, positions, states]: the prefixes' log-weights, each up to a shift."""
