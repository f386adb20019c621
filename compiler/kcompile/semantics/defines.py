"""Expanding defines. Calls with equal arguments share one expansion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from kcompile.semantics.meanings import (
    Array,
    Generator,
    ItemGroup,
    Meaning,
    Piecewise,
    Slice,
    TypedTerm,
    Word,
)
from kcompile.support.limits import MAX_EXPANDED_QUANTIFIERS, MAX_EXPANSION, too_deep
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import MAX_DEPTH, Term


@dataclass(frozen=True, eq=False)
class Define:
    """`body` checks the definition, given what each parameter stands for.

    One that `calls_itself` is known to be recursive from its text. Others show it when expanded.
    """

    name: str
    parameters: tuple[str, ...]
    body: Callable[[Mapping[str, Meaning]], Meaning]
    calls_itself: bool = False


class Fixpoints(Protocol):
    """Checks the calls of recursive defines."""

    @property
    def state(self) -> Hashable: ...

    def call(self, define: Define, arguments: Sequence[Meaning], span: Span) -> TypedTerm: ...


class _UsesItself(Exception):
    """Ends the plain expansion of a define, which then starts again as a recursive one."""


class Expander:
    """`steps` and `quantifiers` count what the current statement has spent inside defines."""

    def __init__(self, fixpoints: Fixpoints) -> None:
        self._fixpoints = fixpoints
        self._recursive: set[Define] = set()
        self.active: list[Define] = []
        self.steps = 0
        self.quantifiers = 0
        self._expansions: dict[Hashable, tuple[Meaning, int]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._term_numbers: dict[Term, int] = {}

    def expand(self, define: Define, arguments: Sequence[Meaning], span: Span) -> Meaning:
        if len(arguments) != len(define.parameters):
            usage = f"{define.name}({', '.join(define.parameters)})"
            raise SourceError(f"wrong number of arguments: write {usage}", span)
        if define.calls_itself or define in self._recursive:
            with self._inside(define):
                meaning: Meaning = self._fixpoints.call(define, arguments, span)
        elif define in self.active:
            raise _UsesItself(define)
        else:
            try:
                meaning = self._expanded(define, arguments, span)
            except _UsesItself as signal:
                if signal.args[0] is not define:
                    raise
                self._recursive.add(define)
                return self.expand(define, arguments, span)
        if self.steps > MAX_EXPANSION or self.quantifiers > MAX_EXPANDED_QUANTIFIERS:
            raise LimitError(
                f"the defines here expand past the limit of {MAX_EXPANSION:,} operators "
                f"or {MAX_EXPANDED_QUANTIFIERS:,} quantifiers",
                span,
                "use a quantifier, or name the parts with hidden variables",
            )
        return meaning if isinstance(meaning, Word) else replace(meaning, span=span)

    def _expanded(self, define: Define, arguments: Sequence[Meaning], span: Span) -> Meaning:
        key = (define, self._fixpoints.state, *map(self.key_of, arguments))
        if key in self._expansions:
            meaning, quantifiers = self._expansions[key]
            self.quantifiers += quantifiers
            return meaning
        before = self.quantifiers
        with self._inside(define):
            meaning = define.body(dict(zip(define.parameters, arguments, strict=True)))
        if isinstance(meaning, TypedTerm):
            check_depth(meaning.term, span)
        self._expansions[key] = meaning, self.quantifiers - before
        return meaning

    @contextmanager
    def _inside(self, define: Define) -> Iterator[None]:
        self.active.append(define)
        try:
            yield
        finally:
            self.active.pop()

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Neither use nor keep expansions, for a fact that they may read is still growing."""
        kept = self._expansions, self.active, self.steps, self.quantifiers
        self._expansions, self.active = {}, []
        try:
            yield
        finally:
            self._expansions, self.active, self.steps, self.quantifiers = kept

    def key_of(self, meaning: Meaning) -> Hashable:
        """Equal for meanings that differ only in their place."""
        self.steps += 1
        match meaning:
            case TypedTerm():
                return self._number(meaning.term), meaning.type
            case Word():
                return meaning.text, meaning.declared, meaning.domain
            case Array():
                parts = (meaning.variable, *map(self.key_of, meaning.indices))
            case Slice():
                ends = (end and self._number(end) for end in (meaning.low, meaning.high))
                parts = (*ends, meaning.ends_with_minus)
            case ItemGroup():
                if self.steps > MAX_EXPANSION:
                    return object()
                parts = (meaning.is_tuple, *map(self.key_of, meaning.items))
            case Generator() | Piecewise():
                return object()
            case _:
                return meaning.of
        return type(meaning).__name__, parts

    def _number(self, term: Term) -> int:
        if term not in self._term_numbers:
            shape = (term.op, term.value, *map(self._number, check_depth(term, term.span).args))
            self._term_numbers[term] = self._numbers.setdefault(shape, len(self._numbers))
        return self._term_numbers[term]


def check_depth(term: Term, span: Span | None) -> Term:
    if term.depth > MAX_DEPTH:
        raise too_deep(span)
    return term
