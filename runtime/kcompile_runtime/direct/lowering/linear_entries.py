"""A linear term as the entries of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from kcompile_runtime.direct.lowering.blocks import shape_of
from kcompile_runtime.direct.lowering.reals import as_floats, scaled
from kcompile_runtime.ir.static import Scope, bind, evaluate
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.terms import Op, Term

Entries = tuple[Ints, Any, Any]
"""For each entry of a matrix: its instance, its column and its coefficient."""


def linear_entries(
    term: Term,
    scope: Scope,
    columns: Mapping[str, int],
    one: int,
    numbers: Callable[[Term, Scope], Any] = as_floats,
) -> Iterator[Entries]:
    """A linear term in a flat scope. `one` is the constants' column, and `numbers` reads them."""
    instances = np.arange(scope.shape[0])
    if term.static:
        yield instances, scope.spread(one), scope.spread(numbers(term, scope))
    elif term.op is Op.VARIABLE:
        element: Any = 0
        shape = shape_of(scope.program.variables[term.value], scope.sizes)
        for index, length in zip(term.args, shape, strict=True):
            element = element * length + evaluate(index, scope)
        ones = scope.spread(numbers(Term(Op.NUMBER, value=1), scope))
        yield instances, scope.spread(columns[term.value] + element), ones
    elif term.op is Op.EACH:
        inner, parents = bind(term.args[:-1], scope)
        for at, column, value in linear_entries(term.args[-1], inner, columns, one, numbers):
            yield parents[at], column, value
    elif term.op is Op.ADD or term.op is Op.SUM:
        for arg in term.args:
            yield from linear_entries(arg, scope, columns, one, numbers)
    else:
        varying, factor = scaled(term)
        factors = scope.spread(numbers(factor, scope))
        for at, column, value in linear_entries(varying, scope, columns, one, numbers):
            yield at, column, value * factors[at]
