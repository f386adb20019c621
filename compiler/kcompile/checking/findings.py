"""Gathers what is worth telling the author of some rules."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kcompile.checking.free_hidden import Idle, idle_rules
from kcompile.checking.linear_rules import LinearTheory, with_inequalities
from kcompile.checking.questions import Questions
from kcompile.cnf.encode import Encoding, encode
from kcompile.cnf.gate_encodings import SPREAD_WHEN_CHECKING
from kcompile.cnf.plain_clauses import to_clauses
from kcompile.grounding.grounder import ground
from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.symbols import Kind, Role
from kcompile_runtime.ir.variable_table import VariableTable

Value = bool | int | str


class Futile(NamedTuple):
    """A soft rule of whose `instances` the hard rules decide some, so that they weigh nothing."""

    rule: Rule
    instances: int
    always_broken: int
    always_held: int


@dataclass
class Findings:
    """`satisfiable` is None if the rules cannot be ground, or if a hard one is `unchecked`.

    `unfinished` has what the budget cut.
    """

    satisfiable: bool | None = None
    conflict: list[Rule] = field(default_factory=list)
    impossible: dict[str, list[Value]] = field(default_factory=dict)
    unmentioned: list[str] = field(default_factory=list)
    redundant: dict[Rule, list[Rule]] = field(default_factory=dict)
    futile: list[Futile] = field(default_factory=list)
    idle: list[Idle] = field(default_factory=list)
    all_false: bool = False
    unchecked: list[Rule] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)


def examine(program: Program, budget: Budget) -> Findings:
    """Raises `LimitError` only if the budget ends before it is known whether the rules conflict."""
    if not program.sized:
        return Findings(unmentioned=_unmentioned(program, None))
    logic, conditions = with_inequalities(program, budget)
    encoding = encode(ground(logic, budget), budget)
    compiled = Compiled(program, (), encoding.indicator_rules, None, conditions)
    clauses = to_clauses(encoding, budget, SPREAD_WHEN_CHECKING)
    budget.stage = "looking for a conflict"
    questions = Questions(clauses, budget, LinearTheory(compiled, budget) if conditions else None)
    try:
        conflict = [program.rules[index] for index in questions.conflict()]
    except LimitError as error:
        raise LimitError(error.cause, error.span, "raise --timeout or --max-memory") from None
    findings = Findings(not conflict, conflict, unmentioned=_unmentioned(program, encoding))
    if not conflict:
        findings.unchecked = compiled.left_out
        if any(rule.weight is None for rule in findings.unchecked):
            findings.satisfiable = None
        _reason(compiled, questions, findings, budget)
        # This needs circuits, which rules that are worth checking may not have.
        share = Budget(budget.seconds / 10, budget.max_bytes)
        try:
            findings.idle.extend(idle_rules(Compiled(program), share, each_alone=True))
        except LimitError:
            findings.unfinished.append("free hidden variables")
    return findings


def _unmentioned(program: Program, encoding: Encoding | None) -> list[str]:
    """Whole outputs by their names, and else their elements."""
    mentioned = frozenset().union(*(rule.variables for rule in program.rules))
    numeric = frozenset().union(
        *(rule.variables for rule in program.rules if program.is_numeric(rule))
    )
    names, first = [], 0
    for variable in program.with_role(Role.OUTPUT):
        if variable.name not in mentioned:
            names.append(variable.name)
        elif encoding and variable.name not in numeric:
            elements = enumerate(variable.element_names(), first)
            names += [name for element, name in elements if element not in encoding.mentioned]
        if encoding and variable.kind is not Kind.REAL:
            first += variable.elements
    return names


def _reason(compiled: Compiled, questions: Questions, findings: Findings, budget: Budget) -> None:
    program, columns = compiled.program, compiled.table
    leaves = np.delete(columns.leaf_literals, _leaves_of_conditions(compiled))
    questions.watch(leaves)
    # Of two rules that say the same, the later is the one to go.
    work = {
        "values that never occur": (questions.can_occur, leaves.tolist()),
        "redundant rules": (questions.is_needed, questions.rules[::-1]),
    }
    findings.unfinished = ["the all-false prediction", *work]
    try:
        for patient in (False, True):
            for topic, (question, subjects) in work.items():
                budget.stage = f"looking for {topic}"
                subjects[:] = questions.ask(question, subjects, patient)
                if not subjects and topic in findings.unfinished:
                    findings.unfinished.remove(topic)
            if not patient:
                findings.all_false = _all_false_suffices(compiled, columns, questions)
                del findings.unfinished[0]
    except LimitError:
        pass
    _add_impossible(compiled, np.isin(leaves, questions.impossible).tolist(), findings)
    with_clauses = set(questions.rules)
    unchecked = set(findings.unchecked)
    for index, rule in enumerate(program.rules):
        if index in questions.redundant:
            findings.redundant[rule] = [
                program.rules[cause] for cause in questions.redundant[index]
            ]
        elif index not in with_clauses and rule.weight is None and rule not in unchecked:
            findings.redundant[rule] = []


def _leaves_of_conditions(compiled: Compiled) -> slice:
    stop = int(compiled.sizes.sum()) - 2 * len(compiled.indicator_rules)
    return slice(stop - 2 * sum(len(condition.codes) for condition in compiled.conditions), stop)


def _all_false_suffices(compiled: Compiled, columns: VariableTable, questions: Questions) -> bool:
    """Whether every rule holds once the bool outputs are false, whatever the others are."""
    program = compiled.program
    outputs = sum(variable.elements for variable in program.discrete(Role.OUTPUT))
    bools = columns.literals(np.where(columns.one_hot[:outputs], -1, 0))
    soft = len(compiled.indicator_rules)
    held = columns.literals(np.repeat([-1, 1], [len(columns.sizes) - soft, soft]))
    if not bools or not (questions.rules or held) or compiled.left_out:
        return False
    if len(bools) + soft == len(columns.sizes):
        return questions.solve(questions.rules, bools + held)
    return questions.always_hold(bools, held)


def _add_impossible(compiled: Compiled, flags: list[bool], findings: Findings) -> None:
    """`flags` says of each leaf, but those of conditions, whether it never occurs."""
    program, never = compiled.program, iter(flags)
    for variable in program.discrete(Role.OUTPUT) + program.discrete(Role.GIVEN):
        values = (variable.domain and variable.domain.values) or (False, True)
        for name in variable.element_names():
            if missing := [value for value in values if next(never)]:
                findings.impossible[name] = list[Value](missing)
    instances: dict[int, list[tuple[bool, bool]]] = defaultdict(list)
    for rule in compiled.indicator_rules.tolist():
        instances[rule].append((next(never), next(never)))
    for index, rule in enumerate(program.rules):
        if rule.weight is not None and rule not in findings.unchecked:
            held, broken = (sum(pair[side] for pair in instances[index]) for side in (0, 1))
            if broken or held == len(instances[index]):
                findings.futile.append(Futile(rule, len(instances[index]), broken, held))
