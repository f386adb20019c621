"""Each derivative that the rules read, as one more real given. Autograd fills it in."""

from __future__ import annotations

from collections.abc import Iterable

from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Kind, Role, Variable
from kcompile_runtime.ir.terms import Op, Term, walk

Path = tuple[str, ...]
"""A real variable's name, and then that of each given by which it is differentiated."""


def derivative_variables(program: Program, bodies: Iterable[Term]) -> dict[Path, Variable]:
    """A derivative has the axes of all the variables on its path. It follows its prefixes."""
    found = {}
    for term in walk(bodies):
        if term.op is Op.DERIVATIVE:
            path = tuple(variable.value for variable in _variables(term))
            axes = tuple(axis for name in path for axis in program.variables[name].axes)
            found[path] = Variable(_name(path), Role.GIVEN, Kind.REAL, axes)
    return found


def as_variable(derivative: Term) -> Term:
    variables = _variables(derivative)
    indices = tuple(index for variable in variables for index in variable.args)
    name = _name(tuple(variable.value for variable in variables))
    return Term(Op.VARIABLE, indices, name, derivative.span)


def _variables(term: Term) -> list[Term]:
    return [*_variables(term.args[0]), term.args[1]] if term.op is Op.DERIVATIVE else [term]


def _name(path: Path) -> str:
    return f"derivative({', '.join(path)})"
