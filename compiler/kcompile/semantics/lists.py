"""Indexing a list that is written out, such as `const PRICE = [3, 5, 2]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from kcompile.semantics.meanings import (
    Generator,
    ItemGroup,
    Meaning,
    Slice,
    Sort,
    TypedTerm,
    Word,
    mismatch,
    named_domain,
    number,
    numeric,
    resolved,
    static_integer,
)
from kcompile.semantics.typed_operators import add, compare, multiply
from kcompile.semantics.walks import KnownNames
from kcompile.support.limits import MAX_LOOKED_UP
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import Op, Term


def list_item(group: ItemGroup, index: Meaning, symbols: KnownNames) -> Meaning:
    span, size = index.span, len(group.items)
    if isinstance(index, Slice):
        raise SourceError("a list takes no slice", span, "walk its indices: 'W[i] for i in 0..1'")
    code = static_integer(index, "a list's index")
    if any(isinstance(item, Generator) for item in group.items) or not size:
        raise SourceError("only a list whose items are written out takes an index", group.span)
    if code.op is Op.NUMBER and 0 <= code.value < size:
        item: Meaning = group.items[code.value]
        return item if isinstance(item, Word) else replace(item, span=group.span)
    if _numbers_in(group) > MAX_LOOKED_UP:
        cause = (
            f"a list that a bound name walks or indexes may have at most {MAX_LOOKED_UP:,} numbers"
        )
        raise LimitError(cause, group.span, "use a fact: 'fact price(Item, real) from \"p.csv\"'")
    position = Term(Op.POSITION, (code,), symbols.unnamed_domain(range(size)).name, span)
    place = TypedTerm(position, Sort.INTEGER, span)
    tests = [
        TypedTerm(compare(place, "==", number(at, span), span), Sort.BOOL, span)
        for at in range(size)
    ]
    return _chosen(group.items, tests, group.span)


def _numbers_in(group: ItemGroup) -> int:
    """How many there are, if each row is as long as the first."""
    count, row = 1, resolved(group)
    while isinstance(row, ItemGroup) and row.items:
        count, row = count * len(row.items), resolved(row.items[0])
    return count


def _chosen(items: Sequence[Meaning], tests: Sequence[TypedTerm], span: Span) -> Meaning:
    """The item whose test holds. Of rows, it is a row of such choices."""
    items = list(map(resolved, items))
    rows = [item.items for item in items if isinstance(item, ItemGroup)]
    if len(rows) == len(items):
        if len(set(map(len, rows))) > 1:
            raise SourceError("the rows of this list differ in length", span)
        return ItemGroup(
            tuple(_chosen(column, tests, span) for column in zip(*rows, strict=True)), span
        )
    for item in items:
        if not (isinstance(item, TypedTerm) and item.term.static) or named_domain(item):
            hint = "a list that a bound name walks or indexes holds numbers; use an array or a fact"
            raise mismatch("a fixed number", item, hint)
    # Whole numbers are evaluated far faster than fractions.
    terms = [numeric(item).term for item in items]
    scale = number(
        math.lcm(*(term.value.denominator for term in terms if term.op is Op.NUMBER)), span
    )
    whole = items if scale.term.value == 1 else [multiply(item, "*", scale, span) for item in items]
    chosen = add(
        [multiply(item, "*", test, span) for item, test in zip(whole, tests, strict=True)], span
    )
    return chosen if whole is items else multiply(chosen, "/", scale, span)
