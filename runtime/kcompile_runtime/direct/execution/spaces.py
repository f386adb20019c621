"""What each operation does to tensors, on plain numbers and on logarithms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.direct.execution.monotone import disorder, in_order
from kcompile_runtime.direct.execution.torch_functions import FUNCTIONS
from kcompile_runtime.direct.lowering.stages import Do
from kcompile_runtime.inputs.score_forms import LOG_ZERO, safe_log


def negligible(dtype: torch.dtype) -> float:
    """The truth below which dividing by it could overflow a gradient, so that it counts as 0."""
    return 1e-300 if dtype is torch.float64 else 1e-30


class Space(NamedTuple):
    """`total` sums over axes, and `scattered` sums rows into `size` rows by their targets."""

    operations: dict[Do, Callable[[Tensor, Tensor], Tensor]]
    total: Callable[[Tensor, list[int]], Tensor]
    scattered: Callable[[Tensor, Tensor, int], Tensor]
    from_plain: Callable[[Tensor], Tensor]


def extreme(values: Tensor, targets: Tensor, size: int, greatest: bool) -> Tensor:
    """The greatest or least of the rows that have each target."""
    limits = torch.finfo(values.dtype)
    start = values.new_full((size, values.shape[1]), limits.min if greatest else limits.max)
    index = targets[:, None].expand_as(values)
    return start.scatter_reduce(0, index, values, "amax" if greatest else "amin")


def zero_of(tensors: Iterable[Tensor], like: Tensor) -> Tensor:
    """A 0 of the type of `like` that depends on the tensors, whatever values they have."""
    # The sum of an empty slice is in the graph, and is 0 where `0 * tensor` could be NaN.
    empty_sums = (tensor.unsqueeze(0)[:0].sum().to(like) for tensor in tensors)
    return sum(empty_sums, like.new_zeros(()))


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    true = (a <= b) | (a < negligible(a.dtype))
    return torch.where(true, 1, b / torch.where(true, 1, a))


def _power(a: Tensor, b: Tensor) -> Tensor:
    none = a < negligible(a.dtype)
    return torch.where(none, 0, torch.where(none, 1, a) ** b.detach())


def _scattered(values: Tensor, targets: Tensor, size: int) -> Tensor:
    # `index_add` becomes an ONNX operation that onnxruntime runs on threads, which race.
    index = targets[:, None].expand_as(values)
    return values.new_zeros(size, values.shape[1]).scatter_add(0, index, values)


PLAIN = Space(
    {
        Do.ADD: torch.add,
        Do.SUBTRACT: torch.sub,
        Do.MULTIPLY: torch.mul,
        Do.MIN: torch.minimum,
        Do.MAX: torch.maximum,
        Do.EXCESS: lambda a, b: (a - b).relu(),
        Do.NOISY_OR: lambda a, b: a + b * (1 - a),
        Do.RATIO: _ratio,
        Do.GODEL: lambda a, b: torch.where(a <= b, 1, b + 0 * a),
        Do.POWER: _power,
        Do.LESS: lambda a, b: (a < b).to(a.dtype),
        Do.LESS_EQUAL: lambda a, b: (a <= b).to(a.dtype),
        Do.EQUAL: lambda a, b: (a == b).to(a.dtype),
        Do.FLOOR_DIVIDE: lambda a, b: (a / b).floor(),
        Do.DISORDER: disorder,
        Do.IN_ORDER: in_order,
        **FUNCTIONS,
    },
    torch.sum,
    _scattered,
    lambda values: values,
)


def _log_excess(a: Tensor, b: Tensor) -> Tensor:
    return (a + safe_log(-(b - a).clamp_max(0).expm1())).clamp_min(LOG_ZERO)


def _log_noisy_or(a: Tensor, b: Tensor) -> Tensor:
    high, low = torch.maximum(a, b), torch.minimum(a, b)
    return high + ((low - high).exp() - low.exp()).log1p()


def _log_scattered(values: Tensor, targets: Tensor, size: int) -> Tensor:
    top = extreme(values.detach(), targets, size, greatest=True).clamp_min(LOG_ZERO)
    total = _scattered((values - top.index_select(0, targets)).exp(), targets, size)
    return (top + safe_log(total)).clamp_min(LOG_ZERO)


LOGARITHMIC = Space(
    {
        Do.ADD: torch.logaddexp,
        Do.SUBTRACT: _log_excess,
        Do.MULTIPLY: lambda a, b: (a + b).clamp_min(LOG_ZERO),
        Do.MIN: torch.minimum,
        Do.MAX: torch.maximum,
        Do.EXCESS: _log_excess,
        Do.NOISY_OR: _log_noisy_or,
        Do.RATIO: lambda a, b: -(a - b).relu(),
        Do.GODEL: lambda a, b: torch.where(a <= b, 0, b + 0 * a),
        Do.POWER: lambda a, b: torch.where(a <= LOG_ZERO, a, a * b.detach().exp()),
    },
    torch.logsumexp,
    _log_scattered,
    safe_log,
)
