"""Sequential importance sampling on the rules' clauses. Its draws are valid, or have weight 0."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import inf, log
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.estimates.draw_loops import ClauseIndex, Small, are_exclusive, draw_answers
from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.variable_table import VariableTable

_ENTRIES_AT_ONCE = 2**17
_LEAST_LOG_PROPOSAL = -600.0

Job = Callable[[slice, np.random.Generator], list[Tensor]]


class Draws(NamedTuple):
    """On the CPU. `answers` is `[rows, draws, variables]`, and names a leaf for each."""

    answers: Tensor
    log_weights: Tensor

    def log_mean(self) -> Tensor:
        return self.log_weights.logsumexp(1) - log(self.log_weights.shape[1])

    def shares(self) -> Tensor:
        """The weights, scaled to sum to 1 in each row that has any."""
        return self.log_weights.softmax(1).nan_to_num(0.0)

    def effective_count(self) -> Tensor:
        """How many equally weighted draws these are worth."""
        return self.shares().square().sum(1).reciprocal().nan_to_num(posinf=0.0)

    def tally(self, amounts: Tensor, leaves: int) -> Tensor:
        """`[rows, leaves]`: the sum of an amount over the draws that have each leaf."""
        each = amounts[..., None].expand_as(self.answers).flatten(1)
        return amounts.new_zeros(len(amounts), leaves).scatter_add_(
            1, self.answers.flatten(1), each
        )

    def best_by(self, scores: Tensor) -> list[Tensor]:
        """Each row's greatest score, and the answer that has it."""
        greatest, places = scores.max(1)
        return [greatest, self.answers[torch.arange(len(places), device="cpu"), places]]

    def totals(self, by_leaf: Tensor) -> Tensor:
        """`[rows, draws]`: the sum of a number over each draw's leaves."""
        return by_leaf.gather(1, self.answers.flatten(1)).view(self.answers.shape).sum(-1)


class ImportanceSampler:
    """`are_valid` judges the answers that propagation leaves in doubt, over hidden variables."""

    def __init__(
        self, clauses: Clauses, table: VariableTable, are_valid: Callable[[Tensor], Tensor]
    ) -> None:
        self._index = _clause_index(clauses, table)
        self._are_valid = are_valid
        self._variables = len(table.sizes)
        self.work = clauses.variables + len(clauses.literals) // 8
        """In proportion to a draw's time."""

    @cached_property
    def groups(self) -> list[Ints]:
        """Clauses of which exactly one literal holds, in DIMACS numbering."""
        codes = self._index.literals.astype(np.int64)
        clauses = np.split((codes // 2 + 1) * (1 - codes % 2 * 2), self._index.clause_starts[1:-1])
        return [clauses[at] for at in np.flatnonzero(self._index.is_group)]

    def in_batches(self, job: Job, rows: int, count: int, seed: int) -> list[Tensor]:
        """Join a job's results over runs of rows, whose `count` draws each stay in cache.

        Each run has its own generator, so the number of threads changes nothing.
        """
        step = max(_ENTRIES_AT_ONCE // max(count * self._variables, 1), 1)

        def work(start: int) -> list[Tensor]:
            return job(slice(start, start + step), np.random.default_rng([seed, start]))

        starts = range(0, rows, step)
        if (threads := min(torch.get_num_threads(), len(starts))) > 1:
            with ThreadPoolExecutor(threads) as pool:
                results = list(pool.map(work, starts))
        else:
            results = list(map(work, starts))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def draw(
        self,
        log_probs: Tensor,
        log_proposals: Tensor,
        count: int,
        random: np.random.Generator,
        greedy_draws: int = 0,
    ) -> Draws:
        """Both are `[rows, leaves]`. A greedy draw takes the likeliest value at each step."""
        shape = len(log_probs), count
        answers = np.empty((*shape, self._variables), np.int32)
        log_weights, is_checked = np.empty(shape), np.empty(shape, np.bool_)
        # Any proposal keeps the estimate unbiased, as long as it rules nothing out.
        proposals = log_proposals.nan_to_num(0.0).clamp(_LEAST_LOG_PROPOSAL, 0.0).exp()
        weights, odds = (
            np.ascontiguousarray(each.numpy(force=True)) for each in (log_probs, proposals)
        )
        draw_answers(
            self._index, weights, odds, random, greedy_draws, answers, log_weights, is_checked
        )
        draws = Draws(torch.from_numpy(answers).long(), torch.from_numpy(log_weights))
        if not is_checked.all():
            doubtful = torch.from_numpy(~is_checked)
            is_valid = self._are_valid(draws.answers[doubtful])
            draws.log_weights[doubtful] = draws.log_weights[doubtful].masked_fill(~is_valid, -inf)
        return draws


def _clause_index(clauses: Clauses, table: VariableTable) -> ClauseIndex:
    codes, lengths = _codes(clauses.literals), np.diff(clauses.starts)
    firsts = clauses.starts[:-1]
    one, other = codes[firsts[lengths == 2]], codes[firsts[lengths == 2] + 1]
    is_long = lengths > 2
    literals = codes[is_long.repeat(lengths)]
    owners = np.arange(is_long.sum()).repeat(lengths[is_long])
    leaf_literals = _codes(table.leaf_literals)
    index = ClauseIndex(
        codes[firsts[lengths == 1]],
        *_lists(np.append(one, other) ^ 1, np.append(other, one), 2 * clauses.variables),
        *_lists(owners, literals, int(is_long.sum())),
        *_lists(literals ^ 1, owners, 2 * clauses.variables),
        np.zeros(is_long.sum(), np.bool_),
        np.append(0, np.cumsum(table.sizes)).astype(np.int32),
        leaf_literals,
    )
    is_on_leaves = np.ones_like(index.is_group)
    is_on_leaves[owners[~np.isin(literals, leaf_literals)]] = False
    # A long clause on a single variable can only name values of a choice.
    variables = table.column_variables[np.minimum(literals // 2, len(table.column_variables) - 1)]
    is_choice = is_on_leaves.copy()
    is_choice[owners[variables != variables[index.clause_starts[:-1]][owners]]] = False
    is_choice &= clauses.owners[is_long] == STRUCTURAL
    is_choice[owners[~table.one_hot[variables]]] = False
    others = np.flatnonzero(is_on_leaves & ~is_choice).astype(np.int32)
    is_choice[others] = are_exclusive(index, others)
    return index._replace(is_group=is_choice)


def _codes(literals: Ints) -> Small:
    return np.asarray(2 * (np.abs(literals) - 1) + (literals < 0), np.int32)


def _lists(keys: Ints | Small, values: Ints | Small, count: int) -> tuple[Small, Small]:
    """The starts of each key's values, and those values."""
    starts = np.append(0, np.cumsum(np.bincount(keys, minlength=count)))
    return starts.astype(np.int32), values[np.argsort(keys, kind="stable")].astype(np.int32)
