"""Factors as one more output, which says the entry that each instance selects.

That output's scores are the table's entries, and a rule ties it to the indices. Its last value
stands for no entry, and scores 0. Since the other variables determine it, every query is as it
would be with the factor, and only log Z lacks the output's own normaliser.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.conditions import fact_of_codes
from kcompile_runtime.ir.length_terms import all_of, at_length, make
from kcompile_runtime.ir.program import Factor, Program, Rule
from kcompile_runtime.ir.static import MAX_INSTANCES, Scope, bind, evaluate
from kcompile_runtime.ir.symbols import Domain, Fact, Ints, Kind, Role, Variable
from kcompile_runtime.ir.terms import Op, Term
from kcompile_runtime.sequences.padded_terms import Padder


class _ByLength(NamedTuple):
    """An integer for each instance. It has an axis before that for each domain's length."""

    domains: tuple[str, ...]
    table: Tensor

    def for_rows(self, lengths: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """`[1 or rows, instances]`."""
        table = self.table.to(device)
        return (
            table[tuple([lengths[name] for name in self.domains])] if self.domains else table[None]
        )


class Entries:
    """One factor at fixed sizes. If it has instances, `add_to` declares its output."""

    def __init__(self, factor: Factor, sized: Program, padder: Padder) -> None:
        self.factor, self.name = factor, f"{factor.name}\nentry"
        self._program, self._padder = sized, padder
        self._binders, self._is_present = padder.hull(factor.binders)
        self._scope, _ = bind(self._binders, Scope(sized))
        self.instances = self._scope.shape[0]
        axes = [
            sized.domains[axis.name] if isinstance(axis, Domain) else axis for axis in factor.axes
        ]
        self.shape = tuple(2 if axis is None else axis.size or 0 for axis in axes)
        self._fixed: list[tuple[_ByLength, int]] = []
        self._observed: list[tuple[str, _ByLength, Tensor]] = []
        self._open: list[Term] = []
        """The indices that the circuit decides."""
        offsets = np.zeros(1, np.int64)
        for at, (axis, index) in enumerate(zip(axes, factor.indices, strict=True)):
            stride = math.prod(self.shape[at + 1 :])
            variable = sized.variables[index.value] if index.op is Op.VARIABLE else None
            if axis and not variable:
                self._fixed.append((self._positions([index]), stride))
                continue
            steps = stride * _places(variable, axis)
            if variable and variable.role is Role.GIVEN:
                elements = self._positions(list(index.args))
                self._observed.append((variable.name, elements, torch.from_numpy(steps)))
            else:
                self._open.append(index)
                self._require_room(len(offsets) * len(steps))
                offsets = np.add.outer(offsets, steps).ravel()
        self._offsets = torch.from_numpy(offsets)

    def add_to(self, program: Program) -> Program:
        names, facts = sorted(self._scope.codes), program.facts
        axes: tuple[Fact, ...] = ()
        places = []
        if names:
            codes = np.stack([self._scope.codes[name] for name in names], 1)
            axes = (fact_of_codes(self.name, names, codes),)
            facts = {**facts, self.name: axes[0]}
            bound = (make(Op.BOUND, value=name) for name in names)
            places.append(make(Op.ROW, *bound, value=self.name))
        values = Domain(self.name, range(len(self._offsets) + 1))
        output = Variable(self.name, Role.OUTPUT, Kind.CHOICE, axes, values)
        body = self._selection(make(Op.VARIABLE, *places, value=self.name))
        return replace(
            program,
            domains={**program.domains, self.name: values},
            facts=facts,
            variables={**program.variables, self.name: output},
            rules=(*program.rules, Rule(self.factor.name, body, None, self.factor.span)),
        )

    def scores(
        self, table: Tensor, givens: Mapping[str, Tensor], lengths: Mapping[str, Tensor]
    ) -> Tensor:
        """`[1 or rows, instances, values]`, from a table and givens of the padded sizes."""
        device = table.device
        starts = torch.zeros(1, self.instances, dtype=torch.int64, device=device)
        for positions, stride in self._fixed:
            starts = starts + stride * positions.for_rows(lengths, device)
        for name, elements, steps in self._observed:
            seen = givens[name][..., None].flatten(1)
            picked = seen.gather(1, elements.for_rows(lengths, device).expand(seen.shape[0], -1))
            starts = starts + steps.to(device)[picked]
        wanted = starts[..., None] + self._offsets.to(device)
        flat = table.flatten(1)
        if flat.shape[0] == 1:
            return pad(flat[0][wanted], (0, 1))
        found = flat.gather(1, wanted.flatten(1).expand(flat.shape[0], -1))
        return pad(found.unflatten(1, wanted.shape[1:]), (0, 1))

    def _require_room(self, for_each_instance: int) -> None:
        if (count := for_each_instance * max(self.instances, 1)) > MAX_INSTANCES:
            raise LimitError(
                f"the instances of the factor '{self.factor.name}' can select entries in "
                f"{count:,} ways, and the limit is {MAX_INSTANCES:,}",
                self.factor.span,
            )

    def _selection(self, entry: Term) -> Term:
        """The rule that each digit of the output is an index's value, unless it selects nothing."""
        padder, nothing = self._padder.under(self.factor.binders), len(self._offsets)
        selects = all_of([self._is_present, padder.formula(self.factor.condition)])
        is_entry = make(Op.LESS, entry, nothing)
        parts, stride = [make(Op.IFF, selects, is_entry)], nothing
        for index in self._open:
            binder, code = padder.values_of(index)
            domain = self._program.domains[binder.value[1]] if binder.op is Op.FOR_DOMAIN else None
            position = make(Op.POSITION, code, value=domain.name) if domain else code
            size = (domain.size or 0) if domain else 2
            stride //= size
            digit = make(Op.MODULO, make(Op.FLOOR_DIVIDE, entry, stride), size)
            has_digit = all_of([is_entry, make(Op.EQUAL, digit, position)])
            tie = make(Op.IMPLIES, has_digit, padder.formula(make(Op.EQUAL, index, code)))
            parts.append(make(Op.FORALL, binder, tie))
        return make(Op.FORALL, *self._binders, all_of(parts))

    def _positions(self, places: list[Term]) -> _ByLength:
        """The row-major position that POSITIONs and ROWs pick; any, where an instance is absent."""
        program = self._program
        domains = self._padder.measured(make(Op.ADD, *places))
        *lengths, _ = np.ix_(
            *(range((program.domains[name].size or 0) + 1) for name in domains), [0]
        )
        shape = (*(length.size for length in lengths), self.instances)
        self._require_room(math.prod(shape[:-1]))
        codes = {
            **self._scope.codes,
            **{f"len {name}": each for name, each in zip(domains, lengths, strict=True)},
        }
        scope, flat = Scope(program, codes, shape), np.zeros(shape, np.int64)
        for place in places:
            args = list(place.args)
            for name in domains:
                args = [at_length(arg, name, make(Op.BOUND, value=f"len {name}")) for arg in args]
            found = [np.asarray(evaluate(arg, scope), np.int64) for arg in args]
            axis = (program.facts if place.op is Op.ROW else program.domains)[place.value]
            position = axis.find(*found) if isinstance(axis, Fact) else axis.positions(found[0])
            flat = flat * (axis.size or 0) + position.clip(min=0)
        return _ByLength(domains, torch.from_numpy(flat))


def _places(variable: Variable | None, axis: Domain | Fact | None) -> Ints:
    """Where each value of a variable, or of a formula, stands on a table's axis."""
    if not isinstance(axis, Domain):
        return np.arange(2)
    values = variable.domain.values if variable and variable.domain else (0, 1)
    return np.array([axis.position_by_value[value] for value in values or ()], np.int64)
