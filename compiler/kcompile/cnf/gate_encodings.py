"""Sums, paths and connectivity as conditions on gates.

The circuits of the back ends can be exponentially large for these, and grow with the square of a
count. Adders and distances keep the clauses near-linear for every sum and every graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, compress, pairwise

from kcompile.cnf.logic_gates import FALSE, TRUE, Bits, Gates, constant, folded

Conditions = list[list[int]]
"""Clauses that all hold exactly when the constraint does."""

_MOST_PAIRWISE = 10

# Up to so many nodes times edges, a path is written in the form that solvers find easier.
SPREAD_WHEN_STORED = 40_000
SPREAD_WHEN_CHECKING = 320_000


def at_most_one(gates: Gates, literals: Sequence[int]) -> Conditions:
    if len(literals) <= _MOST_PAIRWISE:
        return [[-one, -other] for one, other in combinations(literals, 2)]
    conditions, earlier = [], FALSE
    for previous, literal in pairwise(literals):
        earlier = gates.any((earlier, previous))
        conditions.append([-earlier, -literal])
    return conditions


def sum_within(
    gates: Gates,
    terms: Sequence[tuple[Sequence[int], Sequence[int]]],
    low: int,
    high: int,
) -> Conditions:
    """Each term has a literal and an entry for each value of its variable."""
    numbers = []
    for literals, table in terms:
        gates.check()
        least = min(table)
        low, high, most = low - least, high - least, max(table) - least
        bits = []
        for place in range(most.bit_length()):
            # A bit of the term is set if the variable has any value whose entry has it set.
            has_bit = [((entry - least) >> place) & 1 for entry in table]
            bits.append(gates.any(compress(literals, has_bit)))
        numbers.append((bits, most))
    if high < max(low, 0):
        return [[]]
    if high == 1 and all(most == 1 for _, most in numbers):
        counted = [bits[0] for bits, _ in numbers]
        return at_most_one(gates, counted) + ([counted] if low > 0 else [])

    def total(part: Sequence[tuple[Bits, int]]) -> tuple[Bits, int]:
        if len(part) == 1:
            return part[0]
        middle = len(part) // 2
        (left, left_most), (right, right_most) = total(part[:middle]), total(part[middle:])
        most = left_most + right_most
        return gates.add(left, right, most.bit_length()), most

    result, most = total(numbers)
    above = gates.at_most(constant(low), result) if low > 0 else TRUE
    below = gates.at_most(result, constant(high)) if high < most else TRUE
    return [[above], [below]]


def simple_path(
    gates: Gates,
    edges: Sequence[tuple[int, int]],
    used: Sequence[int],
    marked: Sequence[int],
    most_spread: int,
) -> Conditions:
    """Two marks, one used edge at each and none or two elsewhere, and no edge beyond reach."""
    neighbours = _neighbours(edges, used, len(marked))

    def two_of(literals: Sequence[int]) -> Conditions:
        if 2 <= len(literals) <= _MOST_PAIRWISE:
            # These propagate, and adders hardly do.
            no_three = [[-literal for literal in three] for three in combinations(literals, 3)]
            return no_three + list(map(list, combinations(literals, len(literals) - 1)))
        return sum_within(gates, [((-literal, literal), (0, 1)) for literal in literals], 2, 2)

    conditions = two_of(marked)
    unreached = _unreached(gates, neighbours, marked, (len(marked) - 1) // 2, most_spread)
    for mark, around, far in zip(marked, neighbours, unreached, strict=True):
        ends = [mark, *(edge for _, edge in around)]
        touched = gates.any(ends)
        conditions += [[-touched, *clause] for clause in [*two_of(ends), [-far]]]
    return conditions


def one_piece(
    gates: Gates,
    edges: Sequence[tuple[int, int]],
    used: Sequence[int],
    marked: Sequence[int],
    most_spread: int,
) -> Conditions:
    """Used edges lead from each mark to the first."""
    first, earlier = [], FALSE
    for mark in marked:
        first.append(gates.all((mark, -earlier)))
        earlier = gates.any((earlier, mark))
    neighbours = _neighbours(edges, used, len(marked))
    unreached = _unreached(gates, neighbours, first, len(marked) - 1, most_spread)
    return [[-mark, -far] for mark, far in zip(marked, unreached, strict=True)]


def _neighbours(
    edges: Sequence[tuple[int, int]], used: Sequence[int], nodes: int
) -> list[list[tuple[int, int]]]:
    """For each node, the other end and the literal of each of its edges."""
    neighbours: list[list[tuple[int, int]]] = [[] for _ in range(nodes)]
    for (one, other), edge in zip(edges, used, strict=True):
        neighbours[one].append((other, edge))
        neighbours[other].append((one, edge))
    return neighbours


def _unreached(
    gates: Gates,
    neighbours: Sequence[Sequence[tuple[int, int]]],
    marked: Sequence[int],
    longest: int,
    most_spread: int,
) -> list[int]:
    """For each node, whether used edges lead to no mark. No way needs over `longest` edges."""
    if len(marked) * sum(map(len, neighbours)) <= 2 * most_spread:
        return _unreached_by_rounds(gates, neighbours, marked, longest)
    return _unreached_by_distance(gates, neighbours, marked)


def _unreached_by_rounds(
    gates: Gates,
    neighbours: Sequence[Sequence[tuple[int, int]]],
    marked: Sequence[int],
    rounds: int,
) -> list[int]:
    """For each node, whether no way of up to so many used edges leads to a mark.

    This has nodes times edges gates, and solvers find it far easier than distances.
    """
    reached = list(marked)
    for _ in range(rounds):
        reached = [
            gates.any([here, *(gates.all((edge, reached[other])) for other, edge in around)])
            for here, around in zip(reached, neighbours, strict=True)
        ]
    return [-literal for literal in reached]


def _unreached_by_distance(
    gates: Gates,
    neighbours: Sequence[Sequence[tuple[int, int]]],
    marked: Sequence[int],
) -> list[int]:
    """For each node, whether no used edges lead from it to a mark.

    A node's distance is 0 at a mark, and else one more than its nearest neighbour's, but never
    more than all ones. These equations have exactly one solution, so the count is kept.
    """
    width = len(marked).bit_length()
    distances = [[gates.fresh() for _ in range(width)] for _ in marked]
    unreached = [gates.all(distance) for distance in distances]
    onward = [
        gates.add(distance, [-far], width)
        for distance, far in zip(distances, unreached, strict=True)
    ]
    for node, around in enumerate(neighbours):
        distance = distances[node]
        zero = [[-marked[node], -bit] for bit in distance]
        bounded = [[-edge, gates.at_most(distance, onward[other])] for other, edge in around]
        met = [gates.all((edge, gates.at_most(onward[other], distance))) for other, edge in around]
        gates.definitions += folded([*zero, *bounded, [marked[node], unreached[node], *met]])
    return unreached
