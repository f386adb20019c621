"""Which values lie on some path of a chain. Nothing is weighed, so nothing is rounded."""

from __future__ import annotations

from math import inf

import torch
from torch import Tensor

from kcompile_runtime.automata.chain import Chain, Floats


def reachable(chain: Chain, scores: Tensor, lengths: Tensor, parameters: Floats | None) -> Tensor:
    """`[rows, positions, values]`: whether a valid word of a weight above 0 has each value."""
    device, states = scores.device, chain.states
    top = scores.amax(2, keepdim=True)
    is_open = (scores == top) | ((scores > -inf) & (top < inf))
    pool_of_value = range(chain.values) if chain.pools is None else chain.pools
    pools, labels = (torch.tensor(part, device=device) for part in (pool_of_value, chain.labels))
    blank = torch.zeros(
        (*scores.shape[:2], int(pools.max()) + 1), dtype=torch.float32, device=device
    )
    is_live = blank.index_add(2, pools, is_open.float())[..., labels] > 0
    is_live &= (torch.arange(scores.shape[1], device=device) < lengths[:, None])[..., None]
    arcs = torch.tensor(chain.weighed(parameters).logs[:, :states] > -inf, device=device)
    inner = arcs[:states].float()
    is_live[:, :1] &= arcs[-2]
    for at in range(1, scores.shape[1]):
        is_live[:, at] &= is_live[:, at - 1].float() @ inner > 0
    leads_on = is_live.new_zeros(len(scores), states)
    for at in reversed(range(scores.shape[1])):
        is_live[:, at] &= torch.where(lengths[:, None] == at + 1, arcs[-1], leads_on)
        leads_on = is_live[:, at].float() @ inner.T > 0
    return is_open & (blank.index_add(2, labels, is_live.float()) > 0)[..., pools]
