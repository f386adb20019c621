"""What the kinds of constraint and the back ends hand to each other."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

from kcompile.support.bit_masks import Literal

IS_FALSE, IS_TRUE, IS_EITHER = 0b01, 0b10, 0b11
"""The domains of a bool."""

Term = tuple[int, tuple[int, ...]]
"""(variable, table): the table has what each of the variable's values adds to a sum."""


class Automaton(Protocol):
    """Decides a constraint, its `result` aside, by the time it has read all its `variables`."""

    variables: list[int]
    start: Any
    most_states: int

    def read(self, step: int, state: Any) -> tuple[int, Iterable[tuple[int, Any]]]:
        """The mask of values that make it hold, and each mask that leads on, with its next state.

        Any other value breaks it.
        """


class Substitution(Protocol):
    """Says the parts of a constraint over new variables, of which one may stand for several."""

    def variable(self, variable: int) -> int:
        """The new name of one of the constraint's `required_bools`."""

    def literal(self, variable: int, mask: int) -> Literal: ...

    def term(self, variable: int, table: tuple[int, ...]) -> Term: ...


def unless_fixed(variable: int, domains: list[int]) -> int:
    """The bool, or a new auxiliary with its one value, which joins no two components."""
    if domains[variable] == IS_EITHER:
        return variable
    domains.append(domains[variable])
    return len(domains) - 1


def open_result(result: int | None, domains: list[int]) -> int | None:
    """A constraint whose result is known to be true simply holds, and needs none."""
    return None if result is None or domains[result] == IS_TRUE else result
