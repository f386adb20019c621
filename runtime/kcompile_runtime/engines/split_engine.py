"""Answers from rules that were split over several circuits, of which none holds them all."""

from __future__ import annotations

import hashlib
from math import inf, nan
from typing import Self

import torch
from torch import Tensor

from kcompile_runtime.circuit.evaluator import registered
from kcompile_runtime.circuit.interface import AS_COMPUTED, Outcome, Task
from kcompile_runtime.circuit.operators import KernelCall, run
from kcompile_runtime.engines.engine import UNPROVEN, Engine
from kcompile_runtime.errors import UnsupportedError, check_number
from kcompile_runtime.estimates.estimating_kernel import (
    EstimatingEvaluator,
    in_float64,
    soft_offset,
)
from kcompile_runtime.estimates.estimator import Estimator, Settings
from kcompile_runtime.estimates.log_z_bounds import LogZBounds
from kcompile_runtime.estimates.valid_answers import ValidAnswers
from kcompile_runtime.inputs.score_forms import differentiable_logits
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.torch_compat.eager import cpu_by_default


class SplitEngine(Engine):
    """Probabilities are estimates, and a MaxSAT solver predicts. Every answer is valid."""

    tasks = frozenset(Task) - {Task.ENTROPY}

    def __init__(self, compiled: Compiled) -> None:
        super().__init__(compiled)
        self._estimating = self._evaluator(Estimator(compiled))
        self._bounds = LogZBounds(self._estimating.estimator)

    def with_effort(self, effort: float) -> Self:
        other = super().with_effort(effort)
        other._estimating = other._evaluator(self._estimating.estimator)
        return other

    def refusal(self, user: str) -> UnsupportedError:
        return UnsupportedError(
            f"{user} needs one exact circuit, and these rules were split",
            hint="compile without --split; the losses, marginals, sample and predict work on them",
        )

    def row_values(
        self,
        task: Task,
        scores: Scores,
        target: Tensor | None = None,
        outcome: Outcome = AS_COMPUTED,
    ) -> Tensor:
        if task not in self.tasks:
            raise self.refusal(task)
        return outcome.of(self._run(task, self._logits(scores), target)[0], target)

    def marginals(self, scores: Scores) -> Tensor:
        return self._run(Task.MARGINALS, self._logits(scores))[1]

    def marginal_logits(self, scores: Scores) -> tuple[Tensor, Tensor]:
        return self._run(Task.MARGINAL_LOGITS, self._logits(scores))

    def sample(self, logits: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        return self._run(Task.SAMPLE, logits.detach(), seed=seed)

    def predict(self, logits: Tensor, timeout: float) -> tuple[Tensor, Tensor]:
        seconds = inf if timeout == inf else check_number("timeout", timeout, above=True)
        with cpu_by_default():
            wide, is_nan = in_float64(logits.cpu())
            is_possible, answers, is_proven = self._answers().best(wide[~is_nan], seconds)
            values, one_hot = torch.full_like(is_nan, nan, dtype=wide.dtype), torch.zeros_like(wide)
            values[~is_nan] = is_possible.double().log() + UNPROVEN * ~is_proven
            one_hot[~is_nan] = self._estimating.estimator.scope.one_hot(answers).double()
        return values, one_hot.to(logits)

    def support(self, scores: Scores) -> tuple[Tensor, Tensor]:
        with cpu_by_default():
            is_possible, logits = self._answers().support(in_float64(self._logits(scores).cpu())[0])
        return is_possible.float().log().to(scores.matrix), logits.to(scores.matrix)

    def log_prob_bounds(self, scores: Scores) -> tuple[Tensor, Tensor]:
        matrix = scores.matrix.detach()
        with cpu_by_default():
            logits, is_nan = in_float64(self.columns.as_logits(matrix.cpu(), scores.inputs))
            offset = soft_offset(self.columns.of_indicators(logits))
            bounds = self._bounds.of(logits, self._settings())
            lower, upper = ((bound + offset).masked_fill(is_nan, nan) for bound in bounds)
            return _rounded(lower, -inf, matrix), _rounded(upper, inf, matrix)

    def _evaluator(self, estimator: Estimator) -> EstimatingEvaluator:
        parts = [evaluator.key for evaluator in self.evaluators], self.effort
        key = hashlib.sha256(repr(parts).encode()).hexdigest()
        return registered(EstimatingEvaluator(key, estimator, self.effort))

    def _settings(self) -> Settings:
        """For work on the CPU."""
        return Settings("auto", self.effort)

    def _answers(self) -> ValidAnswers:
        return ValidAnswers(self._estimating.estimator, self._settings())

    def _logits(self, scores: Scores) -> Tensor:
        matrix, count = scores.matrix, self.columns.count
        if scores.inputs == "logits":
            return matrix
        is_bool = self.columns.is_bool.to(matrix.device)
        outputs = differentiable_logits(matrix[:, :count], scores.inputs, is_bool)
        return torch.cat([outputs, matrix[:, count:]], 1)

    def _run(
        self, task: Task, logits: Tensor, target: Tensor | None = None, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        return run(
            KernelCall(self._estimating, self.kernel, "logits"), task, logits, target, seed=seed
        )


def _rounded(bound: Tensor, outwards: float, like: Tensor) -> Tensor:
    """In the type and on the device of `like`, and still a bound."""
    rounded = bound.to(like.dtype)
    is_inside = rounded > bound if outwards < 0 else rounded < bound
    beyond = rounded.nextafter(torch.full_like(rounded, outwards))
    return torch.where(is_inside, beyond, rounded).to(like.device)
