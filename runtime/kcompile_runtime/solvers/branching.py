"""The nearest point under disjunctions, by branch and bound.

Each step projects on the constraints that must hold so far, and branches on a disjunction that the
result breaks. The *level* of a node is the depth of the choice that demands it, 0 for a rule. A
dead end depends only on the levels of its active constraints, so the search jumps over the rest.
"""

from __future__ import annotations

import inspect
import zlib
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kcompile_runtime.circuit.jit import Function, jit, subroutine
from kcompile_runtime.direct.lowering.linear_system import ALL, ANY, EQUAL, GUARD, Graph
from kcompile_runtime.solvers.active_set import (
    Array,
    Part,
    Workspace,
    load_coefficients,
    load_row,
    part_of,
)
from kcompile_runtime.solvers.valid_point import advance, settle, shortfall

NEAREST, VALID, CONFLICT, UNDECIDED, NOT_FINITE = range(5)
"""How a part ends. VALID is a point that obeys the rules, and may not be the nearest."""
BRANCHES_FOR_NEAREST = 5_000
BRANCHES_FOR_VALID = 200_000
_FREE = 2**62
_LAST_BIT = 62
_HUGE = 1e150  # Its square is finite.
_FALSE, _OPEN, _TRUE = range(3)
_CLOSER = 1 - 2.0**-48


class Tree(NamedTuple):
    """The search's memory: by node, then by depth, then by entry, and last the best answer."""

    truths: Array
    """What the guards alone say."""
    levels: Array
    gaps: Array
    """A lower bound on the distance from the point to where the node holds, or -1 if it does."""
    disjunctions: Array
    choices: Array
    floors: Array
    """The squared distance before the choice."""
    supports: Array
    """The levels that this distance depends on, as bits."""
    conflicts: Array
    """The levels that the branches tried so far depended on."""
    untried: Array
    """A branch's gap, or inf once it is tried."""
    start: Array
    best: Array
    active: Array
    """The active constraints, up to a -1: at the present point, and at the best."""
    multipliers: Array


def new_tree(graph: Graph, width: int, rank: int) -> Tree:
    def whole(*shape: int) -> Array:
        return np.empty(shape, np.int64)

    nodes = len(graph.kinds) + 1
    by_node = whole(nodes), whole(nodes), np.empty(nodes)
    by_depth = whole(nodes), whole(nodes), np.empty(nodes), whole(nodes), whole(nodes)
    answer = *np.empty((2, width + 1)), whole(2, rank + 2), np.empty((2, rank + 2))
    return Tree(*by_node, *by_depth, np.empty(len(graph.targets)), *answer)


def _compiled(function: Function) -> Function:
    # numba's cache would not notice a change to the other files whose code it holds.
    files = (Path(inspect.getfile(each)) for each in (Graph, Workspace, settle))
    function.__qualname__ += f"_{zlib.crc32(b''.join(map(Path.read_bytes, files))):x}"
    return jit(function, allocates=False)


@subroutine
def _bit(level: int) -> int:
    return 1 << min(level, _LAST_BIT)


@subroutine
def _read_guards(graph: Graph, work: Workspace, tree: Tree, part: Part) -> None:
    for node in range(part.first, part.last):
        kind, truth = graph.kinds[node], _OPEN
        if kind == GUARD:
            truth = _TRUE if work.coefficients[graph.starts[node]] > 0 else _FALSE
        elif kind > GUARD:
            truth = _TRUE if kind == ALL else _FALSE
            for entry in range(graph.starts[node], graph.starts[node + 1]):
                child = tree.truths[graph.targets[entry]]
                truth = min(truth, child) if kind == ALL else max(truth, child)
        tree.truths[node] = truth


@subroutine
def _enforce(
    graph: Graph, work: Workspace, tree: Tree, part: Part, demanded: Array, depth: int
) -> int:
    """Find the levels, and list the constraints that must hold. Returns how many, or -1."""
    levels, count, equations = tree.levels, 0, 0
    for node in range(part.first, part.last):
        levels[node] = 0 if demanded[node] else _FREE
    for level in range(1, depth + 1):
        levels[tree.choices[level]] = level
    for node in range(part.last - 1, part.first - 1, -1):
        if levels[node] == _FREE or tree.truths[node] == _TRUE:
            continue
        if tree.truths[node] == _FALSE:
            return -1
        kind, ways = graph.kinds[node], 0
        if kind < GUARD:
            work.enforced[count] = node
            if kind == EQUAL:
                work.enforced[count], work.enforced[equations] = work.enforced[equations], node
                equations += 1
            count += 1
            continue
        for entry in range(graph.starts[node], graph.starts[node + 1]):
            ways += tree.truths[graph.targets[entry]] == _OPEN
        for entry in range(graph.starts[node], graph.starts[node + 1]):
            child = graph.targets[entry]
            if (kind == ALL or ways == 1) and tree.truths[child] == _OPEN:
                levels[child] = min(levels[child], levels[node])
    return count


@subroutine
def _farthest_disjunction(graph: Graph, work: Workspace, tree: Tree, part: Part) -> int:
    """Of those that must hold and have no branch yet, the farthest from holding, or -1."""
    farthest, widest = -1, -1.0
    for node in range(part.first, part.last):
        kind, gap, is_demanded = graph.kinds[node], -1.0, tree.levels[node] != _FREE
        if tree.truths[node] == _FALSE:
            gap = inf
        elif tree.truths[node] == _OPEN and kind > GUARD:
            gap = -1.0 if kind == ALL else inf
            for entry in range(graph.starts[node], graph.starts[node + 1]):
                child = graph.targets[entry]
                gap = max(gap, tree.gaps[child]) if kind == ALL else min(gap, tree.gaps[child])
                is_demanded = is_demanded and tree.levels[child] == _FREE
            if kind == ANY and is_demanded and gap > widest:
                farthest, widest = node, gap
        elif kind < GUARD and not is_demanded:
            gap = shortfall(graph, work, node, 0)
            if gap >= 0:
                gap = gap / work.norms[node] if 0 < work.norms[node] < inf else inf
        tree.gaps[node] = gap
    return farthest


@subroutine
def _nearest_untried(graph: Graph, tree: Tree, node: int) -> int:
    nearest, least = np.int64(-1), inf
    for entry in range(graph.starts[node], graph.starts[node + 1]):
        if tree.untried[entry] < least:
            nearest, least = np.int64(entry), tree.untried[entry]
    return int(nearest)


@subroutine
def _search(
    graph: Graph,
    work: Workspace,
    tree: Tree,
    part: Part,
    demanded: Array,
    single: bool,
    enough: int,
) -> int:
    """Leave the answer in the tree. After `enough` branches, any valid point will do."""
    depth, best, width = 0, inf, part.width
    for branch in range(BRANCHES_FOR_VALID):
        if branch >= enough and best < inf:
            return VALID
        count = _enforce(graph, work, tree, part, demanded, depth)
        if count < 0:
            return CONFLICT
        for at in range(width):
            work.point[at] = tree.start[at]
        distance, rank = advance(graph, work, count, width, 0)
        blame = 0
        for at in range(rank):
            blame |= _bit(tree.levels[work.active[at]])
            tree.active[0, at], tree.multipliers[0, at] = work.active[at], work.multipliers[at]
        tree.active[0, rank] = -1
        is_closer = distance < best
        if is_closer and not settle(graph, work, count, width, single):
            is_closer, blame = False, -1
        may_branch = is_closer and count < part.last - part.first
        broken = _farthest_disjunction(graph, work, tree, part) if may_branch else -1
        if is_closer and broken < 0:
            best = distance * _CLOSER
            for at in range(width):
                tree.best[at] = work.trial[at]
            for at in range(rank + 1):
                tree.active[1, at] = tree.active[0, at]
                tree.multipliers[1, at] = tree.multipliers[0, at]
        elif is_closer:
            depth += 1
            tree.disjunctions[depth], tree.floors[depth] = broken, distance
            tree.supports[depth], tree.conflicts[depth] = blame, _bit(tree.levels[broken])
            for entry in range(graph.starts[broken], graph.starts[broken + 1]):
                tree.untried[entry] = tree.gaps[graph.targets[entry]]
            blame = _bit(depth)
        depth = _next_branch(graph, tree, depth, blame, best)
        if not depth:
            return NEAREST if best < inf else CONFLICT
    return VALID if best < inf else UNDECIDED


@subroutine
def _next_branch(graph: Graph, tree: Tree, depth: int, blame: int, best: float) -> int:
    """Change the deepest choice among the levels to `blame`. Returns its depth, or 0 if none."""
    while depth:
        if blame & _bit(depth):
            tree.conflicts[depth] |= blame
            blame, entry = (
                tree.conflicts[depth],
                _nearest_untried(graph, tree, tree.disjunctions[depth]),
            )
            if entry >= 0:
                # Past a projection on a convex set, squared distances add at least.
                if tree.floors[depth] + tree.untried[entry] ** 2 < best:
                    tree.choices[depth], tree.untried[entry] = graph.targets[entry], inf
                    break
                blame |= tree.supports[depth]
            if depth < _LAST_BIT:
                blame &= ~_bit(depth)
        depth -= 1
    return depth


@_compiled
def nearest_points(
    graph: Graph,
    work: Workspace,
    tree: Tree,
    points: Array,
    parameters: Array,
    scales: Array,
    demanded: Array,
    parts: tuple[int, int],
    rounding: tuple[bool, float],
    enough: int,
    is_active: Array,
    multipliers: Array,
    endings: Array,
) -> None:
    """Project each row of `points` in place, in a range of `parts`, and say how each part ends.

    `rounding` says whether the result is for float32, and what `satisfied` allows for that.
    """
    for row in range(len(points)):
        own_parameters, own_scales = parameters[row % len(parameters)], scales[row % len(scales)]
        is_new = row == 0 or len(parameters) > 1 or len(scales) > 1
        for index in range(parts[0], parts[1]):
            part, ending, is_finite = part_of(graph, index), NOT_FINITE, True
            load_row(graph, work, index, points[row], own_scales)
            if is_new:
                load_coefficients(graph, work, part, own_parameters, rounding[1])
                _read_guards(graph, work, tree, part)
            for at in range(part.width):
                tree.start[at] = work.point[at]
                is_finite &= abs(work.point[at]) < _HUGE * work.scale[at]
            if is_finite:
                ending = _search(graph, work, tree, part, demanded, rounding[0], enough)
            endings[row, index] = ending
            if ending > VALID:
                continue
            for at in range(part.width):
                points[row, graph.columns[graph.part_columns[index] + at]] = tree.best[at]
            at = 0
            while tree.active[1, at] >= 0:
                node = tree.active[1, at]
                is_active[row, node], multipliers[row, node] = True, tree.multipliers[1, at]
                at += 1
