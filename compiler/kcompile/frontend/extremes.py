"""Comparisons in which a side may be `abs`, `min` or `max` of variables."""

from __future__ import annotations

from kcompile.frontend.containers import quantify
from kcompile.frontend.limits import MAX_EXPANSION
from kcompile.frontend.meanings import Extreme, Meaning, resolved, shared_domain
from kcompile.frontend.operators import compare, connect
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import Op, Term

_MIRRORED = str.maketrans("<>", "><")
_AS_ORDERS = {"==": (Op.AND, "<=", ">="), "!=": (Op.OR, "<", ">")}


def compare_sides(left: Meaning, symbol: str, right: Meaning, span: Span) -> Term:
    if shared_domain([left, right]) is None:
        left, right = resolved(left), resolved(right)
    if isinstance(left, Extreme) and isinstance(right, Extreme):
        _check_pair(left, right, span)
    if isinstance(left, Extreme):
        return _compare_extreme(left, symbol, right, span)
    if isinstance(right, Extreme):
        return _compare_extreme(right, symbol.translate(_MIRRORED), left, span)
    return compare(left, symbol, right, span)


def _check_pair(left: Extreme, right: Extreme, span: Span) -> None:
    """Each item of one side is compared with each of the other, under the binders of both."""
    if len(left.items) * len(right.items) > MAX_EXPANSION:
        raise LimitError(f"this compares more than the limit of {MAX_EXPANSION:,} pairs", span)
    binders = {binder for item in left.items for binder in item.binders}
    if any(binder in binders for item in right.items for binder in item.binders):
        raise SourceError("both sides use one generator", span, "write it out on each side")


def _compare_extreme(extreme: Extreme, symbol: str, other: Meaning, span: Span) -> Term:
    if symbol in _AS_ORDERS:
        joint, *orders = _AS_ORDERS[symbol]
        return connect(joint, [_compare_extreme(extreme, it, other, span) for it in orders], span)
    # The largest is below a bound if every item is, and above it if some item is.
    every = extreme.is_largest == symbol.startswith("<")
    op, joint = (Op.FORALL, Op.AND) if every else (Op.EXISTS, Op.OR)
    tests = [quantify(op, it, compare_sides(it.body, symbol, other, span)) for it in extreme.items]
    return connect(joint, tests, span)
