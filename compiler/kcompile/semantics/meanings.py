"""What an expression can stand for, and how one meaning is read as another."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction

from kcompile.support.limits import MAX_VALUE_DIGITS
from kcompile.support.suggestions import not_a_value, values_hint
from kcompile.syntax.syntax_errors import operator_hint
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.symbols import Domain, Fact, Variable
from kcompile_runtime.ir.terms import Op, Term

_DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_PLAIN_INTEGER = re.compile(rf"0|-?[1-9][0-9]{{0,{MAX_VALUE_DIGITS - 1}}}")


class Sort(Enum):
    BOOL = "a formula"
    INTEGER = "an integer"
    REAL = "a real number"


@dataclass(slots=True)
class TypedTerm:
    """One term. Its type is a domain only if that is named or unsized."""

    term: Term
    type: Sort | Domain
    span: Span


@dataclass(slots=True)
class Word:
    """A name or a numeral. Where a named domain is expected, it may be one of its values.

    Otherwise it means what `resolve` gives. `domain` is set if it names a variable with a named
    domain, and `declared` if it names anything at all.
    """

    text: str
    span: Span
    resolve: Callable[[Word], Meaning]
    declared: bool = False
    domain: Domain | None = None


@dataclass(slots=True)
class Array:
    """A variable with some indices still open."""

    variable: Variable
    indices: tuple[Meaning, ...]
    span: Span


@dataclass(slots=True)
class Slice:
    """Integers from `low` to `high`, both included. Only an index may leave an end out.

    `ends_with_minus` says that the end was written like Python's count from the back, as in `1:-1`.
    """

    low: Term | None
    high: Term | None
    span: Span
    ends_with_minus: bool = False


@dataclass(slots=True)
class ItemGroup:
    """A set, a list or a tuple."""

    items: tuple[Meaning, ...]
    span: Span
    is_tuple: bool = False
    is_set: bool = False


@dataclass(slots=True)
class Generator:
    """`body` for each instance of the binders in which the `conditions`, on variables, hold."""

    binders: tuple[Term, ...]
    conditions: tuple[Term, ...]
    body: Meaning
    span: Span


@dataclass(slots=True)
class Extreme:
    """The largest or the smallest item. If `is_absolute`, each item comes with its negation."""

    items: tuple[Generator, ...]
    is_largest: bool
    span: Span
    is_absolute: bool = False


@dataclass(slots=True)
class Piecewise:
    """The sum of the extremes and the `others`. It is not linear, but comparing it is a formula.

    Over discrete variables, `as_number` makes it one term.
    """

    extremes: tuple[Extreme, ...]
    others: tuple[TypedTerm, ...]
    span: Span
    as_number: Callable[[Piecewise], TypedTerm]


@dataclass(slots=True)
class Whole:
    """A domain or a fact, by its name."""

    of: Domain | Fact
    span: Span


Meaning = TypedTerm | Word | Array | Slice | ItemGroup | Generator | Piecewise | Whole


def number(value: int | Fraction, span: Span) -> TypedTerm:
    if value.denominator == 1:
        return TypedTerm(Term(Op.NUMBER, (), int(value), span), Sort.INTEGER, span)
    return TypedTerm(Term(Op.NUMBER, (), value, span), Sort.REAL, span)


def type_of(domain: Domain) -> Sort | Domain:
    """The type of the domain's values."""
    return domain if domain.named or domain.values is None else Sort.INTEGER


def plain_integer(text: str) -> int | None:
    """The integer that is spelled exactly so. `01` and `1.0` are labels."""
    return int(text) if _PLAIN_INTEGER.fullmatch(text) else None


def numerals(domain: Domain) -> list[str]:
    """A named domain's values that are written as numbers, if most of them are."""
    found = [label for label in map(str, domain.values or ()) if _DECIMAL.fullmatch(label)]
    return found if domain.named and 2 * len(found) > (domain.size or 0) else []


def why_not_numbers(domain: Domain) -> str | None:
    odd = [label for label in map(str, domain.values or ()) if plain_integer(label) is None]
    if not (odd and numerals(domain)):
        return None
    return (
        f"the values of {domain.name} are names, since '{odd[0][:40]}' is not a plain integer; "
        "if that is a list's heading, add 'with header', "
        "and a fact's column of decimals is declared as in 'fact price(Item, real)'"
    )


def resolved(meaning: Meaning) -> Meaning:
    aliases: set[str] = set()
    while isinstance(meaning, Word):
        word, meaning = meaning, meaning.resolve(meaning)
        if word.text in aliases:
            raise SourceError(f"the define '{word.text}' is recursive", word.span)
        aliases.add(word.text)
    return meaning


def describe(meaning: Meaning) -> str:
    match meaning:
        case TypedTerm(type=Domain(name=name)):
            return f"a value of {name}"
        case TypedTerm(type=Sort(value=text)):
            return str(text)
        case Array():
            return f"the array '{meaning.variable.name}'"
        case Whole():
            return f"the {type(meaning.of).__name__.lower()} '{meaning.of.name}'"
        case Piecewise():
            return "a number"
        case ItemGroup():
            return "a tuple" if meaning.is_tuple else "a set"
    return "a range" if isinstance(meaning, Slice) else "many values"


def mismatch(expected: str, meaning: Meaning, hint: str | None = None) -> SourceError:
    if isinstance(meaning, Array):
        name = meaning.variable.name
        hint = f"pick one element, as in 'forall i in ...: {name}[i]', or count({name})"
    elif isinstance(meaning, Generator):
        hint = "pass it to count, sum, all or any"
    elif isinstance(meaning, Slice) and not hint:
        hint = "a range stands alone, without brackets: 'x in 1..3'"
    return SourceError(f"expected {expected}, not {describe(meaning)}", meaning.span, hint)


def scalar(meaning: Meaning, expected: str = "a single value") -> TypedTerm:
    meaning = resolved(meaning)
    if isinstance(meaning, Piecewise):
        return meaning.as_number(meaning)
    if not isinstance(meaning, TypedTerm):
        raise mismatch(expected, meaning)
    return meaning


def formula(meaning: Meaning) -> Term:
    value = resolved(meaning)
    if isinstance(value, TypedTerm) and value.type is Sort.BOOL:
        return value.term
    hint = "compare it with something, by '==' or '>'"
    if isinstance(value, TypedTerm) and value.term.op is Op.NUMBER:
        domain = named_domain(value)
        shown = domain.label(value.term.value) if domain else value.term.value
        hint = f"compare a variable with it, as in 'x == {shown}' or 'x in {{{shown}, ...}}'"
        hint += f", or index an array with it, as in 'label[{shown}]'" if domain else ""
    raise mismatch("a formula", value, operator_hint(value.span) or hint)


def numeric(meaning: Meaning) -> TypedTerm:
    value = scalar(meaning, "a number")
    if domain := named_domain(value):
        hint = why_not_numbers(domain) or "named values can only be compared"
        raise mismatch("a number", value, hint)
    return value


def static_integer(meaning: Meaning, role: str) -> Term:
    """`role` says what the integer is for, such as "an index"."""
    value = numeric(meaning)
    if value.type is Sort.REAL:
        hint = "'//' divides and rounds down, and a range of reals is written '0 <= x <= 2.5'"
        raise mismatch(f"an integer as {role}", value, hint)
    return require_static(value, role)


def require_static(value: TypedTerm, role: str) -> Term:
    if not value.term.static:
        raise SourceError(
            f"{role} cannot depend on a variable",
            value.span,
            "quantify over its values, as in 'forall i in D: x == i -> a[i]'",
        )
    return value.term


def constant(meaning: Meaning, role: str) -> int | Fraction:
    value = numeric(meaning)
    if value.term.op is not Op.NUMBER:
        raise SourceError(f"{role} must be a constant number", value.span)
    result: int | Fraction = value.term.value
    return result


def named_domain(value: TypedTerm) -> Domain | None:
    return value.type if isinstance(value.type, Domain) and value.type.named else None


def shared_domain(meanings: Iterable[Meaning]) -> Domain | None:
    """The named domain in which to compare the meanings: a variable's before any other's."""

    def rank(meaning: Meaning) -> int:
        if isinstance(meaning, Word):
            return 0 if meaning.domain else 2 if meaning.declared else 3
        return int(not isinstance(meaning, TypedTerm) or meaning.term.static)

    typed = False
    for meaning in sorted(meanings, key=rank):
        if typed and isinstance(meaning, Word) and not meaning.declared:
            break
        # An array or a fact may share its name with a value.
        if isinstance(value := resolved(meaning), TypedTerm):
            typed = True
            if domain := named_domain(value):
                return domain
    return None


def code_in(meaning: Meaning, domain: Domain) -> Term:
    """The meaning's code in a named domain, which is negative where the domain lacks it."""
    if isinstance(meaning, Word):
        position = domain.position_by_value.get(meaning.text)
        if position is not None and not (meaning.domain and _overlap(meaning.domain, domain)):
            return Term(Op.NUMBER, (), position, meaning.span)
        if not meaning.declared:
            raise not_a_value(meaning.text, domain, meaning.span)
    value = scalar(meaning, f"a value of {domain.name}")
    source = named_domain(value)
    if source is None:
        hint = why_not_numbers(domain) or values_hint(domain)
        raise mismatch(f"a value of {domain.name}", value, hint)
    if source is domain:
        return value.term
    if not _overlap(source, domain):
        raise mismatch(f"a value of {domain.name}", value, "the two domains share no value")
    return Term(Op.RECODE, (value.term,), (source.name, domain.name), value.span)


def _overlap(one: Domain, other: Domain) -> bool:
    return not one.position_by_value.keys().isdisjoint(other.position_by_value.keys())
