"""Rewriting axioms into the EL++ normal forms."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from kcompile.axioms.axiom_types import Axiom, Constructor, Ontology, digest
from kcompile_runtime.methods.ontology.forms import ANONYMOUS, BOTTOM, TOP, NormalForms, is_nominal


def normalize(ontology: Ontology, axioms: Iterable[Axiom]) -> NormalForms:
    """Forms that the axioms entail, and that say all that their EL++ axioms say.

    An expression outside EL++ becomes a concept of which nothing more is known.
    """
    normalizer = _Normalizer(ontology)
    for axiom in axioms:
        for left, right in axiom.inclusions:
            ontology.check()
            normalizer.include(left, right)
    for role, concept in ontology.ranges:
        normalizer.forms["range"].add((role, normalizer.upper(concept)))
    return NormalForms.from_names({**normalizer.forms, **ontology.role_axioms}, ontology.classes)


class _Normalizer:
    def __init__(self, ontology: Ontology) -> None:
        self.ontology = ontology
        self.forms: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
        self._lowers: set[str] = set()
        self._uppers: set[str] = set()

    def include(self, left: str, right: str) -> None:
        ontology = self.ontology
        lowers, uppers = (
            ontology.parts(left, Constructor.OR),
            ontology.parts(right, Constructor.AND),
        )
        if len(lowers) > 1 and len(uppers) > 1:
            # Naming one side keeps the forms linear in the axiom's size.
            lowers = (self.lower(left),)
        for lower, upper in product(lowers, uppers):
            if lower in (BOTTOM, upper) or upper == TOP:
                continue
            above = ontology.expressions.get(upper)
            if above and above.shape in (Constructor.NOT, Constructor.SOME):
                self._bound_below(self.lower(lower), upper)
            else:
                self._bound_above(lower, upper)

    def _bound_below(self, name: str, right: str) -> None:
        """State that the concept of this name lies within `right`, taking `right` apart."""
        above = self.ontology.expressions.get(right)
        if above and above.shape is Constructor.NOT:
            self._meet([name, self.lower(above.args[0])], BOTTOM)
        elif above and above.shape is Constructor.SOME:
            filler = above.args[0]
            form = "relation" if is_nominal(name) and is_nominal(filler) else "exists_right"
            self.forms[form].add((name, above.role, self.upper(filler)))
        elif name != right:
            self.forms["subclass"].add((name, right))

    def _bound_above(self, left: str, name: str) -> None:
        """State that `left` lies within the concept of this name, taking `left` apart."""
        below = self.ontology.expressions.get(left)
        if below and below.shape is Constructor.AND:
            self._meet([self.lower(operand) for operand in below.args], name)
        elif below and below.shape is Constructor.SOME:
            self.forms["exists_left"].add((below.role, self.lower(below.args[0]), self._real(name)))
        elif name == BOTTOM:
            self.forms["empty"].add((left,))
        elif left != name:
            self.forms["instance" if is_nominal(left) else "subclass"].add((left, name))

    def _meet(self, concepts: list[str], name: str) -> None:
        first, *middle, last = concepts
        for concept in middle:
            joined = ANONYMOUS + digest([first, concept])
            self.forms["intersection"].add((first, concept, joined))
            first = joined
        if name == BOTTOM:
            self.forms["disjoint"].add((min(first, last), max(first, last)))
        else:
            self.forms["intersection"].add((first, last, name))

    def _real(self, name: str) -> str:
        """The name, or for BOTTOM a concept that is stated to be empty."""
        if name != BOTTOM:
            return name
        self.forms["empty"].add((ANONYMOUS + "nothing",))
        return ANONYMOUS + "nothing"

    def lower(self, concept: str) -> str:
        """The concept's name, for the left of an inclusion: the name includes the concept."""
        if concept in self.ontology.expressions and concept not in self._lowers:
            self._lowers.add(concept)
            for part in self.ontology.parts(concept, Constructor.OR):
                self._bound_above(part, concept)
        return concept

    def upper(self, concept: str) -> str:
        """The concept's name, for the right of an inclusion: the concept includes the name."""
        if concept in self.ontology.expressions and concept not in self._uppers:
            self._uppers.add(concept)
            for part in self.ontology.parts(concept, Constructor.AND):
                self._bound_below(concept, part)
        return self._real(concept)
