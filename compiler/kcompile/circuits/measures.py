"""What the passes read off a circuit."""

from __future__ import annotations

import numpy as np

from kcompile.support.budget import Budget
from kcompile.support.native import STEPS_PER_CALL, Array, kernel
from kcompile_runtime.ir.gate_graph import Circuit


def root_of(circuit: Circuit) -> int:
    return circuit.leaves + len(circuit.is_or) - 1


def is_false(circuit: Circuit) -> bool:
    return bool(circuit.is_or[-1]) and not circuit.edges


def parent_counts(circuit: Circuit) -> Array:
    return np.bincount(circuit.children, minlength=root_of(circuit) + 1)


def edge_owners(circuit: Circuit) -> Array:
    """For each edge, the node that it leads down from."""
    gates = np.arange(circuit.leaves, root_of(circuit) + 1, dtype=np.int32)
    return np.repeat(gates, np.diff(circuit.starts))


def heights_of(circuit: Circuit, budget: Budget) -> Array:
    """For each node, the longest way down to a leaf."""
    heights = np.zeros(root_of(circuit) + 1, np.int32)
    batch = STEPS_PER_CALL // 4
    for gate in range(0, len(circuit.is_or), batch):
        starts = circuit.starts[gate : gate + batch + 1]
        _fill_heights(budget, starts, circuit.children, heights, circuit.leaves + gate)
    return heights


@kernel
def _fill_heights(starts: Array, children: Array, heights: Array, first: int) -> None:
    for gate in range(len(starts) - 1):
        height = 0
        for child in children[starts[gate] : starts[gate + 1]]:
            if heights[child] > height:
                height = heights[child]
        heights[first + gate] = height + 1
