"""Treats bools of which exactly one is true as a single choice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from kcompile.backends.builder import CircuitBuilder
from kcompile.backends.component import Component, scope
from kcompile.backends.sums import IS_EITHER, IS_FALSE, IS_TRUE
from kcompile.backends.work import checked
from kcompile.budget import Budget
from kcompile.cnf.model import Clause, Constraint, Linear, Path

_LARGEST_GROUP = 256


class Merged(NamedTuple):
    """A component with choices, and the original's variables that each of its own stands for."""

    component: Component
    members: list[list[int]]


def merge_one_hot(component: Component, budget: Budget) -> Merged | None:
    """None if there is nothing to merge.

    A choice gets one more value than it has members, outside its domain. Without it, a choice whose
    value does not matter would vanish from the circuit, though exactly one member must be true.
    """
    group_of: dict[int, list[int]] = {}
    for group in _groups(component):
        if group_of.keys().isdisjoint(group):
            group_of.update(dict.fromkeys(group, group))
    if not group_of:
        return None
    members = [group_of.get(each, [each]) for each in range(len(component.sizes))]
    members = [group for variable, group in enumerate(members) if group[0] == variable]
    places = {v: (name, at) for name, group in enumerate(members) for at, v in enumerate(group)}
    sizes = [component.sizes[g[0]] if len(g) == 1 else len(g) + 1 for g in members]
    domains = [component.domains[g[0]] if len(g) == 1 else (1 << len(g)) - 1 for g in members]
    translator = _Translator(members, places, domains)
    constraints = map(translator.constraint, checked(component.constraints, budget))
    merged = Component(
        tuple(sizes),
        tuple(domains),
        sum(group[0] < component.kept for group in members),
        frozenset(places[variable][0] for variable in component.existential),
        tuple(constraints),
    )
    return Merged(merged, members)


def _groups(component: Component) -> Iterator[list[int]]:
    """Sets of kept bools with exactly one true, by a sum or by a clause and all pairs."""
    barred = set()
    excluded = set()
    for constraint in component.constraints:
        if isinstance(constraint, Path):
            barred.update(scope(constraint))
        elif isinstance(constraint, Linear):
            if constraint.result is not None:
                barred.add(constraint.result)
        elif [mask for _, mask in constraint.literals] == [IS_FALSE, IS_FALSE]:
            excluded.add(tuple(scope(constraint)))
    for constraint in component.constraints:
        if isinstance(constraint, Clause):
            is_one_hot = all(mask == IS_TRUE for _, mask in constraint.literals) and all(
                pair in excluded for pair in combinations(scope(constraint), 2)
            )
        else:
            is_one_hot = (
                isinstance(constraint, Linear)
                and (constraint.low, constraint.high, constraint.result) == (1, 1, None)
                and all(table == (0, 1) for _, table in constraint.terms)
            )
        group = scope(constraint) if is_one_hot else []
        if 2 < len(group) <= _LARGEST_GROUP and all(
            each < component.kept
            and each not in barred
            and (component.sizes[each], component.domains[each]) == (2, IS_EITHER)
            for each in group
        ):
            yield group


class _Translator(NamedTuple):
    members: list[list[int]]
    places: dict[int, tuple[int, int]]
    """Each original variable's new name, and its place among that variable's members."""
    domains: list[int]

    def constraint(self, old: Constraint) -> Constraint:
        if isinstance(old, Clause):
            masks: dict[int, int] = {}
            for variable, mask in old.literals:
                name, place = self.places[variable]
                if len(self.members[name]) > 1:
                    mask = 1 << place if mask == IS_TRUE else self.domains[name] ^ 1 << place
                masks[name] = masks.get(name, 0) | mask
            return Clause(tuple(masks.items()), old.rule)
        result = None if old.result is None else self.places[old.result][0]
        if isinstance(old, Path):
            used = tuple(self.places[variable][0] for variable in old.used)
            marked = tuple(self.places[variable][0] for variable in old.marked)
            return Path(old.edges, used, marked, result, old.rule)
        tables: dict[int, tuple[int, ...]] = {}
        for variable, table in old.terms:
            name, place = self.places[variable]
            size = len(self.members[name])
            if size > 1:
                table = (table[0],) * place + (table[1],) + (table[0],) * (size - place)
            tables[name] = tuple(
                map(sum, zip(table, tables.get(name, [0] * len(table)), strict=True))
            )
        return Linear(tuple(tables.items()), old.low, old.high, result, old.rule)


def one_hot_gates(builder: CircuitBuilder, group: Sequence[int]) -> list[int]:
    """For each member, the gate that says that it alone is true."""
    level = [(builder.leaf(each, 0), [builder.leaf(each, 1)]) for each in group]
    while len(level) > 1:
        paired = [
            (
                builder.conjoin((none, other_none)),
                [builder.conjoin((one, other_none)) for one in ones]
                + [builder.conjoin((none, one)) for one in other_ones],
            )
            for (none, ones), (other_none, other_ones) in zip(level[::2], level[1::2], strict=False)
        ]
        level = paired + level[2 * len(paired) :]
    return level[0][1]
