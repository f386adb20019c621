"""Projects an existential variable out of its clauses, where one clause can replace them all.

With `b` hidden, `a or b` and `not b or c` become `a or c`.
"""

from __future__ import annotations

from itertools import chain

from kcompile.backends.prepare.component import Component, occurrences
from kcompile.backends.prepare.preprocess import preprocess
from kcompile.cnf.constraints import Clause, of_kind
from kcompile.support.budget import Budget, checked

# A long clause is not copied again and again for the sake of one literal at a time.
_MOST_LITERALS_PER_CLAUSE = 64


def resolve(component: Component, budget: Budget) -> Component:
    """The same projection onto the kept variables, with fewer existential ones."""
    if not component.existential:
        return component
    constraints = list(component.constraints)
    gone: set[int] = set()
    holding = occurrences(
        (constraint.scope() for constraint in checked(constraints, budget)), len(component.sizes)
    )
    for variable in checked(sorted(component.existential, reverse=True), budget):
        places = [at for at in holding[variable] if at not in gone]
        clauses = of_kind(Clause, [constraints[at] for at in places])
        if len(clauses) < len(places):
            continue
        resolvents = _resolvents(clauses, variable, component.domains)
        if resolvents is not None:
            gone.update(places)
            for clause in resolvents:
                for other in clause.scope():
                    holding[other].append(len(constraints))
                constraints.append(clause)
    left = tuple(constraint for at, constraint in enumerate(constraints) if at not in gone)
    rest = preprocess(component._replace(constraints=left), budget)
    mentioned = chain.from_iterable(constraint.scope() for constraint in rest.constraints)
    return rest._replace(existential=rest.existential.intersection(mentioned))


def _resolvents(
    clauses: list[Clause], variable: int, domains: tuple[int, ...]
) -> list[Clause] | None:
    """At most one clause that says that some value satisfies all of these, or None."""
    if sum(len(clause.literals) for clause in clauses) > _MOST_LITERALS_PER_CLAUSE * len(clauses):
        return None
    masks: dict[int, int] = {}
    # The variable's values that fail at least one of the clauses, and those that fail two.
    once = twice = 0
    for clause in clauses:
        for other, mask in clause.literals:
            if other == variable:
                twice |= once & ~mask
                once |= domains[variable] & ~mask
            else:
                masks[other] = masks.get(other, 0) | mask
    if once != domains[variable]:
        return []
    if twice:
        return None
    is_always_true = any(not domains[other] & ~mask for other, mask in masks.items())
    return [] if is_always_true else [Clause(tuple(sorted(masks.items())), 0)]
