"""Exact answers for one comparison of a long sum, with no circuit."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, wraps
from math import inf, log
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.func import debug_unwrap

from kcompile_runtime.circuit.interface import AS_COMPUTED, Outcome, Task
from kcompile_runtime.convolution.log_tree import SumTree, log_total, require_moderate
from kcompile_runtime.convolution.sum_terms import Leaves, SumTerms
from kcompile_runtime.convolution.tilted_spectrum import log_prob_within
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.inputs.score_forms import differentiable_logits
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.long_sum import MAX_SPAN, LongSum
from kcompile_runtime.torch_compat.eager import cpu_by_default

_TOLERANCES = {torch.float32: 3e-8, torch.float64: 1e-9}
"""The error that a transform's logarithm may have. The first is half of float32's own rounding."""
_NEAR_CERTAIN = -0.1

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _outside_graphs(method: _Method) -> _Method:
    """`torch.compiler.disable`, which would load dynamo on import. The scores steer the work."""

    @wraps(method)
    def run(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(run)(*args, **keywords)
        with cpu_by_default():
            return method(*args, **keywords)

    return cast(_Method, run)


class ConvolutionEngine(Engine):
    """Tries the tilted spectrum for log Z, and leaves all else to a tree. Both run on the CPU."""

    tasks = frozenset({Task.LOG_PROB, Task.RELATIVE_LOG_PROB, Task.MARGINALS, Task.MARGINAL_LOGITS})

    def __init__(self, compiled: Compiled) -> None:
        super().__init__(compiled)
        self._sum, self._table = cast(LongSum, compiled.long_sum), compiled.table
        self._terms = SumTerms(self._table.outputs, self._sum.steps)

    def refusal(self, user: str) -> UnsupportedError:
        return UnsupportedError(
            f"{user} needs a circuit, and this sum is answered by convolutions",
            hint="they serve SemanticLoss, log_prob, marginals, marginal_logits and allowed; "
            "a shorter sum gets a circuit, and --backend ddnnf tries to build one for this",
        )

    @_outside_graphs
    def row_values(
        self,
        task: Task,
        scores: Scores,
        target: Tensor | None = None,
        outcome: Outcome = AS_COMPUTED,
    ) -> Tensor:
        if task not in self.tasks:
            raise self.refusal(task)
        leaves, low, high = self._read(scores, self._terms, self.columns.count)
        groups, values = self._terms.groups(leaves.logs), leaves.logs[:, 0]
        if len(values):
            tolerance = _TOLERANCES[scores.matrix.dtype]
            values, is_precise = log_prob_within(groups, low, high, tolerance)
            values = values - values.detach().clamp(min=0)  # Rounding must not take P past 1.
            is_rough = ~is_precise
            if task is Task.RELATIVE_LOG_PROB:
                is_rough |= values > _NEAR_CERTAIN
            if is_rough.any():
                tree = SumTree([group[is_rough] for group in groups])
                exact = _log_mass(tree.log_probs, low[is_rough], high[is_rough])
                values = values.index_put((is_rough,), exact)
        return _beside(outcome.of(leaves.marked(values)), scores)

    @_outside_graphs
    def marginals(self, scores: Scores) -> Tensor:
        logits, is_bool = self._posterior(scores)[1], self.columns.is_bool.cpu()
        probs = torch.where(is_bool, logits.sigmoid(), logits.masked_fill(is_bool, 0.0).exp())
        return _beside(probs, scores)

    @_outside_graphs
    def marginal_logits(self, scores: Scores) -> tuple[Tensor, Tensor]:
        log_z, logits = self._posterior(scores)
        return _beside(log_z, scores), _beside(logits, scores)

    def _posterior(self, scores: Scores) -> tuple[Tensor, Tensor]:
        leaves, low, high = self._read(scores, self._terms, self.columns.count)
        tree = SumTree(self._terms.groups(leaves.logs))
        log_weights = torch.where(_is_within(tree.log_probs, low, high), 0.0, -inf).double()
        log_z = log_total(tree.log_probs + log_weights)
        require_moderate(log_z)
        logs = leaves.logs + self._terms.at_leaves(tree.outside(log_weights))
        is_impossible = (log_z == -inf)[:, None]
        logits = self._terms.as_logits(logs - log_z[:, None]).masked_fill(is_impossible, -inf)
        return leaves.marked(log_z), leaves.marked(logits)

    @_outside_graphs
    def log_distribution(self, scores: Scores) -> Tensor:
        """That of the last output, which the rule equates with the rest. `scores` lack it."""
        value = self._table.outputs[-1]
        leaves, low, high = self._read(scores, self._others, self.columns.count - value.width)
        log_probs = SumTree(self._others.groups(leaves.logs)).log_probs
        own = torch.tensor(self._sum.steps[leaves.logs.shape[1] :][: value.width])
        totals = low[:, None] - own
        clamped = totals.clamp(0, log_probs.shape[1] - 1)
        is_missed = (totals != clamped) | (low > high)[:, None]
        found = log_probs.gather(1, clamped).masked_fill(is_missed, -inf)
        return _beside(leaves.marked(found).to(scores.matrix.dtype), scores)

    @cached_property
    def _others(self) -> SumTerms:
        return SumTerms(self._table.outputs[:-1], self._sum.steps)

    def _read(self, scores: Scores, terms: SumTerms, count: int) -> tuple[Leaves, Tensor, Tensor]:
        """The first `count` columns, and the range that the givens leave for the outputs' sum."""
        is_wrapped = debug_unwrap(scores.matrix) is not scores.matrix
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_wrapped or is_traced or scores.matrix.is_meta:
            raise self.refusal("a torch.func transform, a tracer or a meta tensor")
        matrix, is_bool = scores.matrix.cpu().double(), self.columns.is_bool.cpu()[:count]
        logits = differentiable_logits(matrix[:, :count], scores.inputs, is_bool)
        positions = matrix[:, count:].detach().long()
        firsts = self._table.first_leaves[len(self._table.sizes) - positions.shape[1] :]
        given = torch.from_numpy(self._sum.steps[firsts + positions.numpy()].sum(1))
        low = (self._sum.low - given).clamp(0, 2 * MAX_SPAN)
        return terms.leaves(logits), low, (self._sum.high - given).clamp(-1, 2 * MAX_SPAN)


def _is_within(log_probs: Tensor, low: Tensor, high: Tensor) -> Tensor:
    totals = torch.arange(log_probs.shape[1])
    return (low[:, None] <= totals) & (totals <= high[:, None])


def _log_mass(log_probs: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Close to 1, the mass outside the range gives the logarithm all its digits."""
    is_within = _is_within(log_probs, low, high)
    inside = log_total(log_probs.masked_fill(~is_within, -inf))
    is_likely = inside > log(0.5)
    outside = log_total(log_probs.masked_fill(is_within | ~is_likely[:, None], -inf))
    return torch.where(is_likely, (-outside.exp()).log1p() + 0.0, inside)


def _beside(results: Tensor, scores: Scores) -> Tensor:
    matrix = scores.matrix
    return results.to(matrix.device, matrix.dtype if matrix.is_mps else results.dtype)
