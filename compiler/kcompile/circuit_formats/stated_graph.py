"""An and/or graph as a file states it, which becomes a circuit once it is proved to be one."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from kcompile.circuit_formats.lines import Lines
from kcompile.circuits.builder import CircuitBuilder
from kcompile.cnf.plain_clauses import leaf_literal
from kcompile_runtime.errors import SourceError
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.solvers.sat import new_solver, solve

_PRIME = 2**127 - 1
_GATES_PER_CHECK = 1024
_MOST_COMPARED = 16
_HINT = "its loss would be wrong; compile the formula itself, from a rule file or DIMACS"


class StatedGraph:
    """Nodes are those of a `CircuitBuilder` over Boolean variables."""

    def __init__(self, lines: Lines, variables: int) -> None:
        self.lines = lines
        self.variables = lines.check_variables(variables)
        self.builder = CircuitBuilder([2] * variables)
        self._line_numbers: list[int] = []

    def literal(self, literal: int, line: int) -> int:
        if not 0 < abs(literal) <= self.variables:
            raise self.lines.error(
                line, f"literal {literal} names none of the variables 1 to {self.variables:,}"
            )
        return 2 * abs(literal) - 2 + (literal > 0)

    def gate(self, is_or: bool, children: Iterable[int], line: int) -> int:
        builder = self.builder
        node = builder.disjoin(set(children)) if is_or else builder.conjoin(set(children))
        if len(builder.children) > len(self._line_numbers):
            self._line_numbers.append(line)
        return node

    def circuit(self, root: int, partitions: Sequence[Sequence[int]] | None = None) -> Circuit:
        """An SDD gives each decision's primes as `partitions`, which makes the proof quick."""
        self.lines.budget.stage = "checking the circuit"
        self._check_decomposable()
        if partitions is None or not self._are_partitions(partitions):
            self._check_deterministic(root)
        return self.builder.circuit(root)

    def _gates(self) -> Iterator[tuple[int, bool, tuple[int, ...]]]:
        builder, budget = self.builder, self.lines.budget
        for gate, children in enumerate(builder.children):
            if not gate % _GATES_PER_CHECK:
                budget.fraction = gate / len(builder.children)
                budget.check()
            yield builder.leaves + gate, builder.is_or[gate], children

    def _error(self, node: int, cause: str) -> SourceError:
        return self.lines.error(self._line_numbers[node - self.builder.leaves], cause, _HINT)

    def _check_decomposable(self) -> None:
        leaves = self.builder.leaves
        last_readers = {child: node for node, _, children in self._gates() for child in children}
        # Bits go to variables as they are met, which keeps the masks of early gates short.
        places: dict[int, int] = {}
        scopes: dict[int, int] = {}
        for node, is_or, children in self._gates():
            scope = 0
            for child in children:
                if child < leaves:
                    part = 1 << places.setdefault(child // 2, len(places))
                else:
                    part = scopes.pop(child) if last_readers[child] == node else scopes[child]
                if not is_or and (shared := scope & part):
                    variable = list(places)[shared.bit_length() - 1] + 1
                    raise self._error(
                        node,
                        f"the circuit is not decomposable: two parts of an 'and' share "
                        f"variable {variable}",
                    )
                scope = scope | part if scope else part
            if node in last_readers:
                scopes[node] = scope

    def _are_partitions(self, partitions: Sequence[Sequence[int]]) -> bool:
        """Nodes partition all assignments exactly when their polynomials add up to 1.

        That is tested at one point modulo a prime, which errs with a chance below 2^-100.
        """
        generator = random.Random(0)
        values: list[int] = []
        for _ in range(self.variables):
            chance = generator.getrandbits(127)
            values += (1 - chance, chance)
        for _, is_or, children in self._gates():
            operands = [values[child] for child in children]
            values.append((sum(operands) if is_or else math.prod(operands)) % _PRIME)
        values += (0, 1)  # FALSE and TRUE index from the end.
        return all(sum([values[node] for node in nodes]) % _PRIME == 1 for nodes in partitions)

    def _check_deterministic(self, root: int) -> None:
        builder = self.builder
        reachable = set(builder.reachable(root))
        doubtful = [
            node
            for node, is_or, children in self._gates()
            if is_or and node in reachable and not self._is_decision(children)
        ]
        if not doubtful:
            return
        solver = new_solver()
        for node, is_or, children in self._gates():
            if node in reachable:
                literals = [self._sat_literal(child) for child in children]
                for clause in [literals] if is_or else zip(literals):
                    solver.add_clause([-self._sat_literal(node), *clause])
        fresh = builder.leaves + len(builder.children)
        for node in doubtful:
            earlier, *rest = map(self._sat_literal, builder.children[node - builder.leaves])
            for child in rest:
                if solve(solver, [earlier, child], self.lines.budget.check):
                    raise self._error(
                        node, "the circuit is not deterministic: two parts of an 'or' can both hold"
                    )
                solver.add_clause([-earlier, -child])
                fresh += 1
                solver.add_clause([-fresh, earlier, child])
                earlier = fresh

    def _sat_literal(self, node: int) -> int:
        if node < self.builder.leaves:
            return leaf_literal(node)
        return node - self.variables + 1

    def _is_decision(self, children: Sequence[int]) -> bool:
        """Whether each two children plainly hold opposite literals."""
        if len(children) > _MOST_COMPARED:
            return False
        builder, leaves = self.builder, self.builder.leaves
        conjuncts = [
            (child,)
            if child < leaves or builder.is_or[child - leaves]
            else builder.children[child - leaves]
            for child in children
        ]
        return all(
            not {node ^ 1 for node in one if node < leaves}.isdisjoint(other)
            for one, other in combinations(conjuncts, 2)
        )
