"""The likelihood of a target under the distribution that the rules leave."""

from __future__ import annotations

from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.decoding import name_row, refusing_rules, with_givens
from kcompile_runtime.errors import InputError
from kcompile_runtime.files import FilePath
from kcompile_runtime.ir.circuit import Circuit
from kcompile_runtime.kernels.evaluator import Evaluator, evaluator_of
from kcompile_runtime.kernels.interface import Task
from kcompile_runtime.kernels.operators import Call, row_values
from kcompile_runtime.kernels.plan import Run, Source
from kcompile_runtime.losses.base import CircuitLoss
from kcompile_runtime.rules import Rules
from kcompile_runtime.scores import Scores
from kcompile_runtime.tensors import Given, Tensors, can_inspect, require


class ConstrainedNLLLoss(CircuitLoss):
    """-log P(target | the rules hold) = -log [P(target) P(rules | target) / P(rules)].

    Entries of -100 in the target are unknown, and are summed over.
    """

    def __init__(
        self,
        rules: Rules | FilePath,
        reduction: str = "mean",
        inputs: str = "logits",
        zero_infinity: bool = False,
        partial: bool = False,
    ) -> None:
        super().__init__(rules, reduction, inputs, zero_infinity, partial)
        self._agreement = _agreement(self.rules.evaluators[0].runs)

    def forward(self, x: Tensors, target: Tensors, given: Given = None) -> Tensor:
        rules, inputs = self.rules, self.inputs
        scores = rules.read(x, given, inputs)
        matrix = scores.matrix
        positions, shape = rules.matrix.targets(target)
        if shape != scores.shape:
            raise InputError(
                f"the target has batch shape {list(shape)}, and the predictions {list(scores.shape)}"
            )
        positions = positions.to(matrix.device)
        observed = rules.matrix.observe(matrix, positions, inputs)
        after = rules.log_weight(observed, inputs)
        before = rules.log_weight(matrix, inputs)
        paired = torch.cat([matrix[:, : rules.matrix.count], (positions + 1).to(matrix.dtype)], 1)
        likelihood = row_values(Call(self._agreement, rules.kernel, inputs), Task.LOG_PROB, paired)
        self._check_targets(scores, positions, before, after)
        joint = likelihood + after
        impossible = joint == -inf
        return self.finish((before - joint).masked_fill(impossible, inf), scores)

    def _check_targets(
        self, scores: Scores, positions: Tensor, before: Tensor, after: Tensor
    ) -> None:
        """Refuse a target that breaks a hard rule, unless the givens alone break one."""
        rules, columns = self.rules, self.rules.matrix
        if not can_inspect(after):
            logits = columns.as_logits(scores.matrix.detach(), self.inputs)
            at_fault = (after == -inf) & (before > -inf) & logits.isfinite().all(1)
            require(~at_fault, after, "a target breaks a hard rule")
            return
        rows = (after == -inf).nonzero()[:, 0]
        if not len(rows):
            return
        neutral = scores.matrix.detach()[rows]
        neutral[:, : columns.count] = 0
        labelled = columns.observe(neutral, positions[rows], "logits")
        free, bound = (rules.log_weight(it, "logits") > -inf for it in (neutral, labelled))
        for row in rows[free & ~bound][:1].tolist():
            known = np.pad(positions[row].numpy(), (0, columns.given_count))
            broken = refusing_rules(rules.compiled, with_givens(known, scores, row, columns))
            raise InputError(f"the target of {name_row(row, scores.shape)} breaks {broken}")


def _agreement(runs: tuple[Run, ...]) -> Evaluator:
    """A circuit for P(target), which so gets the kernels' care for extreme predictions.

    Each output has an observed twin, whose value is 0 for unknown or else one more than its own.
    """
    outputs = tuple(run for run in runs if run.source in (Source.BOOL, Source.CHOICE))
    twins = tuple(Run(Source.OBSERVED, run.size + 1, run.variables) for run in outputs)
    sizes = np.array([run.size for run in outputs], np.int64).repeat(
        [it.variables for it in outputs]
    )
    leaves, variables = np.arange(sizes.sum()), np.arange(len(sizes))
    firsts = np.cumsum(sizes) - sizes
    twin_leaves = len(leaves) + leaves + np.repeat(variables, sizes) + 1
    first_gate = 2 * len(leaves) + len(variables)
    matches = np.stack([leaves, twin_leaves], 1).ravel()
    options = np.insert(first_gate + leaves, firsts, len(leaves) + firsts + variables)
    everything = first_gate + len(leaves) + variables
    arities = np.concatenate([[0], np.full(len(leaves), 2), sizes + 1, [len(variables)]])
    circuit = Circuit(
        np.concatenate([sizes, sizes + 1]),
        np.repeat([False, True, False], [len(leaves), len(variables), 1]),
        np.cumsum(arities),
        np.concatenate([matches, options, everything]),
    )
    return evaluator_of(circuit, outputs + twins)
