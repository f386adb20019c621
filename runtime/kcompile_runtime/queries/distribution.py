"""The distribution of a query's value, given the rules.

In the query's own circuit the value is one more output. If all its values get the same score,
their marginals are the distribution.
"""

from __future__ import annotations

import torch
from torch import Tensor

from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.scores import Scores


def log_distribution(engine: Engine, tied: Engine, scores: Scores) -> Tensor:
    """`engine` read the scores, and `tied` has the value as its last output."""
    matrix, start, stop = scores.matrix, engine.columns.count, tied.columns.count
    even = matrix.new_full((matrix.shape[0], stop - start), float(scores.inputs == "probs"))
    is_last = matrix.shape[1] == start
    parts = [matrix, even] if is_last else [matrix[:, :start], even, matrix[:, start:]]
    _, logits = tied.marginal_logits(scores._replace(matrix=torch.cat(parts, 1)))
    return logits[:, start:stop].reshape(*scores.shape, stop - start)
