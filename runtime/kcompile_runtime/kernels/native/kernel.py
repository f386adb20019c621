"""Running the compiled CPU kernel on tensors, on as many threads as torch uses."""

from __future__ import annotations

import os
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kcompile_runtime.kernels.interface import Job
from kcompile_runtime.kernels.native.entry import entry_point
from kcompile_runtime.kernels.native.tape import Header, make_tape
from kcompile_runtime.kernels.native.tile import Variant
from kcompile_runtime.kernels.plan import Plan

_CACHE_LINE = 64
_ZERO = array("d", [0.0])
_WORK_FOR_A_THREAD = 1_500_000
"""Tape entries times rows. Less takes about as long as waking a thread."""


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "kcompile")


if hasattr(os, "register_at_fork"):
    # A forked DataLoader worker inherits the pool but not its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


class NativeKernel:
    def __init__(self, plan: Plan) -> None:
        self._tape = make_tape(plan)
        self._address = self._tape.ctypes.data
        self._slots, self._columns = int(self._tape[Header.SLOTS]), plan.columns
        self._work = len(self._tape) + 20 * plan.columns
        self._variants: dict[tuple[object, ...], tuple[Callable[..., bool], int]] = {}
        self._spare: list[tuple[NDArray[np.uint8], int]] = []

    def run(self, job: Job) -> tuple[Tensor, Tensor]:
        scores = job.scores
        results = torch.empty_like(scores) if job.wants_columns else scores.new_empty(0)
        # Redoing the whole batch keeps the result independent of how threads shared it.
        values = self._attempt(job, results, False) or self._attempt(job, results, True)
        values[-1] = 0.0
        if job.scale is None:
            return torch.frombuffer(values, dtype=torch.float64)[:-1].clone(), results
        return torch.scalar_tensor(0.0 + job.scale * sum(values), dtype=scores.dtype), results

    def _attempt(self, job: Job, results: Tensor, scaled: bool) -> array[float]:
        """The rows' values and the threads' counter, or nothing if plain numbers underflow."""
        rows = job.scores.shape[0]
        # Numbers of two parts or more take half the rows, so that a tile fits the same cache.
        lanes = 4 if rows <= 4 else 8 if scaled or job.task.dual else 16
        variant = (job.task, job.inputs, job.scores.element_size(), lanes, scaled)
        if variant not in self._variants:
            size = Variant(*variant).scratch_bytes(self._slots, self._columns) + _CACHE_LINE
            self._variants[variant] = entry_point(Variant(*variant)), size
        # On a small circuit, each tensor operation spared is a tenth of the whole call.
        values = _ZERO * (rows + 1)
        work = (*self._variants[variant], job, values, results)
        threads = rows * self._work // _WORK_FOR_A_THREAD
        if threads < 2:
            return values if self._work_off(*work) else array("d")
        threads = min(threads, -(-rows // lanes), torch.get_num_threads())
        helpers = [_pool().submit(self._work_off, *work) for _ in range(threads - 1)]
        outcomes = [self._work_off(*work)]
        outcomes += [helper.result() for helper in helpers if not helper.cancel()]
        return values if all(outcomes) else array("d")

    def _work_off(
        self,
        function: Callable[..., bool],
        size: int,
        job: Job,
        values: array[float],
        results: Tensor,
    ) -> bool:
        try:
            scratch, address = self._spare.pop()
        except IndexError:
            scratch, address = np.empty(0, np.uint8), 0
        if len(scratch) < size:
            scratch = np.empty(size, np.uint8)
            address = -(-scratch.ctypes.data // _CACHE_LINE) * _CACHE_LINE
        finished = function(
            address,
            self._address,
            job.scores.data_ptr(),
            0 if job.direction is None else job.direction.data_ptr(),
            values.buffer_info()[0],
            results.data_ptr() if job.wants_columns else 0,
            len(values) - 1,
            job.seed,
            1.0 if job.scale is None else job.scale,
        )
        self._spare.append((scratch, address))
        return finished
