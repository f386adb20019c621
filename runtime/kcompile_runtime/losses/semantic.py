"""Semantic loss."""

from __future__ import annotations

from torch import Tensor

from kcompile_runtime.kernels.interface import Task
from kcompile_runtime.kernels.operators import row_values
from kcompile_runtime.losses.base import CircuitLoss
from kcompile_runtime.tensors import Given, Tensors


class SemanticLoss(CircuitLoss):
    """-log P(the rules hold), where each output is drawn independently from its prediction.

    For split rules, the sum of that over the circuits.
    """

    needs_exact = False

    def forward(self, x: Tensors, given: Given = None) -> Tensor:
        rules = self.rules
        scores = rules.read(x, given, self.inputs)
        rows = scores.matrix.shape[0]
        if (
            self.reduction == "none"
            or self.zero_infinity
            or rules.has_indicators
            or not rules.exact
        ):
            return self.finish(0.0 - rules.log_weight(scores.matrix, self.inputs), scores)
        scale = -1 / rows if self.reduction == "mean" and rows else -1.0
        return row_values(rules.call(self.inputs), Task.LOG_PROB, scores.matrix, scale=scale)
