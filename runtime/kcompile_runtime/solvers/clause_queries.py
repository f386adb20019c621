"""Questions that are put to a program's clauses because no circuit can answer them.

Positions are those of the circuits' variables, outputs and then givens, with -1 for unknown.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.errors import InputError, LimitError, Span, UnsupportedError, listing
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.variable_table import VariableTable
from kcompile_runtime.solvers.maxsat import CheapestModel, OutOfTime, Truths, cheapest_model_finder
from kcompile_runtime.solvers.sat import RuleSolver, Undecided, holding, truths_of

SECONDS_PER_ROW = 60.0
_PATIENCE = 10
_own_check: ContextVar[Callable[[], None] | None] = ContextVar("own_check", default=None)


class Unproven(Exception):
    """Time ran out. `positions` is the best valid assignment that the solver had, if any."""

    def __init__(self, positions: Ints | None) -> None:
        self.positions = positions


class _Solvers:
    """Built on first use, and kept for as long as the compiled program is."""

    def __init__(self, clauses: Clauses, table: VariableTable) -> None:
        self.clauses = clauses
        self.table = table
        self.lock = Lock()
        self._sat: RuleSolver | None = None
        self._cheapest: CheapestModel | None = None

    def sat(self, check: Callable[[], None], pauses: int | None = None) -> RuleSolver:
        """The solver, with the limits of the next search. Hold the lock."""
        if self._sat is None:
            self._sat = RuleSolver(self.clauses, check)
        self._sat.check, self._sat.pauses = check, pauses
        return self._sat

    def cheapest(self, groups: Sequence[Ints]) -> CheapestModel:
        if self._cheapest is None:
            self._cheapest = cheapest_model_finder(self.clauses, groups)
        return self._cheapest


_SOLVERS: WeakKeyDictionary[Compiled, _Solvers] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    # A thread that a fork leaves behind may hold a lock, with its solver in mid-search.
    os.register_at_fork(after_in_child=_SOLVERS.clear)


def _solvers(compiled: Compiled) -> _Solvers:
    if compiled.clauses is None:
        raise UnsupportedError(
            "this needs the rules' clauses, which are stored only beside a circuit",
            hint="compile without --no-circuit, and with a size for every domain",
        )
    if compiled not in _SOLVERS:
        _SOLVERS[compiled] = _Solvers(compiled.clauses, compiled.table)
    return _SOLVERS[compiled]


def conflicting_rules(compiled: Compiled, positions: Ints) -> list[int]:
    """Hard rules that together refuse a partial assignment, though any fewer allow it.

    The list is empty if the rules allow it, if they were read as a circuit and have no clauses, or
    if a short search finds none: it only explains an error, which must not wait for a hard proof.
    """
    if compiled.clauses is None and compiled.circuits:
        return []
    solvers = _solvers(compiled)
    with solvers.lock:
        try:
            sat = solvers.sat(lambda: None, _PATIENCE)
            return sat.conflict(solvers.table.literals(positions))
        except Undecided:
            return []


@contextmanager
def limited_by(check: Callable[[], None]) -> Iterator[None]:
    """Let `check`, which may raise, stand for the time limit on each row that `breaks` judges."""
    token = _own_check.set(check)
    try:
        yield
    finally:
        _own_check.reset(token)


def _row_limit(
    question: str, span: Span | None = None, hint: str | None = None
) -> Callable[[], None]:
    deadline = time.monotonic() + SECONDS_PER_ROW

    def check() -> None:
        if time.monotonic() > deadline:
            raise LimitError(f"could not tell within {SECONDS_PER_ROW:g} s {question}", span, hint)

    return check


def breaks(compiled: Compiled, rule_indices: Sequence[int], positions: Ints) -> NDArray[np.bool_]:
    """For each row, whether no values of the hidden and unknown variables satisfy these rules."""
    solvers = _solvers(compiled)
    rules = [int(rule) for rule in rule_indices]
    distinct, rows = np.unique(positions, axis=0, return_inverse=True)
    named = [compiled.program.rules[index] for index in rules]
    question = f"whether a row obeys {listing(named) if named else 'a soft rule'}"
    span, hint = named[0].span if named else None, "'kcompile audit' takes a longer --timeout"
    holds = []
    with solvers.lock:
        for row in distinct:
            sat = solvers.sat(_own_check.get() or _row_limit(question, span, hint))
            holds.append(sat.solve(rules, solvers.table.literals(row)))
    return ~np.array(holds, np.bool_)[rows.ravel()]


def most_probable(
    compiled: Compiled,
    log_weights: NDArray[np.floating],
    seconds: float,
    groups: Sequence[Ints] = (),
) -> Ints | None:
    """The valid assignment whose leaves have the greatest sum of log-weights.

    It has a position for each of the circuits' variables, and is None if all sums are -inf.
    Past the `seconds` it raises `Unproven`. `groups` are as in `cheapest_model_finder`.
    """
    deadline = time.monotonic() + seconds
    solvers = _solvers(compiled)
    table, weights = solvers.table, np.asarray(log_weights, np.float64)
    if not (weights < np.inf).all():
        raise InputError("the predictions hold NaN, so no answer is the most probable")
    best = np.maximum.reduceat(weights, table.first_leaves)
    if (best == -np.inf).any():
        return None
    # costs[0] is paid for a false SAT variable, and costs[1] for a true one.
    costs = np.zeros((2, solvers.clauses.variables))
    literals = table.leaf_literals
    costs[(literals > 0).astype(np.int64), np.abs(literals) - 1] = (
        best.repeat(table.sizes) - weights
    )
    try:
        truths = solvers.cheapest(groups)(costs, deadline)
    except OutOfTime as stopped:
        found = stopped.truths
        is_model = found is not None and _is_model(solvers.clauses, found)
        raise Unproven(_positions(table, found) if is_model else None) from None
    return _positions(table, truths)


def some_answer(
    compiled: Compiled, is_allowed: NDArray[np.bool_], preferred: Ints, *, is_patient: bool
) -> Ints | None:
    """A valid assignment of the allowed leaves, if any. The search starts from the `preferred`.

    Unless it `is_patient`, a long search raises `Undecided`.
    """
    solvers = _solvers(compiled)
    check = _row_limit("whether a row has a valid answer")
    with solvers.lock:
        sat = solvers.sat(check, None if is_patient else _PATIENCE)
        return _positions(solvers.table, _model(sat, solvers.table, is_allowed, preferred))


def attained_leaves(compiled: Compiled, is_allowed: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which of the allowed leaves some valid assignment of such leaves has."""
    solvers = _solvers(compiled)
    table, is_allowed, is_seen = solvers.table, is_allowed.copy(), np.zeros_like(is_allowed)
    with solvers.lock:
        sat = solvers.sat(_row_limit("which values a row allows"))
        wanted: list[int] = []
        while True:
            # The solver tries the unseen first, so that one model shows many.
            truths = _model(sat, table, is_allowed, np.flatnonzero(is_allowed & ~is_seen), wanted)
            if truths is not None:
                is_seen |= holding(table.leaf_literals, truths)
            elif wanted:
                is_allowed[wanted] = False
            else:
                return is_seen
            if not (wanted := np.flatnonzero(is_allowed & ~is_seen)[:1].tolist()):
                return is_seen


def _model(
    sat: RuleSolver,
    table: VariableTable,
    is_allowed: NDArray[np.bool_],
    preferred: Ints,
    demanded: Sequence[int] = (),
) -> Truths | None:
    literals = table.leaf_literals
    sat.solver.set_phases([*(-literals[literals > 0]).tolist(), *literals[preferred].tolist()])
    assumed = [*(-literals[~is_allowed]).tolist(), *literals[list(demanded)].tolist()]
    return (
        truths_of(sat.solver.get_model(), sat.variables) if sat.solve(sat.rules, assumed) else None
    )


def _is_model(clauses: Clauses, truths: Truths) -> bool:
    return bool(
        np.logical_or.reduceat(holding(clauses.literals, truths), clauses.starts[:-1]).all()
    )


def _positions(table: VariableTable, truths: Truths | None) -> Ints | None:
    if truths is None:
        return None
    return np.flatnonzero(holding(table.leaf_literals, truths)) - table.first_leaves
