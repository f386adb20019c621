"""Linear arithmetic over reals, and comparisons that allow for rounding."""

from __future__ import annotations

from abc import abstractmethod
from functools import partial

import numpy as np

from kcompile_runtime.direct.lowering.blocks import Form
from kcompile_runtime.direct.lowering.connectives import Frame, Lowering, Operands, balanced
from kcompile_runtime.direct.lowering.stages import Do, Value
from kcompile_runtime.errors import LimitError, UnsupportedError
from kcompile_runtime.ir.static import Scope, evaluate
from kcompile_runtime.ir.symbols import Kind
from kcompile_runtime.ir.terms import Op, Term, walk

MONOTONE = frozenset({Op.INCREASING, Op.DECREASING})
LINEAR = frozenset({Op.ADD, Op.SUM, Op.NEGATE, Op.MULTIPLY, Op.DIVIDE})
DOUBLE_ROUNDING = 2.0**-51  # Four roundings, since evaluating in float64 adds some of its own.
EQUATION_ROUNDINGS = 8
EQUATION_FLOOR = 1e-12


class RealLowering(Lowering):
    """A reading that knows the value of a real expression."""

    @abstractmethod
    def discrete(self, term: Term, frame: Frame) -> Value:
        """The value of a formula, a choice or an integer operation inside real arithmetic."""

    def has_reals(self, term: Term) -> bool:
        return any(self.program.variables[name].kind is Kind.REAL for name in self.mentions(term))

    def real(self, term: Term, frame: Frame, rounding: bool = False) -> Value:
        """The expression's value, or else a bound on the error that `rounding` has left in it."""
        return frame.once((term, "real", rounding), lambda: self._real(term, frame, rounding))

    def _real(self, term: Term, frame: Frame, rounding: bool) -> Value:
        op, args, constant = term.op, term.args, self.builder.constant
        lower = partial(self.real, rounding=rounding)
        if term.static:
            number = as_floats(term, frame.scope)
            return constant(abs(number) * DOUBLE_ROUNDING if rounding else number)
        if op is Op.VARIABLE and self.has_reals(term):
            return self.blocks.locate(term, frame.scope, Form.ROUNDING if rounding else Form.VALUE)
        if op is Op.EACH:
            span, value = self.over(term, frame, lower, masks=False)
            return span.reduce(self.builder, Do.ADD, value) if span else self.builder.zero
        if op is Op.ADD or op is Op.SUM:
            return balanced(partial(self.apply, Do.ADD), [lower(arg, frame) for arg in args])
        if op in LINEAR:
            varying, factor = scaled(term)
            scale = as_floats(factor, frame.scope)
            scale = abs(scale) if rounding else scale
            return self.apply(Do.MULTIPLY, lower(varying, frame), constant(scale))
        value = self.discrete(term, frame)
        if not rounding:
            return value
        size = self.distance(value, self.builder.zero)
        return self.apply(Do.MULTIPLY, size, constant(DOUBLE_ROUNDING))

    def distance(self, a: Value, b: Value) -> Value:
        return self.apply(Do.ADD, self.apply(Do.EXCESS, a, b), self.apply(Do.EXCESS, b, a))

    def real_relation(self, term: Term, operands: Operands, holds: bool) -> Value:
        """Whether reals compare so. Sides that differ by no more than rounding are equal."""
        if term.op is Op.IN:
            equal = Term(Op.EQUAL)
            truths = [
                self.real_relation(equal, [operands[0], member], holds) for member in operands[1:]
            ]
            join = partial(self.apply, Do.MAX if holds else Do.MIN)
            return balanced(join, truths or [self.builder.constant(not holds)])
        left, right = (self.real(*operand) for operand in operands)
        slack = self.apply(Do.ADD, *(self.real(*operand, rounding=True) for operand in operands))
        if term.op in (Op.EQUAL, Op.NOT_EQUAL):
            slack = self.apply(Do.MULTIPLY, slack, self.builder.constant(EQUATION_ROUNDINGS))
            slack = self.apply(Do.ADD, slack, self.builder.constant(EQUATION_FLOOR))
            gap, within = self.distance(left, right), (term.op is Op.EQUAL) == holds
        elif term.op is Op.LESS:
            gap, within = self.apply(Do.SUBTRACT, right, left), not holds
        else:
            gap, within = self.apply(Do.SUBTRACT, left, right), holds
        return self.apply(Do.LESS_EQUAL, gap, slack) if within else self.apply(Do.LESS, slack, gap)

    def across_rows(self, op: Do, term: Term, frame: Frame) -> Value:
        """Apply an operation to an INCREASING or DECREASING term, as if it were increasing."""
        y, x = term.args
        x = x if term.op is Op.INCREASING else Term(Op.NEGATE, (x,))
        return self.apply(op, self.real(y, frame), self.real(x, frame))


def scaled(term: Term) -> tuple[Term, Term]:
    """A NEGATE, MULTIPLY or DIVIDE as its varying operand and a static factor."""
    if term.op is Op.NEGATE:
        return term.args[0], Term(Op.NUMBER, value=-1)
    left, right = term.args
    if term.op is Op.DIVIDE:
        return left, Term(Op.DIVIDE, (Term(Op.NUMBER, value=1), right), span=term.span)
    return (right, left) if left.static else (left, right)


def as_floats(term: Term, scope: Scope) -> np.ndarray:
    try:
        return np.asarray(evaluate(term, scope), np.float64)
    except OverflowError:
        raise LimitError("a number is too large for floating point", term.span) from None


def check_monotonicity(term: Term) -> None:
    """Refuse a statement about the whole batch where it would depend on one row."""
    if term.op is Op.AND or term.op is Op.FORALL:
        for arg in dict.fromkeys(term.args):
            check_monotonicity(arg)
        return
    for inner in walk(term.args):
        if inner.op in MONOTONE:
            raise UnsupportedError(
                f"{inner.op} compares the rows of a batch, so only 'and' and 'forall' may hold it",
                inner.span,
                "to apply it to some rows, give it a file of its own and pass only those rows",
            )
