"""Compiles a CNF, each independent component by the method that suits it."""

from __future__ import annotations

import math

from kcompile.backends.assembly import Copies, assemble
from kcompile.backends.builder import CircuitBuilder
from kcompile.backends.component import Component, connected, extract, scope
from kcompile.backends.hidden import classify
from kcompile.backends.preprocess import preprocess, unsatisfiable
from kcompile.backends.strategies import compile_component
from kcompile.budget import Budget
from kcompile.cnf.model import Cnf
from kcompile.passes import simplify
from kcompile_runtime.errors import check_choice
from kcompile_runtime.ir.circuit import Circuit

BACKENDS = ("auto", "ddnnf", "sdd")


def compile_cnf(
    cnf: Cnf, backend: str, budget: Budget, split: bool = False, indicators: int = 0
) -> tuple[Circuit, ...]:
    check_choice("backend", backend, BACKENDS)
    budget.stage, budget.fraction = "compiling", 0.0
    if backend == "sdd":
        from kcompile.backends.sdd import compile_sdd

        circuit = simplify(compile_sdd(cnf, budget), budget)
        if circuit.is_or[-1] and not circuit.edges:
            raise unsatisfiable()
        return (circuit,)
    whole = preprocess(cnf, budget)
    shapes: dict[Component, list[list[int]]] = {}
    for group in connected([scope(each) for each in whole.constraints]):
        component, variables = extract(whole, [whole.constraints[at] for at in group])
        shapes.setdefault(component, []).append(variables[: component.kept])
    parts = []
    for shape, copies in shapes.items():
        found = compile_component(
            classify(shape, budget), math.inf, 100_000 // len(shapes), 0, budget
        )
        parts.append(Copies(found, copies))
    constrained = {v for copies in shapes.values() for each in copies for v in each}
    loose: dict[tuple[int, int], list[list[int]]] = {}
    for v in range(cnf.kept):
        if v not in constrained:
            loose.setdefault((whole.sizes[v], whole.domains[v]), []).append([v])
    for (size, domain), copies in loose.items():
        builder = CircuitBuilder([size])
        parts.append(Copies(builder.circuit(builder.literal(0, domain)), copies))
    return (assemble(cnf.sizes[: cnf.kept], parts),)
