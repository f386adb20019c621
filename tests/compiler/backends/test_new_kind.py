"""A kind of constraint that no back end names compiles through its own members."""

from itertools import product
from typing import NamedTuple

import pytest

from kcompile.backends.portfolio import compile_cnf
from kcompile.cnf.constraints import Clause, Cnf
from kcompile.support.budget import Budget


class OddAutomaton:
    start, most_states = 0, 2

    def __init__(self, variables):
        self.variables = variables

    def read(self, step, parity):
        if step + 1 == len(self.variables):
            return (0b01 if parity else 0b10), []
        return 0, [(0b01, parity), (0b10, 1 - parity)]


class Odd(NamedTuple):
    bools: tuple
    rule: int
    result: None = None
    is_on_graph: bool = False

    def scope(self):
        return list(self.bools)

    required_bools = scope

    def length(self):
        return len(self.bools)

    def renamed(self, names, rule=0):
        return Odd(tuple(names[variable] for variable in self.bools), rule)

    def says_exactly_one(self, exclusive):
        return False

    def simplified(self, domains):
        return self

    def neighbourhoods(self, domains):
        return [self.scope()]

    def as_linear(self, sizes):
        return None

    def automaton(self, domains, position):
        return OddAutomaton(sorted(self.bools, key=position.__getitem__))


@pytest.mark.parametrize("backend", ["auto", "sdd"])
def test_a_new_kind_needs_no_change_to_the_back_ends(backend):
    some_true = Clause(((0, 0b10), (2, 0b10), (4, 0b10)), 0)
    cnf = Cnf((2,) * 5, 5, 0, (Odd((0, 1, 2), 0), Odd((2, 3, 4), 0), some_true))
    [circuit] = compile_cnf(cnf, backend, Budget())
    assert circuit.model_count() == sum(
        sum(row[:3]) % 2 == sum(row[2:]) % 2 == 1 and any(row[::2])
        for row in product((0, 1), repeat=5)
    )
