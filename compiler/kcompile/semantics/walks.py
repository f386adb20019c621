"""Indexing arrays, walking collections, and asking what is in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kcompile.semantics.meanings import (
    Array,
    Generator,
    ItemGroup,
    Meaning,
    Slice,
    Sort,
    TypedTerm,
    Whole,
    code_in,
    mismatch,
    named_domain,
    number,
    numeric,
    require_static,
    resolved,
    scalar,
    shared_domain,
    static_integer,
    type_of,
)
from kcompile.semantics.typed_operators import code_for, compare, multiply
from kcompile.support.read_log import ReadLog
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact, Kind, Variable
from kcompile_runtime.ir.terms import Op, Term

Values = range | tuple[int, ...] | tuple[str, ...]

_LONGEST_LISTED = 256


class KnownNames(Protocol):
    """What walks, domains and lists need from the symbol table, which in turn calls them."""

    program: Program
    log: ReadLog
    names: dict[str, Span]
    constants: set[str]
    scales: dict[Domain, int]
    """The domain of a fact's real column holds its numbers times this."""

    def unnamed_domain(self, values: Values) -> Domain:
        """The one domain of these values that no statement declares."""

    def named_domains(self) -> list[Domain]: ...

    def domain_with(self, label: str) -> Domain | None: ...

    def fresh(self, name: str) -> str:
        """A name for a binder that no other binder of the rule has."""

    def walk_group(self, group: ItemGroup, wanted: str) -> Walk:
        """Binders over a set or a list."""

    def union(self, domains: Sequence[Domain]) -> Domain:
        """One of the program's domains that has all these domains' values."""


class Walk(NamedTuple):
    """Binders, and what they stand at in each instance."""

    binders: tuple[Term, ...]
    item: Meaning


def columns_of(axis: Domain | Fact) -> tuple[Domain, ...]:
    return axis.domains if isinstance(axis, Fact) else (axis,)


def untupled(meanings: Sequence[Meaning]) -> list[Meaning]:
    """The meanings, with each tuple's items in its place."""
    return [
        item
        for meaning in meanings
        for item in (
            meaning.items if isinstance(meaning, ItemGroup) and meaning.is_tuple else [meaning]
        )
    ]


def select(array: Array, added: Sequence[Meaning]) -> TypedTerm | Array:
    """The array with more indices, which fill its slices first. With all, it is one element."""
    variable, remaining = array.variable, untupled(added)
    indices = list(array.indices)
    for at, index in enumerate(indices):
        if remaining and isinstance(index, Slice):
            if index.low or index.high:
                raise SourceError("cannot index a part of an array again", array.span)
            indices[at] = remaining.pop(0)
    indices += remaining
    rank = sum(map(len, map(columns_of, variable.axes)))
    if len(indices) > rank:
        takes = f"takes {rank} {'index' if rank == 1 else 'indices'}, not {len(indices)}"
        raise SourceError(f"'{variable.name}' {takes if rank else 'is not an array'}", array.span)
    if len(indices) < rank or any(isinstance(index, Slice) for index in indices):
        return Array(variable, tuple(indices), array.span)
    return element(variable, indices, array.span)


def element(variable: Variable, indices: list[Meaning], span: Span) -> TypedTerm:
    remaining = iter(indices)
    places = [place_on(axis, remaining, span) for axis in variable.axes]
    sort = Sort.REAL if variable.kind is Kind.REAL else Sort.BOOL
    term = Term(Op.VARIABLE, tuple(places), variable.name, span)
    return TypedTerm(term, type_of(variable.domain) if variable.domain else sort, span)


def place_on(axis: Domain | Fact, indices: Iterator[Meaning], span: Span) -> Term:
    """The position on an axis that the next index picks, or for a fact the next few."""
    if isinstance(axis, Fact):
        codes = tuple(_index_code(next(indices), domain) for domain in axis.domains)
        return Term(Op.ROW, codes, axis.name, span)
    index = next(indices)
    return Term(Op.POSITION, (_index_code(index, axis),), axis.name, index.span)


def _index_code(index: Meaning, domain: Domain) -> Term:
    return static_integer(code_for(index, domain), "an index")


def walk_over(meaning: Meaning, wanted: Sequence[str], names: KnownNames) -> Walk:
    """Binders over a collection, named like `wanted` where that is free."""
    source, span = resolved(meaning), meaning.span
    if isinstance(source, Array):
        return _walk_array(source, names)
    if isinstance(source, Slice) and source.low and source.high:
        name = names.fresh(wanted[0])
        binder = Term(Op.FOR_RANGE, (source.low, source.high), name, span)
        return Walk((binder,), _bound(name, Sort.INTEGER, span))
    if isinstance(source, ItemGroup):
        return names.walk_group(source, wanted[0])
    if not isinstance(source, Whole):
        hint = "write a range with both ends, as in 0..N-1"
        raise mismatch("a domain, a range, a set or a fact", source, hint)
    columns = columns_of(source.of)
    # `check --ground` shows these names with their codes.
    scales = [
        f" * {scale}" if (scale := names.scales.get(column, 1)) > 1 else "" for column in columns
    ]
    bound = tuple(
        names.fresh(wanted[at % len(wanted)] + suffix) for at, suffix in enumerate(scales)
    )
    items = tuple(
        _column_value(name, column, span, names)
        for name, column in zip(bound, columns, strict=True)
    )
    if isinstance(source.of, Domain):
        binder = Term(Op.FOR_DOMAIN, (), (bound[0], source.of.name), span)
    else:
        binder = Term(Op.FOR_FACT, (), (bound, source.of.name), span)
    return Walk((binder,), items[0] if len(items) == 1 else ItemGroup(items, span, is_tuple=True))


def _walk_array(array: Array, names: KnownNames) -> Walk:
    span, given = array.span, iter(array.indices)
    binders: list[Term] = []
    indices: list[Meaning] = []
    for axis in array.variable.axes:
        own = [next(given, Slice(None, None, span)) for _ in columns_of(axis)]
        for index, column in zip(own, columns_of(axis), strict=True):
            if isinstance(index, Slice) and index.ends_with_minus and _has_no_negatives(column):
                raise _before_the_start(column, index.span)
        if not any(isinstance(index, Slice) for index in own):
            indices += own
        elif isinstance(axis, Domain) and isinstance(own[0], Slice):
            walk = _walk_slice(own[0], axis, names)
            binders += walk.binders
            indices.append(walk.item)
        else:
            walk = walk_over(Whole(axis, span), ["_"], names)
            items = untupled([walk.item])
            tests = [_matches(item, index) for item, index in zip(items, own, strict=True)]
            binders += [*walk.binders, *(where(test, span) for part in tests for test in part)]
            indices += items
    return Walk(tuple(binders), element(array.variable, indices, span))


def _walk_slice(part: Slice, axis: Domain, names: KnownNames) -> Walk:
    span = part.span
    if part.low and part.high and not axis.named:
        return walk_over(part, ["_"], names)
    if isinstance(axis.values, range) and (part.low or part.high):
        low, high = (number(axis.values[at], span).term for at in (0, -1))
        # Python would count a negative end from the back. Here it is out of range.
        if part.high and part.high.op is Op.NUMBER and part.high.value < low.value - 1:
            raise _before_the_start(axis, span)
        return walk_over(Slice(part.low or low, part.high or high, span), ["_"], names)
    walk = walk_over(Whole(axis, span), ["_"], names)
    tests = [where(test, span) for test in _matches(walk.item, part)]
    return Walk((*walk.binders, *tests), walk.item)


def _has_no_negatives(domain: Domain) -> bool:
    values = domain.values or (0,)
    return domain.named or int(values[0] if isinstance(values, range) else min(values)) >= 0


def _before_the_start(axis: Domain, span: Span) -> SourceError:
    hint = "a negative index does not count from the end; write 'len(x) - 1'"
    return SourceError(f"this slice ends before the start of {axis.name}", span, hint)


def _matches(item: Meaning, index: Meaning) -> list[Term]:
    """The tests that the item is the index, or lies in it if it is a slice."""
    span = index.span
    if not isinstance(index, Slice):
        test = compare(item, "==", index, span)
        return [require_static(TypedTerm(test, Sort.BOOL, span), "an index")]
    tests = []
    if index.low:
        tests.append(Term(Op.LESS_EQUAL, (index.low, numeric(item).term), None, span))
    if index.high:
        tests.append(Term(Op.LESS_EQUAL, (numeric(item).term, index.high), None, span))
    return tests


def _bound(name: str, bound_type: Sort | Domain, span: Span) -> TypedTerm:
    return TypedTerm(Term(Op.BOUND, (), name, span), bound_type, span)


def _column_value(name: str, domain: Domain, span: Span, names: KnownNames) -> TypedTerm:
    code = _bound(name, type_of(domain), span)
    if names.scales.get(domain, 1) == 1:
        return code
    return multiply(code, "/", number(names.scales[domain], span), span)


def where(test: Term, span: Span) -> Term:
    return Term(Op.WHERE, (test,), None, span)


def quantify(op: Op, instances: Generator, body: Term) -> Term:
    """FORALL or EXISTS of the body, with the conditions on variables moved into it."""
    span = instances.span
    if op is Op.EXISTS:
        body = connect(Op.AND, [*instances.conditions, body], span)
    elif instances.conditions:
        body = Term(Op.IMPLIES, (connect(Op.AND, instances.conditions, span), body), None, span)
    return Term(op, (*instances.binders, body), None, span) if instances.binders else body


def holds(fact: Fact, arguments: Sequence[Meaning], span: Span, names: KnownNames) -> Term:
    """Whether the fact has the tuple. With variables in it, the fact is a table of choices."""
    arguments = untupled(arguments)
    if len(arguments) != len(fact.domains):
        raise SourceError(
            f"'{fact.name}' has {len(fact.domains)} columns, not {len(arguments)}", span
        )
    codes = [
        code_for(argument, domain) for argument, domain in zip(arguments, fact.domains, strict=True)
    ]
    if all(code.term.static for code in codes) and names.scales.keys().isdisjoint(fact.domains):
        return Term(
            Op.FACT, tuple(static_integer(code, "a value") for code in codes), fact.name, span
        )
    walk = walk_over(Whole(fact, span), ["_"], names)
    pairs = zip(arguments, untupled([walk.item]), strict=True)
    tests = [compare(argument, "==", item, span) for argument, item in pairs]
    binders = (*walk.binders, *(where(test, span) for test in tests if test.static))
    body = connect(Op.AND, [test for test in tests if not test.static], span)
    return Term(Op.EXISTS, (*binders, body), None, span)


def contains(collection: Meaning, member: Meaning, span: Span, names: KnownNames) -> Term:
    collection = resolved(collection)
    match collection:
        case Whole(of=Fact() as fact):
            return holds(fact, [member], span, names)
        case Whole(of=Domain() as domain):
            return _in_domain(domain, member, span)
        case Slice() if collection.low and collection.high:
            return _in_range(numeric(member), collection, span)
        case ItemGroup(items=(Generator() as instances,)) | (Generator() as instances):
            return quantify(Op.EXISTS, instances, compare(member, "==", instances.body, span))
        case ItemGroup():
            return _in_set(collection.items, member, span)
        case Array():
            walk = walk_over(collection, ["_"], names)
            test = compare(member, "==", walk.item, span)
            return Term(Op.EXISTS, (*walk.binders, test), None, span)
    raise mismatch("a set, a range, a domain or a fact", collection)


def _in_set(items: Sequence[Meaning], member: Meaning, span: Span) -> Term:
    if isinstance(member, ItemGroup):
        return connect(Op.OR, [_same_tuple(member, resolved(item), span) for item in items], span)
    domain = shared_domain([member, *items])
    terms = [code_in(item, domain) if domain else numeric(item).term for item in (member, *items)]
    if items and all(term.static for term in terms[1:]):
        return Term(Op.IN, tuple(terms), None, span)
    return connect(Op.OR, [compare(member, "==", item, span) for item in items], span)


def _same_tuple(left: ItemGroup, right: Meaning, span: Span) -> Term:
    if not isinstance(right, ItemGroup) or len(right.items) != len(left.items):
        raise SourceError(f"expected a tuple of {len(left.items)} values", right.span)
    pairs = zip(left.items, right.items, strict=True)
    return connect(Op.AND, [compare(one, "==", other, span) for one, other in pairs], span)


def _in_range(value: TypedTerm, ends: Slice, span: Span) -> Term:
    # As one test of a choice, its fuzzy truth is the probability of the range.
    low, high = ends.low, ends.high
    is_choice = value.term.op is Op.VARIABLE and value.type is Sort.INTEGER
    if is_choice and low and high and low.op is high.op is Op.NUMBER:
        members = range(low.value, high.value + 1)
        if 0 < members.stop - members.start <= _LONGEST_LISTED:
            return _in_set([number(member, span) for member in members], value, span)
    return connect(Op.AND, _matches(value, ends), span)


def _in_domain(domain: Domain, member: Meaning, span: Span) -> Term:
    if domain.values is None:
        raise SourceError(f"cannot test what is in {domain.name}, which has no size", span)
    if isinstance(domain.values, range):
        low, high = (number(domain.values[at], span).term for at in (0, -1))
        return _in_range(numeric(member), Slice(low, high, span), span)
    if not domain.named:
        return _in_set([number(int(value), span) for value in domain.values], member, span)
    value = scalar(member)
    source, code = named_domain(value), code_in(value, domain)
    if source is None or code.static:
        return Term(Op.LESS_EQUAL, (number(0, span).term, code), None, span)
    shared = [
        at for at, label in enumerate(source.values or ()) if label in domain.position_by_value
    ]
    return Term(Op.IN, (value.term, *(number(at, span).term for at in shared)), None, span)
