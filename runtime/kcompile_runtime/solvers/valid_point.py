"""The nearest point of a polyhedron that is still inside once rounded, as `satisfied` judges it.

The first pass finds the nearest point in float64. If that fails a constraint once rounded, as it
does on the edge of a strict one, further passes correct it. Each starts from the last point, so
that its own error is a share of the correction, and not of the whole distance.
"""

from __future__ import annotations

from math import inf, sqrt

import numpy as np

from kcompile_runtime.circuit.jit import subroutine
from kcompile_runtime.direct.lowering.linear_system import AT_MOST, EQUAL, Graph
from kcompile_runtime.solvers.active_set import (
    NOISE,
    Workspace,
    dot,
    measure,
    shortest_step,
    square,
)

_UNIT = 2.0**-53
_TINY = 2.0**-125
"""The least gap that a strict inequality gets: a normal number in float32."""
_SHORT_SUM = 8
# The passes from these on differ. Constraints that leave a single point agree only up to rounding,
# so ROOMY ones let each be a little off. Two opposed long sums have no room for the worst case of
# their error, so HOPEFUL ones allow for the likely one. PUSHING ones get past a tie in rounding.
_ROOMY, _HOPEFUL, _PUSHING, _PASSES = 3, 9, 15, 24


@subroutine
def _doubt(graph: Graph, node: int, size: float, attempt: int) -> float:
    """How far the sum that `satisfied` computes may be from ours, since it adds in float64."""
    terms = float(graph.starts[node + 1] - graph.starts[node])
    if graph.kinds[node] > AT_MOST:
        return (terms + _SHORT_SUM) * _UNIT * size
    if attempt >= _HOPEFUL:
        return 1.5 * _UNIT * size
    return (2.5 + (_length_margin(terms) if graph.kinds[node] == AT_MOST else 0)) * _UNIT * size


@subroutine
def _length_margin(terms: float) -> float:
    return max(terms - _SHORT_SUM, 0) / 2


@subroutine
def shortfall(graph: Graph, work: Workspace, node: int, attempt: int) -> float:
    """-1 if the constraint holds at the `trial` point, and else by how much its sum is off."""
    kind = graph.kinds[node]
    total, size, slack = measure(graph, work, node, work.trial)
    doubt = _doubt(graph, node, size, attempt)
    if kind == EQUAL:
        total = abs(total)
    if total <= slack - doubt if kind <= AT_MOST else total < -slack - doubt:
        return -1.0
    return max(total, 0.0) if total < inf else inf


@subroutine
def _aim(graph: Graph, work: Workspace, node: int, attempt: int) -> float:
    """The constraint's sum at `point`, plus the margin by which to aim inside. Sets its band."""
    work.bands[node] = 0.0
    if not attempt:
        return dot(graph, work.coefficients, node, work.point)
    total, size, slack = measure(graph, work, node, work.point)
    kind, holds = graph.kinds[node], shortfall(graph, work, node, attempt) < 0
    if kind == EQUAL:
        if attempt >= _ROOMY:
            work.bands[node] = max(slack / 4, abs(total) * holds)
        return total if attempt >= _ROOMY or not holds else 0.0
    if kind > AT_MOST:
        total += 2.25 * slack + 2 * _doubt(graph, node, size, attempt) + _floor(graph, work, node)
    elif attempt >= _PUSHING and attempt % 2 and not holds:
        total += slack / 2 + _floor(graph, work, node)
    else:
        if attempt < _HOPEFUL:
            terms = float(graph.starts[node + 1] - graph.starts[node])
            total += _length_margin(terms) * _UNIT * size
        if attempt >= _ROOMY:
            total -= max(_UNIT * size, 2.0**-20 * slack)
    # Chasing a rounding error where it holds would drown a far smaller correction elsewhere.
    return min(total, 0.0) if holds else total


@subroutine
def _floor(graph: Graph, work: Workspace, node: int) -> float:
    total = 0.0
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        if work.scale[graph.targets[entry]]:
            total += abs(work.coefficients[entry])
    return _TINY * total


@subroutine
def advance(
    graph: Graph, work: Workspace, count: int, width: int, attempt: int
) -> tuple[float, int]:
    """Move `point` onto the enforced constraints. Returns the step's square, inf if there is none,
    and how many constraints in `active` decide that."""
    for at in range(count):
        node = work.enforced[at]
        total = work.residuals[node] = _aim(graph, work, node, attempt)
        if not (abs(total) if graph.kinds[node] == EQUAL else total) + work.norms[node] < inf:
            work.active[0] = node
            return inf, 1
    is_possible, rank = shortest_step(graph, work, count, width)
    if not is_possible:
        return inf, rank
    squares = square(work.step, width)
    noise = NOISE * sqrt(squares)
    for at in range(width):
        moved = work.point[at] + work.scale[at] * work.step[at]
        # A bound of 0 allows no rounding at all, so what cancels must be 0 exactly.
        cancels = (abs(moved) <= noise * work.scale[at]) & (work.step[at] != 0)
        work.point[at] = 0.0 if cancels else moved
    return squares, rank


@subroutine
def settle(graph: Graph, work: Workspace, count: int, width: int, single: bool) -> bool:
    """Correct `point` until its rounding, `trial`, meets the enforced constraints, if it can."""
    attempt = 1
    while attempt < _PASSES:
        for at in range(width + 1):
            work.trial[at] = np.float32(work.point[at]) if single else work.point[at]
        met = 0
        while met < count and shortfall(graph, work, work.enforced[met], attempt) < 0:
            met += 1
        if met == count:
            return True
        if advance(graph, work, count, width, attempt)[0] < inf or attempt >= _PUSHING:
            attempt += 1
        elif attempt < _HOPEFUL:
            attempt = _ROOMY if attempt < _ROOMY else _HOPEFUL
        else:
            break
    return False
