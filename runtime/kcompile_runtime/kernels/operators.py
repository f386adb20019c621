"""The kernels' tasks as differentiable torch operations, eager or under `torch.compile`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.kernels.evaluator import Evaluator, evaluator_by_key
from kcompile_runtime.kernels.interface import Job, Task


class Call(NamedTuple):
    """Which circuit runs on which kernel, and what the scores are."""

    evaluator: Evaluator
    kernel: str
    inputs: str


def row_values(call: Call, task: Task, scores: Tensor) -> Tensor:
    """LOG_PROB or ENTROPY for each row, in float64."""
    if not (scores.requires_grad and torch.is_grad_enabled()):
        return run(call, task, scores, wants_columns=False)[0]
    if torch.compiler.is_compiling():
        return run(call, task, scores)[0]
    values: Tensor = _RowValues.apply(scores, call, task, None)
    return values


def scaled_log_prob(call: Call, scores: Tensor, scale: float) -> Tensor:
    """`scale` times the sum of the rows' log Z, as one node of autograd's graph."""
    if torch.compiler.is_compiling() or not (scores.requires_grad and torch.is_grad_enabled()):
        return (row_values(call, Task.LOG_PROB, scores).sum() * scale).to(scores.dtype)
    total: Tensor = _RowValues.apply(scores, call, Task.LOG_PROB, scale)
    return total


def marginals(call: Call, scores: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not (scores.requires_grad and torch.is_grad_enabled()):
        return run(call, Task.MARGINALS, scores)[1]
    result: Tensor = _Marginals.apply(scores, call)
    return result


def run(
    call: Call,
    task: Task,
    scores: Tensor,
    wants_columns: bool = True,
    direction: Tensor | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    # The custom operator costs more than a small circuit does, so eager calls go around it.
    if torch.compiler.is_compiling():
        key, kernel, inputs = call.evaluator.key, call.kernel, call.inputs
        pair: tuple[Tensor, Tensor] = evaluate(
            scores, direction, key, kernel, inputs, task.value, wants_columns, seed
        )
        return pair
    if direction is not None:
        direction = _plain(direction.to(scores.dtype))
    job = Job(task, call.inputs, _plain(scores), wants_columns, direction, seed)
    return call.evaluator.run(call.kernel, job)


def _plain(tensor: Tensor) -> Tensor:
    """Contiguous memory that holds the values themselves."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


class _RowValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, call: Call, task: Task, scale: float | None) -> Tensor:
        values, gradient = run(call, task, scores)
        ctx.save_for_backward(scores, gradient)
        ctx.settings = call, task, scale
        return values if scale is None else values.sum().mul_(scale).to(scores.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scores, gradient), (call, task, scale) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():
            gradient = _Gradient.apply(scores, gradient, call, task)
        factor = upstream.to(gradient.dtype)[:, None] if scale is None else upstream * scale
        return gradient * factor, None, None, None


class _Gradient(torch.autograd.Function):
    """A gradient that is already computed, with its own derivative for `create_graph=True`."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, gradient: Tensor, call: Call, task: Task) -> Tensor:
        ctx.save_for_backward(scores)
        ctx.settings = call, task
        return gradient.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
        (scores,), (call, task) = ctx.saved_tensors, ctx.settings
        if task is not Task.LOG_PROB or call.inputs != "logits":
            raise UnsupportedError("only log_prob on logits has a second derivative")
        # The gradient is the marginals with the rules, less those without.
        possible, with_rules = run(call, Task.COVARIANCE, scores, direction=direction)
        free = call._replace(evaluator=call.evaluator.unconstrained)
        without = run(free, Task.COVARIANCE, scores, direction=direction)[1]
        return (with_rules - without) * (possible > -torch.inf)[:, None], None, None, None


class _Marginals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, call: Call) -> Tensor:
        ctx.save_for_backward(scores)
        ctx.call = call
        return run(call, Task.MARGINALS, scores)[1]

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
        (scores,) = ctx.saved_tensors
        with torch.no_grad():
            gradient = run(ctx.call, Task.COVARIANCE, scores, direction=direction)[1]
        if torch.is_grad_enabled():
            gradient = _Gradient.apply(scores, gradient, ctx.call, Task.MARGINALS)
        return gradient, None


@torch.library.custom_op("kcompile::evaluate", mutates_args=())
def evaluate(
    scores: Tensor,
    direction: Tensor | None,
    key: str,
    kernel: str,
    inputs: str,
    task: str,
    wants_columns: bool,
    seed: int,
) -> tuple[Tensor, Tensor]:
    evaluator = evaluator_by_key(key)
    shaped = scores.shape[1:] == (evaluator.columns,)
    if not shaped or scores.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError("the scores do not fit the circuit")
    if direction is not None or task == Task.COVARIANCE:
        direction = _plain(torch.broadcast_to(direction, scores.shape).to(scores))  # type: ignore[arg-type]
    job = Job(Task(task), inputs, _plain(scores), wants_columns, direction, seed)
    return evaluator.run(kernel, job)


@evaluate.register_fake
def _shapes(scores: Tensor, _direction: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
    *_, wants_columns, _seed = settings
    values = scores.new_empty(scores.shape[0], dtype=torch.float64)
    return values, scores.new_empty(scores.shape if wants_columns else (0,))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    scores, _direction, *ctx.call, ctx.task, wants_columns, _seed = inputs
    values, columns = output
    has_gradient = wants_columns and ctx.task in (Task.LOG_PROB, Task.ENTROPY)
    if ctx.task == Task.MARGINALS:
        ctx.mark_non_differentiable(values)
    else:
        ctx.mark_non_differentiable(*([columns] if has_gradient else output))
    ctx.save_for_backward(scores if ctx.task == Task.MARGINALS else columns)


def _backward(ctx: Any, by_value: Tensor, by_column: Tensor) -> tuple[Tensor | None, ...]:
    (saved,) = ctx.saved_tensors
    if ctx.task == Task.MARGINALS:
        gradient = evaluate(saved, by_column, *ctx.call, Task.COVARIANCE.value, True, 0)[1]
    else:
        gradient = saved * by_value.to(saved.dtype)[:, None]
    return gradient, *[None] * 7


evaluate.register_autograd(_backward, setup_context=_remember)
