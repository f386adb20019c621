"""The rules as a hidden Markov chain: states that each stand for one letter, joined by arcs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.automata.moore import Moore, NotFiniteStateError
from kcompile_runtime.ir.symbols import Ints

Floats = NDArray[np.float64]
MAX_CHAIN_STATES = 1024
BLOCK = 6
"""The states whose sums share one pass over their sources, in the CPU's registers."""
_STATES_WORTH_POOLING = 32


class Scoring(NamedTuple):
    """Adds `sign` times a parameter to arcs. `entries` says which parameter, and is -1 for none.

    `entries` is by the class before and after an arc, by the first class, or by the last.
    """

    entries: Ints
    sign: int
    side: int = 0
    """For one axis: 0 if it is the first class, and 1 if the last."""


class Penalty(NamedTuple):
    """Takes a parameter off the words whose automaton's output has a `bit`."""

    bit: int
    entry: int


class Arcs(NamedTuple):
    """The arcs' log-weights less `shifts`, so that none is above 0, and their exponentials."""

    logs: Floats
    weights: Floats
    shifts: tuple[float, float, float]
    """Those of the arcs between states, into the first and out of the last; NaN if one is NaN."""


@dataclass(frozen=True, eq=False)
class Chain:
    """A valid word is one path. Its log-weight is the sum of its letters' scores and its arcs'.

    Matrices of arcs are `[width + 2, width]`, by source. The last two rows lead into the first
    state, and out of the last.
    """

    values: int
    pools: Ints | None
    """The letter of each value, unless the letters are the values themselves."""
    labels: Ints
    """Each state's letter."""
    allowed: NDArray[np.bool_]
    arcs: Ints
    """With the next two: arc `arcs[k]` gains `factors[k]` times the parameter `entries[k]`."""
    entries: Ints
    factors: Floats

    @property
    def states(self) -> int:
        return len(self.labels)

    @property
    def width(self) -> int:
        return int(self.allowed.shape[1])

    @cached_property
    def ranges(self) -> Ints:
        """For each block of states, where its sources start and stop, then its successors."""
        inner = self.allowed[: self.width]
        ends = []
        for matrix in (inner.T, inner):
            used = np.asarray(matrix.reshape(-1, BLOCK, self.width).any(1))
            ends += [used.argmax(1), (self.width - used[:, ::-1].argmax(1)) * used.any(1)]
        return np.stack(ends, 1)

    def weighed(self, parameters: Floats | None) -> Arcs:
        if parameters is None:
            return self._unscored
        scores = np.bincount(self.arcs, parameters[self.entries] * self.factors, self.allowed.size)
        logs = self._unscored.logs + scores.reshape(self.allowed.shape)
        tops = np.maximum.reduceat(logs.ravel(), self._part_starts).tolist()
        inner, first, last = (0.0 if top == -inf else top if top < inf else np.nan for top in tops)
        with np.errstate(over="ignore"):
            logs[:-2] -= inner
            logs[-2] -= first
            logs[-1] -= last
        return Arcs(logs, np.exp(logs), (inner, first, last))

    def parameter_gradient(self, flows: Floats, size: int) -> Floats:
        """From the gradient by the arcs' log-weights."""
        shares = np.bincount(self.entries, flows.take(self.arcs) * self.factors, size)
        return shares.astype(np.float64, copy=False)

    @cached_property
    def _unscored(self) -> Arcs:
        return Arcs(np.where(self.allowed, 0.0, -inf), self.allowed.astype(float), (0.0, 0.0, 0.0))

    @cached_property
    def _part_starts(self) -> Ints:
        return np.array([row * self.width for row in (0, self.width, self.width + 1)])


def make_chain(
    automaton: Moore,
    classes: Ints,
    scorings: Sequence[Scoring] = (),
    penalties: Sequence[Penalty] = (),
) -> Chain:
    """The chain of the words whose output is odd. `classes` has each value's class."""
    sizes = np.bincount(classes)
    successors = np.broadcast_to(automaton.successors, (len(automaton.outputs), len(sizes)))
    is_final = is_live = automaton.outputs % 2 == 1
    while not np.array_equal(more := is_live | is_live[successors].any(1), is_live):
        is_live = more
    # A state of the chain is a state of the automaton, with the letter that led to it.
    is_entered = np.zeros(successors.shape, bool)
    is_entered[successors, np.arange(len(sizes))] = is_live[successors]
    pooled, plain = is_entered.sum(), (is_entered @ sizes).sum()
    is_pooled = plain - pooled > _STATES_WORTH_POOLING or len(classes) - len(sizes) > 4 * plain
    if not 0 < (pooled if is_pooled else plain) <= MAX_CHAIN_STATES:
        raise NotFiniteStateError
    letters = np.arange(len(sizes)) if is_pooled else classes
    origins, labels = np.nonzero(is_entered[:, letters])
    kinds, states = letters[labels], len(labels)
    width = -(-states // BLOCK) * BLOCK
    allowed = np.zeros((width + 2, width), bool)
    allowed[:states, :states] = successors[origins][:, kinds] == origins
    allowed[width:, :states] = successors[0, kinds] == origins, is_final[origins]

    scored = [np.zeros((3, 0), np.int64)]

    def add(where: tuple[int | slice, slice], entries: Ints, sign: int) -> None:
        matrix = np.full(allowed.shape, -1)
        matrix[where] = entries
        arcs = np.flatnonzero(allowed & (matrix >= 0))
        scored.append(np.stack([arcs, matrix.ravel()[arcs], np.full(len(arcs), sign)]))

    every = slice(states)
    for entries, sign, side in scorings:
        if entries.ndim == 2:
            add((every, every), entries[np.ix_(kinds, kinds)], sign)
        else:
            add((width + side, every), entries[kinds], sign)
    for bit, entry in penalties:
        add((width + 1, every), np.where(automaton.outputs[origins] >> bit & 1, entry, -1), -1)
    arcs, entries, factors = np.concatenate(scored, 1)
    pools = classes if is_pooled else None
    return Chain(
        len(classes), pools, labels.copy(), allowed, arcs, entries, factors.astype(np.float64)
    )
