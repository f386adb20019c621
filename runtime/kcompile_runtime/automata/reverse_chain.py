"""The posterior as a Markov chain from each row's end to its start, in plain torch.

Its numbers are probabilities, so nothing here can overflow, however the scores were summed.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcompile_runtime.automata.trellis import PlacedChain, Problem


class ReverseChain(NamedTuple):
    placed: PlacedChain
    lengths: Tensor
    last: Tensor
    """[rows, states]: the distribution of the last state; 0 in an impossible row."""
    sources: Callable[[int], Tensor]
    """[rows, source, state]: the distribution of the state before a position, given its own."""

    def expectation(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """How often each letter is expected at each position, and each arc in all."""
        return self._carried_back(shape, self.last, lambda _at, _sources: None)

    def covariance(
        self, direction: Tensor, surprise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The covariances of the same with a path's score.

        That is the sum of `direction` at its letters, and -log P(path) times its row's `surprise`.
        """
        prefixes, mean = self._prefix_means(direction, surprise)
        by_state, posterior = direction[..., self.placed.labels], torch.zeros_like(self.last)

        def added(at: int, sources: Tensor) -> Tensor:
            """What a step adds to the path's expected score, beyond what was expected of it."""
            nonlocal posterior
            posterior = torch.where((self.lengths == at + 1)[:, None], self.last, posterior)
            arcs, gain = sources * posterior[:, None], by_state[:, at] - prefixes[at]
            excess = arcs * (prefixes[at - 1][..., None] + gain[:, None])
            if surprise is not None:
                excess -= torch.xlogy(arcs, sources) * surprise[:, None, None]
            posterior = arcs.sum(2)
            return excess

        ending = self.last * (self._at_ends(prefixes) - mean[:, None])
        if surprise is not None:
            ending -= torch.xlogy(self.last, self.last) * surprise[:, None]
        return self._carried_back(direction.shape, ending, added)

    def mean(self, direction: Tensor, surprise: Tensor | None = None) -> Tensor:
        """Each row's expected score."""
        return self._prefix_means(direction, surprise)[1]

    def descend(self, uniforms: Tensor) -> Tensor:
        """The letters of one row, for uniform numbers `[draws, positions]`."""
        letters = torch.zeros_like(uniforms, dtype=torch.int64)
        chances = self.last.expand(len(uniforms), -1)
        for at in reversed(range(int(self.lengths[0]))):
            running = chances.cumsum(1)
            states = (running > uniforms[:, at, None] * running[:, -1:]).byte().argmax(1)
            letters[:, at] = self.placed.labels[states]
            if at:
                chances = self.sources(at)[0].T[states]
        return letters

    def _prefix_means(self, direction: Tensor, surprise: Tensor | None) -> tuple[Tensor, Tensor]:
        """[positions, rows, states]: the expected score up to each state. Then that of each row."""
        prefixes = direction[..., self.placed.labels].transpose(0, 1).contiguous()
        for at in range(1, int(self.lengths.max())):
            sources = self.sources(at)
            prefixes[at] += (prefixes[at - 1][:, None] @ sources)[:, 0]
            if surprise is not None:
                prefixes[at] -= torch.xlogy(sources, sources).sum(1) * surprise[:, None]
        mean = (self.last * self._at_ends(prefixes)).sum(1)
        if surprise is not None:
            mean -= torch.xlogy(self.last, self.last).sum(1) * surprise
        return prefixes, mean

    def _at_ends(self, prefixes: Tensor) -> Tensor:
        rows = torch.arange(len(self.lengths), device=self.lengths.device)
        return prefixes[self.lengths - 1, rows]

    def _carried_back(
        self, shape: tuple[int, ...], ending: Tensor, added: Callable[[int, Tensor], Tensor | None]
    ) -> tuple[Tensor, Tensor]:
        """Spread `ending` back over the arcs, to which each step may add, and sum it up."""
        chain, by_letter, carried = (
            self.placed.chain,
            ending.new_zeros(shape),
            torch.zeros_like(ending),
        )
        flows = ending.new_zeros(chain.width + 2, chain.states)
        for at in reversed(range(int(self.lengths.max()))):
            carried = torch.where((self.lengths == at + 1)[:, None], ending, carried)
            by_letter[:, at].index_add_(1, self.placed.labels, carried)
            if at:
                sources = self.sources(at)
                arcs, more = sources * carried[:, None], added(at, sources)
                arcs = arcs if more is None else arcs + more
                flows[: chain.states] += arcs.sum(0)
                carried = arcs.sum(2)
        flows[-2], flows[-1] = carried.sum(0), ending.sum(0)
        return by_letter, pad(flows, (0, chain.width - chain.states))


def reverse_chain(problem: Problem, alphas: Tensor, is_kept: Tensor) -> ReverseChain:
    """The chain of a trellis. Rows that are not kept count as impossible."""
    lengths, states = problem.lengths, problem.placed.chain.states
    logs = alphas.new_tensor(problem.arcs.logs[:states, :states])
    is_active = torch.arange(alphas.shape[1], device=lengths.device) < (lengths * is_kept)[:, None]
    alphas = alphas.masked_fill(~is_active[..., None], -inf)
    last = alphas[torch.arange(len(lengths), device=lengths.device), lengths - 1]

    def sources(at: int) -> Tensor:
        return (alphas[:, at - 1, :, None] + logs).softmax(1).nan_to_num_(0.0)

    return ReverseChain(problem.placed, lengths, last.softmax(1).nan_to_num_(0.0), sources)
