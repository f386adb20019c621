"""The shortest step that meets some linear constraints, by Goldfarb and Idnani's dual method.

It starts from no step, and makes one broken constraint *active* at a time, dropping those whose
multiplier would turn negative. The active normals are kept as `triangle @ basis`, with
orthonormal rows in `basis`. Steps are measured in each output's `scale`.

A row of `basis` mixes a normal with the earlier ones that share its outputs, and zeros are skipped.
So long inequalities come last: one early on would link all that follow it.
"""

from __future__ import annotations

from functools import partial
from math import copysign, hypot, inf, isfinite, sqrt
from typing import Any, NamedTuple

import numpy as np

from kcompile_runtime.circuit.jit import jit, subroutine
from kcompile_runtime.direct.lowering.linear_system import APART, AT_MOST, EQUAL, GUARD, Graph
from kcompile_runtime.direct.lowering.reals import EQUATION_FLOOR, EQUATION_ROUNDINGS

Array = Any
NOISE = 2.0**-45
"""What solving may leave, as a share of the numbers that it worked with."""
_WAITING, _ACTIVE, _IMPLIED, _DEFERRED = range(4)
_LONG = 16
_PASSES = 50
_WINDOW = 16


class Part(NamedTuple):
    """The nodes from `first` up to `last`, over `width` outputs."""

    first: int
    last: int
    width: int


class Workspace(NamedTuple):
    """Memory for one part at a time. A point has 1 after its outputs, where its scale is 0."""

    coefficients: Array
    normals: Array
    """The coefficients for a step: times their output's scale, and 0 for a constant."""
    spreads: Array
    """For each entry, the rounding that `satisfied` allows for each unit of its output."""
    norms: Array
    residuals: Array
    bands: Array
    """How far an equation may be off to either side. With room, it acts as two inequalities."""
    sides: Array
    """1 or -1 for the side on which an active constraint holds the point, and 0 for both."""
    states: Array
    enforced: Array
    """The constraints to meet."""
    point: Array
    trial: Array
    scale: Array
    step: Array
    direction: Array
    basis: Array
    triangle: Array
    active: Array
    multipliers: Array
    along: Array
    shares: Array


def new_workspace(graph: Graph, width: int, rank: int) -> Workspace:
    entries, nodes = len(graph.targets), len(graph.kinds)
    return Workspace._make(
        [
            *np.empty((3, entries)),
            *np.empty((4, nodes)),
            *np.empty((2, nodes), np.int64),
            *np.zeros((5, width + 1)),
            np.zeros((rank, width + 1)),
            np.empty((rank, rank)),
            np.empty(rank + 1, np.int64),
            *np.empty((3, rank + 1)),
        ]
    )


@subroutine
def part_of(graph: Graph, index: int) -> Part:
    width = graph.part_columns[index + 1] - graph.part_columns[index]
    return Part(graph.part_nodes[index], graph.part_nodes[index + 1], width)


@subroutine
def load_row(graph: Graph, work: Workspace, index: int, point: Array, scales: Array) -> None:
    """Read a part's outputs from a row. An empty `scales` stands for ones."""
    first, width = graph.part_columns[index], part_of(graph, index).width
    for at in range(width):
        column = graph.columns[first + at]
        work.point[at] = point[column]
        work.scale[at] = scales[column] if len(scales) else 1.0
    work.point[width], work.scale[width], work.step[width] = 1.0, 0.0, 0.0


@subroutine
def load_coefficients(
    graph: Graph, work: Workspace, part: Part, parameters: Array, rounding: float
) -> None:
    """`parameters` has values and their roundings, and `rounding` is that of an output."""
    for at in range(part.width + 1):
        work.direction[at] = 0.0
    for node in range(part.first, part.last):
        if graph.kinds[node] > GUARD:
            continue
        for entry in range(graph.starts[node], graph.starts[node + 1]):
            factor, target = graph.factors[entry], graph.targets[entry]
            coefficient = factor * parameters[graph.parameters[entry], 0]
            spread = abs(factor) * parameters[graph.parameters[entry], 1]
            work.normals[entry] = 0.0
            if target < part.width:
                spread += abs(coefficient) * rounding
                work.normals[entry] = coefficient * work.scale[target]
                work.direction[target] += work.normals[entry]
            work.coefficients[entry], work.spreads[entry] = coefficient, spread
        squares = 0.0
        for entry in range(graph.starts[node], graph.starts[node + 1]):
            squares += work.direction[graph.targets[entry]] ** 2
            work.direction[graph.targets[entry]] = 0.0
        work.norms[node] = sqrt(squares)


@subroutine
def dot(graph: Graph, entries: Array, node: int, vector: Array) -> float:
    total = 0.0
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        total += entries[entry] * vector[graph.targets[entry]]
    return total


@subroutine
def measure(graph: Graph, work: Workspace, node: int, point: Array) -> tuple[float, float, float]:
    """A constraint's sum at a point, the size of its terms, and what `satisfied` lets it be off."""
    total, lost, size, slack = 0.0, 0.0, 0.0, 0.0
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        value = point[graph.targets[entry]]
        term = work.coefficients[entry] * value
        before, total = total, total + term
        if isfinite(total):  # A bound may be infinite.
            # Knuth's two-sum recovers what the addition rounded away.
            added = total - before
            lost += (before - (total - added)) + (term - added)
            size += abs(term)
            slack += work.spreads[entry] * abs(value)
    if graph.kinds[node] == EQUAL or graph.kinds[node] == APART:
        slack = EQUATION_ROUNDINGS * slack + EQUATION_FLOOR
    return total + lost, size, slack


@subroutine
def orthogonalize(graph: Graph, work: Workspace, node: int, rank: int, width: int) -> float:
    """Split a normal into `along` the basis and a `direction` across it. Returns its square."""
    direction, basis, along = work.direction, work.basis, work.along
    for at in range(width + 1):
        direction[at] = 0.0
    for row in range(rank):
        along[row] = 0.0
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        target, normal = graph.targets[entry], work.normals[entry]
        direction[target] += normal
        for row in range(rank):
            along[row] += normal * basis[row, target]
    for row in range(rank):
        _subtract(direction, along[row], basis, row, width)
    squares = square(direction, width)
    if rank and squares < 0.01 * work.norms[node] ** 2:
        # So much cancelled that what is left leans on the basis. Once more is enough.
        for row in range(rank):
            rest = _inner(basis[row], direction, width)
            along[row] += rest
            _subtract(direction, rest, basis, row, width)
        squares = square(direction, width)
    return squares


@subroutine
def _subtract(vector: Array, times: float, basis: Array, row: int, width: int) -> None:
    if times:
        for at in range(width):
            vector[at] -= times * basis[row, at]


@partial(subroutine, reorders_sums=True)
def _inner(first: Array, second: Array, length: int) -> float:
    total = 0.0
    for at in range(length):
        total += first[at] * second[at]
    return total


@subroutine
def square(vector: Array, width: int) -> float:
    return _inner(vector, vector, width)


@subroutine
def _back_substitute(work: Workspace, rank: int) -> None:
    """`shares`: the combination of the active normals that is `along` the basis."""
    for row in range(rank):
        work.shares[row] = work.along[row]
    for row in range(rank - 1, -1, -1):
        if work.shares[row]:
            work.shares[row] /= work.triangle[row, row]
            _subtract(work.shares, work.shares[row], work.triangle, row, row)


@subroutine
def _append(work: Workspace, node: int, squares: float, rank: int, width: int) -> None:
    length = sqrt(squares)
    inverse = 1 / length
    for at in range(width):
        work.basis[rank, at] = work.direction[at] * inverse
    for row in range(rank):
        work.triangle[rank, row] = work.along[row]
    work.triangle[rank, rank], work.active[rank] = length, node


@subroutine
def _drop(work: Workspace, place: int, rank: int, width: int) -> None:
    """Remove an active constraint, and restore the triangle with Givens rotations."""
    triangle, basis = work.triangle, work.basis
    for at in range(place, rank - 1):
        work.active[at], work.multipliers[at] = work.active[at + 1], work.multipliers[at + 1]
        for row in range(at + 2):
            triangle[at, row] = triangle[at + 1, row]
    for row in range(place, rank - 1):
        cos, sin = 0.0, 1.0  # Rows that share no output only change places.
        if triangle[row, row]:
            length = hypot(triangle[row, row], triangle[row, row + 1])
            cos, sin = triangle[row, row] / length, triangle[row, row + 1] / length
        _rotate(triangle.T, row, row, rank - 1, cos, sin)
        _rotate(basis, row, 0, width, cos, sin)


@subroutine
def _rotate(matrix: Array, row: int, start: int, stop: int, cos: float, sin: float) -> None:
    for at in range(start, stop):
        upper, lower = matrix[row, at], matrix[row + 1, at]
        matrix[row, at], matrix[row + 1, at] = cos * upper + sin * lower, cos * lower - sin * upper


@subroutine
def _most_broken(
    graph: Graph, work: Workspace, count: int, reach: float, start: int
) -> tuple[int, float, int]:
    """A waiting equation, or else a broken constraint, or -1; its sum; and where to `start` next.

    It is the farthest of the first few that are broken, since a long list is slow to go through.
    """
    worst, worst_sum, farthest = -1, 0.0, NOISE * reach
    for seen in range(count):
        at = start + seen - (count if start + seen >= count else 0)
        if seen >= _WINDOW and worst >= 0:
            return worst, worst_sum, at
        node = work.enforced[at]
        if work.states[node] != _WAITING:
            continue
        total = work.residuals[node]
        if reach:
            total += dot(graph, work.normals, node, work.step)
        side = 1.0
        if graph.kinds[node] == EQUAL:
            if not work.bands[node]:
                work.sides[node] = 0.0
                return node, total, at
            side, total = copysign(1.0, total), abs(total) - work.bands[node]
        work.sides[node] = side
        if not work.norms[node] and total > 0:
            return node, total, at
        # Selections cost less than a branch that the processor cannot foresee.
        distance = total / work.norms[node]
        is_worse = distance > farthest
        worst, worst_sum = node if is_worse else worst, side * total if is_worse else worst_sum
        farthest = distance if is_worse else farthest
    return worst, worst_sum, start


@subroutine
def _blocking(work: Workspace, node: int, side: float, rank: int) -> tuple[float, int, float]:
    """As a constraint's multiplier grows: the size of the normals that it is made of, the place of
    the first active multiplier to reach 0, or -1, and how far it can grow until then."""
    size, blocking, length = work.norms[node], -1, inf
    for row in range(rank):
        if work.shares[row]:
            size += abs(work.shares[row]) * work.norms[work.active[row]]
    for row in range(rank):
        if not work.shares[row]:
            continue
        other = work.active[row]
        fall, left = side * work.sides[other] * work.shares[row], abs(work.multipliers[row])
        if fall * work.norms[other] > NOISE * size and left < length * fall:
            blocking, length = row, left / fall
    return size, blocking, length


@subroutine
def _excused(graph: Graph, work: Workspace, node: int, rank: int, width: int) -> float:
    """How far rounding lets a constraint disagree with the active ones that it depends on."""
    for at in range(width + 1):
        work.trial[at] = work.point[at] + work.scale[at] * work.step[at]
    work.active[rank], work.shares[rank], total = node, 1.0, 0.0
    for row in range(rank + 1):
        if graph.kinds[work.active[row]] <= AT_MOST:
            total += abs(work.shares[row]) * measure(graph, work, work.active[row], work.trial)[2]
    return total


@subroutine
def shortest_step(graph: Graph, work: Workspace, count: int, width: int) -> tuple[bool, int]:
    """Find the `step` that brings the `residuals` of the first `count` enforced to 0 or below.

    Returns whether there is one, and how many constraints in `active` decide it or rule it out.
    Equations must come first among the enforced.
    """
    for at in range(width):
        work.step[at] = 0.0
    rank, reach, start, defers = 0, 0.0, 0, False
    for at in range(count):
        node = work.enforced[at]
        is_long = graph.starts[node + 1] - graph.starts[node] > _LONG and graph.kinds[node] != EQUAL
        work.states[node] = _DEFERRED if is_long else _WAITING
        defers |= is_long
    for _ in range(_PASSES * (count + 1)):
        node, broken_by, start = _most_broken(graph, work, count, reach, start)
        if node < 0 and not defers:
            return True, rank
        if node < 0:
            defers = False
            for at in range(count):
                if work.states[work.enforced[at]] == _DEFERRED:
                    work.states[work.enforced[at]] = _WAITING
            continue
        multiplier, side = 0.0, work.sides[node] or copysign(1.0, broken_by)
        while True:
            squares = orthogonalize(graph, work, node, rank, width)
            _back_substitute(work, rank)
            size, blocking, length = _blocking(work, node, side, rank)
            if rank == width or sqrt(squares) <= NOISE * size:
                allowed, squares = NOISE * size * reach, 0.0
                if blocking < 0:
                    allowed += _excused(graph, work, node, rank, width)
                if abs(broken_by) <= allowed:
                    work.states[node] = _IMPLIED
                    break
                if blocking < 0:
                    return False, rank + 1
            elif side * broken_by <= length * squares:
                blocking, length = -1, side * broken_by / squares
            length *= side
            for at in range(width if squares else 0):
                work.step[at] -= length * work.direction[at]
            reach += abs(length) * sqrt(squares)
            for row in range(rank):
                work.multipliers[row] -= length * work.shares[row]
            multiplier, broken_by = multiplier + length, broken_by - length * squares
            if blocking < 0:
                _append(work, node, squares, rank, width)
                work.states[node], work.multipliers[rank] = _ACTIVE, multiplier
                rank += 1
                break
            work.states[work.active[blocking]] = _WAITING
            _drop(work, blocking, rank, width)
            rank -= 1
            for at in range(count):
                other = work.enforced[at]
                if work.states[other] == _IMPLIED and work.sides[other]:
                    work.states[other] = _WAITING
    raise ArithmeticError("project did not converge: the rules are too close to dependent")


@partial(jit, allocates=False)
def solve_active(
    graph: Graph,
    work: Workspace,
    points: Array,
    sums: Array,
    parameters: Array,
    scales: Array,
    is_active: Array,
    multipliers: Array,
) -> None:
    """Move each row of `points` the least, so that the active constraints have these `sums`.

    Constant terms are left out, and empty `sums` stand for zeros. This is the projection's
    derivative, and its own.
    """
    for row in range(len(points)):
        own_parameters, own_scales = parameters[row % len(parameters)], scales[row % len(scales)]
        is_new = row == 0 or len(parameters) > 1 or len(scales) > 1
        for index in range(len(graph.part_nodes) - 1):
            part, rank = part_of(graph, index), 0
            load_row(graph, work, index, points[row], own_scales)
            if is_new:
                load_coefficients(graph, work, part, own_parameters, 0.0)
            work.point[part.width] = 0.0
            for node in range(part.first, part.last):
                if not is_active[row, node]:
                    continue
                squares = orthogonalize(graph, work, node, rank, part.width)
                _append(work, node, squares, rank, part.width)
                excess = -sums[row, node] if len(sums) else 0.0
                excess += dot(graph, work.coefficients, node, work.point)
                excess -= _inner(work.along, work.multipliers, rank)
                work.multipliers[rank] = excess / sqrt(squares)
                rank += 1
            if not rank:
                continue
            for at in range(part.width):
                work.step[at] = 0.0
            for place in range(rank):
                work.along[place] = work.multipliers[place]
                _subtract(work.step, work.along[place], work.basis, place, part.width)
            _back_substitute(work, rank)
            for place in range(rank):
                multipliers[row, work.active[place]] = work.shares[place]
            for at in range(part.width):
                column = graph.columns[graph.part_columns[index] + at]
                points[row, column] += work.scale[at] * work.step[at]
