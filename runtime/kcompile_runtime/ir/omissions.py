"""The errors of a loss or a query that cannot honour every rule."""

from __future__ import annotations

from collections.abc import Sequence

from kcompile_runtime.errors import UnsupportedError, listing
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.conditions import guarded_rules
from kcompile_runtime.ir.program import Program, Rule


def omission(user: str, rules: Sequence[Rule], reason: str, remedy: str) -> UnsupportedError:
    """The error of `user`, a loss or a query, that would have to leave these rules out."""
    return UnsupportedError(
        f"{user} cannot honour {listing(rules)}: {reason}",
        rules[0].span,
        f"pass partial=True to leave {'them' if len(rules) > 1 else 'it'} out; {remedy}",
    )


def factor_omission(user: str, program: Program) -> UnsupportedError:
    """The error of a loss or a query that has no meaning for factors."""
    factors = list(program.factors.values())
    return UnsupportedError(
        f"{user} has no meaning for factors, such as {listing(factors)}",
        factors[0].span,
        "train them with ConstrainedNLLLoss, or pass partial=True to leave them out",
    )


def require_hard_logic(user: str, compiled: Compiled) -> None:
    """Refuse soft rules and rules over reals for `user`, which reads only the hard logical ones."""
    if compiled.left_out:
        raise circuit_omission(user, compiled)
    if compiled.program.factors:
        raise factor_omission(user, compiled.program)
    if soft := [rule for rule in compiled.program.rules if rule.weight]:
        raise omission(user, soft, "an embedding holds only hard rules", "then add a FuzzyLoss")


def circuit_omission(user: str, compiled: Compiled) -> UnsupportedError:
    """The same, for the rules that a circuit does not hold."""
    program, rules = compiled.program, compiled.left_out
    if compiled.circuits and not compiled.conditions and guarded_rules(program):
        return UnsupportedError(
            f"{user} cannot honour {listing(rules)}: kcompile 0.2 or earlier compiled these "
            "rules, and left those that mention a real out of the circuit",
            rules[0].span,
            "recompile the rule file, which puts comparisons of givens in; "
            "or pass partial=True to leave them out",
        )
    reason = "a circuit reads reals only in comparisons that mention nothing but givens"
    return omission(user, rules, reason, "NumericLoss covers rules over reals")
