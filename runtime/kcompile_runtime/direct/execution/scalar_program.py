"""A small plan as layers of operations on single numbers, which one launch can run.

With n nodes, a row's memory has each node's value, its slopes by its left and its right operand,
and how many instances attain it (n numbers each). The roots' and the nodes' adjoints follow.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kcompile_runtime.circuit.plan import ONE, ZERO, Sweep, schedule
from kcompile_runtime.direct.lowering.stages import Do, Stage, StagePlan
from kcompile_runtime.ir.symbols import Ints

ARITY = 4
"""The terms of an adjoint's sum."""
_MOST_NODES = 2**16
"""Beyond it a row is too much for one block of threads, and torch's launches are full enough."""


class ScalarProgram(NamedTuple):
    """The first nodes are the `constants`, and the next ones the blocks of inputs.

    `nodes` is `[3, computed nodes]`: the operation and its operands. A negative operation is part
    of a longer minimum or maximum, and hands on its count of ties. `sums` is `[2 x ARITY,
    adjoints]`, the factors of each term. `adjoints` has the place of each input's.
    """

    constants: list[float]
    nodes: Ints
    node_layers: Ints
    roots: Ints
    sums: Ints
    sum_layers: Ints
    adjoints: Ints


def is_small(plan: StagePlan) -> bool:
    nodes = sum(math.prod(stage.shape) * (len(stage.code) + 1) for stage in plan.stages)
    return plan.slots + nodes <= _MOST_NODES


def scalar_program(plan: StagePlan, blocks: Sequence[range], largest: float) -> ScalarProgram:
    """`blocks` has the inputs' slots, and `largest` is the minimum of nothing."""
    constants = [*plan.constants, largest, -largest]
    inputs = np.array([slot for block in blocks for slot in block], np.int64)
    first = len(constants) + len(inputs)
    node_of = np.zeros(plan.slots, np.int64)
    node_of[plan.constant_slots] = np.arange(len(plan.constants))
    node_of[inputs] = np.arange(len(constants), first)
    neutral = {Do.ADD: ZERO, Do.MIN: len(constants) - 2, Do.MAX: len(constants) - 1}
    nodes = _Nodes(first)
    for stage in plan.stages:
        outputs = np.asarray(stage.outputs, np.int64)
        targets, results = nodes.of_stage(stage, node_of)
        node_of[outputs] = neutral[stage.reduction]
        node_of[outputs[targets]] = results
    operations, left, right = np.concatenate(nodes.made, 1)
    forward, renamed = schedule(np.arange(first, nodes.end), left, right, first, nodes.end, None)
    operations = operations[np.argsort(renamed[first:])]
    roots = renamed[node_of[plan.roots]]
    backward, adjoints = _reverse(forward, roots, len(constants))
    table = np.stack([operations, forward.left, forward.right])
    sums = _padded(backward)
    return ScalarProgram(constants, table, forward.layers, roots, sums, backward.layers, adjoints)


class _Nodes:
    def __init__(self, first: int) -> None:
        self.end, self.made = first, [np.zeros((3, 0), np.int64)]

    def add(self, operation: Ints | int, left: Ints, right: Ints) -> Ints:
        fields = np.stack(np.broadcast_arrays(np.int64(operation), left, right))
        self.made.append(fields.reshape(3, -1))
        start, self.end = self.end, self.end + fields[0].size
        return np.arange(start, self.end).reshape(fields.shape[1:])

    def of_stage(self, stage: Stage, node_of: Ints) -> tuple[Ints, Ints]:
        """The targets that have an instance, and the node of each: its instances, in pairs."""
        registers = [node_of[leaf.index()] for leaf in stage.leaves]
        for operation, left, right in stage.code:
            registers.append(self.add(operation, registers[left], registers[right]))
        targets = np.broadcast_to(stage.target.index(), stage.shape).ravel()
        order = np.argsort(targets, kind="stable")
        targets, values = targets[order], np.broadcast_to(registers[-1], stage.shape).ravel()[order]
        while True:
            starts, stops = (np.searchsorted(targets, targets, side) for side in ("left", "right"))
            places = np.arange(len(targets))
            is_kept = (places - starts) % 2 == 0
            if is_kept.all():
                return targets, values
            pairs = np.flatnonzero(is_kept & (places + 1 < stops))
            is_last = (stops[pairs] - starts[pairs] == 2) | (stage.reduction is Do.ADD)
            operations = np.where(is_last, stage.reduction, -stage.reduction)
            values[pairs] = self.add(operations, values[pairs], values[pairs + 1])
            targets, values = targets[is_kept], values[is_kept]


def _reverse(forward: Sweep, roots: Ints, constants: int) -> tuple[Sweep, Ints]:
    """A node's adjoint is the sum over its readers of their adjoint x their slope by it."""
    count, owners = forward.end, np.arange(forward.first, forward.end)
    first = 4 * count + len(roots)
    read = np.concatenate([forward.left, forward.right, roots])
    homes = np.where(np.bincount(read, minlength=count), first + np.arange(count), ZERO)
    homes[:constants] = ZERO
    flows = np.concatenate([homes[owners], homes[owners], np.arange(4 * count, first)])
    slopes = np.concatenate([count + owners, 2 * count + owners, np.full_like(roots, ONE)])
    order = np.argsort(-read, kind="stable")[: np.count_nonzero(read >= constants)]
    terms = first + read[order], flows[order], slopes[order]
    backward, renamed = schedule(*terms, first, first + count, ARITY)
    return backward, renamed[homes[constants : forward.first]]


def _padded(sweep: Sweep) -> Ints:
    steps = np.arange(ARITY)[:, None]
    present = steps < np.diff(sweep.starts)
    terms = np.where(present, sweep.starts[:-1] + steps, 0)
    return np.concatenate(
        [np.where(present, side[terms], ZERO) for side in (sweep.left, sweep.right)]
    )
