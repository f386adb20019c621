"""Valid answers from split rules: any, a random one, and the best."""

from __future__ import annotations

import time
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.estimates.draw_loops import MASKED
from kcompile_runtime.estimates.estimator import Estimator, Settings
from kcompile_runtime.solvers import clause_queries
from kcompile_runtime.solvers.sat import Undecided

_DRAWS_FOR_A_SAMPLE = 64
_DRAWS_FOR_A_START = 16
_SHARPNESSES = (1.0, 2.0, 4.0)
# Against the value that a circuit drew, the others matter only once propagation rules it out.
_LOG_ODDS_OF_A_HINT = 50.0


class ValidAnswers:
    """Logits are float64, without NaN. An answer names a leaf for each variable, on the CPU.

    Each method first gives whether each row has any valid answer.
    """

    def __init__(self, estimator: Estimator, settings: Settings) -> None:
        self._estimator, self._settings = estimator, settings
        self._scope, self._sampler = estimator.scope, estimator.sampler

    def likely(
        self, logits: Tensor, beliefs: Tensor, *, must_decide: bool
    ) -> tuple[Tensor, Tensor]:
        """One quick answer. Unless it `must_decide`, a row that is hard to refute passes."""
        log_probs, proposals = (self._scope.leaves(each).cpu() for each in (logits, beliefs))
        return self._following(log_probs, proposals, np.random.default_rng(0), must_decide)

    def sample(self, logits: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """One of several draws, picked by weight; or else a circuit's draw, mended for the rest."""
        estimator, scope = self._estimator, self._scope
        settled, random = estimator.settle(logits, self._settings), np.random.default_rng(seed)
        log_probs, proposals = estimator.proposals(logits, settled)
        if estimator.uses_draws:
            count = self._settings.scaled(_DRAWS_FOR_A_SAMPLE)

            def pick(rows: slice, random: np.random.Generator) -> list[Tensor]:
                draws = self._sampler.draw(log_probs[rows], proposals[rows], count, random)
                noise = torch.from_numpy(random.gumbel(size=draws.log_weights.shape))
                return draws.best_by(draws.log_weights + noise)

            found, answers = self._sampler.in_batches(pick, len(logits), count, seed)
            return self._completed(found > -inf, answers, log_probs, proposals, random)
        factor, kernel = estimator.messages.factors[-1], self._settings.kernel
        one_hot = factor.run(kernel, Task.SAMPLE, settled.cavities[-1], seed=seed)[1]
        drawn = settled.beliefs.clone()
        drawn[:, factor.columns] = factor.scope.certain(one_hot, settled.cavities[-1])
        proposals = scope.leaves(settled.beliefs).cpu()
        is_drawn = scope.leaves(drawn).cpu() == 0
        is_drawn[:, np.flatnonzero(~factor.is_mentioned[scope.leaf_owners])] = True
        hinted = torch.where(
            is_drawn, proposals.clamp(min=-_LOG_ODDS_OF_A_HINT / 2), proposals - _LOG_ODDS_OF_A_HINT
        )
        return self._following(log_probs, hinted, random, greedy_draws=0)

    def best(self, logits: Tensor, seconds: float) -> tuple[Tensor, Tensor, Tensor]:
        """Also whether each answer is proven best, within the `seconds` for each row."""
        scope = self._scope
        log_probs = scope.leaves(logits).cpu()
        gaps = scope.gaps(logits).cpu()
        answers = scope.heaviest(gaps)
        is_possible = (gaps.gather(1, answers) == 0).all(1)
        is_proven = ~is_possible | self._estimator.are_valid(answers)
        rows = (~is_proven).nonzero()[:, 0]
        if not len(rows):
            return is_possible, answers, is_proven
        began = time.monotonic()
        scores, starts = self._starts(logits[rows], log_probs[rows], gaps[rows])
        seconds -= (time.monotonic() - began) / len(rows)
        for row, score, start in zip(rows.tolist(), scores.tolist(), starts, strict=True):
            # No better answer has a value that costs more than the whole start, less its rounding.
            weights = gaps[row].masked_fill(gaps[row] < score * (1 + 1e-9), -inf)
            try:
                positions = clause_queries.most_probable(
                    self._estimator.compiled, weights.numpy(), seconds, self._sampler.groups
                )
                is_proven[row] = True
            except clause_queries.Unproven as stopped:
                positions = stopped.positions
            if positions is not None:
                found = torch.from_numpy(positions + scope.first_leaves)
                answers[row] = found if is_proven[row] or gaps[row, found].sum() >= score else start
            elif score > -inf:
                answers[row] = start
            elif is_proven[row]:
                is_possible[row] = False
            else:
                own = log_probs[row : row + 1]
                is_possible[row], answers[row] = (
                    each[0] for each in self._following(own, own, np.random.default_rng(0))
                )
        return is_possible, answers, is_proven

    def support(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Logits that leave exactly the values that some valid answer has."""
        scope = self._scope
        beliefs = scope.leaves(self._estimator.settle(logits, self._settings).beliefs)
        is_open = (scope.leaves(logits) > -inf) & (beliefs > -inf)
        is_seen = torch.zeros_like(is_open)
        for row in range(len(logits)):
            is_seen[row] = torch.from_numpy(
                clause_queries.attained_leaves(self._estimator.compiled, is_open[row].numpy())
            )
        return is_seen.any(1), scope.from_leaves(is_seen.double().log())

    def _starts(self, logits: Tensor, log_probs: Tensor, gaps: Tensor) -> list[Tensor]:
        """Each row's best score and answer among draws from ever sharper estimates."""
        estimator = self._estimator
        count = self._settings.scaled(_DRAWS_FOR_A_START) if estimator.uses_draws else 1
        is_given = torch.as_tensor(
            self._scope.is_observed.repeat(self._scope.widths), device=logits.device
        )
        scores = log_probs.new_full((len(logits),), -inf)
        answers = self._scope.heaviest(gaps)
        for sharpness in _SHARPNESSES if estimator.uses_draws else _SHARPNESSES[:1]:
            sharp = torch.where(is_given, logits, logits * sharpness)
            proposals = self._scope.leaves(estimator.settle(sharp, self._settings).beliefs).cpu()

            def search(
                rows: slice, random: np.random.Generator, by: Tensor = proposals
            ) -> list[Tensor]:
                draws = self._sampler.draw(log_probs[rows], by[rows], count, random, greedy_draws=1)
                return draws.best_by(
                    draws.totals(gaps[rows]).masked_fill(draws.log_weights == -inf, -inf)
                )

            new_scores, new_answers = self._sampler.in_batches(search, len(logits), count, 0)
            answers = torch.where((new_scores > scores)[:, None], new_answers, answers)
            scores = scores.maximum(new_scores)
        return [scores, answers]

    def _following(
        self,
        log_probs: Tensor,
        proposals: Tensor,
        random: np.random.Generator,
        must_decide: bool = True,
        greedy_draws: int = 1,
    ) -> tuple[Tensor, Tensor]:
        draws = self._sampler.draw(log_probs, proposals, 1, random, greedy_draws)
        is_found, answers = draws.log_weights[:, 0] > -inf, draws.answers[:, 0]
        return self._completed(is_found, answers, log_probs, proposals, random, must_decide)

    def _completed(
        self,
        is_found: Tensor,
        answers: Tensor,
        log_probs: Tensor,
        proposals: Tensor,
        random: np.random.Generator,
        must_decide: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Where the draws met dead ends, a SAT solver searches, starting from random values."""
        scope = self._scope
        for row in (~is_found).nonzero()[:, 0].tolist():
            noisy = proposals[row].nan_to_num(0.0) + torch.from_numpy(
                random.gumbel(size=log_probs.shape[1])
            )
            preferred = scope.heaviest(noisy[None])[0].numpy()
            search = partial(
                clause_queries.some_answer,
                self._estimator.compiled,
                preferred=preferred,
                is_patient=must_decide,
            )
            is_unmasked, is_allowed = (log_probs[row].numpy() > floor for floor in (MASKED, -inf))
            try:
                positions = search(is_unmasked)
                if positions is None and (is_allowed != is_unmasked).any():
                    positions = search(is_allowed)
            except Undecided:
                positions = preferred - scope.first_leaves
            if positions is not None:
                is_found[row], answers[row] = True, torch.from_numpy(positions + scope.first_leaves)
        return is_found, answers
