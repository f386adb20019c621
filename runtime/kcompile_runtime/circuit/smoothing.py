"""Making a circuit smooth, so that a marginal is a sum of positive terms.

In `not a or (a and b)`, the first branch leaves b free. It becomes `not a and (b or not b)`.
The gate for a set of free variables is the product of those for the set's two halves, so sets
that overlap share most of their gates.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.ir.gate_graph import Circuit


def smooth(circuit: Circuit, wanted: NDArray[np.bool_]) -> Circuit:
    """An equivalent circuit in which every path mentions each of the `wanted` variables."""
    owners = np.repeat(np.arange(len(circuit.sizes)), circuit.sizes)
    # In the order of first use, a gate's variables lie close together.
    used = owners[circuit.children[circuit.children < circuit.leaves]]
    variables, first_uses = np.unique(np.concatenate([used, owners]), return_index=True)
    order = variables[np.argsort(first_uses)]
    order = order[wanted[order]]
    builder = _Smoother(circuit, order.tolist())
    ranks = np.full(len(wanted), -1)
    ranks[order] = np.arange(len(order))

    # A scope is a set of ranks, as the bits of an integer. It is dropped after its last reader.
    leaf_ranks = ranks[owners].tolist()
    scopes: dict[int, int] = {}
    readers = np.bincount(circuit.children, minlength=circuit.leaves + len(circuit.is_or)).tolist()
    renamed = list(range(circuit.leaves))

    def take_scope(node: int) -> int:
        if node < circuit.leaves:
            return 0 if leaf_ranks[node] < 0 else 1 << leaf_ranks[node]
        readers[node] -= 1
        return scopes[node] if readers[node] else scopes.pop(node)

    starts, edges = circuit.starts.tolist(), circuit.children.tolist()
    whole = 0
    for gate, is_or in enumerate(circuit.is_or.tolist()):
        children = [renamed[child] for child in edges[starts[gate] : starts[gate + 1]]]
        parts = [take_scope(child) for child in edges[starts[gate] : starts[gate + 1]]]
        whole = 0
        for part in parts:
            whole |= part
        if is_or:
            pairs = zip(children, parts, strict=True)
            children = [builder.with_free(child, whole ^ part) for child, part in pairs]
        scopes[circuit.leaves + gate] = whole
        renamed.append(builder.gate(is_or, children))
    builder.gate(False, [builder.with_free(renamed[-1], whole ^ ((1 << len(order)) - 1))])
    return builder.circuit()


class _Smoother:
    def __init__(self, original: Circuit, order: list[int]) -> None:
        self._original, self._order = original, order
        self._is_or: list[bool] = []
        self._starts: list[int] = [0]
        self._children: list[int] = []
        self._free_gates: dict[tuple[int, int], int] = {}

    def gate(self, is_or: bool, children: list[int]) -> int:
        self._is_or.append(is_or)
        self._children += children
        self._starts.append(len(self._children))
        return self._original.leaves + len(self._is_or) - 1

    def with_free(self, node: int, ranks: int) -> int:
        return self.gate(False, [node, self._free(0, ranks)]) if ranks else node

    def circuit(self) -> Circuit:
        arrays = (np.array(part, np.int64) for part in (self._starts, self._children))
        return Circuit(self._original.sizes, np.array(self._is_or, bool), *arrays)

    def _free(self, first: int, ranks: int) -> int:
        """The gate for the variables of rank `first + b`, for each bit b. It nests log n deep."""
        skipped = (ranks & -ranks).bit_length() - 1
        key = first, ranks = first + skipped, ranks >> skipped
        if key not in self._free_gates:
            last = first + ranks.bit_length() - 1
            if first == last:
                variable = self._order[first]
                leaf = int(self._original.first_leaves[variable])
                values = range(leaf, leaf + int(self._original.sizes[variable]))
                self._free_gates[key] = self.gate(True, list(values))
            else:
                # Cut at the roundest rank in between, which other sets cut at too.
                level = (first ^ last).bit_length() - 1
                middle = last >> level << level
                below = self._free(first, ranks & ((1 << (middle - first)) - 1))
                above = self._free(middle, ranks >> (middle - first))
                self._free_gates[key] = self.gate(False, [below, above])
        return self._free_gates[key]
