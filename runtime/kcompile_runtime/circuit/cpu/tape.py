"""A plan packed into the one int32 array that the CPU kernel reads."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.circuit.jit import jit
from kcompile_runtime.circuit.plan import Plan, Sweep
from kcompile_runtime.ir.symbols import Ints


class Header(IntEnum):
    """The tape's first entries. Those from RUNS on give where a section starts."""

    COLUMNS = 0
    SLOTS = 1
    ROOT = 2
    RUNS = 3  # source, size and number of variables, for each run
    ADJOINTS = 4  # a slot for each leaf
    FORWARD = 5  # blocks: arity and number of nodes; then for each node its slot and its pairs
    BACKWARD = 6
    DESCENT = 7  # where each forward node stands on the tape and its arity, the root first
    END = 8


def make_tape(plan: Plan) -> NDArray[np.int32]:
    homes = _reuse_slots(plan)
    forward, places = _pack(plan.forward, homes)
    runs = np.array(plan.runs, np.int64).ravel()
    sections = [runs, homes[plan.adjoints], forward, _pack(plan.backward, homes)[0]]
    starts = np.cumsum([len(Header), *map(len, sections)])
    descent = np.stack([starts[2] + places, np.diff(plan.forward.starts)], 1)[::-1].ravel()
    header = [plan.columns, homes.max() + 1, plan.root, *starts, starts[-1] + len(descent)]
    return np.concatenate([header, *sections, descent]).astype(np.int32)


def _pack(sweep: Sweep, homes: Ints) -> tuple[Ints, Ints]:
    """The sweep as blocks of nodes with equal arity, and where each node stands in them."""
    arities, nodes = np.diff(sweep.starts), np.arange(sweep.nodes)
    opens_block = np.diff(arities, prepend=0) != 0
    places = nodes + 2 * (sweep.starts[:-1] + np.cumsum(opens_block))
    firsts = np.flatnonzero(opens_block)
    packed = np.empty(sweep.nodes + 2 * (len(sweep.left) + len(firsts)), np.int64)
    packed[places[firsts] - 2] = arities[firsts]
    packed[places[firsts] - 1] = np.diff(firsts, append=sweep.nodes)
    packed[places] = homes[sweep.first + nodes]
    pairs = np.repeat(places + 1 - 2 * sweep.starts[:-1], arities) + 2 * np.arange(len(sweep.left))
    packed[pairs], packed[pairs + 1] = homes[sweep.left], homes[sweep.right]
    return packed, places


def _reuse_slots(plan: Plan) -> Ints:
    """Where each slot is kept. Adjoints overwrite what is dead, which is also still in cache."""
    backward = plan.backward
    reads = np.bincount(np.concatenate([backward.left, backward.right]), minlength=backward.end)
    reads[: plan.forward.first] += 1
    reads[plan.adjoints] += 1
    homes = np.arange(backward.end)
    free = np.empty_like(homes)
    unread = np.flatnonzero(reads[: backward.first] == 0)
    free[: len(unread)] = unread
    _allocate(backward.starts, backward.left, backward.right, reads, homes, free, len(unread))
    return homes


@jit
def _allocate(
    starts: Ints, left: Ints, right: Ints, reads: Ints, homes: Ints, free: Ints, available: int
) -> None:
    first = fresh = len(homes) - (len(starts) - 1)
    for node in range(len(starts) - 1):
        for term in range(starts[node], starts[node + 1]):
            for slot in (left[term], right[term]):
                reads[slot] -= 1
                if not reads[slot]:
                    free[available] = homes[slot]
                    available += 1
        if available:
            available -= 1
            homes[first + node] = free[available]
        else:
            homes[first + node] = fresh
            fresh += 1
