"""Takes common factors out of sums of products: ab + ac becomes a(b + c)."""

from __future__ import annotations

from heapq import heapify, heappop, heappush

from kcompile.circuits.builder import TRUE, Built, CircuitBuilder
from kcompile.circuits.flatten import flat_gates
from kcompile.support.budget import Budget, batch_checked

_DEEPEST_NESTING = 16


def factor(builder: CircuitBuilder, root: int, budget: Budget) -> Built:
    """Only products that nothing else reads are taken apart."""
    gates, parents = flat_gates(builder, root, budget)
    leaves, is_or = builder.leaves, builder.is_or
    result = CircuitBuilder(builder.sizes, budget)
    nodes: dict[int, int] = {}
    private: dict[int, list[int]] = {}
    for gate in batch_checked(gates, budget):
        children = gates[gate]
        if is_or[gate - leaves]:
            if private.keys().isdisjoint(children):
                nodes[gate] = result.disjoin(map(nodes.get, children, children))
                continue
            terms = [private.pop(child, []) or [nodes.get(child, child)] for child in children]
            nodes[gate] = _sum(result, terms, _DEEPEST_NESTING)
        elif parents[gate] == 1:
            private[gate] = list(map(nodes.get, children, children))
        else:
            nodes[gate] = result.conjoin(map(nodes.get, children, children))
    return result, nodes.get(root, root)


def _sum(result: CircuitBuilder, terms: list[list[int]], nesting: int) -> int:
    """The sum of the products, taking out first the factor that the most of them hold."""
    if not nesting or len(set().union(*terms)) == sum(map(len, terms)):
        return result.disjoin(map(result.conjoin, terms))
    holders: dict[int, list[int]] = {}
    for index, term in enumerate(terms):
        for node in term:
            if node != TRUE:  # What factoring folds to true can stand twice in a term.
                holders.setdefault(node, []).append(index)
    heap = [(-len(held), -node) for node, held in holders.items() if len(held) > 1]
    heapify(heap)
    left = dict(enumerate(terms))
    summands = []
    while heap:
        # Both are negated, as the heap gives its least entry first.
        minus_count, minus_node = heappop(heap)
        group = [index for index in holders[-minus_node] if index in left]
        if len(group) < 2:
            continue
        if len(group) < -minus_count:
            heappush(heap, (-len(group), minus_node))
            continue
        common = set(left[group[0]]).intersection(*[left[index] for index in group])
        rests = [[factor for factor in left[index] if factor not in common] for index in group]
        # The new product and sum cost edges too, unless they replace the old sum.
        saved = (len(group) - 1) * len(common) + sum(len(rest) == 1 for rest in rests)
        added = 1 if len(group) == len(terms) else 2
        if saved >= added:
            summands.append(result.conjoin([*common, _sum(result, rests, nesting - 1)]))
            for index in group:
                del left[index]
    return result.disjoin([*summands, *map(result.conjoin, left.values())])
