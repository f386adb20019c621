"""Automata whose states are rows of an array, so that all of a step's states move at once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from kcompile.support.native import Array

FAILS, HOLDS, UNDECIDED = range(3)

_Moves = tuple[int, list[tuple[int, bytes]]]


class BatchAutomaton(ABC):
    """An `Automaton` that reads variables of these `sizes`, from the state `first_state`."""

    most_states = 2**32

    def __init__(self, variables: list[int], sizes: Sequence[int], first_state: Array) -> None:
        self.variables = variables
        self.first_state = first_state
        self.start = first_state.tobytes()
        self._sizes = sizes
        self._step = -1
        self._moves: dict[bytes, _Moves] = {}
        self._reached = {self.start: None}

    @abstractmethod
    def advance(self, step: int, states: Array, value: int) -> tuple[Array, Array]:
        """Each state's outcome under the value, and its next state, which counts if `UNDECIDED`.

        It leaves `states` as they are. Nothing is undecided after the last step.
        """

    def read(self, step: int, state: bytes) -> _Moves:
        """The steps come in turn. The first call of each moves all that the one before reached."""
        if step != self._step:
            self._step, self._moves, self._reached = step, self._moves_of_reached(step), {}
        moves = self._moves[state]
        for _, following in moves[1]:
            self._reached[following] = None
        return moves

    def _moves_of_reached(self, step: int) -> dict[bytes, _Moves]:
        count = len(self._reached)
        states = np.frombuffer(b"".join(self._reached), self.first_state.dtype).reshape(count, -1)
        holding = [0] * count
        onward: list[list[tuple[int, bytes]]] = [[] for _ in range(count)]
        for value in range(self._sizes[step]):
            outcomes, following = self.advance(step, states, value)
            rows, width = following.tobytes(), following.nbytes // count
            for row, outcome in enumerate(outcomes.tolist()):
                if outcome == HOLDS:
                    holding[row] |= 1 << value
                elif outcome == UNDECIDED:
                    onward[row].append((1 << value, rows[row * width : (row + 1) * width]))
        return dict(zip(self._reached, zip(holding, onward, strict=True), strict=True))
