"""The k best words of a chain, from Viterbi's trellis, on the CPU.

The trellis knows each state's best prefix. So every other word is an earlier answer's suffix, one
changed letter, and the best prefix before that, and its loss is known before it is spelled out.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.automata.chain import Chain, Floats
from kcompile_runtime.automata.inference import Inference
from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.torch_compat.precision import moved, widest


class BestPaths(NamedTuple):
    """`[k, rows, positions]`, with -1 past a row's length and past its last word."""

    values: Tensor
    states: Tensor
    gaps: Tensor
    """`[k, rows]`: each log-weight less the best."""


def best_paths(inference: Inference, scores: Tensor, count: int) -> BestPaths:
    """`inference` is for `Task.PREDICT`, and has no row that ran again exactly."""
    problem = inference.problem
    chain, lengths = problem.placed.chain, problem.lengths.numpy()
    members, losses = _best_members(chain, scores, count)
    states = np.full((count, *scores.shape[:2]), -1)
    ranks, gaps = np.zeros_like(states), np.full((len(lengths), count), inf)
    alphas, logs_into = inference.trellis.alphas().numpy(), problem.arcs.logs.T.copy()
    for row in np.flatnonzero(inference.is_possible == 1).tolist():
        own = np.ascontiguousarray(alphas[row, : lengths[row]]), chain.labels, logs_into
        _spell(*own, losses[row % len(losses)], row, states, ranks, gaps[row])
    values = chain.labels[states]
    if members is not None:
        rows, positions = np.indices(scores.shape[:2])
        values = members[rows, positions, values, ranks]
    return BestPaths(*map(torch.from_numpy, (np.where(states < 0, -1, values), states, -gaps.T)))


def path_scores(chain: Chain, paths: BestPaths, scores: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """`[k, rows]` of zeros, with the gradients of the paths' log-weights."""

    wide = widest(scores.device)

    def zeros(terms: Tensor) -> Tensor:
        return torch.where(terms.isfinite(), terms - terms.detach(), 0.0).to(wide)

    values, states = paths.values.to(scores.device), paths.states.to(scores.device)
    emitted = scores.gather(2, values.clamp(min=0).permute(1, 2, 0)).permute(2, 0, 1)
    total = zeros(emitted).where(values >= 0, 0.0).sum(2)
    if not tables:
        return total
    arcs, entries, factors = (
        moved(torch.tensor(array, device="cpu"), scores.device)
        for array in (chain.arcs, chain.entries, chain.factors)
    )
    parameters = torch.cat([zeros(table).flatten() for table in tables])
    logs = total.new_zeros(chain.allowed.size).index_add(0, arcs, parameters[entries] * factors)
    logs, edge = logs.view(chain.allowed.shape), torch.full_like(states[..., :1], -1)
    before = torch.cat([edge + 1 + chain.width, states[..., :-1]], 2)
    is_last = torch.cat([states[..., 1:], edge], 2) < 0
    steps = logs[before, states] + logs[-1, states] * is_last
    return total + steps.where(states >= 0, 0.0).sum(2)


def _best_members(chain: Chain, scores: Tensor, count: int) -> tuple[Ints | None, Floats]:
    """`[rows, positions, letters, ranks]`: each letter's best values, and what each one loses."""
    if chain.pools is None:
        return None, np.zeros((1, scores.shape[1], chain.values, 1))
    sizes = np.bincount(chain.pools)
    shape = (*scores.shape[:2], len(sizes), min(count, sizes.max()))
    members, losses = np.zeros(shape, np.int64), np.full(shape, inf)
    for letter, size in enumerate(sizes.tolist()):
        own, ranks = np.flatnonzero(chain.pools == letter), min(size, count)
        best, places = scores[..., torch.from_numpy(own)].topk(ranks)
        members[:, :, letter, :ranks] = own[places.numpy()]
        losses[:, :, letter, :ranks] = (best[..., :1].double() - best).nan_to_num(0.0, inf).numpy()
    return members, losses


@jit
def _spell(
    alphas: Floats,
    labels: Ints,
    logs_into: Floats,
    losses: Floats,
    row: int,
    states: Ints,
    ranks: Ints,
    gaps: Floats,
) -> None:
    """`gaps` is a sorted queue. An entry has a parent, and a position, state and rank to set."""
    count, length = len(gaps), len(alphas)
    queue, terms = np.zeros((count, 4), np.int64), np.empty(len(labels))
    gaps[0], queue[0, 1] = 0.0, length
    for answer in range(count):
        if gaps[answer] == inf:
            return
        parent, changed = queue[answer, 0], queue[answer, 1]
        for at in range(changed, length):
            is_changed = at == changed
            states[answer, row, at] = queue[answer, 2] if is_changed else states[parent, row, at]
            ranks[answer, row, at] = queue[answer, 3] if is_changed else ranks[parent, row, at]
        for at in range(changed - 1, -1, -1):
            best = 0
            for state in range(len(labels)):
                arc = logs_into[states[answer, row, at + 1], state] if at + 1 < length else 0.0
                terms[state] = alphas[at, state] + arc
                if terms[state] > terms[best]:
                    best = state
            states[answer, row, at] = best
            for state in range(len(labels)):
                for rank in range(int(state == best), losses.shape[2]):
                    loss = terms[best] - terms[state] + losses[at, labels[state], rank]
                    gap, place = gaps[answer] + loss, count - 1
                    if not gap < gaps[place]:
                        break
                    while gaps[place - 1] > gap:
                        gaps[place] = gaps[place - 1]
                        for field in range(4):
                            queue[place, field] = queue[place - 1, field]
                        place -= 1
                    gaps[place], queue[place, 0], queue[place, 1] = gap, answer, at
                    queue[place, 2], queue[place, 3] = state, rank
