"""Reduced decision diagrams along one order, in which equal functions are one node."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Generator, Iterable
from typing import TypeVar

from kcompile.backends.race import WORK_PER_YIELD

_Result = TypeVar("_Result")
Steps = Generator[tuple[int, float], None, _Result]
"""It yields as an `Attempt` does."""

_LEVEL_SHIFT = 32
_Operands = tuple[int, ...]


def level_of(node: int) -> int:
    return node >> _LEVEL_SHIFT


class OrderedDiagrams:
    """A node has its level in its high bits, so nodes sort from the top down."""

    def __init__(self, levels: int) -> None:
        self.false = levels << _LEVEL_SHIFT
        self.true = self.false + 1
        self.children: dict[int, tuple[int, ...]] = {}
        """For each value in the domain of the node's variable."""
        self.work = 0
        self.done = 0.0
        self._nodes: dict[tuple[int, tuple[int, ...]], int] = {}
        self._combined: tuple[dict[_Operands, int], dict[_Operands, int]] = {}, {}

    def node(self, level: int, children: tuple[int, ...]) -> int:
        """The children lie below the level."""
        self.work += 1 + len(children) // 8
        if children.count(children[0]) == len(children):
            return children[0]
        node = self._nodes.setdefault((level, children), level << _LEVEL_SHIFT | len(self._nodes))
        self.children[node] = children
        return node

    def pause(self) -> Steps[None]:
        if self.work > WORK_PER_YIELD:
            work, self.work = self.work, 0
            yield work, self.done

    def combine(self, is_or: bool, operands: Iterable[int]) -> Steps[int]:
        """The `or`, or else the `and`. All are read at once, so no partial result can swell."""
        root = self._simplest(is_or, set(operands))
        if isinstance(root, int):
            return root
        known = self._combined[is_or]
        stack: list[tuple[_Operands, list[_Operands | int] | None]] = [(root, None)]
        while stack:
            nodes, branches = stack.pop()
            if branches is not None:
                children = [known[each] if isinstance(each, tuple) else each for each in branches]
                known[nodes] = self.node(level_of(nodes[0]), tuple(children))
            elif nodes not in known:
                branches = self._branches(is_or, nodes)
                stack.append((nodes, branches))
                stack += [(each, None) for each in branches if isinstance(each, tuple)]
                if self.work > WORK_PER_YIELD:
                    yield from self.pause()
        return known[root]

    def below(self, root: int) -> Steps[list[int]]:
        """The nodes at and below the root, from the bottom up."""
        found, pending = {root}, [root]
        while pending:
            fresh = set(self.children.get(pending.pop(), ())) - found
            found |= fresh
            pending += fresh
            self.work += 1
            yield from self.pause()
        return sorted(found - {self.false, self.true}, reverse=True)

    def _branches(self, is_or: bool, nodes: _Operands) -> list[_Operands | int]:
        """What is left to combine under each value of the top variable."""
        on_top = bisect_left(nodes, (level_of(nodes[0]) + 1) << _LEVEL_SHIFT)
        rest = nodes[on_top:]
        columns = list(zip(*map(self.children.__getitem__, nodes[:on_top]), strict=True))
        left = {column: self._simplest(is_or, {*column, *rest}) for column in set(columns)}
        self.work += 3 + len(left) * (1 + len(nodes) // 12) + len(columns) * on_top // 16
        return [left[column] for column in columns]

    def _simplest(self, is_or: bool, nodes: set[int]) -> _Operands | int:
        neutral, absorbing = (self.false, self.true) if is_or else (self.true, self.false)
        if absorbing in nodes:
            return absorbing
        nodes.discard(neutral)
        return tuple(sorted(nodes)) if len(nodes) > 1 else min(nodes, default=neutral)
