"""Which columns imply and exclude each other under the hard rules."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kcompile_runtime.errors import LimitError, UnsupportedError
from kcompile_runtime.ir.omissions import omission, require_hard_logic
from kcompile_runtime.ir.static import Scope, bind, evaluate
from kcompile_runtime.ir.symbols import Ints, Kind
from kcompile_runtime.ir.terms import Op, Term
from kcompile_runtime.methods.ontology.entailment import rules_not_entailed
from kcompile_runtime.rules import Rules
from kcompile_runtime.solvers.sat import new_solver, solve

MAX_COLUMNS = 10_000
"""For rules that are more than a hierarchy, since every pair of columns is then considered."""

_Flags = NDArray[np.bool_]


class Taxonomy(NamedTuple):
    """Pairs of columns, `[pairs, 2]`: (child, parent), and those that are never true together.

    Pairs that follow from these by inheritance may be missing. So are columns that are never true.
    """

    implications: Ints
    exclusions: Ints


def taxonomy(rules: Rules, partial: bool = False) -> Taxonomy:
    layout, stored = rules.layout, rules.compiled.clauses
    if (
        not layout.sized
        or {output.kind for output in layout.outputs} & {Kind.REAL}
        or not layout.width
    ):
        raise UnsupportedError("label regions need bool or choice outputs of a fixed size")
    if not partial:
        require_hard_logic("HyperbolicHead", rules.compiled)
    if stored:
        clauses, owners = stored.as_lists(), stored.owners.tolist()
    else:
        clauses, owners = _stated_clauses(rules, partial)
    if all(len(clause) == 2 for clause in clauses):
        # `child -> parent` sorts as (-child, parent), and SAT variables count from 1.
        pairs = np.sort(np.array(clauses, np.int64).reshape(-1, 2), axis=1) * [-1, 1] - 1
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
    found = Taxonomy(
        np.argwhere(implies & ~(strictly @ strictly).toarray()),
        np.argwhere(np.triu(excludes & ~inherited & ~inherited.T)),
    )
    if not partial:
        _require_entailed(rules, found, clauses, owners)
    return found


def _require_entailed(
    rules: Rules, found: Taxonomy, clauses: list[list[int]], owners: list[int]
) -> None:
    """Refuse the rules that an answer could break while it respects all the pairs."""
    premises = [[-1 - child, 1 + parent] for child, parent in found.implications.tolist()]
    premises += [[-1 - first, -1 - second] for first, second in found.exclusions.tolist()]
    variables = rules.compiled.variables if rules.compiled.clauses else rules.layout.outputs
    visible = sum(variable.elements * variable.width for variable in variables)
    if indices := rules_not_entailed(premises, clauses, owners, visible):
        raise omission(
            "HyperbolicHead",
            [rules.program.rules[index] for index in indices],
            "its regions hold only implications and exclusions between two columns",
            "then add a SemanticLoss, or decode with predict",
        )


def _stated_clauses(rules: Rules, partial: bool) -> tuple[list[list[int]], list[int]]:
    """Without an encoding: the clauses over bool outputs as written, and their owners."""
    program, layout = rules.program, rules.layout
    starts = zip(layout.outputs, accumulate(layout.widths, initial=1), strict=False)
    first = {output.name: start for output, start in starts if output.kind is Kind.BOOL}

    def literals(term: Term, sign: int, scope: Scope) -> list[Any]:
        """Each literal of the clause in every instance, or None for a part that is no literal."""
        if term.op is Op.VARIABLE and term.value in first:
            index = tuple(scope.spread(evaluate(arg, scope)) for arg in term.args)
            offset = np.ravel_multi_index(index, program.variables[term.value].shape)
            return [scope.spread(sign * (first[term.value] + offset))]
        signs = {
            (Op.NOT, sign): [-sign],
            (Op.IMPLIES, 1): [-1, 1],
            (Op.OR, 1): [1] * len(term.args),
            (Op.AND, -1): [-1] * len(term.args),
        }.get((term.op, sign))
        if signs is None:
            return [None]
        parts = zip(term.args, signs, strict=True)
        return [literal for arg, own in parts for literal in literals(arg, own, scope)]

    clauses: list[list[int]] = []
    owners, left_out = [], []
    for index, rule in enumerate(program.rules):
        if rule.weight is not None:
            continue
        body, scope = rule.body, Scope(program)
        while body.op is Op.FORALL and program.sized:
            body, scope = body.args[-1], bind(body.args[:-1], scope)[0]
        columns = literals(body, 1, scope)
        if any(column is None for column in columns):
            left_out.append(rule)
        else:
            instances = np.stack(columns, -1).tolist()
            clauses += instances
            owners += [index] * len(instances)
    if left_out and not partial:
        reason = "without a circuit, it reads only clauses such as 'a -> b' and 'not (a and b)'"
        raise omission("HyperbolicHead", left_out, reason, "or compile without --no-circuit")
    return clauses, owners


def _entailments(clauses: list[list[int]], columns: int) -> tuple[_Flags, _Flags]:
    """Exactly which column implies, and which excludes, each other one."""
    implies, excludes = np.zeros((2, columns, columns), bool)
    with new_solver() as solver:
        # The tautology makes the solver report every column.
        solver.append_formula([[columns, -columns], *clauses])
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
            if sign < 0:
                possible &= refuted.any(1)
    both = np.outer(possible, possible)
    return implies & both, excludes & both


def _model(solver: Any, assumptions: list[int], phases: list[int]) -> _Flags | None:
    solver.set_phases(phases)
    if not solve(solver, assumptions, lambda: None):
        return None
    return np.array(solver.get_model()[: len(phases)]) > 0
