"""The loops of the fused CPU path: an interpreter whose every instruction covers many lanes.

A tile of `width` rows has a flat memory, in which slot s starts at `s * width` and the registers
follow the last slot. A lane is one row of one instance, so that the loops are long whether there
are many rows or many instances. Operands that already lie in order are used in place.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.direct.execution.cpu_functions import (
    FIRST_FUNCTION,
    function_slope,
    function_value,
)
from kcompile_runtime.direct.lowering.stages import Do

LANES = 512
"""The length of a register, unless a tile has more rows."""

# How an operand's slot moves from one instance to the next.
STILL, UNIT, LISTED = range(3)
# The columns of the tables of operands and stages.
AT, MOVE, LEARNED = range(3)
REDUCTION, OUTER, INNER, FIRST_OPERAND, LEAVES, FIRST_INSTRUCTION, INSTRUCTIONS = range(7)

_ADD, _SUBTRACT, _MULTIPLY = int(Do.ADD), int(Do.SUBTRACT), int(Do.MULTIPLY)
_MIN, _MAX, _EXCESS, _NOISY_OR = int(Do.MIN), int(Do.MAX), int(Do.EXCESS), int(Do.NOISY_OR)
_RATIO, _GODEL, _POWER = int(Do.RATIO), int(Do.GODEL), int(Do.POWER)
_LESS, _LESS_EQUAL, _EQUAL = int(Do.LESS), int(Do.LESS_EQUAL), int(Do.EQUAL)
_BLOCK = 16
# From this many rows on, an instance fills enough lanes alone, and nothing needs gathering.
_ALONE = 32

Array = Any
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Nothing here allocates, and counting references to slices would cost more than the loops.
_helper: Decorator = register_jitable(error_model="numpy", forceinline=True, _nrt=False)
_reassociating: Decorator = register_jitable(fastmath={"reassoc", "nsz"}, _nrt=False)


def _entry(function: Any) -> Any:
    # numba names a cache file after the function, and would not notice that `Do` has changed.
    function.__qualname__ += f"_{zlib.crc32(repr(list(Do)).encode()):x}"
    compiled = jit(function)
    compiled.targetoptions.update(error_model="numpy", _nrt=False)
    return compiled


@_helper
def _compute(op: int, a: Array, b: Array, out: Array, numbers: Array) -> None:
    zero, one, floor = numbers[0], numbers[1], numbers[2]
    if op == _MULTIPLY:
        for j in range(len(out)):
            out[j] = a[j] * b[j]
    elif op == _ADD:
        for j in range(len(out)):
            out[j] = a[j] + b[j]
    elif op == _SUBTRACT:
        for j in range(len(out)):
            out[j] = a[j] - b[j]
    elif op == _NOISY_OR:
        for j in range(len(out)):
            out[j] = a[j] + b[j] * (one - a[j])
    elif op == _MIN:
        for j in range(len(out)):
            x, y = a[j], b[j]
            out[j] = x if (x < y) | (x != x) else y
    elif op == _MAX:
        for j in range(len(out)):
            x, y = a[j], b[j]
            out[j] = x if (x > y) | (x != x) else y
    elif op == _EXCESS:
        for j in range(len(out)):
            gap = a[j] - b[j]
            out[j] = zero if gap <= zero else gap
    elif op == _RATIO:
        for j in range(len(out)):
            x, y = a[j], b[j]
            true = (x <= y) | (x < floor)
            out[j] = (one if true else y) / (one if true else x)
    elif op == _GODEL:
        for j in range(len(out)):
            x, y = a[j], b[j]
            out[j] = one if x <= y else y + zero * x
    elif op == _POWER:
        for j in range(len(out)):
            out[j] = zero if a[j] < floor else a[j] ** b[j]
    elif op == _LESS:
        for j in range(len(out)):
            out[j] = one if a[j] < b[j] else zero
    elif op == _LESS_EQUAL:
        for j in range(len(out)):
            out[j] = one if a[j] <= b[j] else zero
    elif op == _EQUAL:
        for j in range(len(out)):
            out[j] = one if a[j] == b[j] else zero
    elif op >= FIRST_FUNCTION:
        for j in range(len(out)):
            out[j] = function_value(op, a[j], b[j])
    else:
        for j in range(len(out)):
            out[j] = a[j] // b[j]


@_helper
def _pull(op: int, left: bool, x: Array, y: Array, up: Array, down: Array, numbers: Array) -> None:
    """Add `up` times the derivative by x to `down`. x is the `left` operand or not; y the other."""
    zero, one, floor, half = numbers[0], numbers[1], numbers[2], numbers[3]
    sign = one if left else -one
    if op == _MULTIPLY:
        for j in range(len(up)):
            down[j] += up[j] * y[j]
    elif op in (_ADD, _SUBTRACT):
        sign = one if op == _ADD else sign
        for j in range(len(up)):
            down[j] += up[j] * sign
    elif op == _NOISY_OR:
        for j in range(len(up)):
            down[j] += up[j] * (one - y[j])
    elif op in (_MIN, _MAX):
        sign = one if op == _MAX else -one
        for j in range(len(up)):
            gap = (x[j] - y[j]) * sign
            down[j] += up[j] * (one if gap > zero else half if gap == zero else zero)
    elif op == _EXCESS:
        for j in range(len(up)):
            down[j] += up[j] * (sign if (x[j] - y[j]) * sign > zero else zero)
    elif op == _RATIO and left:
        for j in range(len(up)):
            a, b = x[j], y[j]
            true = (a <= b) | (a < floor)
            inverse = (zero if true else one) / (one if true else a)
            down[j] -= up[j] * (b * inverse) * inverse
    elif op == _RATIO:
        for j in range(len(up)):
            a, b, flow = y[j], x[j], up[j]
            true = (a <= b) | (a < floor)
            down[j] += (zero if true else flow) / (one if true else a)
    elif op == _GODEL and not left:
        for j in range(len(up)):
            down[j] += up[j] * (zero if y[j] <= x[j] else one)
    elif op == _POWER and left:
        for j in range(len(up)):
            down[j] += zero if x[j] < floor else up[j] * y[j] * x[j] ** (y[j] - one)
    elif op >= FIRST_FUNCTION:
        first, second = (x, y) if left else (y, x)
        for j in range(len(up)):
            down[j] += up[j] * function_slope(op, left, first[j], second[j]) if up[j] else zero


@_reassociating
def _sum(values: Array, total: Any) -> Any:
    for j in range(len(values)):
        total += values[j]
    return total


@_helper
def _slot(index: Array, at: int, move: int, instance: int) -> Any:
    if move == LISTED:
        return index[at] + index[index[at + 1] + instance]
    return index[at] + move * instance


@_helper
def _gather(
    memory: Array, index: Array, at: int, move: int, first: int, count: int, width: int, to: int
) -> Any:
    """Where the operand's lanes are: in place, or else copied to the register at `to`."""
    if move == UNIT or count == 1:
        return _slot(index, at, move, first) * width
    out = memory[to : to + count * width]
    if width > 1:
        for k in range(count):
            source, lanes = memory[_slot(index, at, move, first + k) * width :], out[k * width :]
            for j in range(width):
                lanes[j] = source[j]
    elif move == STILL:
        value = memory[index[at]]
        for k in range(count):
            out[k] = value
    else:
        base, steps = index[at], index[index[at + 1] + first :]
        for k in range(count):
            out[k] = memory[numba.uint64(base + steps[k])]
    return to


@_helper
def _scatter(
    memory: Array, index: Array, at: int, move: int, first: int, width: int, values: Array
) -> None:
    """Add the lanes to the operand's slots."""
    count = len(values) // width
    if move == UNIT or count == 1:
        out = memory[_slot(index, at, move, first) * width :]
        for j in range(len(values)):
            out[j] += values[j]
    elif width > 1:
        for k in range(count):
            out, lanes = memory[_slot(index, at, move, first + k) * width :], values[k * width :]
            for j in range(width):
                out[j] += lanes[j]
    elif move == STILL:
        memory[index[at]] += _sum(values[1:], values[0])
    else:
        base, steps = index[at], index[index[at + 1] + first :]
        # Neighbours often share a slot, and adding to memory would make each wait for the last.
        step, total = steps[0], values[0]
        for k in range(1, count):
            if steps[k] == step:
                total += values[k]
            else:
                memory[numba.uint64(base + step)] += total
                step, total = steps[k], values[k]
        memory[numba.uint64(base + step)] += total


@_helper
def _keep_extremes(
    memory: Array, ties: Array, index: Array, at: int, move: int, first: int, width: int,
    values: Array, sign: Any,
) -> None:  # fmt: skip
    """Keep the best lanes in the operand's slots, and count the instances that attain them."""
    for k in range(len(values) // width):
        to = _slot(index, at, move, first + k) * width
        best, tied, lanes = memory[to:], ties[to:], values[k * width :]
        for j in range(width):
            old, new = best[j], lanes[j]
            if not new * sign < old * sign and old == old:
                best[j], tied[j] = new, tied[j] + 1 if new == old else 1


@_entry
def sweep(
    memory: Array, ties: Array, flows: Array, stages: Array, operands: Array, code: Array,
    index: Array, numbers: Array, places: Array, width: int, backward: bool,
) -> None:  # fmt: skip
    """Run every stage on one tile, or send its `flows` back through them.

    Going back, a stage's registers are computed again, as that costs less than keeping them.
    `places` is scratch for where each register's lanes are. Both directions are one function
    because that halves the time to compile them.
    """
    chunk, length = LANES // width if width < _ALONE else 1, max(LANES, width)
    registers, spare = len(memory) - len(places) * length, len(memory) - length
    for s in range(len(stages)):
        stage = stages[len(stages) - 1 - s if backward else s]
        leaves, steps, summed = stage[LEAVES], stage[INSTRUCTIONS], stage[REDUCTION] == _ADD
        own, program = operands[stage[FIRST_OPERAND] :], code[stage[FIRST_INSTRUCTION] :]
        sign = numbers[1] if stage[REDUCTION] == _MAX else -numbers[1]
        if backward and not own[leaves, LEARNED]:
            continue
        for k in range(leaves, leaves + steps):
            places[k] = registers + k * length
        for outer in range(stage[OUTER]):
            target, move = own[leaves, AT] + 2 * outer, own[leaves, MOVE]
            for first in range(0, stage[INNER], chunk):
                count = min(chunk, stage[INNER] - first)
                lanes = count * width
                for k in range(leaves):
                    at, to = own[k, AT] + 2 * outer, registers + k * length
                    places[k] = _gather(memory, index, at, own[k, MOVE], first, count, width, to)
                for k in range(steps - (backward and summed)):
                    a, b = memory[places[program[k, 1]] :], memory[places[program[k, 2]] :]
                    _compute(program[k, 0], a, b, memory[places[leaves + k] :][:lanes], numbers)
                values = memory[places[leaves + steps - 1] :][:lanes]
                if not backward:
                    if summed:
                        _scatter(memory, index, target, move, first, width, values)
                    else:
                        _keep_extremes(
                            memory, ties, index, target, move, first, width, values, sign
                        )
                    continue

                seed = flows[_gather(flows, index, target, move, first, count, width, spare) :]
                if not summed:
                    found = _gather(memory, index, target, move, first, count, width, spare)
                    best, shares = memory[found:], flows[spare:]
                    tied = ties[_gather(ties, index, target, move, first, count, width, spare) :]
                    for j in range(lanes):
                        shares[j] = seed[j] / tied[j] if values[j] == best[j] else numbers[0]
                    seed = shares
                for k in range(leaves + steps - 1):
                    if places[k] >= registers:
                        register = flows[places[k] :]
                        for j in range(lanes):
                            register[j] = 0
                for k in range(steps - 1, -1, -1):
                    up = (seed if k == steps - 1 else flows[places[leaves + k] :])[:lanes]
                    for side in range(2):
                        if program[k, 3 + side]:
                            x, y = places[program[k, 1 + side]], places[program[k, 2 - side]]
                            _pull(
                                program[k, 0],
                                side == 0,
                                memory[x:],
                                memory[y:],
                                up,
                                flows[x:],
                                numbers,
                            )
                for k in range(leaves):
                    if own[k, LEARNED] and (places[k] >= registers or not steps):
                        gathered = (flows[places[k] :] if steps else seed)[:lanes]
                        at = own[k, AT] + 2 * outer
                        _scatter(flows, index, at, own[k, MOVE], first, width, gathered)


@_entry
def to_cache_line(memory: Array) -> Any:
    """How many numbers lie before the first whole cache line. numpy is slow to tell an address."""
    return -numba.int64(memory.ctypes.data) % 64 // memory.itemsize


@_entry
def load(memory: Array, block: Array, start: int, width: int) -> None:
    """Copy a block of `[rows, slots]` into one tile. Lanes past its rows are zeroed."""
    rows, slots = block.shape
    if width == 1:
        out, row = memory[start:], block[0]
        for k in range(slots):
            out[k] = row[k]
        return
    for k in range(slots):
        out = memory[(start + k) * width :]
        for j in range(rows):
            out[j] = block[j, k]
        for j in range(rows, width):
            out[j] = 0


@_entry
def unload(memory: Array, block: Array, start: int, width: int) -> None:
    """Copy slots of one tile into a block of `[rows, slots]`."""
    rows, slots = block.shape
    for low in range(0, slots, _BLOCK if width > 1 else slots):
        count = min(_BLOCK, slots - low) if width > 1 else slots
        for j in range(rows):
            out, source = block[j, low:], memory[(start + low) * width + j :]
            for k in range(count):
                out[k] = source[numba.uint64(k * width)]


@_entry
def preset(memory: Array, runs: Array, values: Array, width: int) -> None:
    """Fill each run of slots with its value."""
    for k in range(len(runs)):
        out, value = memory[runs[k, 0] * width : runs[k, 1] * width], values[k]
        for j in range(len(out)):
            out[j] = value


@_entry
def collect(memory: Array, roots: Array, weights: Array, out: Array, width: int) -> None:
    """Add each root, weighted, to its own row of `out`, or to the only one."""
    for k in range(len(roots)):
        row, source, weight = out[k if len(out) > 1 else 0], memory[roots[k] * width :], weights[k]
        for j in range(width):
            row[j] += weight * source[j]


@_entry
def seed_roots(flows: Array, roots: Array, weights: Array, up: Array, width: int) -> None:
    """The reverse of `collect`."""
    for k in range(len(roots)):
        row, out, weight = up[k if len(up) > 1 else 0], flows[roots[k] * width :], weights[k]
        for j in range(width):
            out[j] += weight * row[j]
