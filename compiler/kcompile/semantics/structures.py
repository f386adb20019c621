"""The functions that judge a whole graph or sequence: `path`, `connected` and `matches`."""

from __future__ import annotations

from kcompile.semantics.meanings import (
    Array,
    Meaning,
    TypedTerm,
    Whole,
    Word,
    formula,
    resolved,
    scalar,
)
from kcompile.semantics.pattern_automata import automaton_of
from kcompile.semantics.typed_operators import truth
from kcompile.semantics.walks import KnownNames, contains, select, walk_over
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.symbols import Fact, Kind
from kcompile_runtime.ir.terms import Op, Term


def path(used: Meaning, ends: Meaning, span: Span, names: KnownNames) -> TypedTerm:
    edges, uses = _uses("path", resolved(used), span, names)
    return truth(Op.PATH, (uses, _marks(edges, resolved(ends), span, names)), span, edges.name)


def connected(graph: Meaning, nodes: Meaning, span: Span, names: KnownNames) -> TypedTerm:
    graph, nodes = resolved(graph), resolved(nodes)
    if isinstance(graph, Whole) and isinstance(graph.of, Fact) and len(graph.of.domains) == 2:
        return truth(Op.CONNECTED, [_marks(graph.of, nodes, span, names)], span, graph.of.name)
    edges, uses = _uses("connected", graph, span, names, "a fact of edges, or ")
    return truth(Op.CONNECTED, (uses, _marks(edges, nodes, span, names)), span, edges.name)


def _uses(
    function: str, used: Meaning, span: Span, names: KnownNames, otherwise: str = ""
) -> tuple[Fact, Term]:
    edges = used.variable.axes[-1] if isinstance(used, Array) else None
    if not (
        isinstance(used, Array)
        and used.variable.kind is Kind.BOOL
        and isinstance(edges, Fact)
        and len(edges.domains) == 2
    ):
        raise SourceError(
            f"{function}'s first argument must be {otherwise}a bool array "
            "indexed by a fact of edges",
            used.span,
            "declare 'fact edge(Node, Node)' and 'output used[edge]: bool'",
        )
    edge = walk_over(Whole(edges, span), ["_"], names)
    return edges, Term(Op.EACH, (*edge.binders, formula(select(used, [edge.item]))), None, span)


def _marks(edges: Fact, nodes: Meaning, span: Span, names: KnownNames) -> Term:
    if edges.domains[0].values != edges.domains[1].values:
        raise SourceError(f"both columns of '{edges.name}' must have the same domain", span)
    node = walk_over(Whole(edges.domains[0], span), ["_"], names)
    if isinstance(nodes, Array):
        if nodes.variable.shape[-1] != edges.domains[0].size:
            name, domain = nodes.variable.name, edges.domains[0].name
            raise SourceError(f"'{name}' must have one element for each {domain}", nodes.span)
        marked = formula(select(nodes, [node.item]))
    else:
        marked = contains(nodes, node.item, span, names)
    return Term(Op.EACH, (*node.binders, marked), None, span)


def matches(array: Meaning, pattern: Meaning, span: Span, names: KnownNames) -> TypedTerm:
    is_quoted = pattern.span.source_line.startswith(("'", '"'), pattern.span.column - 1)
    if not (isinstance(pattern, Word) and is_quoted):
        hint = 'write it in quotes: matches(tag, "O* (B I*)+")'
        raise SourceError("the second argument of matches must be a pattern", pattern.span, hint)
    array = resolved(array)
    if isinstance(array, Array) and array.variable.kind is not Kind.REAL:
        walk = walk_over(array, ["_"], names)
        if sum(binder.op is not Op.WHERE for binder in walk.binders) == 1:
            domain = array.variable.domain
            automaton = automaton_of(pattern.text, domain, pattern.span, names.log.check)
            each = Term(Op.EACH, (*walk.binders, scalar(walk.item).term), None, span)
            return truth(Op.MATCHES, [each], span, tuple(automaton))
    raise SourceError(
        "the first argument of matches must be an array of bools or choices with one axis",
        array.span,
        "for the rows of a grid, write 'forall r in ...: matches(x[r, :], ...)'",
    )
