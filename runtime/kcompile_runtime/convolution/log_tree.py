"""A balanced tree of direct convolutions of logarithms, which is right in every tail.

A *group* is `[rows, terms, width]`: the log-probability that each term takes each step.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kcompile_runtime.errors import LimitError, UnsupportedError

_LARGEST_LOG = 2.0**30


def require_moderate(logs: Tensor) -> None:
    """Refuse to share out a probability whose logarithm has too few digits after the point."""
    if ((logs < -_LARGEST_LOG) & (logs > -inf)).any():
        raise LimitError(
            "a long sum has no gradient or marginals at a log-probability below -2^30",
            hint="rule a value out with -inf, not with a huge score",
        )


def require_first_order() -> None:
    """For a `backward`. Under `once_differentiable`, `autograd.grad` would drop its share."""
    if torch.is_grad_enabled():
        raise UnsupportedError("a long sum has no second derivatives, so no create_graph=True")


def log_total(logs: Tensor) -> Tensor:
    """`logsumexp` over the last axis, with a gradient of 0 where it is -inf."""
    is_zero = (logs == -inf).all(-1)
    return logs.masked_fill(is_zero[..., None], 0.0).logsumexp(-1).masked_fill(is_zero, -inf)


class SumTree:
    """`log_probs` is `[rows, totals]`. Past the largest total it may go on with -inf."""

    def __init__(self, groups: list[Tensor]) -> None:
        self._levels = [_levels(group) for group in groups]
        self._totals = [self._levels[0][-1]]
        for levels in self._levels[1:]:
            self._totals.append(_convolve(self._totals[-1], levels[-1]))
        self.log_probs = self._totals[-1][:, 0]

    def outside(self, log_weights: Tensor) -> list[Tensor]:
        """For each step of each term, the log of the total's expected weight given that step."""
        above, found = log_weights[:, None], []
        for at in reversed(range(len(self._levels))):
            *lower, root = self._levels[at]
            own = _correlate(above, self._totals[at - 1], root) if at else above
            above = _correlate(above, root, self._totals[at - 1]) if at else above
            for level in reversed(lower):
                left, right = _pairs(level)
                sides = [_correlate(own, right, left), _correlate(own, left, right)]
                own = torch.stack(sides, 2).flatten(1, 2)[:, : level.shape[1]]
            found.append(own)
        return found[::-1]


def _levels(group: Tensor) -> list[Tensor]:
    levels, (_, terms, width) = [group], group.shape
    while levels[-1].shape[1] > 1:
        left, right = _pairs(levels[-1])
        length = min(2 * left.shape[2] - 1, terms * (width - 1) + 1)
        levels.append(_window(left, right, 0, length))
    return levels


def _pairs(level: Tensor) -> tuple[Tensor, Tensor]:
    """Neighbours. An odd one out is paired with a term that is always 0."""
    rows, terms, width = level.shape
    if terms % 2:
        level = torch.cat([level, pad(level.new_zeros(rows, 1, 1), (0, width - 1), value=-inf)], 1)
    return level[:, 0::2], level[:, 1::2]


def _convolve(left: Tensor, right: Tensor) -> Tensor:
    return _window(left, right, 0, left.shape[2] + right.shape[2] - 1)


def _correlate(above: Tensor, sibling: Tensor, own: Tensor) -> Tensor:
    return _window(above, sibling.flip(2), sibling.shape[2] - 1, own.shape[2])


class _LogConvolution(torch.autograd.Function):
    """`log Σ_i exp(left[i] + right[k - i])` for `length` values of k from `start`, on the CPU."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, start: int, length: int) -> Tensor:
        from kcompile_runtime.convolution.band_kernel import convolve_bands  # It loads numba.

        results = left.new_empty(*left.shape[:2], length)
        ones, others = _rows(left), _rows(right.flip(2))
        convolve_bands(ones, others, start, _rows(results), np.empty((0, 0)), ones, others)
        ctx.save_for_backward(left, right, results)
        ctx.start = start
        return results

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, Tensor, None, None]:
        from kcompile_runtime.convolution.band_kernel import convolve_bands

        require_first_order()
        left, right, results = ctx.saved_tensors
        require_moderate(results[weights != 0])
        grads = left.new_zeros(left.shape), right.new_zeros(right.shape)
        operands = _rows(left), _rows(right.flip(2))
        convolve_bands(*operands, ctx.start, *map(_rows, (results, weights, *grads)))
        return grads[0], grads[1].flip(2), None, None


_window: Callable[[Tensor, Tensor, int, int], Tensor] = _LogConvolution.apply


def _rows(level: Tensor) -> Any:
    return level.detach().flatten(0, 1).contiguous().numpy()
