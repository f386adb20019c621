"""What the variables above a tree node still ask of those below, as the bits of one integer.

Each variable owns a run of bits, and the runs follow the tree's preorder. A run holds:
- a bit for each value, set if the value is ruled out, and then a spare bit;
- a bit for each tail of a clause that starts at the variable, set if the tail must hold;
- a field for each sum or path that reads the variable, holding its automaton's state.
A node's state starts at its own run, so states stay short however large the tree is.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from kcompile.backends.builder import MANY_VALUES, bits, blocks
from kcompile.backends.component import Component
from kcompile.backends.readers import Reader, reader_of
from kcompile.backends.sums import IS_EITHER, IS_FALSE, IS_TRUE
from kcompile.backends.tree import JUNCTION, Tree
from kcompile.backends.work import checked
from kcompile.budget import Budget
from kcompile.cnf.model import Clause

Target = tuple[int, int, int]
"""(variable, shift, pattern): bits to set in a variable's run."""

Moves = list[tuple[int, int]]
"""Masks of values, each with the bits that it sets in the next state."""

_LOOKAHEAD_NODES = 64


class Machine:
    """A reader joined with its constraint's result. Each step numbers its states from 1."""

    def __init__(self, reader: Reader, result: int | None, position: list[int]) -> None:
        self.reader = reader
        self.result = result
        self.variables = reader.variables
        self.result_step = -1
        if result is not None:
            self.variables = sorted([*reader.variables, result], key=position.__getitem__)
            self.result_step = self.variables.index(result)
        self.width = min(32, reader.most_states.bit_length() + (result is not None))
        self.shifts: list[int] = []
        self._numbers: dict[int, dict[tuple[bool | None, Any], int]] = {}
        self._states: dict[int, list[tuple[bool | None, Any]]] = {}
        self._target(0, True if result is None else None, reader.start)

    def moves(self, step: int, number: int, domain: int) -> tuple[int, list[tuple[int, Target]]]:
        """The values that remain possible, and what some of them ask of later variables."""
        wanted, state = self._states[step][number - 1]
        if step == self.result_step:
            return IS_EITHER, [
                (IS_FALSE, self._target(step + 1, False, state)),
                (IS_TRUE, self._target(step + 1, True, state)),
            ]
        holding, onward = self.reader.read(step - (0 <= self.result_step < step), state)
        undecided = 0
        moves = []
        for mask, following in onward:
            undecided |= mask
            if mask & domain:
                moves.append((mask, self._target(step + 1, wanted, following)))
        if wanted:
            return holding | undecided, moves
        if wanted is None and self.result is not None:
            moves.append((holding, (self.result, 0, IS_FALSE)))
            moves.append((domain & ~holding & ~undecided, (self.result, 0, IS_TRUE)))
            return domain, moves
        return domain & ~holding, moves

    def forget(self, step: int) -> None:
        self._numbers.pop(step, None)
        self._states.pop(step, None)

    def _target(self, step: int, wanted: bool | None, state: Any) -> Target:
        numbers = self._numbers.setdefault(step, {})
        number = numbers.get((wanted, state))
        if number is None:
            number = numbers[wanted, state] = len(numbers) + 1
            self._states.setdefault(step, []).append((wanted, state))
        return self.variables[step], self.shifts[step] if step else 0, number


class Layout:
    """Where each constraint's bits lie."""

    def __init__(self, component: Component, tree: Tree, budget: Budget) -> None:
        self.component = component
        self.tree = tree
        self.position = [0] * len(component.sizes)
        for node, variable in enumerate(tree.variables):
            if variable != JUNCTION:
                self.position[variable] = node
        self.widths = [size + 1 for size in component.sizes]
        self.openings: dict[int, list[tuple[int, Target]]] = {}
        """By first variable, each clause's mask and what it asks if that literal is false."""
        self.tails: dict[int, dict[tuple[int, Target], int]] = {}
        """The same for the later parts of clauses, each with its bit."""
        self.fields: dict[int, list[tuple[Machine, int]]] = {}
        for constraint in checked(component.constraints, budget):
            if isinstance(constraint, Clause):
                self._add_clause(constraint)
        for constraint in checked(component.constraints, budget):
            if not isinstance(constraint, Clause):
                reader = reader_of(constraint, component.domains, self.position)
                self._add_machine(Machine(reader, constraint.result, self.position))
        widths = [0 if each == JUNCTION else self.widths[each] for each in tree.variables]
        self.offsets = [0, *accumulate(widths)]

    def lookahead(self, first_node: int) -> tuple[int, int, int]:
        """Masks over the next few runs: their domains, all their values, and their spare bits.

        Adding the second to the values still possible carries into each spare bit, unless that
        variable has no value left.
        """
        domains = values = spares = 0
        last_node = min(first_node + _LOOKAHEAD_NODES, len(self.tree.variables))
        for node in range(first_node, last_node):
            variable = self.tree.variables[node]
            if variable != JUNCTION:
                shift = self.offsets[node] - self.offsets[first_node]
                size = self.component.sizes[variable]
                domains |= self.component.domains[variable] << shift
                values |= (1 << size) - 1 << shift
                spares |= 1 << size << shift
        return domains, values, spares

    def _add_clause(self, clause: Clause) -> None:
        position = self.position
        first, *middle, last = sorted(clause.literals, key=lambda literal: position[literal[0]])
        target = (last[0], 0, self.component.domains[last[0]] & ~last[1])
        for variable, mask in reversed(middle):
            tails = self.tails.setdefault(variable, {})
            shift = tails.setdefault((mask, target), self.widths[variable])
            if shift == self.widths[variable]:
                self.widths[variable] += 1
            target = (variable, shift, 1)
        self.openings.setdefault(first[0], []).append((first[1], target))

    def _add_machine(self, machine: Machine) -> None:
        for step, variable in enumerate(machine.variables):
            machine.shifts.append(self.widths[variable])
            self.fields.setdefault(variable, []).append((machine, step))
            if step:
                self.widths[variable] += machine.width


class Step(dict[int, Moves]):
    """One variable's moves for each content of its run, worked out when first asked for."""

    def __init__(self, layout: Layout, variable: int) -> None:
        self.work = 0
        self._layout = layout
        self._base = layout.offsets[layout.position[variable] + 1]
        self._size = layout.component.sizes[variable]
        self._domain = layout.component.domains[variable]
        self._tails = list(layout.tails.get(variable, ()))
        self._fields = layout.fields.get(variable, [])
        self._read: dict[tuple[int, int], tuple[int, list[tuple[int, Target]]]] = {}
        self._opened: dict[int, int] = {}
        openings = [(~mask, target) for mask, target in layout.openings.get(variable, ())]
        self._opening_values = self._spread(openings, self._domain, self._opened)

    def __missing__(self, run: int) -> Moves:
        possible = self._domain & ~run
        asks = []
        if self._tails:
            for index in bits(run >> self._size + 1 & (1 << len(self._tails)) - 1):
                mask, target = self._tails[index]
                asks.append((~mask, target))
        for index, (machine, step) in enumerate(self._fields):
            number = run >> machine.shifts[step] & (1 << machine.width) - 1 if step else 1
            if number:
                read = self._read.get((index, number))
                if read is None:
                    read = self._read[index, number] = machine.moves(step, number, self._domain)
                    self.work += 6
                possible &= read[0]
                asks += read[1]
        added = {value: self._opened[value] for value in bits(possible & self._opening_values)}
        asking = self._spread(asks, possible, added) | self._opening_values
        masks = {0: possible & ~asking} if possible & ~asking else {}
        for value, pattern in added.items():
            masks[pattern] = masks.get(pattern, 0) | 1 << value
        self.work += 3 + len(added) + len(self._fields) // 2
        moves = self[run] = [(mask, pattern) for pattern, mask in masks.items()]
        return moves

    def finish(self) -> None:
        for machine, step in self._fields:
            machine.forget(step)

    def _spread(self, asks: Iterable[tuple[int, Target]], among: int, added: dict[int, int]) -> int:
        """Add each target's bits to the values in its mask, and give all those values."""
        offsets, position = self._layout.offsets, self._layout.position
        asking = 0
        by_block: dict[range, int] = {}
        for mask, (variable, shift, pattern) in asks:
            mask &= among
            if mask:
                asking |= mask
                pattern <<= offsets[position[variable]] + shift - self._base
                if mask.bit_count() > MANY_VALUES:
                    for block in blocks(mask):
                        by_block[block] = by_block.get(block, 0) | pattern
                        self.work += 1
                else:
                    for value in bits(mask):
                        added[value] = added.get(value, 0) | pattern
                self.work += 1
        for block, pattern in by_block.items():
            for value in block:
                added[value] = added.get(value, 0) | pattern
            self.work += len(block) // 4
        return asking
