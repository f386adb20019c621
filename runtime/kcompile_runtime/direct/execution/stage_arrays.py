"""A plan as the arrays that the fused kernel reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kcompile_runtime.direct.execution import cpu_loops
from kcompile_runtime.direct.execution.cpu_functions import FIRST_FUNCTION
from kcompile_runtime.direct.lowering.stages import Do, Shape, Slots, Stage, StagePlan

_LONG_AXIS = 64
_CACHED_NUMBERS = 2**16
_NARROWEST_TILE = 64
_LANES_OF_A_LONE_ROW = 128


class Tables:
    """`starts` has each input block's first slot, or None if the plan does not read the block."""

    def __init__(
        self, plan: StagePlan, starts: Sequence[int | None], dtype: Any, floor: float
    ) -> None:
        self.dtype, self.slots, self.starts, self.roots = dtype, plan.slots, starts, plan.roots
        self.registers = 1 + max(
            (len(stage.leaves) + len(stage.code) for stage in plan.stages), default=0
        )
        self.has_extremes = any(stage.reduction is not Do.ADD for stage in plan.stages)
        first_function = (
            FIRST_FUNCTION if max(plan.operations, default=0) >= FIRST_FUNCTION else None
        )
        self.arrays = (*_tables(plan.stages), np.array([0, 1, floor, 0.5], dtype), first_function)
        limit = np.finfo(dtype).max
        neutral = {Do.ADD: 0, Do.MIN: limit, Do.MAX: -limit}
        presets = [
            (at, at + 1, constant)
            for at, constant in zip(plan.constant_slots, plan.constants, strict=True)
        ]
        presets += [
            (*run, neutral[stage.reduction]) for stage in plan.stages for run in _runs(stage)
        ]
        self.runs = np.array([preset[:2] for preset in presets], np.int64)
        self.presets = np.array([preset[2] for preset in presets], dtype)
        self.zeros = np.zeros_like(self.presets)
        self._widest = max(_CACHED_NUMBERS // (self.slots + self.registers), _NARROWEST_TILE)
        self.instances = sum(math.prod(stage.shape) for stage in plan.stages)
        # A large grid that is read in order fills the lanes with one row, which stays in cache.
        if self.instances >= _CACHED_NUMBERS and _is_in_order(*self.arrays[:2]):
            self._widest = 1

    def width(self, rows: int) -> int:
        """The rows in a tile. Tiles are equal, and fit the cache where they can."""
        if rows <= self._widest or self._widest == 1:
            return min(rows, self._widest)
        return math.ceil(rows / math.ceil(rows / self._widest) / 32) * 32


def _tables(stages: Sequence[Stage]) -> tuple[Any, ...]:
    """The stages, operands, instructions and indices, laid out as `kernel` describes."""
    stage_rows: list[tuple[int, ...]] = []
    operand_rows: list[tuple[int, ...]] = []
    code_rows: list[tuple[int, ...]] = []
    index: list[Any] = [np.zeros(0, np.int32)]
    used = 0
    for stage in stages:
        operands = [*stage.leaves, stage.target]
        shape = stage.shape or (1,)
        axis = _inner_axis(operands, shape)
        outer = shape[:axis] + shape[axis + 1 :]
        stage_rows.append(
            (stage.reduction, math.prod(outer), shape[axis], len(operand_rows), len(stage.leaves),
             len(code_rows), len(stage.code))
        )  # fmt: skip
        learned = [leaf.learned for leaf in stage.leaves]
        for op, left, right in stage.code:
            code_rows.append((op, left, right, learned[left], learned[right]))
            learned.append(learned[left] or learned[right])
        operands[-1] = _absolute(stage, learned[-1])
        for operand in operands:
            move, bases, steps = _split(operand, shape, axis)
            lists = np.arange(math.prod(steps.shape[:-1])).reshape(steps.shape[:-1])
            heads = np.empty((*outer, 2), np.int32)
            heads[..., 0], heads[..., 1] = bases, used + heads.size + lists * steps.shape[-1]
            operand_rows.append((used, move, operand.learned))
            index += [heads.ravel(), steps.astype(np.int32).ravel()]
            used += heads.size + steps.size
    fields = cpu_loops.STAGE_FIELDS, cpu_loops.OPERAND_FIELDS, cpu_loops.INSTRUCTION_FIELDS
    tables = zip((stage_rows, operand_rows, code_rows), fields, strict=True)
    return *(np.array(rows, np.int64).reshape(-1, n) for rows, n in tables), np.concatenate(index)


def _is_in_order(stages: Any, operands: Any) -> bool:
    """Whether nearly all instances lie on long axes, along which no learned operand is listed."""
    counts = stages[:, cpu_loops.OUTER] * stages[:, cpu_loops.INNER]
    is_listed = (operands[:, cpu_loops.MOVE] == cpu_loops.LISTED) * operands[:, cpu_loops.LEARNED]
    has_listed = np.add.reduceat(is_listed, stages[:, cpu_loops.FIRST_OPERAND]) > 0
    is_slow = has_listed | (stages[:, cpu_loops.INNER] < _LANES_OF_A_LONE_ROW)
    return bool(counts[is_slow].sum() <= counts.sum() / 16)


def _absolute(stage: Stage, learned: bool) -> Slots:
    """The slot that each instance is reduced into."""
    if isinstance(stage.outputs, range):
        return Slots(stage.outputs.start + stage.target.offset, stage.target.parts, learned=learned)
    return Slots(0, [stage.outputs[stage.target.index()]], learned=learned)


def _split(operand: Slots, shape: Shape, axis: int) -> tuple[int, Any, Any]:
    """How the slot moves along the axis, where it starts, and its steps if they must be listed."""
    parts = [
        np.moveaxis(part.reshape((1,) * (len(shape) - part.ndim) + part.shape), axis, -1)
        for part in operand.parts
    ]
    bases = sum((part[..., 0] for part in parts if part.shape[-1] == 1), np.int64(operand.offset))
    moving = [part for part in parts if part.shape[-1] > 1]
    if not moving:
        return cpu_loops.STILL, bases, np.zeros(0)
    steps = sum(moving[1:], moving[0].astype(np.int32))
    strides = np.diff(steps)
    for move in (cpu_loops.STILL, cpu_loops.UNIT):
        if (strides == move).all():
            return move, bases + steps[..., 0], np.zeros(0)
    return cpu_loops.LISTED, bases, steps


def _inner_axis(operands: Sequence[Slots], shape: Shape) -> int:
    """Of the long axes, the one along which the least data is read out of order."""
    long = [at for at, length in enumerate(shape) if length >= min(max(shape), _LONG_AXIS)]

    def scattered(axis: int) -> int:
        listed = (
            operand for operand in operands if _split(operand, shape, axis)[0] == cpu_loops.LISTED
        )
        return sum(math.prod(operand.shape) for operand in listed)

    return min(reversed(long), key=scattered) if len(long) > 1 else long[0]


def _runs(stage: Stage) -> list[tuple[int, int]]:
    """The stage's outputs as runs of adjacent slots."""
    outputs = stage.outputs
    if isinstance(outputs, range):
        return [(outputs.start, outputs.stop)]
    breaks = np.flatnonzero(np.diff(outputs) != 1)
    return list(zip(outputs[np.r_[0, breaks + 1]], outputs[np.r_[breaks, -1]] + 1, strict=True))
