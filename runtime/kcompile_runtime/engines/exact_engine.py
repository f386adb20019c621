"""Exact answers from the one circuit that holds all the rules."""

from __future__ import annotations

from torch import Tensor

from kcompile_runtime.circuit.interface import AS_COMPUTED, Outcome, Task
from kcompile_runtime.circuit.operators import run
from kcompile_runtime.circuit.rank_operator import rank
from kcompile_runtime.circuit.steps import Step, make_step, make_step_in_place, row_values
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.scores import Scores


class ExactEngine(Engine):
    """Every task is one call of a kernel."""

    tasks = frozenset(Task)

    def row_values(
        self,
        task: Task,
        scores: Scores,
        target: Tensor | None = None,
        outcome: Outcome = AS_COMPUTED,
    ) -> Tensor:
        return row_values(self._call(scores.inputs), task, scores.matrix, target, outcome)

    def step(self, task: Task, scores: Scores, outcome: Outcome) -> Step:
        return make_step(self._call(scores.inputs), task, scores.matrix, outcome)

    def reads_in_place(self) -> bool:
        has_only_outputs = self.evaluators[0].columns == self.columns.count == self.layout.width
        return has_only_outputs and self.kernel in ("auto", "numba")

    def step_in_place(
        self, task: Task, planes: Tensor, inputs: str, by_position: bool, outcome: Outcome
    ) -> Step:
        return make_step_in_place(self._call(inputs), task, planes, by_position, outcome)

    def marginals(self, scores: Scores) -> Tensor:
        return run(self._call(scores.inputs), Task.MARGINALS, scores.matrix)[1]

    def marginal_logits(self, scores: Scores) -> tuple[Tensor, Tensor]:
        return run(self._call(scores.inputs), Task.MARGINAL_LOGITS, scores.matrix)

    def top_k(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return rank(self.evaluators[0], logits, count)

    def predict(self, logits: Tensor, timeout: float) -> tuple[Tensor, Tensor]:
        return run(self._call("logits"), Task.PREDICT, logits.detach())

    def sample(self, logits: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        return run(self._call("logits"), Task.SAMPLE, logits.detach(), seed=seed)
