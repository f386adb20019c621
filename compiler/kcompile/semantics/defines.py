"""Expanding defines. Calls with equal arguments share one expansion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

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
    """`body` checks the definition, given what each parameter stands for."""

    name: str
    parameters: tuple[str, ...]
    body: Callable[[Mapping[str, Meaning]], Meaning]


class Expander:
    """`steps` and `quantifiers` count what the current statement has spent inside defines."""

    def __init__(self) -> None:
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
        if define in self.active:
            cycle = [caller.name for caller in self.active[self.active.index(define) :]][:8]
            raise SourceError(
                f"the define '{define.name}' is recursive: {' uses '.join([*cycle, define.name])}",
                span,
                "a define cannot use itself; use a quantifier, or hidden variables",
            )
        key = (define, *map(self._key, arguments))
        if key in self._expansions:
            meaning, quantifiers = self._expansions[key]
            self.quantifiers += quantifiers
        else:
            before = self.quantifiers
            self.active.append(define)
            meaning = define.body(dict(zip(define.parameters, arguments, strict=True)))
            self.active.pop()
            if isinstance(meaning, TypedTerm):
                check_depth(meaning.term, span)
            self._expansions[key] = meaning, self.quantifiers - before
        if self.steps > MAX_EXPANSION or self.quantifiers > MAX_EXPANDED_QUANTIFIERS:
            raise LimitError(
                f"the defines here expand past the limit of {MAX_EXPANSION:,} operators "
                f"or {MAX_EXPANDED_QUANTIFIERS:,} quantifiers",
                span,
                "use a quantifier, or name the parts with hidden variables",
            )
        return meaning if isinstance(meaning, Word) else replace(meaning, span=span)

    def _key(self, meaning: Meaning) -> Hashable:
        """Equal for meanings that differ only in their place."""
        self.steps += 1
        match meaning:
            case TypedTerm():
                return self._number(meaning.term), meaning.type
            case Word():
                return meaning.text, meaning.declared, meaning.domain
            case Array():
                parts = (meaning.variable, *map(self._key, meaning.indices))
            case Slice():
                ends = (end and self._number(end) for end in (meaning.low, meaning.high))
                parts = (*ends, meaning.ends_with_minus)
            case ItemGroup():
                if self.steps > MAX_EXPANSION:
                    return object()
                parts = (meaning.is_tuple, *map(self._key, meaning.items))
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
