"""Ground arithmetic. Every expression is a constant plus a table look-up for each operand."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import chain, combinations
from typing import Any, NamedTuple

from kcompile.grounding.ground_formulas import (
    Carry,
    Formula,
    FormulaBuilder,
    Node,
    Operand,
    Terms,
    Within,
)

Number = int | Fraction
Table = tuple[Any, ...]

_FEW_TERMS = 64
_FEW_VALUES = 256
_FEW_ENTRIES = 2**16
_VALUES_PER_ITEM = 8


class Sum(NamedTuple):
    constant: Number
    tables: dict[Operand, Table]


@lru_cache(maxsize=256)
def mask_table(mask: int, size: int) -> tuple[int, ...]:
    """1 for each value in the mask, and 0 for the others."""
    return tuple(map(int, f"{mask:0{size}b}"[::-1]))


def mask_of(flags: Iterable[bool]) -> int:
    return int("".join(["1" if flag else "0" for flag in flags])[::-1], 2)


def as_sum(formulas: FormulaBuilder, formula: Formula) -> Sum:
    """1 where the formula holds, and 0 elsewhere."""
    if isinstance(formula, tuple):
        variable, mask = formula
        return Sum(0, {variable: mask_table(mask, formulas.sizes[variable])})
    return Sum(int(formula), {}) if isinstance(formula, bool) else Sum(0, {formula: (0, 1)})


def add(formulas: FormulaBuilder, parts: Iterable[Sum]) -> Sum:
    total: Number = 0
    tables: dict[Operand, Table] = {}
    work = 0
    for constant, more in parts:
        total += constant
        for operand, table in more.items():
            work += len(table)
            if operand in tables:
                formulas.spend(0)
                table = tuple(map(operator.add, tables[operand], table))
            tables[operand] = table
    formulas.spend(work)
    return Sum(total, tables)


def scale(formulas: FormulaBuilder, value: Sum, factor: Number) -> Sum:
    return _termwise(formulas, value, lambda entry: entry * factor)


def _termwise(formulas: FormulaBuilder, value: Sum, function: Callable[[Any], Any]) -> Sum:
    tables = {}
    for operand, table in value.tables.items():
        formulas.spend(len(table))
        tables[operand] = tuple(map(function, table))
    return Sum(function(value.constant), tables)


def apply(formulas: FormulaBuilder, value: Sum, function: Callable[[Any], Any]) -> Sum:
    """Any function of a sum that has at most one operand."""
    if not value.tables:
        return Sum(function(value.constant), {})
    [(operand, table)] = value.tables.items()
    formulas.spend(len(table))
    return Sum(0, {operand: tuple([function(value.constant + entry) for entry in table])})


def divide(formulas: FormulaBuilder, value: Sum, divisor: Number, remainder: bool) -> Sum:
    """`value // divisor`, or the remainder.

    Each term is divided alone. What their remainders add to the quotient is a carry, which is
    less than the number of terms however large the coefficients are.
    """
    function = (lambda entry: entry % divisor) if remainder else (lambda entry: entry // divisor)
    if len(value.tables) <= 1:
        return apply(formulas, value, function)
    shares = _termwise(formulas, value, lambda entry: Fraction(entry % divisor) / divisor)
    unit = math.lcm(_denominator(shares), shares.constant.denominator)
    offset, tables = _termwise(formulas, shares, lambda share: int(share * unit))
    terms = tuple((operand, table) for operand, table in tables.items() if any(table))
    if remainder and len(terms) > max(_FEW_TERMS, 4 * unit):
        # One carry for so long a sum would take quadratic time.
        whole = Sum(offset, {formulas.node(Carry, terms, 0, unit, unit, True): tuple(range(unit))})
        return apply(formulas, whole, lambda entry: entry % unit * divisor // unit)
    carry = quotient(formulas, terms, int(offset), unit)
    result = _termwise(formulas, value, function)
    if carry.size == 1:
        return result
    step = -divisor if remainder else 1
    return add(formulas, [result, Sum(0, {carry: tuple(step * k for k in range(carry.size))})])


def quotient(formulas: FormulaBuilder, terms: Terms, offset: int, divisor: int) -> Carry:
    size = (offset + sum(max(table) for _, table in terms)) // divisor + 1
    return formulas.node(Carry, terms, offset, divisor, size, False)


def _denominator(value: Sum) -> int:
    return math.lcm(*{entry.denominator for table in set(value.tables.values()) for entry in table})


def within(
    formulas: FormulaBuilder,
    value: Sum,
    low: Number | None,
    high: Number | None,
    strict: bool = False,
) -> Formula:
    """Whether the sum lies between the bounds, which `strict` leaves out. None is no bound."""
    tables = tuple(dict.fromkeys(value.tables.values()))
    is_short = len(tables) <= _FEW_TERMS and sum(map(len, tables)) <= _FEW_ENTRIES
    offset, unit, normal = (
        _normalise_few(tables) if is_short else _normalise(tables, formulas.spend)
    )
    terms = []
    start, total = value.constant, 0
    for operand, table in value.tables.items():
        start += offset[table]
        if most := max(steps := normal[table]):
            terms.append((operand, steps))
            total += most
            formulas.spend(1)
    first, last = 0, total
    if low is not None:
        first = max(first, (low - start) // unit + 1 if strict else -((start - low) // unit))
    if high is not None:
        last = min(last, -((start - high) // unit) - 1 if strict else (high - start) // unit)
    if first > last or last - first == total:
        return first <= last
    operand, steps = terms[0]
    if len(terms) > 1 or isinstance(operand, Carry):
        formulas.comparisons[tuple(terms)].add((first, last))
        return formulas.node(Within, tuple(terms), first, last, total, True)
    formulas.spend(len(steps))
    mask = mask_of(first <= step <= last for step in steps)
    if isinstance(operand, Node):
        return operand if mask == 0b10 else formulas.opposite(operand)
    return formulas.literal(operand, mask)


def _normalise(
    tables: tuple[Table, ...], spend: Callable[[int], None] = lambda _: None
) -> tuple[dict[Table, Number], Number, dict[Table, Table]]:
    """Each table as `offset + unit * steps`, with whole steps from 0 and the greatest unit."""
    offsets = {table: min(table) for table in tables}
    numerator, denominator = 0, 1
    # Many different fractions make the unit a very long number, so each table may take a while.
    for table, least in offsets.items():
        for start in range(0, len(table), _FEW_ENTRIES):
            spend(0)
            gaps = {entry - least for entry in table[start : start + _FEW_ENTRIES]}
            denominator = math.lcm(denominator, *{gap.denominator for gap in gaps})
            numerator = math.gcd(numerator, *[gap.numerator for gap in gaps])
    unit = (numerator or 1) if denominator == 1 else Fraction(numerator, denominator)
    steps = {}
    for table, least in offsets.items():
        spend(0)
        steps[table] = tuple([(entry - least) // unit for entry in table])
    return offsets, unit, steps


_normalise_few = lru_cache(maxsize=64)(_normalise)


def less(formulas: FormulaBuilder, left: Sum, right: Sum, strict: bool) -> Formula:
    if not left.tables:
        return within(formulas, right, left.constant, None, strict)
    return within(formulas, _difference(formulas, left, right), None, 0, strict)


def equal(formulas: FormulaBuilder, left: Sum, right: Sum) -> Formula:
    if not left.tables:
        left, right = right, left
    return within(formulas, _difference(formulas, left, right), 0, 0)


def _difference(formulas: FormulaBuilder, left: Sum, right: Sum) -> Sum:
    if not right.tables:
        return Sum(left.constant - right.constant, left.tables)
    return add(formulas, [left, scale(formulas, right, -1)])


def among(formulas: FormulaBuilder, value: Sum, members: Iterable[Number]) -> Formula:
    """Whether the sum is one of the members. Neighbouring members share one pair of bounds."""
    wanted = set(members)
    if len(value.tables) <= 1:
        return within(formulas, apply(formulas, value, lambda entry: int(entry in wanted)), 1, 1)
    whole = all(
        entry.denominator == 1 for entry in chain([value.constant], *set(value.tables.values()))
    )
    runs: list[list[Number]] = []
    for member in sorted(wanted):
        if whole and runs and member == runs[-1][1] + 1 and member.denominator == 1:
            runs[-1][1] = member
        else:
            runs.append([member, member])
    return formulas.join(True, [within(formulas, value, low, high) for low, high in runs])


def all_different(formulas: FormulaBuilder, items: Sequence[Sum]) -> Formula:
    """Each value is taken at most once, and exactly once if none can be spared.

    Sums, and items with far more values than there are items, are compared in pairs instead.
    """
    most_values = max(_FEW_VALUES, _VALUES_PER_ITEM * len(items))
    simple: list[Sum] = []
    others: list[Sum] = []
    # Charged first, so that a hopeless size is refused at once.
    entries = squares = 0
    for item in items:
        count = sum(map(len, item.tables.values()))
        is_simple = len(item.tables) <= 1 and count <= most_values
        (simple if is_simple else others).append(item)
        entries += count
        squares += is_simple * count**2
    formulas.spend(squares // 8 + len(others) * entries)
    table_of = cache(mask_table)
    takers: dict[Number, list[Sum]] = defaultdict(list)
    for constant, tables in simple:
        if not tables:
            takers[constant].append(Sum(1, {}))
        for operand, table in tables.items():
            masks: dict[Number, int] = defaultdict(int)
            for position, entry in enumerate(table):
                masks[constant + entry] |= 1 << position
            for taken, mask in masks.items():
                takers[taken].append(Sum(0, {operand: table_of(mask, len(table))}))
    if len(takers) < len(simple):
        return False
    least = int(len(takers) == len(simple))
    parts = [within(formulas, add(formulas, group), least, 1) for group in takers.values()]
    pairs = chain(combinations(others, 2), ((one, other) for one in others for other in simple))
    parts += [formulas.negate(equal(formulas, *pair)) for pair in pairs]
    return formulas.join(False, parts)
