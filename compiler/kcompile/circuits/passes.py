"""Passes that shrink a circuit and keep its meaning, its determinism and its decomposability."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kcompile.circuits.builder import Built, CircuitBuilder
from kcompile.circuits.factor import factor
from kcompile.circuits.flatten import flatten
from kcompile.circuits.reverse import reverse
from kcompile.circuits.share import share
from kcompile.support.budget import Budget
from kcompile_runtime.ir.gate_graph import Circuit

Passes = Sequence[Callable[[CircuitBuilder, int, Budget], Built]]

PASSES: Passes = (factor, reverse, share, flatten)


def shrink(built: Built, budget: Budget, passes: Passes) -> Built:
    for apply in passes:
        built = apply(*built, budget)
    return built


def simplify(circuit: Circuit, budget: Budget, passes: Passes = PASSES) -> Circuit:
    """The same function with fewer edges."""
    builder = CircuitBuilder(circuit.sizes, budget)
    root = builder.include(circuit, range(len(circuit.sizes)))
    builder, root = shrink((builder, root), budget, passes)
    return builder.circuit(root)
