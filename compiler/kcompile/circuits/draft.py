"""A circuit while a pass rewrites it, and the way back to a `Circuit`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kcompile.circuits.builder import CircuitBuilder
from kcompile.circuits.gate_table import GateTable, as_circuit, gates_in, join, leaf_spans
from kcompile.support.budget import Budget
from kcompile.support.native import STEPS_PER_CALL, Array, kernel, require_32_bits, subroutine
from kcompile.support.row_table import row_table
from kcompile_runtime.ir.gate_graph import Circuit

_UNSEEN = -3


class Draft(NamedTuple):
    """Node n has `children[starts[n]:stops[n]]`, which may be later nodes. A leaf has none."""

    is_or: Array
    starts: Array
    stops: Array
    children: Array
    used: Array
    """How many nodes there are, and how much of `children` is taken."""


def draft_of(
    leaves: int, is_or: Array, widths: Array, children: Array, budget: Budget, room: int = 0
) -> Draft:
    """These gates, with `room` for so many more gates and as many edges."""
    nodes, edges = leaves + len(is_or), len(children)
    require_32_bits(max(nodes, edges) + room)
    budget.foresee(9 * nodes + 4 * edges)
    draft = Draft(
        np.zeros(nodes + room, np.int8),
        np.zeros(nodes + room, np.int32),
        np.zeros(nodes + room, np.int32),
        np.zeros(edges + room, np.int32),
        np.array([nodes, edges], np.int64),
    )
    draft.is_or[leaves:nodes] = is_or
    draft.stops[leaves:nodes] = np.cumsum(widths)
    draft.starts[leaves:nodes] = draft.stops[leaves:nodes] - widths
    draft.children[:edges] = children
    return draft


def redraft(circuit: Circuit, budget: Budget, room: int = 0) -> Draft:
    widths = np.diff(circuit.starts)
    return draft_of(circuit.leaves, circuit.is_or, widths, circuit.children, budget, room)


@subroutine
def new_gate(draft: Draft, kind: int) -> int:
    """A gate without children. Until the next is made, `add_child` can give it some."""
    node: int = draft.used[0]
    draft.used[0] = node + 1
    draft.is_or[node] = kind
    draft.starts[node] = draft.stops[node] = draft.used[1]
    return node


@subroutine
def add_child(draft: Draft, node: int, child: int) -> None:
    draft.children[draft.used[1]] = child
    draft.used[1] += 1
    draft.stops[node] += 1


def finished(draft: Draft, sizes: Array, root: int, budget: Budget) -> Circuit:
    """What lies below the root, in order, with constants folded and equal gates merged."""
    spans = leaf_spans(sizes)
    leaves, (nodes, edges) = len(spans), draft.used.tolist()
    if root < leaves:
        return CircuitBuilder(sizes).circuit(root)
    rows = row_table(nodes - leaves, nodes - leaves + edges, budget)
    renamed = np.full(nodes, _UNSEEN, np.int32)
    renamed[:leaves] = np.arange(leaves)
    stack = np.zeros(nodes + 1, np.int32)
    stack[0], height = root, 1
    gates, unread = GateTable(rows, leaves, spans), draft.starts[:nodes].copy()
    while height:
        height = _rebuild(budget, draft, gates, renamed, unread, stack, height)
    return pruned(sizes, *gates_in(rows, budget), int(renamed[root]), budget)


def pruned(
    sizes: Array, is_or: Array, widths: Array, children: Array, root: int, budget: Budget
) -> Circuit:
    """What lies below the root, of gates that are in order and as `join` makes them."""
    leaves = int(sizes.sum())
    is_read = np.zeros(leaves + len(is_or), np.bool_)
    is_read[children] = True
    if root >= leaves and root + 1 == len(is_read) and is_read[leaves:-1].all():
        return as_circuit(sizes, is_or, widths, children)
    return finished(draft_of(leaves, is_or, widths, children, budget), sizes, root, budget)


def substitute(
    circuit: Circuit, builder: CircuitBuilder, nodes: Sequence[int], budget: Budget
) -> Circuit:
    """The circuit over the builder's variables, with one of its `nodes` in place of each leaf."""
    first = builder.leaves + len(builder.is_or)
    renamed = np.concatenate([np.array(nodes, np.int64), first + np.arange(len(circuit.is_or))])
    is_or = np.concatenate([np.array(builder.is_or, np.bool_), circuit.is_or])
    widths = np.concatenate([np.fromiter(map(len, builder.children), int), np.diff(circuit.starts)])
    own_children = np.fromiter(chain.from_iterable(builder.children), np.int64)
    children = np.concatenate([own_children, renamed[circuit.children]])
    draft = draft_of(builder.leaves, is_or, widths, children, budget)
    return finished(draft, np.array(builder.sizes, np.int64), int(renamed[-1]), budget)


@kernel
def _rebuild(
    draft: Draft, gates: GateTable, renamed: Array, unread: Array, stack: Array, height: int
) -> int:
    """Depth first, renaming each gate's children in place. Gives the stack's new height."""
    is_or, starts, stops, children, _ = draft
    for _step in range(STEPS_PER_CALL // 8):
        node = stack[height - 1]
        edge, stop = unread[node], stops[node]
        while edge < stop:
            child = children[edge]
            if child >= 0:
                if renamed[child] == _UNSEEN:
                    unread[node] = edge
                    stack[height] = child
                    height += 1
                    break
                children[edge] = renamed[child]
            edge += 1
        else:
            renamed[node] = join(gates, is_or[node], children, starts[node], stop)
            height -= 1
            if not height:
                break
    return height
