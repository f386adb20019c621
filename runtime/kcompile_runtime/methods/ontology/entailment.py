"""Which hard rules do not follow from some simpler clauses, such as a taxonomy's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import networkx as nx

from kcompile_runtime.ir.clauses import STRUCTURAL
from kcompile_runtime.solvers.sat import new_solver, solve

Clause = list[int]

_SPARE_ROUNDS = 1000
"""A group gets a round for each of its clauses, and these. After that it counts as not entailed."""


def rules_not_entailed(
    premises: Sequence[Clause], clauses: Sequence[Clause], owners: Sequence[int], visible: int
) -> list[int]:
    """The owners of the clauses that some model of the premises breaks.

    The first `visible` SAT variables are outputs and givens. The others are auxiliary or hidden:
    a rule holds if any values of them satisfy it. That a choice has one value is a premise too.
    """
    groups = list(_groups(clauses, visible))
    broken: set[int] = set()
    with new_solver() as solver:
        # The tautology makes the solver report every visible variable.
        solver.append_formula([[visible, -visible], *premises])
        for first, *others in groups:
            if owners[first] == STRUCTURAL and not others:
                solver.add_clause(clauses[first])
        unused = count(1 + max([visible, *(abs(literal) for row in clauses for literal in row)]))
        for group in groups:
            rules = {owners[index] for index in group} - {STRUCTURAL}
            members = [clauses[index] for index in group]
            if not rules <= broken and not _entails(solver, members, visible, unused):
                broken |= rules
    return sorted(broken)


def _groups(clauses: Sequence[Clause], visible: int) -> Iterator[list[int]]:
    """The clauses' positions, grouped so that no two groups share an auxiliary variable."""
    linked = nx.utils.UnionFind(range(len(clauses)))
    first_use: dict[int, int] = {}
    for index, clause in enumerate(clauses):
        for variable in map(abs, clause):
            if variable > visible:
                linked.union(index, first_use.setdefault(variable, index))
    return map(sorted, linked.to_sets())


def _entails(premises: Any, group: list[Clause], visible: int, unused: Iterator[int]) -> bool:
    """Whether every model of the premises' solver has auxiliary values that satisfy the group.

    Each round takes a model and finds auxiliary values for it. The next model must be one that
    those values do not serve, until none is left or one has no such values.
    """
    variables = {abs(literal) for clause in group for literal in clause}
    shown = sorted(variable for variable in variables if variable <= visible)
    if len(group) == 1 and len(shown) == len(variables):
        return not solve(premises, [-literal for literal in group[0]], lambda: None)

    # The group's own solver numbers its variables from 1, the visible ones first.
    numbers = {variable: number for number, variable in enumerate(sorted(variables), 1)}
    switch = next(unused)
    falsifiers: dict[tuple[int, ...], int] = {}

    def renumbered(literal: int) -> int:
        return numbers[literal] if literal > 0 else -numbers[-literal]

    def falsifier(clause: Clause) -> int:
        """A literal that makes all of the clause's visible literals false."""
        literals = tuple(literal for literal in clause if abs(literal) <= visible)
        if literals not in falsifiers:
            falsifiers[literals] = next(unused)
            premises.append_formula([[-falsifiers[literals], -literal] for literal in literals])
        return falsifiers[literals]

    with new_solver() as own:
        own.append_formula([list(map(renumbered, clause)) for clause in group])
        for _ in range(len(group) + _SPARE_ROUNDS):
            if not solve(premises, [switch], lambda: None):
                return True
            model = premises.get_model()
            row = [renumbered(model[variable - 1]) for variable in shown]
            if not solve(own, row, lambda: None):
                return False
            auxiliary = set(own.get_model()[len(shown) :])
            still_open = [
                clause for clause in group if auxiliary.isdisjoint(map(renumbered, clause))
            ]
            premises.add_clause([-switch, *map(falsifier, still_open)])
    return False
