"""Convolving logarithms on the CPU, with full relative precision in every result.

A band of results is a plain sum of products, once both operands are tilted by exp(slope * index)
and scaled to a maximum of 1. Nothing is subtracted, so only underflow can spoil a result. One that
is small enough for that is found from the logarithms, and starts the next band.
"""

from __future__ import annotations

from functools import partial
from math import exp, inf, log

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.circuit.jit import jit, subroutine

Floats = NDArray[np.float64]

_LOG_DROPPED = -345.0
"""Smaller entries count as 0, so that no product is subnormal, which is slow."""
_LEAST_SUM = 1e-120
"""All that is dropped is below 1e-24 of this."""
_LARGEST_TILT = 2.0**20
_SHORTEST_BAND = 16


@subroutine
def _tilt(logs: Floats, slope: float, scaled: Floats) -> tuple[float, int, int]:
    """Fill `scaled`. Returns the logarithm of the scale, and the slice that is not 0."""
    top, first, stop = -inf, len(logs), 0
    for at in range(len(logs)):
        top = max(top, logs[at] + slope * at)
    for at in range(len(logs)):
        gap = logs[at] + slope * at - top
        scaled[at] = 0.0
        if gap > _LOG_DROPPED:
            scaled[at] = exp(gap)
            first, stop = min(first, at), at + 1
    return top, first, stop


@partial(subroutine, reorders_sums=True)
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for at in range(len(left)):
        total += left[at] * right[at]
    return total


@subroutine
def _add_products(left: Floats, right: Floats, scale: float, sums: Floats, twin: Floats) -> None:
    for at in range(len(left)):
        share = left[at] * right[at] * scale
        sums[at] += share
        twin[at] += share


@subroutine
def _log_dot(left: Floats, right: Floats, weight: float, sums: Floats, twin: Floats) -> float:
    """The same two steps on logarithms. The terms share out `weight`."""
    top, total = -inf, 0.0
    for at in range(len(left)):
        top = max(top, left[at] + right[at])
    if top == -inf:
        return top
    for at in range(len(left)):
        gap = left[at] + right[at] - top
        if gap > _LOG_DROPPED:
            total += exp(gap)
    for at in range(len(left) if weight else 0):
        share = exp(left[at] + right[at] - top) * weight / total
        sums[at] += share
        twin[at] += share
    return top + log(total)


@jit
def convolve_bands(
    left: Floats,
    mirrored: Floats,
    start: int,
    results: Floats,
    weights: Floats,
    left_grads: Floats,
    mirrored_grads: Floats,
) -> None:
    """Fill each row's `results`, from index `start` on. The right operand comes reversed.

    If there are `weights`, the results are known, and the gradients of their weighted sum are
    added up instead. Otherwise the gradients only need the operands' shapes.
    """
    is_backward, width, other_width = len(weights) > 0, left.shape[1], mirrored.shape[1]
    ones, others = np.empty(width), np.empty(other_width)
    for row in range(len(left)):
        slope, tilted_at, is_stale = 0.0, -_SHORTEST_BAND, True
        top, first, stop, other_top, other_first, other_stop = 0.0, 0, 0, 0.0, 0, 0
        grads, other_grads = left_grads[row], mirrored_grads[row]
        for at in range(results.shape[1]):
            weight = weights[row, at] if is_backward else 0.0
            if is_backward and weight == 0:
                continue
            if is_stale:
                top, first, stop = _tilt(left[row], slope, ones)
                other_top, other_first, other_stop = _tilt(mirrored[row], -slope, others)
                is_stale = False
            shift = other_width - 1 - start - at
            low, high = max(first, other_first - shift), min(stop, other_stop - shift)
            own, other = slice(low, high), slice(low + shift, high + shift)
            total = _dot(ones[own], others[other]) if low < high else 0.0
            if total > _LEAST_SUM:
                if is_backward:
                    scale = weight / total
                    _add_products(ones[own], others[other], scale, grads[own], other_grads[other])
                else:
                    results[row, at] = log(total) + (top + other_top + slope * shift)
                continue
            low, high = max(0, -shift), min(width, other_width - shift)
            own, other = slice(low, high), slice(low + shift, high + shift)
            value = _log_dot(
                left[row][own], mirrored[row][other], weight, grads[own], other_grads[other]
            )
            if not is_backward:
                results[row, at] = value
            if at and at >= tilted_at + _SHORTEST_BAND:
                fall = results[row, at - 1] - value
                if abs(fall) * (width + other_width) < _LARGEST_TILT:
                    slope, tilted_at, is_stale = fall, at, True
