"""Passes that shrink a circuit and keep its meaning, its determinism and its decomposability."""

from __future__ import annotations

from kcompile.backends.builder import CircuitBuilder
from kcompile.backends.work import Built
from kcompile.budget import Budget
from kcompile.passes.factor import factor
from kcompile.passes.flatten import flatten
from kcompile.passes.reverse import reverse
from kcompile.passes.share import share
from kcompile_runtime.ir.gate_graph import Circuit

PASSES = (factor, reverse, share, flatten)


def shrink(built: Built, budget: Budget) -> Built:
    for apply in PASSES:
        built = apply(*built, budget)
    return built


def simplify(circuit: Circuit, budget: Budget) -> Circuit:
    """The same function with fewer edges."""
    builder = CircuitBuilder(circuit.sizes, budget)
    root = builder.include(circuit, range(len(circuit.sizes)))
    builder, root = shrink((builder, root), budget)
    return builder.circuit(root)
