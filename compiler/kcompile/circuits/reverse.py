"""Turns the upper part of a circuit round, so that it is computed from the root down.

Each product has a *main* factor, its deepest, and following these gives ways down from the root.
For any cut across all the ways, the root is the sum of each node on the cut times the ways to it.
A sum then has an edge for each way into a node, not out of it, and needs none if there is just one.

Two ways to a node exclude each other, since they do so together with the node, which can be true
and shares no variable with them.
"""

from __future__ import annotations

from kcompile.circuits.builder import TRUE, Built, CircuitBuilder
from kcompile.support.budget import Budget, batch_checked

# Less is not worth the time of building the circuit again.
_LEAST_SAVING = 0.02
# A product with the node's ways, and the root's edge to it.
_EDGES_ON_THE_CUT = 3


def reverse(builder: CircuitBuilder, root: int, budget: Budget) -> Built:
    """Cuts where it saves the most edges."""
    leaves, is_or, children = builder.leaves, builder.is_or, builder.children
    if root < leaves:
        return builder, root
    heights = builder.heights(root)
    gates = sorted(builder.reachable(root), key=heights.__getitem__, reverse=True)
    upper = gates[: _best_cut(builder, gates, heights, budget)]
    if not upper:
        return builder, root
    # The gates below the cut stay as they are, so the new ones join them in the same builder.
    ways = {root: [TRUE]}
    for gate in batch_checked(upper, budget):
        if gate in ways:
            above, below = builder.disjoin(ways.pop(gate)), children[gate - leaves]
            if not is_or[gate - leaves]:
                main = max(below, key=heights.__getitem__)
                above = builder.conjoin([above if factor == main else factor for factor in below])
                below = (main,)
            for child in below:
                ways.setdefault(child, []).append(above)
    return builder, builder.disjoin(
        builder.product(builder.disjoin(above), node)
        for node, above in batch_checked(ways.items(), budget)
    )


def _best_cut(builder: CircuitBuilder, gates: list[int], heights: list[int], budget: Budget) -> int:
    """How many of the gates, which are listed from the root down, are best reversed."""
    leaves, is_or, children = builder.leaves, builder.is_or, builder.children
    ways_in = [0] * len(heights)
    ways_in[gates[0]] = 1
    stays = bytearray(len(heights))
    best = cut = saved = edges = 0
    for count, gate in enumerate(batch_checked(gates, budget), 1):
        below = children[gate - leaves]
        edges += len(below)
        if stays[gate]:
            for child in below:
                stays[child] = True
            saved -= len(below) if ways_in[gate] else 0
        if not ways_in[gate]:
            continue
        saved += _EDGES_ON_THE_CUT
        if is_or[gate - leaves]:
            saved += len(below)
        else:
            main = max(below, key=heights.__getitem__)
            for child in below:
                if child != main:
                    stays[child] = True
            below = (main,)
        for child in below:
            ways = ways_in[child]
            ways_in[child] = ways + 1
            if ways == 0:
                saved -= _EDGES_ON_THE_CUT
            else:
                # The second way brings the sum of the ways, and with it an edge for the first.
                saved -= 2 if ways == 1 else 1
        if saved > best:
            best, cut = saved, count
    return cut if best > _LEAST_SAVING * edges else 0
