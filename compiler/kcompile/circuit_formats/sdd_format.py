"""Reading the .sdd and .vtree files of the SDD package."""

from __future__ import annotations

from kcompile.circuit_formats.lines import Lines
from kcompile.circuit_formats.stated_graph import StatedGraph
from kcompile.circuits.builder import FALSE, TRUE
from kcompile_runtime.ir.gate_graph import Circuit


def vtree_variables(lines: Lines) -> int:
    """How many variables a vtree has."""
    lines.header("vtree", "NODES")
    variables = []
    for number, keyword, values in lines.body():
        if (keyword, len(values)) not in (("L", 2), ("I", 3)):
            raise lines.error(number, "expected 'L ID VARIABLE' or 'I ID LEFT RIGHT'")
        if keyword == "L":
            variables.append(values[1])
    return lines.check_variables(max(variables, default=0))


def read_sdd(lines: Lines, variables: int | None) -> Circuit:
    """Without a count of `variables`, the highest one that occurs is the last."""
    lines.header("sdd", "NODES")
    if variables is None:
        literals = [values[-1] for _, keyword, values in lines.all if keyword == "L" and values]
        variables = max(map(abs, literals), default=0)
    graph = StatedGraph(lines, variables)
    nodes: dict[int, int] = {}
    partitions = []
    node = FALSE
    for number, keyword, values in lines.body():
        if keyword == "D" and len(values) > 3 and len(values) == 3 + 2 * values[2]:
            try:
                parts = [nodes[part] for part in values[3:]]
            except KeyError as error:
                raise lines.error(number, f"node {error} is not defined above this line") from None
            primes = parts[::2]
            partitions.append(primes)
            pairs = [pair for pair in zip(primes, parts[1::2], strict=True) if pair[1] != FALSE]
            node = graph.gate(True, [graph.gate(False, pair, number) for pair in pairs], number)
        elif keyword == "L" and len(values) == 3:
            node = graph.literal(values[2], number)
        elif keyword in ("T", "F") and len(values) == 1:
            node = TRUE if keyword == "T" else FALSE
        else:
            raise lines.error(
                number,
                "expected 'T ID', 'F ID', 'L ID VTREE LITERAL', or 'D ID VTREE N' and N pairs",
            )
        if values[0] in nodes:
            raise lines.error(number, f"node {values[0]} is defined twice")
        nodes[values[0]] = node
    return graph.circuit(node, partitions)
