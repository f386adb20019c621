"""Compiles bottom-up with PySDD, into a sentential decision diagram (SDD).

Take `a or b` and `not b or c`. Each clause becomes an SDD, and PySDD conjoins the two. A vtree says
how the variables are divided: with `b` on its left and the others on its right, the result pairs
each case of the left with what it requires of the right, `(b and c) or (not b and a)`. PySDD knows
only bools, so a choice goes in as a one-hot group and is made one variable again here.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

from kcompile.backends.sdd.sdd_job import SubCompiler, sdd_of_cnf
from kcompile.circuit_formats.lines import Lines
from kcompile.circuit_formats.sdd_format import read_sdd
from kcompile.circuits.builder import FALSE, TRUE, CircuitBuilder
from kcompile.cnf.constraints import Cnf
from kcompile.cnf.plain_clauses import gates_of
from kcompile.support.bit_masks import Literal
from kcompile.support.budget import Budget
from kcompile.support.memory import room_to_build
from kcompile_runtime.ir.gate_graph import Circuit


def compile_sdd(cnf: Cnf, budget: Budget, compile_alone: SubCompiler) -> Circuit:
    """A circuit over the kept variables. It is false if the CNF is unsatisfiable."""
    builder = CircuitBuilder(cnf.sizes[: cnf.kept])
    if not cnf.sizes:
        # PySDD exits when it has no variable. Only empty clauses can be here.
        return builder.circuit(FALSE if cnf.constraints else TRUE)
    with room_to_build():
        files = sdd_of_cnf(cnf, [size != 2 for size in cnf.sizes], budget, compile_alone)
        columns = sum(1 if size == 2 else size for size in builder.sizes)
        boolean = read_sdd(Lines(files.sdd, "PySDD's result", budget), columns)
        return builder.circuit(_regroup(boolean, builder, budget))


def _regroup(boolean: Circuit, builder: CircuitBuilder, budget: Budget) -> int:
    """Copy in a circuit over one-hot groups, with each group as one variable.

    The circuit implies that exactly one of a group is true, so every way to satisfy it reads all
    of the group, and just one positively. That one says it all, and the others become true.
    """
    nodes: list[int] = []
    literals: dict[int, Literal] = {}
    for variable, size in enumerate(builder.sizes):
        for value in range(size):
            leaf = builder.leaf(variable, value)
            nodes += [leaf] if size == 2 else [TRUE, leaf]
            if leaf != TRUE:
                literals[leaf] = variable, 1 << value
    for is_or, children in gates_of(boolean):
        budget.check()
        operands = [nodes[child] for child in children]
        parts = [literals[operand] for operand in operands if operand in literals]
        variables = {variable for variable, _ in parts}
        if is_or and len(parts) == len(operands) and len(variables) == 1:
            literal = variables.pop(), reduce(or_, [mask for _, mask in parts])
            node = builder.literal(*literal)
            if node != TRUE:
                literals[node] = literal
        else:
            node = builder.disjoin(operands) if is_or else builder.conjoin(operands)
        nodes.append(node)
    return nodes[-1]
