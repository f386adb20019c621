"""Typed arithmetic, connectives and comparisons."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kcompile.semantics.meanings import (
    Meaning,
    Sort,
    TypedTerm,
    code_in,
    named_domain,
    number,
    numeric,
    scalar,
    shared_domain,
    static_integer,
)
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.static import Scope, check_magnitude, evaluate
from kcompile_runtime.ir.symbols import Domain
from kcompile_runtime.ir.terms import Op, Term

_NO_NAMES = Scope(Program({}, {}, {}, ()))
_CONSTANTS = (Op.NUMBER, Op.TRUTH)
_PRODUCTS = {"*": Op.MULTIPLY, "/": Op.DIVIDE, "//": Op.FLOOR_DIVIDE, "%": Op.MODULO}
_COMPARISONS = {
    "==": (Op.EQUAL, False),
    "!=": (Op.NOT_EQUAL, False),
    "<": (Op.LESS, False),
    "<=": (Op.LESS_EQUAL, False),
    ">": (Op.LESS, True),
    ">=": (Op.LESS_EQUAL, True),
}


def truth(op: Op, args: Iterable[Term], span: Span, value: object = None) -> TypedTerm:
    return TypedTerm(Term(op, tuple(args), value, span), Sort.BOOL, span)


def sort_of(values: Iterable[TypedTerm]) -> Sort:
    return Sort.REAL if any(value.type is Sort.REAL for value in values) else Sort.INTEGER


def add(meanings: Sequence[Meaning], span: Span) -> TypedTerm:
    values = [numeric(meaning) for meaning in meanings]
    return folded(connect(Op.ADD, [value.term for value in values], span), sort_of(values), span)


def negate(meaning: Meaning, span: Span) -> TypedTerm:
    value = numeric(meaning)
    return folded(Term(Op.NEGATE, (value.term,), None, span), sort_of([value]), span)


def shifted(term: Term, offset: int, span: Span) -> Term:
    return add([TypedTerm(term, Sort.INTEGER, span), number(offset, span)], span).term


def multiply(first: Meaning, symbol: str, second: Meaning, span: Span) -> TypedTerm:
    """A quotient, a remainder, or a product of which one factor is static."""
    op, left, right = _PRODUCTS[symbol], numeric(first), numeric(second)
    sort = Sort.REAL if op is Op.DIVIDE else sort_of([left, right])
    if op is not Op.MULTIPLY and not right.term.static:
        raise SourceError("cannot divide by a variable", span, "multiply both sides by it")
    if op is not Op.MULTIPLY and right.term.op in _CONSTANTS and right.term.value == 0:
        raise SourceError("division by zero", span)
    if op in (Op.FLOOR_DIVIDE, Op.MODULO) and sort is Sort.REAL and not left.term.static:
        raise SourceError(f"'{symbol}' takes integers", span, "'/' divides reals")
    return folded(Term(op, (left.term, right.term), None, span), sort, left.span)


def power(first: Meaning, second: Meaning, span: Span) -> TypedTerm:
    base, exponent = numeric(first), static_integer(second, "an exponent")
    if not base.term.static:
        hint = "for an integer variable, write the product: 'x * x'"
        raise SourceError("cannot raise a variable to a power", span, hint)
    if exponent.op is Op.NUMBER and exponent.value < 0:
        divisor = power(base, number(-exponent.value, span), span)
        return multiply(number(1, span), "/", divisor, span)
    return folded(Term(Op.POWER, (base.term, exponent), None, span), sort_of([base]), span)


def fixed_extreme(is_largest: bool, values: Sequence[TypedTerm], span: Span) -> TypedTerm:
    """The largest or the smallest of static values."""
    if all(value.term.op is Op.NUMBER for value in values):
        return number((max if is_largest else min)(value.term.value for value in values), span)
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    best, other = (
        fixed_extreme(is_largest, half, span) for half in (values[:middle], values[middle:])
    )
    if best.term is other.term:
        return best
    wins = TypedTerm(compare(other, ">" if is_largest else "<", best, span), Sort.BOOL, span)
    gain = add([other, negate(best, span)], span)
    return add([best, multiply(gain, "*", wins, span)], span)


def compare(first: Meaning, symbol: str, second: Meaning, span: Span) -> Term:
    op, swapped = _COMPARISONS[symbol]
    is_order = op in (Op.LESS, Op.LESS_EQUAL)
    domain = shared_domain([first, second])
    if domain:
        terms = code_in(first, domain), code_in(second, domain)
        sides = zip((first, second), terms, strict=True)
        if is_order and not all(_keeps_order(*side, domain) for side in sides):
            raise SourceError("values of different domains have no order", span)
    else:
        left, right = scalar(first), scalar(second)
        if other := named_domain(right):
            code_in(left, other)
        terms = left.term, right.term
        if not is_order and left.type is Sort.BOOL and right.type is Sort.BOOL:
            op = Op.IFF if op is Op.EQUAL else Op.XOR
    return Term(op, terms[::-1] if swapped else terms, None, span)


def _keeps_order(meaning: Meaning, code: Term, domain: Domain) -> bool:
    """Whether the meaning is of the domain, or walks some of its values in their order."""
    source = named_domain(scalar(meaning)) if code.op is Op.RECODE else None
    if source is None:
        return True
    places = [domain.position_by_value.get(value, -1) for value in source.values or ()]
    return code.static and places[0] >= 0 and places == sorted(places)


def code_for(meaning: Meaning, domain: Domain) -> TypedTerm:
    """The meaning as a code of any domain."""
    if domain.named:
        return TypedTerm(code_in(meaning, domain), Sort.INTEGER, meaning.span)
    value = numeric(meaning)
    if isinstance(value.type, Domain) and domain.values is None and value.type is not domain:
        raise SourceError(
            f"expected a value of {domain.name}, not a value of {value.type.name}", value.span
        )
    return value


def folded(term: Term, sort: Sort, span: Span) -> TypedTerm:
    if all(arg.op in _CONSTANTS for arg in term.args):
        return number(check_magnitude(evaluate(term, _NO_NAMES), span), span)
    return TypedTerm(term, sort, span)
