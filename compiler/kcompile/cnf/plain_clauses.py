"""A `Cnf` as plain clauses over Boolean variables, with the same number of models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from kcompile.cnf import gate_encodings as conditions
from kcompile.cnf.constraints import Clause, GlobalConstraint
from kcompile.cnf.constraints.protocols import IS_TRUE
from kcompile.cnf.encode import Encoding
from kcompile.cnf.logic_gates import TRUE, Gates, folded
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget, batch_checked, checked
from kcompile.support.memory import room_to_build
from kcompile_runtime.ir.clauses import STRUCTURAL, Clauses
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.ir.symbols import Ints

_INT_BYTES = 8


@room_to_build()
def to_clauses(
    encoding: Encoding, budget: Budget, most_spread: int = conditions.SPREAD_WHEN_STORED
) -> Clauses:
    """Constraints of one shape are written out once, and copied with their own variables."""
    budget.stage = "writing clauses"
    cnf = encoding.cnf
    writer = _ClauseWriter(cnf.sizes, encoding.one_hot, budget)
    plain: list[Clause] = []
    plain_owners: list[int] = []
    alike: dict[Hashable, list[tuple[GlobalConstraint, int]]] = defaultdict(list)
    for constraint, owner in checked(zip(cnf.constraints, encoding.owners, strict=True), budget):
        if isinstance(constraint, Clause):
            plain.append(constraint)
            plain_owners.append(owner)
        else:
            alike[writer.shape(constraint)].append((constraint, owner))
    writer.add_clauses(plain, plain_owners)
    writer.add_choices()
    for group in alike.values():
        budget.costly = (group[0][0].rule,)
        writer.add_alike(group, most_spread)
    budget.costly = ()
    return writer.result()


def circuit_clauses(circuit: Circuit) -> Clauses:
    """The clauses of a program whose one rule is this circuit over bools."""
    gates = Gates(len(circuit.sizes))
    # `Gates` keeps its first variable for TRUE, so the leaves move up by one variable.
    nodes = [leaf_literal(leaf + 2 * TRUE) for leaf in range(circuit.leaves)]
    for is_or, children in gates_of(circuit):
        nodes.append((gates.any if is_or else gates.all)([nodes[child] for child in children]))
    clauses = gates.definitions + folded([nodes[-1:]])
    literals = np.fromiter(chain.from_iterable(clauses), np.int64)
    starts = np.fromiter(accumulate(map(len, clauses), initial=0), np.int64)
    owners = np.where(np.arange(len(clauses)) < len(gates.definitions), STRUCTURAL, 0)
    return Clauses(gates.variables - TRUE, starts, literals - np.sign(literals) * TRUE, owners)


def gates_of(circuit: Circuit) -> Iterator[tuple[bool, list[int]]]:
    """Whether each gate is an `or`, and its children."""
    children = circuit.children.tolist()
    rows = (children[start:stop] for start, stop in pairwise(circuit.starts.tolist()))
    return zip(circuit.is_or.tolist(), rows, strict=True)


def leaf_literal(leaf: int) -> int:
    """A leaf of a circuit over bools, in DIMACS numbering."""
    variable, is_true = divmod(leaf, 2)
    return variable + 1 if is_true else -(variable + 1)


class _ClauseWriter:
    def __init__(self, sizes: Sequence[int], one_hot: Sequence[bool], budget: Budget) -> None:
        self._sizes = sizes
        self._budget = budget
        self._one_hot = one_hot
        self._widths = np.where(self._one_hot, sizes, 1).astype(np.int64)
        self._firsts = np.cumsum(self._widths) - self._widths + 1
        self._variables = int(self._widths.sum())
        self._parts: list[tuple[Ints, Ints, Ints]] = []

    def result(self) -> Clauses:
        self._budget.foresee(
            sum(literals.nbytes + 3 * owners.nbytes for literals, _, owners in self._parts)
        )
        columns = checked(zip(*self._parts, strict=True), self._budget)
        literals, lengths, owners = map(np.concatenate, columns)
        return Clauses(self._variables, np.append(0, np.cumsum(lengths)), literals, owners)

    def add_clauses(self, clauses: Sequence[Clause], owners: Sequence[int]) -> None:
        firsts, one_hot = self._firsts.tolist(), self._one_hot
        literals: list[int] = []
        stops = [0]
        for clause in checked(clauses, self._budget):
            for variable, mask in clause.literals:
                first = firsts[variable]
                if not one_hot[variable]:
                    literals.append(first if mask == IS_TRUE else -first)
                elif mask.bit_count() + 1 == (size := self._sizes[variable]) > 2:
                    # All values but one: deny that one.
                    missing = mask ^ ((1 << size) - 1)
                    literals.append(-(first + missing.bit_length() - 1))
                else:
                    literals += [first + value for value in bits(mask)]
            stops.append(len(literals))
        self._parts.append(
            (np.array(literals, np.int64), np.diff(stops), np.array(owners, np.int64))
        )

    def add_choices(self) -> None:
        """Each choice takes exactly one value."""
        choices = np.flatnonzero(self._one_hot)
        for size in np.unique(self._widths[choices]).tolist():
            gates = Gates(size, self._budget.check)
            values = list(range(TRUE + 1, gates.variables + 1))
            group = choices[self._widths[choices] == size]
            clauses = [values, *conditions.at_most_one(gates, values)]
            self._copy(gates, clauses, group[:, None], np.full(len(group), STRUCTURAL))

    def shape(self, constraint: GlobalConstraint) -> Hashable:
        one_hot = tuple([self._one_hot[variable] for variable in constraint.scope()])
        return type(constraint).__name__, one_hot, constraint.shape()

    def add_alike(self, group: Sequence[tuple[GlobalConstraint, int]], most_spread: int) -> None:
        scopes = [constraint.scope() for constraint, _ in checked(group, self._budget)]
        variables = np.array(scopes, np.int64)
        widths = self._widths[variables[0]].tolist()
        gates, template = Gates(sum(widths), self._budget.check), group[0][0]
        spans = pairwise(accumulate(widths, initial=TRUE + 1))
        # A choice has a SAT variable for each value, and a bool one for both.
        values = [
            range(start, stop) if stop > start + 1 else (-start, start) for start, stop in spans
        ]
        clauses = template.clauses(gates, values, most_spread)
        if template.result is not None:
            holds, result = gates.all([gates.any(clause) for clause in clauses]), values[-1][1]
            clauses = [[-result, holds], [result, -holds]]
        self._copy(gates, clauses, variables, np.array([owner for _, owner in group], np.int64))

    def _copy(self, gates: Gates, clauses: list[list[int]], variables: Ints, owners: Ints) -> None:
        """Write the gates and the clauses for each row of variables, which feeds the inputs."""
        template = gates.definitions + folded(batch_checked(clauses, self._budget))
        local = np.fromiter(chain.from_iterable(batch_checked(template, self._budget)), np.int64)
        entries = len(local) + 2 * len(template) + 2 * gates.variables
        self._budget.foresee(_INT_BYTES * len(owners) * entries)
        widths = self._widths[variables[0]]
        steps = np.arange(widths.sum()) - np.repeat(np.cumsum(widths) - widths, widths)
        inputs = np.repeat(self._firsts[variables], widths, axis=1) + steps
        count = gates.variables - TRUE - len(steps)
        fresh = np.arange(len(owners) * count).reshape(len(owners), count) + self._variables + 1
        self._variables += fresh.size
        literals = np.hstack([inputs, fresh]).take(np.abs(local) - TRUE - 1, axis=1)
        literals *= np.sign(local)
        lengths = np.tile(np.fromiter(map(len, template), np.int64), len(owners))
        defining = np.arange(len(template)) < len(gates.definitions)
        clause_owners = np.where(defining, STRUCTURAL, owners[:, None])
        self._parts.append((literals.ravel(), lengths, clause_owners.ravel()))
