"""Refusing text that has a meaning, but probably not the one that its writer had in mind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from kcompile.readers.headers import columns_clause
from kcompile.semantics.expression_context import Context
from kcompile.semantics.meanings import (
    ItemGroup,
    Meaning,
    Sort,
    TypedTerm,
    Whole,
    numerals,
    resolved,
    why_not_numbers,
)
from kcompile.syntax.parser import Node
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.symbols import Domain
from kcompile_runtime.ir.terms import Op, walk


def check_membership(member: Meaning, node: Node, context: Context) -> None:
    if _is_interval(node) and getattr(resolved(member), "type", None) is Sort.REAL:
        hint = "write '0 <= x <= 1' for an interval, or {0, 1} for a set"
        raise SourceError(
            "this could be an interval or two values", context.source.span(node), hint
        )


def check_items(function: str, arguments: Sequence[Meaning], context: Context) -> None:
    """Items that Python would group in another way."""
    if function in ("abs", "range", "increasing", "decreasing"):
        return
    cells = context.symbols.cells
    only = arguments[0] if len(arguments) == 1 else None
    if cells and isinstance(only, TypedTerm) and not cells.isdisjoint(walk([only.term])):
        raise SourceError(
            f"{function} has a single item here, as 'in' walks an array's elements, not its rows",
            only.span,
            f"for rows, write 'forall i in range(len(x)): {function}(x[i])'",
        )
    if function not in ("all_different", "sum"):
        return
    groups = [argument for argument in map(resolved, arguments) if type(argument) is ItemGroup]
    if function == "all_different" and sum(group.is_tuple for group in groups) > 1:
        hint = (
            "compare the parts, as in 'a != c or b != d'; to join the tuples, drop their brackets"
        )
        raise SourceError("all_different cannot compare tuples", groups[0].span, hint)
    for group in groups if function == "sum" else ():
        terms = [getattr(resolved(item), "term", None) for item in group.items]
        numbers = {term.value for term in terms if term and term.op is Op.NUMBER}
        if group.is_set and len(numbers) < len(terms):
            raise SourceError("sum takes no set whose items may repeat", group.span, "use [...]")


def check_targets(names: Sequence[str], source: Meaning, span: Span, context: Context) -> None:
    """`forall (child, parent) in f` over a table headed `parent,child` turns a hierarchy over."""
    header = context.symbols.headers.get(source.of.name, ()) if isinstance(source, Whole) else ()
    # Single letters such as `(a, b)` say nothing, unless each is a heading's initial.
    matches = [
        [at for at, heading in enumerate(header) if heading.casefold().startswith(name.casefold())]
        for name in names
    ]
    in_order = [[at] for at in range(len(header))]
    if matches != in_order and sorted(matches) == in_order:
        picked = columns_clause([header[at] for (at,) in matches])
        raise SourceError(
            f"({', '.join(names)}) takes the columns by position, but the table's header is "
            f"({', '.join(header)})",
            span,
            f"put the names in that order, or read the table with '{picked}'",
        )


def check_type(node: Node, domain: Domain, context: Context) -> None:
    span = context.source.span(node)
    real = "declare it 'real', and bound it by a rule such as '0 <= x <= 1'"
    ends = node.children if _form(node) == "range" else ()
    if any(getattr(end, "type", None) == "NUMBER" and "." in end for end in ends):
        raise SourceError("a range holds only integers", span, real)
    if _is_interval(node) and (not domain.named or numerals(domain)):
        hint = f"write {{0, 1}} for two values, or 0..9 for integers; for an interval, {real}"
        raise SourceError("this could be an interval or two values", span, hint)


def check_order(domain: Domain, span: Span) -> None:
    """Labels that were sorted as text put 10 before 9.5."""
    if _is_sorted_as_text(domain):
        cause = f"this compares the values of {domain.name} as text, and not as numbers"
        hint = f"{why_not_numbers(domain)}; or declare {domain.name} in the order that you mean"
        raise SourceError(cause, span, hint)


@lru_cache(maxsize=16)
def _is_sorted_as_text(domain: Domain) -> bool:
    found = numerals(domain)
    return found == sorted(found) and found != sorted(found, key=float)


def _is_interval(node: Node) -> bool:
    """Whether the node is written as `[low, high]`."""
    return _form(node) == "collection" and len(node.children) == 3 and node.children[0] == "["


def _form(node: Node) -> str | None:
    return getattr(node, "data", None)
