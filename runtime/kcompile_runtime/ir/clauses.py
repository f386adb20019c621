"""The logical rules as plain clauses, for questions that a circuit cannot answer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

from kcompile_runtime.ir.symbols import Ints

STRUCTURAL = -1
"""The owner of a clause that only ties a choice's values together or defines an auxiliary."""


@dataclass(frozen=True, eq=False)
class Clauses:
    """Clause c is `literals[starts[c]:starts[c + 1]]`, in DIMACS numbering.

    The circuit's variables come first and in order, a bool as one SAT variable and a choice as
    one for each value. Hidden and auxiliary variables follow. `owners[c]` is the index of the hard
    rule that the clause belongs to. Without a rule's clauses, the rest mean the other rules.
    """

    variables: int
    starts: Ints
    literals: Ints
    owners: Ints

    def as_lists(self) -> list[list[int]]:
        literals = self.literals.tolist()
        return [literals[start:stop] for start, stop in pairwise(self.starts.tolist())]
