"""What an ontology says about the classes of one individual, as Boolean inclusions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

import networkx as nx

from kcompile.axioms.axiom_types import Axiom, Constructor, Ontology
from kcompile.axioms.forgetting import Clause, eliminate
from kcompile_runtime.methods.ontology.forms import (
    ANONYMOUS,
    BOTTOM,
    TOP,
    is_class,
    is_nominal,
    short_name,
)

Pair = tuple[str, str]
_PART_OF = re.compile(r"(is[ _]?)?part[ _]?of|BFO[:_]0000050", re.IGNORECASE)


@dataclass
class Theory:
    """Inclusions between Boolean expressions. The two common shapes are held apart."""

    ontology: Ontology
    is_a: set[Pair] = field(default_factory=set)
    disjoint: set[Pair] = field(default_factory=set)
    others: dict[Pair, int] = field(default_factory=dict)
    """The line of each other inclusion."""

    def add(self, left: str, right: str, line: int = 0) -> None:
        ontology = self.ontology
        ontology.check()
        lowers, uppers = (
            ontology.parts(left, Constructor.OR),
            ontology.parts(right, Constructor.AND),
        )
        if len(lowers) > 1 and len(uppers) > 1:
            lowers, uppers = (left,), (right,)
        for lower, upper in product(lowers, uppers):
            premises = ontology.parts(lower, Constructor.AND)
            if lower == BOTTOM or upper == TOP or upper in premises:
                continue
            if lower in ontology.parts(upper, Constructor.OR):
                continue
            denied = ontology.parts(upper, Constructor.NOT) if upper in ontology.expressions else ()
            together = {*premises, *denied}
            if is_class(lower) and is_class(upper):
                self.is_a.add((lower, upper))
            elif (
                (upper == BOTTOM or denied) and len(together) == 2 and all(map(is_class, together))
            ):
                self.disjoint.add((min(together), max(together)))
            else:
                self.others[lower, upper] = min(line, self.others.get((lower, upper), line))

    def drop_crossed_disjointness(self, plain: set[Pair]) -> int:
        """Drop each pair that has a common descendant only by the edges that are not `plain`."""
        graphs = nx.DiGraph(sorted(plain)), nx.DiGraph(sorted(self.is_a))
        members = {member for pair in self.disjoint for member in pair}
        before, after = (
            {
                member: {member, *(nx.ancestors(graph, member) if member in graph else ())}
                for member in members
            }
            for graph in graphs
        )
        crossed = {(a, b) for a, b in self.disjoint if after[a] & after[b] != before[a] & before[b]}
        self.disjoint -= crossed
        return len(crossed)

    def project(self, kept: list[str]) -> tuple[Theory, list[str]]:
        """What this entails about the kept classes, and the other concepts that it still needs."""
        numbers = {name: number for number, name in enumerate(kept, 1)}
        clauses = eliminate(self._clauses(numbers), len(kept), self.ontology.check)
        names, ontology, projected = ["", *numbers], self.ontology, Theory(self.ontology)
        extra = sorted(
            {abs(literal) for clause in clauses for literal in clause if abs(literal) > len(kept)}
        )
        for number in extra:
            if names[number] in ontology.expressions:
                names[number] = f"expression {number}"
        for clause in clauses:
            projected.add(
                ontology.both(names[-signed] for signed in clause if signed < 0),
                ontology.either(names[signed] for signed in clause if signed > 0),
            )
        return projected, [names[number] for number in extra]

    def _clauses(self, numbers: dict[str, int]) -> list[Clause]:
        """Clauses over `numbers`, which gains the other classes and the expressions."""
        clauses: list[Clause] = []

        def literal(concept: str) -> int:
            if concept in numbers:
                return numbers[concept]
            expression = self.ontology.expressions.get(concept)
            if expression and expression.shape is Constructor.NOT:
                return -literal(expression.args[0])
            number = numbers[concept] = len(numbers) + 1
            if expression:
                sign = 1 if expression.shape is Constructor.AND else -1
                args = [sign * literal(operand) for operand in expression.args]
                clauses.extend(frozenset({-sign * number, operand}) for operand in args)
                clauses.append(frozenset({sign * number, *(-operand for operand in args)}))
            return number

        parts = self.ontology.parts
        for left, right in sorted({*self.is_a, *self.others}):
            premises = [-literal(part) for part in parts(left, Constructor.AND) if part != TOP]
            options = [literal(part) for part in parts(right, Constructor.OR) if part != BOTTOM]
            clauses.append(frozenset(premises + options))
        clauses.extend(frozenset({-literal(a), -literal(b)}) for a, b in sorted(self.disjoint))
        return clauses


class Weakener:
    """Replaces what a row of labels cannot show by whichever of true and false claims less.

    A restriction on one of the `wholes` roles, where it is concluded, reads as its filler.
    """

    def __init__(self, ontology: Ontology, wholes: Iterable[str] = ()) -> None:
        self.ontology = ontology
        self.wholes = frozenset(wholes)
        self._known: dict[tuple[str, bool], tuple[str, frozenset[str]]] = {}

    def theory(self, axioms: Iterable[Axiom]) -> tuple[Theory, Counter[str]]:
        """The weakened axioms, and how many lost something, each under one of its kinds."""
        theory, left_out = Theory(self.ontology), Counter[str]()
        for axiom in axioms:
            lost: set[str] = set()
            for left, right in axiom.inclusions:
                (lower, first), (upper, second) = (
                    self._weaken(left, False),
                    self._weaken(right, True),
                )
                lost |= {"individual"} if is_nominal(left) else first | second
                theory.add(lower, upper, axiom.line)
            if lost:
                left_out[max(lost)] += 1
        return theory, left_out

    def _weaken(self, concept: str, concluded: bool) -> tuple[str, frozenset[str]]:
        """The Boolean concept, and the kinds of expression that it lacks."""
        if is_nominal(concept):
            return TOP if concluded else BOTTOM, frozenset({"individual"})
        if not concept.startswith(ANONYMOUS):
            return concept, frozenset()
        if (concept, concluded) not in self._known:
            self._known[concept, concluded] = self._rewrite(concept, concluded)
        return self._known[concept, concluded]

    def _rewrite(self, concept: str, concluded: bool) -> tuple[str, frozenset[str]]:
        ontology = self.ontology
        shape, args, role = ontology.expressions[concept]
        if shape is Constructor.SOME and concluded and role in self.wholes:
            # Of a whole, only its classes pass to the part: what it is not says nothing.
            parts = ontology.parts(args[0], Constructor.AND)
            classes = [part for part in parts if is_class(part)]
            return ontology.both(classes), frozenset([shape.value] * (len(classes) < len(parts)))
        if shape not in (Constructor.AND, Constructor.OR, Constructor.NOT):
            return TOP if concluded else BOTTOM, frozenset({shape.value})
        weakened = [
            self._weaken(operand, concluded != (shape is Constructor.NOT)) for operand in args
        ]
        concepts, lost = (
            [weaker for weaker, _ in weakened],
            frozenset().union(*(dropped for _, dropped in weakened)),
        )
        if shape is Constructor.NOT:
            return ontology.complement(concepts[0]), lost
        return (ontology.both if shape is Constructor.AND else ontology.either)(concepts), lost


def part_of_roles(ontology: Ontology, roles: Iterable[str]) -> set[str]:
    """The roles that are called part-of, by id, label or cross-reference, and their sub-roles."""
    graph = nx.DiGraph(sorted(ontology.role_axioms.get("subrole", ())))
    graph.add_nodes_from(roles)
    called = [
        role
        for role in graph
        if any(map(_PART_OF.fullmatch, [short_name(role), *ontology.role_aliases.get(role, ())]))
    ]
    return {included for role in called for included in (role, *nx.ancestors(graph, role))}
