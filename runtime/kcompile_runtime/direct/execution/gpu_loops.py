"""The Triton program that runs a `ScalarProgram`. A block of threads takes one row at a time."""

from __future__ import annotations

from functools import cache
from typing import Any

import triton
import triton.language as tl

from kcompile_runtime.direct.execution.scalar_program import ARITY
from kcompile_runtime.direct.lowering.stages import Do

OPERATIONS = frozenset(operation for operation in Do if operation <= Do.EQUAL)
THREADS = tl.constexpr(128)
_ARITY = tl.constexpr(ARITY)
_ADD, _SUBTRACT, _MULTIPLY, _MIN, _MAX, _EXCESS, _NOISY_OR, _RATIO, _GODEL, _POWER = (
    tl.constexpr(int(operation)) for operation in Do if operation <= Do.POWER
)
_LESS, _LESS_EQUAL, _EQUAL = (tl.constexpr(int(op)) for op in (Do.LESS, Do.LESS_EQUAL, Do.EQUAL))
_COUNTS = ["rows", "constant_count", "input_count", "node_count", "root_count", "sum_count"]


@cache
def row_program(_interpreted: bool) -> Any:
    """Triton decides whether to interpret a function when it decorates it."""
    unknown = [*_COUNTS, "node_depth", "sum_depth", "backward"]
    return triton.jit(_run_rows, do_not_specialize=unknown)


def _run_rows(  # type: ignore[no-untyped-def]
    scratch, inputs, upstream, out, backward, rows,
    constants, nodes, node_layers, roots, sums, sum_layers, adjoints,
    constant_count, input_count, node_count, root_count, sum_count, node_depth, sum_depth,
):  # fmt: skip
    """Write the roots to `out`, or going `backward`, the inputs' gradient.

    After the constants stands the least truth that may divide.
    """
    lanes = tl.arange(0, THREADS)
    first = constant_count + input_count
    total = first + node_count
    seeds = 4 * total
    memory = scratch + tl.program_id(0).to(tl.int64) * (seeds + root_count + sum_count)
    ties, floor = memory + 3 * total, tl.load(constants + constant_count)
    row = tl.program_id(0).to(tl.int64)
    while row < rows:
        start = first * 0
        while start < first:
            at = start + lanes
            is_constant, live = at < constant_count, at < first
            read = tl.load(inputs + row * input_count + at - constant_count, live & ~is_constant)
            tl.store(
                memory + at, tl.where(is_constant, tl.load(constants + at, is_constant), read), live
            )
            tl.store(ties + at, 1.0, live)
            start += THREADS
        tl.debug_barrier()

        layer = first * 0
        while layer < node_depth:
            start, stop = tl.load(node_layers + layer), tl.load(node_layers + layer + 1)
            while start < stop:
                at = start + lanes
                live = at < stop
                signed = tl.load(nodes + at, live, 0)
                left = tl.load(nodes + node_count + at, live, 0)
                right = tl.load(nodes + 2 * node_count + at, live, 0)
                op, a, b = tl.abs(signed), tl.load(memory + left), tl.load(memory + right)
                one = tl.full([THREADS], 1, a.dtype)
                zero = one * 0

                holds = (a < b) & ((op == _LESS) | (op == _LESS_EQUAL))
                holds = holds | ((a == b) & ((op == _EQUAL) | (op == _LESS_EQUAL)))
                value, by_a, by_b = tl.where(holds, one, zero), zero, zero

                case = op == _ADD
                value = tl.where(case, a + b, value)
                by_a, by_b = tl.where(case, one, by_a), tl.where(case, one, by_b)

                case = (op == _SUBTRACT) | ((op == _EXCESS) & ~(a - b <= zero))
                value = tl.where(case, a - b, value)
                by_a, by_b = tl.where(case, one, by_a), tl.where(case, -one, by_b)

                case = op == _MULTIPLY
                value = tl.where(case, a * b, value)
                by_a, by_b = tl.where(case, b, by_a), tl.where(case, a, by_b)

                case = op == _NOISY_OR
                value = tl.where(case, a + b * (one - a), value)
                by_a, by_b = tl.where(case, one - b, by_a), tl.where(case, one - a, by_b)

                case = (op == _MIN) | (op == _MAX)
                best = tl.where(tl.where(op == _MIN, a < b, a > b) | (a != a), a, b)
                tied_a = tl.where(a == best, tl.load(ties + left), zero)
                tied_b = tl.where(b == best, tl.load(ties + right), zero)
                tied = tl.maximum(tied_a + tied_b, one)
                value = tl.where(case, best, value)
                by_a, by_b = (
                    tl.where(case, tied_a / tied, by_a),
                    tl.where(case, tied_b / tied, by_b),
                )

                value = tl.where((op == _RATIO) | (op == _GODEL), one, value)
                case = (op == _RATIO) & ~((a <= b) | (a < floor))
                # A card's float32 division is off by up to 2 ulp, and could give a truth above 1.
                wide_a, wide_b = a.to(tl.float64), b.to(tl.float64)
                ratio = (wide_b / wide_a).to(a.dtype)
                value = tl.where(case, ratio, value)
                by_a, by_b = tl.where(case, -ratio / a, by_a), tl.where(case, one / a, by_b)

                case = (op == _GODEL) & ~(a <= b)
                value, by_b = tl.where(case, b + zero * a, value), tl.where(case, one, by_b)

                case = (op == _POWER) & ~(a < floor)
                # In float32, a card's exp and log would lose digits on a small truth.
                power = tl.exp(wide_b * tl.log(wide_a))
                value = tl.where(case, power.to(a.dtype), value)
                by_a = tl.where(case, (b * power / a).to(a.dtype), by_a)

                own = memory + first + at
                tl.store(own, value, live)
                tl.store(own + total, by_a, live)
                tl.store(own + 2 * total, by_b, live)
                tl.store(own + 3 * total, tl.where(signed < 0, tied, one), live)
                start += THREADS
            tl.debug_barrier()
            layer += 1

        start = first * 0
        while start < root_count:
            at = start + lanes
            live = at < root_count
            if backward != 0:
                tl.store(memory + seeds + at, tl.load(upstream + row * root_count + at, live), live)
            else:
                root = tl.load(memory + tl.load(roots + at, live, 0))
                tl.store(out + row * root_count + at, root, live)
            start += THREADS
        tl.debug_barrier()

        layer = first * 0
        while layer < sum_depth * backward:
            start, stop = tl.load(sum_layers + layer), tl.load(sum_layers + layer + 1)
            while start < stop:
                at = start + lanes
                live = at < stop
                flow = tl.full([THREADS], 0, floor.dtype)
                for term in tl.static_range(_ARITY):
                    reader = tl.load(sums + term * sum_count + at, live, 0)
                    slope = tl.load(sums + (_ARITY + term) * sum_count + at, live, 0)
                    flow += tl.load(memory + reader) * tl.load(memory + slope)
                tl.store(memory + seeds + root_count + at, flow, live)
                start += THREADS
            tl.debug_barrier()
            layer += 1

        start = first * 0
        while start < input_count * backward:
            at = start + lanes
            live = at < input_count
            gradient = tl.load(memory + tl.load(adjoints + at, live, 0))
            tl.store(out + row * input_count + at, gradient, live)
            start += THREADS
        tl.debug_barrier()
        row += tl.num_programs(0)
