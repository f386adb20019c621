"""Semantic loss."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._C import _are_functorch_transforms_active as _transformed
from torch.compiler import is_dynamo_compiling

from kcompile_runtime.kernels.interface import Task
from kcompile_runtime.kernels.operators import Step, is_eager, prepare, row_values, take_step
from kcompile_runtime.losses.base import CircuitLoss
from kcompile_runtime.tensors import Given, Tensors


class SemanticLoss(CircuitLoss):
    """-log P(the rules hold), where each output is drawn independently from its prediction.

    For split rules, the sum of that over the circuits.
    """

    needs_exact = False
    _last: tuple[object, Step] | None = None
    """What the last training call looked like, and its prepared step."""

    def forward(self, x: Tensors, given: Given = None) -> Tensor:
        # Training repeats one call. On a small circuit, checking it again would double its cost.
        looks = None
        if given is None and type(x) is Tensor and not is_dynamo_compiling() and x.requires_grad:
            rules: Any = self._modules["rules"]
            tensor = x.shape, x.dtype, x.is_cpu, x.is_contiguous(), x.is_neg(), _transformed()
            looks = tensor, rules, rules._kernel, self.inputs, self.reduction, self.zero_infinity
            last = self._last
            if last and last[0] == looks:
                return take_step(x, last[1])
        rules = self.rules
        scores = rules.read(x, given, self.inputs)
        matrix = scores.matrix
        by_row = self.reduction == "none" or self.zero_infinity
        if by_row or rules.has_indicators or not rules.exact:
            return self.finish(0.0 - rules.log_weight(matrix, self.inputs), scores)
        call, rows = rules.call(self.inputs), matrix.shape[0]
        scale = -1 / rows if self.reduction == "mean" and rows else -1.0
        as_it_is = looks and self.inputs == "logits" and is_eager(matrix) and matrix is x
        if as_it_is and matrix.is_cpu and matrix.is_contiguous() and not matrix.is_neg():
            self._last = looks, prepare(call, Task.LOG_PROB, matrix, scale=scale)
        return row_values(call, Task.LOG_PROB, matrix, scale=scale)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}  # type: ignore[no-untyped-call]
