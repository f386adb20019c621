"""Walking a set or a list: as a domain where its items allow that, and otherwise by position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from kcompile.semantics.domains import computed_labels, integer_of, label_values, set_values
from kcompile.semantics.lists import list_item
from kcompile.semantics.meanings import (
    Generator,
    ItemGroup,
    Meaning,
    Piecewise,
    Slice,
    TypedTerm,
    Whole,
    Word,
    named_domain,
    number,
    scalar,
)
from kcompile.semantics.typed_operators import compare
from kcompile.semantics.walks import KnownNames, Values, Walk, walk_over, where
from kcompile.support.suggestions import suggest
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.symbols import Domain
from kcompile_runtime.ir.terms import Op, Term


def walk_group(group: ItemGroup, wanted: str, symbols: KnownNames) -> Walk:
    """A list gives each of its items, and a set each of its distinct ones."""
    span = group.span
    if len(group.items) == 1 and isinstance(instances := group.items[0], Generator):
        labels, body = computed_labels(instances, symbols), scalar(instances.body)
        if not labels:
            nothing = _positions(number(-1, span).term, wanted, span, symbols)
            return Walk(nothing.binders, replace(scalar(nothing.item), type=body.type))
        distinct = list(dict.fromkeys(labels))
        if len(distinct) < len(labels) and not group.is_set:
            if named_domain(body):
                hint = "write a set in braces, or walk what the list is made from"
                raise SourceError("a list of names that you walk cannot repeat one", span, hint)
            listed = ItemGroup(tuple(number(int(label), span) for label in labels), span)
            return _by_position(listed, symbols)
        values = label_values(distinct, span)
    elif _needs_positions(group, symbols):
        return _by_position(group, symbols)
    else:
        values = set_values(group, symbols)
        _check_labels(group.items if isinstance(values[0], str) else (), symbols)
    domain = symbols.unnamed_domain(_in_declared_order(values, symbols.named_domains()))
    return walk_over(Whole(domain, span), [wanted], symbols)


def _needs_positions(group: ItemGroup, symbols: KnownNames) -> bool:
    """Whether it holds numbers, or rows of them, that cannot be a domain's values."""
    integers = [integer_of(item, symbols) for item in group.items]
    if None not in integers:
        return not group.is_set and len(set(integers)) < len(integers)

    def is_number(item: Meaning) -> bool:
        if isinstance(item, Word):
            return item.text in symbols.constants or (
                item.declared and item.text not in symbols.names
            )
        if isinstance(item, ItemGroup):
            return not (group.is_set or item.is_tuple)
        return isinstance(item, Piecewise) or (
            isinstance(item, TypedTerm) and not named_domain(item)
        )

    are_labels = all(
        isinstance(item, Word) and symbols.domain_with(item.text) for item in group.items
    )
    return not are_labels and all(map(is_number, group.items))


def _by_position(group: ItemGroup, symbols: KnownNames) -> Walk:
    span = group.span
    binders, place = _positions(number(len(group.items) - 1, span).term, "position", span, symbols)
    item = list_item(group, place, symbols)
    if group.is_set:
        firsts = []
        for at, other in enumerate(group.items):
            tests = compare(place, "<=", number(at, span), span), compare(item, "!=", other, span)
            firsts.append(connect(Op.OR, tests, span))
        binders += (where(connect(Op.AND, firsts, span), span),)
    return Walk(binders, item)


def _positions(last: Term, wanted: str, span: Span, symbols: KnownNames) -> Walk:
    return walk_over(Slice(number(0, span).term, last, span), [wanted], symbols)


def _check_labels(items: Sequence[Meaning], symbols: KnownNames) -> None:
    for item in items:
        if isinstance(item, Word) and not symbols.domain_with(item.text):
            known = chain.from_iterable(
                domain.position_by_value for domain in symbols.named_domains()
            )
            hint = suggest(item.text, known) or "a quantifier walks values, not variables"
            raise SourceError(f"'{item.text}' is not a value of any domain", item.span, hint)


def _in_declared_order(values: Values, named: Sequence[Domain]) -> Values:
    """`<` must order names as their domain does, however the set lists them."""
    homes = [
        domain for domain in named if all(value in domain.position_by_value for value in values)
    ]
    if not homes or any(home.values == values for home in homes):
        return values
    return tuple(sorted(map(str, values), key=homes[0].position_by_value.__getitem__))
