"""Statements become a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from kcompile.semantics.declarations import Declarations
from kcompile.semantics.defines import Define, check_depth
from kcompile.semantics.expression_context import Context
from kcompile.semantics.expressions import check
from kcompile.semantics.factor_statements import check_factors
from kcompile.semantics.foreign_includes import include_rules
from kcompile.semantics.includes import over
from kcompile.semantics.meanings import Sort, constant, formula, named_domain, resolved, scalar
from kcompile.semantics.symbol_table import Symbols
from kcompile.support.read_log import ReadLog
from kcompile.syntax.parser import Statement, spelling
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.program import Program, Query, Rule
from kcompile_runtime.ir.symbols import Kind, Role
from kcompile_runtime.ir.terms import Op, Term, walk

_LONGEST_NAME = 60


def check_program(
    statements: Sequence[Statement], constants: Mapping[str, int | Fraction], log: ReadLog
) -> Program:
    declarations = Declarations(constants, log)
    symbols = declarations.symbols
    includes = [statement for statement in statements if statement.tree.data == "include"]
    included: dict[int, Iterable[Rule]] = {}
    for statement in statements:
        if statement.tree.data not in ("rule", "include", "factor"):
            declarations.add(statement)
        elif statement.tree.data == "include" and not over(statement):
            included[id(statement)] = include_rules(statement, symbols, log)
    declarations.close(
        [
            spelling(statement.tree.children[1])
            for statement in statements
            if statement.tree.data == "domain"
        ]
    )
    for statement in filter(over, includes):
        included[id(statement)] = include_rules(statement, symbols, log)
    _work_out(symbols)

    rules: list[Rule] = []
    named: dict[str, Span] = {}
    for statement in statements:
        if statement.tree.data == "include":
            rules += included[id(statement)]
        elif statement.tree.data == "rule":
            rules.append(_rule(statement, symbols, named))
    factors = check_factors(statements, declarations)
    queries = [_query(each, symbols) for each in statements if each.tree.data == "query"]
    known = symbols.program
    variables = {name: known.variables[name] for name in symbols.names if name in known.variables}
    facts = {name: known.facts[name] for name in symbols.names if name in known.facts}
    facts |= {name: fact for name, fact in known.facts.items() if name not in facts}
    by_name = {query.name: query for query in queries}
    return Program(known.domains, facts, variables, tuple(_renamed(rules, named)), factors, by_name)


def _work_out(symbols: Symbols) -> None:
    """Check every declaration, used or not. Defines come last, as they may name any value."""
    found = []
    for name, span in symbols.names.items():
        symbols.start_statement()
        found.append((symbols.find(name, span), span))
    for declared, span in found:
        if isinstance(declared, Define) and not declared.parameters:
            symbols.start_statement()
            resolved(symbols.expander.expand(declared, (), span))


def _rule(statement: Statement, symbols: Symbols, named: dict[str, Span]) -> Rule:
    _, token, weight_node, colon, node = statement.tree.children
    source, span = statement.source, statement.span
    context = Context(symbols, source, {})
    symbols.start_statement()
    body = check_depth(formula(check(node, context)), span)
    symbols.recursions.tabulate(body)
    text = source.one_line(colon.end_pos, statement.end)
    name = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
    if token is not None:
        name = spelling(token)
        if name in named:
            first = Span(named[name].file, named[name].line)
            raise SourceError(f"there is already a rule '{name}', at {first}", source.span(token))
        named[name] = span
    if weight_node is None:
        return Rule(name, body, None, span, text)
    meaning = check(weight_node.children[1], context)
    weight = constant(meaning, "a weight")
    if weight < 0:
        hint = "to discourage something, make the weight positive and negate the formula with 'not'"
        raise SourceError("a weight cannot be negative", meaning.span, hint)
    for term in walk([body]):
        if term.op is Op.VARIABLE and symbols.program.variables[term.value].role is Role.HIDDEN:
            hint = "make it an output, or make the rule hard"
            cause = f"a soft rule cannot mention the hidden variable '{term.value}'"
            raise SourceError(cause, term.span, hint)
    rule = Rule(name, body, float(weight), span, text)
    is_implicit = body.op is Op.FORALL and body not in symbols.quantifiers
    if is_implicit and all(
        symbols.program.variables[variable].kind != Kind.REAL for variable in rule.variables
    ):
        # `all(x)` and `max(x) <= 1` are one formula, which costs its weight once.
        whole = Term(Op.AND, (body, Term(Op.TRUTH, (), True, span)), None, span)
        return replace(rule, body=check_depth(whole, span))
    return rule


def _query(statement: Statement, symbols: Symbols) -> Query:
    _, token, _ = statement.tree.children
    source, span = statement.source, statement.span
    symbols.start_statement()
    value = scalar(check(token, Context(symbols, source, {})))
    symbols.recursions.tabulate(check_depth(value.term, span))
    text = source.one_line(token.end_pos, statement.end).removeprefix("=").strip()
    is_formula, is_whole = value.type is Sort.BOOL, value.type is not Sort.REAL
    return Query(
        spelling(token), value.term, None, span, text, is_formula, is_whole, named_domain(value)
    )


def _renamed(rules: Iterable[Rule], named: Mapping[str, Span]) -> Iterator[Rule]:
    """The rules with unique names. A name that the user gave stays."""
    taken = set(named)
    repeats: Counter[str] = Counter()
    for rule in rules:
        name = rule.name
        while name in taken and named.get(name) is not rule.span:
            repeats[rule.name] += 1
            name = f"{rule.name} ({repeats[rule.name] + 1})"
        taken.add(name)
        yield rule if name == rule.name else replace(rule, name=name)
