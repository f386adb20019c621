"""Joins the circuits of independent components into one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kcompile.support.budget import Budget, checked
from kcompile_runtime.ir.gate_graph import Circuit

# Each edge and gate is an int64, held twice while the parts are joined.
_BYTES_PER_ENTRY = 16


class Copies(NamedTuple):
    """A component's circuit, and for each copy of it, the names of its kept variables."""

    circuit: Circuit
    variables: Sequence[Sequence[int]]


def assemble(sizes: Sequence[int], parts: Sequence[Copies], budget: Budget) -> Circuit:
    """The conjunction of all the copies, no two of which share a variable."""
    entries = sum(len(names) * (circuit.edges + 2 * len(circuit.is_or)) for circuit, names in parts)
    budget.foresee(_BYTES_PER_ENTRY * entries)
    all_sizes = np.array(sizes, np.int64)
    first_leaves = np.cumsum(all_sizes) - all_sizes
    next_node = int(all_sizes.sum())
    is_or, widths, children, roots = [], [], [], []
    for circuit, variables in checked(parts, budget):
        if not circuit.edges:
            continue
        names = np.array(variables, np.int64)
        # A root with one child is no gate at all.
        gates = 0 if circuit.edges == 1 else len(circuit.is_or)
        owners = np.repeat(np.arange(names.shape[1]), circuit.sizes[: names.shape[1]])
        values = np.arange(len(owners)) - circuit.first_leaves[owners]
        nodes = np.zeros((len(names), circuit.leaves + gates), np.int64)
        nodes[:, : len(owners)] = first_leaves[names[:, owners]] + values
        new_gates = next_node + np.arange(len(names) * gates)
        nodes[:, circuit.leaves :] = new_gates.reshape(len(names), gates)
        next_node += len(names) * gates
        roots.append(nodes[:, -1 if gates else circuit.children[0]])
        if gates:
            is_or.append(np.tile(circuit.is_or, len(names)))
            widths.append(np.tile(np.diff(circuit.starts), len(names)))
            children.append(nodes[:, circuit.children].ravel())
    copies = sum(map(len, roots))
    if copies != 1 or not is_or:
        is_or.append(np.zeros(1, np.bool_))
        widths.append(np.array([copies], np.int64))
        children += [np.zeros(0, np.int64), *roots]
    starts = np.cumsum(np.concatenate([np.zeros(1, np.int64), *widths]))
    return Circuit(all_sizes, np.concatenate(is_or), starts, np.concatenate(children))
