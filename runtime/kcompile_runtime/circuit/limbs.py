"""A plan's sweeps in fixed point, with as many digits as it takes to tell Z from 1.

A number is an array of *limbs* of 28 bits, the first of which is its whole part. No slot and no
derivative of the root exceeds 1, so the errors of cutting products short only add up.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.circuit.plan import FIRST_LEAF, ONE, SEED, ZERO, Plan
from kcompile_runtime.ir.symbols import Ints

Floats = NDArray[np.float64]

_BITS = 28
_BASE = 1 << _BITS
_FIRST_LIMBS = 5
_MARGIN = 2.0**36
"""A result is final once it is this many times its error."""


def shortfalls(
    plan: Plan, weights: Floats, anchors: Ints, smallest: float
) -> tuple[Floats, Floats]:
    """1 - Z for each row of the leaves' `weights`, and the derivatives of Z by them.

    `anchors[row, leaf]` is the leaf whose weight is 1 less the other weights of its variable, or
    -1 if they need not sum to 1. A derivative counts that dependence. Results below `smallest`
    may be 0.
    """
    forward, backward = plan.forward, plan.backward
    starts = np.concatenate([forward.starts, forward.starts[-1] + backward.starts[1:]])
    left, right = (
        np.concatenate([getattr(sweep, side) for sweep in (forward, backward)])
        for side in ("left", "right")
    )
    missing, derivatives = np.zeros(len(weights)), np.zeros_like(weights)
    pending, limbs = np.arange(len(weights)), _FIRST_LIMBS
    while len(pending):
        slots = np.zeros((backward.end, limbs), np.int64)
        # In powers of two, since the error can be below the smallest float.
        log_error = np.log2((len(left) + weights.shape[1]) * 2.0 * limbs) - _BITS * (limbs - 1)
        is_last = log_error + np.log2(_MARGIN) < np.log2(smallest)
        unsettled = []
        for row in pending:
            is_exact = _set_leaves(slots, weights[row], anchors[row])
            is_exact &= _sweep(slots, forward.first, 0, forward.nodes, starts, left, right)
            found = _difference(slots[ONE], slots[plan.root])
            if not (is_exact or is_last or found > 2.0**log_error * _MARGIN):
                unsettled.append(row)
                continue
            missing[row] = found if is_exact or found > 2.0**log_error else 0.0
            _sweep(slots, forward.first, forward.nodes, len(starts) - 1, starts, left, right)
            _read_derivatives(slots, plan.adjoints, anchors[row], derivatives[row])
        pending, limbs = np.array(unsettled, np.int64), 2 * limbs + 1
    return missing, derivatives


@jit
def _set_leaves(slots: Ints, weights: Floats, anchors: Ints) -> bool:
    """Returns whether every weight fitted."""
    is_exact = True
    slots[ONE, 0] = slots[SEED, 0] = 1
    for leaf in range(len(weights)):
        rest = 1.0 if anchors[leaf] == leaf else weights[leaf]
        for limb in range(slots.shape[1]):
            slots[FIRST_LEAF + leaf, limb] = int(rest)
            rest = (rest - int(rest)) * _BASE
        is_exact &= rest == 0.0
    for leaf in range(len(weights)):
        if anchors[leaf] >= 0 and anchors[leaf] != leaf:
            carry = 0
            for limb in range(slots.shape[1] - 1, -1, -1):
                carry += slots[FIRST_LEAF + anchors[leaf], limb] - slots[FIRST_LEAF + leaf, limb]
                slots[FIRST_LEAF + anchors[leaf], limb] = carry & (_BASE - 1)
                carry >>= _BITS
    return is_exact


@jit
def _sweep(
    slots: Ints, first: int, start: int, stop: int, starts: Ints, left: Ints, right: Ints
) -> bool:
    """Fill the nodes from `start` to `stop`. Returns whether all of them are whole numbers."""
    limbs = slots.shape[1]
    fractions = 0
    for node in range(start, stop):
        slot = first + node
        for limb in range(limbs):
            slots[slot, limb] = 0
        for term in range(starts[node], starts[node + 1]):
            one, other, carry = left[term], right[term], 0
            # The column beyond the last only contributes its carry.
            for limb in range(1, limbs):
                carry += slots[one, limb] * slots[other, limbs - limb]
                fractions |= slots[one, limb] | slots[other, limb]
            for limb in range(limbs - 1, -1, -1):
                carry = (carry >> _BITS) + slots[slot, limb]
                for position in range(limb + 1):
                    carry += slots[one, position] * slots[other, limb - position]
                slots[slot, limb] = carry & (_BASE - 1)
    return fractions == 0


@jit
def _difference(left: Ints, right: Ints) -> float:
    """From the first limb on, so that digits cancel exactly before any is rounded."""
    total, limb = 0.0, 0
    while limb < len(left) and abs(total) < 2.0**64:
        total = total * _BASE + (left[limb] - right[limb])
        limb += 1
    for _ in range(limb - 1):
        total /= _BASE
    return total


@jit
def _read_derivatives(slots: Ints, adjoints: Ints, anchors: Ints, derivatives: Floats) -> None:
    for leaf in range(len(adjoints)):
        against = adjoints[anchors[leaf]] if anchors[leaf] >= 0 else ZERO
        derivatives[leaf] = _difference(slots[adjoints[leaf]], slots[against])
