"""A hash table for kernels, which numbers rows of integers as they are first seen."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kcompile.support.budget import Budget
from kcompile.support.native import STEPS_PER_CALL, Array, grown, kernel, subroutine

_MULTIPLIER = 0x2545F491
_HASH_BITS = 0x7FFFFFFF


class RowTable(NamedTuple):
    """Row r is `entries[starts[r]:starts[r + 1]]`, and there are `filled[0]` of them.

    A slot has a row's hash in its upper half and its number plus 1 in the lower, or is 0.
    """

    filled: Array
    starts: Array
    entries: Array
    slots: Array


def row_table(rows: int, entries: int, budget: Budget) -> RowTable:
    """An empty one with this much room."""
    slots = 2 << rows.bit_length()
    budget.foresee(8 * (rows + slots) + 4 * entries)
    return RowTable(
        np.zeros(1, np.int64),
        np.zeros(rows + 1, np.int64),
        np.zeros(entries, np.int32),
        np.zeros(slots, np.int64),
    )


def with_room(table: RowTable, rows: int, entries: int, budget: Budget) -> RowTable:
    """The same, with room for so many more."""
    count = int(table.filled[0])
    starts = grown(table.starts, count + rows + 1, budget)
    slots = table.slots
    if len(slots) < 2 * (count + rows):
        length = 2 << (count + rows).bit_length()
        budget.foresee(8 * length)
        slots = np.zeros(length, np.int64)
        for start in range(0, len(table.slots), STEPS_PER_CALL):
            part = table.slots[start : start + STEPS_PER_CALL]
            _move_slots(budget, part[part != 0], slots)
    longer = grown(table.entries, int(starts[count]) + entries, budget)
    return RowTable(table.filled, starts, longer, slots)


@kernel
def _move_slots(filled: Array, slots: Array) -> None:
    mask = len(slots) - 1
    for content in filled:
        slot = (content >> 32) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = content


@subroutine
def has_room(table: RowTable, rows: int, entries: int) -> bool:
    count = table.filled[0]
    return bool(
        count + rows < len(table.starts)
        and 2 * (count + rows) <= len(table.slots)
        and table.starts[count] + entries <= len(table.entries)
    )


@subroutine
def next_start(table: RowTable) -> int:
    """Where in `entries` to write a row that is to be numbered."""
    start: int = table.starts[table.filled[0]]
    return start


@subroutine
def number_of(table: RowTable, stop: int) -> int:
    """The number of the row that has been written from `next_start` to `stop`."""
    counter, starts, entries, slots = table
    count: int = counter[0]
    row = entries[starts[count] : stop]
    code = 0
    for entry in row:
        code = (code + entry + 3) * _MULTIPLIER
        code = (code ^ (code >> 29)) & _HASH_BITS
    mask = len(slots) - 1
    slot = code & mask
    while slots[slot]:
        if slots[slot] >> 32 == code:
            number: int = (slots[slot] & _HASH_BITS) - 1
            if _are_equal(row, entries[starts[number] : starts[number + 1]]):
                return number
        slot = (slot + 1) & mask
    slots[slot] = (code << 32) | (count + 1)
    starts[count + 1] = stop
    counter[0] = count + 1
    return count


@subroutine
def _are_equal(one: Array, other: Array) -> bool:
    if len(one) != len(other):
        return False
    at = 0
    while at < len(one) and one[at] == other[at]:
        at += 1
    return at == len(one)


@subroutine
def sort_row(row: Array) -> None:
    """Shell's method, since numba's own sort allocates."""
    gap = len(row)
    while gap > 1:
        gap = gap // 3 + 1 if gap > 8 else 1
        for at in range(gap, len(row)):
            entry, place = row[at], at
            while place >= gap and row[place - gap] > entry:
                row[place] = row[place - gap]
                place -= gap
            row[place] = entry
