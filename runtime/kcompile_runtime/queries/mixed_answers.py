"""`predict` where hard rules mention real outputs: a discrete answer, and the reals that suit it.

The circuit proposes the most probable answer to the logical rules. Where no reals suit that, the
discrete values behind the conflict become a *nogood*, a clause that rules them out together, and
a MaxSAT solver proposes the next. Each nogood is true, so the first answer to pass is the best.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from math import inf

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.direct.known_terms import elements_read
from kcompile_runtime.direct.lowering.linear_system import FIRST_KNOWN
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.errors import InputError, LimitError, check_number
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.inputs.tensors import Batch, Given, Tensors, name_row
from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses
from kcompile_runtime.ir.omissions import omission
from kcompile_runtime.ir.symbols import Ints, Role
from kcompile_runtime.queries import decoding
from kcompile_runtime.queries.nearest_point import (
    NOT_LINEAR,
    as_points,
    nearest_point,
    projector_of,
    replace_points,
)
from kcompile_runtime.solvers.active_set import Array
from kcompile_runtime.solvers.branching import CONFLICT
from kcompile_runtime.solvers.linear_solver import PointRows
from kcompile_runtime.solvers.projection_operator import as_rows


def require_linear(engine: Engine, partial: bool) -> None:
    """Refuse the rules that neither the circuit nor the projection honours."""
    conjuncts = projector_of(engine).conjuncts
    unmet = {rule.name for rule in conjuncts.nonlinear + conjuncts.logical}
    left_out = [
        rule for rule in engine.compiled.left_out if rule.name in unmet or rule.weight is not None
    ]
    if left_out and not partial:
        reason = f"over reals it takes only hard rules, and {NOT_LINEAR}"
        raise omission("predict", left_out, reason, "NumericLoss covers rules over reals")


def needs_circuit(engine: Engine) -> bool:
    has_logic = bool(projector_of(engine).conjuncts.logical)
    return has_logic or bool(engine.compiled.program.discrete(Role.OUTPUT))


def predict_reals(engine: Engine, x: Tensors, given: Given, inputs: str) -> Tensors:
    """For rules whose outputs are all real."""
    with torch.no_grad():
        if not projector_of(engine).conjuncts.found:
            answer = engine.layout.predictions(x).tensors
            return x.clone() if isinstance(x, Tensor) else answer
        return nearest_point(engine, x, given, None, inputs, partial=True)


@torch.no_grad()
def predict_mixed(
    engine: Engine, scores: Scores, like: Tensors, given: Given, timeout: float
) -> Tensors:
    layout, projector = engine.layout, projector_of(engine)
    if not projector.conjuncts.found:
        return decoding.predict(engine, scores, like, timeout)
    answers = decoding.predict(engine, scores, scores.flat, timeout)
    assert isinstance(answers, Tensor)
    search = _NogoodSearch(engine, scores, given, timeout)
    answers = answers.reshape(scores.flat.shape)
    if projector.conjuncts.reads_discrete:
        answers = search.feasible(answers)
    batch, reals = layout.predictions(answers.view(*scores.shape, layout.width)), search.reals
    moved = search.projection.project(search.points, search.known(answers))
    replace_points(batch, reals, moved)
    return layout.assignments_like(layout.flatten(batch), like)


class _NogoodSearch:
    def __init__(self, engine: Engine, scores: Scores, given: Given, timeout: float) -> None:
        self._engine, self._scores, self._table = engine, scores, engine.compiled.table
        self._seconds = inf if timeout == inf else check_number("timeout", timeout, above=True)
        projector = projector_of(engine)
        self._conjuncts, self.reals = projector.conjuncts, projector.conjuncts.outputs
        self._givens = Batch(scores.shape, scores.flat.device)
        engine.layout.add_givens(self._givens, given, self._conjuncts.givens)
        self.projection = projector.at_size(self._givens)
        self.points = as_points(engine.layout.predictions(scores.flat), self.reals)
        outputs = engine.compiled.program.discrete(Role.OUTPUT)
        firsts = accumulate((output.elements for output in outputs), initial=0)
        self._first_variables = dict(zip((each.name for each in outputs), firsts, strict=False))
        self._read: dict[int, Ints] = {}

    def known(self, answers: Tensor, rows: list[int] | None = None) -> Batch:
        """The givens and the discrete outputs' positions, in all rows or in some."""
        shape = self._scores.shape if rows is None else (len(rows),)
        chosen = answers if rows is None else answers[rows]
        batch = self._engine.layout.assignments(chosen.view(*shape, answers.shape[1]))
        for given in self._conjuncts.givens:
            values = self._givens.tensors[given.name]
            batch.add(given, values if rows is None else self._givens.rows(given)[rows])
        return batch

    def feasible(self, answers: Tensor) -> Tensor:
        """The best answers for which some reals meet the rules, from the best without them."""
        solver, columns = self.projection.solver, self._engine.columns
        logits = columns.as_logits(self._scores.matrix, self._scores.inputs).numpy(force=True)
        places = columns.places.to(answers.device)
        rows = list(range(len(answers)))
        nogoods: dict[int, dict[tuple[int, ...], Ints]] = {}
        spent = np.zeros(len(rows))
        while rows:
            began, known = time.monotonic(), self.known(answers, rows)
            asked = as_rows(self.points[rows], self.projection.parameters(known), None)
            is_conflict = solver.find_any(asked) == CONFLICT
            failed = np.flatnonzero(is_conflict.any(1)).tolist()
            positions = _positions(known, self._first_variables)
            for at in failed:
                row = rows[at]
                # Without givens, what one row teaches holds in all.
                learned = nogoods.setdefault(row if self._conjuncts.givens else -1, {})
                for part in np.flatnonzero(is_conflict[at]).tolist():
                    clause, nodes = self._nogood(asked.take(at), part, positions[at])
                    learned[clause] = nodes
                truths = self._best(logits[row], learned, row, self._seconds - spent[row])
                answers[row, places] = torch.from_numpy(truths[: columns.count]).to(answers)
            rows = [rows[at] for at in failed]
            spent[rows] += (time.monotonic() - began) / max(len(rows), 1)
        return answers

    def _nogood(self, row: PointRows, part: int, positions: Ints) -> tuple[tuple[int, ...], Ints]:
        """A clause that the answer breaks, and the nodes whose conflict it follows from."""
        solver = self.projection.solver
        nodes = solver.conflict(row, part, by_rule=False)
        blamed = np.full_like(positions, -1)
        for parameter in solver.parameters_under(nodes).tolist():
            variables = self._variables_behind(parameter)
            blamed[variables] = positions[variables]
        return tuple(-literal for literal in self._table.literals(blamed)), nodes

    def _variables_behind(self, parameter: int) -> Ints:
        """The discrete outputs that decide a parameter, as circuit variables."""
        if parameter not in self._read:
            found, instance = [np.zeros(0, np.int64)], parameter - FIRST_KNOWN
            for _, term, scope, _ in self.projection.solver.system.known:
                if 0 <= instance < scope.shape[0]:
                    found += [
                        self._first_variables[name] + elements
                        for name, elements in elements_read(term, scope.take(np.array([instance])))
                        if name in self._first_variables
                    ]
                instance -= scope.shape[0]
            self._read[parameter] = np.concatenate(found)
        return self._read[parameter]

    def _best(
        self, logits: Array, nogoods: Mapping[tuple[int, ...], Ints], row: int, seconds: float
    ) -> Array:
        """The SAT variables' truths in the most probable answer that no nogood rules out."""
        # scipy's solvers take long to import.
        from kcompile_runtime.solvers.maxsat import OutOfTime, cheapest_model_finder

        name, truths = name_row(row, self._scores.shape), None
        logical = self._engine.compiled.clauses
        assert logical
        try:
            if seconds <= 0:
                raise OutOfTime
            if () not in nogoods:
                clauses = _extended(logical, list(nogoods))
                costs = self._costs(logits, clauses.variables)
                truths = cheapest_model_finder(clauses)(costs, time.monotonic() + seconds)
        except OutOfTime:
            raise LimitError(
                f"no answer for {name} that suits {self._rules(nogoods)} was found "
                f"within {self._seconds:g} s",
                hint="sums of many discrete outputs beside reals take the longest; "
                "bound such a sum in a rule of its own, or allow more time",
            ) from None
        if truths is None:
            blamed = {key: nodes for key, nodes in nogoods.items() if not key} or nogoods
            raise InputError(
                f"{name} has no valid assignment: no reals meet {self._rules(blamed)} "
                "under any discrete answer that is possible"
            )
        return truths

    def _costs(self, logits: Array, variables: int) -> Array:
        """What each SAT variable costs when false, and when true, from a row of the matrix."""
        table, count = self._table, self._engine.columns.count
        costs, observed = np.zeros((2, variables)), self._engine.columns.given_count
        owners, scores = table.column_variables[:count], logits[:count].astype(np.float64)
        top = np.full(owners[-1] + 1, -inf)
        np.maximum.at(top, owners, scores)
        top = np.where(table.one_hot[owners], top[owners], np.maximum(scores, 0))
        is_top = scores == top
        costs[1, :count] = np.where(is_top, 0, top) - np.where(is_top, 0, scores)
        costs[0, :count] = np.where(table.one_hot[owners], 0, top)
        given = np.r_[np.full(owners[-1] + 1, -1), logits[count : count + observed]]
        for literal in table.literals(given.astype(np.int64)):
            costs[int(literal < 0), abs(literal) - 1] = inf
        weights, stop = logits[count + observed :], len(table.column_variables)
        costs[:, stop - len(weights) : stop] = np.maximum([weights, -weights], 0)
        return costs

    def _rules(self, nogoods: Mapping[tuple[int, ...], Ints]) -> str:
        return self.projection.solver.named(np.concatenate(list(nogoods.values())))


def _positions(batch: Batch, outputs: Mapping[str, int]) -> Ints:
    parts = [batch.tensors[name][..., None].flatten(1) for name in outputs]
    return torch.cat(parts, 1).numpy(force=True)


def _extended(clauses: Clauses, more: list[tuple[int, ...]]) -> Clauses:
    ends = clauses.starts[-1] + np.cumsum([len(clause) for clause in more])
    return replace(
        clauses,
        starts=np.concatenate([clauses.starts, ends]),
        literals=np.concatenate([clauses.literals, *more]),
        owners=np.concatenate([clauses.owners, np.full(len(more), STRUCTURAL)]),
    )
