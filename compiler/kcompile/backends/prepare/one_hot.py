"""Treats bools of which exactly one is true as a single choice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from kcompile.backends.prepare.component import Component, scope
from kcompile.backends.prepare.preprocess import preprocess
from kcompile.backends.prepare.sum_bounds import IS_EITHER, IS_FALSE, IS_TRUE
from kcompile.backends.race import WORK_PER_YIELD, Attempt
from kcompile.circuits.builder import TRUE, CircuitBuilder
from kcompile.cnf.constraints import Clause, Constraint, Linear, Path
from kcompile.support.budget import Budget, checked

_LARGEST_GROUP = 256


class Merged(NamedTuple):
    """A component with choices, and the original's variables that each of its own stands for."""

    component: Component
    original: Component
    members: list[list[int]]
    budget: Budget

    def restoring(self, start: Callable[[], Attempt]) -> Attempt:
        """An attempt on the component, as one on the original."""
        built = yield from start()
        if built is None:
            return None
        merged, root = built
        builder = self.original.builder(self.budget)
        nodes: dict[int, int] = {}
        for first, size, group in zip(
            merged.first_leaves, merged.sizes, self.members, strict=False
        ):
            if len(group) > 1:
                nodes.update(enumerate(one_hot_gates(builder, group), first))
            else:
                nodes.update(
                    {first + value: builder.leaf(group[0], value) for value in range(size)}
                )
        for done, gate in enumerate(merged.reachable(root)):
            join = builder.disjoin if merged.is_or[gate - merged.leaves] else builder.conjoin
            nodes[gate] = join([nodes[child] for child in merged.children[gate - merged.leaves]])
            if not done % WORK_PER_YIELD:
                yield done and WORK_PER_YIELD, 1.0
        return builder, nodes.get(root, root)


def merge_one_hot(component: Component, budget: Budget) -> Merged | None:
    """None unless most variables are in such groups, with other constraints between them.

    A choice gets one more value than it has members, outside its domain. Without it, a choice whose
    value does not matter would vanish from the circuit, though exactly one member must be true.
    """
    group_of: dict[int, list[int]] = {}
    for group in _groups(component, budget):
        if group_of.keys().isdisjoint(group):
            group_of.update(dict.fromkeys(group, group))
    if 2 * len(group_of) < len(component.sizes) or len(component.constraints) == 1:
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
    return Merged(preprocess(merged, budget), component, members, budget)


def _groups(component: Component, budget: Budget) -> Iterator[list[int]]:
    """Sets of kept bools with exactly one true, by a sum or by a clause and all pairs."""
    barred = set()
    excluded = set()
    for constraint in checked(component.constraints, budget):
        if isinstance(constraint, Path):
            barred.update(scope(constraint))
        elif isinstance(constraint, Linear):
            if constraint.result is not None:
                barred.add(constraint.result)
        elif [mask for _, mask in constraint.literals] == [IS_FALSE, IS_FALSE]:
            excluded.add(tuple(scope(constraint)))
    for constraint in checked(component.constraints, budget):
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
    """For each of the bools, the gate that says that it alone is true.

    The gates share a tree of products, so they take linear size and logarithmic depth.
    """
    count = len(group)
    # In heap order: node k has the children 2k and 2k + 1, and the bools come last.
    all_false = [TRUE] * count + [builder.leaf(variable, 0) for variable in group]
    for node in range(count - 1, 1, -1):
        all_false[node] = builder.conjoin(all_false[2 * node : 2 * node + 2])
    rest_false = [TRUE] * (2 * count)
    for node in range(2, 2 * count):
        rest_false[node] = builder.conjoin((rest_false[node // 2], all_false[node ^ 1]))
    return [
        builder.conjoin((builder.leaf(variable, 1), rest_false[node]))
        for node, variable in enumerate(group, count)
    ]
