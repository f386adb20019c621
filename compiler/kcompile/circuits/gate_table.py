"""What `CircuitBuilder` is to Python, for kernels: one copy of each distinct gate, in arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kcompile.circuits.builder import FALSE, TRUE
from kcompile.support.budget import Budget
from kcompile.support.native import Array, require_32_bits, subroutine
from kcompile.support.row_table import RowTable, next_start, number_of, sort_row
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.ir.variable_table import first_of_each

AND, OR = 0, 1


class GateTable(NamedTuple):
    """A row is `AND` or `OR` and then the sorted children. Row r is node `first + r`."""

    rows: RowTable
    first: int
    spans: Array
    """For each leaf, its variable's size if it is that variable's first, or else 0."""


def leaf_spans(sizes: Array) -> Array:
    spans = np.zeros(sizes.sum(), np.int64)
    spans[first_of_each(sizes)] = sizes
    return spans


@subroutine
def join(gates: GateTable, kind: int, operands: Array, start: int, stop: int) -> int:
    """The node for a gate over a slice of `operands`. The table must have room for it."""
    rows, first, spans = gates
    entries = rows.entries
    neutral, absorbing = (FALSE, TRUE) if kind else (TRUE, FALSE)
    head = next_start(rows)
    entries[head] = kind
    end = head + 1
    is_sorted = True
    latest = 0
    for node in operands[start:stop]:
        if node >= 0:
            is_sorted = is_sorted and latest <= node
            entries[end] = latest = node
            end += 1
        elif node == absorbing:
            return absorbing
    count = end - head - 1
    if count < 2:
        return latest if count else neutral
    if not is_sorted:
        sort_row(entries[head + 1 : end])
    least = entries[head + 1]
    is_run_of_leaves = least < len(spans) and entries[end - 1] == least + count - 1
    if kind and is_run_of_leaves and spans[least] == count:
        return TRUE
    return first + number_of(rows, end)


def gates_in(rows: RowTable, budget: Budget) -> tuple[Array, Array, Array]:
    """Whether each gate is an or-gate, how many children it has, and all the children."""
    starts = rows.starts[: rows.filled[0] + 1]
    entries = rows.entries[: starts[-1]]
    budget.foresee(2 * entries.nbytes + starts.nbytes)
    return entries[starts[:-1]] == OR, np.diff(starts) - 1, np.delete(entries, starts[:-1])


def as_circuit(sizes: Array, is_or: Array, widths: Array, children: Array) -> Circuit:
    """The last gate is the root."""
    require_32_bits(int(sizes.sum()) + len(widths) + len(children))
    starts = np.zeros(len(widths) + 1, np.int64)
    np.cumsum(widths, out=starts[1:])
    return Circuit(sizes, is_or, starts, children.astype(np.int64, copy=False))
