"""Linear rules at one size, as flat arrays: a graph of `and` and `or` over linear constraints."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kcompile_runtime.direct.lowering.blocks import shape_of
from kcompile_runtime.direct.lowering.linear_conjuncts import LinearConjuncts
from kcompile_runtime.direct.lowering.linear_entries import monomials
from kcompile_runtime.direct.lowering.reals import DOUBLE_ROUNDING
from kcompile_runtime.ir.static import Scope, bind, evaluate
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.terms import Op, Term, free_names

# The kinds of node. The first four compare a sum with 0, and APART is one side of a `!=`.
EQUAL, AT_MOST, BELOW, APART, GUARD, ALL, ANY = range(7)
EXACT_ONE, ROUNDED_ONE, FIRST_KNOWN = range(3)
UNITS = [[1.0, 0.0], [1.0, DOUBLE_ROUNDING]]
"""The first two parameters, each with its rounding: for a coefficient, and for a constant."""
_CONSTRAINTS = {Op.EQUAL: EQUAL, Op.LESS_EQUAL: AT_MOST, Op.LESS: BELOW}
_NO_TARGET = -1


class Graph(NamedTuple):
    """Node i has the entries from `starts[i]` to `starts[i + 1]`, and follows its children.

    An entry's coefficient is its factor times a *parameter*, a number that each row knows. In a
    constraint it multiplies the output at `targets` among the part's, or 1 just past the last. A
    guard holds if its one coefficient is positive. The targets of ALL and ANY are their children.

    A *part* has a run of nodes and a run of `columns`, and shares no output with another.
    """

    kinds: Ints
    starts: Ints
    targets: Ints
    parameters: Ints
    factors: NDArray[np.float64]
    part_nodes: Ints
    part_columns: Ints
    columns: Ints


class KnownTerm(NamedTuple):
    """A parameter for each instance of the scope: a formula's truth, or a number."""

    rule: int
    term: Term
    scope: Scope
    is_formula: bool


class LinearSystem:
    """The columns are the elements of the real outputs, of which there are `unknowns`.

    `rules` has the rule that demands each node, or -1 if only other nodes read it. For each entry,
    `entry_nodes` has its node, and `entry_columns` its column, or `unknowns` if it has none.
    """

    def __init__(self, conjuncts: LinearConjuncts, sizes: Mapping[str, int]) -> None:
        lengths = (math.prod(shape_of(output, sizes)) for output in conjuncts.outputs)
        *starts, self.unknowns = accumulate(lengths, initial=0)
        names = (output.name for output in conjuncts.outputs)
        builder = _GraphBuilder(conjuncts, dict(zip(names, starts, strict=True)))
        top, demanded = Scope(conjuncts.program, sizes=sizes), []
        for rule, binders, formula in conjuncts.found:
            demanded.append((rule, builder.nodes(rule, formula, bind(binders, top)[0], {})))
        self.known, self.parameter_count = builder.known, builder.parameter_count
        kinds = np.concatenate(builder.kinds)
        rules = np.full(len(kinds), -1)
        for rule, nodes in demanded:
            rules[nodes] = rule
        self._sort_by_part(kinds, rules, *map(np.concatenate, zip(*builder.entries, strict=True)))

    def _sort_by_part(
        self, kinds: Ints, rules: Ints, nodes: Ints, targets: Ints, parameters: Ints, factors: Any
    ) -> None:
        count, size = len(kinds), len(kinds) + self.unknowns
        is_child = kinds[nodes] > GUARD
        is_output = ~is_child & (targets != _NO_TARGET)
        linked = is_child | is_output
        ends = nodes[linked], (targets + count * is_output)[linked]
        _, labels = connected_components(coo_array((np.ones(len(ends[0])), ends), (size, size)))
        # An output that no rule mentions is in no part.
        parts, node_parts = np.unique(labels[:count], return_inverse=True)
        mentioned = np.unique(targets[is_output])
        column_parts = np.searchsorted(parts, labels[count + mentioned])
        # Short constraints first keep the solver's factors sparse. Gates come last, in their order.
        lengths = np.where(kinds > GUARD, len(nodes) + 1, np.bincount(nodes, minlength=count))
        node_order, part_nodes = _grouped(node_parts, len(parts), lengths)
        column_order, part_columns = _grouped(column_parts, len(parts))
        renumbered, places = np.argsort(node_order), np.zeros(self.unknowns, np.int64)
        places[mentioned] = np.argsort(column_order) - part_columns[column_parts]
        local = np.diff(part_columns)[node_parts[nodes]]
        local[is_child] = renumbered[targets[is_child]]
        local[is_output] = places[targets[is_output]]
        order, starts = _grouped(renumbered[nodes], count)
        self.graph = Graph(
            kinds[node_order],
            starts,
            local[order],
            parameters[order],
            factors[order],
            part_nodes,
            part_columns,
            mentioned[column_order],
        )
        self.rules = rules[node_order]
        self.entry_nodes = renumbered[nodes][order]
        self.entry_columns = np.where(is_output, targets, self.unknowns)[order]

    def part_sizes(self) -> tuple[Ints, Ints]:
        """How many constraints each part has, and how many outputs."""
        before = np.concatenate([[0], np.cumsum(self.graph.kinds < GUARD)])
        return np.diff(before[self.graph.part_nodes]), np.diff(self.graph.part_columns)

    @property
    def is_affine(self) -> bool:
        """Whether it is only equations that always hold, with one matrix for all rows."""
        coefficients = self.graph.parameters[self.entry_columns < self.unknowns]
        return bool((self.graph.kinds == EQUAL).all() and (coefficients == EXACT_ONE).all())


def _grouped(groups: Ints, count: int, *within: Ints) -> tuple[Ints, Ints]:
    """The stable order that sorts by group and `within` it, and where each group then starts."""
    lengths = np.bincount(groups, minlength=count)
    return np.lexsort((*within, groups)), np.concatenate([[0], lengths.cumsum()])


class _GraphBuilder:
    """Makes a formula's node in each instance of a flat scope."""

    def __init__(self, conjuncts: LinearConjuncts, first_columns: Mapping[str, int]) -> None:
        self._is_known, self._first_columns = conjuncts.is_known, first_columns
        self._count, self.parameter_count = 0, FIRST_KNOWN
        self._free_names: dict[Term, frozenset[str]] = {}
        self.known: list[KnownTerm] = []
        none = np.zeros(0, np.int64)
        self.kinds = [none]
        self.entries: list[tuple[Any, ...]] = [(none, none, none, np.zeros(0))]

    def nodes(self, rule: int, term: Term, scope: Scope, made: dict[Term, Ints]) -> Ints:
        """`made` has the formulas that were lowered in this scope before."""
        if term not in made:
            is_empty = not scope.shape[0]
            made[term] = np.zeros(0, np.int64) if is_empty else self._lower(rule, term, scope, made)
        return made[term]

    def _lower(self, rule: int, term: Term, scope: Scope, made: dict[Term, Ints]) -> Ints:
        op, args = term.op, term.args
        if term.static:
            return self._add(self._new(GUARD, scope), factors=scope.spread(evaluate(term, scope)))
        if self._is_known(term):
            truths = self._parameters(KnownTerm(rule, term, scope, is_formula=True))
            return self._add(self._new(GUARD, scope), parameters=truths)
        if op in _CONSTRAINTS:
            return self._constraint(rule, _CONSTRAINTS[op], args, scope)
        if op is Op.FORALL or op is Op.EXISTS:
            inner, parents = bind(args[:-1], scope)
            instances = self.nodes(rule, args[-1], inner, {})
            gates = self._new(ALL if op is Op.FORALL else ANY, scope)
            self._add(gates[parents], instances)
            return gates
        if op is Op.NOT_EQUAL:
            children = [self._constraint(rule, APART, sides, scope) for sides in (args, args[::-1])]
        else:
            children = [self.nodes(rule, arg, scope, made) for arg in args]
        gates = self._new(ALL if op is Op.AND else ANY, scope)
        for child in children:
            self._add(gates, child)
        return gates

    def _constraint(self, rule: int, kind: int, sides: tuple[Term, ...], scope: Scope) -> Ints:
        nodes = self._new(kind, scope)
        for side, sign in zip(sides, (1, -1), strict=True):
            for part in monomials(side, scope, self._is_known):
                kept = np.flatnonzero(part.factors)
                parameters: Any = EXACT_ONE if part.unknown else ROUNDED_ONE
                if part.known and len(kept):
                    known = KnownTerm(rule, part.known, part.scope.take(kept), is_formula=False)
                    parameters = self._parameters(known)
                columns = part.columns(self._first_columns, _NO_TARGET)[kept]
                self._add(nodes[part.parents[kept]], columns, parameters, sign * part.factors[kept])
        return nodes

    def _parameters(self, known: KnownTerm) -> Ints:
        """Each instance's parameter. Instances that agree on the names that it reads share one."""
        scope, names = known.scope, sorted(free_names(known.term, self._free_names))
        codes = np.stack([scope.spread(0), *(scope.spread(scope.codes[name]) for name in names)])
        distinct, inverse = np.unique(codes, axis=1, return_inverse=True)
        own = replace(
            scope, codes=dict(zip(names, distinct[1:], strict=True)), shape=distinct.shape[1:]
        )
        self.known.append(known._replace(scope=own))
        first, self.parameter_count = self.parameter_count, self.parameter_count + own.shape[0]
        return first + inverse.ravel()

    def _new(self, kind: int, scope: Scope) -> Ints:
        first, self._count = self._count, self._count + scope.shape[0]
        self.kinds.append(np.full(scope.shape[0], kind))
        return np.arange(first, self._count)

    def _add(
        self, nodes: Ints, targets: Any = _NO_TARGET, parameters: Any = EXACT_ONE, factors: Any = 1
    ) -> Ints:
        entries = np.broadcast_arrays(nodes, targets, parameters, np.asarray(factors, np.float64))
        self.entries.append(tuple(entries))
        return nodes
