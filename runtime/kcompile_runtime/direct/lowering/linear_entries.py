"""A linear term as the entries of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kcompile_runtime.direct.lowering.blocks import shape_of
from kcompile_runtime.direct.lowering.reals import as_floats, scaled
from kcompile_runtime.ir.static import Scope, bind, evaluate
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.terms import Op, Term

_ONE = Term(Op.NUMBER, value=1)


class Monomials(NamedTuple):
    """`factors x known x unknown` in each instance of a flat scope. A missing term counts as 1.

    `parents` has the instance of the whole term that each adds to. `unknown` is a VARIABLE.
    """

    parents: Ints
    scope: Scope
    factors: Any
    known: Term | None = None
    unknown: Term | None = None

    def columns(self, starts: Mapping[str, int], one: int) -> Ints:
        """Each unknown's column, from each variable's first. `one` is the constants' column."""
        if self.unknown is None:
            return np.full(len(self.parents), one)
        return starts[self.unknown.value] + elements_of(self.unknown, self.scope)


def monomials(
    term: Term,
    scope: Scope,
    is_known: Callable[[Term], bool] = lambda term: term.static,
    numbers: Callable[[Term, Scope], Any] = as_floats,
    multiplier: Term | None = None,
) -> Iterator[Monomials]:
    """The term times a known `multiplier`, multiplied out. `numbers` reads the static factors.

    The term must be linear in whatever is not known.
    """

    def expand(inner: Term, scope: Scope = scope, by: Term | None = multiplier) -> Any:
        return monomials(inner, scope, is_known, numbers, by)

    def times(factor: Term) -> Term:
        return factor if multiplier is None else Term(Op.MULTIPLY, (multiplier, factor))

    if term.op is Op.EACH:
        inner, parents = bind(term.args[:-1], scope)
        for part in expand(term.args[-1], inner):
            yield part._replace(parents=parents[part.parents])
    elif is_known(term) or term.op is Op.VARIABLE:
        factors = scope.spread(numbers(term if term.static else _ONE, scope))
        part = Monomials(np.arange(scope.shape[0]), scope, factors, multiplier)
        if not is_known(term):
            part = part._replace(unknown=term)
        elif not term.static:
            part = part._replace(known=times(term))
        yield part
    elif term.op is Op.ADD or term.op is Op.SUM:
        for arg in term.args:
            yield from expand(arg)
    else:
        varying, factor = scaled(term, is_known)
        if not factor.static:
            yield from expand(varying, by=times(factor))
            return
        factors = scope.spread(numbers(factor, scope))
        for part in expand(varying):
            yield part._replace(factors=part.factors * factors[part.parents])


def elements_of(variable: Term, scope: Scope) -> Ints:
    """The row-major position of the element that a VARIABLE reads in each instance."""
    element: Any = 0
    shape = shape_of(scope.program.variables[variable.value], scope.sizes)
    for index, length in zip(variable.args, shape, strict=True):
        element = element * length + evaluate(index, scope)
    return np.asarray(scope.spread(element))
