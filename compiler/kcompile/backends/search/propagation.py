"""Removes the values that constraints rule out: by two watches a clause, and by sums' bounds."""

from __future__ import annotations

from kcompile.backends.search.search_state import (
    BRANCH,
    NONE,
    PROPAGATED,
    STALE_END,
    STEPS,
    TRAIL_END,
    SearchState,
    Sums,
    Trail,
    WatchedClauses,
)
from kcompile.support.native import subroutine

_HUGE = 2**62


@subroutine
def remove(trail: Trail, variable: int, leaf: int, reason: int) -> None:
    end = trail.registers[TRAIL_END]
    trail.registers[TRAIL_END] = end + 1
    trail.removed[end], trail.places[leaf], trail.reasons[leaf] = leaf, end, reason
    trail.is_alive[leaf] = 0
    trail.left[variable] -= 1


@subroutine
def undo(state: SearchState, end: int) -> None:
    """Bring back the leaves after this place on the trail."""
    trail, owners = state.trail, state.variables.owners
    registers, is_alive, left = trail.registers, trail.is_alive, trail.left
    for leaf in trail.removed[end : registers[TRAIL_END]]:
        is_alive[leaf] = 1
        left[owners[leaf]] += 1
    for index in trail.stale[: registers[STALE_END]]:
        trail.is_stale[index] = 0
    registers[TRAIL_END] = registers[PROPAGATED] = end
    registers[STALE_END] = 0


@subroutine
def watch(clauses: WatchedClauses, number: int, leaf: int) -> None:
    clauses.watched[number], clauses.links[number] = leaf, clauses.heads[leaf]
    clauses.heads[leaf] = number


@subroutine
def make_stale(trail: Trail, index: int) -> None:
    if not trail.is_stale[index]:
        trail.is_stale[index] = 1
        trail.stale[trail.registers[STALE_END]] = index
        trail.registers[STALE_END] += 1


@subroutine
def propagate(state: SearchState) -> int:
    """Gives a constraint that fails, or `NONE`."""
    sums, trail, owners = state.sums, state.trail, state.variables.owners
    registers, first_readers = trail.registers, sums.first_readers
    failed = woken = NONE
    while failed == NONE and (registers[PROPAGATED] < registers[TRAIL_END] or registers[STALE_END]):
        if registers[PROPAGATED] < registers[TRAIL_END]:
            leaf = trail.removed[registers[PROPAGATED]]
            registers[PROPAGATED] += 1
            failed = _visit_watches(state, leaf)
            if owners[leaf] != woken:
                woken = owners[leaf]
                for reader in sums.readers[first_readers[woken] : first_readers[woken + 1]]:
                    make_stale(trail, reader)
        else:
            # Sums come last, as they cost more.
            registers[STALE_END] -= 1
            index, woken = trail.stale[registers[STALE_END]], NONE
            trail.is_stale[index] = 0
            if not _narrow(state, index):
                failed = index
    return failed


@subroutine
def _visit_watches(state: SearchState, dead: int) -> int:
    starts, leaves, watched, heads, links, _ = state.clauses
    owners, is_alive, left = state.variables.owners, state.trail.is_alive, state.trail.left
    earlier, failed, steps = NONE, NONE, 2
    number = heads[dead]
    while number != NONE and failed == NONE:
        following, other = links[number], watched[number ^ 1]
        variable, clause = owners[other], number >> 1
        found = NONE
        steps += 2
        if not is_alive[other] or left[variable] > 1:
            for leaf in leaves[starts[clause] : starts[clause + 1]]:
                steps += 1
                if is_alive[leaf] and owners[leaf] != variable:
                    found = leaf
                    break
            if found == NONE and not enforce(state, clause):
                failed = len(state.sums.lows) + clause
        if found == NONE:
            earlier = number
        else:
            if earlier == NONE:
                heads[dead] = following
            else:
                links[earlier] = following
            watch(state.clauses, number, found)
        number = following
    state.trail.registers[STEPS] += steps
    return failed


@subroutine
def enforce(state: SearchState, clause: int) -> bool:
    """If only one variable can still satisfy the clause, it must. False if none can."""
    trail, starts, owners = state.trail, state.clauses.starts, state.variables.owners
    is_alive, firsts = trail.is_alive, state.variables.firsts
    row = state.clauses.leaves[starts[clause] : starts[clause + 1]]
    variable, at = NONE, 0
    for place, leaf in enumerate(row):
        if is_alive[leaf]:
            if variable == NONE:
                variable, at = owners[leaf], place
            elif owners[leaf] != variable:
                return True
    # A learned clause may reach into another component, which must stay as it was found.
    if variable != NONE and trail.branches[variable] == trail.registers[BRANCH]:
        for leaf in range(firsts[variable], firsts[variable + 1]):
            if at < len(row) and row[at] == leaf:
                at += 1
            elif is_alive[leaf]:
                remove(trail, variable, leaf, len(state.sums.lows) + clause)
    trail.registers[STEPS] += 4 + len(row)
    return variable != NONE


@subroutine
def span(sums: Sums, trail: Trail, term: int) -> tuple[int, int, bool]:
    """The least and the most that a term can add, and whether it can add its default."""
    lightest, heaviest = _HUGE, -_HUGE
    unlisted = trail.left[sums.variables[term]]
    for at in range(sums.first_listed[term], sums.first_listed[term + 1]):
        if trail.is_alive[sums.listed[at]]:
            unlisted -= 1
            lightest, heaviest = min(lightest, sums.amounts[at]), max(heaviest, sums.amounts[at])
    if unlisted:
        return min(lightest, sums.defaults[term]), max(heaviest, sums.defaults[term]), True
    return lightest, heaviest, False


@subroutine
def sum_steps(sums: Sums, index: int) -> int:
    start, stop = sums.first_terms[index], sums.first_terms[index + 1]
    steps: int = 4 * (stop - start) + 2 * (sums.first_listed[stop] - sums.first_listed[start])
    return steps


@subroutine
def _narrow(state: SearchState, index: int) -> bool:
    """Drop the values that a sum's bounds rule out. False on a conflict."""
    sums, trail, firsts = state.sums, state.trail, state.variables.firsts
    low, high, result = sums.lows[index], sums.highs[index], sums.results[index]
    least = most = widest = 0
    for term in range(sums.first_terms[index], sums.first_terms[index + 1]):
        lightest, heaviest, _ = span(sums, trail, term)
        least, most, widest = least + lightest, most + heaviest, max(widest, heaviest - lightest)
    trail.registers[STEPS] += sum_steps(sums, index)
    holds = low <= least and most <= high
    if holds or most < low or high < least or high < low:
        if result == NONE:
            return bool(holds)
        wrong = firsts[result] + (0 if holds else 1)
        if trail.is_alive[wrong]:
            remove(trail, result, wrong, index)
        return bool(trail.left[result])
    if result != NONE and trail.is_alive[firsts[result]]:
        if trail.left[result] > 1 or (least < low and high < most):
            return True
        low, high = (least, low - 1) if least < low else (high + 1, most)
    slack = min(high - least, most - low)
    if widest <= slack:
        return True
    trail.registers[STEPS] += sum_steps(sums, index)
    for term in range(sums.first_terms[index], sums.first_terms[index + 1]):
        lightest, heaviest, _ = span(sums, trail, term)
        if heaviest - lightest > slack:
            variable, at = sums.variables[term], sums.first_listed[term]
            for leaf in range(firsts[variable], firsts[variable + 1]):
                amount = sums.defaults[term]
                if at < sums.first_listed[term + 1] and sums.listed[at] == leaf:
                    amount, at = sums.amounts[at], at + 1
                fits = low - most + heaviest <= amount <= high - least + lightest
                if trail.is_alive[leaf] and not fits:
                    remove(trail, variable, leaf, index)
            if not trail.left[variable]:
                return False
    return True
