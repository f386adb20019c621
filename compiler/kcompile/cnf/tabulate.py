"""Bounded sums that a few clauses can state with no auxiliary."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

from kcompile.grounding.ground_formulas import Within
from kcompile.grounding.ground_sums import mask_of
from kcompile.support.bit_masks import Literal

Disjunction = tuple[Literal, ...]
Tables = Sequence[tuple[int, tuple[int, ...]]]

_MOST_ROWS = 16
_MOST_ROWS_OF_A_PAIR = 512


def plain_clauses(terms: Tables, bounds: Within) -> list[Disjunction] | None:
    """The clauses, if the sum only says that some literal holds, or that several all do."""
    if len(terms) == 1:
        return tabulated_clauses(terms, bounds)
    if not bounds.inside or len(terms) != len(bounds.terms):
        return None
    if bounds.low == 0:
        best, worst, slack = min, max, bounds.high
    elif bounds.high == bounds.total:
        best, worst, slack = max, min, bounds.total - bounds.low
    else:
        return None
    tables = {table for _, table in terms}
    if all(_nearest(table, best(table)) > slack for table in tables):
        masks = {table: mask_of(map(best(table).__eq__, table)) for table in tables}
        return [((variable, masks[table]),) for variable, table in terms]
    if all(_nearest(table, worst(table)) >= bounds.total - slack for table in tables):
        masks = {table: mask_of(map(worst(table).__ne__, table)) for table in tables}
        return [tuple([(variable, masks[table]) for variable, table in terms])]
    return None


def _nearest(table: tuple[int, ...], extreme: int) -> int:
    """How far the nearest other entry is."""
    return min(abs(entry - extreme) for entry in table if entry != extreme)


def tabulated_clauses(terms: Tables, bounds: Within) -> list[Disjunction] | None:
    """For each way to fill all the terms but one, what that one may be. None if there are many."""
    if len(terms) > _MOST_ROWS:
        return None
    variables, tables = zip(*terms, strict=True)
    clauses = _tabulate(tables, bounds.low, bounds.high, bounds.inside)
    if clauses is None:
        return None
    return [tuple([(variables[at], mask) for at, mask in clause]) for clause in clauses]


@lru_cache(maxsize=64)
def _tabulate(
    tables: tuple[tuple[int, ...], ...], low: int, high: int, inside: bool
) -> list[Disjunction] | None:
    *others, (last, table) = sorted(enumerate(tables), key=lambda term: len(set(term[1])))
    rows = math.prod(len(set(other)) for _, other in others)
    if rows > (_MOST_ROWS_OF_A_PAIR if len(others) == 1 else _MOST_ROWS):
        return None
    if rows * len(table) > _MOST_ROWS_OF_A_PAIR**2 and others:
        return None
    clauses = []
    for row in product(*(_escapes(*term) for term in others)):
        partial = sum(entry for entry, _ in row)
        allowed = mask_of([(low <= partial + entry <= high) == inside for entry in table])
        if allowed.bit_count() < len(table):
            literals = [*(literal for _, literal in row), (last, allowed)]
            clauses.append(tuple(literal for literal in literals if literal[1]))
    return clauses


def _escapes(variable: int, table: tuple[int, ...]) -> list[tuple[int, Literal]]:
    """Each of the table's entries, and the literal that avoids it."""
    masks: dict[int, int] = defaultdict(lambda: (1 << len(table)) - 1)
    for value, entry in enumerate(table):
        masks[entry] ^= 1 << value
    return [(entry, (variable, mask)) for entry, mask in masks.items()]
