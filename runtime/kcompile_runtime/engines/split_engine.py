"""Answers from rules that were split over several circuits, of which none holds them all."""

from __future__ import annotations

from functools import reduce
from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import AS_COMPUTED, Outcome, Task
from kcompile_runtime.circuit.plan import Run, Source
from kcompile_runtime.circuit.steps import row_values
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.errors import UnsupportedError, check_number
from kcompile_runtime.inputs.scores import Scores


class SplitEngine(Engine):
    """log Z is replaced by the sum of the circuits' own, and a MaxSAT solver predicts."""

    tasks = frozenset({Task.LOG_PROB, Task.PREDICT})

    def refusal(self, user: str) -> UnsupportedError:
        return UnsupportedError(
            f"{user} needs one exact circuit, and these rules were split",
            hint="compile without --split; SemanticLoss and predict work on split rules",
        )

    def row_values(
        self,
        task: Task,
        scores: Scores,
        target: Tensor | None = None,
        outcome: Outcome = AS_COMPUTED,
    ) -> Tensor:
        if task is not Task.LOG_PROB:
            raise self.refusal(task)
        calls = [self._call(scores.inputs, circuit) for circuit in range(len(self.evaluators))]
        total = reduce(torch.add, [row_values(call, task, scores.matrix) for call in calls])
        if self.columns.indicator_count:
            # Each circuit adds the size of a negative weight, whether it has the rule or not.
            # Only the one that has it gives a gradient, so taking the rest back must give none.
            weights = self.columns.of_indicators(scores.matrix.detach()).to(total)
            total = total + (len(calls) - 1) * weights.clamp(max=0).sum(1)
        return outcome.of(total.masked_fill(total == -inf, -inf))  # No gradient there.

    def predict(self, logits: Tensor, timeout: float) -> tuple[Tensor, Tensor]:
        # scipy's solvers take long to import.
        from kcompile_runtime.solvers.clause_queries import most_probable

        seconds = inf if timeout == inf else check_number("timeout", timeout, above=True)
        rows, variables = len(logits), len(self.compiled.sizes)
        values = torch.zeros(rows, dtype=torch.float64, device="cpu")
        positions = torch.zeros(rows, variables, dtype=torch.int64, device="cpu")
        log_weights = _leaf_log_weights(logits.detach().cpu().double(), self.evaluators[0].runs)
        for row, weights in enumerate(log_weights.numpy()):
            if np.isnan(weights).any():
                values[row] = torch.nan
            elif (best := most_probable(self.compiled, weights, seconds)) is None:
                values[row] = -inf
            else:
                positions[row, : len(best)] = torch.as_tensor(best, device="cpu")
        one_hot = positions[:, self.columns.variables.cpu()] == self.columns.values.cpu()
        return values, one_hot.to(logits)


def _leaf_log_weights(logits: Tensor, runs: tuple[Run, ...]) -> Tensor:
    """Each leaf's log-weight, with 0 for each variable's best value."""
    leaves = [logits[:, :0]]
    parts = logits.split([run.variables * run.width for run in runs], 1)
    for run, part in zip(runs, parts, strict=True):
        part = part.unflatten(1, (run.variables, run.width))
        if run.source is Source.OBSERVED:
            part = (part == torch.arange(run.size, device=part.device)).to(part).log()
        elif run.source is not Source.CHOICE:
            part = torch.cat([torch.zeros_like(part), part], -1)
        top = part.amax(-1, keepdim=True)
        gaps = torch.where(part == top, 0.0, part - top)
        leaves.append(gaps.masked_fill(top == -inf, -inf).flatten(1))
    return torch.cat(leaves, 1)
