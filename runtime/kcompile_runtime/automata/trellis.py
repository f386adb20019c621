"""What a sweep along a chain is given, and what each device's sweep offers."""

from __future__ import annotations

from math import inf
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kcompile_runtime.automata.chain import Chain

Floats = NDArray[np.float64]


class Arcs(NamedTuple):
    """The arcs' log-weights less `shifts`, so that none is above 0, and their exponentials."""

    logs: Tensor
    weights: Tensor
    shifts: Tensor
    """One for each row of the matrix. All but the last two are equal."""


class PlacedChain:
    """A chain's arrays on one device."""

    def __init__(self, chain: Chain, device: torch.device) -> None:
        self.chain = chain
        arrays = chain.labels, chain.ranges, chain.arcs, chain.entries, chain.factors
        self.labels, self.ranges, self._arcs, self._entries, self._factors = (
            torch.tensor(array, device=device) for array in arrays
        )
        self.pools = None if chain.pools is None else torch.tensor(chain.pools, device=device)
        self._forbidden = torch.tensor(np.where(chain.allowed, 0.0, -inf), device=device)
        shifts = self._forbidden.new_zeros(chain.width + 2)
        self._unscored = Arcs(self._forbidden, self._forbidden.exp(), shifts)

    def arcs(self, parameters: Tensor | None) -> Arcs:
        if parameters is None:
            return self._unscored
        scores = parameters.index_select(0, self._entries) * self._factors
        logs = self._forbidden.view(-1).index_add(0, self._arcs, scores).view_as(self._forbidden)
        shifts = logs.amax(1)
        shifts[:-2] = shifts[:-2].max()
        logs -= shifts.nan_to_num_(torch.nan, torch.nan, 0.0)[:, None]
        return Arcs(logs, logs.exp(), shifts)

    def parameter_gradient(self, flows: Tensor, size: int) -> Tensor:
        shares = flows.view(-1).index_select(0, self._arcs) * self._factors
        return shares.new_zeros(size).index_add_(0, self._entries, shares)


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

    def gradients(self, upstream: Floats, wants_flows: bool) -> tuple[Tensor, Tensor | None]:
        """Those of `upstream · totals`, by the scores and by the arcs' log-weights."""

    def descend(self, uniforms: Tensor | None) -> Tensor:
        """[draws, rows, positions]: the letters of the best path, or of drawn ones."""

    def alphas(self) -> Tensor:
        """[rows, positions, states]: the prefixes' log-weights, each up to a shift."""
