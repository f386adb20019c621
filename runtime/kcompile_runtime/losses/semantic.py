"""Semantic loss."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.losses.circuit_loss import CircuitLoss


class SemanticLoss(CircuitLoss):
    """-log P(the rules hold), where each output is drawn independently from its prediction.

    For split rules, the sum of that over the circuits.
    """

    _task = Task.LOG_PROB

    def forward(self, x: Tensors, given: Given = None) -> Tensor:
        if step := self._repeated_step(x, given):
            return step.take(cast(Tensor, x))
        scores = self._read(x, given)
        return scores.in_shape(self._losses(self._task, x, scores))
