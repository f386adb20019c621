"""Each query on a chain, from the values' scores to the result and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kcompile_runtime.automata.chain import Floats
from kcompile_runtime.automata.exact_sweep import (
    ExactRun,
    as_float,
    exact_arcs,
    exact_gaps,
    exact_run,
    fixed,
    log_sum,
)
from kcompile_runtime.automata.pooling import Pooled, Pools
from kcompile_runtime.automata.reverse_chain import ReverseChain, reverse_chain
from kcompile_runtime.automata.trellis import PlacedChain, Problem, Trellis
from kcompile_runtime.circuit.interface import Task

_FLOOR = 1e-200
"""What underflows beside a sum above this is too small to show in a loss, or in float32."""
_LARGEST_LOG = 2.0**22
"""Up to here a logarithm rounds by 1e-9. A row that passes it runs again in integers."""
_OVERFLOWING = 1e290
_FIRST_LESS_SECOND = np.array([[1.0], [-1.0]])
_SECOND_LESS_FIRST = -_FIRST_LESS_SECOND


class Backend(NamedTuple):
    """A chain on a device, with the sweep that runs there."""

    placed: PlacedChain
    pools: Pools | None
    sweep: Callable[[Problem], Trellis]


class _ExactRow(NamedTuple):
    runs: list[ExactRun]
    value: float
    softmax: Floats


class Inference:
    """Sweeps along the rows. Only a likelihood has a `target`.

    `values` is each row's log-probability: of the target if there is one, else of the rules.
    """

    def __init__(
        self,
        backend: Backend,
        task: Task,
        scores: Tensor,
        lengths: Tensor,
        target: Tensor | None,
        parameters: Floats | None,
    ) -> None:
        self._backend, self._task, self._scores, self._target = backend, task, scores, target
        placed, pools, maximise = backend.placed, backend.pools, task is Task.PREDICT
        self._parameters = parameters
        self._pooled = pools and Pooled(pools, scores, lengths, maximise)
        if pools and self._pooled:
            scores = self._pooled.letter_scores()
            if target is not None:
                target = pools.letters[target.clamp(min=0)].masked_fill_(target < 0, -1)
        floor = inf if task is Task.MARGINALS and self._scores.dtype is torch.float64 else _FLOOR
        arcs = placed.chain.weighed(parameters)
        self.problem = Problem(placed, arcs, scores, lengths, target, floor, maximise)
        self.trellis = backend.sweep(self.problem)
        self._exact: dict[int, _ExactRow] = {}
        shifts = sum(map(abs, arcs.shifts))
        self._is_ordinary = self.trellis.totals.min() > -_LARGEST_LOG and shifts < _LARGEST_LOG
        self.values = self._values()

    @property
    def has_exact_rows(self) -> bool:
        return bool(self._exact)

    def result(self) -> Tensor:
        if self._task is Task.MARGINALS:
            return self._marginals()
        if self._task is Task.ENTROPY:
            return self._entropy()
        values = self.values
        if self._task is Task.STRICT_LIKELIHOOD and (values == -inf).any():
            scores, lengths = torch.zeros_like(self._scores), self.problem.lengths
            neutral = Inference(self._backend, Task.LIKELIHOOD, scores, lengths, self._target, None)
            is_refused = (neutral.values == -inf) & (neutral.trellis.totals[0] > -inf)
            values = np.where(is_refused, inf, values)
        return self._on_device(values.copy())

    def gradients(
        self, upstream: Tensor | Floats, wants_tables: bool
    ) -> tuple[Tensor, Floats | None]:
        """Those of `upstream · result()`, by the scores and by the parameters."""
        flows: Floats | None
        if self._task is Task.MARGINALS:
            by_score, flows = self._covariance(self._on_device(upstream).double())
        elif self._task is Task.ENTROPY:
            surprise = self._on_device(upstream).double()
            by_score, flows = self._covariance(
                self._surprises() * surprise[:, None, None], surprise
            )
        else:
            by_row = upstream.numpy(force=True) if isinstance(upstream, Tensor) else upstream
            signs = _FIRST_LESS_SECOND if self._target is None else _SECOND_LESS_FIRST
            by_score, flows = self._expectations(signs * by_row, wants_tables)
        if flows is None or self._parameters is None or not wants_tables:
            return by_score, None
        return by_score, self._backend.placed.chain.parameter_gradient(flows, len(self._parameters))

    def descend(self, uniforms: Tensor | None) -> Tensor:
        """The best values, or drawn ones for uniform numbers `[2, draws, rows, positions]`."""
        uniforms = None if uniforms is None else uniforms.to(self._scores.device)
        letters = self.trellis.descend(None if uniforms is None else uniforms[0])
        for row, exact in self._exact.items():
            draws = torch.zeros_like(letters).double() if uniforms is None else uniforms[0]
            letters[:, row] = exact.runs[0].reverse.descend(draws[:, row])
        if not self._pooled:
            return letters
        return self._pooled.values_of(letters, None if uniforms is None else uniforms[1])

    def _values(self) -> Floats:
        if self._is_ordinary:
            values = self._differences()
        else:
            with np.errstate(invalid="ignore", over="ignore"):
                values = self._differences()
                self._mend(values)
        if self._pooled and self._target is not None:
            shares = self._pooled.log_share(self._target.clamp(min=0)).where(self._target >= 0, 0.0)
            values += shares.sum(1).numpy(force=True)
        return values

    def _differences(self) -> Floats:
        totals, lengths = self.trellis.totals, self.trellis.lengths
        inner, first, last = self.problem.arcs.shifts
        values: Floats = totals[0] - totals[1] if self._target is None else totals[1] - totals[0]
        if self._target is None and self._parameters is not None:
            values += np.where(lengths, inner * (lengths - 1) + first + last, 0.0)
        return values

    def _mend(self, values: Floats) -> None:
        """Mark the rows that are impossible or hold NaN, and redo those with huge logarithms."""
        totals, has_letters = self.trellis.totals, self.trellis.lengths > 0
        values[totals[0] == -inf] = -inf
        shifts = sum(map(abs, self.problem.arcs.shifts))
        if np.isnan(shifts):
            values[has_letters] = nan
            return
        is_wide = (totals.min(0) < -_LARGEST_LOG) | (shifts > _LARGEST_LOG)
        for row in np.flatnonzero(is_wide & has_letters & ~np.isnan(totals[0])).tolist():
            if totals[:, row].min() > -inf or self._may_overflow(row):
                self._exact[row] = self._exact_row(row)
                values[row] = self._exact[row].value

    def _may_overflow(self, row: int) -> bool:
        """Whether a total of -inf may be a sum of finite scores."""
        numbers = [self._scores[row, : self.trellis.lengths[row]]]
        numbers += [] if self._parameters is None else [torch.from_numpy(self._parameters)]
        sizes = (each.nan_to_num(0.0, 0.0, 0.0).abs().max() for each in numbers)
        return any(float(size) > _OVERFLOWING for size in sizes)

    def _exact_row(self, row: int) -> _ExactRow:
        problem, placed = self.problem, self._backend.placed

        def of_row(tensor: Tensor) -> Floats:
            return tensor[row, : self.trellis.lengths[row]].numpy(force=True)

        gaps = exact_gaps(of_row(self._pooled.tops if self._pooled else self._scores).astype(float))
        if self._pooled:
            gaps += fixed(of_row(self._pooled.spreads))
        logs = exact_arcs(placed.chain, self._parameters)
        targets = [None] if problem.target is None else [None, of_row(problem.target).astype(int)]
        runs = [exact_run(placed, logs, gaps, target, problem.maximise) for target in targets]
        masses, softmax = log_sum(gaps.T)
        part, whole = runs[-1].total, masses.sum() if len(runs) == 1 else runs[0].total
        value = -inf if part is None or whole is None else as_float(part - whole)
        return _ExactRow(runs, value, softmax.T)

    @cached_property
    def is_possible(self) -> Floats:
        """1 for a row that has a path, NaN for one that holds NaN, and otherwise 0."""
        possible = np.where(np.isnan(self.values), nan, self.values > -inf)
        for row, exact in self._exact.items():
            # Its value may have overflowed.
            possible[row] = possible[row] or (
                exact.value == -inf and exact.runs[-1].total is not None
            )
        return possible

    def _expectations(self, weights: Floats, wants_flows: bool) -> tuple[Tensor, Floats | None]:
        """The gradients of `weights · totals`: sums of the two runs' expected counts."""
        ordinary = weights
        if self._pooled or not self._is_ordinary:
            weights = np.where(self.is_possible == 0, 0.0, weights * self.is_possible)
            ordinary = weights.copy()
            ordinary[:, list(self._exact)] = 0.0
        by_letter, flows = self.trellis.gradients(ordinary, wants_flows)
        for row, exact in self._exact.items():
            counts = [run.reverse.expectation((1, *by_letter.shape[1:])) for run in exact.runs]
            total = torch.stack(
                [float(weights[k, row]) * each[0][0] for k, each in enumerate(counts)]
            ).sum(0)
            if len(counts) == 1:
                total[: len(exact.softmax)] += self._on_device(weights[1, row] * exact.softmax)
            by_letter[row] = total
            if flows is not None:
                flows += sum(
                    weights[k, row] * counts[k][1].numpy(force=True) for k in range(len(counts))
                )
        if not self._pooled:
            return by_letter, flows
        if self._target is None or self.problem.target is None:
            return self._pooled.shared_out(by_letter), flows
        # A known value takes all of the second run's share of its letter.
        known = (self._on_device(weights[1])[:, None] * (self._target >= 0))[..., None]
        by_letter.scatter_add_(2, self.problem.target.clamp(min=0)[..., None], -known)
        by_value = self._pooled.shared_out(by_letter)
        return by_value.scatter_add_(
            2, self._target.clamp(min=0)[..., None], known.to(by_value)
        ), flows

    def _marginals(self) -> Tensor:
        weights = np.zeros((2, len(self.values)))
        weights[0] = 1.0
        return self._expectations(weights, wants_flows=False)[0]

    def _reverse_chains(self) -> Iterator[tuple[slice, ReverseChain]]:
        """The posterior, with the rows that each part is for."""
        is_kept = self.is_possible == 1
        is_kept[list(self._exact)] = False
        alphas = self.trellis.alphas()
        yield slice(None), reverse_chain(self.problem, alphas, self._on_device(is_kept))
        for row, exact in self._exact.items():
            yield slice(row, row + 1), exact.runs[0].reverse

    def _shares(self, pooled: Pooled) -> Tensor:
        """Each value's probability given its letter."""
        return pooled.shared_out(torch.ones_like(pooled.tops)).double().nan_to_num_(0.0)

    def _by_letter(self, by_value: Tensor) -> Tensor:
        """Each letter's mean over its values."""
        if not (self._pooled and self._backend.pools):
            return by_value
        weighted = self._shares(self._pooled) * by_value
        return torch.zeros_like(self._pooled.tops).index_add_(
            2, self._backend.pools.letters, weighted
        )

    def _surprises(self) -> Tensor:
        """-log P(value | its letter), or 0 where that probability is."""
        if not self._pooled:
            return torch.zeros_like(self._scores, dtype=torch.float64)
        return -self._shares(self._pooled).log_().nan_to_num_(neginf=0.0)

    def _entropy(self) -> Tensor:
        direction, entropy = (
            self._by_letter(self._surprises()),
            self._on_device(0 * self.is_possible),
        )
        for rows, reverse in self._reverse_chains():
            entropy[rows] += reverse.mean(direction[rows], torch.ones_like(entropy[rows]))
        return entropy

    def _covariance(
        self, direction: Tensor, surprise: Tensor | None = None
    ) -> tuple[Tensor, Floats]:
        positions = torch.arange(direction.shape[1], device=direction.device)
        direction = direction.where((positions < self.problem.lengths[:, None])[..., None], 0.0)
        means = self._by_letter(direction)
        by_letter, flows = torch.zeros_like(means), np.zeros_like(self.problem.arcs.logs)
        for rows, reverse in self._reverse_chains():
            part = reverse.covariance(means[rows], None if surprise is None else surprise[rows])
            by_letter[rows] += part[0]
            flows += part[1].numpy(force=True)
        if self._pooled and self._backend.pools:
            letters = self._backend.pools.letters
            within = self._marginals() * (direction - means[..., letters])
            by_letter = by_letter[..., letters] * self._shares(self._pooled) + within
        by_letter += self._on_device(0 * self.is_possible)[:, None, None]
        return by_letter.to(self._scores.dtype), flows

    def _on_device(self, array: Tensor | NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=self._scores.device)
