"""Arithmetic that is not linear, over discrete variables, as counts of linear comparisons.

A value that moves in steps is its lower bound plus a step for each level that it reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

from kcompile.semantics.bounds import Bounds, across, bounds_of, has_reals, hull, step_of, total
from kcompile.semantics.meanings import (
    Extreme,
    Generator,
    Piecewise,
    Slice,
    Sort,
    TypedTerm,
    number,
    numeric,
)
from kcompile.semantics.nonlinear import is_continuous, real_extreme, real_term
from kcompile.semantics.typed_operators import add, compare, multiply, shifted, sort_of, truth
from kcompile.semantics.walks import KnownNames, walk_over
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.static import not_empty
from kcompile_runtime.ir.terms import Op, Term


def piecewise_number(names: KnownNames, piecewise: Piecewise) -> TypedTerm:
    parts = [_extreme_number(extreme, names) for extreme in piecewise.extremes]
    return add([*parts, *piecewise.others], piecewise.span)


def product(
    left: TypedTerm, right: TypedTerm, span: Span, names: KnownNames, is_step: bool = False
) -> TypedTerm:
    """The product. One that `is_step` of another's staircase is only ever read as comparisons."""
    if left.term.static or right.term.static:
        return multiply(left, "*", right, span)
    if left.type is Sort.BOOL and right.type is Sort.BOOL:
        return TypedTerm(connect(Op.AND, [left.term, right.term], span), Sort.BOOL, left.span)
    if any(is_continuous(side.term, names.program) for side in (left, right)):
        return real_term(Op.MULTIPLY, (left, right), span)
    if any(has_reals(side.term, names.program) for side in (left, right)):
        cause = "cannot multiply an integer variable by a comparison of reals"
        raise SourceError(cause, span, "split into cases with '->'")
    for one, other in ((left, right), (right, left)):
        if one.term.op is Op.MULTIPLY:
            # Inside, a price such as 70.17 would make thousands of steps.
            fixed, varying = sorted(one.term.args, key=lambda factor: not factor.static)
            rest = product(TypedTerm(varying, Sort.INTEGER, one.span), other, span, names, is_step)
            return multiply(TypedTerm(fixed, sort_of([one]), left.span), "*", rest, span)
    value, factor = (right, left) if left.type is Sort.BOOL else (left, right)

    def share(level: TypedTerm) -> TypedTerm:
        reached = TypedTerm(compare(value, ">=", level, span), Sort.BOOL, span)
        return product(reached, factor, span, names, is_step=True)

    bounds, step = bounds_of(value.term, names.program, span), step_of([value.term], span)
    term = _staircase(bounds, step, factor, share, names)
    if not is_step:
        written = Term(Op.MULTIPLY, (left.term, right.term), None, span)
        term = Term(Op.EXPANDED, (term, written), None, span)
    return TypedTerm(term, sort_of([left, right]), left.span)


def _extreme_number(extreme: Extreme, names: KnownNames) -> TypedTerm:
    span, items = extreme.span, extreme.items
    values = [numeric(item.body) for item in items]
    if any(is_continuous(value.term, names.program) for value in values):
        return add([*_emptiness_checks(extreme), real_extreme(extreme)], span)
    if any(has_reals(value.term, names.program) for value in values):
        raise SourceError(
            "over comparisons of reals, abs, min and max can only be added and compared",
            span,
            "bound each term instead, as in 'forall i in D: abs(x[i] - y[i]) <= 2'",
        )
    ends = [
        end
        for item, value in zip(items, values, strict=True)
        for end in across(item.binders, bounds_of(value.term, names.program, span))
    ]
    bounds = hull(ends)
    if extreme.is_absolute:
        zero = number(0, span)
        bounds = Bounds(zero, bounds.high) if extreme.is_largest else Bounds(bounds.low, zero)

    def share(level: TypedTerm) -> TypedTerm:
        symbol = ">=" if extreme.is_largest else "<"
        some = connect(
            Op.OR, [_some(item, compare(item.body, symbol, level, span)) for item in items], span
        )
        return (
            TypedTerm(some, Sort.BOOL, span) if extreme.is_largest else truth(Op.NOT, [some], span)
        )

    step = step_of([value.term for value in values], span)
    term = _staircase(bounds, step, number(1, span), share, names)
    if not term.static:
        term = Term(Op.EXPANDED, (term, _as_maximum(extreme, bounds)), None, span)
    return add([*_emptiness_checks(extreme), TypedTerm(term, sort_of(values), span)], span)


def _as_maximum(extreme: Extreme, bounds: Bounds) -> Term:
    """The extreme as written. Items of one generator, such as an `abs`'s two, stay together."""

    def term(op: Op, *args: Term) -> Term:
        return Term(op, args, None, extreme.span)

    def upright(value: Term) -> Term:
        return value if extreme.is_largest else term(Op.NEGATE, value)

    groups: dict[tuple[tuple[Term, ...], tuple[Term, ...]], list[Term]] = {}
    for item in extreme.items:
        body = upright(numeric(item.body).term)
        groups.setdefault((item.binders, item.conditions), []).append(body)
    floor = upright((bounds.low if extreme.is_largest else bounds.high).term)
    items = []
    for (binders, conditions), bodies in groups.items():
        best = term(Op.MAXIMUM, *bodies)
        if conditions:
            above = term(Op.ADD, best, term(Op.NEGATE, floor))
            counts = connect(Op.AND, list(conditions), extreme.span)
            best = term(Op.ADD, floor, term(Op.MULTIPLY, counts, above))
        items.append(term(Op.EACH, *binders, best) if binders else best)
    return upright(term(Op.MAXIMUM, *items))


def _some(item: Generator, test: Term) -> Term:
    # A count, since a fuzzy quantifier may be a mean, which is not 0 or 1 even on an assignment.
    span = item.span
    holds = TypedTerm(connect(Op.AND, [*item.conditions, test], span), Sort.INTEGER, span)
    return (
        compare(total(item.binders, holds), ">", number(0, span), span)
        if item.binders
        else holds.term
    )


def _emptiness_checks(extreme: Extreme) -> Sequence[TypedTerm]:
    """Zeros that fail to evaluate where the extreme has no item, and so no value."""
    span = extreme.span
    certain = [item.binders for item in extreme.items if not item.conditions]
    if not certain:
        cause = "under a 'where' on a variable, min or max may have no items, and so no value"
        raise SourceError(
            cause, span, "add an item that always counts, as in 'max(0, x[i] for ...)'"
        )
    if not all(certain):
        return []
    count = add([total(binders, number(1, span)) for binders in certain], span)
    return [TypedTerm(not_empty(count.term, span), Sort.INTEGER, span)]


def _staircase(
    bounds: Bounds,
    step: Fraction,
    factor: TypedTerm,
    share: Callable[[TypedTerm], TypedTerm],
    names: KnownNames,
) -> Term:
    """A value times the factor. `share` is the factor where the value reaches a level, else 0."""
    span = bounds.low.span
    unit = number(step, span)

    def in_steps(end: TypedTerm) -> TypedTerm:
        return end if step == 1 else multiply(end, "//", unit, span)

    def from_steps(count: TypedTerm) -> TypedTerm:
        return count if step == 1 else multiply(unit, "*", count, span)

    first, last = map(in_steps, bounds)
    levels = walk_over(Slice(shifted(first.term, 1, span), last.term, span), ["_"], names)
    count = total(levels.binders, share(from_steps(numeric(levels.item))))
    if first.term.op is not Op.NUMBER or first.term.value:
        count = add([multiply(first, "*", factor, span), count], span)
    return from_steps(count).term
