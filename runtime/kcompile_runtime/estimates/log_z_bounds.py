"""Bounds on log Z that hold whatever the estimates do.

Above: each circuit allows all that the rules do, and Hölder's inequality joins them. Below: a *box*
keeps some values of each variable. If the largest circuit's answers in it are all valid, their
weight is a part of Z.
"""

from __future__ import annotations

from functools import cached_property
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.estimates.estimator import Estimator, Settings
from kcompile_runtime.estimates.messages import CircuitFactor
from kcompile_runtime.estimates.scope import Flags
from kcompile_runtime.estimates.valid_answers import ValidAnswers
from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses
from kcompile_runtime.ir.symbols import Ints

_MATCHING_ROUNDS = 10


class LogZBounds:
    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._scope = estimator, estimator.scope

    @property
    def _factors(self) -> list[CircuitFactor]:
        return self._estimator.messages.factors

    def of(self, logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        """For float64 logits on the CPU, with each indicator as a bool."""
        leaves, beliefs = (
            self._scope.leaves(logits),
            self._estimator.settle(logits, settings).beliefs,
        )
        answers = ValidAnswers(self._estimator, settings)
        is_possible, answer = answers.likely(logits, beliefs, must_decide=True)
        is_in_box = self._box(answer, self._scope.leaves(beliefs))
        lower = self._log_z(self._factors[-1], leaves.masked_fill(~is_in_box, -inf), settings)
        upper = self._upper(leaves, settings).maximum(lower)
        return lower.masked_fill(~is_possible, -inf), upper.masked_fill(~is_possible, -inf)

    def _log_z(self, factor: CircuitFactor, leaves: Tensor, settings: Settings) -> Tensor:
        """The weight of one circuit's answers, from any log-weights of all the leaves."""
        logits = self._scope.from_leaves(leaves)[:, factor.columns]
        return factor.log_prob(settings.kernel, logits) + self._scope.log_masses(leaves).sum(1)

    def _upper(self, leaves: Tensor, settings: Settings) -> Tensor:
        """log Z is at most the mean of the circuits' own, at log-weights whose mean is `leaves`.

        That is least where their marginals agree, so each round shifts them that way.
        """
        scope, factors = self._scope, self._factors
        tilted = [leaves] * len(factors)
        least = torch.stack([self._log_z(factor, leaves, settings) for factor in factors]).amin(0)
        for _ in range(settings.scaled(_MATCHING_ROUNDS)):
            beliefs = []
            for factor, own in zip(factors, tilted, strict=True):
                logits = scope.from_leaves(own)
                scores = logits[:, factor.columns]
                logits[:, factor.columns] = factor.run(
                    settings.kernel, Task.MARGINAL_LOGITS, scores
                )[1]
                # Huge shifts would round, and then their mean would not be 0.
                beliefs.append(scope.leaves(logits).clamp(min=-50.0))
            mean = torch.stack(beliefs).mean(0)
            is_given = scope.is_observed[scope.leaf_owners]
            shifts = [(mean - own).masked_fill(torch.from_numpy(is_given), 0.0) for own in beliefs]
            tilted = [own + shift for own, shift in zip(tilted, shifts, strict=True)]
            each = [self._log_z(*pair, settings) for pair in zip(factors, tilted, strict=True)]
            least = least.fmin(torch.stack(each).mean(0))
        return least

    def _box(self, answer: Tensor, beliefs: Tensor) -> Tensor:
        """`[rows, leaves]`: a box around a valid answer, in which the other circuits hold."""
        scope = self._scope
        is_taken = torch.zeros_like(beliefs, dtype=torch.bool).scatter_(1, answer, True)
        if (cut := self._cut) is None:
            is_read = np.any([factor.is_mentioned for factor in self._factors[:-1]], axis=0)
            return is_taken | torch.from_numpy(
                ~(is_read & np.ones_like(scope.is_observed))[scope.leaf_owners]
            )
        # Each clause of the cut keeps the likeliest of its literals that the answer makes true.
        clause_of, leaf_of, is_positive = map(torch.from_numpy, cut)
        chances = torch.where(is_positive, beliefs[:, leaf_of].exp(), -beliefs[:, leaf_of].expm1())
        chances = chances.nan_to_num(0.0).masked_fill(is_taken[:, leaf_of] != is_positive, -1.0)
        ranks = chances.argsort(dim=1, stable=True).argsort(1)
        tops = torch.zeros_like(ranks).scatter_reduce(1, clause_of.expand_as(ranks), ranks, "amax")
        is_kept = ranks == tops[:, clause_of]
        owners = torch.from_numpy(scope.leaf_owners)
        fixed = torch.zeros_like(answer).index_add(
            1, owners[leaf_of], (is_kept & is_positive).long()
        )
        denied = torch.zeros_like(is_taken, dtype=torch.int64)
        denied = denied.index_add(1, leaf_of, (is_kept & ~is_positive).long())
        return is_taken | ((fixed[:, owners] == 0) & (denied == 0))

    @cached_property
    def _cut(self) -> tuple[Ints, Ints, Flags] | None:
        """The clauses that the largest circuit does not imply; None if any reads an auxiliary.

        For each of their literals: its clause, a leaf, and whether it asserts or denies that leaf.
        """
        compiled, scope = self._estimator.compiled, self._scope
        clauses: Clauses | None = compiled.clauses
        assert clauses is not None
        leaves = np.flatnonzero(compiled.table.leaf_literals > 0)
        lengths = np.diff(clauses.starts)
        is_rule = clauses.owners != STRUCTURAL
        literals = clauses.literals[is_rule.repeat(lengths)]
        # An indicator's definition has no hard rule as its owner.
        if len(compiled.indicator_rules) or np.abs(literals).max(initial=0) > len(leaves):
            return None
        clause_of = np.arange(is_rule.sum()).repeat(lengths[is_rule])
        leaf_of, is_positive = leaves[np.abs(literals) - 1], literals > 0
        circuit, owners = self._factors[-1].circuit, scope.leaf_owners[leaf_of]
        is_cut = _can_break(
            clause_of,
            leaf_of,
            is_positive,
            scope.first_leaves[owners],
            scope.sizes[owners],
            circuit.leaves,
            circuit.is_or,
            circuit.starts,
            circuit.children,
        )[clause_of]
        clause_of = np.unique(clause_of[is_cut], return_inverse=True)[1]
        return clause_of, leaf_of[is_cut], is_positive[is_cut]


@jit
def _can_break(
    clause_of: Ints,
    leaf_of: Ints,
    is_positive: Flags,
    first_leaves: Ints,
    sizes: Ints,
    leaves: int,
    is_or: Flags,
    starts: Ints,
    children: Ints,
) -> Flags:
    """For each clause, whether the circuit can hold while it fails. A word holds 64 clauses."""
    found = np.zeros(len(clause_of), np.bool_)
    nodes: NDArray[np.int64] = np.empty(leaves + len(is_or), np.int64)
    at = 0
    while at < len(clause_of):
        first = clause_of[at]
        nodes[:leaves] = -1
        while at < len(clause_of) and clause_of[at] < first + 64:
            for leaf in range(first_leaves[at], first_leaves[at] + sizes[at]):
                if (leaf == leaf_of[at]) == is_positive[at]:
                    nodes[leaf] &= ~(1 << (clause_of[at] - first))
            at += 1
        for gate in range(len(is_or)):
            word = 0 if is_or[gate] else -1
            for child in children[starts[gate] : starts[gate + 1]]:
                word = word | nodes[child] if is_or[gate] else word & nodes[child]
            nodes[leaves + gate] = word
        for clause in range(first, clause_of[at - 1] + 1):
            found[clause] = (nodes[-1] >> (clause - first)) & 1
    return found
