"""Values that no rule tells apart are one letter, whose weight is the sum of theirs."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

_CACHED_SCORES = 2**17
_SCORES_FOR_A_LAUNCH = 2**26


class Pools:
    """A vocabulary has one large pool, which takes plain passes, and few values outside it."""

    def __init__(self, letters: Tensor) -> None:
        self.letters = letters
        sizes = letters.bincount()
        self.count, self.largest = len(sizes), int(sizes.argmax())
        self.others = (letters != self.largest).nonzero()[:, 0]
        self.other_letters = letters[self.others]


class Pooled:
    """Scores `[rows, positions, values]` by pool. A letter's score is its top plus its spread."""

    def __init__(self, pools: Pools, scores: Tensor, lengths: Tensor, maximise: bool) -> None:
        self._pools, self._scores, self._lengths = pools, scores, lengths
        self._flat = scores.flatten(0, 1)
        others = self._flat[:, pools.others].double()
        places = pools.other_letters.expand_as(others)
        tops = others.new_full((len(others), pools.count), -inf)
        tops.scatter_reduce_(1, places, others, "amax")
        self._other_weights = _gaps(others, tops.gather(1, places)).exp_()
        masses = torch.zeros_like(tops).index_add_(1, pools.other_letters, self._other_weights)
        top, mass = others.new_zeros(len(others)), others.new_ones(len(others))
        for part in self._parts():
            block = self._flat[part].index_fill(1, pools.others, -inf)
            top[part] = largest = block.amax(1)
            if not maximise:
                mass[part] = self._exponentiate(block.sub_(largest[:, None])).sum(1)
        tops[:, pools.largest], masses[:, pools.largest] = top, mass
        self._tops, self._masses = tops, masses
        shape = (*scores.shape[:2], pools.count)
        self.tops = tops.view(shape)
        self.spreads = (torch.zeros_like(masses) if maximise else masses.log()).view(shape)

    def letter_scores(self) -> Tensor:
        best = self.tops.amax(2, keepdim=True)
        return torch.where(best.isnan(), best, _gaps(self.tops, best) + self.spreads)

    def log_share(self, values: Tensor) -> Tensor:
        """The logarithm of each value's share of its pool, for `[rows, positions]` of them."""
        letters = self._pools.letters[values][..., None]
        scores = self._scores.gather(2, values[..., None]).double()
        return (_gaps(scores, self.tops.gather(2, letters)) - self.spreads.gather(2, letters))[
            ..., 0
        ]

    def shared_out(self, by_letter: Tensor) -> Tensor:
        """Each letter's amount, divided among its values by their weights. It is 0 past a row."""
        pools, dtype = self._pools, self._scores.dtype
        scales = torch.where(by_letter == 0, 0.0, by_letter / self._masses.view_as(by_letter))
        scales = scales.flatten(0, 1)
        top, scale = (each[:, pools.largest, None].to(dtype) for each in (self._tops, scales))
        result, done = torch.empty_like(self._flat), 0
        for part in self._parts():
            result[done : part.start], done = 0.0, part.stop
            block = torch.sub(self._flat[part], top[part], out=result[part])
            self._exponentiate(block).mul_(scale[part])
        result[done:] = 0.0
        result[:, pools.others] = (self._other_weights * scales[:, pools.other_letters]).to(dtype)
        return result.view_as(self._scores)

    def values_of(self, letters: Tensor, uniforms: Tensor | None) -> Tensor:
        """For `[draws, rows, positions]` of letters, each one's best value, or a drawn one."""
        values, wanted = torch.zeros_like(letters).flatten(1), letters.flatten(1)
        for draw in range(len(letters)):
            for part in self._parts():
                letter = wanted[draw, part, None]
                gaps = _gaps(self._flat[part], self._tops[part].gather(1, letter).to(self._flat))
                gaps.masked_fill_(self._pools.letters != letter, -inf)
                if uniforms is None:
                    values[draw, part] = gaps.argmax(1)
                    continue
                running = gaps.double().exp_().cumsum_(1)
                goal = uniforms[draw].flatten()[part, None] * running[:, -1:]
                values[draw, part] = torch.searchsorted(running, goal, right=True)[:, 0]
        return values.view_as(letters)

    def _exponentiate(self, gaps: Tensor) -> Tensor:
        """The weights in the largest pool. A gap is NaN between equal infinities."""
        return gaps.nan_to_num_(0.0, 0.0, -inf).exp_().index_fill_(1, self._pools.others, 0.0)

    def _parts(self) -> Iterator[slice]:
        """Runs of the flat positions. On the CPU they fit its cache, and leave out the padding."""
        rows, positions, values = self._scores.shape
        size = _CACHED_SCORES * torch.get_num_threads()
        spans = [(0, rows * positions)]
        if not self._scores.is_cpu:
            size = _SCORES_FOR_A_LAUNCH
        elif positions * values > size:
            lengths = enumerate(self._lengths.tolist())
            spans = [(row * positions, row * positions + length) for row, length in lengths]
        step = max(1, size // values)
        for start, stop in spans:
            yield from (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def _gaps(scores: Tensor, tops: Tensor) -> Tensor:
    return (scores - tops).nan_to_num_(0.0, 0.0, -inf)
