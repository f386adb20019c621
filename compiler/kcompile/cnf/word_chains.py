"""`matches` as clauses: an auxiliary variable holds the automaton's state at each position."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile.cnf.tabulate import Disjunction
from kcompile.grounding.ground_formulas import FormulaBuilder, Spells
from kcompile.grounding.ground_sums import mask_of
from kcompile.support.bit_masks import Literal


def chain_of_states(
    node: Spells, present: Sequence[Literal | bool], formulas: FormulaBuilder
) -> tuple[int, list[Disjunction]]:
    """A bool that says whether the automaton accepts, and the clauses that define it."""
    automaton, full = node.automaton, formulas.full
    classes = range(len(automaton.moves[0]))
    masks = [mask_of(each == wanted for each in automaton.classes) for wanted in classes]
    if any(each is not True for each in present):
        # An absent element is of one more class, which leaves the state as it is.
        staying = tuple((*row, state) for state, row in enumerate(automaton.moves))
        automaton = automaton._replace(moves=staying)
    formulas.spend(len(node.variables) * len(automaton.moves) * len(classes))
    layers = automaton.layers(len(node.variables))
    sizes = [*map(len, layers[1:]), 2]
    clauses: list[Disjunction] = []
    before = -1
    for variable, is_there, moves, size in zip(node.variables, present, layers, sizes, strict=True):
        if size == 1:  # Nothing so far matters.
            continue
        after = formulas.new_variable(size)
        there = [] if isinstance(is_there, bool) else [is_there]
        absent = [(flag, full[flag] ^ mask) for flag, mask in there]
        for state, row in enumerate(moves):
            elsewhere = [(before, full[before] ^ 1 << state)] if len(moves) > 1 else []
            leading: dict[int, int] = {}
            for mask, following in zip(masks if is_there else (), row, strict=False):
                leading[following] = leading.get(following, 0) | mask
            for following, mask in leading.items():
                other = [(variable, full[variable] ^ mask)] if len(leading) > 1 else []
                clauses.append((*elsewhere, *absent, *other, (after, 1 << following)))
            if is_there is not True:
                clauses.append((*elsewhere, *there, (after, 1 << row[-1])))
        before = after
    return before, clauses
