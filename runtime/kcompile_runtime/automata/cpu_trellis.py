"""Running the CPU's sweeps on tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from math import exp, inf
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from kcompile_runtime.automata.cpu_sweeps import (
    LANES,
    BackwardSweep,
    Buffer,
    ForwardSweep,
    SweepArguments,
)
from kcompile_runtime.automata.trellis import Floats, Problem
from kcompile_runtime.circuit.cpu.cpu_kernel import thread_pool
from kcompile_runtime.circuit.cpu.llvm import Value
from kcompile_runtime.circuit.cpu.numba_entry import source_digest
from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.ir.symbols import Ints

_WORK_FOR_A_THREAD = 300_000
"""Vector operations. Fewer take about as long as waking a thread."""
_WORK_FOR_A_STATE = 40


class CpuTrellis:
    """Rows of like length share a tile, one in each vector lane."""

    def __init__(self, problem: Problem) -> None:
        self._problem, chain = problem, problem.placed.chain
        rows, positions, _ = problem.scores.shape
        self.lengths = problem.lengths.numpy()
        self._tiles = -(-rows // LANES)
        order = np.argsort(-self.lengths, kind="stable")
        self._lanes = np.argsort(order)
        self._order = order.take(np.arange(self._tiles * LANES), mode="clip")
        self._sorted_lengths = self.lengths[self._order]
        parts = 1 if problem.maximise else 2
        shape = (self._tiles, positions, problem.runs, parts, chain.width, LANES)
        self._trellis = problem.scores.new_empty(shape, dtype=torch.float64)
        totals = np.zeros((self._tiles, 2, LANES))
        self._run("best" if problem.maximise else "forward", totals)
        self.totals = totals.transpose(1, 0, 2).reshape(2, -1)[:, self._lanes]

    def gradients(self, upstream: Floats, wants_flows: bool) -> tuple[Tensor, Tensor | None]:
        problem = self._problem
        gradient = torch.zeros_like(problem.scores)
        by_lane = upstream[:, self._order].reshape(2, -1, LANES).transpose(1, 0, 2).copy()
        shares = self._run("backward", by_lane, gradient.data_ptr(), wants_flows)
        if not wants_flows:
            return gradient, None
        flows, products = shares[0] if len(shares) == 1 else shares.sum(0)
        return gradient, torch.from_numpy(flows + products * problem.arcs.weights.numpy())

    def descend(self, uniforms: Tensor | None) -> Tensor:
        problem = self._problem
        draws = np.empty((1, 0, 0)) if uniforms is None else uniforms.numpy()
        letters = np.zeros((len(draws), *problem.scores.shape[:2]), np.int64)
        chain, logs = problem.placed.chain, problem.arcs.logs.numpy()
        arrays = self._trellis.numpy(), self._lanes, self.lengths, chain.labels
        _descend(*arrays, logs.T.copy(), draws, letters)
        return torch.from_numpy(letters)

    def alphas(self) -> Tensor:
        tiles, lanes = map(torch.from_numpy, np.divmod(self._lanes, LANES))
        return self._trellis[tiles, :, 0, 0, : self._problem.placed.chain.states, lanes]

    def _run(
        self, sweep: str, by_lane: Floats, gradient: int = 0, wants_flows: bool = False
    ) -> Floats:
        """Gives each thread's `flows` and `products`, if they are wanted."""
        problem, placed = self._problem, self._problem.placed
        scores, target, chain = problem.scores, problem.target, placed.chain
        function = _entry_point(sweep, scores.element_size())
        work = self._tiles * scores.shape[1] * chain.states * (chain.states + _WORK_FOR_A_STATE)
        threads = max(1, min(work // _WORK_FOR_A_THREAD, self._tiles, torch.get_num_threads()))
        shares = np.zeros((threads, 2, *chain.allowed.shape) if wants_flows else 0)
        vectors = max(chain.width, scores.shape[2]) * (Buffer.END if gradient else Buffer.SOURCES)

        def work_off(thread: int) -> None:
            scratch = scores.new_zeros(vectors * LANES, dtype=torch.float64)
            flows = shares[thread].ctypes.data if wants_flows else 0
            arguments = SweepArguments(
                thread,
                self._tiles,
                threads,
                *scores.shape,
                chain.states,
                chain.width,
                problem.runs,
                scores.data_ptr(),
                0 if target is None else target.data_ptr(),
                self._order.ctypes.data,
                self._sorted_lengths.ctypes.data,
                placed.labels.data_ptr(),
                placed.ranges.data_ptr(),
                problem.arcs.logs.data_ptr(),
                problem.arcs.weights.data_ptr(),
                np.float64(problem.floor).view(np.int64),
                self._trellis.data_ptr(),
                scratch.data_ptr(),
                by_lane.ctypes.data,
                gradient,
                flows,
                flows + 8 * chain.allowed.size,
            )
            function(np.array(arguments, np.int64))

        helpers = [thread_pool().submit(work_off, thread) for thread in range(1, threads)]
        try:
            work_off(0)
        finally:  # They write to memory that this call keeps alive.
            for helper in helpers:
                helper.result()
        return shares


@intrinsic(prefer_literal=True)
def _write_sweep(_context: Any, name: Any, arguments: Any) -> Any:
    kind, itemsize = name.literal_value.split("_")

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        data = context.make_array(arguments)(context, builder, values[1]).data
        address = Value(builder, data).cast("ptrtoint", context.get_value_type(types.int64))
        if kind == "backward":
            BackwardSweep(builder, int(itemsize), address).write()
        else:
            ForwardSweep(builder, int(itemsize), address, maximise=kind == "best").write()
        return context.get_dummy_value()

    return types.none(name, arguments), generate


@cache
def _entry_point(kind: str, itemsize: int) -> Callable[[Ints], None]:
    name = f"{kind}_{itemsize}"

    def sweep(arguments: Ints) -> None:
        _write_sweep(name, arguments)

    # numba names a cache file after the function, and watches only the function's own source.
    sources = (
        Path(__file__).with_name(file).read_bytes() for file in ("cpu_sweeps.py", "chain.py")
    )
    sweep.__qualname__ = (
        f"{name}_{source_digest()}_{hashlib.sha256(b''.join(sources)).hexdigest()[:12]}"
    )
    dispatcher: Any = jit(sweep)
    compiled: Callable[[Ints], None] = dispatcher.compile((types.int64[::1],))
    return compiled


@jit
def _descend(
    trellis: Floats,
    lanes: Ints,
    lengths: Ints,
    labels: Ints,
    logs_into: Floats,
    uniforms: Floats,
    letters: Ints,
) -> None:
    """From each row's last state back: the best source, or one drawn by its weight."""
    terms = np.empty(len(labels))
    for draw in range(letters.shape[0]):
        for row in range(letters.shape[1]):
            tile, lane, state = lanes[row] // LANES, lanes[row] % LANES, -1
            for at in range(lengths[row] - 1, -1, -1):
                best, top = 0, -inf
                for source in range(len(labels)):
                    arc = logs_into[state, source] if state >= 0 else 0.0
                    terms[source] = trellis[tile, at, 0, 0, source, lane] + arc
                    if terms[source] > top:
                        best, top = source, terms[source]
                if uniforms.shape[1]:
                    mass = 0.0
                    for source in range(len(labels)):
                        mass += exp(terms[source] - top)
                        terms[source] = mass
                    for source in range(len(labels)):
                        if terms[source] > uniforms[draw, row, at] * mass:
                            best = source
                            break
                state = best
                letters[draw, row, at] = labels[state]
