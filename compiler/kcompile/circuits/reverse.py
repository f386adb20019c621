"""Turns the upper part of a circuit round, so that it is computed from the root down.

Each product has a *main* factor, its deepest, and following these gives ways down from the root.
For any cut across all the ways, the root is the sum of each node on the cut times the ways to it.
A sum then has an edge for each way into a node, not out of it, and needs none if there is just one.

Two ways to a node exclude each other, since they do so together with the node, which can be true
and shares no variable with them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kcompile.circuits.builder import TRUE
from kcompile.circuits.draft import draft_of, finished
from kcompile.circuits.measures import edge_owners, heights_of, root_of
from kcompile.support.budget import Budget
from kcompile.support.native import STEPS_PER_CALL, Array, kernel
from kcompile_runtime.ir.gate_graph import Circuit

# Less is not worth the time of building the circuit again.
_LEAST_SAVING = 0.02
# A product with the node's ways, and the root's edge to it.
_EDGES_ON_THE_CUT = 3
_BYTES_PER_EDGE = 48


class _Ways(NamedTuple):
    """By node: how many ways lead in, whether it is needed as it is, and its main factor's edge."""

    counts: Array
    stays: Array
    mains: Array


def reverse(circuit: Circuit, budget: Budget) -> Circuit:
    """Cuts where it saves the most edges."""
    if len(circuit.is_or) == 1:
        return circuit
    budget.foresee(_BYTES_PER_EDGE * circuit.edges)
    heights = heights_of(circuit, budget)
    depths = heights[-1] - heights[circuit.leaves :]
    # numpy sorts short integers in linear time.
    gates = np.argsort(depths.astype(np.min_scalar_type(heights[-1])), kind="stable")
    ways = _Ways(*np.zeros((3, len(heights)), np.int32))
    ways.counts[-1] = 1
    savings = np.zeros(len(gates), np.int64)
    arrays = circuit.is_or, circuit.starts, circuit.children
    batch = STEPS_PER_CALL // 4
    for start in range(0, len(gates), batch):
        part = slice(start, start + batch)
        _follow_ways(budget, *arrays, heights, ways, gates[part], savings[part])
    upper = gates[: _best_cut(savings, circuit.edges)] + circuit.leaves
    return (
        _reversed(circuit, upper[ways.counts[upper] > 0], ways, budget) if len(upper) else circuit
    )


def _best_cut(savings: Array, edges: int) -> int:
    """How many of the gates, which are listed from the root down, are best reversed."""
    saved = np.cumsum(savings)
    return int(saved.argmax()) + 1 if saved.max() > _LEAST_SAVING * edges else 0


@kernel
def _follow_ways(
    is_or: Array,
    starts: Array,
    children: Array,
    heights: Array,
    ways: _Ways,
    gates: Array,
    savings: Array,
) -> None:
    """For each of the gates, the edges saved by moving the cut below it."""
    counts, stays, mains = ways
    leaves = len(heights) - len(is_or)
    for place, gate in enumerate(gates):
        node, start, stop = leaves + gate, starts[gate], starts[gate + 1]
        if stays[node]:
            for child in children[start:stop]:
                stays[child] = True
        if not counts[node]:
            continue
        saved = _EDGES_ON_THE_CUT - (stop - start if stays[node] else 0)
        if is_or[gate]:
            saved += stop - start
        else:
            main = start
            for edge in range(start + 1, stop):
                if heights[children[edge]] > heights[children[main]]:
                    stays[children[main]] = True
                    main = edge
                else:
                    stays[children[edge]] = True
            mains[node], start, stop = main, main, main + 1
        for child in children[start:stop]:
            earlier = counts[child]
            counts[child] = earlier + 1
            # The second way brings the sum of the ways, and with it an edge for the first.
            saved -= _EDGES_ON_THE_CUT if earlier == 0 else 2 if earlier == 1 else 1
        savings[place] = saved


def _reversed(circuit: Circuit, upper: Array, ways: _Ways, budget: Budget) -> Circuit:
    """The old gates stay. After them come the upper products, with their ways for their main
    factors; each node's sum of ways; its product with that, if it is on the cut; and the root.
    """
    leaves, children, owners = circuit.leaves, circuit.children, edge_owners(circuit)
    nodes, widths = root_of(circuit) + 1, np.diff(circuit.starts)
    is_upper, is_product = np.zeros((2, nodes), np.bool_)
    is_upper[upper] = True
    is_product[leaves:] = is_upper[leaves:] & ~circuit.is_or
    products = np.flatnonzero(is_product)
    leads_down = (is_upper & ~is_product)[owners]
    leads_down[ways.mains[products]] = True
    sources, targets = owners[leads_down], children[leads_down]
    counts = np.bincount(targets, minlength=nodes)
    reached = np.flatnonzero(counts)
    cut = reached[~is_upper[reached]]
    budget.check()

    ways_in = np.full(nodes, TRUE, np.int32)
    ways_in[reached] = nodes + len(products) + np.arange(len(reached))
    ways_out = ways_in.copy()
    ways_out[products] = nodes + np.arange(len(products))
    factors = children.astype(np.int32)
    factors[ways.mains[products]] = ways_in[products]
    first_on_cut = nodes + len(products) + len(reached)
    parts: list[tuple[Array | bool, Array, Array]] = [
        (circuit.is_or, widths, children),
        (False, widths[products - leaves], factors[is_product[owners]]),
        (True, counts[reached], ways_out[sources[np.argsort(targets, kind="stable")]]),
        (False, np.full(len(cut), 2), np.column_stack([ways_in[cut], cut]).ravel()),
        (True, np.array([len(cut)]), first_on_cut + np.arange(len(cut))),
    ]
    draft = draft_of(
        leaves,
        np.concatenate([np.broadcast_to(kind, len(part)) for kind, part, _ in parts]),
        np.concatenate([part for _, part, _ in parts], dtype=np.int32),
        np.concatenate([part for _, _, part in parts], dtype=np.int32),
        budget,
    )
    del parts, factors, owners, sources, targets
    return finished(draft, circuit.sizes, first_on_cut + len(cut), budget)
