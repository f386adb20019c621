"""Checking `factor` statements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from kcompile.semantics.declarations import Declarations
from kcompile.semantics.defines import check_depth
from kcompile.semantics.expression_context import Context
from kcompile.semantics.expressions import check
from kcompile.semantics.meanings import Generator, Meaning, formula, resolved, scalar
from kcompile.semantics.typed_operators import code_for
from kcompile.semantics.walks import columns_of, place_on, untupled
from kcompile.support.limits import MAX_AXES, MAX_COLUMNS
from kcompile.support.term_chains import connect
from kcompile.syntax.parser import Statement, spelling
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.program import Factor, Program
from kcompile_runtime.ir.symbols import Domain, Fact, Kind, Role
from kcompile_runtime.ir.terms import Op, Term, walk


def check_factors(statements: Sequence[Statement], declarations: Declarations) -> dict[str, Factor]:
    factors: dict[str, Factor] = {}
    for statement in statements:
        if statement.tree.data == "factor":
            factor = _factor(statement, declarations)
            if (first := factors.setdefault(factor.name, factor)) is not factor:
                place = Span(first.span.file, first.span.line)
                raise SourceError(
                    f"there is already a factor '{first.name}', at {place}", factor.span
                )
    return factors


def _factor(statement: Statement, declarations: Declarations) -> Factor:
    _, token, *axis_nodes, colon, node = statement.tree.children
    source, span, symbols = statement.source, statement.span, declarations.symbols
    name = spelling(token)
    if "." in name or not name.strip():
        raise SourceError("a factor's name cannot be empty, or have a dot", source.span(token))
    if len(axis_nodes) > MAX_AXES:
        raise LimitError(f"a factor may have at most {MAX_AXES} axes", span)
    symbols.start_statement()
    axes = tuple(None if axis == "bool" else declarations.axis(axis, source) for axis in axis_nodes)
    instances = resolved(check(node, Context(symbols, source, {})))
    if not isinstance(instances, Generator):
        instances = Generator((), (), instances, instances.span)
    indices = untupled([instances.body])
    rank = sum(1 if axis is None else len(columns_of(axis)) for axis in axes)
    if len(indices) != rank:
        takes = f"takes {rank} {'index' if rank == 1 else 'indices'}, not {len(indices)}"
        hint = "write several as a tuple: (tag[t - 1], tag[t]) for t in ..."
        raise SourceError(f"the factor '{name}' {takes}", instances.span, hint)
    remaining = iter(indices)
    places = [_index(axis, remaining, symbols.program, span) for axis in axes]
    entry = Term(Op.ENTRY, (connect(Op.AND, instances.conditions, span), *places), None, span)
    body = check_depth(Term(Op.EACH, (*instances.binders, entry), None, span), span)
    symbols.recursions.tabulate(body)
    _check_variables(body, symbols.program)
    factor = Factor(name, axes, body, span, source.one_line(colon.end_pos, statement.end))
    if (entries := abs(math.prod(factor.shape))) > MAX_COLUMNS:
        cause = f"the factor '{name}' has {entries:,} entries, and the limit is {MAX_COLUMNS:,}"
        raise LimitError(cause, span)
    return factor


def _index(
    axis: Domain | Fact | None, remaining: Iterator[Meaning], program: Program, span: Span
) -> Term:
    if isinstance(axis, Fact):
        return place_on(axis, remaining, span)
    index = next(remaining)
    if axis is None:
        return formula(index)
    code = code_for(index, axis).term
    if code.static:
        return place_on(axis, iter([index]), span)
    variable = scalar(index).term
    if variable.op is not Op.VARIABLE or program.variables[variable.value].kind is Kind.REAL:
        raise SourceError(
            "an index must be an output, a given, a bound name, or a formula on a bool axis",
            index.span,
            "declare the axis as bool, or add an output and a rule that equates it with this",
        )
    domain = program.variables[variable.value].domain
    if axis.values is None:
        raise SourceError(f"a variable cannot index {axis.name}, which has no size", index.span)
    for value in (domain.values or ()) if domain else (0, 1):
        if value not in axis.position_by_value:
            cause = f"'{variable.value}' can be {value}, which is not in {axis.name}"
            raise SourceError(cause, index.span, None if domain else "declare the axis as bool")
    return variable


def _check_variables(body: Term, program: Program) -> None:
    for term in walk([body]):
        if term.op is not Op.VARIABLE:
            continue
        variable = program.variables[term.value]
        if variable.role is Role.HIDDEN:
            cause = f"a factor cannot mention the hidden variable '{variable.name}'"
            raise SourceError(cause, term.span, "make it an output, whose target may be -100")
        if variable.role is Role.OUTPUT and variable.kind is Kind.REAL:
            raise SourceError(f"a factor cannot mention the real output '{term.value}'", term.span)
