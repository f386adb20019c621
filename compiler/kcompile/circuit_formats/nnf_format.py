"""Reading and writing .nnf files, in the dialects of c2d and d4."""

from __future__ import annotations

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from kcompile.circuit_formats.lines import Line, Lines
from kcompile.circuit_formats.stated_graph import StatedGraph
from kcompile.circuits.builder import FALSE
from kcompile.cnf.plain_clauses import gates_of, leaf_literal
from kcompile_runtime.ir.gate_graph import Circuit

_D4_NODES = ("o", "a", "t", "f")


def is_d4(lines: Lines) -> bool:
    return lines.all[0].keyword in _D4_NODES


def read_nnf(lines: Lines, variables: int | None) -> Circuit:
    """c2d's header counts the variables. In d4's files the highest is the last, unless told."""
    return (_read_d4 if is_d4(lines) else _read_c2d)(lines, variables)


def _read_c2d(lines: Lines, stated: int | None) -> Circuit:
    variables = max(lines.header("nnf", "NODES EDGES VARIABLES")[2], 0)
    if stated not in (None, variables):
        cause = f"the header declares {variables:,} variables, not {stated:,}"
        raise lines.error(lines.all[0].number, cause)
    graph = StatedGraph(lines, variables)
    nodes: list[int] = []
    for number, keyword, values in lines.body():
        if keyword == "L" and len(values) == 1:
            nodes.append(graph.literal(values[0], number))
            continue
        counted = values[1:] if keyword == "O" else values
        if keyword not in ("A", "O") or not counted or counted[0] != len(counted) - 1:
            raise lines.error(
                number, "expected 'L LITERAL', or 'A N' or 'O VARIABLE N' and N children"
            )
        for child in counted[1:]:
            if not 0 <= child < len(nodes):
                raise lines.error(number, f"node {child} is not defined above this line")
        nodes.append(graph.gate(keyword == "O", [nodes[child] for child in counted[1:]], number))
    return graph.circuit(nodes[-1])


def _read_d4(lines: Lines, variables: int | None) -> Circuit:
    declared, edges = _d4_statements(lines)
    if variables is None:
        literals = (
            literal for out in edges.values() for edge in out for literal in edge.values[2:-1]
        )
        variables = max(map(abs, literals), default=0)
    graph = StatedGraph(lines, variables)
    targets = {source: [edge.values[1] for edge in out] for source, out in edges.items()}
    roots = declared.keys() - {target for out in targets.values() for target in out}
    root = 1 if 1 in roots or not roots else max(roots)
    nodes: dict[int, int] = {}
    try:
        for name in TopologicalSorter(targets).static_order():
            lines.budget.check()
            parts = []
            for number, _, (_, target, *units, _) in edges[name]:
                leaves = [graph.literal(unit, number) for unit in units]
                parts.append(graph.gate(False, [nodes[target], *leaves], number))
            number, keyword, _ = declared[name]
            nodes[name] = graph.gate(keyword in ("o", "f"), parts, number)
    except CycleError as error:
        number = declared[error.args[1][0]].number
        raise lines.error(number, "this node is its own descendant") from None
    if nodes[root] == FALSE and declared[root].keyword == "o" and not edges[root]:
        raise lines.error(
            declared[root].number, "the root has no edges", "the file may have been cut short"
        )
    if root != 1 and len(roots) > 1:
        raise lines.error(declared[root].number, "the file has several roots, and none is node 1")
    return graph.circuit(nodes[root])


def _d4_statements(lines: Lines) -> tuple[dict[int, Line], dict[int, list[Line]]]:
    """Each node's declaration, and the edges that leave it."""
    declared: dict[int, Line] = {}
    for line in lines.body(0):
        number, keyword, values = line
        if keyword in _D4_NODES and len(values) > 2:
            raise lines.error(
                number,
                "a node with a certificate is not read",
                "d4 writes these with -drat; compile without that option",
            )
        well_formed = keyword in _D4_NODES and len(values) == 2 if keyword else len(values) > 2
        if not well_formed or values[-1] != 0:
            raise lines.error(
                number, "expected one of o, a, t or f and 'ID 0', or 'FROM TO LITERALS 0'"
            )
        if keyword and declared.setdefault(values[0], line) is not line:
            raise lines.error(number, f"node {values[0]} is defined twice")
    edges: dict[int, list[Line]] = {name: [] for name in declared}
    for line in lines.body(0):
        if not line.keyword:
            for name in line.values[:2]:
                if name not in declared:
                    raise lines.error(line.number, f"node {name} is not defined")
            if declared[line.values[0]].keyword in ("t", "f"):
                raise lines.error(line.number, "an edge cannot leave a constant")
            edges[line.values[0]].append(line)
    return declared, edges


def c2d_text(circuit: Circuit) -> str:
    """A circuit over bools in c2d's dialect."""
    used = np.unique(circuit.children[circuit.children < circuit.leaves])
    names = np.arange(circuit.leaves + len(circuit.is_or)) - circuit.leaves + len(used)
    names[used] = np.arange(len(used))
    lines = [f"nnf {len(used) + len(circuit.is_or)} {circuit.edges} {len(circuit.sizes)}"]
    lines += [f"L {leaf_literal(leaf)}" for leaf in used.tolist()]
    for is_or, children in gates_of(replace(circuit, children=names[circuit.children])):
        lines.append(" ".join(["O 0" if is_or else "A", *map(str, [len(children), *children])]))
    return "\n".join([*lines, ""])


def d4_text(circuit: Circuit) -> str:
    """A circuit over bools in d4's dialect, where the root is node 1 and literals label edges."""
    leaves, count = circuit.leaves, len(circuit.is_or)
    true, last = count + 2, count + 1
    nodes, edges = [], []
    for gate, (is_or, children) in enumerate(gates_of(circuit)):
        name = last - gate
        nodes.append(f"{'o' if is_or else 'a'} {name} 0")
        for child in children:
            target = f"{true} {leaf_literal(child)}" if child < leaves else last - (child - leaves)
            edges.append(f"{name} {target} 0")
        if not children and not is_or:
            edges.append(f"{name} {true} 0")
    nodes = ["a 1 0", *nodes[::-1], f"t {true} 0"]
    if not (circuit.children // 2 == len(circuit.sizes) - 1).any():
        # The dialect has no header, so the last variable must occur.
        nodes += [f"o {true + 1} 0"]
        edges += [f"{true + 1} {true} {sign}{len(circuit.sizes)} 0" for sign in ("", "-")]
        edges += [f"1 {true + 1} 0"]
    return "\n".join([*nodes, *edges, "1 2 0", ""])
