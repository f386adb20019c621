"""Running a plan on the CPU in one pass over each tile of rows, with a hand-derived gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.formulas import kernel
from kcompile_runtime.formulas.plan import Do, Plan, Shape, Slots, Stage
from kcompile_runtime.formulas.spaces import negligible

_LINE = 16
_LONG_AXIS = 64
_CACHED_NUMBERS = 2**16
_NARROWEST_TILE = 64


class FusedPlan:
    """A plan as the arrays that the kernel reads. `starts` has each input block's first slot."""

    def __init__(self, plan: Plan, starts: Sequence[int], dtype: torch.dtype) -> None:
        self.dtype = np.float64 if dtype is torch.float64 else np.float32
        self.slots, self.starts, self.roots = plan.slots, list(starts), plan.roots
        self.registers = 1 + max((len(it.leaves) + len(it.code) for it in plan.stages), default=0)
        self.has_extremes = any(stage.reduction is not Do.ADD for stage in plan.stages)
        self.tables = (*_tables(plan.stages), np.array([0, 1, negligible(dtype), 0.5], self.dtype))
        limit = np.finfo(self.dtype).max
        neutral = {Do.ADD: 0, Do.MIN: limit, Do.MAX: -limit}
        presets = [
            (at, at + 1, it) for at, it in zip(plan.constant_slots, plan.constants, strict=True)
        ]
        presets += [(*run, neutral[it.reduction]) for it in plan.stages for run in _runs(it)]
        self.runs = np.array([preset[:2] for preset in presets], np.int64)
        self.presets = np.array([preset[2] for preset in presets], self.dtype)
        self.ones = np.ones(len(self.roots), self.dtype)

    def run(
        self,
        blocks: Sequence[Tensor],
        rows: int,
        weights: Tensor | None,
        again: Callable[..., Tensor],
    ) -> Tensor:
        """Each rule's value, `[rows, rules]`, or their sum with `weights`, `[rows]`.

        `again` computes the same from the blocks with torch, for second derivatives.
        """
        result: Tensor = _Fused.apply(self, rows, weights, again, *blocks)  # type: ignore[no-untyped-call]
        return result

    def width(self, rows: int) -> int:
        """The rows in a tile. Tiles are equal, and fit the cache where they can."""
        widest = max(_CACHED_NUMBERS // (self.slots + self.registers), _NARROWEST_TILE)
        width = math.ceil(rows / math.ceil(rows / widest))
        return width if width == rows else math.ceil(width / 32) * 32

    def arguments(self) -> tuple[Any, ...]:
        return (*self.tables, np.empty(self.registers, np.int64))


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: FusedPlan, rows: int, weights: Tensor | None, again: Any, *blocks: Tensor
    ) -> Tensor:
        width, arguments = plan.width(rows), plan.arguments()
        tiles, kept = math.ceil(rows / width), any(ctx.needs_input_grad)
        size = math.ceil(plan.slots * width / _LINE) * _LINE
        size += plan.registers * max(kernel.LANES, width)
        memory = _aligned(np.empty, (tiles if kept else 1) * size, plan.dtype).reshape(-1, size)
        ties = np.zeros(memory.shape, plan.dtype) if plan.has_extremes else memory
        scales = plan.ones if weights is None else weights.numpy(force=True).astype(plan.dtype)
        out = np.zeros((tiles, len(scales) if weights is None else 1, width), plan.dtype)
        arrays = [block.detach().contiguous().numpy() for block in blocks]
        for tile in range(tiles):
            own = memory[tile * kept]
            kernel.preset(own, plan.runs, plan.presets, width)
            for start, array in zip(plan.starts, arrays, strict=True):
                kernel.load(own, array[tile * width : (tile + 1) * width], start, width)
            kernel.sweep(own, ties[tile * kept], own, *arguments, width, False)
            kernel.collect(own, plan.roots, scales, out[tile], width)
        ctx.plan, ctx.again, ctx.scales, ctx.width = plan, again, scales, width
        ctx.save_for_backward(torch.from_numpy(memory), torch.from_numpy(ties), *blocks)
        result = out.transpose(0, 2, 1).reshape(tiles * width, -1)[:rows]
        return torch.from_numpy(result if weights is None else result[:, 0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        plan, width, wanted = ctx.plan, ctx.width, ctx.needs_input_grad[4:]
        memory, ties, *blocks = ctx.saved_tensors
        if torch.is_grad_enabled():
            learned = [block for block, needed in zip(blocks, wanted, strict=True) if needed]
            found = iter(
                torch.autograd.grad(ctx.again(*blocks), learned, upstream, create_graph=True)
            )
            return None, None, None, None, *(next(found) if needed else None for needed in wanted)
        memory, ties = memory.numpy(), ties.numpy()
        arguments, rows = plan.arguments(), len(upstream)
        up = np.zeros((len(memory) * width, upstream[0].numel()), plan.dtype)
        up[:rows] = upstream.numpy().reshape(rows, -1)
        up = np.ascontiguousarray(up.reshape(len(memory), width, -1).transpose(0, 2, 1))
        gradients = [
            np.empty(block.shape, plan.dtype) if needed else None
            for block, needed in zip(blocks, wanted, strict=True)
        ]
        flows = _aligned(np.zeros, memory.shape[1], plan.dtype)
        for tile in range(len(memory)):
            if tile:
                flows.fill(0)
            kernel.seed_roots(flows, plan.roots, ctx.scales, up[tile], width)
            kernel.sweep(memory[tile], ties[tile], flows, *arguments, width, True)
            for start, gradient in zip(plan.starts, gradients, strict=True):
                if gradient is not None:
                    kernel.unload(flows, gradient[tile * width : (tile + 1) * width], start, width)
        return (None,) * 4 + tuple(it if it is None else torch.from_numpy(it) for it in gradients)


def _aligned(allocate: Callable[..., Any], size: int, dtype: Any) -> Any:
    """A flat array that starts on a cache line."""
    padded = allocate(size + _LINE, dtype)
    skipped = -padded.__array_interface__["data"][0] // padded.itemsize % _LINE
    return padded[skipped : skipped + size]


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
    tables = zip((stage_rows, operand_rows, code_rows), (7, 3, 5), strict=True)
    return *(np.array(rows, np.int64).reshape(-1, n) for rows, n in tables), np.concatenate(index)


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
        return kernel.STILL, bases, np.zeros(0)
    steps = sum(moving[1:], moving[0].astype(np.int32))
    strides = np.diff(steps)
    for move in (kernel.STILL, kernel.UNIT):
        if (strides == move).all():
            return move, bases + steps[..., 0], np.zeros(0)
    return kernel.LISTED, bases, steps


def _inner_axis(operands: Sequence[Slots], shape: Shape) -> int:
    """Of the long axes, the one along which the least data is read out of order."""
    long = [at for at, length in enumerate(shape) if length >= min(max(shape), _LONG_AXIS)]

    def scattered(axis: int) -> int:
        listed = (it for it in operands if _split(it, shape, axis)[0] == kernel.LISTED)
        return sum(math.prod(it.shape) for it in listed)

    return min(reversed(long), key=scattered) if len(long) > 1 else long[0]


def _runs(stage: Stage) -> list[tuple[int, int]]:
    """The stage's outputs as runs of adjacent slots."""
    outputs = stage.outputs
    if isinstance(outputs, range):
        return [(outputs.start, outputs.stop)]
    breaks = np.flatnonzero(np.diff(outputs) != 1)
    return list(zip(outputs[np.r_[0, breaks + 1]], outputs[np.r_[breaks, -1]] + 1, strict=True))
