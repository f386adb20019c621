"""The kernels' tasks as differentiable torch operations.

There are two ways in: a custom operator for graph capture, and `_Evaluate`, which costs less, for
eager autograd and `torch.func`. `steps.py` has a still cheaper one for training.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.circuit.evaluator import CircuitEvaluator, evaluator_by_key
from kcompile_runtime.circuit.interface import AS_COMPUTED, Job, Outcome, Runner, Task
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.torch_compat.eager import has_memory, is_recorded, is_transformed
from kcompile_runtime.torch_compat.precision import widest

Pair = tuple[Tensor, Tensor]
_LOG_PROBS = (Task.LOG_PROB, Task.RELATIVE_LOG_PROB)
_WITH_GRADIENT = (*_LOG_PROBS, Task.LIKELIHOOD, Task.STRICT_LIKELIHOOD, Task.ENTROPY)
"""The tasks whose columns are the gradient of their values."""


class KernelCall(NamedTuple):
    """Which circuit runs on which kernel, and what the scores are."""

    evaluator: CircuitEvaluator
    kernel: str
    inputs: str


def prepare(
    call: KernelCall,
    task: Task,
    scores: Tensor,
    wants_columns: bool = True,
    seed: int = 0,
    outcome: Outcome = AS_COMPUTED,
) -> Runner:
    """A function that serves any scores of the same shape, type and device."""
    job = Job(task, call.inputs, scores.shape[0], scores.dtype, wants_columns, seed, outcome)
    return call.evaluator.prepare(call.kernel, scores.device, job)


def run(
    call: KernelCall,
    task: Task,
    scores: Tensor,
    direction: Tensor | None = None,
    wants_columns: bool = True,
    seed: int = 0,
) -> Pair:
    """The rows' values and the columns' results, with every derivative that the task has."""
    settings = (call.evaluator.key, call.kernel, call.inputs, task.value, wants_columns, seed)
    return _route(scores, direction, *settings)


def _route(scores: Tensor, direction: Tensor | None, *settings: Any) -> Pair:
    """Take the cheapest way in that serves the caller."""
    way: Callable[..., Pair]
    if torch.compiler.is_compiling():
        way = evaluate
    elif is_transformed():
        way = _differentiable
    elif _needs_operator(scores, direction):
        way = evaluate
    else:
        way = _differentiable if torch.is_grad_enabled() and scores.requires_grad else _evaluate
    pair: Pair = way(scores, direction, *settings)
    return pair


def _needs_operator(scores: Tensor, direction: Tensor | None) -> bool:
    return is_recorded() or not (
        has_memory(scores) and (direction is None or has_memory(direction))
    )


def plain(tensor: Tensor) -> Tensor:
    """Contiguous memory that holds the values themselves."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def _evaluate(
    scores: Tensor,
    direction: Tensor | None,
    key: str,
    kernel: str,
    inputs: str,
    task: str,
    wants_columns: bool,
    seed: int,
) -> Pair:
    evaluator = evaluator_by_key(key)
    shaped = scores.shape[1:] == (evaluator.columns,)
    if not shaped or scores.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError("the scores do not fit the circuit")
    if direction is not None:
        direction = plain(direction.to(scores).expand_as(scores))
    elif Task(task).directed:
        raise UnsupportedError(f"the task '{task}' needs a direction")
    runner = prepare(KernelCall(evaluator, kernel, inputs), Task(task), scores, wants_columns, seed)
    return runner(plain(scores), direction)


def _shapes(scores: Tensor, _direction: Tensor | None, *settings: Any) -> Pair:
    *_, wants_columns, _seed = settings
    values = scores.new_empty(scores.shape[0], dtype=widest(scores.device))
    return values, scores.new_empty(scores.shape if wants_columns else (0,))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    scores, direction, key, kernel, form, task, wants_columns, _seed = inputs
    # The graph keeps the circuit alive, since the rules may be dropped before `backward`.
    ctx.call, ctx.task = KernelCall(evaluator_by_key(key), kernel, form), Task(task)
    ctx.set_materialize_grads(False)
    if task not in _WITH_GRADIENT:
        ctx.mark_non_differentiable(output[0])
    kept = wants_columns and task in _WITH_GRADIENT
    ctx.save_for_backward(scores, direction, output[1] if kept else None)


def _backward(ctx: Any, by_value: Tensor | None, by_column: Tensor | None) -> tuple[Any, ...]:
    (scores, direction, columns), call, task = ctx.saved_tensors, ctx.call, ctx.task
    gradient = None
    if by_column is not None and task == Task.MARGINAL_LOGITS:
        gradient = run(call, Task.LOGIT_COVARIANCE, scores, by_column)[1]
    elif by_column is not None:
        if task != Task.MARGINALS and not (task in _LOG_PROBS and call.inputs == "logits"):
            raise UnsupportedError("only semantic loss on logits has a second derivative")
        log_z, gradient = run(call, Task.COVARIANCE, scores, by_column)
        if task in _LOG_PROBS:
            # The gradient of log Z is the marginals with the rules, less those without.
            free = call._replace(evaluator=call.evaluator.unconstrained)
            without = run(free, Task.COVARIANCE, scores, by_column)[1]
            gradient = (gradient - without) * (log_z > -torch.inf)[:, None]
    if by_value is not None and task in _WITH_GRADIENT:
        if columns is None:  # The graph was recorded under no_grad.
            columns = run(call, task, scores, direction)[1]
        first = columns * by_value.to(columns.dtype)[:, None]
        gradient = first if gradient is None else gradient + first
    return gradient, *[None] * 7


def _vmap(
    way: Callable[..., Pair],
    info: Any,
    axes: Any,
    scores: Tensor,
    direction: Tensor | None,
    *settings: Any,
) -> Any:
    """A mapped axis is just more rows."""
    mapped = [
        tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip((scores, direction), axes, strict=False)
        if tensor is not None
    ]
    rows = [tensor.flatten(0, 1) for tensor in mapped]
    values, columns = way(rows[0], None if direction is None else rows[1], *settings)
    shape = mapped[0].shape
    if columns.dim() == 1:
        return (values.view(shape[:2]), columns), (0, None)
    return (values.view(shape[:2]), columns.view(shape)), (0, 0)


class _Evaluate(torch.autograd.Function):
    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)
    vmap = staticmethod(partial(_vmap, _route))

    @staticmethod
    def forward(scores: Tensor, direction: Tensor | None, *settings: Any) -> Pair:
        way = evaluate if _needs_operator(scores, direction) else _evaluate
        pair: Pair = way(scores, direction, *settings)
        return pair

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise UnsupportedError("circuits have no forward-mode derivative", hint="use reverse mode")


_differentiable: Callable[..., Pair] = _Evaluate.apply
# A kernel's tables outlive the call that builds them, which a CUDA graph's memory pool forbids.
evaluate = torch.library.custom_op(
    "kcompile::evaluate", _evaluate, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
evaluate.register_fake(_shapes)
evaluate.register_autograd(_backward, setup_context=_remember)
evaluate.register_vmap(partial(_vmap, evaluate))
