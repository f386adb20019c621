"""A circuit and its derivative as straight-line sums of products over numbered slots."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.ir.gate_graph import Circuit
from kcompile_runtime.ir.symbols import Ints

ZERO, ONE, SEED, FIRST_LEAF = range(4)
"""The fixed slots. SEED holds 1 / root, which makes the adjoints derivatives of log root."""

_MOST_INLINED_READERS = 2


class Source(IntEnum):
    """Where a variable's weights come from."""

    BOOL = 0  # one column of predictions
    CHOICE = 1  # a column of predictions for each value
    INDICATOR = 2  # one column that is always a logit: a soft rule's weight
    OBSERVED = 3  # one column with the position of a given's value


class Run(NamedTuple):
    """Neighbouring variables that are alike."""

    source: Source
    size: int
    variables: int

    @property
    def width(self) -> int:
        """Columns for each variable."""
        return self.size if self.source is Source.CHOICE else 1


class Group(NamedTuple):
    """Variables that are alike, with each one's first column and first leaf."""

    run: Run
    columns: Ints
    leaves: Ints


@dataclass(frozen=True, eq=False)
class Sweep:
    """Slot `first + n` is the sum of `left[t] * right[t]` over `starts[n] <= t < starts[n + 1]`.

    Nodes `layers[k]` to `layers[k + 1]` read only earlier layers, and are sorted by their terms'
    number, which is never 0.
    """

    first: int
    starts: Ints
    left: Ints
    right: Ints
    layers: Ints

    @property
    def nodes(self) -> int:
        return len(self.starts) - 1

    @property
    def end(self) -> int:
        return self.first + self.nodes


@dataclass(frozen=True, eq=False)
class Plan:
    """`forward` fills the `root` slot, and `backward` the slot `adjoints[l]` of each leaf.

    A given needs no derivative, so its leaves' adjoints are ZERO.
    """

    runs: tuple[Run, ...]
    forward: Sweep
    root: int
    backward: Sweep
    adjoints: Ints

    @property
    def columns(self) -> int:
        return sum(run.variables * run.width for run in self.runs)

    def groups(self) -> list[Group]:
        """The variables of each source and size, in the order of the sources."""
        counts = [run.variables for run in self.runs]
        kinds = np.array([(run.source, run.size, run.width) for run in self.runs], np.int64)
        sources, sizes, widths = np.repeat(kinds.reshape(-1, 3), counts, 0).T
        columns, leaves = np.cumsum(widths) - widths, np.cumsum(sizes) - sizes
        groups = []
        for source, size in sorted({(run.source, run.size) for run in self.runs}):
            members = (sources == source) & (sizes == size)
            groups.append(
                Group(Run(source, size, members.sum()), columns[members], leaves[members])
            )
        return groups


def make_plan(circuit: Circuit, runs: tuple[Run, ...], arity: int | None = None) -> Plan:
    """With an `arity`, no node has more terms than that."""
    first = FIRST_LEAF + circuit.leaves
    readers = np.bincount(circuit.children, minlength=circuit.leaves + len(circuit.is_or))
    gates = (circuit.is_or, circuit.starts, circuit.children)
    is_or, starts, children = (np.array(array, np.int64) for array in gates)
    owners, left, right, root = _fuse(is_or, starts, children, readers, first)
    forward, renamed = schedule(owners, left, right, first, max(root + 1, first), arity)
    predicted = np.repeat(
        np.array([run.source is not Source.OBSERVED for run in runs], bool),
        [run.variables * run.size for run in runs],
    )
    backward, adjoints = _differentiate(forward, int(renamed[root]), predicted, arity)
    return Plan(runs, forward, int(renamed[root]), backward, adjoints)


@jit
def _fuse(
    is_or: Ints, starts: Ints, children: Ints, readers: Ints, first: int
) -> tuple[Ints, Ints, Ints, int]:
    """The terms (owner, left, right) that the root needs, in order, and the root's slot."""
    leaves = first - FIRST_LEAF
    slots = np.arange(FIRST_LEAF, FIRST_LEAF + len(readers))
    product = np.full(len(readers), -1)
    owners, left, right = np.empty_like(children), np.empty_like(children), np.empty_like(children)
    queue = np.empty(2 * len(children) + 1, np.int64)
    terms, slot = 0, first
    for gate in range(len(is_or)):
        start, stop = starts[gate], starts[gate + 1]
        if is_or[gate] and stop - start > 1:
            for edge in range(start, stop):
                child = children[edge]
                owners[terms], left[terms], right[terms] = slot, slots[child], ONE
                if product[child] >= 0 and readers[child] <= _MOST_INLINED_READERS:
                    left[terms], right[terms] = left[product[child]], right[product[child]]
                terms += 1
            slots[leaves + gate] = slot
            slot += 1
            continue
        # Pairing from a queue gives a balanced tree, and so few layers.
        queue[0] = ZERO if is_or[gate] else ONE
        head, tail = 0, stop - start
        for edge in range(start, stop):
            queue[edge - start] = slots[children[edge]]
        while tail - head > 1:
            owners[terms], left[terms], right[terms] = slot, queue[head], queue[head + 1]
            queue[tail], product[leaves + gate] = slot, terms
            head, tail, terms, slot = head + 2, tail + 1, terms + 1, slot + 1
        slots[leaves + gate] = queue[head]
    needed = np.zeros(slot, np.int64)
    needed[slots[-1]] = 1
    kept = terms
    for term in range(terms - 1, -1, -1):
        if needed[owners[term]]:
            needed[left[term]] = needed[right[term]] = 1
            kept -= 1
            owners[kept], left[kept], right[kept] = owners[term], left[term], right[term]
    return owners[kept:terms], left[kept:terms], right[kept:terms], slots[-1]


@jit
def _fill_levels(owners: Ints, left: Ints, right: Ints, levels: Ints) -> None:
    for term in range(len(owners)):
        deepest = max(levels[left[term]], levels[right[term]])
        levels[owners[term]] = max(levels[owners[term]], deepest + 1)


def _split_sums(
    owners: Ints, left: Ints, right: Ints, end: int, arity: int
) -> tuple[Ints, Ints, Ints, int]:
    """Give long sums' terms to partial sums in new slots, until none has more than `arity`."""
    while True:
        places = np.arange(len(owners))
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        counts = np.diff(starts, append=len(owners))
        is_long = np.repeat(counts > arity, counts)
        if not is_long.any():
            return owners, left, right, end
        opens_partial = is_long & ((places - np.repeat(starts, counts)) % arity == 0)
        partials = end + np.arange(opens_partial.sum())
        # The terms that add up an owner's partial sums follow all of those.
        last_terms = np.repeat(starts + counts - 1, counts)[opens_partial]
        order = np.argsort(np.concatenate([places, last_terms]), kind="stable")
        new_owners = np.where(is_long, end + np.cumsum(opens_partial) - 1, owners)
        owners = np.concatenate([new_owners, owners[opens_partial]])[order]
        left = np.concatenate([left, partials])[order]
        right = np.concatenate([right, np.full_like(partials, ONE)])[order]
        end += len(partials)


def schedule(
    owners: Ints, left: Ints, right: Ints, first: int, end: int, arity: int | None
) -> tuple[Sweep, Ints]:
    """Sort terms, given in dependency order, into layers. Also gives each slot's new number."""
    if arity is not None:
        owners, left, right, end = _split_sums(owners, left, right, end, arity)
    levels = np.zeros(end, np.int64)
    _fill_levels(owners, left, right, levels)
    arities = np.bincount(owners, minlength=end)
    nodes = np.flatnonzero(arities)
    nodes = nodes[np.lexsort((arities[nodes], levels[nodes]))]
    renamed = np.arange(end)
    renamed[nodes] = first + np.arange(len(nodes))
    order = np.argsort(renamed[owners], kind="stable")
    starts = np.concatenate([[0], np.cumsum(arities[nodes])])
    layers = np.cumsum(np.bincount(levels[nodes], minlength=1))
    return Sweep(first, starts, renamed[left[order]], renamed[right[order]], layers), renamed


def _differentiate(
    forward: Sweep, root: int, wanted: NDArray[np.bool_], arity: int | None
) -> tuple[Sweep, Ints]:
    """A slot's adjoint is the sum, over the terms that read it, of owner's adjoint x partner."""
    end = forward.end
    owners = forward.first + np.repeat(np.arange(forward.nodes), np.diff(forward.starts))
    read = np.concatenate([forward.left, forward.right])
    # Wanted leaves start above every level, so the slots that end up there depend on one.
    levels = np.zeros(end, np.int64)
    levels[FIRST_LEAF : forward.first] = wanted * end
    _fill_levels(owners, forward.left, forward.right, levels)
    order = np.argsort(-read, kind="stable")
    order = order[levels[read[order]] >= end]
    read, owners = read[order], np.tile(owners, 2)[order]
    partners = np.concatenate([forward.right, forward.left])[order]

    # Slot s has its adjoint in slot end + s, unless that would only be a copy.
    uses = np.bincount(read, minlength=end)
    homes = np.concatenate([np.arange(end), np.where(uses, end + np.arange(end), ZERO)])
    homes[end + root] = SEED
    copies = (uses[read] == 1) & (partners == ONE)
    homes[end + read[copies]] = end + owners[copies]
    while not np.array_equal(homes[homes], homes):
        homes = homes[homes]
    kept = ~copies
    terms = end + read[kept], homes[end + owners[kept]], partners[kept]
    backward, renamed = schedule(*terms, end, 2 * end, arity)
    return backward, renamed[homes[end + FIRST_LEAF : end + forward.first]]
