"""Compiles along an elimination tree, with a sparse table at each node.

A first pass goes down the tree and finds each node's states: the distinct things that the
variables above can still ask of its subtree (see `layout`). A second pass comes back up and
eliminates each variable, making a gate for each state. Where the tree is a chain and the
constraint a path, this is the frontier method.

Below an existential variable, a state is the set of all that its values could ask, as in the subset
construction. That keeps or-gates deterministic after the variable is projected out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from kcompile.backends.builder import FALSE, TRUE, CircuitBuilder
from kcompile.backends.component import Component, connected, scope
from kcompile.backends.layout import Layout, Step
from kcompile.backends.tree import JUNCTION, elimination_tree
from kcompile.backends.work import WORK_PER_YIELD, Attempt
from kcompile.budget import Budget

_STATES_WORTH_LOOKAHEAD = 24
# Long states count for their memory, too.
_BITS_PER_WORK = 512
_NOTHING_ASKED = frozenset([0])


class _Table(dict[Any, int]):
    """Numbers states as they are first seen."""

    def __missing__(self, state: Any) -> int:
        number = self[state] = len(self)
        return number


def eliminate(component: Component, order: Sequence[int], budget: Budget) -> Attempt:
    """`order` lists the variables from the root down; they are eliminated last to first."""
    scopes = [scope(constraint) for constraint in component.constraints]
    tree = elimination_tree(order, scopes + _existential_scopes(component, scopes))
    layout = Layout(component, tree, budget)
    count = len(tree.variables)
    tables = {0: _Table({_NOTHING_ASKED if component.existential else 0: 0})}
    rows: list[list[Any]] = []
    work = 0
    for node, variable in enumerate(tree.variables):
        states = tables.pop(node)
        below = [tables.setdefault(child, _Table()) for child in tree.children[node]]
        rows.append([])
        expand = _part if variable == JUNCTION else _branch
        for row, cost in expand(layout, node, states, below):
            rows[node].append(row)
            work += cost
            if work > WORK_PER_YIELD:
                yield work, 0.7 * node / count
                work = 0
        work += 10

    builder = component.builder()
    gates: dict[int, list[int]] = {}
    for node in reversed(range(count)):
        variable = tree.variables[node]
        made = [gates.pop(child) for child in tree.children[node]]
        gates[node] = []
        for row in rows.pop():
            if variable == JUNCTION:
                gate = builder.conjoin(map(list.__getitem__, made, row))
            else:
                gate = _decision(builder, variable, row, made[0] if made else [TRUE])
            gates[node].append(gate)
            work += 1 + len(row)
            if work > WORK_PER_YIELD:
                yield work, 1 - 0.3 * node / count
                work = 0
    yield work, 1.0
    return builder, gates[0][0]


def _existential_scopes(component: Component, scopes: list[list[int]]) -> list[list[int]]:
    """All that linked existential variables touch. A set of states cannot part at a junction."""
    if not component.existential:
        return []
    touching = [each for each in scopes if not component.existential.isdisjoint(each)]
    groups = connected([[v for v in each if v in component.existential] for each in touching])
    return [sorted({v for index in group for v in touching[index]}) for group in groups]


def _part(
    layout: Layout, node: int, states: _Table, below: list[_Table]
) -> Iterator[tuple[list[int], int]]:
    """At a junction: each state's share for each subtree, and the work."""
    starts = [layout.offsets[child] - layout.offsets[node] for child in layout.tree.children[node]]
    # The last subtree is the largest, and needs no mask.
    masks = [(1 << stop - start) - 1 for start, stop in pairwise(starts)]
    shares = list(zip(below, starts, [*masks, -1], strict=False))
    for state in states:
        if layout.component.existential:
            row = [
                table[_state_set({each >> start & mask for each in state})]
                for table, start, mask in shares
            ]
            yield row, len(row) * (1 + len(state))
        else:
            row = [table[state >> start & mask] for table, start, mask in shares]
            yield row, len(row) + state.bit_length() // _BITS_PER_WORK


def _branch(
    layout: Layout, node: int, states: _Table, below: list[_Table]
) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """At a variable: each state's masks of values with the states they lead to, and the work."""
    variable = layout.tree.variables[node]
    step = Step(layout, variable)
    table = below[0] if below else _Table()
    width = layout.widths[variable]
    run = (1 << width) - 1
    existential = layout.component.existential
    is_crowded = existential or len(states) >= _STATES_WORTH_LOOKAHEAD
    domains, values, spares = layout.lookahead(node + 1) if is_crowded else (0, 0, 0)

    def successors(state: int) -> list[tuple[int, int]]:
        rest = state >> width
        moves = step[state & run]
        step.work += 2 + len(moves) * rest.bit_length() // _BITS_PER_WORK
        return [
            (mask, following)
            for mask, added in moves
            if (domains & ~(following := rest | added)) + values & spares == spares
        ]

    for state in states:
        if existential:
            moves = _subset_moves(state, successors, variable in existential)
            step.work += len(moves) * len(state)
            row = [(mask, table[following]) for mask, following in moves]
        else:
            row = [(mask, table[following]) for mask, following in successors(state)]
        yield row, step.work + len(row)
        step.work = 0
    step.finish()


def _state_set(states: set[int]) -> frozenset[int]:
    return _NOTHING_ASKED if 0 in states else frozenset(states)


def _subset_moves(
    states: frozenset[int], successors: Callable[[int], list[tuple[int, int]]], is_existential: bool
) -> list[tuple[int, frozenset[int]]]:
    moves = [move for state in sorted(states) for move in successors(state)]
    if is_existential:
        return [(1, _state_set({following for _, following in moves}))] if moves else []
    by_value: dict[int, set[int]] = {}
    for mask, following in moves:
        while mask:
            by_value.setdefault(mask & -mask, set()).add(following)
            mask &= mask - 1
    return [(value, _state_set(reached)) for value, reached in by_value.items()]


def _decision(
    builder: CircuitBuilder, variable: int, row: list[tuple[int, int]], below: list[int]
) -> int:
    masks: dict[int, int] = {}
    for mask, state in row:
        gate = below[state]
        if gate != FALSE:
            masks[gate] = masks.get(gate, 0) | mask
    return builder.disjoin(
        [builder.conjoin((builder.literal(variable, mask), gate)) for gate, mask in masks.items()]
    )
