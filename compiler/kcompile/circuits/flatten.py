"""Merges a gate into its only parent when both are of one kind."""

from __future__ import annotations

from collections import Counter
from itertools import chain

from kcompile.circuits.builder import Built, CircuitBuilder
from kcompile.support.budget import Budget, batch_checked

Gates = dict[int, list[int]]
"""Each gate's children, with children listed before their parents."""


def flat_gates(builder: CircuitBuilder, root: int, budget: Budget) -> tuple[Gates, Counter[int]]:
    """The gates that remain after merging, and how many parents each node has."""
    leaves, is_or, children = builder.leaves, builder.is_or, builder.children
    reachable = builder.reachable(root)
    rows = [children[gate - leaves] for gate in reachable]
    parents = Counter(chain.from_iterable(batch_checked(rows, budget)))
    gates: Gates = {}
    for gate in batch_checked(reachable, budget):
        kind = is_or[gate - leaves]
        merged: list[int] = []
        for child in children[gate - leaves]:
            if child >= leaves and parents[child] == 1 and is_or[child - leaves] == kind:
                inner = gates.pop(child)
                # Extending the longer list keeps a long chain of merges linear.
                if len(inner) > len(merged):
                    merged, inner = inner, merged
                merged += inner
            else:
                merged.append(child)
        gates[gate] = merged
    return gates, parents


def flatten(builder: CircuitBuilder, root: int, budget: Budget) -> Built:
    gates, parents = flat_gates(builder, root, budget)
    if len(gates) == 1 + sum(node >= builder.leaves for node in parents):
        return builder, root
    result = CircuitBuilder(builder.sizes, budget)
    nodes: dict[int, int] = {}
    for gate in batch_checked(gates, budget):
        join = result.disjoin if builder.is_or[gate - builder.leaves] else result.conjoin
        nodes[gate] = join(map(nodes.get, gates[gate], gates[gate]))
    return result, nodes.get(root, root)
