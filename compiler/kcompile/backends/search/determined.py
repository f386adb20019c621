"""Finds the hidden variables that the kept ones determine, such as the carries of an addition.

Under `a + b == c` with `c` hidden, `a` and `b` leave `c` one value. Under `a + b <= c` they may
leave several, and `c` is existential. Branching on a determined variable keeps a circuit
deterministic, so it needs no special care. The tests here are local and may miss one, which only
costs time.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from kcompile.backends.prepare.component import Component, extract, occurrences
from kcompile.backends.race import run_alone
from kcompile.backends.search.search_state import SearchIndex
from kcompile.backends.search.top_down import search, suits_search
from kcompile.circuits.measures import is_false
from kcompile.cnf.constraints import Clause, Constraint, Linear, of_kind
from kcompile.support.budget import Budget, checked
from kcompile.support.native import Meter

_MOST_JOINT_TERMS = 12
_WORK_PER_TEST = 20_000
_MOST_CLAUSES_PER_TEST = 4_000
_MOST_TESTS_PER_VARIABLE = 4


class Definitions:
    """Tells whether some constraints leave a variable at most one value, given their others."""

    def __init__(self, component: Component, budget: Budget) -> None:
        self._component = component._replace(existential=frozenset())
        self._budget = budget
        self._tested: dict[tuple[Component, int], bool] = {}

    def determine(self, constraints: Sequence[Constraint], variable: int) -> bool:
        clauses = of_kind(Clause, constraints)
        domains = self._component.domains
        if any(constraint.determines([variable], domains) for constraint in constraints):
            return True
        if not 0 < len(clauses) <= _MOST_CLAUSES_PER_TEST:
            return False
        local, variables = extract(self._component, clauses, self._budget)
        if not suits_search(local):
            return False
        key = (local, variables.index(variable))
        if key not in self._tested:
            self._tested[key] = self._forbids_two_values(*key)
        return self._tested[key]

    def _forbids_two_values(self, local: Component, variable: int) -> bool:
        """Whether the clauses fail for every pair of a value and a lower one for its twin."""
        twin, size = len(local.sizes), local.sizes[variable]
        names = {variable: variable for variable in range(twin)} | {variable: twin}
        terms = ((variable, tuple(range(size))), (twin, tuple(range(0, -size, -1))))
        copies = [clause.renamed(names) for clause in local.constraints]
        doubled = Component(
            (*local.sizes, size),
            (*local.domains, local.domains[variable]),
            0,
            frozenset(range(twin + 1)),
            (*local.constraints, *copies, Linear(terms, 1, size, None, 0)),
        )
        attempt = search(SearchIndex(doubled, self._budget), [0.0] * (twin + 1), Meter())
        circuit = run_alone(attempt, _WORK_PER_TEST, self._budget)
        return circuit is not None and is_false(circuit)


def classify(component: Component, budget: Budget) -> Component:
    """Given a component whose `existential` has its hidden variables, find the true set."""
    if not component.existential:
        return component
    constraints, domains = component.constraints, component.domains
    unknown = {
        variable
        for variable in range(component.kept, len(domains))
        if domains[variable].bit_count() > 1
    }
    unknown_in = [
        unknown.intersection(constraint.scope()) for constraint in checked(constraints, budget)
    ]
    containing = occurrences(unknown_in, len(domains))
    definitions = Definitions(component, budget)
    tests = dict.fromkeys(unknown, 0)
    pending = deque(sorted(unknown))
    waiting = set(unknown)
    while pending:
        budget.check()
        variable = pending.popleft()
        waiting.remove(variable)
        if variable not in unknown:
            continue
        found = [variable]
        own = [constraints[at] for at in containing[variable] if len(unknown_in[at]) == 1]
        if not definitions.determine(own, variable):
            few = [at for at in containing[variable] if len(unknown_in[at]) <= _MOST_JOINT_TERMS]
            joint = ((constraints[at], sorted(unknown_in[at])) for at in few)
            fixed = (
                members for constraint, members in joint if constraint.determines(members, domains)
            )
            found = next(fixed, [])
            tests[variable] += bool(own)
        unknown.difference_update(found)
        for at in sorted({at for variable in found for at in containing[variable]}):
            unknown_in[at].difference_update(found)
            if len(unknown_in[at]) <= 2:
                for other in sorted(unknown_in[at] - waiting):
                    if tests[other] < _MOST_TESTS_PER_VARIABLE:
                        pending.append(other)
                        waiting.add(other)
    # Auxiliaries are functions of the kept and hidden variables.
    is_settled = unknown.isdisjoint(component.existential)
    return component._replace(existential=frozenset(() if is_settled else unknown))
