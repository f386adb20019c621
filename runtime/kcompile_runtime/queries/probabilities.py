"""Questions about the distribution that the rules leave: its mass, marginals and entropy."""

from __future__ import annotations

from torch import Tensor

from kcompile_runtime.circuit.interface import Outcome, Task
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.inputs.tensors import Tensors


def log_prob(engine: Engine, scores: Scores) -> Tensor:
    return _for_each_row(engine, Task.RELATIVE_LOG_PROB, scores)


def log_prob_bounds(engine: Engine, scores: Scores) -> tuple[Tensor, Tensor]:
    lower, upper = engine.log_prob_bounds(scores)
    return scores.in_shape(lower), scores.in_shape(upper)


def entropy(engine: Engine, scores: Scores) -> Tensor:
    return _for_each_row(engine, Task.ENTROPY, scores)


def marginals(engine: Engine, scores: Scores, like: Tensors) -> Tensors:
    flat = engine.columns.for_user(engine.marginals(scores), scores)
    return engine.layout.scores_like(flat, like)


def marginal_logits(engine: Engine, scores: Scores, like: Tensors) -> Tensors:
    flat = engine.columns.for_user(engine.marginal_logits(scores)[1], scores)
    return engine.layout.scores_like(flat, like)


def expected_violations(engine: Engine, scores: Scores, soft_rules: int) -> Tensor:
    columns = engine.columns
    broken = 0.0 - columns.of_indicators(engine.marginals(scores))
    totals = broken.new_zeros(len(broken), soft_rules)
    totals = totals.index_add(1, columns.soft_rules.to(broken.device), broken)
    return totals.reshape(*scores.shape, soft_rules)


def _for_each_row(engine: Engine, task: Task, scores: Scores) -> Tensor:
    return scores.in_shape(engine.row_values(task, scores, outcome=Outcome(scores.matrix.dtype)))
