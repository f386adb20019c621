"""Sums of `abs`, `min` and `max` of variables, and comparing them item by item."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from kcompile.semantics.meanings import (
    Meaning,
    Piecewise,
    Sort,
    TypedTerm,
    numeric,
    resolved,
    shared_domain,
)
from kcompile.semantics.typed_operators import add, compare, multiply, negate
from kcompile.semantics.walks import quantify
from kcompile.support.limits import MAX_EXPANSION
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import Op, Term, walk

_MIRRORED = str.maketrans("<>", "><")
_AS_ORDERS = {"==": (Op.AND, "<=", ">="), "!=": (Op.OR, "<", ">")}
_MOST_ADDED = 12
_FEW_CASES = 8


def add_any(meanings: Sequence[Meaning], span: Span) -> Meaning:
    meanings = list(map(resolved, meanings))
    parts = [meaning for meaning in meanings if isinstance(meaning, Piecewise)]
    extremes = tuple(extreme for part in parts for extreme in part.extremes)
    if not 0 < len(extremes) <= _MOST_ADDED:
        return add(meanings, span)
    others = [numeric(meaning) for meaning in meanings if not isinstance(meaning, Piecewise)]
    others += [other for part in parts for other in part.others]
    merged = (add(others, span),) if len(others) > 1 else tuple(others)
    return replace(parts[0], extremes=extremes, others=merged, span=span)


def negate_any(meaning: Meaning, span: Span) -> Meaning:
    meaning = resolved(meaning)
    if not isinstance(meaning, Piecewise):
        return negate(meaning, span)
    return _mapped(meaning, lambda body: negate(body, span), flips=True)


def scale(piecewise: Piecewise, symbol: str, factor: TypedTerm, span: Span) -> Piecewise:
    """Multiply or divide by a constant other than 0."""
    return _mapped(
        piecewise, lambda body: multiply(body, symbol, factor, span), factor.term.value < 0
    )


def _mapped(piecewise: Piecewise, change: Callable[[Meaning], TypedTerm], flips: bool) -> Piecewise:
    extremes = tuple(
        replace(
            extreme,
            items=tuple(replace(item, body=change(item.body)) for item in extreme.items),
            is_largest=extreme.is_largest != flips,
        )
        for extreme in piecewise.extremes
    )
    return replace(piecewise, extremes=extremes, others=tuple(map(change, piecewise.others)))


def compare_sides(left: Meaning, symbol: str, right: Meaning, span: Span) -> Term:
    if shared_domain([left, right]) is None:
        left, right = resolved(left), resolved(right)
    sides = [side for side in (left, right) if isinstance(side, Piecewise)]
    if not sides:
        return compare(left, symbol, right, span)
    extremes = [extreme for side in sides for extreme in side.extremes]
    cases = math.prod(len(extreme.items) for extreme in extremes)
    binders = [
        {binder for item in extreme.items for binder in item.binders} for extreme in extremes
    ]
    is_shared = sum(map(len, binders)) > len(set().union(*binders))
    # Decimals have more steps than generators have pairs.
    has_decimals = any(numeric(item.body).type is Sort.REAL for ex in extremes for item in ex.items)
    is_costly = cases > _FEW_CASES or (sum(map(bool, binders)) > 1 and not has_decimals)
    if is_shared or (is_costly and len(extremes) > len(sides)):
        with suppress(SourceError):
            whole = compare(left, symbol, right, span)
            # Over reals the cases are linear, which `project` and `check` need.
            is_real = any(term.op is Op.GREATEST for term in walk([whole]))
            if is_shared or cases > MAX_EXPANSION or not is_real:
                return whole
    if is_shared:
        raise SourceError("this uses one generator twice", span, "write it out in each place")
    if len(extremes) > 1 and cases > MAX_EXPANSION:
        raise LimitError(f"this compares more than the limit of {MAX_EXPANSION:,} cases", span)
    return _by_items(left, symbol, right, span)


def _by_items(left: Meaning, symbol: str, right: Meaning, span: Span) -> Term:
    """Each item of an extreme is compared with each of the others, under the binders of all."""
    if not isinstance(left, Piecewise):
        if isinstance(right, Piecewise):
            return _by_items(right, symbol.translate(_MIRRORED), left, span)
        return compare(left, symbol, right, span)
    if symbol in _AS_ORDERS:
        joint, *orders = _AS_ORDERS[symbol]
        return connect(joint, [_by_items(left, order, right, span) for order in orders], span)
    first, *more = left.extremes

    # The largest is below a bound if every item is, and above it if some item is.
    every = first.is_largest == symbol.startswith("<")
    op, joint = (Op.FORALL, Op.AND) if every else (Op.EXISTS, Op.OR)
    tests = []
    for item in first.items:
        rest = add([item.body, *left.others], span) if left.others else numeric(item.body)
        side = replace(left, extremes=tuple(more), others=(rest,)) if more else rest
        tests.append(quantify(op, item, _by_items(side, symbol, right, span)))
    return connect(joint, tests, span)
