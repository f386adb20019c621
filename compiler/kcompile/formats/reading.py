"""A circuit file as a compiled program of one rule."""

from __future__ import annotations

from pathlib import Path

from kcompile.budget import Budget
from kcompile.formats.lines import Lines
from kcompile.formats.nnf import read_nnf
from kcompile.formats.sdd import read_sdd, vtree_variables
from kcompile.frontend.dimacs import numbered_variable
from kcompile.frontend.tables import read_text
from kcompile.memory import room_to_build
from kcompile_runtime.errors import SourceError, Span, UnsatisfiableError
from kcompile_runtime.files import FilePath
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.symbols import Domain
from kcompile_runtime.ir.terms import Op, Term


def read_circuit_file(path: FilePath, budget: Budget) -> Compiled:
    """Read an .sdd or .nnf file. A .vtree file of the same name tells the number of variables."""
    file, vtree = str(path), Path(path).with_suffix(".vtree")
    read = read_sdd if Path(path).suffix.lower() == ".sdd" else read_nnf
    with room_to_build():
        lines, variables = Lines(read_text(path), file, budget), None
        if vtree.is_file():
            variables = vtree_variables(Lines(read_text(vtree), str(vtree), budget))
        circuit = read(lines, variables)
    if circuit.is_or[-1] and circuit.starts[-2] == circuit.edges:
        raise UnsatisfiableError("the circuit is unsatisfiable: it is always false", Span(file))
    if not circuit.leaves:
        raise SourceError("the circuit has no variables", Span(file))
    variable = numbered_variable(len(circuit.sizes))
    domains = {axis.name: axis for axis in variable.axes if isinstance(axis, Domain)}
    rule = Rule("circuit", Term(Op.CIRCUIT, span=Span(file)), None, Span(file))
    return Compiled(Program(domains, {}, {variable.name: variable}, (rule,)), (circuit,))
