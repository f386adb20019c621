"""A plan's sweeps in fixed point, with as many digits as it takes to tell Z from 1.

A number is an array of *limbs* of 28 bits, the first of which is its whole part. No slot and no
derivative of the root exceeds 1, so the errors of cutting products short only add up.

The root is Z times a *unit*: the product of the weights that the indicators have when their rules
hold. It is below 1 where a soft rule's weight is negative.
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
LEAST_LOG_UNIT = -700.0
"""Below this, a weight can underflow, and a number takes so many limbs that a carry overflows."""


def shortfalls(
    plan: Plan, weights: Floats, anchors: Ints, holding: Ints, smallest: float
) -> tuple[Floats, Floats]:
    """1 - Z for each row of the leaves' `weights`, and the derivatives of Z by them.

    `anchors[row, leaf]` is the leaf whose weight is 1 less the other weights of its variable, or
    -1 if they need not sum to 1. A derivative counts that dependence. The weights of the leaves
    in `holding` make the unit. Results below `smallest` may be 0.
    """
    forward, backward = plan.forward, plan.backward
    starts = np.concatenate([forward.starts, forward.starts[-1] + backward.starts[1:]])
    left, right = (
        np.concatenate([getattr(sweep, side) for sweep in (forward, backward)])
        for side in ("left", "right")
    )
    missing, derivatives = np.zeros(len(weights)), np.zeros_like(weights)
    pending, limbs = np.arange(len(weights)), _FIRST_LIMBS
    units = weights[:, holding].prod(1)
    products = len(left) + weights.shape[1] + len(holding)
    while len(pending):
        slots = np.zeros((backward.end, limbs), np.int64)
        # In powers of two, since the error can be below the smallest float.
        log_root_error = np.log2(products * 2.0 * limbs) - _BITS * (limbs - 1)
        unsettled = []
        for row in pending:
            unit = units[row]
            log_error = log_root_error - np.log2(unit)
            is_last = log_error + np.log2(_MARGIN) < np.log2(smallest)
            is_exact = _set_leaves(slots, weights[row], anchors[row]) and unit == 1.0
            is_exact &= _sweep(slots, forward.first, 0, forward.nodes, starts, left, right)
            found = _difference(_product(slots, holding), slots[plan.root], unit)
            if not (is_exact or is_last or abs(found) / _MARGIN > 2.0**log_error):
                unsettled.append(row)
                continue
            missing[row] = found if is_exact or abs(found) > 2.0**log_error else 0.0
            _sweep(slots, forward.first, forward.nodes, len(starts) - 1, starts, left, right)
            _read_derivatives(slots, plan.adjoints, anchors[row], unit, derivatives[row])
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
    fractions = 0
    for node in range(start, stop):
        slots[first + node] = 0
        for term in range(starts[node], starts[node + 1]):
            fractions |= _add_product(slots, first + node, left[term], right[term])
    return fractions == 0


@jit
def _product(slots: Ints, leaves: Ints) -> Ints:
    """Of some leaves' weights."""
    scratch = np.zeros((3, slots.shape[1]), np.int64)  # The product so far, a factor, the next.
    scratch[0, 0] = 1
    for leaf in leaves:
        for limb in range(slots.shape[1]):
            scratch[1, limb], scratch[2, limb] = slots[FIRST_LEAF + leaf, limb], 0
        _add_product(scratch, 2, 0, 1)
        for limb in range(slots.shape[1]):
            scratch[0, limb] = scratch[2, limb]
    product: Ints = scratch[0]
    return product


@jit
def _add_product(slots: Ints, slot: int, one: int, other: int) -> int:
    """Returns 0 if both factors are whole numbers."""
    limbs = slots.shape[1]
    carry = fractions = 0
    # The column beyond the last only contributes its carry.
    for limb in range(1, limbs):
        carry += slots[one, limb] * slots[other, limbs - limb]
        fractions |= slots[one, limb] | slots[other, limb]
    for limb in range(limbs - 1, -1, -1):
        carry = (carry >> _BITS) + slots[slot, limb]
        for position in range(limb + 1):
            carry += slots[one, position] * slots[other, limb - position]
        slots[slot, limb] = carry & (_BASE - 1)
    return fractions


@jit
def _difference(left: Ints, right: Ints, unit: float) -> float:
    """In units. From the first limb on, so that digits cancel exactly before any is rounded."""
    total, limb = 0.0, 0
    while limb < len(left) and abs(total) < 2.0**64:
        total = total * _BASE + (left[limb] - right[limb])
        limb += 1
    for _ in range(limb - 1):
        if unit * _BASE < 1.0:  # Dividing the total first could make it underflow.
            unit *= _BASE
        else:
            total /= _BASE
    return total / unit


@jit
def _read_derivatives(
    slots: Ints, adjoints: Ints, anchors: Ints, unit: float, derivatives: Floats
) -> None:
    for leaf in range(len(adjoints)):
        against = adjoints[anchors[leaf]] if anchors[leaf] >= 0 else ZERO
        derivatives[leaf] = _difference(slots[adjoints[leaf]], slots[against], unit)
