"""`matches` as clauses: an auxiliary variable holds the automaton's state at each position."""

from __future__ import annotations

from kcompile.cnf.tabulate import Disjunction
from kcompile.grounding.ground_formulas import FormulaBuilder, Spells
from kcompile.grounding.ground_sums import mask_of


def chain_of_states(node: Spells, formulas: FormulaBuilder) -> tuple[int, list[Disjunction]]:
    """A bool that says whether the automaton accepts, and the clauses that define it."""
    automaton = node.automaton
    classes = range(len(automaton.moves[0]))
    masks = [mask_of(each == wanted for each in automaton.classes) for wanted in classes]
    formulas.spend(len(node.variables) * len(automaton.moves) * len(classes))
    layers = automaton.layers(len(node.variables))
    sizes = [*map(len, layers[1:]), 2]
    clauses: list[Disjunction] = []
    before = -1
    for variable, moves, size in zip(node.variables, layers, sizes, strict=True):
        if size == 1:  # Nothing so far matters.
            continue
        after = formulas.new_variable(size)
        for state, row in enumerate(moves):
            elsewhere = [(before, formulas.full[before] ^ 1 << state)] if len(moves) > 1 else []
            leading: dict[int, int] = {}
            for mask, following in zip(masks, row, strict=True):
                leading[following] = leading.get(following, 0) | mask
            for following, mask in leading.items():
                other = [(variable, formulas.full[variable] ^ mask)] if len(leading) > 1 else []
                clauses.append((*elsewhere, *other, (after, 1 << following)))
        before = after
    return before, clauses
