"""Top-down search that propagates, splits what is left into components, and caches them.

Take `a or b` and `not b or c`. The search branches on `b`, which is in the most constraints. If it
is true, propagation sets `c`, and `a` is free. If it is false, propagation sets `a`. The circuit is
the trace of the search: `(b and c) or (not b and a)`. Where a branch leaves constraints open, each
group that shares no variable with the others is searched alone, and only the first time it is met.

One integer holds a bit for each value still possible, and another a bit for each constraint still
open, so most steps are a few operations on the two. A variable's bits are its run.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from kcompile.backends.prepare.component import Component
from kcompile.backends.race import WORK_PER_YIELD, Attempt
from kcompile.circuits.builder import FALSE, TRUE
from kcompile.cnf.constraints import Clause, Linear, of_kind
from kcompile.cnf.constraints.linear_sum import BoundsPropagator
from kcompile.cnf.constraints.protocols import IS_EITHER, IS_TRUE
from kcompile.cnf.constraints.sum_bounds import Weights, span_of, weights_of
from kcompile.support.bit_masks import bits, lowest_bit
from kcompile.support.budget import Budget

_BITS_PER_WORK = 3000
_MOST_BITS = 40_000
_MOST_PAIRS = 2_000_000
_PROPAGATED_KINDS = {Clause, Linear}
_NEVER = float("-inf")

Residual = tuple[Hashable, list[int], int, int]
"""A component of what is left: its cache key, variables, possible values and open constraints."""


def suits_search(component: Component) -> bool:
    """Search keeps a mask over all values and constraints for each of them.

    To branch, it holds each of a variable's values against each of its constraints, in one step.
    """
    sizes, constraints = component.sizes, component.constraints
    if sum(sizes) + len(constraints) > _MOST_BITS:
        return False
    if not set(map(type, constraints)) <= _PROPAGATED_KINDS:
        return False
    return (
        sum([sizes[variable] for constraint in constraints for variable in constraint.scope()])
        <= _MOST_PAIRS
    )


class _DomainEffects(NamedTuple):
    """What one domain of one variable means for the constraints, as masks."""

    live: int
    """Constraints on which the variable's value can still make a difference."""
    unsatisfied: int
    """All but the clauses that it satisfies."""
    weakened: int
    """Clauses of three or more literals in which its literal is false, and its sums."""
    excluded: int
    """Other variables' values that clauses of two literals now rule out."""


class SearchIndex(dict[int, _DomainEffects]):
    """A component's constraints as masks, and the effects of each domain that has come up."""

    def __init__(self, component: Component, budget: Budget) -> None:
        self.component = component
        self.budget = budget
        self.work = 0
        self.shifts = [0, *accumulate(component.sizes)]
        self.runs = [
            ((1 << size) - 1) << at for size, at in zip(component.sizes, self.shifts, strict=False)
        ]
        self.owners = [
            variable for variable, size in enumerate(component.sizes) for _ in range(size)
        ]
        self.linears = of_kind(Linear, component.constraints)
        clauses = of_kind(Clause, component.constraints)
        self.sums = [BoundsPropagator(linear) for linear in self.linears]
        self.all_sums = (1 << len(self.linears)) - 1
        self.masks = [
            sum(self.runs[variable] for variable in linear.scope()) for linear in self.linears
        ]
        """By constraint, sums first: a sum's variables' values, or those that satisfy a clause."""
        self.in_clauses: list[list[tuple[int, int, int]]] = [[] for _ in component.sizes]
        self.in_sums: list[list[tuple[int, tuple[int, ...], Weights]]] = [
            [] for _ in component.sizes
        ]
        for index, linear in enumerate(self.linears):
            budget.check()
            results = [] if linear.result is None else [(linear.result, (0, 1))]
            for variable, table in (*linear.terms, *results):
                self.in_sums[variable].append((index, table, weights_of(table)))
        for index, clause in enumerate(clauses, len(self.linears)):
            self.masks.append(
                sum(mask << self.shifts[variable] for variable, mask in clause.literals)
            )
            for place, (variable, mask) in enumerate(clause.literals):
                other = clause.literals[1 - place][0] if len(clause.literals) == 2 else -1
                self.in_clauses[variable].append((index, mask, other))
        self._narrowed: list[dict[int, tuple[int, Hashable] | None]] = [{} for _ in self.linears]

    def __missing__(self, values: int) -> _DomainEffects:
        self.budget.check()
        variable = self.owners[values.bit_length() - 1]
        domain = values >> self.shifts[variable]
        live = satisfied = weakened = excluded = 0
        for index, mask, other in self.in_clauses[variable]:
            if (domain & mask) == domain:
                satisfied |= 1 << index
            elif domain & mask:
                live |= 1 << index
            elif other < 0:
                weakened |= 1 << index
            else:
                excluded |= self.runs[other] & ~self.masks[index]
        for index, _, weights in self.in_sums[variable]:
            weakened |= 1 << index
            lightest, heaviest = span_of(weights, domain)
            if lightest != heaviest:
                live |= 1 << index
        self.work += 2 + len(self.in_clauses[variable]) // 4 + len(self.in_sums[variable])
        effects = self[values] = _DomainEffects(live, ~satisfied, weakened, excluded)
        return effects

    def narrowed(self, index: int, values: int) -> tuple[int, Hashable] | None:
        """The values that a sum rules out and what it still asks, or None on a conflict."""
        values &= self.masks[index]
        known = self._narrowed[index]
        if values not in known:
            known[values] = self._narrow(index, values)
        return known[values]

    def _narrow(self, index: int, values: int) -> tuple[int, Hashable] | None:
        linear, runs, shifts = self.linears[index], self.runs, self.shifts
        self.budget.check()
        self.work += 5 + len(linear.terms)
        before = [(values & runs[variable]) >> shifts[variable] for variable, _ in linear.terms]
        if not all(before):
            return None
        wanted = IS_TRUE if linear.result is None else (values >> shifts[linear.result]) & IS_EITHER
        if not wanted:
            return None
        after, result, residue = self.sums[index].narrow(before, wanted)
        if not result:
            return None
        removed = 0 if linear.result is None else (wanted ^ result) << shifts[linear.result]
        if after != before:
            for (variable, _), old, new in zip(linear.terms, before, after, strict=True):
                removed |= (old ^ new) << shifts[variable]
        return removed, residue

    def propagate(self, values: int, open_mask: int, changed: int) -> tuple[int, int] | None:
        """The possible values and open constraints after a change, or None on a conflict."""
        runs, owners, masks, all_sums = self.runs, self.owners, self.masks, self.all_sums
        stale = steps = 0
        while changed or stale:
            steps += 1
            if not changed:
                # Sums come last, as they cost more. `bit_length` finds the highest set bit.
                index = stale.bit_length() - 1
                stale ^= 1 << index
                outcome = self.narrowed(index, values)
                if outcome is None:
                    break
                changed, residue = outcome
                values ^= changed
                if residue is None:
                    open_mask &= ~(1 << index)
                continue
            run = runs[owners[changed.bit_length() - 1]]
            changed &= ~run
            if not values & run:
                break
            _, unsatisfied, weakened, excluded = self[values & run]
            open_mask &= unsatisfied
            excluded &= values
            values ^= excluded
            changed |= excluded
            weakened &= open_mask
            if all_sums:
                stale |= weakened & all_sums
                weakened &= ~all_sums
            while weakened:
                steps += 1
                index = weakened.bit_length() - 1
                rest = masks[index] & values
                if not rest:
                    break
                weakened ^= 1 << index
                run = runs[owners[rest.bit_length() - 1]]
                if (rest & run) == rest:
                    # Only one variable can still satisfy the clause, so it must.
                    excluded = (values & run) ^ rest
                    values ^= excluded
                    changed |= excluded
            if weakened:
                break
        else:
            self.work += steps
            return values, open_mask
        self.work += steps
        return None


def search(index: SearchIndex, bias: Sequence[float]) -> Attempt:
    """Branch on the variable whose open constraints for each value, plus its `bias`, are most."""
    return _TopDownSearch(index, bias).run()


class _TopDownSearch:
    def __init__(self, index: SearchIndex, bias: Sequence[float]) -> None:
        self.index = index
        self.bias = bias
        self.builder = index.component.builder(index.budget)
        self.cache: dict[Hashable, int] = {}
        self.literals: dict[int, int] = {}
        self.done = 0.0

    def run(self) -> Attempt:
        index, component = self.index, self.index.component
        shifted = zip(component.domains, index.shifts, strict=False)
        values = sum([domain << shift for domain, shift in shifted])
        variables = list(range(len(component.sizes)))
        state = index.propagate(values, (1 << len(index.masks)) - 1, values)
        if state is None:
            return self.builder.circuit(FALSE)
        slowness = 1 + (len(index.owners) + len(index.masks)) / _BITS_PER_WORK
        # Each frame is a generator that yields the frames whose gates it needs.
        stack = [self._conjoin(*self._parts(variables, *state), 1.0)]
        gate: Any = None
        while stack:
            try:
                stack.append(stack[-1].send(gate))
                gate = None
            except StopIteration as finished:
                stack.pop()
                gate = finished.value
            if index.work > WORK_PER_YIELD or not stack:
                work, index.work = index.work, 0
                yield int(work * slowness), self.done
        return self.builder.circuit(gate)

    def _conjoin(
        self, gates: list[int], parts: list[Residual], share: float
    ) -> Generator[Any, int, int]:
        finish = self.done + share
        for part in parts:
            key = part[0]
            gate = self.cache.get(key)
            if gate is None:
                gate = self.cache[key] = yield self._decide(part, share / len(parts))
            gates.append(gate)
            if gate == FALSE:
                break
        self.done = finish
        return self.builder.conjoin(gates)

    def _decide(self, part: Residual, share: float) -> Generator[Any, int, int]:
        _, variables, values, open_mask = part
        index = self.index
        variable = self._choose(variables, values, open_mask)
        run = index.runs[variable]
        choices = self._choices(variable, values & run, open_mask)
        branches = []
        for choice in choices:
            state = index.propagate((values & ~run) | choice, open_mask, run)
            if state is not None:
                gate = yield self._conjoin(*self._parts(variables, *state), share / len(choices))
                if gate == TRUE:
                    return TRUE
                branches.append(gate)
        return self.builder.disjoin(branches)

    def _choose(self, variables: list[int], values: int, open_mask: int) -> int:
        """An existential variable only once no other is left: then the gate is a constant."""
        index, runs, bias = self.index, self.index.runs, self.bias
        existential = index.component.existential
        if existential:
            variables = [
                variable for variable in variables if variable not in existential
            ] or variables
        best, best_score = -1, _NEVER
        for variable in variables:
            domain = values & runs[variable]
            constraints = (index[domain].live & open_mask).bit_count()
            score = constraints / domain.bit_count() ** 2 + bias[variable]
            if score > best_score or (score == best_score and variable < best):
                best, best_score = variable, score
        index.work += 3 + len(variables) // 2
        return best

    def _choices(self, variable: int, domain: int, open_mask: int) -> list[int]:
        """The values, with those together that no open constraint tells apart."""
        if domain.bit_count() == 2:
            lower = lowest_bit(domain)
            return [lower, domain ^ lower]
        index = self.index
        shift = index.shifts[variable]
        tables = [
            table for sum_index, table, _ in index.in_sums[variable] if (open_mask >> sum_index) & 1
        ]
        alike: dict[Hashable, int] = {}
        for value in bits(domain >> shift):
            choice = 1 << (shift + value)
            effect = (index[choice].unsatisfied & open_mask, *[table[value] for table in tables])
            alike[effect] = alike.get(effect, 0) | choice
            index.work += 1
        return list(alike.values())

    def _parts(
        self, variables: list[int], values: int, open_mask: int
    ) -> tuple[list[int], list[Residual]]:
        """The literals of the variables that no longer matter, and the components of the rest."""
        index, runs, known = self.index, self.index.runs, self.literals
        literals = []
        groups: list[tuple[int, int, list[int]]] = []
        earlier = constraints = domains = 0
        members: list[int] = []
        for variable in variables:
            domain = values & runs[variable]
            live = index[domain].live & open_mask
            if not live:
                if domain not in known:
                    known[domain] = self.builder.literal(variable, domain >> index.shifts[variable])
                literals.append(known[domain])
                continue
            if constraints and not live & constraints:
                groups.append((constraints, domains, members))
                earlier |= constraints
                constraints, domains, members = 0, 0, []
            constraints |= live
            domains |= domain
            members.append(variable)
            place = len(groups)
            while live & earlier:
                place -= 1
                if live & groups[place][0]:
                    index.budget.check()
                    other_constraints, other_domains, others = groups.pop(place)
                    earlier ^= other_constraints
                    constraints |= other_constraints
                    domains |= other_domains
                    others += members
                    members = others
        if constraints:
            groups.append((constraints, domains, members))
        index.work += 5 + len(variables) // 2 + len(groups)
        parts: list[Residual] = []
        for constraints, domains, members in groups:
            key: Hashable = (constraints, domains)
            if constraints & index.all_sums:
                sums = bits(constraints & index.all_sums)
                key = (key, *[index.narrowed(sum_index, values) for sum_index in sums])
                index.work += len(sums)
            parts.append((key, members, values, constraints))
        return literals, parts
