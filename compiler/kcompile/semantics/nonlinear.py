"""Arithmetic over reals that is not linear: products, quotients, powers, functions, derivatives."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile.semantics.defines import check_depth
from kcompile.semantics.meanings import (
    Extreme,
    Meaning,
    Sort,
    TypedTerm,
    mismatch,
    number,
    numeric,
)
from kcompile.semantics.typed_operators import folded, multiply, negate, power
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Kind, Role
from kcompile_runtime.ir.terms import Op, Term, walk

_ARITHMETIC = frozenset(
    {Op.ADD, Op.SUM, Op.EACH, Op.NEGATE, Op.MULTIPLY, Op.DIVIDE}
    | {Op.FUNCTION, Op.GREATEST, Op.DERIVATIVE}
)
_ONE = Term(Op.NUMBER, (), 1)


def is_continuous(term: Term, program: Program) -> bool:
    """Whether a real variable is part of the number itself, and not only of a comparison in it."""
    found: set[Term] = set()
    for part in walk([term]):
        is_real = part.op is Op.VARIABLE and program.variables[part.value].kind is Kind.REAL
        if is_real or (part.op in _ARITHMETIC and not found.isdisjoint(part.args)):
            found.add(part)
    return term in found


def real_term(op: Op, operands: Sequence[TypedTerm], span: Span, value: object = None) -> TypedTerm:
    term = Term(op, tuple(operand.term for operand in operands), value, span)
    return folded(term, Sort.REAL, span)


def divide(
    first: Meaning, symbol: str, second: TypedTerm, span: Span, program: Program
) -> TypedTerm:
    """A quotient or a remainder. Only over reals may the divisor vary."""
    operands = numeric(first), second
    if symbol == "/" and not second.term.static and _any_continuous(operands, program):
        return real_term(Op.DIVIDE, operands, span)
    return multiply(operands[0], symbol, second, span)


def any_power(first: Meaning, second: Meaning, span: Span, program: Program) -> TypedTerm:
    base, exponent = operands = numeric(first), numeric(second)
    is_root = base.term.static and exponent.term.static and exponent.type is Sort.REAL
    if is_root or _any_continuous(operands, program):
        return real_term(Op.FUNCTION, operands, span, "power")
    return power(base, exponent, span)


def function(name: str, argument: Meaning, span: Span, program: Program) -> TypedTerm:
    value = numeric(argument)
    if not (value.term.static or is_continuous(value.term, program)):
        hint = "declare the variable as a real, or give each of its values a case with '->'"
        raise mismatch(f"a real variable or a constant in {name}", value, hint)
    return real_term(Op.FUNCTION, [value], span, name)


def real_extreme(extreme: Extreme) -> TypedTerm:
    """The largest or the smallest of some reals, as a number."""
    span, items = extreme.span, []
    for item in extreme.items:
        if item.conditions:
            cause = "under a 'where' on a variable, min and max of reals can only be compared"
            raise SourceError(cause, span, "bound each item instead, as in 'on[i] -> x[i] <= 2'")
        body = (numeric(item.body) if extreme.is_largest else negate(item.body, span)).term
        items.append(Term(Op.EACH, (*item.binders, body), None, span) if item.binders else body)
    greatest = TypedTerm(Term(Op.GREATEST, tuple(items), None, span), Sort.REAL, span)
    return greatest if extreme.is_largest else negate(greatest, span)


def derivative(first: Meaning, second: Meaning, span: Span, program: Program) -> TypedTerm:
    """The chain rule is applied here, so that autograd is asked only about variables."""
    value, by = numeric(first), numeric(second)
    given = program.variables[by.term.value] if by.term.op is Op.VARIABLE else None
    if given is None or given.role is not Role.GIVEN or given.kind is not Kind.REAL:
        raise mismatch("a real given to differentiate by", by, "declare it as in 'given t: real'")
    slopes: dict[Term, Term | None] = {}
    for term in walk([check_depth(value.term, span)]):
        if term.op is Op.DERIVATIVE or (term.op is Op.VARIABLE and is_continuous(term, program)):
            slopes[term] = Term(Op.DERIVATIVE, (term, by.term), None, span)
        else:
            slopes[term] = _chain_rule(term, [slopes[arg] for arg in term.args], span)
    slope = slopes[value.term]
    if slope is None or not any(
        part.op is Op.DERIVATIVE and _reads_output(part, program) for part in walk([slope])
    ):
        raise mismatch("a real output to differentiate", value, "declare it as in 'output y: real'")
    return TypedTerm(slope, Sort.REAL, span)


def _any_continuous(operands: Sequence[TypedTerm], program: Program) -> bool:
    return any(is_continuous(operand.term, program) for operand in operands)


def _reads_output(term: Term, program: Program) -> bool:
    while term.op is Op.DERIVATIVE:
        term = term.args[0]
    return program.variables[term.value].role is Role.OUTPUT


def _chain_rule(term: Term, slopes: Sequence[Term | None], span: Span) -> Term | None:
    """The term's derivative from those of its arguments. None stands for 0."""

    def make(op: Op, *args: Term, value: object = None) -> Term:
        return Term(op, args, value, span)

    def times(left: Term, right: Term) -> Term:
        return make(Op.MULTIPLY, left, right)

    def call(name: str, *args: Term) -> Term:
        return make(Op.FUNCTION, *args, value=name)

    def through(at: int, slope: Term) -> Term:
        """What one argument's slope adds."""
        first, last = term.args[0], term.args[-1]
        match term.op, term.value, at:
            case Op.ADD | Op.SUM, _, _:
                return slope
            case Op.EACH | Op.NEGATE, _, _:
                return make(term.op, *term.args[:-1], slope)
            case Op.MULTIPLY, _, _:
                return times(slope, term.args[1 - at])
            case (Op.DIVIDE, _, 0) | (_, "log", _):
                return make(Op.DIVIDE, slope, last)
            case Op.DIVIDE, _, _:
                return make(Op.NEGATE, make(Op.DIVIDE, times(slope, term), last))
            case _, "power", 0:
                return times(slope, times(last, call("power", first, _lowered(last, span))))
            case _, "power", _:
                return times(slope, times(term, call("log", first)))
            case _, "sqrt", _:
                return make(Op.DIVIDE, slope, make(Op.ADD, term, term))
            case _, "exp", _:
                return times(slope, term)
            case _, "sin", _:
                return times(slope, call("cos", first))
            case _, "cos", _:
                return make(Op.NEGATE, times(slope, call("sin", first)))
            case _, "tanh", _:
                return times(slope, make(Op.NEGATE, _less_one(times(term, term))))
        hint = "state the law for each case, under a guard"
        raise SourceError("abs, min and max have no derivative at their corners", span, hint)

    if term.op not in _ARITHMETIC:
        return None
    parts = [through(at, slope) for at, slope in enumerate(slopes) if slope]
    if term.op is Op.SUM and parts:
        return make(Op.SUM, *parts)
    return make(Op.ADD, *parts) if len(parts) > 1 else next(iter(parts), None)


def _lowered(exponent: Term, span: Span) -> Term:
    """The exponent in a power's slope. A fixed 0 stays, since 0 * x ** -1 is undefined at 0."""
    if exponent.op is Op.NUMBER:
        return number(exponent.value - (exponent.value != 0), span).term
    if not exponent.static:
        return _less_one(exponent)
    step = Term(Op.NOT_EQUAL, (exponent, Term(Op.NUMBER, (), 0)), None, span)
    return Term(Op.ADD, (exponent, Term(Op.NEGATE, (step,))))


def _less_one(term: Term) -> Term:
    return Term(Op.ADD, (term, Term(Op.NEGATE, (_ONE,))))
