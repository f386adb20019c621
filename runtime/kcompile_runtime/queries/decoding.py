"""Valid assignments: the most probable one, and samples."""

from __future__ import annotations

from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.circuit.operators import Call, run
from kcompile_runtime.circuit.plan import Run, Source
from kcompile_runtime.errors import InputError, listing
from kcompile_runtime.inputs.scores import Columns, Scores
from kcompile_runtime.inputs.tensors import require
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.torch_compat.eager import is_mapped


def descend(call: Call, task: Task, logits: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A value for each row that is finite if it is possible, and its one-hot assignment."""
    return run(call._replace(inputs="logits"), task, logits.detach(), seed=seed)


def solve(
    compiled: Compiled, runs: tuple[Run, ...], columns: Columns, logits: Tensor, seconds: float
) -> tuple[Tensor, Tensor]:
    """The same as `descend` for PREDICT, by a solver, where no single circuit has all the rules."""
    from kcompile_runtime.solvers.clause_queries import most_probable

    values = torch.zeros(len(logits), dtype=torch.float64, device="cpu")
    positions = torch.zeros(len(logits), len(compiled.sizes), dtype=torch.int64, device="cpu")
    for row, weights in enumerate(_log_weights(logits.detach().cpu().double(), runs).numpy()):
        if np.isnan(weights).any():
            values[row] = torch.nan
        elif (best := most_probable(compiled, weights, seconds)) is None:
            values[row] = -inf
        else:
            positions[row, : len(best)] = torch.as_tensor(best, device="cpu")
    one_hot = positions[:, columns.variables.cpu()] == columns.values.cpu()
    return values, one_hot.to(logits)


def check_possible(values: Tensor, scores: Scores, compiled: Compiled, columns: Columns) -> None:
    """Refuse the first row that has no valid assignment, and say why it has none."""
    if torch.compiler.is_compiling() or is_mapped():
        require(values > -inf, values, "a row has no valid assignment")
        return
    if not values.numel() or values.min().item() > -inf:
        return
    index = int((~(values > -inf)).nonzero()[0])
    row = index % len(scores.matrix)
    if values[index].isnan():
        raise InputError(f"{name_row(row, scores.shape)} holds NaN")
    unknown = np.full(len(compiled.sizes) - len(compiled.indicator_rules), -1)
    rules = refusing_rules(compiled, with_givens(unknown, scores, row, columns))
    cause = f"its givens break {rules}" if rules else "every valid one has probability 0"
    raise InputError(f"{name_row(row, scores.shape)} has no valid assignment: {cause}")


def with_givens(positions: Ints, scores: Scores, row: int, columns: Columns) -> Ints:
    """`positions` with its last entries replaced by the row's givens."""
    givens = scores.matrix[row, columns.count : columns.count + columns.given_count]
    return np.concatenate(
        [positions[: len(positions) - len(givens)], givens.long().numpy(force=True)]
    )


def refusing_rules(compiled: Compiled, positions: Ints) -> str:
    """A minimal set of hard rules that refuse a partial assignment, named; "" if none is found."""
    rules = compiled.program.rules
    if compiled.clauses is None:
        # A circuit that was read from a file is its program's only rule.
        return f"the rule {rules[0]}" if (positions >= 0).any() else ""
    from kcompile_runtime.solvers.clause_queries import conflicting_rules

    found = [rules[index] for index in conflicting_rules(compiled, positions)]
    return f"the rule{'s' * (len(found) > 1)} {listing(found)}" if found else ""


def name_row(row: int, shape: tuple[int, ...]) -> str:
    if len(shape) > 1:
        return f"row {[int(at) for at in np.unravel_index(row, shape)]}"
    return f"row {row}" if shape else "the row"


def _log_weights(logits: Tensor, runs: tuple[Run, ...]) -> Tensor:
    """Each leaf's log-weight, with 0 for each variable's best value."""
    leaves = [logits[:, :0]]
    for it, part in zip(
        runs, logits.split([it.variables * it.width for it in runs], 1), strict=True
    ):
        part = part.unflatten(1, (it.variables, it.width))
        if it.source is Source.OBSERVED:
            part = (part == torch.arange(it.size, device=part.device)).to(part).log()
        elif it.source is not Source.CHOICE:
            part = torch.cat([torch.zeros_like(part), part], -1)
        top = part.amax(-1, keepdim=True)
        gaps = torch.where(part == top, 0.0, part - top)
        leaves.append(gaps.masked_fill(top == -inf, -inf).flatten(1))
    return torch.cat(leaves, 1)
