"""The loops of the fused CPU path: an interpreter whose every instruction covers many lanes.

A tile of `width` rows has a flat memory, in which slot s starts at `s * width` and the registers
follow the last slot. A lane is one row of one instance, so that the loops are long whether there
are many rows or many instances. Operands that already lie in order are used in place.
"""

from __future__ import annotations

from typing import Any

import numba
from numba.extending import register_jitable

from kcompile_runtime.formulas.plan import Do
from kcompile_runtime.kernels.jit import jit

LANES = 256
"""The length of a register."""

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
# Nothing here allocates, and counting references to slices would cost more than the loops.
_helper = register_jitable(error_model="numpy", _nrt=False)
_reassociating = register_jitable(fastmath={"reassoc", "nsz"}, _nrt=False)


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


@_reassociating
def _sum(values: Array, total: Any) -> Any:
    for j in range(len(values)):
        total += values[j]
    return total


@_helper
def _slot(index: Array, at: int, move: int, instance: int) -> int:
    if move == LISTED:
        return index[at] + index[index[at + 1] + instance]  # type: ignore[no-any-return]
    return index[at] + move * instance  # type: ignore[no-any-return]


@_helper
def _gather(
    memory: Array, index: Array, at: int, move: int, first: int, count: int, width: int, to: int
) -> int:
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
        for k in range(count):
            memory[numba.uint64(base + steps[k])] += values[k]


@_helper
def _keep_extreme(best: Array, ties: Array, values: Array, sign: Any, step: int) -> None:
    """Update the best of each target, which moves by `step`, and how many instances attain it."""
    for j in range(len(values)):
        value, to = values[j], j * step
        if not value * sign < best[to] * sign and best[to] == best[to]:
            ties[to] = ties[to] + 1 if value == best[to] else 1
            best[to] = value


@_helper
def _evaluate(
    memory: Array, plan: Any, stage: Array, outer: int, first: int, count: int, width: int, run: int
) -> None:
    """Gather the leaves of `count` instances, and `run` that many instructions on them."""
    _, operands, code, index, numbers, places = plan
    registers, lanes, leaves = len(memory) - len(places) * LANES, count * width, stage[LEAVES]
    for k in range(leaves):
        operand = operands[stage[FIRST_OPERAND] + k]
        at, to = operand[AT] + 2 * outer, registers + k * LANES
        places[k] = _gather(memory, index, at, operand[MOVE], first, count, width, to)
    for k in range(stage[INSTRUCTIONS]):
        to = places[leaves + k] = registers + (leaves + k) * LANES
        if k < run:
            step = code[stage[FIRST_INSTRUCTION] + k]
            a, b = memory[places[step[1]] :], memory[places[step[2]] :]
            _compute(step[0], a, b, memory[to : to + lanes], numbers)


@_helper
def _forward(memory: Array, ties: Array, plan: Any, width: int) -> None:
    """Run every stage on one tile."""
    stages, operands, _, index, numbers, places = plan
    chunk = LANES // width if width < _ALONE else 1
    for s in range(len(stages)):
        stage = stages[s]
        target = operands[stage[FIRST_OPERAND] + stage[LEAVES]]
        sign = numbers[1] if stage[REDUCTION] == _MAX else -numbers[1]
        for outer in range(stage[OUTER]):
            at, move = target[AT] + 2 * outer, target[MOVE]
            for first in range(0, stage[INNER], chunk):
                count = min(chunk, stage[INNER] - first)
                _evaluate(memory, plan, stage, outer, first, count, width, stage[INSTRUCTIONS])
                result = places[stage[LEAVES] + stage[INSTRUCTIONS] - 1]
                values = memory[result : result + count * width]
                if stage[REDUCTION] == _ADD:
                    _scatter(memory, index, at, move, first, width, values)
                elif width == 1 and move != LISTED:
                    to = _slot(index, at, move, first)
                    _keep_extreme(memory[to:], ties[to:], values, sign, move)
                else:
                    for k in range(count):
                        to = _slot(index, at, move, first + k) * width
                        lanes = values[k * width : (k + 1) * width]
                        _keep_extreme(memory[to:], ties[to:], lanes, sign, 1)


@_helper
def _pull_instances(
    memory: Array, flows: Array, plan: Any, stage: Array, seed: int, lanes: int
) -> None:
    """Send the flow at `seed` back through the instructions, to where each leaf was found."""
    _, _, code, _, numbers, places = plan
    for k in range(stage[INSTRUCTIONS] - 1, -1, -1):
        step = code[stage[FIRST_INSTRUCTION] + k]
        source = seed if k == stage[INSTRUCTIONS] - 1 else places[stage[LEAVES] + k]
        for side in range(2):
            if step[3 + side]:
                own, other = places[step[1 + side]], places[step[2 - side]]
                up = flows[source : source + lanes]
                _pull(step[0], side == 0, memory[own:], memory[other:], up, flows[own:], numbers)
    if stage[INSTRUCTIONS] == 0:
        up = flows[seed : seed + lanes]
        _pull(_ADD, True, up, up, up, flows[places[0] :], numbers)


@_helper
def _backward(memory: Array, ties: Array, flows: Array, plan: Any, width: int) -> None:
    """Send one tile's `flows` back through every stage. The stages' own values are recomputed."""
    stages, operands, _, index, _, places = plan
    chunk = LANES // width if width < _ALONE else 1
    registers, spare = len(memory) - len(places) * LANES, len(memory) - LANES
    for s in range(len(stages) - 1, -1, -1):
        stage = stages[s]
        used, extreme = stage[LEAVES] + stage[INSTRUCTIONS], stage[REDUCTION] != _ADD
        target = operands[stage[FIRST_OPERAND] + stage[LEAVES]]
        for outer in range(stage[OUTER] if target[LEARNED] else 0):
            at, move = target[AT] + 2 * outer, target[MOVE]
            for first in range(0, stage[INNER], chunk):
                count = min(chunk, stage[INNER] - first)
                lanes, run = count * width, stage[INSTRUCTIONS] - 1 + extreme
                _evaluate(memory, plan, stage, outer, first, count, width, run)
                seed = _gather(flows, index, at, move, first, count, width, spare)
                if extreme:
                    best = memory[_gather(memory, index, at, move, first, count, width, spare) :]
                    tied = ties[_gather(ties, index, at, move, first, count, width, spare) :]
                    values, up, share = memory[places[used - 1] :], flows[seed:], flows[spare:]
                    for j in range(lanes):
                        share[j] = up[j] / tied[j] if values[j] == best[j] else 0
                    seed = spare
                for k in range(used - (stage[INSTRUCTIONS] > 0)):
                    if places[k] >= registers:
                        register = flows[places[k] :]
                        for j in range(lanes):
                            register[j] = 0
                _pull_instances(memory, flows, plan, stage, seed, lanes)
                for k in range(stage[LEAVES]):
                    leaf = operands[stage[FIRST_OPERAND] + k]
                    if leaf[LEARNED] and places[k] >= registers:
                        values = flows[places[k] : places[k] + lanes]
                        _scatter(
                            flows, index, leaf[AT] + 2 * outer, leaf[MOVE], first, width, values
                        )


@jit
def forward(memory: Array, ties: Array, plan: Any, width: int) -> None:
    _forward(memory, ties, plan, width)


@jit
def backward(memory: Array, ties: Array, flows: Array, plan: Any, width: int) -> None:
    _backward(memory, ties, flows, plan, width)


@jit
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


@jit
def unload(memory: Array, block: Array, start: int, width: int) -> None:
    """Copy slots of one tile into a block of `[rows, slots]`."""
    rows, slots = block.shape
    for low in range(0, slots, _BLOCK if width > 1 else slots):
        count = min(_BLOCK, slots - low) if width > 1 else slots
        for j in range(rows):
            out, source = block[j, low:], memory[(start + low) * width + j :]
            for k in range(count):
                out[k] = source[numba.uint64(k * width)]


@jit
def preset(memory: Array, runs: Array, values: Array, width: int) -> None:
    """Fill each run of slots with its value."""
    for k in range(len(runs)):
        out, value = memory[runs[k, 0] * width : runs[k, 1] * width], values[k]
        for j in range(len(out)):
            out[j] = value


@jit
def collect(memory: Array, roots: Array, weights: Array, out: Array, width: int) -> None:
    """Add each root, weighted, to its own row of `out`, or to the only one."""
    for k in range(len(roots)):
        row, source, weight = out[k if len(out) > 1 else 0], memory[roots[k] * width :], weights[k]
        for j in range(width):
            row[j] += weight * source[j]


@jit
def seed_roots(flows: Array, roots: Array, weights: Array, up: Array, width: int) -> None:
    """The reverse of `collect`."""
    for k in range(len(roots)):
        row, out, weight = up[k if len(up) > 1 else 0], flows[roots[k] * width :], weights[k]
        for j in range(width):
            out[j] += weight * row[j]
