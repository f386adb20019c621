"""Which columns imply and exclude each other under the hard rules."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kcompile_runtime.errors import LimitError, UnsupportedError
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.symbols import Ints, Kind
from kcompile_runtime.rules import Rules

MAX_COLUMNS = 10_000
"""For rules that are more than a hierarchy, since every pair of columns is then considered."""

_Flags = NDArray[np.bool_]


class Taxonomy(NamedTuple):
    """Pairs of columns, `[pairs, 2]`: (child, parent), and those that are never true together.

    Pairs that follow from these by inheritance may be missing. So are columns that are never true.
    """

    implications: Ints
    exclusions: Ints


def taxonomy(rules: Rules) -> Taxonomy:
    clauses, layout = rules.compiled.clauses, rules.layout
    if clauses is None or not layout.outputs or any(it.kind is Kind.REAL for it in layout.outputs):
        raise UnsupportedError(
            "label regions need bool or choice outputs of a fixed size, from an ontology or rules"
        )
    if (np.diff(clauses.starts) == 2).all():
        pairs = np.sort(clauses.literals.reshape(-1, 2), axis=1) * [-1, 1] - 1
        if ((pairs >= 0) & (pairs < layout.width)).all():
            return Taxonomy(np.unique(pairs, axis=0), np.zeros((0, 2), np.int64))
    if layout.width > MAX_COLUMNS:
        raise LimitError(
            f"these rules are more than a hierarchy and have {layout.width:,} columns; "
            f"the limit is {MAX_COLUMNS:,}",
            hint="compile the ontology with --keep",
        )
    implies, excludes = _entailments(clauses, layout.width)
    np.fill_diagonal(implies, False)
    strictly = csr_array(implies & ~implies.T)
    inherited = strictly @ excludes
    return Taxonomy(
        np.argwhere(implies & ~(strictly @ strictly).toarray()),
        np.argwhere(np.triu(excludes & ~inherited & ~inherited.T)),
    )


def _entailments(clauses: Clauses, columns: int) -> tuple[_Flags, _Flags]:
    """Exactly which column implies, and which excludes, each other one."""
    from pysat.solvers import Solver

    implies, excludes = np.zeros((2, columns, columns), bool)
    with Solver("glucose4", bootstrap_with=clauses.as_lists()) as solver:
        solver.add_clause([columns, -columns])
        possible = np.ones(columns, bool)
        for sign, entailed in ((-1, excludes), (1, implies)):
            # The solver leans away from the conclusion, so that one model refutes many.
            phases = [-sign * variable for variable in range(1, columns + 1)]
            refuted = np.zeros((columns, columns), bool)
            for column in np.flatnonzero(possible).tolist():
                sure = np.array(solver.propagate([column + 1])[1], np.int64) * sign
                entailed[column, sure[(sure > 0) & (sure <= columns)] - 1] = True
                while len(unknown := np.flatnonzero(~(entailed[column] | refuted[column]))):
                    other = int(unknown[0])
                    model = _model(solver, [column + 1, -sign * (other + 1)], phases)
                    if model is None:
                        entailed[column, other] = True
                    else:
                        refuted[model] |= model if sign < 0 else ~model
            possible = refuted.any(1) if sign < 0 else possible
    both = np.outer(possible, possible)
    return implies & both, excludes & both


def _model(solver: Any, assumptions: list[int], phases: list[int]) -> _Flags | None:
    solver.set_phases(phases)
    if not solver.solve(assumptions):
        return None
    return np.array(solver.get_model()[: len(phases)]) > 0
