"""The graph of the hard rules as written, for logic embeddings."""

from __future__ import annotations

import numpy as np

from kcompile.grounding.ground_formulas import Formula, Iff, Junction
from kcompile.grounding.grounder import Grounder
from kcompile.support.budget import Budget
from kcompile.support.memory import room_to_build
from kcompile_runtime.ir.clauses import STRUCTURAL
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.variable_table import first_of_each
from kcompile_runtime.methods.embeddings.rule_graphs import (
    NodeType,
    assemble,
    clauses_of,
    literal_leaves,
)
from kcompile_runtime.torch_compat.geometric import Data


class _NotPropositional(Exception):
    """A sum or a path, which has no node type."""


def formula_graph(compiled: Compiled) -> Data:
    """An and-gate over the ground hard rules. One with a sum or a path enters as its clauses."""
    program, clauses = compiled.program, clauses_of(compiled)
    with room_to_build():
        grounder = Grounder(program, Budget())
        graph = _FormulaGraph(grounder, clauses.variables)
        roots: list[int] = []
        as_clauses: list[int] = []
        for index in grounder.frames.logical_rules:
            if program.rules[index].weight is None:
                instances, before = grounder.instances(index), len(graph.gates)
                try:
                    roots += [graph.add(instance) for instance in instances if instance is not True]
                except _NotPropositional:
                    graph.forget_from(before)
                    as_clauses += [index, STRUCTURAL]
    for wanted, clause in zip(np.isin(clauses.owners, as_clauses), clauses.as_lists(), strict=True):
        if wanted:
            roots.append(graph.gate(NodeType.OR, [graph.literal(literal) for literal in clause]))
    if len(roots) != 1 or roots[0] < clauses.variables:
        graph.gate(NodeType.AND, roots)
    types, children = zip(*graph.gates, strict=True)
    return assemble(
        *literal_leaves(compiled, np.arange(1, clauses.variables + 1)),
        np.array(types),
        np.repeat(np.arange(len(types)), [len(operands) for operands in children]),
        np.array([child for operands in children for child in operands], np.int64),
    )


class _FormulaGraph:
    """Gates over a leaf for each variable of the clauses. Equal gates are one node."""

    def __init__(self, grounder: Grounder, leaves: int) -> None:
        self.gates: dict[tuple[NodeType, tuple[int, ...]], int] = {}
        self._leaves = leaves
        self._added: dict[Formula, int] = {}
        self._sizes = np.array(grounder.formulas.sizes)
        self._is_choice = grounder.is_choice
        widths = np.where(self._is_choice, self._sizes, 1)
        self._first_leaves: list[int] = first_of_each(widths).tolist()

    def gate(self, node_type: NodeType, children: list[int]) -> int:
        key = node_type, tuple(sorted(set(children)))
        return self.gates.setdefault(key, self._leaves + len(self.gates))

    def literal(self, dimacs: int) -> int:
        return dimacs - 1 if dimacs > 0 else self.gate(NodeType.NOT, [-dimacs - 1])

    def add(self, formula: Formula) -> int:
        if formula not in self._added:
            self._added[formula] = self._build(formula)
        return self._added[formula]

    def forget_from(self, gate: int) -> None:
        while len(self.gates) > gate:
            self.gates.popitem()
        self._added.clear()

    def _build(self, formula: Formula) -> int:
        if isinstance(formula, tuple):
            return self._test(*formula)
        if isinstance(formula, Junction):
            children = [*map(self.add, formula.literals), *map(self.add, formula.nodes)]
            return self.gate(NodeType.OR if formula.is_or else NodeType.AND, children)
        if isinstance(formula, Iff):
            sides = [self.add(formula.left), self.add(formula.right)]
            neither = self.gate(NodeType.NOT, [self.gate(NodeType.OR, sides)])
            return self.gate(NodeType.OR, [self.gate(NodeType.AND, sides), neither])
        raise _NotPropositional

    def _test(self, variable: int, mask: int) -> int:
        """The node that holds when the variable has one of the mask's values."""
        first, size = self._first_leaves[variable], int(self._sizes[variable])
        if not self._is_choice[variable]:
            return self.literal(first + 1 if mask == 0b10 else -first - 1)
        negated = 2 * mask.bit_count() > size
        leaves = [first + at for at in range(size) if bool(mask >> at & 1) != negated]
        node = leaves[0] if len(leaves) == 1 else self.gate(NodeType.OR, leaves)
        return self.gate(NodeType.NOT, [node]) if negated else node
