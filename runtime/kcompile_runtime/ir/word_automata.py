"""The automaton of a regular expression, which a MATCHES term holds as its value."""

from __future__ import annotations

from typing import NamedTuple


class WordAutomaton(NamedTuple):
    """A minimal deterministic automaton that starts in state 0, and has a move for every value.

    Values that it never tells apart share a class: the value at position k of the array's domain
    leads from state s to `moves[s][classes[k]]`. A bool has false at 0 and true at 1.
    """

    classes: tuple[int, ...]
    moves: tuple[tuple[int, ...], ...]
    accepting: tuple[bool, ...]

    def is_well_formed(self, values: int) -> bool:
        states, width = range(len(self.moves)), len(self.moves[0])
        return (
            len(self.classes) == values
            and len(self.accepting) == len(states)
            and all(type(each) is int and 0 <= each < width for each in self.classes)
            and all(len(row) == width for row in self.moves)
            and all(type(state) is int and state in states for row in self.moves for state in row)
        )

    def layers(self, length: int) -> list[list[tuple[int, ...]]]:
        """The least automaton for words of this length, as each position's `moves`.

        Each position numbers its states from 0. After the last, 1 accepts and 0 rejects.
        """
        reached = [[0]]
        for _ in range(length):
            reached.append(sorted({to for state in reached[-1] for to in self.moves[state]}))
        numbers = {state: int(self.accepting[state]) for state in reached.pop()}
        layers = []
        for states in reversed(reached):
            rows = {state: tuple([numbers[to] for to in self.moves[state]]) for state in states}
            distinct = {row: at for at, row in enumerate(dict.fromkeys(rows.values()))}
            numbers = {state: distinct[row] for state, row in rows.items()}
            layers.append(list(distinct))
        return layers[::-1]
