"""The distribution of a query's value, given the rules.

In the query's own circuit the value is one more output. If all its values get the same score,
their marginals are the distribution P.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcompile_runtime.engines.convolution_engine import ConvolutionEngine
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.torch_compat.eager import has_memory, is_recorded, is_transformed

_LARGEST_ROUNDING = 1e-5


def log_distribution(engine: Engine, tied: Engine, scores: Scores) -> Tensor:
    """`engine` read the scores, and `tied` has the value as its last output."""
    matrix, start, stop = scores.matrix, engine.columns.count, tied.columns.count
    if isinstance(tied, ConvolutionEngine):
        log_probs: Tensor = tied.log_distribution(scores)
    elif _suits_tilting(engine, scores):
        apply: Callable[..., Tensor] = _ByTilting.apply
        log_probs = apply(matrix, scores, tied, start)
    else:
        log_probs = _even_logits(scores, tied, start)[:, start:stop]
    return log_probs if len(scores.shape) == 1 else log_probs.reshape(*scores.shape, stop - start)


def _even_logits(scores: Scores, tied: Engine, start: int) -> Tensor:
    shape = scores.matrix.shape[0], tied.columns.count - start
    even = scores.matrix.new_full(shape, float(scores.inputs == "probs"))
    return tied.marginal_logits(_with_values(scores, even, start))[1]


def _with_values(scores: Scores, values: Tensor, start: int) -> Scores:
    matrix = scores.matrix
    is_last = matrix.shape[1] == start
    parts = [matrix, values] if is_last else [matrix[:, :start], values, matrix[:, start:]]
    return scores._replace(matrix=torch.cat(parts, 1))


def _suits_tilting(engine: Engine, scores: Scores) -> bool:
    matrix, columns = scores.matrix, engine.columns
    return (
        not (torch.compiler.is_compiling() or is_transformed() or is_recorded())
        and matrix.requires_grad
        and scores.inputs == "logits"
        and matrix.shape[1] == columns.count + columns.given_count
        and matrix.is_cpu
        and matrix.numel() > 0
        and has_memory(matrix)
    )


class _ByTilting(torch.autograd.Function):
    """The usual training step, which needs none of the general gradient's dual numbers.

    The gradient of log P(v) is the marginals given v, less the marginals. With log(g / P) as the
    values' logits, one pass gives the mean of the former under any weights g of one sign.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, scores: Scores, tied: Engine, start: int) -> Tensor:
        logits = _even_logits(scores, tied, start)
        ctx.save_for_backward(matrix)
        ctx.call, ctx.logits = (scores, tied, start), logits
        return logits[:, start : tied.columns.count].clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None, None]:
        (matrix,), (scores, tied, start) = ctx.saved_tensors, ctx.call
        own, log_probs = ctx.logits[:, :start], ctx.logits[:, start : tied.columns.count]
        keeps_graph = torch.is_grad_enabled()
        if keeps_graph or (found := _tilts(weights, log_probs)) is None:
            with torch.enable_grad():
                again = _even_logits(scores, tied, start)[:, start : tied.columns.count]
            (gradient,) = torch.autograd.grad(again, matrix, weights, create_graph=keeps_graph)
            return gradient, None, None, None
        tilts, total = found
        tilted = tied.marginals(_with_values(scores, tilts, start))
        is_bool = tied.columns.is_bool[:start]
        marginals = torch.where(is_bool, own.sigmoid(), own.exp()) if is_bool.any() else own.exp()
        gradient = (tilted[:, :start] - marginals).mul_(total)
        givens = matrix.shape[1] - start
        return pad(gradient, (0, givens)) if givens else gradient, None, None, None


def _tilts(weights: Tensor, log_probs: Tensor) -> tuple[Tensor, Tensor] | None:
    """log(g / P) and each row's total g, unless g has both signs or rounding would show."""
    least, most = weights.aminmax()
    if not (0 <= float(least) <= float(most) < inf or -inf < float(least) <= float(most) <= 0):
        return None
    if not float(log_probs.min()) > -inf:  # A value that cannot occur has no gradient.
        weights = weights.masked_fill(log_probs == -inf, 0.0)
    sizes, limits = weights.abs(), torch.finfo(weights.dtype)
    # Most weights are 0, and the logarithm of 0 takes a slow path. Dividing gives the -inf instead.
    logs = sizes.clamp(min=limits.tiny).log_().sub_(sizes.sign_().reciprocal_().sub_(1))
    tilts = logs.sub_(log_probs).nan_to_num_(-inf, -inf, -inf)
    if float(tilts.max()) * limits.eps > _LARGEST_ROUNDING:
        return None
    total = weights.sum(1, keepdim=True)
    return tilts if total.all() else tilts.masked_fill_(total == 0, 0.0), total
