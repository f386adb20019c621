"""The functions that judge a whole graph or sequence: `path`, `connected` and `matches`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kcompile.semantics.meanings import (
    Array,
    Generator,
    ItemGroup,
    Meaning,
    Slice,
    TypedTerm,
    Whole,
    Word,
    formula,
    number,
    resolved,
    scalar,
)
from kcompile.semantics.pattern_automata import automaton_of
from kcompile.semantics.typed_operators import code_for, truth
from kcompile.semantics.walks import (
    KnownNames,
    Walk,
    columns_of,
    contains,
    place_on,
    select,
    walk_over,
)
from kcompile.support.term_chains import connect
from kcompile_runtime.errors import SourceError, Span
from kcompile_runtime.ir.index_checks import check_indices
from kcompile_runtime.ir.symbols import Domain, Fact, Kind
from kcompile_runtime.ir.terms import Op, Term, free_names


def path(used: Meaning, ends: Meaning, span: Span, names: KnownNames) -> TypedTerm:
    edges, uses = _uses("path", resolved(used), span, names)
    ends = resolved(ends)
    route = truth(Op.PATH, (uses, _marks(edges, ends, span, names)), span, edges.name)
    # An end that a variable puts outside the graph leaves one mark, and so no path.
    checks = _node_checks(edges, ends, names, with_variables=False)
    return replace(route, term=connect(Op.AND, [route.term, *checks], span))


def connected(graph: Meaning, nodes: Meaning, span: Span, names: KnownNames) -> TypedTerm:
    graph, nodes = resolved(graph), resolved(nodes)
    if isinstance(graph, Whole) and isinstance(graph.of, Fact) and len(graph.of.domains) == 2:
        edges, uses = graph.of, list[Term]()
    else:
        edges, *uses = _uses("connected", graph, span, names, "a fact of edges, or ")
    joined = truth(Op.CONNECTED, (*uses, _marks(edges, nodes, span, names)), span, edges.name)
    checks = _node_checks(edges, nodes, names, with_variables=True)
    return replace(joined, term=connect(Op.AND, [joined.term, *checks], span))


def _node_checks(
    edges: Fact, nodes: Meaning, names: KnownNames, with_variables: bool
) -> Iterator[Term]:
    """Refuse a node that the graph lacks, since it would get no mark and so be ignored.

    One that depends on an outer quantifier becomes a true formula that uses it as an index.
    """
    domain = edges.domains[0]
    for binders, node in _possible_nodes(nodes, domain, names, with_variables):
        place = place_on(domain, iter([node]), node.span)
        check = Term(Op.LESS_EQUAL, (number(0, node.span).term, place), None, node.span)
        check = Term(Op.FORALL, (*binders, check), None, node.span) if binders else check
        if free_names(check, {}):
            yield check
            continue
        try:
            check_indices(check, names.program)
        except SourceError as error:
            if error.span is not place.span:
                raise
            raise SourceError(
                f"this may mark a node that the graph '{edges.name}' lacks: {error.cause}",
                node.span,
                "declare a domain of all the nodes, even those without edges, and use it in both",
            ) from None


def _possible_nodes(
    nodes: Meaning, domain: Domain, names: KnownNames, with_variables: bool
) -> Iterator[Walk]:
    """Each value that a collection could hold. An array has only the graph's own nodes."""
    if isinstance(nodes, Whole | Slice):
        yield walk_over(nodes, ["_"], names)
    elif not isinstance(nodes, Array):
        for item in nodes.items if isinstance(nodes, ItemGroup) else [nodes]:
            binders, node = (item.binders, item.body) if isinstance(item, Generator) else ((), item)
            if code_for(node, domain).term.static:
                yield Walk(binders, node)
                continue
            if not with_variables:
                continue
            term = scalar(node).term
            choices = names.program.variables[term.value].domain if term.op is Op.VARIABLE else None
            if choices is None:
                raise SourceError("a marked node must be a constant or a single choice", node.span)
            yield walk_over(Whole(choices, node.span), ["_"], names)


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
        if _open_column(nodes).size != edges.domains[0].size:
            name, domain = nodes.variable.name, edges.domains[0].name
            raise SourceError(f"'{name}' must have one element for each {domain}", nodes.span)
        marked = formula(select(nodes, [node.item]))
    else:
        marked = contains(nodes, node.item, span, names)
    return Term(Op.EACH, (*node.binders, marked), None, span)


def _open_column(array: Array) -> Domain:
    """What the next index picks from: the first slice's column, or else the first without one."""
    columns = [column for axis in array.variable.axes for column in columns_of(axis)]
    slices = (at for at, index in enumerate(array.indices) if isinstance(index, Slice))
    return columns[next(slices, len(array.indices))]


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
