"""One row's sweep in Python's integers, for when the rules force huge scores such as `finfo.min`.

A logarithm is a fixed-point number of any size, so a huge score costs the others no digits.
"""

from __future__ import annotations

from fractions import Fraction
from math import inf, modf
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kcompile_runtime.automata.chain import Chain, Floats
from kcompile_runtime.automata.reverse_chain import ReverseChain
from kcompile_runtime.automata.trellis import PlacedChain
from kcompile_runtime.ir.symbols import Ints

Fixed = NDArray[Any]
_BITS = 64
_LOG_ZERO = -(1 << 1200)
_LEAST = _LOG_ZERO >> 32
"""No sum of floats is this low, and no sum that has `_LOG_ZERO` in it is higher."""
_NEGLIGIBLE = -800 << _BITS


class ExactRun(NamedTuple):
    total: int | None
    """The log-weight of all the paths, or None if there is no path."""
    reverse: ReverseChain


def fixed(reals: Floats) -> Fixed:
    def convert(real: float) -> int:
        if real == -inf:
            return _LOG_ZERO
        fraction, whole = modf(real)
        return (int(whole) << _BITS) + int(fraction * 2**_BITS)

    return np.asarray(np.frompyfunc(convert, 1, 1)(reals))


def as_float(number: int) -> float:
    try:
        return float(Fraction(number, 1 << _BITS))
    except OverflowError:
        return inf if number > 0 else -inf


def exact_gaps(scores: Floats) -> Fixed:
    """Each score less the largest at its position, where equal infinities are equal."""
    top = scores.max(1, keepdims=True)
    finite = np.where(np.isinf(top), np.where(scores == top, 0.0, -inf), scores)
    gaps: Fixed = fixed(finite) - fixed(np.where(np.isinf(top), 0.0, top))
    return gaps


def log_sum(terms: Fixed, maximise: bool = False) -> tuple[Fixed, Floats]:
    """The logarithm of the sum of the exponentials along the first axis, and each term's share."""
    top = terms.max(0)
    shares = np.exp(np.maximum(terms - top, _NEGLIGIBLE).astype(float) / 2**_BITS)
    if maximise:
        return top, (np.arange(len(terms))[:, None] == terms.argmax(0)).astype(float)
    return top + fixed(np.log(shares.sum(0))), shares / shares.sum(0)


def exact_arcs(chain: Chain, parameters: Floats | None) -> Fixed:
    logs = np.zeros(chain.allowed.size, object)
    logs[~chain.allowed.ravel()] = _LOG_ZERO
    if parameters is not None:
        np.add.at(logs, chain.arcs, fixed(parameters[chain.entries] * chain.factors))
    return logs.reshape(chain.allowed.shape)[:, : chain.states]


def exact_run(
    placed: PlacedChain, logs: Fixed, gaps: Fixed, target: Ints | None, maximise: bool
) -> ExactRun:
    labels = placed.chain.labels
    emissions = gaps[:, labels]
    if target is not None:
        emissions[(target[:, None] >= 0) & (target[:, None] != labels)] = _LOG_ZERO
    sources = np.zeros((len(gaps), len(labels), len(labels)))
    alpha = logs[-2] + emissions[0]
    for at in range(1, len(gaps)):
        before, after = np.flatnonzero(alpha > _LEAST), np.flatnonzero(emissions[at] > _LEAST)
        if not len(before):
            break
        arcs = np.ix_(before, after)
        sums, sources[at][arcs] = log_sum(alpha[before, None] + logs[arcs], maximise)
        alpha = emissions[at].copy()
        alpha[after] += sums
    (total,), last = log_sum((alpha + logs[-1])[:, None], maximise)
    device, is_possible = placed.labels.device, total > _LEAST
    reverse = ReverseChain(
        placed,
        torch.tensor([len(gaps)], device=device),
        torch.tensor(last.T * is_possible, device=device),
        lambda at: torch.tensor(sources[None, at], device=device),
    )
    return ExactRun(total if is_possible else None, reverse)
