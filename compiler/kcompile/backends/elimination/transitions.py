"""Where each of a variable's values leads, from each state of the elimination."""

from __future__ import annotations

from itertools import groupby

from kcompile.backends.elimination.states import StateLayout, Target
from kcompile.support.bit_masks import MANY_VALUES, bits, blocks
from kcompile.support.budget import checked

Moves = list[tuple[int, int]]
"""Masks of values, each with the bits that it sets in the next state."""

Requirements = list[tuple[int, Target]]
"""Masks of values, each with what it requires of a later variable."""

_FEW_REQUIREMENTS = 8


class Transitions(dict[int, Moves]):
    """One variable's moves for each content of its run, worked out when first asked for."""

    def __init__(self, layout: StateLayout, variable: int) -> None:
        self.work = 0
        self._layout = layout
        self._check = layout.budget.check
        self._base = layout.offsets[layout.position[variable] + 1]
        self.size = layout.component.sizes[variable]
        self._is_large = self.size > MANY_VALUES
        self._value_width = layout.value_widths[variable]
        self._domain = self._possible = layout.component.domains[variable]
        self._tails = list(layout.tails.get(variable, ()))
        self._fields = layout.fields.get(variable, [])
        self._read: dict[tuple[int, int], tuple[int, Requirements]] = {}
        domain = self._domain
        openings = checked(layout.openings.get(variable, ()), layout.budget)
        requirements = [(domain & ~mask, target) for mask, target in openings]
        for reified, step in self._fields:
            if not step:
                possible, more = reified.moves(0, 1, domain)
                self._possible &= possible
                requirements += more
                self.work += 6
        self.opened: dict[int, int] = {}
        """The bits that values set whatever the state, for the constraints that start here."""
        self._opening_values = self._spread(requirements, self._possible, self.opened)
        self._classes: Moves = []

    def detach_openings(self) -> None:
        """Leave `opened` out of the moves."""
        self.opened, self._opening_values = {}, 0

    def __missing__(self, run: int) -> Moves:
        possible = self._possible & ~run if self._value_width else self._possible
        requirements = []
        if self._tails:
            required_tails = (run >> self._value_width) & ((1 << len(self._tails)) - 1)
            for index in bits(required_tails):
                mask, target = self._tails[index]
                requirements.append((~mask, target))
        for index, (reified, step) in enumerate(self._fields):
            if not step:
                continue
            # The field has the number of the automaton's state, or 0 once it is decided.
            number = (run >> reified.shifts[step]) & ((1 << reified.width) - 1)
            if number:
                read = self._read.get((index, number))
                if read is None:
                    self._check()
                    read = self._read[index, number] = reified.moves(step, number, self._domain)
                    self.work += 6
                possible &= read[0]
                requirements += read[1]
        self.work += 3 + len(self._fields) // 2
        by_masks = self._is_large and len(requirements) <= _FEW_REQUIREMENTS
        find_moves = self._by_masks if by_masks else self._by_values
        moves = self[run] = find_moves(possible, requirements)
        return moves

    def finish(self) -> None:
        for reified, step in self._fields:
            reified.forget(step)

    def _by_values(self, possible: int, requirements: Requirements) -> Moves:
        opening = possible & self._opening_values
        added = {value: self.opened[value] for value in bits(opening)} if opening else {}
        requiring = self._spread(requirements, possible, added) | self._opening_values
        masks = {0: possible & ~requiring} if possible & ~requiring else {}
        if self._is_large:
            # Hashing a wide pattern is slow, so it is done once for each run of alike values.
            for pattern, values in groupby(added, added.__getitem__):
                self._check()
                masks[pattern] = masks.get(pattern, 0) | sum(1 << value for value in values)
        else:
            for value, pattern in added.items():
                masks[pattern] = masks.get(pattern, 0) | (1 << value)
        self.work += len(added)
        return [(mask, pattern) for pattern, mask in masks.items()]

    def _by_masks(self, possible: int, requirements: Requirements) -> Moves:
        """Each requirement cuts the classes of alike values in two, however large they are."""
        self._classes = self._classes or self._by_values(self._possible, [])
        if possible.bit_count() < len(self._classes):
            return self._by_values(possible, requirements)
        patterns = [(mask, self._pattern(target)) for mask, target in requirements]
        moves = []
        for values, opened in self._classes:
            self._check()
            parts = [(values & possible, opened)]
            for mask, pattern in patterns:
                inside = [(part & mask, added | pattern) for part, added in parts]
                outside = [(part & ~mask, added) for part, added in parts]
                parts = [part for part in inside + outside if part[0]]
            moves += [part for part in parts if part[0]]
        self.work += len(self._classes) * (1 + len(requirements))
        return moves

    def _pattern(self, target: Target) -> int:
        variable, shift, pattern = target
        layout = self._layout
        run_start = layout.offsets[layout.position[variable]] - self._base
        return pattern << (run_start + shift)

    def _spread(self, requirements: Requirements, among: int, added: dict[int, int]) -> int:
        """Add each target's bits to the values in its mask, and give all those values."""
        requiring = 0
        by_block: dict[range, int] = {}
        are_few = len(requirements) <= _FEW_REQUIREMENTS
        for mask, target in requirements if are_few else checked(requirements, self._layout.budget):
            mask &= among
            if mask:
                requiring |= mask
                pattern = self._pattern(target)
                count = mask.bit_count()
                if count > MANY_VALUES:
                    for block in checked(blocks(mask), self._layout.budget):
                        by_block[block] = by_block.get(block, 0) | pattern
                        self.work += 1
                else:
                    for value in bits(mask) if count > 1 else (mask.bit_length() - 1,):
                        added[value] = added.get(value, 0) | pattern
                    self.work += count // 3
                self.work += 1
        for block, pattern in by_block.items():
            # A pattern may be millions of bits wide, so alike values share one integer.
            for earlier, values in groupby(block, added.get):
                self._check()
                added.update(dict.fromkeys(values, (earlier or 0) | pattern))
            self.work += len(block) // 4
        return requiring
