"""The nearest point of a polyhedron that is still inside once rounded, as `satisfied` judges it.

The first pass finds the nearest point in float64. If that fails a constraint once rounded, as it
does on the edge of a strict one, further passes correct it. Each starts from the last point, so
that its own error is a share of the correction, and not of the whole distance.
"""

from __future__ import annotations

from math import inf

import numpy as np

from kcompile_runtime.circuit.jit import subroutine
from kcompile_runtime.direct.lowering.linear_system import AT_MOST, EQUAL, Graph
from kcompile_runtime.solvers.active_set import NOISE, Workspace, measure, shortest_step

_UNIT = 2.0**-53
_TINY = 2.0**-125
"""The least gap that a strict inequality gets: a normal number in float32."""
_LARGEST = float(np.finfo(np.float64).max)
_SHORT_SUM = 8
_CAREFUL_PASSES, _PLAIN_PASSES, _PASSES = 6, 9, 14


@subroutine
def _doubt(graph: Graph, node: int, size: float, careful: bool) -> float:
    """How far the sum that `satisfied` computes may be from ours, since it adds in float64."""
    terms = graph.starts[node + 1] - graph.starts[node]
    if graph.kinds[node] > AT_MOST:
        return (terms + _SHORT_SUM) * _UNIT * size  # type: ignore[no-any-return]
    return (2.5 + (max(terms - _SHORT_SUM, 0) / 2 if careful else 0)) * _UNIT * size


@subroutine
def shortfall(graph: Graph, work: Workspace, node: int, careful: bool) -> float:
    """-1 if the constraint holds at the `trial` point, and else by how much its sum is off."""
    total, size, slack = measure(graph, work, node, work.trial)
    kind = graph.kinds[node]
    doubt = _doubt(graph, node, size, careful and kind != EQUAL)
    if kind == EQUAL:
        total = abs(total)
    if total <= slack - doubt if kind <= AT_MOST else total < -slack - doubt:
        return -1.0
    return max(total, 0.0) if total < inf else inf


@subroutine
def _aim(graph: Graph, work: Workspace, node: int, attempt: int, careful: bool) -> float:
    """The constraint's sum at `point`, plus the margin by which to aim inside."""
    total, size, slack = measure(graph, work, node, work.point)
    kind, margin = graph.kinds[node], 0.0
    if attempt and kind > AT_MOST:
        margin = 2.25 * slack + 2 * _doubt(graph, node, size, careful) + _floor(graph, work, node)
    elif attempt and kind == AT_MOST:
        margin = _doubt(graph, node, size, careful) - _doubt(graph, node, size, False)
        if attempt >= _PLAIN_PASSES and shortfall(graph, work, node, careful) >= 0:
            margin += slack / 2 + _floor(graph, work, node)  # It is stuck on a tie in rounding.
    total += margin
    # Chasing a rounding error here would drown a far smaller correction elsewhere.
    return 0.0 if abs(total) <= _UNIT * size + margin / 16 else total


@subroutine
def _floor(graph: Graph, work: Workspace, node: int) -> float:
    total = 0.0
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        if work.scale[graph.targets[entry]]:
            total += abs(work.coefficients[entry])
    return _TINY * total


@subroutine
def advance(
    graph: Graph, work: Workspace, count: int, width: int, attempt: int, careful: bool
) -> tuple[float, int]:
    """Move `point` onto the enforced constraints. Returns the step's square, inf if there is none,
    and how many constraints in `active` decide that."""
    for at in range(count):
        node = work.enforced[at]
        total = work.residuals[node] = _aim(graph, work, node, attempt, careful)
        if not (abs(total) if graph.kinds[node] == EQUAL else total) + work.norms[node] < inf:
            work.active[0] = node
            return inf, 1
    is_possible, rank = shortest_step(graph, work, count, width)
    if not is_possible:
        return inf, rank
    squares, reach = 0.0, 0.0
    for at in range(width):
        squares, reach = squares + work.step[at] ** 2, max(reach, abs(work.step[at]))
    for at in range(width):
        if work.step[at]:
            moved = work.point[at] + work.scale[at] * work.step[at]
            # A bound of 0 allows no rounding at all, so what cancels must be 0 exactly.
            work.point[at] = moved if abs(moved) > NOISE * work.scale[at] * reach else 0.0
    return min(squares, _LARGEST), rank


@subroutine
def settle(graph: Graph, work: Workspace, count: int, width: int, single: bool) -> bool:
    """Correct `point` until its rounding, `trial`, meets the enforced constraints, if it can.

    A `careful` pass leaves room for the error of a long sum. Two opposed inequalities have none.
    """
    careful = True
    for attempt in range(1, _PASSES):
        careful = careful and attempt < _CAREFUL_PASSES
        for at in range(width + 1):
            work.trial[at] = np.float32(work.point[at]) if single else work.point[at]
        met = 0
        while met < count and shortfall(graph, work, work.enforced[met], careful) < 0:
            met += 1
        if met == count:
            return True
        if advance(graph, work, count, width, attempt, careful)[0] == inf:
            if not careful:
                return False
            careful = False
    return False
