"""Logic gates and binary arithmetic as clauses. Each gate's variable is equivalent to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

TRUE = 1
FALSE = -TRUE

Bits = Sequence[int]
"""A number's literals, the least significant first."""


def constant(number: int) -> Bits:
    return [TRUE if (number >> place) & 1 else FALSE for place in range(number.bit_length())]


def folded(clauses: Iterable[Sequence[int]]) -> list[list[int]]:
    """The clauses without `TRUE` and `FALSE`."""
    return [
        [literal for literal in clause if literal != FALSE]
        for clause in clauses
        if TRUE not in clause
    ]


class Gates:
    """SAT variable 1 stands for true and is folded away. The inputs follow it, then the gates."""

    def __init__(self, inputs: int, check: Callable[[], None] = lambda: None) -> None:
        self.check = check
        self.variables = TRUE + inputs
        self.definitions: list[list[int]] = []

    def fresh(self) -> int:
        self.check()
        self.variables += 1
        return self.variables

    def any(self, literals: Iterable[int]) -> int:
        inputs = [literal for literal in literals if literal != FALSE]
        if TRUE in inputs:
            return TRUE
        if len(inputs) < 2:
            return inputs[0] if inputs else FALSE
        gate = self.fresh()
        self.definitions += [[-gate, *inputs], *([gate, -literal] for literal in inputs)]
        return gate

    def all(self, literals: Iterable[int]) -> int:
        return -self.any([-literal for literal in literals])

    def xor(self, a: int, b: int) -> int:
        if TRUE in (abs(a), abs(b)):
            # TRUE is 1 and FALSE is -1, so this negates the other input or keeps it.
            return -a * b
        gate = self.fresh()
        self.definitions += [[-gate, a, b], [-gate, -a, -b], [gate, -a, b], [gate, a, -b]]
        return gate

    def majority(self, a: int, b: int, c: int) -> int:
        a, b, c = sorted((a, b, c), key=abs)
        if abs(a) == TRUE:
            return self.any((b, c)) if a == TRUE else self.all((b, c))
        gate = self.fresh()
        for one, other in ((a, b), (a, c), (b, c)):
            self.definitions += [[-gate, one, other], [gate, -one, -other]]
        return gate

    def add(self, left: Bits, right: Bits, width: int) -> Bits:
        """The lowest `width` bits of the sum."""
        total, carry = [], FALSE
        for place in range(width):
            a, b = (bits[place] if place < len(bits) else FALSE for bits in (left, right))
            total.append(self.xor(self.xor(a, b), carry))
            if place + 1 < width:
                carry = self.majority(a, b, carry)
        return total

    def at_most(self, left: Bits, right: Bits) -> int:
        """Whether `left <= right`."""
        holds = TRUE
        for a, b in zip_longest(left, right, fillvalue=FALSE):
            holds = self.majority(-a, b, holds)
        return holds
