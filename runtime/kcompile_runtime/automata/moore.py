"""Deterministic automata whose last state gives a number, and the operations that combine them.

A word is a sequence of value classes. A *track* stands for a bound position: it marks exactly one
letter of the word. So a formula with free positions is an automaton too, as in Büchi's theorem.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from kcompile_runtime.ir.symbols import Ints

MAX_STATES = 4096
MAX_CELLS = 2**22
"""Of any table that is built on the way."""

_MAX_WORK = 2**27

State = TypeVar("State", bound=Hashable)


class NotFiniteStateError(Exception):
    """The rules have no small automaton that this package can find. Users never see it."""


class Counter(NamedTuple):
    """Counts up to `limit` and stays there, or counts modulo `limit` if it `wraps`."""

    limit: int
    wraps: bool = False

    def reading(self, counts: Ints) -> Ints:
        if self.wraps:
            return counts % self.limit
        if counts.min(initial=0) < 0:
            raise NotFiniteStateError
        return np.minimum(counts, self.limit)


@dataclass(frozen=True, eq=False)
class Moore:
    """`successors[state, class, *marks]` is the next state. State 0 is the first.

    There is an axis of marks for each of the sorted `tracks`. The class axis has length 1 if the
    class does not matter.
    """

    successors: Ints
    outputs: Ints
    tracks: tuple[str, ...] = ()

    def on_tracks(self, tracks: tuple[str, ...]) -> Ints:
        """`successors` with an axis of length 1 for each of these tracks that it ignores."""
        marks = [2 if track in self.tracks else 1 for track in tracks]
        return self.successors.reshape(*self.successors.shape[:2], *marks)

    def reached(self, word: Ints) -> Ints:
        """The states in which a word can end, if -1 stands for any class. There is no track."""
        states = np.zeros(1, np.int64)
        for letter in word.tolist():
            following = self.successors[states]
            states = np.unique(
                following if letter < 0 else following[:, letter % following.shape[1]]
            )
        return states

    def mapped(self, function: Callable[[Ints], Ints]) -> Moore:
        return minimal(replace(self, outputs=function(self.outputs)))


def constant(output: int) -> Moore:
    return Moore(np.zeros((1, 1), np.int64), np.array([output], np.int64))


def explored(
    first: State,
    following: Callable[[State], Iterable[State]],
    output: Callable[[State], int],
    classes: int,
    tracks: tuple[str, ...] = (),
    state_size: int = 1,
) -> Moore:
    """The automaton of all that `first` leads to. `following` goes through the letters in order."""
    states, numbers, rows = [first], {first: 0}, []
    for state in states:
        row = []
        for successor in following(state):
            if successor not in numbers:
                numbers[successor] = len(states)
                states.append(successor)
            row.append(numbers[successor])
        rows.append(row)
        _check_size(len(states), len(row))
        if len(states) * len(row) * state_size > _MAX_WORK:
            raise NotFiniteStateError
    successors = np.array(rows, np.int64).reshape(len(states), classes, *[2] * len(tracks))
    return minimal(Moore(successors, np.array(list(map(output, states)), np.int64), tracks))


def product(left: Moore, right: Moore, combine: Callable[[Ints, Ints], Ints]) -> Moore:
    """Runs both, and combines their outputs."""
    tracks = tuple(sorted({*left.tracks, *right.tracks}))
    ours, theirs, width = left.on_tracks(tracks), right.on_tracks(tracks), len(right.outputs)
    frontier = pairs = np.zeros(1, np.int64)
    while len(frontier):
        reached = ours[frontier // width] * width + theirs[frontier % width]
        frontier = np.setdiff1d(reached, pairs)
        pairs = np.union1d(pairs, frontier)
        _check_size(len(pairs), reached[0].size)
    first, second = np.divmod(pairs, width)
    successors = np.searchsorted(pairs, ours[first] * width + theirs[second])
    return minimal(Moore(successors, combine(left.outputs[first], right.outputs[second]), tracks))


def summed(term: Moore, track: str, counter: Counter) -> Moore:
    """The sum of the term over every position that `track` can mark.

    A state has the unmarked run's state, the total of the marked runs whose output is settled,
    and how many of the others are in each state.
    """
    tracks = tuple(sorted({*term.tracks, track}))
    table = np.moveaxis(term.on_tracks(tracks), 2 + tracks.index(track), 0)
    others = tuple(name for name in tracks if name != track)
    outputs = counter.reading(term.outputs)
    blocks = _equivalence(Moore(table[0], outputs, others))
    members = np.unique(blocks, return_index=True)[1]
    unmarked, marked = (table[mark].reshape(len(blocks), -1) for mark in (0, -1))
    started, continued, outputs = blocks[marked], blocks[unmarked[members]], outputs[members]
    is_settled = (continued == np.arange(len(members))[:, None]).all(1)
    letters = np.arange(unmarked.shape[1])
    _check_size(len(members), len(letters))

    def following(state: bytes) -> list[bytes]:
        vector = np.frombuffer(state, np.int64)
        run, total, counts = vector[0], vector[1], vector[2:]
        after = np.zeros((len(letters), len(vector)), np.int64)
        after[letters, 2 + started[run]] = 1
        for pending in np.flatnonzero(counts):
            after[letters, 2 + continued[pending]] += counts[pending]
        after[:, 1] = total + after[:, 2:] @ (outputs * is_settled)
        after[:, 2:] *= ~is_settled
        after = counter.reading(after)
        after[:, 0] = unmarked[run]
        full = after[:, 1] == counter.limit
        after[full, 0] = after[full, 2:] = 0
        return [row.tobytes() for row in after]

    def output(state: bytes) -> int:
        vector = np.frombuffer(state, np.int64)
        return int(counter.reading(vector[1] + vector[2:] @ outputs))

    size = 2 + len(members)
    return explored(bytes(8 * size), following, output, table.shape[2], others, size)


def window(table: Ints, offsets: list[int], track: str) -> Moore:
    """The entry that the classes at these ascending offsets from the mark select.

    The first offset is 0. If the word ends too soon, the output is 0.
    """
    classes = table.shape[0]
    # From the last letter back: `targets` has the state that each choice of classes leads to.
    outputs, targets = np.unique(table.ravel(), return_inverse=True)
    targets += 1
    _check_size(len(outputs), classes)
    rows = [np.repeat(np.arange(len(outputs) + 1)[:, None], classes, 1)]
    count = len(outputs) + 1
    for offset in range(offsets[-1], 0, -1):
        if offset not in offsets:
            targets = targets.repeat(classes)
        numbers, distinct = _distinct_rows(targets.reshape(-1, classes))
        rows.append(distinct)
        targets, count = numbers + count, count + len(distinct)
        _check_size(count, classes)
    successors = np.stack([np.concatenate(rows)] * 2, -1)
    successors[0, :, 1] = targets
    all_outputs = np.zeros(count, np.int64)
    all_outputs[1 : len(outputs) + 1] = outputs
    return minimal(Moore(successors, all_outputs, (track,)))


def minimal(automaton: Moore) -> Moore:
    blocks = _equivalence(automaton)
    members = np.unique(blocks, return_index=True)[1]
    successors = blocks[automaton.successors[members]]
    return Moore(successors, automaton.outputs[members], automaton.tracks)


def _equivalence(automaton: Moore) -> Ints:
    """Equal numbers for states that no word tells apart, and 0 for the first state."""
    successors = automaton.successors.reshape(len(automaton.outputs), -1)
    blocks, distinct = _distinct_rows(automaton.outputs[:, None])
    while True:
        finer, rows = _distinct_rows(np.column_stack([blocks, blocks[successors]]))
        if len(rows) == len(distinct):
            return blocks
        blocks, distinct = finer, rows


def _distinct_rows(matrix: Ints) -> tuple[Ints, Ints]:
    """A number for each row, in order of first appearance, and the row of each number."""
    known: dict[bytes, int] = {}
    numbers = np.array([known.setdefault(row.tobytes(), len(known)) for row in matrix], np.int64)
    return numbers, matrix[np.unique(numbers, return_index=True)[1]]


def _check_size(states: int, letters: int) -> None:
    if states > MAX_STATES or states * letters > MAX_CELLS:
        raise NotFiniteStateError
