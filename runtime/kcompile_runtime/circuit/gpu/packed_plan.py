"""A plan packed into the one int32 array that the GPU kernel reads."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.circuit.plan import ZERO, Plan, Source

ARITY = 4
"""Every node is padded to this many terms, so that a thread issues all its loads at once."""
THREADS = 256
"""In a block. They read ahead, so as many empty node records follow the last."""


class Field(IntEnum):
    """The table's first entries."""

    COLUMNS = 0
    ROOT = 1
    FIRST_NODE = 2  # the slot of the first node record
    FORWARD_NODES = 3
    NODES = 4
    ADJOINTS = 5  # where a slot for each leaf starts
    VARIABLE_RECORDS = 6  # where they start
    SOURCE_STARTS = 7  # the first variable record of each source, and then their number


NODE_RECORDS = Field.SOURCE_STARTS + len(Source) + 1
"""Where they start. One has its terms' operands, and the range of its layer's records."""
LAYER_START, LAYER_END, NODE_RECORD = range(2 * ARITY, 2 * ARITY + 3)


class VariableField(IntEnum):
    """A group is the variables of one source and size. Bits are a logarithm to 2, rounded up."""

    COLUMN = 0
    LEAF = 1
    SIZE = 2
    SIZE_BITS = 3
    GROUP_END = 4
    GROUP_BITS = 5


def make_table(plan: Plan) -> NDArray[np.int32]:
    nodes = np.full((plan.backward.end - plan.forward.first + THREADS, NODE_RECORD), ZERO)
    for sweep in (plan.forward, plan.backward):
        first, arities = sweep.first - plan.forward.first, np.diff(sweep.starts)
        owners = first + np.repeat(np.arange(sweep.nodes), arities)
        positions = np.arange(len(owners)) - np.repeat(sweep.starts[:-1], arities)
        nodes[owners, 2 * positions], nodes[owners, 2 * positions + 1] = sweep.left, sweep.right
        for field, bounds in ((LAYER_START, sweep.layers[:-1]), (LAYER_END, sweep.layers[1:])):
            layers = np.repeat(first + bounds, np.diff(sweep.layers))
            nodes[first : first + sweep.nodes, field] = layers

    variables, counts = [np.zeros((0, len(VariableField)), np.int64)], np.zeros(len(Source), int)
    for run, columns, leaves in plan.groups():
        counts[run.source] += run.variables
        bits = [int(number - 1).bit_length() for number in (run.size, run.variables)]
        fields = (columns, leaves, run.size, bits[0], counts.sum(), bits[1])
        variables.append(np.stack(np.broadcast_arrays(*fields), 1))

    adjoints = NODE_RECORDS + nodes.size
    header = [plan.columns, plan.root, plan.forward.first, plan.forward.nodes]
    header += [len(nodes) - THREADS, adjoints, adjoints + len(plan.adjoints), 0]
    sections = [nodes.ravel(), plan.adjoints, np.concatenate(variables).ravel()]
    return np.concatenate([header, np.cumsum(counts), *sections]).astype(np.int32)
