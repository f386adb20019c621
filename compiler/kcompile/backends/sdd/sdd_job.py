"""Plans the work of PySDD: a vtree from a min-fill order, and what to conjoin at each node.

A job has `groups`, `steps`, and the last Boolean variable to leave in the vtree, or None for all.

A group is a variable's first Boolean variable, its size, and whether it is one-hot. A step is a
node of the elimination tree, in preorder: its children, its factors, and the variables to project
out once these are conjoined. A factor is a list of literals; the gates over them, or None for a
clause; and the bool that is equivalent to it, if it need not hold.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from kcompile.backends.elimination.elimination_tree import (
    JUNCTION,
    EliminationTree,
    elimination_tree,
)
from kcompile.backends.elimination.variable_orders import min_fill
from kcompile.backends.sdd.sdd_process import SddFiles, run_worker
from kcompile.circuits.builder import FALSE, CircuitBuilder
from kcompile.cnf.constraints import Clause, Cnf, Constraint
from kcompile.cnf.plain_clauses import gates_of
from kcompile.support.budget import Budget
from kcompile_runtime.errors import UnsatisfiableError
from kcompile_runtime.ir.gate_graph import Circuit

SubCompiler = Callable[[Cnf, Budget], Circuit]
"""Compiles a CNF of one global constraint, which PySDD cannot read."""

# A wider constraint does not shape the vtree, which it would make a chain.
_WIDEST_SHAPING = 12
_STAGE = "compiling with PySDD"


def sdd_of_cnf(
    cnf: Cnf,
    one_hot: Sequence[bool],
    budget: Budget,
    compile_alone: SubCompiler,
    trim: bool = False,
) -> SddFiles:
    """An SDD over the kept variables, each one-hot or a bool. `trim` cuts the vtree to those."""
    budget.stage = _STAGE
    circuits: dict[Any, Circuit] = {}
    scopes = [constraint.scope() for constraint in cnf.constraints]
    domains = [(1 << size) - 1 for size in cnf.sizes]
    on_graphs = [constraint for constraint in cnf.constraints if constraint.is_on_graph]
    stars = [star for constraint in on_graphs for star in constraint.neighbourhoods(domains)]
    narrow = [members for members in scopes + stars if len(members) <= _WIDEST_SHAPING]
    tree = elimination_tree(min_fill(narrow, range(len(cnf.sizes), 0, -1), budget), narrow)
    nodes = {variable: node for node, variable in enumerate(tree.variables)}
    parents = {child: node for node, below in enumerate(tree.children) for child in below}
    factors: list[list[Any]] = [[] for _ in tree.variables]
    tops = [nodes[variable] for variable in range(len(cnf.sizes))]
    for variable, size in enumerate(cnf.sizes):
        if one_hot[variable]:
            factors[nodes[variable]].append(([(variable, (1 << size) - 1)], None, None))
    for constraint, members in zip(cnf.constraints, scopes, strict=True):
        places = [nodes[variable] for variable in members]
        node = max(places, default=0)
        if len(members) > _WIDEST_SHAPING:
            first = min(places)
            while node > first:
                node = parents[node]
            for variable in members:
                tops[variable] = min(tops[variable], node)
        factors[node].append(_factor(constraint, cnf, circuits, budget, compile_alone))
    projected: list[list[int]] = [[] for _ in tree.variables]
    for variable in reversed(range(cnf.kept, len(cnf.sizes))):
        projected[tops[variable]].append(variable)
    groups = _groups(cnf.sizes, one_hot)
    steps = list(zip(tree.children, factors, projected, strict=True))
    last = groups[cnf.kept][0] - 1 if trim and cnf.kept < len(groups) else None
    budget.stage, budget.fraction = _STAGE, 0.0
    budget.costly = [
        rule for rule, _ in Counter(constraint.rule for constraint in cnf.constraints).most_common()
    ]
    return run_worker(_vtree(tree, groups), (groups, steps, last), budget)


def sdd_of_circuit(circuit: Circuit, budget: Budget) -> SddFiles:
    """An SDD for a circuit over bools, starting from a vtree of the circuit's own shape."""
    budget.stage = _STAGE
    count = len(circuit.sizes)
    groups = _groups([2] * count, [False] * count)
    steps: list[Any] = [([], [_circuit_factor(circuit, range(count), None)], [])]
    return run_worker(_vtree(_spanning_tree(circuit), groups), (groups, steps, None), budget)


def _spanning_tree(circuit: Circuit) -> EliminationTree:
    """The gates and variables in the order of a walk from the root, larger alternatives first."""
    leaves, gates = circuit.leaves, list(gates_of(circuit))
    weights = [1] * leaves
    for is_or, children in gates:
        weights.append((max if is_or else sum)([0, *(weights[child] for child in children)]))
    tree, seen = EliminationTree([JUNCTION], [[]]), set()
    pending = [(0, node) for node in (*range(0, leaves, 2), len(weights) - 1)]
    while pending:
        parent, node = pending.pop()
        # Both leaves of a bool stand for the variable.
        key = node if node >= leaves else node - node % 2
        if key in seen:
            continue
        seen.add(key)
        place = len(tree.variables)
        tree.children[parent].append(place)
        tree.children.append([])
        tree.variables.append(JUNCTION if node >= leaves else node // 2)
        if node >= leaves:
            is_or, children = gates[node - leaves]
            ordered = sorted(children, key=weights.__getitem__, reverse=not is_or)
            pending += [(place, child) for child in ordered]
    return tree


def _factor(
    constraint: Constraint,
    cnf: Cnf,
    circuits: dict[Any, Circuit],
    budget: Budget,
    compile_alone: SubCompiler,
) -> Any:
    """A sum or a path comes as its counting tree or frontier circuit, one for each shape."""
    if isinstance(constraint, Clause):
        return constraint.literals, None, None
    plain = constraint._replace(result=None)
    variables = plain.scope()
    sizes = tuple([cnf.sizes[variable] for variable in variables])
    shape = sizes, plain.renamed({variable: at for at, variable in enumerate(variables)})
    if shape not in circuits:
        alone = Cnf(sizes, len(sizes), 0, (shape[1]._replace(rule=constraint.rule),))
        try:
            circuits[shape] = compile_alone(alone, budget)
        except UnsatisfiableError:
            circuits[shape] = CircuitBuilder(sizes).circuit(FALSE)
    return _circuit_factor(circuits[shape], variables, constraint.result)


def _circuit_factor(circuit: Circuit, variables: Sequence[int], result: int | None) -> Any:
    sizes = zip(variables, circuit.sizes.tolist(), strict=True)
    leaves = [(variable, 1 << value) for variable, size in sizes for value in range(size)]
    gates = circuit.is_or.tolist(), circuit.starts.tolist(), circuit.children.tolist()
    return leaves, gates, result


def _groups(sizes: Sequence[int], one_hot: Sequence[bool]) -> list[tuple[int, int, bool]]:
    widths = [size if hot else 1 for size, hot in zip(sizes, one_hot, strict=True)]
    return list(zip(accumulate(widths, initial=1), sizes, one_hot, strict=False))


def _vtree(tree: EliminationTree, groups: Sequence[tuple[int, int, bool]]) -> str:
    """A variable lies to the left of all that is below it in the elimination tree."""
    lines: list[str] = []

    def add(kind: str, *fields: int) -> int:
        lines.append(" ".join(map(str, (kind, len(lines), *fields))))
        return len(lines) - 1

    def balanced(parts: Sequence[int]) -> int:
        half = len(parts) // 2
        return add("I", balanced(parts[:half]), balanced(parts[half:])) if half else parts[0]

    built: dict[int, int] = {}
    for node, variable in reversed(list(enumerate(tree.variables))):
        parts = [built.pop(child) for child in tree.children[node] if child in built]
        if variable != JUNCTION:
            first, size, one_hot = groups[variable]
            bits = range(first, first + (size if one_hot else 1))
            parts.insert(0, balanced([add("L", bit) for bit in bits]))
        if parts:
            built[node] = balanced(parts)
    return "\n".join([f"vtree {len(lines)}", *lines, ""])
