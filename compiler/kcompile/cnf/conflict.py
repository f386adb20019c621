"""Explaining why no assignment obeys the rules."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError, UnsatisfiableError, listing
from kcompile_runtime.ir.clauses import Clauses
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.solvers.sat import RuleSolver, Undecided

_MOST_LISTED = 20
_TEXT_WIDTH = 80
_PATIENCE = 25
_MOST_TRIED = 100


def unsatisfiable_error(program: Program, clauses: Clauses, budget: Budget) -> UnsatisfiableError:
    """The error for rules that are known to be unsatisfiable, naming a minimal conflict."""
    budget.stage = "looking for the conflict"
    solver = RuleSolver(clauses, budget.check)
    solver.pauses = _PATIENCE
    needed: list[Rule] = []
    with suppress(LimitError):
        with suppress(Undecided):
            return conflict_error([program.rules[index] for index in solver.conflict()])
        # Too few values for too many variables is hard to prove, yet easy to mend.
        solver.pauses = 1
        for index in solver.rules[:_MOST_TRIED]:
            with suppress(Undecided):
                if solver.solve(other for other in solver.rules if other != index):
                    needed.append(program.rules[index])
    if needed and len(needed) == len(solver.rules):
        return conflict_error(needed)
    if needed:
        cause = f"the rules are unsatisfiable, and every conflict includes {listing(needed)}"
        return UnsatisfiableError(cause, needed[0].span, "correct or remove any one of them")
    hint = "'kcompile check' searches for longer"
    return UnsatisfiableError(
        "the rules are unsatisfiable; a short search found no conflict to name", hint=hint
    )


def require_satisfiable(
    program: Program, clauses: Clauses, budget: Budget, pauses: int | None = None
) -> None:
    """Raise the error that names a minimal conflict, if `RuleSolver` finds one in its pauses."""
    budget.stage = "looking for a conflict"
    solver = RuleSolver(clauses, budget.check)
    solver.pauses = pauses
    try:
        if solver.solve(solver.rules):
            return
    except Undecided:
        return
    solver.pauses = None
    raise conflict_error([program.rules[index] for index in solver.conflict()])


def conflict_error(rules: Sequence[Rule], most: int | None = _MOST_LISTED) -> UnsatisfiableError:
    """The error that lists a minimal conflict."""
    if len(rules) == 1:
        return UnsatisfiableError(
            f"the rules are unsatisfiable: {rules[0]} can never hold",
            rules[0].span,
            "correct the rule, or give it a weight to make it soft",
        )
    lines = [f"the rules are unsatisfiable: these {len(rules):,} cannot all hold"]
    lines += [f"    {_describe(rule)}" for rule in rules[:most]]
    if most is not None and len(rules) > most:
        lines.append(f"    and {len(rules) - most:,} more; 'kcompile check --all' lists them")
    hint = "correct or remove any one of them, or give it a weight, to end this conflict"
    return UnsatisfiableError("\n".join(lines), rules[0].span._replace(source_line=""), hint)


def _describe(rule: Rule) -> str:
    """A rule's name, place and text on one line."""
    text = " ".join(rule.text.split())
    if len(text) > _TEXT_WIDTH:
        text = f"{text[: _TEXT_WIDTH - 3]}..."
    return f"{rule}: {text}" if text else str(rule)
