"""The least and greatest values of a discrete expression, and the step between its values.

The bounds are static terms, since they may depend on bound names. They need not be tight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from kcompile.semantics.defines import check_depth
from kcompile.semantics.meanings import Sort, TypedTerm, number
from kcompile.semantics.typed_operators import add, fixed_extreme, multiply, negate
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.static import check_magnitude
from kcompile_runtime.ir.symbols import Kind
from kcompile_runtime.ir.terms import Op, Term, walk

_SCALINGS = {Op.MULTIPLY: "*", Op.DIVIDE: "/", Op.FLOOR_DIVIDE: "//"}


class Bounds(NamedTuple):
    low: TypedTerm
    high: TypedTerm


def has_reals(term: Term, program: Program) -> bool:
    return any(
        part.op is Op.VARIABLE and program.variables[part.value].kind is Kind.REAL
        for part in walk([term])
    )


def bounds_of(term: Term, program: Program, span: Span) -> Bounds:
    known: dict[Term, Bounds] = {}

    def find(term: Term) -> Bounds:
        if term not in known:
            known[term] = Bounds(*work_out(term))
        return known[term]

    def work_out(term: Term) -> Iterable[TypedTerm]:
        op, args = term.op, term.args
        if term.static and op is not Op.EACH:
            return [TypedTerm(term, Sort.REAL, span)] * 2
        if op is Op.EACH:
            return (_repeated(args[:-1], end) for end in find(args[-1]))
        if op is Op.ADD or op is Op.SUM:
            return (add(ends, span) for ends in zip(*map(find, args), strict=True))
        if op is Op.EXPANDED:
            return find(args[0])
        if op is Op.NEGATE:
            return (negate(end, span) for end in reversed(find(args[0])))
        if op is Op.MODULO:
            return hull([number(0, span), find(args[1]).low])
        if op in _SCALINGS:
            varying, fixed = map(find, args[::-1] if args[0].static else args)
            return hull([multiply(end, _SCALINGS[op], fixed.low, span) for end in varying])
        domain = program.variables[term.value].domain if op is Op.VARIABLE else None
        codes: Sequence[Any] = (domain and domain.values) or (0, 1)
        ends = (codes[0], codes[-1]) if isinstance(codes, range) else (min(codes), max(codes))
        return (number(end, span) for end in ends)

    return find(check_depth(term, span))


def hull(values: Sequence[TypedTerm]) -> Bounds:
    return Bounds(
        *(fixed_extreme(is_largest, values, values[0].span) for is_largest in (False, True))
    )


def total(binders: Sequence[Term], value: TypedTerm) -> TypedTerm:
    each = Term(Op.EACH, (*binders, value.term), None, value.span)
    return TypedTerm(Term(Op.SUM, (each,), None, value.span), value.type, value.span)


def _repeated(binders: Sequence[Term], value: TypedTerm) -> TypedTerm:
    """`total`, as a product where it is one: nested sums take exponential time to evaluate."""
    if value.term.op is not Op.NUMBER or [binder.op for binder in binders] != [Op.FOR_RANGE]:
        return total(binders, value)
    span = value.span
    low, high = (TypedTerm(end, Sort.INTEGER, span) for end in binders[0].args)
    length = add([high, negate(low, span), number(1, span)], span)
    return multiply(fixed_extreme(True, [number(0, span), length], span), "*", value, span)


def across(binders: Sequence[Term], bounds: Bounds) -> Bounds:
    """Bounds that hold in every instance of the binders, and do not mention their names."""
    names: set[str] = set()
    for binder in binders:
        if binder.op is not Op.WHERE:
            bound = binder.value if binder.op is Op.FOR_RANGE else binder.value[0]
            names.update(bound if binder.op is Op.FOR_FACT else [bound])

    def widened(is_high: bool, end: TypedTerm) -> TypedTerm:
        if not any(part.op is Op.BOUND and part.value in names for part in walk([end.term])):
            return end
        return total(binders, fixed_extreme(is_high, [number(0, end.span), end], end.span))

    return Bounds(widened(False, bounds.low), widened(True, bounds.high))


def step_of(terms: Sequence[Term], span: Span) -> Fraction:
    """A positive number of which every value of the terms is a multiple."""
    known: dict[Term, Fraction] = {}

    def find(term: Term) -> Fraction:
        if term not in known:
            known[term] = work_out(term)
        return known[term]

    def work_out(term: Term) -> Fraction:
        op, args = term.op, term.args
        if op is Op.NUMBER:
            return abs(Fraction(term.value))
        if op is Op.EACH:
            return find(args[-1])
        if op is Op.EXPANDED:
            return find(args[0])
        if op in (Op.ADD, Op.SUM, Op.NEGATE, Op.MODULO):
            return _divisor(list(map(find, args)))
        if op is Op.MULTIPLY:
            return check_step(find(args[0]) * find(args[1]))
        if op is Op.DIVIDE and args[1].op in (Op.NUMBER, Op.TRUTH):
            return check_step(find(args[0]) / find(args[1]))
        if op is Op.DIVIDE or (op is Op.POWER and find(args[0]).denominator > 1):
            cause = "here a divisor must be a constant, and the base of a power a whole number"
            raise SourceError(cause, term.span or span, "move the factor outside, or use '//'")
        if op is Op.FUNCTION:
            cause = f"here {term.value} can only take a constant"
            raise SourceError(cause, term.span or span, "move the factor outside")
        return Fraction(1)

    def check_step(step: Fraction) -> Fraction:
        return Fraction(check_magnitude(step, span))

    return _divisor([find(check_depth(term, span)) for term in terms]) or Fraction(1)


def _divisor(steps: Sequence[Fraction]) -> Fraction:
    numerator = math.gcd(*(step.numerator for step in steps))
    return Fraction(numerator, math.lcm(*(step.denominator for step in steps)))
