"""The compiler's whole result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from kcompile_runtime.ir.circuit import Circuit
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Ints, Role


@dataclass(frozen=True, eq=False)
class Compiled:
    """A program with its circuits: one if it is exact, several if split, or none.

    Every circuit has the same variables: the elements of the discrete outputs in column order,
    those of the discrete givens, and then an *indicator* for each instance of a soft rule, true
    exactly when the instance holds. `indicator_rules` has the index of each indicator's rule.
    Hidden and auxiliary variables are projected out.
    """

    program: Program
    circuits: tuple[Circuit, ...] = ()
    indicator_rules: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    clauses: Clauses | None = None

    @property
    def exact(self) -> bool:
        return len(self.circuits) == 1

    @property
    def edges(self) -> int:
        return sum(circuit.edges for circuit in self.circuits)

    @property
    def sizes(self) -> Ints:
        """How many values each of the circuits' variables has."""
        variables = self.program.discrete(Role.OUTPUT) + self.program.discrete(Role.GIVEN)
        sizes = np.array([*(variable.choices for variable in variables), 2], np.int64)
        return sizes.repeat([*(it.elements for it in variables), len(self.indicator_rules)])
