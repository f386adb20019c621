"""The formulas' view of tensors: all the variables of one source and size at once."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import Combine, Index, Job, Number, Parts, Real, Visit
from kcompile_runtime.circuit.plan import FIRST_LEAF, Plan, Source
from kcompile_runtime.torch_compat.precision import widest


class TensorFunctions:
    def __init__(self, like: Tensor) -> None:
        self._like = like

    def real(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        # `LEAST_LOG` is beyond the float32 of a device that has nothing wider.
        least = torch.finfo(self._like.dtype).min
        return self._like.new_full((), least if -inf < value < least else value)

    def where(self, condition: Real, then: Real, otherwise: Real) -> Tensor:
        return torch.where(condition, self.real(then), otherwise)

    def exp(self, argument: Tensor) -> Tensor:
        return argument.exp()

    def expm1(self, argument: Tensor) -> Tensor:
        return argument.expm1()

    def log(self, positive: Tensor) -> Tensor:
        return positive.log()


class TensorGroup(NamedTuple):
    """Indices of shape [columns or values, variables]."""

    source: Source
    columns: Tensor
    leaves: Tensor
    adjoints: Tensor


def groups_on(plan: Plan, device: torch.device) -> list[TensorGroup]:
    groups = []
    for run, first_columns, first_leaves in plan.groups():
        columns = first_columns + np.arange(run.width)[:, None]
        leaves = first_leaves + np.arange(run.size)[:, None]
        indices = (columns, FIRST_LEAF + leaves, plan.adjoints[leaves])
        tensors = (torch.tensor(part, device=device) for part in indices)
        groups.append(TensorGroup(run.source, *tensors))
    return groups


def choose(logs: Tensor, generator: torch.Generator | None) -> Tensor:
    """Along the first axis, the first maximum, or a draw by the Gumbel trick."""
    if generator is not None and len(logs) > 1:
        noise = torch.empty_like(logs).exponential_(generator=generator).log_()
        logs = logs - logs.amax(0) - noise
    return logs.argmax(0)


class TensorMachine:
    """The state of some rows, with the rows on the last axis. A subclass has the sweeps."""

    marks: Tensor
    value: Tensor

    def __init__(
        self,
        groups: list[TensorGroup],
        job: Job,
        slot_count: int,
        scores: Tensor,
        direction: Tensor | None,
        results: Tensor,
        generator: torch.Generator | None = None,
    ) -> None:
        self.job, self.results, self.generator = job, results, generator
        self.scores = scores.T.to(widest(scores.device))
        self.direction = self.scores if direction is None else direction.T.to(self.scores)
        self.functions = TensorFunctions(self.scores)
        self.slots = self.scores.new_empty(slot_count, 1 + job.task.dual, len(scores))
        self.held = self.scores.new_ones(len(scores), dtype=torch.bool)
        self._variables = [GroupVariables(group, self) for group in groups]

    def load(self, slots: Tensor | int) -> Number:
        return tuple(self.slots[slots, part] for part in range(self.slots.shape[1]))

    def store(self, slots: Tensor | int, number: Number) -> None:
        for index, part in enumerate(number):
            self.slots[slots, index] = part

    def fold_variables(self, visit: Visit, start: Parts, combine: Combine) -> Parts:
        rows = len(self.held)
        stacks = [[part.expand(1, rows)] for part in start]
        for variables in self._variables:
            for stack, part in zip(stacks, visit(variables) or (), strict=False):
                stack.append(part.expand(1, variables.count, rows)[0])
        parts = tuple(torch.cat(stack) for stack in stacks)
        while parts and (half := len(parts[0]) // 2):
            halves = (tuple(part[at : at + half] for part in parts) for at in (0, half))
            pairs = zip(combine(*halves), parts, strict=True)
            parts = tuple(torch.cat([combined, part[2 * half :]]) for combined, part in pairs)
        return tuple(part[0] for part in parts)

    def set_value(self, value: Tensor, is_labelled: Tensor | None = None) -> None:
        self.value = value

    def if_held(self, held: Tensor, rest: Callable[[], None]) -> None:
        self.held &= held
        rest()

    def if_columns_wanted(self, rest: Callable[[], None], needed: Real | None = None) -> None:
        if self.job.wants_columns:
            rest()


class GroupVariables:
    """A group as the formulas see it: reals are [values or 1, variables, rows]."""

    def __init__(self, group: TensorGroup, machine: TensorMachine) -> None:
        self.source, self.count = group.source, group.leaves.shape[1]
        self._group, self._machine = group, machine
        self._scores = machine.scores[group.columns]

    def score(self, column: Index) -> Tensor:
        return self._scores[kept(column)]

    def direction(self, column: Index) -> Tensor:
        return self._machine.direction[self._group.columns[kept(column)]]

    def emit(self, column: Index, result: Tensor) -> None:
        results = self._machine.results
        results.T[self._group.columns[kept(column)]] = result.to(results.dtype)

    def emitted(self, column: Index) -> Tensor:
        return self._machine.results.T[self._group.columns[kept(column)]]

    def weight(self, value: Index) -> Number:
        return self._machine.load(self._group.leaves[kept(value)])

    def set_weight(self, value: Index, weight: Number) -> None:
        self._machine.store(self._group.leaves[kept(value)], weight)

    def adjoint(self, value: Index) -> Number:
        return self._machine.load(self._group.adjoints[kept(value)])

    def position(self, value: Index) -> Tensor:
        positions = torch.arange(len(self._group.leaves), device=self._scores.device)
        return positions[kept(value), None, None].to(self._scores.dtype)

    def each(self, action: Callable[[Index], None]) -> None:
        action(slice(None))

    def total(self, term: Callable[[Index], Tensor]) -> Tensor:
        return term(slice(None)).sum(0, keepdim=True)

    def largest(self, term: Callable[[Index], Tensor]) -> Tensor:
        return term(slice(None)).amax(0, keepdim=True)

    def mass(self, term: Callable[[Index], Number]) -> Number:
        return (term(slice(None))[0].logsumexp(0, keepdim=True),)

    def taken(self, value: Index) -> Tensor:
        return self._machine.marks[self._group.leaves[kept(value)]].to(self._scores.dtype)

    def pick(self) -> Tensor:
        return choose(self.weight(slice(None))[0], self._machine.generator)[None]


def kept(index: Index) -> slice:
    return index if isinstance(index, slice) else slice(index, index + 1)
