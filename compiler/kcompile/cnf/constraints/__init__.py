"""The kinds of constraint, each in a module with all that the compiler needs to know of it.

A clause is a few literals. Every other kind is a global constraint, which the back ends keep
whole. To add one, give it the members of `Path`, list it in `GlobalConstraint`, and make it in
`encode.py`. Elimination then compiles it through its automaton, PySDD through that circuit, and
solvers read its clauses. Propagation, search and counting take only the kinds that they ask for.
Equal constraints are merged and equal components compile once, so no two kinds may compare equal.

| member | gives |
| --- | --- |
| `scope()` | the variables that it mentions |
| `length()` | its literals, as a measure of work |
| `renamed(names, rule)` | the same over other variables, in a form in which equals compare equal |
| `substituted(substitution)` | the same once some groups of bools are choices |
| `required_bools()` | the variables that may join no such group |
| `says_exactly_one(exclusive)` | whether it makes its scope such a group |
| `simplified(domains)` | what it still asks after propagation, or None; may add to `domains` |
| `determines(unknown, domains)` | True only if its other variables surely fix these |
| `is_on_graph` | whether the order of its variables should follow a graph |
| `neighbourhoods(domains)` | the sets of variables that should lie close together in an order |
| `as_linear(sizes)` | the same as a sum, or None |

A global constraint also has these. Each of them leaves its `result` to the caller.

| member | gives |
| --- | --- |
| `shape()` | a key that is equal where `clauses` differ only in their variables |
| `clauses(gates, values, most_spread)` | plain clauses, from each variable's literal per value |
| `automaton(domains, position)` | an `Automaton` that reads in that order; see `BatchAutomaton` |
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from kcompile.cnf.constraints.clause import Clause
from kcompile.cnf.constraints.connectivity import Connected
from kcompile.cnf.constraints.derivation import Derivation
from kcompile.cnf.constraints.linear_sum import Linear
from kcompile.cnf.constraints.simple_path import Path

__all__ = [
    "Clause",
    "Cnf",
    "Connected",
    "Constraint",
    "Derivation",
    "GlobalConstraint",
    "Linear",
    "Path",
    "of_kind",
]

GlobalConstraint = Linear | Path | Connected | Derivation
Constraint = Clause | GlobalConstraint

_Kind = TypeVar("_Kind", bound=Constraint)


@dataclass(frozen=True, eq=False)
class Cnf:
    """Constraints over variables that each take one of `sizes[v]` values.

    The first `kept` variables are the circuit's, as `Compiled` orders them. The next `hidden` are
    the user's hidden variables. The rest are auxiliaries, each a function of earlier variables.
    Both of these are projected out. A constraint's `rule` indexes the program's rules; it is the
    rule that gave rise to it, also where the constraint only defines an auxiliary.
    """

    sizes: tuple[int, ...]
    kept: int
    hidden: int
    constraints: tuple[Constraint, ...]


def of_kind(kind: type[_Kind], constraints: Iterable[Constraint]) -> list[_Kind]:
    """Those of one kind, for a method that reads no other."""
    return [constraint for constraint in constraints if isinstance(constraint, kind)]
