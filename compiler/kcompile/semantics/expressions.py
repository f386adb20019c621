"""Checking expressions: syntax trees become meanings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from lark import Token

from kcompile.semantics import precedence, slips
from kcompile.semantics import typed_operators as operators
from kcompile.semantics.defines import Define
from kcompile.semantics.expression_context import Context
from kcompile.semantics.extremes import add_any, compare_sides, negate_any, scale
from kcompile.semantics.functions import FUNCTIONS, OTHER_FUNCTIONS
from kcompile.semantics.lists import list_item
from kcompile.semantics.meanings import (
    Array,
    Generator,
    ItemGroup,
    Meaning,
    Piecewise,
    Slice,
    Sort,
    TypedTerm,
    Whole,
    Word,
    describe,
    formula,
    number,
    numeric,
    resolved,
    scalar,
    shared_domain,
    static_integer,
)
from kcompile.semantics.nonlinear import any_power, divide
from kcompile.semantics.staircases import product
from kcompile.semantics.typed_operators import truth
from kcompile.semantics.walks import contains, holds, quantify, select, untupled, walk_over, where
from kcompile.support.limits import too_deep
from kcompile.support.suggestions import suggest
from kcompile.support.term_chains import connect
from kcompile.syntax.numerals import parse_number
from kcompile.syntax.parser import Node, spelling
from kcompile_runtime.errors import SourceError
from kcompile_runtime.ir.symbols import Fact
from kcompile_runtime.ir.terms import MAX_DEPTH, Op, Term

_PLAIN_SIGNS = {"≤": "<=", "≥": ">=", "≠": "!="}
_CHAINS = {"disjunction": Op.OR, "exclusion": Op.XOR, "conjunction": Op.AND}


def check(node: Node, context: Context) -> Meaning:
    if isinstance(node, Token):
        meaning = _token(node, context)
    else:
        with context.symbols.nested(node, context.source):
            meaning = _FORMS[node.data](node, context)
    if context.noted is not None:
        context.noted[id(node)] = meaning
    return meaning


def _token(token: Token, context: Context) -> Meaning:
    span = context.source.span(token)
    if token.type == "NUMBER":
        return Word(str(token), span, _numeral, declared=True)
    if token.type == "TRUTH":
        return truth(Op.TRUTH, (), span, token == "true")
    if context.local and token in context.local:
        meaning = context.local[token]
        return meaning if isinstance(meaning, Word) else replace(meaning, span=span)
    return context.symbols.word(spelling(token), span, token.type == "STRING", context.local)


def _numeral(word: Word) -> TypedTerm:
    return number(parse_number(word.text, word.span), word.span)


def _flattened(node: Node) -> tuple[list[Node], list[Node]]:
    """A chain's operands, through any brackets around parts of it, and those parts with itself."""
    operands, parts, waiting = [], [], [node]
    while waiting:
        child = waiting.pop()
        if getattr(child, "data", None) == node.data:
            parts.append(child)
            waiting.extend(child.children[::-2])
        else:
            operands.append(child)
    return operands, parts


def _chain(node: Node, context: Context) -> TypedTerm:
    operands, parts = _flattened(node)
    contests = [contest for part in parts for contest in precedence.chain_contests(part)]
    context = context.noting() if contests else context
    meanings = [check(operand, context) for operand in operands]
    span, terms = meanings[0].span, list(map(formula, meanings))
    for part in parts:
        precedence.require_unmixed(part, context.source)
    precedence.require_one_reading(contests, context.noted or {}, context.source)
    return TypedTerm(connect(_CHAINS[node.data], terms, span), Sort.BOOL, span)


def _arrow(node: Node, context: Context) -> TypedTerm:
    left, right = check(node.children[0], context), check(node.children[1], context)
    op = Op.IMPLIES if node.data == "implication" else Op.IFF
    return truth(op, (formula(left), formula(right)), left.span)


def _negation(node: Node, context: Context) -> TypedTerm:
    contests = precedence.negation_contests(node)
    context = context.noting() if contests else context
    operand = formula(check(node.children[1], context))
    precedence.require_one_reading(contests, context.noted or {}, context.source)
    return truth(Op.NOT, [operand], context.source.span(node))


def _comparison(node: Node, context: Context) -> Meaning:
    sides = [check(side, context) for side in node.children[::2]]
    at = _array_side(node, sides, context)
    if at is None:
        return _compared(node, sides, context)
    walk = walk_over(sides[at], ["_"], context.symbols)
    sides[at] = walk.item
    return Generator(walk.binders, (), _compared(node, sides, context), sides[0].span)


def _array_side(node: Node, sides: list[Meaning], context: Context) -> int | None:
    """The one side that is an array to compare element by element, as in `count(tag == B)`."""
    found = [
        at
        for at, side in enumerate(sides)
        if context.symbols.is_array(side) and (at == 0 or _is_sign(node.children[2 * at - 1]))
    ]
    return found[0] if len(found) == 1 else None


def _is_sign(symbol: Node) -> bool:
    return isinstance(symbol, Token) and symbol.type == "COMPARE"


def _compared(node: Node, sides: list[Meaning], context: Context) -> TypedTerm:
    tests = []
    for at, (left, right) in enumerate(pairwise(sides)):
        symbol = node.children[2 * at + 1]
        span = context.source.span(symbol)
        if _is_sign(symbol):
            is_arrow = span.source_line.startswith("<-", span.column - 1)
            if is_arrow and getattr(resolved(left), "type", None) is Sort.BOOL:
                raise SourceError("there is no '<-'", span, "write 'b -> a' for 'a if b'")
            sign = _PLAIN_SIGNS.get(symbol, symbol)
            if sign[0] in "<>" and (domain := shared_domain([left, right])):
                slips.check_order(domain, span)
            tests.append(compare_sides(left, sign, right, span))
        else:
            test = contains(right, left, span, context.symbols)
            slips.check_membership(left, node.children[2 * at + 2], context)
            tests.append(test if isinstance(symbol, Token) else Term(Op.NOT, (test,), None, span))
    return TypedTerm(connect(Op.AND, tests, sides[0].span), Sort.BOOL, sides[0].span)


def _range(node: Node, context: Context) -> Slice:
    low, high = (static_integer(check(end, context), "a range's end") for end in node.children)
    return Slice(low, high, context.source.span(node), _has_minus(node.children[-1]))


def _slice(node: Node, context: Context) -> Slice:
    span = context.source.span(node)
    low, stop = (
        None if end is None else static_integer(check(end, context), "a slice's end")
        for end in node.children[::2]
    )
    high = stop and operators.shifted(stop, -1, span)
    return Slice(low, high, span, _has_minus(node.children[-1]))


def _has_minus(node: Node) -> bool:
    return getattr(node, "data", None) == "signed" and node.children[0] == "-"


def _sum(node: Node, context: Context) -> Meaning:
    terms: list[Meaning] = []
    waiting = [("+", node)]
    while waiting:
        sign, child = waiting.pop()
        if sign == "+" and getattr(child, "data", None) == "sum":
            signs = ["+", *child.children[1::2]]
            waiting.extend(reversed(list(zip(signs, child.children[::2], strict=True))))
            continue
        term = check(child, context)
        terms.append(term if sign == "+" else negate_any(term, term.span))
    return add_any(terms, terms[0].span)


def _product(node: Node, context: Context) -> Meaning:
    first, symbol, second = node.children
    span = context.source.span(symbol)
    left, right = resolved(check(first, context)), resolved(check(second, context))
    if symbol == "*" and isinstance(right, Piecewise):
        left, right = right, left
    factor = numeric(right)
    is_constant = factor.term.op is Op.NUMBER and factor.term.value != 0
    if isinstance(left, Piecewise) and symbol in ("*", "/") and is_constant:
        return scale(left, symbol, factor, span)
    if symbol == "*":
        return product(numeric(left), factor, span, context.symbols)
    return divide(left, symbol, factor, span, context.symbols.program)


def _signed(node: Node, context: Context) -> Meaning:
    sign, operand = node.children[0], check(node.children[1], context)
    return operand if sign == "+" else negate_any(operand, context.source.span(sign))


def _power(node: Node, context: Context) -> TypedTerm:
    base, exponent = (check(child, context) for child in node.children)
    return any_power(base, exponent, base.span, context.symbols.program)


def _tuple(node: Node, context: Context) -> ItemGroup:
    items = tuple(check(child, context) for child in node.children)
    return ItemGroup(items, items[0].span, is_tuple=True)


def _collection(node: Node, context: Context) -> ItemGroup:
    items = tuple(check(child, context) for child in node.children[1:])
    span = context.source.span(node)
    return ItemGroup(items, span, is_set=span.source_line.startswith("{", span.column - 1))


def _index(node: Node, context: Context) -> Meaning:
    target, *indices = (check(child, context) for child in node.children)
    return _apply(resolved(target), indices, context)


def _apply(target: Meaning, indices: list[Meaning], context: Context) -> Meaning:
    span = target.span
    if isinstance(target, Array):
        return select(target, indices)
    if isinstance(target, Whole) and isinstance(target.of, Fact):
        return TypedTerm(holds(target.of, indices, span, context.symbols), Sort.BOOL, span)
    if isinstance(target, ItemGroup) and indices:
        item = list_item(target, indices[0], context.symbols)
        return _apply(resolved(item), indices[1:], context) if indices[1:] else item
    raise SourceError(f"this is {describe(target)}, which takes no index", span)


def _call(node: Node, context: Context) -> Meaning:
    token, *children = node.children
    name, span, symbols = spelling(token), context.source.span(token), context.symbols
    arguments = [check(child, context) for child in children]
    declared = None if token in context.local else symbols.find(name, span)
    if isinstance(declared, Define):
        return symbols.expander.expand(declared, arguments, span)
    if name in FUNCTIONS and not isinstance(declared, Fact):
        slips.check_items(name, arguments, context)
        return FUNCTIONS[name](arguments, span, symbols)
    if declared is None and token not in context.local:
        hint = OTHER_FUNCTIONS.get(name) or suggest(name, [*FUNCTIONS, *symbols.names])
        usual = f"the functions are {', '.join(FUNCTIONS)}"
        raise SourceError(f"unknown function '{name}'", span, hint or usual)
    target = resolved(_token(token, context))
    if not isinstance(target, Whole):
        hint = f"index an array with square brackets: {name}[...]"
        raise SourceError(f"'{name}' is not a function or a fact", span, hint)
    return _apply(target, arguments, context)


def _instances(binders: list[Node], body: Node, context: Context) -> Generator:
    local = dict(context.local)
    terms: list[Term] = []
    conditions: list[Term] = []
    bound: set[str] = set()
    for binder in binders:
        targets, _, collection, *condition = binder.children
        names = [str(token) for token in targets.children]
        span = context.source.span(targets)
        source = resolved(check(collection, context._replace(local=local)))
        is_fact = isinstance(source, Whole) and isinstance(source.of, Fact)
        slips.check_targets(names, source, span, context)
        # A tuple that repeats only some outer names is meant as a join, and would hide them.
        joins = is_fact and not all(name in local and name != "_" for name in names)
        for name in names:
            if name != "_" and (name in bound or (joins and name in local)):
                hint = f"use a new name; to make the two equal, add 'where new_name == {name}'"
                raise SourceError(f"the name '{name}' is bound twice", span, hint)
            bound.add(name)
        # `forall i, j in D` gives each name its own walk, and a fact gives them one tuple.
        for group in [names] if is_fact else [[name] for name in names]:
            walk = walk_over(source, group, context.symbols)
            items = [walk.item] if len(group) == 1 else untupled([walk.item])
            if len(items) != len(group):
                cause = f"{describe(source)} has {len(items)} columns, not {len(group)}"
                raise SourceError(cause, span)
            if (
                isinstance(source, Array)
                and sum(binder.op is not Op.WHERE for binder in walk.binders) > 1
            ):
                context.symbols.cells.add(scalar(walk.item).term)
            terms += walk.binders
            if len(terms) > MAX_DEPTH:
                raise too_deep(span)
            local = {**local, **dict(zip(group, items, strict=True))}
        if condition:
            test = formula(check(condition[-1], context._replace(local=local)))
            for part in test.args if test.op is Op.AND else [test]:
                if part.static:
                    terms.append(where(part, span))
                else:
                    conditions.append(part)
    meaning = check(body, context._replace(local=local))
    return Generator(tuple(terms), tuple(conditions), meaning, meaning.span)


def _quantifier(node: Node, context: Context) -> TypedTerm:
    keyword, *binders, body = node.children
    span = context.source.span(keyword)
    instances = replace(_instances(binders, body, context), span=span)
    op = Op.FORALL if keyword.type == "FORALL" else Op.EXISTS
    term = quantify(op, instances, formula(instances.body))
    context.symbols.quantifiers.add(term)
    return TypedTerm(term, Sort.BOOL, span)


def _generator(node: Node, context: Context) -> Generator:
    return _instances(node.children[1:], node.children[0], context)


_FORMS: dict[str, Callable[[Node, Context], Meaning]] = {
    **dict.fromkeys(_CHAINS, _chain),
    "equivalence": _arrow,
    "implication": _arrow,
    "negation": _negation,
    "quantifier": _quantifier,
    "comparison": _comparison,
    "range": _range,
    "slice": _slice,
    "sum": _sum,
    "product": _product,
    "signed": _signed,
    "power": _power,
    "tuple": _tuple,
    "collection": _collection,
    "index": _index,
    "call": _call,
    "generator": _generator,
}
