"""Independent parts of a CNF, numbered on their own so that parts of one shape are equal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kcompile.circuits.builder import CircuitBuilder
from kcompile.cnf.constraints import Constraint
from kcompile.support.budget import Budget, batch_checked, checked


class Component(NamedTuple):
    """Constraints over variables whose values are limited to the masks in `domains`.

    The first `kept` variables are the circuit's. Of the rest, those in `existential` may take
    several values for one assignment to the kept ones, and the others are functions of it.
    """

    sizes: tuple[int, ...]
    domains: tuple[int, ...]
    kept: int
    existential: frozenset[int]
    constraints: tuple[Constraint, ...]

    def builder(self, budget: Budget) -> CircuitBuilder:
        """A builder in which every literal of a projected variable is true."""
        projected = [1] * (len(self.sizes) - self.kept)
        return CircuitBuilder([*self.sizes[: self.kept], *projected], budget)


def find(leaders: list[int], member: int) -> int:
    """The leader of a member's set, in a union-find forest."""
    while leaders[member] != member:
        leaders[member] = leaders[leaders[member]]
        member = leaders[member]
    return member


def connected(scopes: Sequence[Sequence[int]], budget: Budget) -> list[list[int]]:
    """The indices of the scopes, grouped so that no two groups share a variable."""
    leaders = list(range(len(scopes)))
    first_seen: dict[int, int] = {}
    for index, variables in batch_checked(enumerate(scopes), budget):
        for variable in variables:
            other = find(leaders, first_seen.setdefault(variable, index))
            own = find(leaders, index)
            leaders[max(own, other)] = min(own, other)
    groups: dict[int, list[int]] = {}
    for index in range(len(scopes)):
        groups.setdefault(find(leaders, index), []).append(index)
    return list(groups.values())


def occurrences(scopes: Iterable[Iterable[int]], variables: int) -> list[list[int]]:
    """For each variable, the indices of the scopes that hold it."""
    found: list[list[int]] = [[] for _ in range(variables)]
    for index, members in enumerate(scopes):
        for variable in members:
            found[variable].append(index)
    return found


def extract(
    whole: Component, constraints: Sequence[Constraint], budget: Budget
) -> tuple[Component, list[int]]:
    """Some constraints as a component of their own, and the whole's name for each variable."""
    variables = sorted(
        {
            variable
            for constraint in batch_checked(constraints, budget)
            for variable in constraint.scope()
        }
    )
    names = {variable: name for name, variable in enumerate(variables)}
    component = Component(
        tuple([whole.sizes[variable] for variable in variables]),
        tuple([whole.domains[variable] for variable in variables]),
        sum([variable < whole.kept for variable in variables]),
        frozenset([names[variable] for variable in variables if variable in whole.existential]),
        tuple(
            dict.fromkeys(constraint.renamed(names) for constraint in checked(constraints, budget))
        ),
    )
    return component, variables
