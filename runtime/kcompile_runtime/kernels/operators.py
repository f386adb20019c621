"""The kernels' tasks as differentiable torch operations.

There are three ways in, because the general ones cost more than a small circuit does: a custom
operator for graph capture, `_Evaluate` for eager autograd and `torch.func`, and `_RowValues` for
the training step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.kernels.evaluator import Evaluator, evaluator_by_key
from kcompile_runtime.kernels.interface import Job, Runner, Task

Pair = tuple[Tensor, Tensor]
_ORDINARY = (Tensor, torch.nn.Parameter)


class Call(NamedTuple):
    """Which circuit runs on which kernel, and what the scores are."""

    evaluator: Evaluator
    kernel: str
    inputs: str


class Step(NamedTuple):
    """A prepared job. It serves any scores of the same shape, type and device."""

    call: Call
    job: Job
    run: Runner


def row_values(
    call: Call, task: Task, scores: Tensor, target: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Each row's value in float64, or the values' sum times `scale` in the scores' type."""
    if not is_eager(scores):
        values = run(call, task, scores, target, wants_columns=torch.is_grad_enabled())[0]
        return values if scale is None else (values.sum() * scale).to(scores.dtype)
    learns = scores.requires_grad and torch.is_grad_enabled()
    step = prepare(call, task, scores, target, learns, scale=scale)
    return take_step(_plain(scores), step) if learns else step.run(_plain(scores))[0]


def prepare(
    call: Call,
    task: Task,
    scores: Tensor,
    direction: Tensor | None = None,
    wants_columns: bool = True,
    seed: int = 0,
    scale: float | None = None,
) -> Step:
    if direction is not None:
        direction = _plain(direction.to(scores).expand_as(scores))
    elif task.directed:
        raise UnsupportedError(f"the task '{task}' needs a direction")
    rows = scores.shape[0]
    job = Job(task, call.inputs, rows, scores.dtype, direction, wants_columns, seed, scale)
    return Step(call, job, call.evaluator.prepare(call.kernel, scores.device, job))


def is_eager(scores: Tensor) -> bool:
    """Whether the scores are ordinary memory, with nothing recording or transforming the call."""
    return not (_captured(scores) or torch._C._are_functorch_transforms_active())


def run(
    call: Call,
    task: Task,
    scores: Tensor,
    direction: Tensor | None = None,
    wants_columns: bool = True,
    seed: int = 0,
) -> Pair:
    """The rows' values and the columns' results, with every derivative that the task has."""
    settings = (call.evaluator.key, call.kernel, call.inputs, task.value, wants_columns, seed)
    pair: Pair
    if _captured(scores):
        pair = evaluate(scores, direction, *settings)
    elif (
        torch.is_grad_enabled() and scores.requires_grad
    ) or torch._C._are_functorch_transforms_active():
        pair = _differentiable(scores, direction, *settings)
    else:
        pair = _evaluate(scores, direction, *settings)
    return pair


def _captured(scores: Tensor) -> bool:
    """Whether something records the operations, and would miss a kernel's raw writes."""
    return torch.compiler.is_compiling() or type(scores) not in _ORDINARY or torch._C._is_tracing()


def _plain(tensor: Tensor) -> Tensor:
    """Contiguous memory that holds the values themselves."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


class _RowValues(torch.autograd.Function):
    """The kernel finds the gradient while the rows are in cache, and `backward` hands it over."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, step: Step) -> Tensor:
        values, ctx.gradient = step.run(scores)
        ctx.save_for_backward(scores)
        ctx.step = step
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        call, job, _ = ctx.step
        gradient, ctx.gradient = ctx.gradient, None
        if gradient is None or torch.is_grad_enabled():  # retain_graph, or create_graph
            gradient = run(call, job.task, ctx.saved_tensors[0], job.direction)[1]
            gradient = gradient if job.scale is None else gradient * job.scale
        elif job.scale is not None and upstream.is_cpu and upstream.item() == 1.0:
            return gradient, None
        return gradient * upstream.to(gradient.dtype)[..., None], None


# What `Function.apply` adds to its base class's serves only torch.func.
take_step: Callable[[Tensor, Step], Tensor] = super(torch.autograd.Function, _RowValues).apply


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
    call = Call(evaluator, kernel, inputs)
    return prepare(call, Task(task), scores, direction, wants_columns, seed).run(_plain(scores))


def _shapes(scores: Tensor, _direction: Tensor | None, *settings: Any) -> Pair:
    *_, wants_columns, _seed = settings
    values = scores.new_empty(scores.shape[0], dtype=torch.float64)
    return values, scores.new_empty(scores.shape if wants_columns else (0,))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    scores, _direction, key, kernel, form, task, *_ = inputs
    ctx.settings = key, kernel, form, task
    ctx.set_materialize_grads(False)
    if task not in (Task.LOG_PROB, Task.JOINT, Task.ENTROPY):
        ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(scores, output[1])


def _backward(ctx: Any, by_value: Tensor | None, by_column: Tensor | None) -> tuple[Any, ...]:
    (scores, columns), (key, kernel, inputs, task) = ctx.saved_tensors, ctx.settings
    call, gradient = Call(evaluator_by_key(key), kernel, inputs), None
    if by_column is not None:
        if task != Task.MARGINALS and (task, inputs) != (Task.LOG_PROB, "logits"):
            raise UnsupportedError("only semantic loss on logits has a second derivative")
        log_z, gradient = run(call, Task.COVARIANCE, scores, by_column)
        if task == Task.LOG_PROB:
            # The gradient of log Z is the marginals with the rules, less those without.
            free = call._replace(evaluator=call.evaluator.unconstrained)
            without = run(free, Task.COVARIANCE, scores, by_column)[1]
            gradient = (gradient - without) * (log_z > -torch.inf)[:, None]
    if by_value is not None and task != Task.MARGINALS:
        first = columns * by_value.to(columns.dtype)[:, None]
        gradient = first if gradient is None else gradient + first
    return gradient, *[None] * 7


class _Evaluate(torch.autograd.Function):
    forward = staticmethod(_evaluate)
    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)

    @staticmethod
    def vmap(info: Any, axes: Any, scores: Tensor, direction: Tensor | None, *settings: Any) -> Any:
        """A mapped axis is just more rows."""
        mapped = [
            it.expand(info.batch_size, *it.shape) if axis is None else it.movedim(axis, 0)
            for it, axis in zip((scores, direction), axes, strict=False)
            if it is not None
        ]
        rows = [it.flatten(0, 1) for it in mapped]
        values, columns = _differentiable(*[*rows, None][:2], *settings)
        shape = mapped[0].shape
        if columns.dim() == 1:
            return (values.view(shape[:2]), columns), (0, None)
        return (values.view(shape[:2]), columns.view(shape)), (0, 0)


_differentiable: Callable[..., Pair] = _Evaluate.apply
evaluate = torch.library.custom_op("kcompile::evaluate", _evaluate, mutates_args=())
evaluate.register_fake(_shapes)
evaluate.register_autograd(_backward, setup_context=_remember)
