"""Independent parts of a CNF, numbered on their own so that parts of one shape are equal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kcompile.backends.prepare.sum_bounds import weights_of
from kcompile.circuits.builder import MANY_VALUES, CircuitBuilder
from kcompile.cnf.constraints import Clause, Constraint, Linear, Path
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


def scope(constraint: Constraint) -> list[int]:
    """The variables that a constraint mentions."""
    if isinstance(constraint, Clause):
        return [variable for variable, _ in constraint.literals]
    result = [] if constraint.result is None else [constraint.result]
    if isinstance(constraint, Linear):
        return [variable for variable, _ in constraint.terms] + result
    return [*constraint.used, *constraint.marked, *result]


def length(constraint: Constraint) -> int:
    """Its literals. In a sum, a term that can add many different amounts counts as that many."""
    if not isinstance(constraint, Linear):
        return len(scope(constraint))
    long = [len(weights_of(it).values) for _, it in constraint.terms if len(it) > MANY_VALUES]
    return len(scope(constraint)) + sum([count for count in long if count > MANY_VALUES])


def renamed(constraint: Constraint, names: Mapping[int, int], rule: int = 0) -> Constraint:
    """The constraint over other variables."""
    if isinstance(constraint, Clause):
        return Clause(tuple(sorted([(names[v], mask) for v, mask in constraint.literals])), rule)
    result = None if constraint.result is None else names[constraint.result]
    if isinstance(constraint, Linear):
        terms = tuple(sorted([(names[v], table) for v, table in constraint.terms]))
        return Linear(terms, constraint.low, constraint.high, result, rule)
    used = tuple(names[variable] for variable in constraint.used)
    marked = tuple(names[variable] for variable in constraint.marked)
    return Path(constraint.edges, used, marked, result, rule)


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
    variables = sorted({v for each in batch_checked(constraints, budget) for v in scope(each)})
    names = {variable: name for name, variable in enumerate(variables)}
    component = Component(
        tuple([whole.sizes[variable] for variable in variables]),
        tuple([whole.domains[variable] for variable in variables]),
        sum([variable < whole.kept for variable in variables]),
        frozenset([names[variable] for variable in variables if variable in whole.existential]),
        tuple(dict.fromkeys(renamed(each, names) for each in checked(constraints, budget))),
    )
    return component, variables
