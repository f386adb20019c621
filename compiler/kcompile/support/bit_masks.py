"""Sets of a variable's values, as the bits of an integer."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

Literal = tuple[int, int]
"""(variable, mask): the variable's value is one whose bit is set. Of a bool, 0b10 is true."""

Bounds = tuple[int, ...]
"""The start and the stop of each run of set bits in a mask."""

MANY_VALUES = 24
"""Past so many values, a set is better handled in runs than a value at a time."""

_MOST_BITS_ONE_BY_ONE = 64
_MOST_BOUNDS = 6


def lowest_bit(number: int) -> int:
    """The largest power of two that divides the number, or 0 for 0."""
    return number & -number


def highest_bit(number: int) -> int:
    """The largest power of two that is at most the number, which is positive."""
    return 1 << (number.bit_length() - 1)


def bits(mask: int) -> list[int]:
    """The positions of the set bits, lowest first."""
    if mask.bit_count() > _MOST_BITS_ONE_BY_ONE:
        return [at for at, digit in enumerate(f"{mask:b}"[::-1]) if digit == "1"]
    found = []
    while mask:
        found.append(highest := mask.bit_length() - 1)
        mask ^= 1 << highest
    return found[::-1]


def blocks(mask: int) -> list[range]:
    """The set bits as a few runs, each aligned to its length, which is a power of two.

    Masks of many values have most of their blocks in common, so work on a block can be shared.
    """
    found = []
    bounds = bits(_changes(mask))
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        while start < stop:
            alignment = lowest_bit(start) or stop
            length = min(highest_bit(stop - start), alignment)
            found.append(range(start, start + length))
            start += length
    return found


def compact(mask: int) -> Bounds | int:
    """The mask's bounds if they are few, which take far less memory in a large domain."""
    changes = _changes(mask)
    return tuple(bits(changes)) if changes.bit_count() <= _MOST_BOUNDS else mask


def members(values: Bounds | int) -> Iterable[int]:
    """The values in what `compact` gives."""
    if isinstance(values, int):
        return bits(values)
    return chain(*map(range, values[::2], values[1::2]))


def _changes(mask: int) -> int:
    """A bit wherever the mask differs from the bit below: at each run's start and its stop."""
    return mask ^ (mask << 1)
