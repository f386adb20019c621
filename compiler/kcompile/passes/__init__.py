"""Passes that shrink a circuit and keep its meaning, its determinism and its decomposability."""

from __future__ import annotations

from kcompile.backends.builder import CircuitBuilder
from kcompile.budget import Budget
from kcompile.passes.factor import factor
from kcompile.passes.flatten import flatten
from kcompile.passes.share import share
from kcompile_runtime.ir.circuit import Circuit

PASSES = (factor, share, flatten)


def shrink(builder: CircuitBuilder, root: int, budget: Budget) -> Circuit:
    """The circuit below a builder's root, after the passes."""
    for apply in PASSES:
        builder, root = apply(builder, root, budget)
    return builder.circuit(root)


def simplify(circuit: Circuit, budget: Budget) -> Circuit:
    """The same function with fewer edges."""
    builder = CircuitBuilder(circuit.sizes)
    return shrink(builder, builder.include(circuit, range(len(circuit.sizes))), budget)
