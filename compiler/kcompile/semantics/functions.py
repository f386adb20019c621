"""The built-in functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from kcompile.semantics import structures
from kcompile.semantics.meanings import (
    Array,
    Extreme,
    Generator,
    ItemGroup,
    Meaning,
    Piecewise,
    Slice,
    Sort,
    TypedTerm,
    Whole,
    code_in,
    formula,
    mismatch,
    named_domain,
    number,
    numeric,
    resolved,
    scalar,
    static_integer,
)
from kcompile.semantics.nonlinear import derivative, function
from kcompile.semantics.staircases import piecewise_number, product
from kcompile.semantics.typed_operators import (
    compare,
    fixed_extreme,
    negate,
    shifted,
    sort_of,
    truth,
)
from kcompile.semantics.walks import KnownNames, quantify, walk_over
from kcompile.support.limits import MAX_EXPANSION
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.terms import FUNCTION_ARITIES, Op, Term

Arguments = Sequence[Meaning]


def _items(arguments: Arguments, names: KnownNames) -> Iterator[Generator]:
    """Each argument as a generator of single values. One value has no binders."""
    return (replace(item, body=scalar(item.body)) for item in _generators(arguments, names))


def _generators(arguments: Arguments, names: KnownNames) -> Iterator[Generator]:
    for argument in _unpacked(arguments):
        if not isinstance(argument, Generator):
            argument = Generator((), (), argument, argument.span)
        binders, body = argument.binders, resolved(argument.body)
        if isinstance(body, Array):
            walk = walk_over(body, ["_"], names)
            binders, body = binders + walk.binders, walk.item
        yield Generator(binders, argument.conditions, body, argument.span)


def _unpacked(arguments: Arguments) -> Iterator[Meaning]:
    for argument in map(resolved, arguments):
        yield from map(resolved, argument.items) if isinstance(argument, ItemGroup) else [argument]


def _each(item: Generator, body: Term) -> Term:
    return Term(Op.EACH, (*item.binders, body), None, item.span) if item.binders else body


def _counted(item: Generator) -> Term:
    return _each(item, connect(Op.AND, [*item.conditions, formula(item.body)], item.span))


def _count(arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    terms = tuple(map(_counted, _items(arguments, names)))
    return TypedTerm(Term(Op.SUM, terms, None, span), Sort.INTEGER, span)


def _cardinality(op: Op, arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    return truth(op, map(_counted, _items(arguments, names)), span)


def _sum(arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    values, terms = [], []
    for item in _items(arguments, names):
        value = numeric(item.body)
        values.append(value)
        if value.type is Sort.BOOL:
            terms.append(_counted(item))
            continue
        if item.conditions:
            item, value = _by_cases(item, value, names)
            chosen = TypedTerm(connect(Op.AND, item.conditions, span), Sort.BOOL, span)
            value = product(value, chosen, item.span, names)
        terms.append(_each(item, value.term))
    return TypedTerm(Term(Op.SUM, tuple(terms), None, span), sort_of(values), span)


def _by_cases(item: Generator, value: TypedTerm, names: KnownNames) -> tuple[Generator, TypedTerm]:
    """The same sum over constants, if the value is a plain variable."""
    domain = (
        names.program.variables[value.term.value].domain if value.term.op is Op.VARIABLE else None
    )
    if domain is None:
        return item, value
    walk = walk_over(Whole(domain, item.span), ["_"], names)
    conditions = (*item.conditions, compare(value, "==", walk.item, item.span))
    cases = replace(item, binders=item.binders + walk.binders, conditions=conditions)
    return cases, numeric(walk.item)


def _quantified(
    op: Op, joint: Op, arguments: Arguments, span: Span, names: KnownNames
) -> TypedTerm:
    terms = [quantify(op, item, formula(item.body)) for item in _items(arguments, names)]
    return TypedTerm(connect(joint, terms, span), Sort.BOOL, span)


def _all_different(arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    items = list(_items(arguments, names))
    if any(item.conditions for item in items):
        raise SourceError(
            "a 'where' in all_different cannot depend on a variable",
            span,
            "write 'forall i in D, j in D where i < j and ...: x[i] != x[j]'",
        )
    values = [scalar(item.body) for item in items]
    domains = list(dict.fromkeys(filter(None, map(named_domain, values))))
    if not domains:
        terms = [value.term for value in values]
    else:
        union = names.union(domains)
        terms = [code_in(value, union) for value in values]
    return truth(Op.ALL_DIFFERENT, map(_each, items, terms), span)


def _of_two(
    function: Callable[[Meaning, Meaning, Span, KnownNames], TypedTerm],
    usage: str,
    arguments: Arguments,
    span: Span,
    names: KnownNames,
) -> TypedTerm:
    first, second = _exactly(2, usage, arguments, span)
    return function(first, second, span, names)


def _monotone(op: Op, arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    y, x = map(numeric, _exactly(2, f"{op}(y, x)", arguments, span))
    if y.type is not Sort.REAL or y.term.static:
        raise mismatch("a real variable", y, "declare it as in 'output y: real'")
    if x.term.static:
        raise SourceError(f"the second argument of {op} must depend on a variable", x.span)
    return truth(op, (y.term, x.term), span)


def _range(arguments: Arguments, span: Span, names: KnownNames) -> Slice:
    if len(arguments) == 1:
        arguments = [number(0, span), *arguments]
    if len(arguments) == 3:
        raise SourceError("range takes no step", span, "add a condition: 'where i % 2 == 0'")
    ends = _exactly(2, "range(stop) or range(start, stop)", arguments, span)
    low, stop = (static_integer(end, "a range's end") for end in ends)
    return Slice(low, shifted(stop, -1, span), span)


def _length(arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    whole = resolved(_exactly(1, "len(Domain)", arguments, span)[0])
    if isinstance(whole, Array) and not whole.indices:
        whole = Whole(whole.variable.axes[0], span)
    if isinstance(whole, ItemGroup) and not any(
        isinstance(member, Generator) for member in whole.items
    ):
        if ranges := [member for member in whole.items if isinstance(member, Slice)]:
            raise mismatch("a single item", ranges[0])
        if whole.is_set:
            raise SourceError("len takes no set, whose items may repeat", whole.span, "use [...]")
        return number(len(whole.items), span)
    if not isinstance(whole, Whole):
        cause = "len takes a domain, a fact, a list or a whole array"
        raise SourceError(cause, whole.span, "to count what holds, write count(...)")
    if whole.of.size is None:
        return TypedTerm(Term(Op.LENGTH, (), whole.of.name, span), Sort.INTEGER, span)
    return number(whole.of.size, span)


def _extreme(is_largest: bool, arguments: Arguments, span: Span, names: KnownNames) -> Meaning:
    parts = [_merged(item, is_largest) for item in _generators(arguments, names)]
    items = tuple(item for part in parts for item in part.items)
    if not items:
        raise SourceError("min and max need an argument", span)
    if len(items) > MAX_EXPANSION:
        raise LimitError(f"min and max take at most {MAX_EXPANSION:,} items, written out", span)
    values = [numeric(item.body) for item in items]
    if not any(item.binders for item in items) and all(value.term.static for value in values):
        return fixed_extreme(is_largest, values, span)
    extreme = Extreme(items, is_largest, span, all(part.is_absolute for part in parts))
    return Piecewise((extreme,), (), span, partial(piecewise_number, names))


def _merged(item: Generator, is_largest: bool) -> Extreme:
    """The item as an extreme of its own. The largest of several largest is the largest of all."""
    match item.body:
        case Piecewise(extremes=(inner,), others=()) if inner.is_largest == is_largest:
            items = tuple(
                replace(
                    nested,
                    binders=item.binders + nested.binders,
                    conditions=item.conditions + nested.conditions,
                )
                for nested in inner.items
            )
            return replace(inner, items=items)
    return Extreme((replace(item, body=numeric(item.body)),), is_largest, item.span)


def _absolute(arguments: Arguments, span: Span, names: KnownNames) -> Meaning:
    value = numeric(_exactly(1, "abs(x)", arguments, span)[0])
    result = _extreme(True, [value, negate(value, span)], span, names)
    if isinstance(result, Piecewise):
        result.extremes[0].is_absolute = True
    return result


def _function(name: str, arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    return function(name, _exactly(1, f"{name}(x)", arguments, span)[0], span, names.program)


def _derivative(arguments: Arguments, span: Span, names: KnownNames) -> TypedTerm:
    y, t = _exactly(2, "derivative(y, t)", arguments, span)
    return derivative(y, t, span, names.program)


def _exactly(count: int, usage: str, arguments: Arguments, span: Span) -> Arguments:
    if len(arguments) != count:
        raise SourceError(f"wrong number of arguments: write {usage}", span)
    return arguments


OTHER_FUNCTIONS = {
    "at_least_one": "write any(...)",
    "at_least": "write 'count(...) >= 2'",
    "at_most": "write 'count(...) <= 2'",
    "exactly": "write 'count(...) == 2'",
    "one_of": "write exactly_one(...) or any(...)",
    "none": "write 'not any(...)'",
    "implies": "write 'a -> b'",
    "mean": "write 'sum(x) / len(x)'",
    "set": "for distinct values, write all_different(...)",
    "pow": "write 'x ** y'",
    "ln": "write log(x)",
    "tan": "write 'sin(x) / cos(x)'",
    "round": "'//' divides and rounds down",
    **dict.fromkeys(("int", "float"), "a bool counts as 0 or 1 without it"),
    **dict.fromkeys(("zip", "enumerate"), "walk the indices: 'i in range(len(x))'"),
}
"""What to write in place of a function that does not exist."""

FUNCTIONS: dict[str, Callable[[Arguments, Span, KnownNames], Meaning]] = {
    "count": _count,
    "sum": _sum,
    "exactly_one": partial(_cardinality, Op.EXACTLY_ONE),
    "at_most_one": partial(_cardinality, Op.AT_MOST_ONE),
    "all_different": _all_different,
    "all": partial(_quantified, Op.FORALL, Op.AND),
    "any": partial(_quantified, Op.EXISTS, Op.OR),
    "path": partial(_of_two, structures.path, "path(used, endpoint)"),
    "connected": partial(_of_two, structures.connected, "connected(used, nodes)"),
    "matches": partial(_of_two, structures.matches, 'matches(x, "pattern")'),
    "increasing": partial(_monotone, Op.INCREASING),
    "decreasing": partial(_monotone, Op.DECREASING),
    "range": _range,
    "len": _length,
    "min": partial(_extreme, False),
    "max": partial(_extreme, True),
    "abs": _absolute,
    **{name: partial(_function, name) for name, arity in FUNCTION_ARITIES.items() if arity == 1},
    "derivative": _derivative,
}
