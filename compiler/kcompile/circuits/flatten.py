"""Merges a gate into its only parent when both are of one kind."""

from __future__ import annotations

import numpy as np

from kcompile.circuits.gate_table import as_circuit
from kcompile.circuits.measures import edge_owners, parent_counts
from kcompile.support.budget import Budget
from kcompile_runtime.ir.gate_graph import Circuit

_BYTES_PER_EDGE = 40


def flatten(circuit: Circuit, budget: Budget) -> Circuit:
    budget.foresee(_BYTES_PER_EDGE * circuit.edges)
    leaves, children, owners = circuit.leaves, circuit.children, edge_owners(circuit)
    kinds = np.concatenate([np.full(leaves, -1, np.int8), circuit.is_or])
    merges = (parent_counts(circuit) == 1)[children] & (kinds[children] == kinds[owners])
    if not merges.any():
        return circuit
    merged = children[merges]
    homes = np.arange(len(kinds), dtype=np.int32)
    homes[merged] = owners[merges]
    stays = np.ones(len(kinds), np.bool_)
    stays[merged] = False
    # Each round halves the way to the gate that takes the children in the end.
    while len(merged := merged[~stays[homes[merged]]]):
        budget.check()
        homes[merged] = homes[homes[merged]]
    renamed = np.cumsum(stays, dtype=np.int32) - 1
    owners, children = renamed[homes[owners[~merges]]], renamed[children[~merges]]
    budget.check()
    children = children[np.argsort(owners, kind="stable")]
    widths = np.bincount(owners)[leaves:]
    return as_circuit(circuit.sizes, circuit.is_or[stays[leaves:]], widths, children)
