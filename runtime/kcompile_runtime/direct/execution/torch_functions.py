"""The nonlinear operations on tensors. Where one is undefined, it and its gradient are 0.

The lowering measures how far an argument is outside the domain. Each function here is applied only
to arguments at which its slope is finite, so that a guard's 0 is never multiplied by infinity.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kcompile_runtime.direct.lowering.stages import Do


def _above_zero(function: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
    outside = a <= 0
    return torch.where(outside, 0, function(torch.where(outside, 1, a)))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    outside = b == 0
    return torch.where(outside, 0, a / torch.where(outside, 1, b))


def _raise(a: Tensor, b: Tensor) -> Tensor:
    parity = b.detach() % 2
    sign = torch.where(a < 0, (parity == 0).to(a.dtype) - (parity == 1).to(a.dtype), 1)
    at_zero = torch.where(b == 1, a, (b == 0).to(a.dtype))
    return torch.where(a == 0, at_zero, sign * torch.where(a == 0, 1, a).abs() ** b)


FUNCTIONS: dict[Do, Callable[[Tensor, Tensor], Tensor]] = {
    Do.DIVIDE: _divide,
    Do.RAISE: _raise,
    Do.SQRT: lambda a, _: _above_zero(torch.sqrt, a),
    Do.EXP: lambda a, _: a.exp(),
    Do.LOG: lambda a, _: _above_zero(torch.log, a),
    Do.SIN: lambda a, _: a.sin(),
    Do.COS: lambda a, _: a.cos(),
    Do.TANH: lambda a, _: a.tanh(),
    Do.UNLESS: lambda a, b: torch.where(b > 0, torch.nan, a),
}
