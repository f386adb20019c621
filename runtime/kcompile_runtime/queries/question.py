"""One call's scores, and what can be asked about them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.inputs.tensors import Tensors
from kcompile_runtime.queries import best_answers, decoding, probabilities


class Question(NamedTuple):
    """Answers have the form of `like`. `SequenceQuestion` has the same methods."""

    engine: Engine
    scores: Scores
    like: Tensors

    def log_prob(self) -> Tensor:
        return probabilities.log_prob(self.engine, self.scores)

    def log_prob_bounds(self) -> tuple[Tensor, Tensor]:
        return probabilities.log_prob_bounds(self.engine, self.scores)

    def entropy(self) -> Tensor:
        return probabilities.entropy(self.engine, self.scores)

    def expected_violations(self, soft_rules: int) -> Tensor:
        return probabilities.expected_violations(self.engine, self.scores, soft_rules)

    def marginals(self) -> Tensors:
        return probabilities.marginals(self.engine, self.scores, self.like)

    def marginal_logits(self) -> Tensors:
        return probabilities.marginal_logits(self.engine, self.scores, self.like)

    def predict(self, timeout: float) -> Tensors:
        return decoding.predict(self.engine, self.scores, self.like, timeout)

    def sample(self, draws: int, generator: torch.Generator | None) -> Tensors:
        return decoding.sample(self.engine, self.scores, self.like, draws, generator)

    def top_k(self, k: int) -> tuple[Tensors, Tensor]:
        return best_answers.top_k(self.engine, self.scores, self.like, k)
