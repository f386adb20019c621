"""The kernel for any device: logarithms, and a few tensor operations for each layer."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import AS_COMPUTED, Job, Kernel, Number, Real, Runner, Task
from kcompile_runtime.circuit.numbers import Representation
from kcompile_runtime.circuit.plan import ONE, SEED, ZERO, Plan, Sweep
from kcompile_runtime.circuit.tasks import run_task
from kcompile_runtime.circuit.tensor.tensor_machine import (
    TensorFunctions,
    TensorGroup,
    TensorMachine,
    choose,
    groups_on,
)
from kcompile_runtime.circuit.variable_math import Formulas
from kcompile_runtime.torch_compat.precision import widest

_SLOT_BYTES_AT_ONCE = 2**30
_FREE_PADDING = 512
"""Padding this many terms costs less than one more round of operations."""
_LARGEST_PRECISE_FLOAT32_LOG = 64.0
_LARGEST_LOG_OF_A_SLOPE = 500.0


class Logarithms(Representation):
    """A weight's logarithm, and its derivative in a dual task."""

    def __init__(self, functions: TensorFunctions, dual: bool) -> None:
        super().__init__(functions)
        self._slope = (functions.real(0.0),) * dual
        self.zero, self.one = ((functions.real(log), *self._slope) for log in (-inf, 0.0))

    def of(self, real: Real) -> Number:
        return real.log(), *self._slope

    def exp(self, real: Real) -> Number:
        return self._bounded(real) if real.dtype is torch.float64 else real, *self._slope

    def real(self, number: Number) -> Real:
        return number[0].exp()

    def log(self, number: Number) -> Real:
        return number[0]

    def holds(self, number: Number) -> Real:
        if number[0].dtype is torch.float64:
            return super().holds(number)
        return number[0] > -_LARGEST_PRECISE_FLOAT32_LOG

    def resolves(self, flow: Number, root: Number) -> Real:
        if not self._slope:
            return self.holds(flow)
        return self.holds(flow) & ~((flow[0] < -_LARGEST_LOG_OF_A_SLOPE) & (flow[0] > -inf))

    def times(self, left: Number, right: Number) -> Number:
        return tuple(one + other for one, other in zip(left, right, strict=True))

    def inverse(self, number: Number) -> Number:
        return self.where(number[0] == -inf, -inf, -number[0]), *(-part for part in number[1:])

    def perturb(self, number: Number, slope: Real) -> Number:
        return number[0], slope

    def tangent(self, number: Number) -> Real:
        return (number[0].exp() * number[1]).nan_to_num_(0.0, inf, -inf)

    def slope(self, number: Number) -> Real:
        return number[1]


class Layers:
    """A sweep over `slots` of shape [slots, 1 or 2 (dual), rows].

    Each block of a layer is padded to one arity, so it needs no scatter and no atomics.
    """

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        arities = np.diff(sweep.starts)
        self.blocks: list[tuple[slice, Tensor]] = []
        for start, stop in _blocks(sweep):
            steps = np.arange(arities[stop - 1])[:, None]
            present = steps < arities[start:stop]
            terms = np.where(present, sweep.starts[start:stop] + steps, 0)
            operands = np.where(present, np.stack([sweep.left[terms], sweep.right[terms]]), ZERO)
            nodes = slice(sweep.first + start, sweep.first + stop)
            self.blocks.append((nodes, torch.as_tensor(operands, device=device)))

    def sweep(self, slots: Tensor, maximise: bool) -> None:
        for nodes, operands in self.blocks:
            if operands.shape[1] == 1:
                torch.add(*slots[operands[:, 0]], out=slots[nodes])
                continue
            terms = torch.add(*slots[operands])
            logs, total = terms[:, :, 0], slots[nodes, 0]
            if maximise:
                torch.amax(logs, 0, out=total)
            elif len(logs) == 2:
                torch.logaddexp(logs[0], logs[1], out=total)
            else:
                torch.logsumexp(logs, 0, out=total)
            if slots.shape[1] == 2:
                # Shares that sum to 1 keep a large slope exact. NaN means a weight of 0.
                moments = logs.softmax(0).mul_(terms[:, :, 1]).nan_to_num_(0.0)
                torch.sum(moments, 0, out=slots[nodes, 1])

    def descend(self, slots: Tensor, marks: Tensor, generator: torch.Generator | None) -> None:
        """From each marked node, mark the operands of its best term, or of a drawn one."""
        logs = slots[:, 0]
        for nodes, operands in reversed(self.blocks):
            chosen = choose(torch.add(*logs[operands]), generator)
            taken = operands.transpose(1, 2).gather(2, chosen.expand(2, -1, -1))
            marks.scatter_add_(0, taken.flatten(0, 1), marks[nodes].repeat(2, 1))


def _blocks(sweep: Sweep) -> list[tuple[int, int]]:
    """Ranges of nodes within a layer that padding at most doubles."""
    arities, starts = np.diff(sweep.starts), sweep.starts
    blocks = []
    for start, end in pairwise(sweep.layers.tolist()):
        rises = (start + 1 + np.flatnonzero(np.diff(arities[start:end]))).tolist()
        for rise, stop in pairwise([*rises, end]):
            padded = (stop - start) * arities[rise]
            if padded > 2 * (starts[stop] - starts[start]) + _FREE_PADDING:
                blocks.append((start, rise))
                start = rise
        blocks.append((start, end))
    return blocks


class LayeredKernel:
    """Rows whose logarithms are too large to be precise go to the `fallback` kernel."""

    def __init__(self, plan: Plan, device: torch.device, fallback: Kernel) -> None:
        self.plan, self._fallback = plan, fallback
        self.forward, self.backward = Layers(plan.forward, device), Layers(plan.backward, device)
        self.groups: list[TensorGroup] = groups_on(plan, device)

    def prepare(self, job: Job) -> Runner:
        return partial(self._run, job)

    def _run(self, job: Job, scores: Tensor, direction: Tensor | None) -> tuple[Tensor, Tensor]:
        # Logarithms as large as 10,000 leave float32 three digits.
        values = scores.new_empty(len(scores), dtype=widest(scores.device))
        held = torch.empty_like(values, dtype=torch.bool)
        results = torch.empty_like(scores)
        generator = None
        if job.task is Task.SAMPLE:
            generator = torch.Generator(scores.device).manual_seed(job.seed)
        step = max(1, _SLOT_BYTES_AT_ONCE // (8 * (1 + job.task.dual) * self.plan.backward.end))
        for start in range(0, len(scores), step):
            rows = slice(start, start + step)
            aim = None if direction is None else direction[rows]
            machine = LayeredMachine(self, job, scores[rows], aim, results[rows], generator)
            values[rows], held[rows] = machine.run()
        if not scores.is_meta and not held.all():
            beyond = ~held
            part = job._replace(rows=int(beyond.sum()), wants_columns=True, outcome=AS_COMPUTED)
            aim = None if direction is None else direction[beyond]
            values[beyond], results[beyond] = self._fallback.prepare(part)(scores[beyond], aim)
        if not job.wants_columns:
            results = scores.new_empty(0)
        return job.outcome.of(values, direction), results.mul_(job.outcome.factor(direction))


class LayeredMachine(TensorMachine):
    def __init__(
        self,
        kernel: LayeredKernel,
        job: Job,
        scores: Tensor,
        direction: Tensor | None,
        results: Tensor,
        generator: torch.Generator | None,
    ) -> None:
        plan = kernel.plan
        differentiates = job.task.observes or (job.wants_columns and not job.task.descends)
        count = plan.backward.end if differentiates else plan.forward.end
        super().__init__(kernel.groups, job, count, scores, direction, results, generator)
        self._kernel, self._numbers = kernel, Logarithms(self.functions, job.task.dual)

    def run(self) -> tuple[Tensor, Tensor]:
        """The rows' values, and whether each is precise."""
        self.store(ZERO, self._numbers.zero)
        self.store(ONE, self._numbers.one)
        run_task(self, Formulas(self.job.task, self.job.inputs, self._numbers, 1.0))
        return self.value, self.held

    def forward(self) -> Number:
        self._kernel.forward.sweep(self.slots, maximise=self.job.task is Task.PREDICT)
        return tuple(part.clone() for part in self.load(self._kernel.plan.root))

    def backward(self, root: Number) -> None:
        self.store(SEED, self._numbers.inverse(root))
        self._kernel.backward.sweep(self.slots, maximise=False)

    def descend(self) -> None:
        self.marks = torch.zeros_like(self.slots[:, 0], dtype=torch.int32)
        self.marks[self._kernel.plan.root].fill_(1)
        self._kernel.forward.descend(self.slots, self.marks, self.generator)
