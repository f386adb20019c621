"""Ground formulas: no bound names, no constants inside, and negation only at the leaves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from kcompile.support.bit_masks import Literal
from kcompile_runtime.ir.word_automata import WordAutomaton


class Node:
    """A formula over more than one variable. Equal nodes are the same object."""

    __slots__ = ("negation",)
    negation: Node | None


Formula = bool | Literal | Node


@dataclass(eq=False, slots=True)
class Junction(Node):
    """An `or` or an `and` of literals, each of another variable, and of nodes."""

    is_or: bool
    literals: tuple[Literal, ...]
    nodes: tuple[Node, ...]


@dataclass(eq=False, slots=True)
class Iff(Node):
    left: Literal | Node
    right: Literal | Node


@dataclass(eq=False, slots=True)
class Within(Node):
    """Whether a sum lies `inside` the bounds or not. Each table's least entry is 0."""

    terms: Terms
    low: int
    high: int
    total: int
    inside: bool


@dataclass(eq=False, slots=True)
class Structure(Node):
    """A formula that no connective takes apart, or else its denial."""

    holds: bool


@dataclass(eq=False, slots=True)
class IsPath(Structure):
    edges: tuple[tuple[int, int], ...]
    used: tuple[Formula, ...]
    marked: tuple[Formula, ...]


@dataclass(eq=False, slots=True)
class IsConnected(Structure):
    """If `used` is None, the edges between marked nodes are used."""

    edges: tuple[tuple[int, int], ...]
    used: tuple[Formula, ...] | None
    marked: tuple[Formula, ...]


@dataclass(eq=False, slots=True)
class Spells(Structure):
    """The automaton accepts the values of one or more variables, where they are `present`."""

    automaton: WordAutomaton
    variables: tuple[int, ...]
    present: tuple[Formula, ...]


@dataclass(eq=False, slots=True)
class Derived(Structure):
    """One call of a recursive define. `FormulaBuilder.definitions` has what it equals."""

    table: str
    row: int


@dataclass(eq=False, slots=True)
class Carry(Node):
    """No formula but a number below `size`: `(offset + sum of the terms) // divisor`, or `%`."""

    terms: Terms
    offset: int
    divisor: int
    size: int
    is_remainder: bool


Operand = int | Node
"""What indexes a table: a variable's value, a formula's truth, or a carry."""
Terms = tuple[tuple[Operand, tuple[int, ...]], ...]

_Node = TypeVar("_Node", bound=Node)
_MOST_FLATTENED = 8


class FormulaBuilder:
    """Builds simplified formulas over variables of these sizes.

    `spend` hears of work that the number of instances does not foretell.
    """

    def __init__(self, sizes: Sequence[int], spend: Callable[[int], None]) -> None:
        self.sizes = list(sizes)
        self.full = [(1 << size) - 1 if size > 2 else 2 * size - 1 for size in sizes]
        self.spend = spend
        self.comparisons: dict[Terms, set[tuple[int, int]]] = defaultdict(set)
        """The bounds that each sum has been held against."""
        self.definitions: dict[Node, Formula] = {}
        self._nodes: dict[tuple[Any, ...], Any] = {}

    def new_variable(self, size: int) -> int:
        self.sizes.append(size)
        self.full.append((1 << size) - 1)
        return len(self.sizes) - 1

    def node(self, kind: Callable[..., _Node], *parts: Any) -> _Node:
        key = kind, parts
        node: _Node | None = self._nodes.get(key)
        if node is None:
            node = self._nodes[key] = kind(*parts)
            node.negation = None
        return node

    def literal(self, variable: int, mask: int) -> Formula:
        return (variable, mask) if 0 < mask < self.full[variable] else bool(mask)

    def negate(self, formula: Formula) -> Formula:
        if isinstance(formula, tuple):
            return formula[0], formula[1] ^ self.full[formula[0]]
        return not formula if isinstance(formula, bool) else self.opposite(formula)

    def opposite(self, node: Node) -> Node:
        if node.negation is None:
            node.negation = self._negated(node)
            node.negation.negation = node
        return node.negation

    def _negated(self, node: Any) -> Node:
        if isinstance(node, Junction):
            literals = tuple(
                [(variable, mask ^ self.full[variable]) for variable, mask in node.literals]
            )
            nodes = tuple([self.opposite(child) for child in node.nodes])
            return self.node(Junction, not node.is_or, literals, nodes)
        if isinstance(node, Iff):
            return self.node(Iff, node.left, self.negate(node.right))
        if isinstance(node, Structure):
            parts = [getattr(node, part.name) for part in fields(node)[1:]]
            return self.node(type(node), not node.holds, *parts)
        if node.low == 0:
            return self.node(Within, node.terms, node.high + 1, node.total, node.total, True)
        if node.high == node.total:
            return self.node(Within, node.terms, 0, node.low - 1, node.total, True)
        return self.node(Within, node.terms, node.low, node.high, node.total, not node.inside)

    def join(self, is_or: bool, parts: Iterable[Formula]) -> Formula:
        """The `or`, or else the `and`, of the parts."""
        literals: list[Literal] = []
        nodes: list[Node] = []
        for part in parts:
            if isinstance(part, tuple):
                literals.append(part)
            elif isinstance(part, bool):
                if part is is_or:
                    return is_or
            elif (
                isinstance(part, Junction)
                and part.is_or is is_or
                and len(part.literals) + len(part.nodes) <= _MOST_FLATTENED
            ):
                literals += part.literals
                nodes += part.nodes
            else:
                nodes.append(part)
        if len(dict(literals)) < len(literals):
            merged = self.merge(is_or, literals)
            if merged is None:
                return is_or
            literals = merged
        if len(nodes) > 1:
            nodes = list(dict.fromkeys(nodes))
            several = not is_or and sum(isinstance(node, Within) for node in nodes) > 1
            if several and len(narrowed := self._narrow(nodes)) < len(nodes):
                return self.join(False, [*literals, *narrowed])
        if len(literals) + len(nodes) > 1:
            return self.node(Junction, is_or, tuple(literals), tuple(nodes))
        return literals[0] if literals else nodes[0] if nodes else not is_or

    def merge(self, is_or: bool, literals: Iterable[Literal]) -> list[Literal] | None:
        """One literal for each variable, or None if they decide the junction."""
        masks: dict[int, int] = {}
        for variable, mask in literals:
            earlier = masks.get(variable, mask)
            masks[variable] = mask = earlier | mask if is_or else earlier & mask
            if not 0 < mask < self.full[variable]:
                return None
        return list(masks.items())

    def _narrow(self, nodes: list[Node]) -> list[Formula]:
        """The conjuncts, with the bounds on one sum combined."""
        by_sum: dict[object, Formula] = {}
        for node in nodes:
            if not (isinstance(node, Within) and node.inside):
                by_sum[node] = node
            elif isinstance(other := by_sum.setdefault(node.terms, node), Within):
                low, high = max(node.low, other.low), min(node.high, other.high)
                if other is not node:
                    by_sum[node.terms] = low <= high and self.node(
                        Within, node.terms, low, high, node.total, True
                    )
        return list(by_sum.values())

    def iff(self, left: Formula, right: Formula) -> Formula:
        if isinstance(left, bool):
            return right if left else self.negate(right)
        if isinstance(right, bool):
            return left if right else self.negate(left)
        if isinstance(left, tuple) and isinstance(right, tuple) and left[0] == right[0]:
            return self.literal(left[0], left[1] ^ right[1] ^ self.full[left[0]])
        return left is right or self.node(Iff, left, right)

    def parity(self, parts: Sequence[Formula]) -> Formula:
        """Whether an odd number hold. Halving keeps a long `xor` shallow."""
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        return self.iff(self.parity(parts[:middle]), self.negate(self.parity(parts[middle:])))
