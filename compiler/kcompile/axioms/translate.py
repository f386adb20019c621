"""Turning an ontology's axioms into a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from kcompile.axioms.axiom_types import Axiom, Constructor, Ontology
from kcompile.axioms.boolean_theory import Pair, Theory, Weakener, part_of_roles
from kcompile.axioms.completion import entailed_inclusions
from kcompile.axioms.normalize import normalize
from kcompile.support.read_log import ReadLog
from kcompile_runtime.errors import InputError, SourceError, Span
from kcompile_runtime.ir.program import Program, Rule
from kcompile_runtime.ir.symbols import Domain, Fact, Kind, Role, Variable
from kcompile_runtime.ir.terms import Op, Term
from kcompile_runtime.methods.ontology.forms import BOTTOM, TOP, Names, left_out_fact, short_name

_CONNECTIVES = {Constructor.AND: Op.AND, Constructor.OR: Op.OR, Constructor.NOT: Op.NOT}
_TEXT_LENGTH = 300


def translate(
    ontology: Ontology, part_of: bool, keep: Sequence[str] | None, log: ReadLog
) -> Program:
    axioms = _drop_obsolete(ontology)
    if not ontology.classes:
        raise SourceError(
            "the ontology has no classes",
            Span(ontology.file),
            "imports are not followed: merge them in first"
            if ontology.left_out["import"]
            else None,
        )
    columns = sorted(ontology.classes) if keep is None else _kept(ontology, keep)
    forms = normalize(ontology, axioms)
    entailed, empty = entailed_inclusions(forms, ontology.check)
    theory, left_out = Weakener(ontology).theory(axioms)
    plain = theory.is_a | set(entailed)
    wholes = part_of_roles(ontology, forms.roles)
    if part_of:
        theory, left_out = Weakener(ontology, wholes).theory(axioms)
    for left, right in entailed:
        theory.add(left, right)
    if part_of:
        left_out["disjointness that part_of crosses"] = theory.drop_crossed_disjointness(plain)
    has_rules = bool(theory.is_a or theory.disjoint or theory.others)
    hidden: list[str] = []
    if keep is not None:
        theory, hidden = theory.project(columns)

    builder = _ProgramBuilder(ontology, columns, hidden)
    rules = builder.rules(theory)
    facts = builder.facts + replace(forms, rows={**forms.rows, "empty": empty}).facts()
    if counts := left_out + ontology.left_out:
        facts.append(left_out_fact(counts))
    if not has_rules:
        log.no_rules = _no_rules(ontology, counts, not part_of and bool(wholes))
        log.doubt(builder.span, f"{log.no_rules.cause}; {log.no_rules.hint}")
    elif not rules:
        log.doubt(builder.span, "the ontology yields no rule among the kept classes")
    axes = [
        axis for variable in builder.variables for axis in variable.axes if isinstance(axis, Domain)
    ]
    return Program(
        {
            domain.name: domain
            for domain in axes + [domain for fact in facts for domain in fact.domains]
        },
        {fact.name: fact for fact in facts},
        {variable.name: variable for variable in builder.variables},
        tuple(rules),
    )


def _no_rules(ontology: Ontology, left_out: Counter[str], unused_parts: bool) -> SourceError:
    cause = "the ontology yields no rule"
    if left_out:
        kinds = ", ".join(f"{kind} ({count:,})" for kind, count in sorted(left_out.items()))
        cause += f", and these axioms are left out: {kinds}"
    if unused_parts:
        hint = "to make a part imply its whole, pass --part-of, or include it 'with part_of'"
    elif left_out["import"]:
        hint = "imports are not followed: merge them in first"
    else:
        hint = "rules come from subclass, equivalence and disjointness axioms"
    return SourceError(cause, Span(ontology.file), hint)


def _drop_obsolete(ontology: Ontology) -> list[Axiom]:
    """Remove the obsolete classes, and return the axioms that mention none."""
    retired = ontology.retired
    ontology.classes -= retired.keys()

    @cache
    def stale(concept: str) -> bool:
        expression = ontology.expressions.get(concept)
        return any(map(stale, expression.args)) if expression else concept in retired

    if not retired:
        return ontology.axioms
    ontology.ranges = {pair for pair in ontology.ranges if not stale(pair[1])}
    axioms = [
        axiom._replace(inclusions=pairs)
        for axiom in ontology.axioms
        if (
            pairs := tuple(
                pair for pair in axiom.inclusions if not (stale(pair[0]) or stale(pair[1]))
            )
        )
    ]
    ontology.left_out["obsolete term"] = len(retired)
    return axioms


def _kept(ontology: Ontology, keep: Sequence[str]) -> list[str]:
    span = Span(ontology.file)
    if isinstance(keep, str) or not len(keep):
        raise SourceError("keep takes a list of one or more class names", span)
    names = Names(sorted({*ontology.classes, *ontology.retired, *ontology.aliases}), "class")
    try:
        columns = [names.find(name) for name in keep]
    except InputError as error:
        raise SourceError(error.cause, span, error.hint) from None
    for name, times in Counter(columns).items():
        if times > 1:
            raise SourceError(f"'{name}' is to be kept {times} times", span)
        if name not in ontology.classes:
            successor = ontology.retired.get(name) or ontology.aliases.get(name)
            hint = f"the ontology gives '{successor}' in its place" if successor else None
            raise SourceError(f"'{name}' is obsolete, so it cannot be kept", span, hint)
    return columns


class _ProgramBuilder:
    """Makes the variables, facts and rules of a Boolean theory."""

    def __init__(self, ontology: Ontology, columns: list[str], hidden: list[str]) -> None:
        self.ontology = ontology
        self.span = Span(ontology.file)
        self.domain = Domain("Term", tuple(columns))
        self.variables = [Variable("term", Role.OUTPUT, Kind.BOOL, (self.domain,), bare=True)]
        if hidden:
            others = Domain("ontology other terms", tuple(hidden))
            self.variables.append(Variable("other term", Role.HIDDEN, Kind.BOOL, (others,)))
        self.facts: list[Fact] = []
        self._hidden = {name: at for at, name in enumerate(hidden)}
        self._terms = {TOP: Term(Op.TRUTH, value=True), BOTTOM: Term(Op.TRUTH, value=False)}
        self._texts = {TOP: "true", BOTTOM: "false"}

    def rules(self, theory: Theory) -> list[Rule]:
        a, b = (self._element(self.variables[0], Term(Op.BOUND, value=bound)) for bound in "ab")
        others = dict(theory.others)
        rules = []
        for name, pairs, body, text in (
            ("is_a", theory.is_a, Term(Op.IMPLIES, (a, b)), "term[a] -> term[b]"),
            ("disjoint", theory.disjoint, _not_both(a, b), "not (term[a] and term[b])"),
        ):
            shown = {pair for pair in pairs if self._hidden.keys().isdisjoint(pair)}
            for pair in pairs - shown:
                others[pair if name == "is_a" else (self.ontology.both(pair), BOTTOM)] = 0
            if shown:
                self._add_fact(name, shown)
                walk = Term(Op.FOR_FACT, value=(("a", "b"), name), span=self.span)
                text = f"forall (a, b) in {name}: {text}"
                rules.append(Rule(name, Term(Op.FORALL, (walk, body)), None, self.span, text))
        for number, pair in enumerate(
            sorted(others, key=lambda inclusion: (self._show(inclusion), inclusion)), 1
        ):
            self.ontology.check()
            left, right = map(self._term, pair)
            body = Term(Op.IMPLIES, (left, right))
            if TOP in pair or BOTTOM in pair:
                body = right if pair[0] == TOP else Term(Op.NOT, (left,))
            span = Span(self.span.file, others[pair])
            rules.append(Rule(f"axiom {number}", body, None, span, self._show(pair)))
        return rules

    def _add_fact(self, name: str, pairs: set[Pair]) -> None:
        position = self.domain.position_by_value
        rows = np.array(sorted((position[a], position[b]) for a, b in pairs), np.int64)
        self.facts.append(Fact(name, (self.domain, self.domain), rows))

    def _element(self, variable: Variable, code: Term) -> Term:
        position = Term(Op.POSITION, (code,), variable.axes[0].name, self.span)
        return Term(Op.VARIABLE, (position,), variable.name, self.span)

    def _term(self, concept: str) -> Term:
        if concept not in self._terms:
            if expression := self.ontology.expressions.get(concept):
                term = Term(_CONNECTIVES[expression.shape], tuple(map(self._term, expression.args)))
            elif concept in self._hidden:
                term = self._element(
                    self.variables[1], Term(Op.NUMBER, value=self._hidden[concept])
                )
            else:
                code = Term(Op.NUMBER, value=self.domain.position_by_value[concept])
                term = self._element(self.variables[0], code)
            self._terms[concept] = term
        return self._terms[concept]

    def _show(self, pair: Pair) -> str:
        return " -> ".join(map(self._text, pair))

    def _text(self, concept: str) -> str:
        """A reading of the concept for messages, cut short if it is long."""
        expression = self.ontology.expressions.get(concept)
        if expression and concept not in self._texts:
            text = f" {expression.shape} ".join(map(self._text, expression.args))
            text = text if len(text) <= _TEXT_LENGTH else text[:_TEXT_LENGTH] + "…"
            self._texts[concept] = (
                f"not {text}" if expression.shape is Constructor.NOT else f"({text})"
            )
        return self._texts.get(concept) or short_name(concept)


def _not_both(first: Term, second: Term) -> Term:
    return Term(Op.NOT, (Term(Op.AND, (first, second)),))
