"""Weighted MaxSAT: the model of some clauses whose literals cost the least in all."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from fractions import Fraction
from functools import partial
from threading import Thread
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.symbols import Ints

Costs = NDArray[np.float64]
"""[2, variables]: of each variable's being false, and true. One of the two is 0; inf forbids."""
Truths = NDArray[np.bool_]
CheapestModel = Callable[[Costs, float], Truths | None]
"""Takes the costs and a deadline on `time.monotonic`. Gives None if no model has a finite cost."""

# scipy's flows are 32-bit.
_FLOW_BITS = 29
# HiGHS proves its optimum to 1e-6, so the greatest cost is scaled to this.
_COST_SCALE = 1e6
_WIDEST_RANGE = 1e3
_DROWNED = 1e-8
"""A cost below this share of the greatest has too few digits left for HiGHS."""
_TIME_LIMIT, _INFEASIBLE = 1, 2


class OutOfTime(Exception):
    """The deadline passed before an optimum was proved. `truths` is the best model so far."""

    truths: Truths | None = None


def cheapest_model_finder(clauses: Clauses, groups: Sequence[Ints] = ()) -> CheapestModel:
    """`groups` are clauses that are known to have exactly one true literal in every model."""
    lengths = np.diff(clauses.starts)
    firsts = clauses.starts[:-1][lengths == 2]
    one, other = clauses.literals[firsts], clauses.literals[firsts + 1]
    if np.isin(lengths, (1, 2)).all() and ((one > 0) != (other > 0)).all():
        units = clauses.literals[clauses.starts[:-1][lengths == 1]]
        return _MinimumCut(-np.minimum(one, other) - 1, np.maximum(one, other) - 1, units)
    return _IntegerProgram(clauses, groups)


def _remaining(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise OutOfTime
    return seconds


class _MinimumCut:
    """For units and implications. The true variables are those on the source's side of the cut."""

    def __init__(self, premises: Ints, conclusions: Ints, units: Ints) -> None:
        self._premises, self._conclusions = np.unique([premises, conclusions], axis=1)
        self._units = units

    def __call__(self, costs: Costs, deadline: float) -> Truths | None:
        count = costs.shape[1]
        costs = costs.copy()
        costs[(self._units < 0).astype(np.int64), np.abs(self._units) - 1] = np.inf
        variables, source, sink = np.arange(count), count, count + 1
        tails = np.concatenate([np.full(count, source), variables, self._premises])
        heads = np.concatenate([variables, np.full(count, sink), self._conclusions])
        prices = np.append(costs, np.full(len(self._premises), np.inf))
        finite = prices < np.inf
        capacities = _as_integers(np.where(finite, prices, 0))
        capacities[~finite] = forbidden = capacities.sum() + 1
        side = _source_side(tails, heads, capacities, source, sink, deadline)
        return None if capacities[side[tails] & ~side[heads]].sum() >= forbidden else side[:count]


def _as_integers(values: NDArray[np.float64]) -> NDArray[Any]:
    """Python integers in exactly the proportions of the values."""
    mantissas, exponents = np.frexp(values)
    shifts = np.where(values > 0, exponents - exponents[values > 0].min(initial=0), 0)
    whole: NDArray[Any] = np.ldexp(mantissas, 53).astype(np.int64).astype(object)
    whole <<= shifts.astype(object)
    return whole


def _source_side(
    tails: Ints, heads: Ints, capacities: NDArray[Any], source: int, sink: int, deadline: float
) -> Truths:
    """An exact minimum cut. Each round pushes the leading bits of the missing flow."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    count = sink + 1
    keys, places = np.unique([tails * count + heads, heads * count + tails], return_inverse=True)
    residual = np.zeros(len(keys), object)
    residual[places.ravel()[: len(tails)]] = capacities
    tails, heads = np.array(np.divmod(keys, count), np.int32)
    side: Truths = np.arange(count) == source
    while missing := residual[side[tails] & ~side[heads]].sum():
        _remaining(deadline)
        shift = max(missing.bit_length() - _FLOW_BITS, 0)
        rounded = np.minimum(residual >> shift, 2**_FLOW_BITS).astype(np.int32)
        network = csr_array((rounded, (tails, heads)), shape=(count, count))
        flows = maximum_flow(network, source, sink).flow[tails, heads]
        moved = np.flatnonzero(flows)
        residual[moved] -= flows[moved].astype(object) << shift
        open_ = flows < rounded
        spare = csr_array((open_[open_], (tails[open_], heads[open_])), shape=(count, count))
        side = np.zeros(count, np.bool_)
        side[breadth_first_order(spare, source, return_predecessors=False)] = True
    return side


class _IntegerProgram:
    """Branch and bound by HiGHS, which copes with real weights far better than SAT cores do."""

    def __init__(self, clauses: Clauses, groups: Sequence[Ints]) -> None:
        from scipy.optimize import LinearConstraint
        from scipy.sparse import csr_array

        rows, exactly_one = _with_groups(clauses, groups)
        literals = np.array([literal for row in rows for literal in row], np.int64)
        owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
        shape = len(rows), clauses.variables
        places = owners.astype(np.int32), (np.abs(literals) - 1).astype(np.int32)
        matrix = csr_array((np.sign(literals), places), shape=shape)
        least = 1 - np.bincount(owners[literals < 0], minlength=len(rows))
        most = np.where(exactly_one, least, np.inf)
        self._constraint = LinearConstraint(matrix, least, most)

    def __call__(self, costs: Costs, deadline: float) -> Truths | None:
        from scipy.optimize import LinearConstraint

        constraints = [self._constraint]
        best = self._cheapest(costs, constraints, deadline)
        # Where a huge cost has to be paid, hold that payment and weigh the small costs alone.
        remaining = costs
        while best is not None:
            prices = np.where(remaining < np.inf, remaining, 0)
            paid = np.where(best, prices[1], prices[0]).max(initial=0)
            is_small = prices < paid * _DROWNED
            if not prices[is_small].any():
                break
            # No optimum pays a cost above its total, so such a cost need not set the scale.
            large = np.where(is_small, 0, np.minimum(prices / paid, len(best)))
            row = large[1] - large[0]
            constraints.append(LinearConstraint(row[None], -np.inf, row @ best + _DROWNED))
            remaining = np.where(is_small, remaining, np.where(remaining < np.inf, 0, np.inf))
            other = self._cheapest(remaining, constraints, deadline)
            if other is not None and _exact_cost(costs, other) < _exact_cost(costs, best):
                best = other
        return best

    def _cheapest(self, costs: Costs, constraints: list[Any], deadline: float) -> Truths | None:
        from scipy.optimize import Bounds

        allowed = costs < np.inf
        while True:
            prices = np.where(allowed, costs, 0)
            scale = prices.max() or 1.0
            objective = (prices[1] - prices[0]) / scale * _COST_SCALE
            bounds = Bounds(~allowed[0] * 1.0, allowed[1] * 1.0)
            search = partial(self._search, objective, bounds, constraints, _remaining(deadline))
            result = in_new_thread(search)
            if result.status == _INFEASIBLE:
                return None
            if result.status == _TIME_LIMIT:
                stopped = OutOfTime()
                stopped.truths = None if result.x is None else result.x > 0.5
                raise stopped
            if not result.success:
                raise LimitError(f"the solver found no most probable answer: {result.message}")
            truths = result.x > 0.5
            with np.errstate(over="ignore"):
                total = np.where(truths, prices[1], prices[0]).sum()
            if not 0 < total < scale / _WIDEST_RANGE:
                return np.asarray(truths)
            # A huge cost, such as a masked logit's, drowned the others. No optimum pays it.
            allowed &= costs <= total

    def _search(
        self, objective: NDArray[np.float64], bounds: Any, constraints: list[Any], seconds: float
    ) -> Any:
        from scipy.optimize import milp

        constraint, deadline = self._constraint, time.monotonic() + seconds

        def run(presolve: bool, seconds: float) -> Any:
            options = {"mip_rel_gap": 0, "time_limit": seconds, "presolve": presolve}
            return milp(
                objective, integrality=1, bounds=bounds, constraints=constraints, options=options
            )

        def is_model(x: NDArray[np.float64]) -> bool:
            slacks = (*constraint.residual(x.round()), *bounds.residual(x.round()))
            return all((slack >= 0).all() for slack in slacks)

        result = run(True, seconds)
        if result.status == _TIME_LIMIT or (result.success and is_model(result.x)):
            return result
        # HiGHS's presolve has returned points that break a row, and refused feasible programs.
        result = run(False, max(deadline - time.monotonic(), 0))
        if result.success and not is_model(result.x):
            raise LimitError("the solver's most probable answer breaks a rule")
        return result


def _exact_cost(costs: Costs, truths: Truths) -> Fraction:
    return sum(map(Fraction, np.where(truths, costs[1], costs[0]).tolist()), Fraction())


def in_new_thread(job: Callable[[], Any]) -> Any:
    """The result of a job that calls HiGHS, which must never run in the caller's thread.

    HiGHS keeps a pool of workers for each thread that calls it. A forked process has that pool
    without its workers, and would wait for them for ever. HiGHS also ignores Ctrl-C, which can end
    the wait here. An executor's thread would hold up the interpreter's exit.
    """
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=work, daemon=True).start()
    return outcome.result()


def _with_groups(
    clauses: Clauses, groups: Sequence[Ints]
) -> tuple[list[tuple[int, ...]], list[bool]]:
    """The clauses, and which of them say "exactly one". Those replace their pairwise exclusions."""
    rows = dict.fromkeys((tuple(sorted(clause)) for clause in clauses.as_lists()), False)
    groups_of: dict[int, set[int]] = defaultdict(set)
    for at, group in enumerate(groups):
        rows[tuple(sorted(group.tolist()))] = True
        for literal in group.tolist():
            groups_of[literal].add(at)
    kept = [
        row
        for row in rows
        if len(set(row)) != 2 or len(row) != 2 or groups_of[-row[0]].isdisjoint(groups_of[-row[1]])
    ]
    return kept, [rows[row] for row in kept]
