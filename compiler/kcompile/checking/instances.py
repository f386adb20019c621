"""A rule's ground instances, as text."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kcompile.grounding.ground_formulas import (
    Carry,
    Derived,
    Formula,
    Iff,
    IsConnected,
    IsPath,
    Junction,
    Operand,
    Spells,
    Structure,
    Terms,
    Within,
)
from kcompile.grounding.ground_sums import mask_of
from kcompile.grounding.grounder import Grounder
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget
from kcompile.support.memory import room_to_build
from kcompile_runtime.errors import InputError, UnsupportedError, did_you_mean, listing
from kcompile_runtime.ir.conditions import with_known_conditions
from kcompile_runtime.ir.ontology_facts import CALLS_PREFIX
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact, Variable
from kcompile_runtime.ir.terms import Op

# Shared parts are written out each time, so a formula's text can be exponentially long.
_LONGEST = 100_000


class Instance(NamedTuple):
    where: dict[str, int | str]
    formula: str


def ground_instances(program: Program, name: str, budget: Budget) -> list[Instance]:
    """Each instance of the rule's outermost `forall`, simplified as the compiler sees it."""
    names = [rule.name for rule in program.rules]
    if name not in names:
        hint = did_you_mean(name, names) or f"the rules are {listing(names)}"
        raise InputError(f"there is no rule '{name}'", hint=hint)
    rule = program.rules[names.index(name)]
    alone = Program(program.domains, program.facts, program.variables, (rule,))
    program, _ = with_known_conditions(alone, budget.ground_size, budget.check)
    rule = program.rules[0]
    if program.is_numeric(rule) or not program.sized:
        raise UnsupportedError(
            "a rule can be ground only if every domain has a size, "
            "and its reals all stand in comparisons of givens",
            rule.span,
        )
    with room_to_build():
        grounder = Grounder(program, budget)
        formulas, printer = grounder.instances(0), _Printer(grounder)
        scope = grounder.frames.outermost(rule)[1].scope
        columns = {bound: scope.spread(codes).tolist() for bound, codes in scope.codes.items()}
        for binder in rule.body.args[:-1] if rule.body.op is Op.FORALL else ():
            domains: Iterable[tuple[str, Domain]] = ()
            if binder.op is Op.FOR_DOMAIN:
                domains = [(binder.value[0], program.domains[binder.value[1]])]
            elif binder.op is Op.FOR_FACT:
                domains = zip(binder.value[0], program.facts[binder.value[1]].domains, strict=True)
            for bound, domain in domains:
                if domain.named:
                    columns[bound] = list(map(domain.label, columns[bound]))
        names = [bound.partition("'")[0] for bound in columns]
        names = [
            f"{name}{at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)
        ]
        instances = []
        for at, formula in enumerate(formulas):
            budget.check()
            where = {name: values[at] for name, values in zip(names, columns.values(), strict=True)}
            instances.append(Instance(where, printer.text(formula)))
        return instances


def quoted(value: int | str) -> str:
    """A value as a rule file writes it."""
    if isinstance(value, int) or value.isidentifier():
        return str(value).lower() if isinstance(value, bool) else str(value)
    return json.dumps(value, ensure_ascii=False)


def _labels(axis: Domain | Fact) -> list[str]:
    if isinstance(axis, Domain):
        return list(map(quoted, axis.values or ()))
    columns = list(map(_labels, axis.domains))
    return [", ".join(map(list.__getitem__, columns, row)) for row in axis.rows.tolist()]


class _Printer:
    def __init__(self, grounder: Grounder) -> None:
        self._facts = grounder.program.facts
        self._elements: dict[int, tuple[str, Variable]] = {}
        for name, first in grounder.first.items():
            variable = grounder.program.variables[name]
            for element, index in enumerate(product(*map(_labels, variable.axes)), first):
                self._elements[element] = f"{name}[{', '.join(index)}]" if index else name, variable

    def text(self, formula: Formula) -> str:
        pieces, length = [], 0
        for piece in self._formula(formula, bare=True):
            pieces.append(piece)
            if (length := length + len(piece)) > _LONGEST:
                return "".join(pieces) + " ..."
        return "".join(pieces)

    def _formula(self, formula: Formula, bare: bool = False) -> Iterator[str]:
        if isinstance(formula, bool | tuple):
            yield quoted(formula) if isinstance(formula, bool) else self._literal(*formula)
            return
        yield "" if bare else "("
        if isinstance(formula, Junction):
            word = " or " if formula.is_or else " and "
            yield from self._joined(word, formula.literals + formula.nodes)
        elif isinstance(formula, Iff):
            yield from self._joined(" <-> ", (formula.left, formula.right))
        elif isinstance(formula, Structure):
            yield "" if formula.holds else "not "
            yield from self._structure(formula)
        elif isinstance(formula, Within):
            yield from self._within(formula)
        yield "" if bare else ")"

    def _structure(self, formula: Structure) -> Iterator[str]:
        if isinstance(formula, IsPath | IsConnected):
            yield "path([" if isinstance(formula, IsPath) else "connected(["
            if formula.used is not None:
                yield from self._joined(", ", formula.used)
                yield "], ["
            yield from self._joined(", ", formula.marked)
            yield "])"
        elif isinstance(formula, Spells):
            yield f"matches([{', '.join(self._elements[each][0] for each in formula.variables)}])"
        elif isinstance(formula, Derived):
            name = formula.table.removeprefix(CALLS_PREFIX).rpartition(" ")[0]
            yield f"{name}({self._facts[formula.table].label(formula.row)})"

    def _joined(self, word: str, formulas: Sequence[Formula]) -> Iterator[str]:
        for at, formula in enumerate(formulas):
            yield word if at else ""
            yield from self._formula(formula)

    def _literal(self, element: int, mask: int) -> str:
        name, variable = self._elements[element]
        if not variable.domain or not variable.domain.values:
            return name if mask == 0b10 else f"not {name}"
        denied = 2 * mask.bit_count() > variable.choices
        positions = bits(mask ^ (1 << variable.choices) - 1 if denied else mask)
        values = [quoted(variable.domain.values[position]) for position in positions]
        if len(values) == 1:
            return f"{name} {'!=' if denied else '=='} {values[0]}"
        return f"{name} {'not in' if denied else 'in'} {{{', '.join(values)}}}"

    def _within(self, node: Within) -> Iterator[str]:
        shift = self._shift(node.terms)
        low, high = node.low - shift, node.high - shift
        between = 0 < node.low < node.high < node.total
        yield f"{'' if node.inside else 'not '}{low} <= " if between else ""
        yield from self._sum(node.terms)
        if low == high:
            yield f" {'==' if node.inside else '!='} {low}"
        else:
            yield f" >= {low}" if node.high == node.total else f" <= {high}"

    def _line(self, operand: Operand, table: Sequence[int]) -> tuple[int, int] | None:
        """The slope and intercept, if the table is a line over the operand's values."""
        domain = self._elements[operand][1].domain if isinstance(operand, int) else None
        if domain and domain.named:
            return None
        values = domain.codes(range(len(table))).tolist() if domain else range(len(table))
        slope = (table[1] - table[0]) // (values[1] - values[0])
        intercept = table[0] - slope * values[0]
        fits = all(
            slope * value + intercept == entry for value, entry in zip(values, table, strict=True)
        )
        return (slope, intercept) if fits else None

    def _shift(self, terms: Terms) -> int:
        """By how much the terms exceed their text."""
        return sum(line[1] for term in terms if (line := self._line(*term)))

    def _sum(self, terms: Terms) -> Iterator[str]:
        parts = [part for term in terms for part in self._summands(*term)]
        for at, (factor, text) in enumerate(parts):
            yield ((" + " if factor > 0 else " - ") if at else "" if factor > 0 else "-")
            yield "" if abs(factor) == 1 else f"{abs(factor)} * "
            yield from text

    def _summands(self, operand: Operand, table: Sequence[int]) -> list[tuple[int, Iterable[str]]]:
        if line := self._line(operand, table):
            return [(line[0], self._operand(operand))]
        masks = {entry: mask_of(map(entry.__eq__, table)) for entry in table if entry}
        if isinstance(operand, int):
            return [
                (amount, [f"({self._literal(operand, mask)})"]) for amount, mask in masks.items()
            ]
        name = "".join(self._operand(operand))
        return [(amount, [f"({name} in {set(bits(mask))})"]) for amount, mask in masks.items()]

    def _operand(self, operand: Operand) -> Iterator[str]:
        if isinstance(operand, int):
            yield self._elements[operand][0]
        elif isinstance(operand, Carry):
            yield "(("
            yield from self._sum(operand.terms)
            offset = operand.offset + self._shift(operand.terms)
            yield f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""
            yield f") {'%' if operand.is_remainder else '//'} {operand.divisor})"
        else:
            yield from self._formula(operand)
