"""Takes common factors out of sums of products: ab + ac becomes a(b + c)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kcompile.circuits.draft import Draft, add_child, finished, new_gate, redraft
from kcompile.circuits.gate_table import AND, OR
from kcompile.circuits.measures import parent_counts, root_of
from kcompile.support.budget import Budget
from kcompile.support.native import STEPS_PER_CALL, Array, kernel, subroutine
from kcompile_runtime.ir.gate_graph import Circuit

_ROOM_PER_EDGE = 3


class _Holders(NamedTuple):
    """For the sum in hand, a linked list of the products that hold each factor."""

    is_free: Array
    """By node: a product that nothing else reads, and that no factor has been taken from."""
    counts: Array
    heads: Array
    links: Array
    """By the edge from a product to a factor: the next such edge, plus 1."""
    products: Array
    factors: Array
    tally: Array


def factor(circuit: Circuit, budget: Budget) -> Circuit:
    """Only products that nothing else reads are taken apart."""
    root = root_of(circuit)
    draft = redraft(circuit, budget, _ROOM_PER_EDGE * circuit.edges)
    nodes, edges = len(draft.is_or), len(draft.children)
    lengths = nodes, nodes, nodes, edges, edges, nodes, nodes
    holders = _Holders(*[np.zeros(length, np.int32) for length in lengths])
    is_private = parent_counts(circuit)[circuit.leaves :] == 1
    holders.is_free[circuit.leaves : root + 1] = is_private & ~circuit.is_or
    node = circuit.leaves
    while node < draft.used[0]:
        node = _factor_sums(budget, draft, holders, node)
    if node == root + 1:
        return circuit
    del holders
    return finished(draft, circuit.sizes, root, budget)


@kernel
def _factor_sums(draft: Draft, holders: _Holders, node: int) -> int:
    """From this node on. The inner sums are new gates, and so get their turn later."""
    is_or, starts, stops, children, used = draft
    is_free, counts, heads, links, products, factors, _ = holders
    steps = 0
    while node < used[0] and steps < STEPS_PER_CALL:
        steps += 1
        if is_or[node]:
            found = most = 0
            for product in children[starts[node] : stops[node]]:
                if is_free[product]:
                    for edge in range(starts[product], stops[product]):
                        child = children[edge]
                        if counts[child]:
                            most = max(most, counts[child] + 1)
                        else:
                            factors[found], heads[child] = child, 0
                            found += 1
                        counts[child] += 1
                        links[edge], heads[child], products[edge] = heads[child], edge + 1, product
                        steps += 1
            if most:
                _factor_sum(draft, holders, node, found, most)
            for child in factors[:found]:
                counts[child] = 0
        node += 1
    return node


@subroutine
def _factor_sum(draft: Draft, holders: _Holders, node: int, found: int, least: int) -> None:
    """Take out first the factors that the most products hold."""
    _, starts, stops, children, used = draft
    is_free, counts = holders.is_free, holders.counts
    first_new, terms = used[0], stops[node] - starts[node]
    while least > 1:
        for child in holders.factors[:found]:
            if counts[child] >= least:
                counts[child] = _take_out(draft, holders, child, least, terms)
        least = least * 3 // 4
    stop = starts[node]
    for child in children[starts[node] : stops[node]]:
        if is_free[child] < 0:
            is_free[child] = 1
        else:
            children[stop] = child
            stop += 1
    # Each factor has made a sum, and then a product.
    for product in range(first_new + 1, used[0], 2):
        children[stop] = product
        stop += 1
    stops[node] = stop


@subroutine
def _take_out(draft: Draft, holders: _Holders, shared: int, least: int, terms: int) -> int:
    """If `least` products still hold the factor, and it pays. Gives how many are left to try."""
    _, starts, stops, children, used = draft
    is_free, _, heads, links, products, _, tally = holders
    # The group is listed where the new sum's children would lie.
    start = stop = used[1]
    link = heads[shared]
    while link and stop < len(children):
        if is_free[products[link - 1]] > 0:
            children[stop] = products[link - 1]
            stop += 1
        link = links[link - 1]
    group = children[start:stop]
    if len(group) < least:
        return len(group)
    for product in group:
        for child in children[starts[product] : stops[product]]:
            tally[child] += 1
    first = children[starts[group[0]] : stops[group[0]]]
    common = 0
    for child in first:
        common += tally[child] == len(group)
    saved = (len(group) - 1) * common
    for product in group:
        saved += stops[product] - starts[product] == common + 1
    # The new product and sum cost edges too, unless they replace the old sum.
    pays = saved >= (1 if len(group) == terms else 2) and stop + common < len(children)
    if pays:
        inner = new_gate(draft, OR)
        for product in group:
            add_child(draft, inner, product)
        outer = new_gate(draft, AND)
        for child in first:
            if tally[child] == len(group):
                add_child(draft, outer, child)
        add_child(draft, outer, inner)
        for product in group:
            is_free[product] = -1
            kept = starts[product]
            for child in children[starts[product] : stops[product]]:
                if tally[child] < len(group):
                    children[kept] = child
                    kept += 1
            stops[product] = kept
        for child in children[starts[outer] : stops[outer]]:
            tally[child] = 0
    for product in group:
        for child in children[starts[product] : stops[product]]:
            tally[child] = 0
    return 0
