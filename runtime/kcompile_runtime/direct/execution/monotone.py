"""Monotonicity over every pair of rows, from sorting alone. Rows are the last axis."""

from __future__ import annotations

import torch
from torch import Tensor


def disorder(y: Tensor, x: Tensor) -> Tensor:
    """Shares whose mean is that of relu(y[i] - y[j]) over the pairs of rows with x[i] < x[j].

    Take the rows in the order of x. The sum over pairs is the sum, over every cut of that order,
    of how far the y before the cut exceed the least y that could stand there. A row gets half of
    each cut beside it, which is positive exactly if the row is in a pair that is out of order.
    """
    order, y, x = _by_x_then_y(y, x)
    rows = y.shape[-1]
    gaps = y - y.sort(stable=True).values
    after = gaps.cumsum(-1)
    shares = (after - gaps / 2).clamp_min(0)
    steps = torch.arange(rows, device=x.device)
    smaller = torch.where(x != x.roll(1, -1), steps, 0).cummax(-1).values
    pairs = smaller.sum(-1, keepdim=True).clamp_min(1)
    return torch.zeros_like(y).scatter(
        -1, order, shares.masked_fill(x.isnan(), torch.nan) * rows / pairs
    )


def in_order(y: Tensor, x: Tensor) -> Tensor:
    """1 for each row that is in no pair with x[i] < x[j] and y[i] > y[j]."""
    order, y, x = _by_x_then_y(y, x)
    least_after = y.flip(-1).cummin(-1).values.flip(-1)
    fine = (y.cummax(-1).values == y) & (least_after == y) & ~x.isnan()
    return torch.zeros_like(y).scatter(-1, order, fine.to(y.dtype))


def _by_x_then_y(y: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y, x = torch.broadcast_tensors(y, x)
    order = y.argsort()
    x, within = x.gather(-1, order).sort(stable=True)
    order = order.gather(-1, within)
    return order, y.gather(-1, order), x
