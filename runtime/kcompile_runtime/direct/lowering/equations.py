"""The hard linear equations over real outputs, as a sparse matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csr_array

from kcompile_runtime.direct.lowering.blocks import shape_of
from kcompile_runtime.direct.lowering.linear_entries import linear_entries
from kcompile_runtime.direct.lowering.reals import LINEAR
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.static import Scope, bind
from kcompile_runtime.ir.symbols import Kind, Role
from kcompile_runtime.ir.terms import Op, Term, walk


class Equations:
    """The equations that always have to hold, and the hard rules that say something else.

    The columns are the elements of the `outputs`, then of the `givens`, and last the number 1.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.outputs = [
            output for output in program.with_role(Role.OUTPUT) if output.kind is Kind.REAL
        ]
        self._unknowns = {variable.name for variable in self.outputs}
        self.found: list[tuple[Rule, tuple[Term, ...], Term]] = []
        self.left_out: dict[Rule, None] = {}
        for rule in program.rules:
            if rule.weight is None:
                self._collect(rule, (), rule.body)
        terms = list(
            walk(term for _, binders, equation in self.found for term in (*binders, equation))
        )
        names = {term.value for term in terms if term.op is Op.VARIABLE}
        self.givens = [given for given in program.with_role(Role.GIVEN) if given.name in names]
        ranged = {term.value[1] for term in terms if term.op is Op.FOR_DOMAIN}
        self.unsized = {name for name in ranged if program.domains[name].size is None}

    def matrix(self, sizes: Mapping[str, int]) -> tuple[Any, int]:
        """A row for each instance, whose product with the columns must be 0; and the unknowns."""
        top = Scope(self.program, sizes=sizes)
        variables = self.outputs + self.givens
        starts = np.cumsum(
            [0] + [math.prod(shape_of(variable, sizes)) for variable in variables]
        ).tolist()
        columns = {variable.name: start for variable, start in zip(variables, starts, strict=False)}
        parts, rows = [], 0
        for _, binders, equation in self.found:
            scope, _ = bind(binders, top)
            for side, sign in zip(equation.args, (1, -1), strict=True):
                entries = linear_entries(side, scope, columns, starts[-1])
                parts += [(at + rows, column, sign * value) for at, column, value in entries]
            rows += scope.shape[0]
        at, column, value = (np.concatenate(part) for part in zip(*parts, strict=True))
        matrix = csr_array(coo_array((value, (at, column)), shape=(rows, starts[-1] + 1)))
        matrix.eliminate_zeros()
        return matrix, starts[len(self.outputs)]

    def _collect(self, rule: Rule, binders: tuple[Term, ...], term: Term) -> None:
        if term.op is Op.AND:
            for arg in dict.fromkeys(term.args):
                self._collect(rule, binders, arg)
        elif term.op is Op.FORALL:
            self._collect(rule, (*binders, *term.args[:-1]), term.args[-1])
        elif term.op is Op.IMPLIES and term.args[0].static:
            self._collect(rule, (*binders, Term(Op.WHERE, term.args[:1])), term.args[1])
        elif self._is_equation(term) and all(map(self._is_linear, term.args)):
            self.found.append((rule, binders, term))
        elif not (term.op is Op.TRUTH and term.value):
            self.left_out[rule] = None

    def _is_equation(self, term: Term) -> bool:
        return term.op is Op.EQUAL and any(
            inner.op is Op.VARIABLE and inner.value in self._unknowns for inner in walk([term])
        )

    def _is_linear(self, term: Term) -> bool:
        if term.op is Op.VARIABLE:
            given = self.program.variables[term.value].role is Role.GIVEN
            return given or term.value in self._unknowns
        linear = term.op in LINEAR or term.op is Op.EACH
        return term.static or (linear and all(map(self._is_linear, term.args)))
