"""Semantic loss."""

from __future__ import annotations

from typing import cast

from torch import Tensor

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.losses.base import CircuitLoss


class SemanticLoss(CircuitLoss):
    """-log P(the rules hold), where each output is drawn independently from its prediction.

    For split rules, the sum of that over the circuits.
    """

    needs_exact = False

    def forward(self, x: Tensors, given: Given = None) -> Tensor:
        if step := self.repeated_step(x, given):
            return step.take(cast(Tensor, x))
        rules = self.rules
        scores = rules.read(x, given, self.inputs)
        if rules.exact:
            self.remember_step(x, scores, Task.LOG_PROB)
        return scores.in_shape(rules.log_weight(scores.matrix, self.inputs, self.outcome(scores)))
