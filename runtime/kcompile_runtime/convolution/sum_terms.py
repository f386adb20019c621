"""From a matrix of scores to the distributions of a long sum's terms, and back."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from kcompile_runtime.ir.symbols import Ints, Variable
from kcompile_runtime.ir.variable_table import VariableTable


class Leaves(NamedTuple):
    """The log-probability of each value of each output. Scores that have none count as even."""

    logs: Tensor
    is_void: Tensor
    """The rows in which every value of some choice is ruled out."""
    has_nan: Tensor

    def marked(self, results: Tensor) -> Tensor:
        """Logarithms for each row, with -inf for a void one and NaN for one that had NaN."""
        shape = (-1, *[1] * (results.ndim - 1))
        results = results.masked_fill(self.is_void.view(shape), -inf)
        return results * torch.where(self.has_nan.view(shape), torch.nan, 1.0)


class SumTerms:
    """Sorts the outputs' elements into groups of like width, which a tensor each can hold."""

    def __init__(self, outputs: list[Variable], steps: Ints) -> None:
        self._outputs, table = outputs, VariableTable(outputs)
        steps = steps[: table.sizes.sum()]
        widths = np.maximum.reduceat(steps, table.first_leaves) + 1
        classes, starts, slot_count = np.frexp(widths - 1)[1], np.zeros_like(widths), 0
        self._shapes: list[tuple[int, int]] = []
        for each in np.unique(classes):
            members = np.flatnonzero(classes == each)
            width = int(widths[members].max())
            starts[members] = slot_count + width * np.arange(len(members))
            slot_count += width * len(members)
            self._shapes.append((len(members), width))
        slots = starts.repeat(table.sizes) + steps
        self._slots, self._slot_count = torch.from_numpy(slots), slot_count
        self._is_in_order = np.array_equal(slots, np.arange(slot_count))
        self._shares_slots = len(np.unique(slots)) < len(slots)

    def leaves(self, logits: Tensor) -> Leaves:
        is_void = has_nan = torch.zeros(len(logits), dtype=torch.bool)
        is_plain, parts = bool(logits.detach().sum().isfinite()), []
        if not is_plain:
            has_nan = logits.isnan().any(1)
            logits = logits.masked_fill(logits.isnan(), 0.0)
        columns = logits.split([output.elements * output.width for output in self._outputs], 1)
        for output, scores in zip(self._outputs, columns, strict=True):
            if not output.domain:
                parts.append(logsigmoid(torch.stack([-scores, scores], 2)).flatten(1))
                continue
            scores = scores.unflatten(1, (output.elements, output.width))
            if not is_plain:
                top = scores.detach().amax(2, keepdim=True)
                is_void = is_void | (top == -inf).any(2).any(1)
                scores = torch.where(top.isinf(), torch.where(scores == top, 0.0, -inf), scores)
            parts.append(scores.log_softmax(2).flatten(1))
        return Leaves(parts[0] if len(parts) == 1 else torch.cat(parts, 1), is_void, has_nan)

    def groups(self, logs: Tensor) -> list[Tensor]:
        """What `SumTree` takes. Values with the same step are summed."""
        if not self._is_in_order:
            slots = self._slots.expand_as(logs)
            empty = logs.new_full((len(logs), self._slot_count), -inf)
            if self._shares_slots:
                top = empty.scatter_reduce(1, slots, logs.detach(), "amax")
                shares = (logs - top.nan_to_num(neginf=0.0).gather(1, slots)).exp()
                mass = torch.zeros_like(empty).scatter_add(1, slots, shares)
                logs = mass.masked_fill(top == -inf, 1.0).log() + top
            else:
                logs = empty.scatter(1, slots, logs)
        parts = logs.split([terms * width for terms, width in self._shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def at_leaves(self, groups: list[Tensor]) -> Tensor:
        return torch.cat([group.flatten(1) for group in groups], 1)[:, self._slots]

    def as_logits(self, logs: Tensor) -> Tensor:
        """The leaves' logarithms as columns, with log-odds for a bool."""
        parts = logs.split([output.elements * output.choices for output in self._outputs], 1)
        columns = [
            part if output.domain else part[:, 1::2] - part[:, 0::2]
            for output, part in zip(self._outputs, parts, strict=True)
        ]
        return torch.cat(columns, 1)
