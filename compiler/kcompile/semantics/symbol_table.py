"""The names of a program. Each is worked out when first used, so their order is free."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from kcompile.semantics.defines import Define, Expander
from kcompile.semantics.domains import name_for
from kcompile.semantics.groups import walk_group
from kcompile.semantics.meanings import (
    Array,
    ItemGroup,
    Meaning,
    TypedTerm,
    Whole,
    Word,
    number,
    plain_integer,
    resolved,
)
from kcompile.semantics.recursion import Recursions
from kcompile.semantics.typed_operators import truth
from kcompile.semantics.walks import Values, Walk, element
from kcompile.support.limits import too_deep
from kcompile.support.read_log import ReadLog
from kcompile.support.suggestions import suggest
from kcompile.syntax.parser import Node, SourceText
from kcompile.syntax.syntax_errors import name_hint
from kcompile_runtime.errors import InputError, SourceError, Span
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact, Variable
from kcompile_runtime.ir.terms import MAX_DEPTH, Op, Term
from kcompile_runtime.methods.ontology.forms import Names

Declared = TypedTerm | Domain | Fact | Variable | Define
"""A constant is a `TypedTerm`."""

_STEPS_BETWEEN_CHECKS = 1024


class _Classes(NamedTuple):
    """An included ontology's output, whose elements go by their own names."""

    variable: Variable
    labels: Domain
    names: Names


class Symbols:
    """`program` grows as declarations are worked out. `names` has where each is declared."""

    def __init__(self, log: ReadLog) -> None:
        self.program = Program({}, {}, {}, ())
        self.names: dict[str, Span] = {}
        self.constants: set[str] = set()
        self.quantifiers: set[Term] = set()
        """The terms written as `forall` or `exists`. `all`, `min` and `max` give such terms too."""
        self.cells: set[Term] = set()
        """The terms that a name takes as it walks an array of several axes."""
        self._classes: _Classes | None = None
        self.recursions = Recursions(self, self._key_of, log.check)
        self.expander: Expander = Expander(self.recursions)
        self.log = log
        self.scales: dict[Domain, int] = {}
        self.headers: dict[str, Sequence[str]] = {}
        """The header of each fact's table."""
        self._makers: dict[str, Callable[[], Declared]] = {}
        self._known: dict[str, Declared] = {}
        self._unnamed: dict[Values, Domain] = {}
        self._binders: set[str] = set()
        self._renamed = 0
        self._depth = 0
        self._steps = 0

    def declare(self, name: str, span: Span, make: Callable[[], Declared]) -> None:
        if name in self.names:
            first = self.names[name]
            raise SourceError(
                f"'{name}' is already declared, at {Span(first.file, first.line)}", span
            )
        if not name.strip():
            raise SourceError("a name cannot be empty", span)
        self.names[name] = span
        self._makers[name] = make

    def find(self, name: str, span: Span) -> Declared | None:
        if name in self._known or name not in self.names:
            return self._known.get(name)
        if name not in self._makers:
            raise SourceError(f"'{name}' is declared in terms of itself", span)
        declared = self._known[name] = self._makers.pop(name)()
        if isinstance(declared, Domain):
            self.program.domains[name] = declared
        elif isinstance(declared, Fact):
            self.program.facts[name] = declared
        elif isinstance(declared, Variable):
            self.program.variables[name] = declared
            if declared.bare and isinstance(labels := declared.axes[0], Domain):
                self._classes = _Classes(
                    declared, labels, Names(map(str, labels.values or ()), "class")
                )
        return declared

    def assume(self, fact: Fact) -> None:
        """Let a recursive fact have these tuples, until more are found."""
        self._known[fact.name] = self.program.facts[fact.name] = fact

    def _key_of(self, meaning: Meaning) -> Hashable:
        return self.expander.key_of(meaning)

    def word(self, text: str, span: Span, quoted: bool, local: Iterable[str]) -> Word:
        if text not in self.names:
            return Word(text, span, partial(self._undeclared, local))
        variable = None if quoted else self.program.variables.get(text)
        domain = variable.domain if variable and not variable.axes else None
        return Word(text, span, self._declared, True, domain if domain and domain.named else None)

    def is_array(self, meaning: Meaning) -> bool:
        """Whether it stands for an array, unless it is also a value's name, which comes first."""
        if not isinstance(meaning, Word):
            return isinstance(meaning, Array)
        declared = self._known.get(meaning.text)
        if meaning.text not in self.names or (isinstance(declared, Variable) and not declared.axes):
            return False
        return not self.domain_with(meaning.text) and isinstance(resolved(meaning), Array)

    def named_domains(self) -> list[Domain]:
        return [domain for domain in self.program.domains.values() if domain.named]

    def domain_with(self, label: str) -> Domain | None:
        """The first domain that has this name among its values."""
        return next(
            (domain for domain in self.named_domains() if label in domain.position_by_value), None
        )

    def _declared(self, word: Word) -> Meaning:
        span = word.span
        declared = self._known.get(word.text)
        if isinstance(declared, Variable):
            return Array(declared, (), span) if declared.axes else element(declared, [], span)
        with self.nested(span):
            declared = self.find(word.text, span)
            if isinstance(declared, Variable):
                return self._declared(word)
            if isinstance(declared, Define):
                return self.expander.expand(declared, (), span)
        if isinstance(declared, TypedTerm):
            return number(declared.term.value, span)
        return Whole(self.program.facts.get(word.text) or self.program.domains[word.text], span)

    def _undeclared(self, local: Iterable[str], word: Word) -> Meaning:
        text, span, classes = word.text, word.span, self._classes
        if (integer := plain_integer(text)) is not None:
            return number(integer, span)
        if classes and text in classes.labels.position_by_value:
            return element(classes.variable, [word], span)
        if domain := self.domain_with(text):
            return TypedTerm(
                Term(Op.NUMBER, (), domain.position_by_value[text], span), domain, span
            )
        if text in ("True", "False"):
            return truth(Op.TRUTH, (), span, text == "True")
        hint = name_hint(span)
        if classes:
            try:
                return replace(word, text=classes.names.find(text))
            except InputError as error:
                hint = hint or error.hint
        known = chain(local, self.names, *(named.values or () for named in self.named_domains()))
        usual = "declare it with output, given, hidden, const, domain or define"
        raise SourceError(
            f"unknown name '{text[:100]}'", span, hint or suggest(text, known) or usual
        )

    def start_statement(self) -> None:
        self._binders.clear()
        self.expander.steps = self.expander.quantifiers = 0

    def nested(self, place: Node | Span, source: SourceText | None = None) -> Symbols:
        """One level deeper, for a `with` block. The place is a span, or a node of the source."""
        self._depth += 1
        self._steps += 1
        self.expander.steps += bool(self.expander.active)
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            self.log.check()
        # A define takes two levels here for each level of its term.
        if self._depth > 2 * MAX_DEPTH:
            raise too_deep(source.span(place) if source else place)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._depth -= 1

    def fresh(self, name: str) -> str:
        # An expansion is shared between statements, so its binders are unique in the program.
        self.expander.quantifiers += bool(self.expander.active)
        if self.expander.active or name in self._binders:
            self._renamed += 1
            return f"{name}'{self._renamed}"
        self._binders.add(name)
        return name

    def unnamed_domain(self, values: Values) -> Domain:
        if values not in self._unnamed:
            self._unnamed[values] = self.new_domain(name_for(values), values)
        return self._unnamed[values]

    def new_domain(self, name: str, values: Values) -> Domain:
        while name in self.names or name in self.program.domains:
            name += f" ({len(self._unnamed) + len(self.scales)})"
        domain = self.program.domains[name] = Domain(name, values)
        return domain

    def walk_group(self, group: ItemGroup, wanted: str) -> Walk:
        return walk_group(group, wanted, self)

    def union(self, domains: Sequence[Domain]) -> Domain:
        if len(domains) == 1:
            return domains[0]
        labels = (str(value) for domain in domains for value in domain.values or ())
        return self.unnamed_domain(tuple(dict.fromkeys(labels)))
