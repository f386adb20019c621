"""Elimination trees: every constraint's variables lie on one way down from the root."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from kcompile.backends.prepare.component import find, occurrences
from kcompile.support.budget import Budget, batch_checked

JUNCTION = -1
_MOST_BRANCHES = 8


class EliminationTree(NamedTuple):
    """Nodes in preorder, small subtrees first.

    A node is a variable with at most one child, or a `JUNCTION` of independent subtrees.
    """

    variables: list[int]
    children: list[list[int]]


def elimination_tree(
    order: Sequence[int], scopes: Sequence[Sequence[int]], budget: Budget | None = None
) -> EliminationTree:
    """The tree in which, of two variables that share a scope, the earlier in `order` is above."""
    count = len(order)
    below: list[list[int]] = [[] for _ in range(count)]
    weights = [1] * count
    leaders = list(range(count))
    last_seen = [-1] * len(scopes)
    scopes_of = occurrences(batch_checked(scopes, budget), count)
    for variable in batch_checked(reversed(order), budget):
        for index in scopes_of[variable]:
            if last_seen[index] >= 0:
                top = find(leaders, last_seen[index])
                if top != variable:
                    leaders[top] = variable
                    below[variable].append(top)
                    weights[variable] += weights[top]
            last_seen[index] = variable

    tree = EliminationTree([], [])
    roots = [variable for variable in order if leaders[variable] == variable]
    pending = [(-1, sorted(roots, key=weights.__getitem__))]
    while pending:
        if budget:
            budget.check()
        parent, tops = pending.pop()
        node = len(tree.variables)
        if parent >= 0:
            tree.children[parent].append(node)
        tree.children.append([])
        if len(tops) == 1:
            tree.variables.append(tops[0])
            if below[tops[0]]:
                pending.append((node, sorted(below[tops[0]], key=weights.__getitem__)))
        else:
            # Nested junctions let states that differ in a few subtrees share the others' product.
            tree.variables.append(JUNCTION)
            share = max(1, math.ceil(len(tops) / _MOST_BRANCHES))
            starts = reversed(range(0, len(tops), share))
            pending.extend((node, tops[start : start + share]) for start in starts)
    return tree
