"""A chain's tasks as differentiable torch operations.

An eager call keeps its trellis for `backward`. Under graph capture two custom operators stand in,
and the second sweeps forward again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.automata.chain import Floats
from kcompile_runtime.automata.chain_evaluator import ChainEvaluator, chain_by_key
from kcompile_runtime.automata.inference import Backend, Inference
from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.circuit.operators import plain
from kcompile_runtime.circuit.trust import CHECKED_ROWS, Use, is_trusted
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.torch_compat.eager import has_memory, is_eager, without_functorch
from kcompile_runtime.torch_compat.precision import widest

_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}
_CPU = torch.device("cpu")
_TRITON_DEVICE = "cuda"
_UNSAFE = (torch.Tag.cudagraph_unsafe,)


class ChainCall(NamedTuple):
    """`scores` is `[rows, positions, values]`, and `target` is negative where it is unknown."""

    evaluator: ChainEvaluator
    kernel: str
    task: Task
    scores: Tensor
    lengths: Tensor
    target: Tensor | None
    tables: Sequence[Tensor]
    scale: float | None = None
    """In an eager call, it can ask for the sum of the rows' values times this."""

    def is_eager(self) -> bool:
        others = [self.lengths, *self.tables, *([] if self.target is None else [self.target])]
        return is_eager(self.scores) and all(map(has_memory, others))

    def operands(self) -> tuple[Any, ...]:
        settings = self.evaluator.key, self.kernel, self.task.value
        return self.scores, list(self.tables), self.lengths, self.target, *settings

    def infer(self) -> Inference:
        kernel, device = self.kernel, self.scores.device
        if kernel == "auto":
            kernel, device = ("triton", device) if _may_launch(self) else ("numba", _CPU)
        return self.infer_on(self.evaluator.backend(kernel, device))

    def infer_on(self, backend: Backend) -> Inference:
        tensors, device = [self.scores, self.lengths, self.target], backend.placed.labels.device
        if device != self.scores.device:
            tensors = [None if each is None else each.to(device) for each in tensors]
        scores, lengths, target = (None if each is None else plain(each) for each in tensors)
        assert scores is not None and lengths is not None
        return Inference(backend, self.task, scores.detach(), lengths, target, self.parameters())

    def parameters(self) -> Floats | None:
        tables = [table.numpy(force=True) for table in self.tables]
        return np.concatenate(tables, None, dtype=np.float64) if tables else None

    def result(self, inference: Inference) -> Tensor:
        scores = self.scores
        if self.scale is not None:
            total = float(inference.values.sum()) * self.scale + 0.0  # The sum turns -0.0 into 0.0.
            return torch.scalar_tensor(total, dtype=scores.dtype, device=scores.device)
        dtype = scores.dtype if self.task is Task.MARGINALS else widest(scores.device)
        return inference.result().to(dtype).to(scores.device)

    def gradients(self, inference: Inference, upstream: Tensor, wants_tables: bool) -> list[Tensor]:
        by_row: Tensor | Floats = upstream
        if self.scale is not None:
            by_row = np.full(len(inference.values), upstream.item() * self.scale)
        by_score, flat = inference.gradients(by_row, wants_tables)
        gradients, start = [by_score.to(self.scores.device)], 0
        for table in () if flat is None else self.tables:
            part = cast(Floats, flat)[start : (start := start + table.numel())].reshape(table.shape)
            gradients.append(torch.from_numpy(part.astype(_NUMPY[table.dtype])).to(table.device))
        return gradients


def _may_launch(call: ChainCall) -> bool:
    """Whether the Triton sweeps agreed with the CPU's, in the first call like this on the card."""
    device, evaluator = call.scores.device, call.evaluator
    if device.type != _TRITON_DEVICE or not _has_triton():
        return False
    return is_trusted(
        Use("chains", device, (evaluator.key, call.task, call.scores.dtype)),
        lambda: _probe(call, evaluator.backend("triton", device)),
        lambda: _probe(call, evaluator.backend("numba", _CPU)),
    )


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _probe(call: ChainCall, backend: Backend) -> list[Tensor]:
    """All that the call could ask of the sweeps, on its longest rows."""
    rows = call.lengths.argsort(descending=True, stable=True)[:CHECKED_ROWS]
    scores, target = call.scores.detach()[rows], None if call.target is None else call.target[rows]
    call = call._replace(scores=scores, lengths=call.lengths[rows], target=target, scale=None)
    inference = call.infer_on(backend)
    if not call.task.descends:
        result = call.result(inference)
        upstream = torch.arange(result.numel(), device=result.device).cos().view_as(result)
        return [result, *call.gradients(inference, upstream.to(result), wants_tables=True)]
    shape, generator = (2, 1, *scores.shape[:2]), torch.Generator().manual_seed(0)
    uniforms = torch.rand(shape, generator=generator, dtype=torch.float64, device=_CPU)
    path = inference.descend(uniforms if call.task is Task.SAMPLE else None)[0].to(scores.device)
    # Ties may fall differently, so paths are compared by their likelihood.
    judged = call._replace(task=Task.LIKELIHOOD, target=path)
    likelihood = judged.result(judged.infer_on(call.evaluator.backend("numba", _CPU)))
    return [torch.from_numpy(inference.is_possible), likelihood]


Differentiable = Callable[[Tensor, Sequence[Tensor]], Tensor]


def run_chain(call: ChainCall, with_graph: Differentiable) -> Tensor:
    """The task's result. `with_graph` gives the same, and serves for second derivatives."""
    if not call.is_eager():
        result: Tensor = _chain_result(*call.operands())
        return result
    return finish_chain(call, call.infer(), with_graph)


def finish_chain(call: ChainCall, inference: Inference, with_graph: Differentiable) -> Tensor:
    """The same for an eager call, whose sweep is done."""
    if torch.is_grad_enabled():
        return _apply((call, inference, with_graph), call.scores, *call.tables)
    return call.result(inference)


def descend_chain(call: ChainCall, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    """`Inference.is_possible`, and `[draws, rows, positions]` of best or drawn values."""
    if call.is_eager():
        return _descend(call, uniforms)
    call = call._replace(scores=call.scores.detach(), tables=[t.detach() for t in call.tables])
    pair: tuple[Tensor, Tensor] = _chain_descent(uniforms, *call.operands())
    return pair


def _descend(call: ChainCall, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    inference, device = call.infer(), call.scores.device
    is_possible = torch.from_numpy(inference.is_possible).float()
    return is_possible, inference.descend(uniforms).to(device)


class _KeptTrellis(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, swept: tuple[ChainCall, Inference, Differentiable], *learned: Tensor
    ) -> Tensor:
        ctx.call, ctx.inference, ctx.with_graph = swept
        ctx.save_for_backward(*learned)
        return swept[0].result(swept[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scores, *tables), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inference, ctx.inference = ctx.inference, None
        if torch.is_grad_enabled() or not is_eager(upstream):
            with torch.enable_grad():
                result = ctx.with_graph(scores, tables)
            learned = [each for each, needs in zip([scores, *tables], wanted, strict=True) if needs]
            found = iter(
                torch.autograd.grad(result, learned, upstream, create_graph=True, allow_unused=True)
            )
            return None, *(next(found) if needs else None for needs in wanted)
        gradients = ctx.call.gradients(inference or ctx.call.infer(), upstream, any(wanted[1:]))
        return None, *gradients, *[None] * (len(wanted) - len(gradients))


_apply: Callable[..., Tensor] = without_functorch(_KeptTrellis)


def _call_of(*operands: Any) -> ChainCall:
    scores, tables, lengths, target, key, kernel, task = operands
    evaluator = chain_by_key(key)
    # The sweeps check no bounds.
    if scores.shape[2:] != (evaluator.chain.values,) or lengths.shape != scores.shape[:1]:
        raise UnsupportedError("the scores do not fit the rules")
    lengths = lengths.long().clamp(0, scores.shape[1])
    return ChainCall(evaluator, kernel, Task(task), scores, lengths, target, tables)


_OPERANDS = (
    "Tensor scores, Tensor[] tables, Tensor lengths, Tensor? target, str key, str kernel, str task"
)


@torch.library.custom_op(
    "kcompile::chain_result", mutates_args=(), schema=f"({_OPERANDS}) -> Tensor", tags=_UNSAFE
)
def _chain_result(*operands: Any) -> Tensor:
    call = _call_of(*operands)
    return call.result(call.infer())


@torch.library.custom_op(
    "kcompile::chain_gradients",
    mutates_args=(),
    schema=f"(Tensor upstream, {_OPERANDS}) -> Tensor[]",
    tags=_UNSAFE,
)
def _chain_gradients(upstream: Tensor, *operands: Any) -> list[Tensor]:
    call = _call_of(*operands)
    return call.gradients(call.infer(), upstream, wants_tables=True)


@torch.library.custom_op(
    "kcompile::chain_descent",
    mutates_args=(),
    schema=f"(Tensor? uniforms, {_OPERANDS}) -> (Tensor, Tensor)",
    tags=_UNSAFE,
)
def _chain_descent(uniforms: Tensor | None, *operands: Any) -> tuple[Tensor, Tensor]:
    is_possible, values = _descend(_call_of(*operands), uniforms)
    return is_possible.to(values.device), values


@_chain_result.register_fake
def _result_shape(scores: Tensor, *operands: Any) -> Tensor:
    if operands[-1] == Task.MARGINALS:
        return scores.new_empty(scores.shape)
    return scores.new_empty(scores.shape[0], dtype=widest(scores.device))


@_chain_gradients.register_fake
def _gradient_shapes(
    _upstream: Tensor, scores: Tensor, tables: list[Tensor], *_: Any
) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (scores, *tables)]


@_chain_descent.register_fake
def _descent_shapes(uniforms: Tensor | None, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (1 if uniforms is None else uniforms.shape[1], *scores.shape[:2])
    is_possible = scores.new_empty(scores.shape[0], dtype=torch.float32)
    return is_possible, scores.new_empty(shape, dtype=torch.int64)


def _remember_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    scores, tables, lengths, target, *ctx.settings = inputs
    # The graph keeps the chain alive, since the rules may be dropped before `backward`.
    ctx.evaluator = chain_by_key(ctx.settings[0])
    ctx.save_for_backward(scores, lengths, target, *tables)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    scores, lengths, target, *tables = ctx.saved_tensors
    by_score, *by_table = _chain_gradients(upstream, scores, tables, lengths, target, *ctx.settings)
    return by_score, by_table, *[None] * 5


_chain_result.register_autograd(_differentiate, setup_context=_remember_operands)
