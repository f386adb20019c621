"""The CNF that back ends compile: clauses, with sums and paths kept whole beside them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from kcompile.support.bit_masks import Literal


class Clause(NamedTuple):
    """Some literal holds. No variable occurs twice, and no mask is empty or full."""

    literals: tuple[Literal, ...]
    rule: int


class Linear(NamedTuple):
    """`low <= sum(table[value of variable] for variable, table in terms) <= high`.

    No variable occurs twice. With a `result`, which is a bool variable not among the terms, the
    sum is free, and the result is true exactly when the sum lies within the bounds.
    """

    terms: tuple[tuple[int, tuple[int, ...]], ...]
    low: int
    high: int
    result: int | None
    rule: int


class Path(NamedTuple):
    """The used edges form one simple path, of at least one edge, whose ends are the marked nodes.

    `used` and `marked` are distinct bool variables, one for each of the undirected `edges` and one
    for each node. `result` is as in `Linear`.
    """

    edges: tuple[tuple[int, int], ...]
    used: tuple[int, ...]
    marked: tuple[int, ...]
    result: int | None
    rule: int


Constraint = Clause | Linear | Path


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
