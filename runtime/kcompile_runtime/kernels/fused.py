"""The layered kernel's passes in Triton: one launch for a whole sweep, however deep.

A program owns a few rows. It takes each layer in chunks of nodes, which its threads share, and
waits at a barrier before the next chunk. Programs never read each other's rows.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.kernels.plan import Sweep

NODES, ROWS = 64, 4
"""A chunk's nodes, and a program's rows: four float64 are one 32-byte memory transaction."""


class TritonPasses:
    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise UnsupportedError(
                f"the triton kernel takes CUDA tensors, and these are on {device}"
            )
        layers = pairwise(sweep.layers.tolist())
        chunks = [*(at for start, stop in layers for at in range(start, stop, NODES)), sweep.nodes]
        arrays = (np.array(chunks), sweep.starts, sweep.left, sweep.right)
        self._tables = [torch.tensor(it, dtype=torch.int32, device=device) for it in arrays]
        self._sizes = (len(chunks) - 1, sweep.first)

    def sweep(self, slots: Tensor, maximise: bool) -> None:
        self._launch(sweep_kernel, slots, DUAL=slots.shape[1] == 2, MAXIMISE=maximise)

    def descend(self, slots: Tensor, marks: Tensor, generator: torch.Generator | None) -> None:
        seed = marks.new_zeros(1, dtype=torch.int64)
        if generator:
            seed.random_(generator=generator)
        self._launch(descent_kernel, slots, marks, seed, SAMPLE=generator is not None)

    def _launch(self, kernel: Any, slots: Tensor, *more: Any, **options: bool) -> None:
        rows = slots.shape[2]
        if self._sizes[0]:
            with torch.cuda.device_of(slots):
                kernel[(triton.cdiv(rows, ROWS),)](
                    slots, rows, *self._tables, *self._sizes, *more, NODES, ROWS, **options
                )


@triton.jit
def _chunk(chunks: tl.tensor, starts: tl.tensor, chunk: tl.tensor, NODES: tl.constexpr) -> tl.tuple:
    """The chunk's nodes, their first terms and their arities, as columns; arity 0 pads."""
    node = tl.load(chunks + chunk) + tl.arange(0, NODES)[:, None]
    present = node < tl.load(chunks + chunk + 1)
    start = tl.load(starts + node, present, 0)
    return node, start, tl.load(starts + node + 1, present, 0) - start


@triton.jit
def _term(
    lanes: tl.tensor,
    stride: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    term: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """A term's logarithm in each row; 0 where it is not live."""
    term = tl.broadcast_to(term, live.shape)
    one = tl.load(lanes + tl.load(left + term, live, 0).to(tl.int64) * stride, live, 0.0)
    return one + tl.load(lanes + tl.load(right + term, live, 0).to(tl.int64) * stride, live, 0.0)


@triton.jit
def sweep_kernel(
    slots: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    starts: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    chunk_count: tl.tensor,
    first: tl.tensor,
    NODES: tl.constexpr,
    ROWS: tl.constexpr,
    DUAL: tl.constexpr,
    MAXIMISE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    lanes, stride = slots + row, rows * (2 if DUAL else 1)
    for chunk in range(chunk_count):
        node, start, arity = _chunk(chunks, starts, chunk, NODES)
        present = (arity > 0) & (row < rows)
        # The sum so far is total * exp(top), and its derivative moment * exp(top).
        top = _term(lanes, stride, left, right, start, present)
        total = tl.full((NODES, ROWS), 1.0, tl.float64)
        if DUAL:
            moment = _term(lanes + rows, stride, left, right, start, present)
        widest = tl.max(arity)
        for position in range(1, widest):
            live = present & (position < arity)
            term = _term(lanes, stride, left, right, start + position, live)
            live = live & (term > float("-inf"))
            rises = live & (term > top)
            if not MAXIMISE:
                ratio = tl.where(live, tl.exp(-tl.abs(tl.where(live, term, 0.0) - top)), 0.0)
                total = tl.where(rises, total * ratio + 1.0, total + ratio)
                if DUAL:
                    slope = _term(lanes + rows, stride, left, right, start + position, live)
                    moment = tl.where(rises, moment * ratio + slope, moment + ratio * slope)
            top = tl.where(rises, term, top)
        target = lanes + (first + node).to(tl.int64) * stride
        if widest > 1 and not MAXIMISE:
            top += tl.log(total)
        tl.store(target, top, present)
        if DUAL:
            tl.store(target + rows, moment / total, present)
        tl.debug_barrier()


@triton.jit
def descent_kernel(
    slots: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    starts: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    chunk_count: tl.tensor,
    first: tl.tensor,
    marks: tl.tensor,
    seed: tl.tensor,
    NODES: tl.constexpr,
    ROWS: tl.constexpr,
    SAMPLE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    for step in range(chunk_count):
        node, start, arity = _chunk(chunks, starts, chunk_count - 1 - step, NODES)
        place = (first + node).to(tl.int64) * rows + row
        reached = tl.load(marks + place, (arity > 0) & (row < rows), 0) != 0
        chosen = tl.broadcast_to(start, (NODES, ROWS))
        if SAMPLE:
            value = tl.load(slots + place, reached, 0.0)
            high, low, _, _ = tl.randint4x(tl.load(seed), place)
            bits = (high.to(tl.uint32).to(tl.uint64) << 21) ^ low.to(tl.uint32).to(tl.uint64)
            state = bits.to(tl.float64) * 2.0**-53
        else:
            state = tl.full((NODES, ROWS), float("-inf"), tl.float64)
        for position in range(tl.max(arity)):
            live = reached & (position < arity)
            term = _term(slots + row, rows, left, right, start + position, live)
            live = live & (term > float("-inf"))
            if SAMPLE:
                takes = live & (state >= 0.0)
                state -= tl.where(live, tl.exp(tl.where(live, term, 0.0) - value), 0.0)
            else:
                takes = live & (term > state)
                state = tl.where(takes, term, state)
            chosen = tl.where(takes, start + position, chosen)
        tl.store(marks + tl.load(left + chosen, reached, 0).to(tl.int64) * rows + row, 1, reached)
        tl.store(marks + tl.load(right + chosen, reached, 0).to(tl.int64) * rows + row, 1, reached)
        tl.debug_barrier()
