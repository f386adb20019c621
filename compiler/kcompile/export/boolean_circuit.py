"""Circuits as other tools see them: a choice becomes a bool for each of its values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from kcompile.backends.prepare.one_hot import one_hot_gates
from kcompile.circuits.builder import CircuitBuilder
from kcompile.cnf.plain_clauses import gates_of
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget
from kcompile_runtime.ir.gate_graph import Circuit


def boolean_circuit(circuit: Circuit, one_hot: Sequence[bool], budget: Budget) -> Circuit:
    """The same models. Where the circuit leaves a choice free, exactly one of its bools is true."""
    sizes = circuit.sizes.tolist()
    builder = CircuitBuilder(
        [2] * sum(n if hot else 1 for n, hot in zip(sizes, one_hot, strict=True))
    )
    nodes: list[int] = []
    scopes: list[int] = []
    any_value: list[int] = []
    column = 0
    for size, hot in zip(sizes, one_hot, strict=True):
        if hot:
            values = one_hot_gates(builder, range(column, column + size))
            scopes += [1 << len(any_value)] * size
            any_value.append(builder.disjoin(values))
        else:
            values = [builder.leaf(column, 0), builder.leaf(column, 1)]
            scopes += [0, 0]
        nodes += values
        column += size if hot else 1

    @cache
    def free(choices: int) -> int:
        return builder.conjoin([any_value[choice] for choice in bits(choices)])

    def padded(node: int, scope: int) -> int:
        return builder.conjoin([nodes[node], free(scope ^ scopes[node])])

    for is_or, parts in gates_of(circuit):
        budget.check()
        scope = 0
        for part in parts:
            scope |= scopes[part]
        if is_or:
            nodes.append(builder.disjoin([padded(part, scope) for part in parts]))
        else:
            nodes.append(builder.conjoin([nodes[part] for part in parts]))
        scopes.append(scope)
    return builder.circuit(padded(-1, (1 << len(any_value)) - 1))
