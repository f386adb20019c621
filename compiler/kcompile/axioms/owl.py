"""Reading OWL and RDFS axioms from their triples."""

from __future__ import annotations

from collections.abc import Iterator

from kcompile.axioms.axiom_types import Constructor, Ontology, digest
from kcompile.axioms.conversion_worker import DISJOINT_MARK
from kcompile.axioms.triples import OWL, RDF, Triples, read_triples, text_of
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.methods.ontology.forms import ANONYMOUS, BOTTOM, TOP, nominal

MAX_NESTING = 64

RDFS = "http://www.w3.org/2000/01/rdf-schema#"
_XSD = "http://www.w3.org/2001/XMLSchema#"
_VOCABULARY = (OWL, RDF, RDFS, _XSD, "http://www.w3.org/2003/11/swrl")
_TYPE = RDF + "type"
_REPLACED_BY = "http://purl.obolibrary.org/obo/IAO_0100001"
_OBSOLETE_CLASS = "http://www.geneontology.org/formats/oboInOwl#ObsoleteClass"
_CLASS_TYPES = frozenset({OWL + "Class", RDFS + "Class", OWL + "DeprecatedClass"})
_DATATYPES = frozenset({RDFS + "Literal", OWL + "real", OWL + "rational"})
_DATATYPE_TYPES = frozenset({RDFS + "Datatype", OWL + "DataRange"})
# Said of a node without a name, these state an axiom and do not describe it.
_AXIOM_PREDICATES = frozenset(
    OWL + name for name in ("equivalentClass", "disjointWith", "sameAs", "differentFrom")
)
_CONSTRUCTORS = tuple(OWL + name for name in ("intersectionOf", "unionOf", "complementOf", "oneOf"))
_TRAITS = ("Functional", "InverseFunctional", "Symmetric", "Asymmetric", "Reflexive", "Irreflexive")
# Predicates and types that state an axiom of which neither rules nor normal forms keep anything.
_UNUSED = {
    **{f"{OWL}{trait}Property": "property axiom" for trait in _TRAITS},
    **{OWL + name: "property axiom" for name in ("inverseOf", "propertyDisjointWith", "hasKey")},
    OWL + "AllDisjointProperties": "property axiom",
    **{OWL + name: "individual" for name in ("differentFrom", "AllDifferent")},
    OWL + "NegativePropertyAssertion": "individual",
    OWL + "imports": "import",
    "http://www.w3.org/2003/11/swrl#Imp": "SWRL rule",
}
_ROLE_PREDICATES = frozenset(
    {RDFS + "subPropertyOf", RDFS + "domain", RDFS + "range"}
    | {OWL + "equivalentProperty", OWL + "propertyChainAxiom"}
)
_CLASS_PREDICATES = {
    "subclassof": RDFS + "subClassOf",
    "equivalentclass": OWL + "equivalentClass",
    "disjointwith": OWL + "disjointWith",
}


def read_owl(ontology: Ontology) -> None:
    """Add the axioms of the ontology's file."""
    _OwlReader(read_triples(ontology.file, ontology.check), ontology).read()


def _is_blank(node: str) -> bool:
    return node.startswith(ANONYMOUS)


class _OwlReader:
    def __init__(self, triples: Triples, ontology: Ontology) -> None:
        self.triples = triples
        self.ontology = ontology
        self._concepts: dict[str, str] = {}
        self._fingerprints: dict[str, str] = {}
        self._roles: set[str] = set()
        self._heights: dict[str, int] = {}

    def read(self) -> None:
        ontology = self.ontology
        for subject, predicate, value in self._statements():
            unused = _UNUSED.get(value if predicate == _TYPE else predicate)
            if unused and not (_is_blank(subject) and predicate == OWL + "inverseOf"):
                ontology.left_out[unused] += 1
            elif predicate in _ROLE_PREDICATES:
                self._read_role_axiom(subject, predicate, value)
            else:
                self._read_axiom(subject, predicate, value)
        # Only now is it known which names are classes and roles, for files need not declare them.
        classes, roles = set(ontology.classes), set(self._roles)
        for subject, predicate, value in self._statements():
            self._read_assertion(subject, predicate, value, classes, roles)
        for name in filter(self._is_obsolete, ontology.classes):
            successors = self._values(name, _REPLACED_BY)
            ontology.retired[name] = text_of(min(successors)) if successors else None

    def _statements(self) -> Iterator[tuple[str, str, str]]:
        for subject, statements in self.triples.items():
            self.ontology.check()
            built_in = subject.startswith(_VOCABULARY) and subject not in (TOP, BOTTOM)
            if not (built_in or self._is_data(subject) or self._is(subject, "Axiom")):
                for predicate, values in statements.items():
                    yield from ((subject, predicate, value) for value in values)

    def _read_axiom(self, subject: str, predicate: str, value: str) -> None:
        ontology, concept = self.ontology, self._concept
        if predicate == RDFS + "subClassOf":
            ontology.include(concept(subject), concept(value))
        elif predicate == OWL + "equivalentClass":
            if not self._is_data(value):
                ontology.equate(concept(subject), concept(value))
        elif predicate == OWL + "disjointWith":
            # Files often state both directions, and they are one axiom.
            if subject <= value or subject not in self._values(value, predicate):
                ontology.separate([concept(subject), concept(value)])
        elif predicate == OWL + "disjointUnionOf":
            members = [concept(member) for member in self._list(value)]
            if not subject.startswith(DISJOINT_MARK):
                ontology.equate(concept(subject), ontology.either(members))
            ontology.separate(members)
        elif predicate in _CONSTRUCTORS and not _is_blank(subject):
            ontology.equate(concept(subject), self._construct(predicate, value, 0))
        elif predicate == _TYPE and value == OWL + "AllDisjointClasses":
            members = self._list(self._only(subject, OWL + "members"))
            ontology.separate([concept(member) for member in members])
        elif predicate == _TYPE and value == OWL + "TransitiveProperty":
            ontology.add_role_axiom([self._role(subject)] * 2, self._role(subject))
        elif predicate == _TYPE and value in _CLASS_TYPES and not _is_blank(subject):
            concept(subject)
        elif predicate == _TYPE and value == OWL + "ObjectProperty":
            self._role(subject)
        elif predicate.startswith((OWL, RDF, RDFS)):
            meant = _CLASS_PREDICATES.get(predicate.rpartition("#")[2].lower())
            if meant:
                raise self._fault(f"there is no <{predicate}>; write <{meant}>")

    def _read_assertion(
        self, subject: str, predicate: str, value: str, classes: set[str], roles: set[str]
    ) -> None:
        ontology = self.ontology
        anonymous = _is_blank(subject) or (_is_blank(value) and predicate != _TYPE)
        if predicate == RDFS + "label" and subject in roles:
            ontology.role_aliases.setdefault(subject, []).append(text_of(value))
        elif predicate == _TYPE and (value == TOP or not value.startswith(_VOCABULARY)):
            # A type that no axiom mentions, such as an author's foaf:Person, is not a column.
            if anonymous or not (value in classes or value == TOP or _is_blank(value)):
                ontology.left_out["individual"] += 1
            else:
                ontology.include(nominal(subject), self._concept(value))
        elif predicate in roles or predicate == OWL + "sameAs":
            if anonymous or value.startswith('"'):
                ontology.left_out["individual"] += 1
            elif predicate in roles:
                ontology.include(nominal(subject), ontology.some(predicate, nominal(value)))
            else:
                ontology.equate(nominal(subject), nominal(value))
        elif self._is(predicate, "DatatypeProperty"):
            ontology.left_out["individual"] += 1

    def _read_role_axiom(self, subject: str, predicate: str, value: str) -> None:
        ontology = self.ontology
        if self._is(subject, "AnnotationProperty") or self._is(subject, "OntologyProperty"):
            return
        if self._is_data_property(subject):
            ontology.left_out["property axiom"] += 1
            return
        role = self._role(subject)
        if predicate == RDFS + "domain":
            ontology.include(ontology.some(role, TOP), self._concept(value))
        elif predicate == RDFS + "range":
            ontology.add_range(role, self._concept(value))
        elif predicate == OWL + "propertyChainAxiom":
            if chain := self._list(value):
                ontology.add_role_axiom([self._role(link) for link in chain], role)
        else:
            ontology.add_role_axiom([role], self._role(value))
            if predicate == OWL + "equivalentProperty":
                ontology.add_role_axiom([self._role(value)], role)

    def _concept(self, node: str, depth: int = 0) -> str:
        if node.startswith('"'):
            raise self._fault(f"the text {text_of(node)!r} stands where a class belongs")
        if not _is_blank(node):
            if node == RDFS + "Resource":
                return TOP
            if node not in (TOP, BOTTOM):
                self.ontology.classes.add(node)
            return node
        if node not in self._concepts:
            self._check_depth(depth)
            concept = self._concepts[node] = self._expression(node, depth + 1)
            self._check_depth(self._height(concept))
        return self._concepts[node]

    def _expression(self, node: str, depth: int) -> str:
        ontology, statements = self.ontology, self.triples.get(node, {})
        for constructor in _CONSTRUCTORS:
            if constructor in statements:
                return self._construct(constructor, self._only(node, constructor), depth)
        if OWL + "onProperty" not in statements and OWL + "onProperties" not in statements:
            raise self._fault("a class without a name has no definition either")
        roles = self._values(node, OWL + "onProperty")
        counted = any(
            predicate.startswith(OWL) and predicate.endswith("ardinality")
            for predicate in statements
        )
        fillers = ("someValuesFrom", "allValuesFrom", "hasValue", "onClass")
        key = next((OWL + filler for filler in fillers if OWL + filler in statements), None)
        filler = self._only(node, key) if key else TOP
        if not roles or self._is_data_property(roles[0]) or self._is_data(filler):
            key = None
        if key == OWL + "hasValue":
            return ontology.some(self._role(roles[0]), self._individual(filler))
        args = [self._concept(filler, depth)] if key else []
        if key == OWL + "someValuesFrom":
            return ontology.some(self._role(roles[0]), args[0])
        if key == OWL + "allValuesFrom":
            return ontology.build(Constructor.ALL, args, self._role(roles[0]))
        shape = Constructor.CARDINALITY if counted else Constructor.OTHER
        return ontology.build(shape, args, self._fingerprint(node))

    def _construct(self, constructor: str, value: str, depth: int) -> str:
        ontology = self.ontology
        if constructor == OWL + "complementOf":
            return ontology.complement(self._concept(value, depth))
        members = self._list(value)
        if constructor == OWL + "oneOf":
            if any(member.startswith('"') for member in members):
                raise self._fault("owl:oneOf in a class lists individuals, not texts or numbers")
            return ontology.either(map(self._individual, members))
        join = ontology.both if constructor == OWL + "intersectionOf" else ontology.either
        return join([self._concept(member, depth) for member in members])

    def _individual(self, node: str) -> str:
        return nominal(ANONYMOUS + self._fingerprint(node) if _is_blank(node) else node)

    def _role(self, node: str) -> str:
        """An inverse property counts as one more role, of which nothing is known."""
        if _is_blank(node):
            return ANONYMOUS + self._fingerprint(node)
        self._roles.add(node)
        return node

    def _fingerprint(self, node: str, depth: int = 0) -> str:
        """The same for nodes that are described alike. Individuals have no description."""
        if not _is_blank(node):
            return node
        if node not in self._fingerprints:
            self._check_depth(depth)
            description = list(self._description(node, depth + 1))
            self._fingerprints[node] = digest(description or [str(len(self._fingerprints))])
        return self._fingerprints[node]

    def _description(self, node: str, depth: int) -> Iterator[str]:
        statements = self.triples.get(node, {})
        if RDF + "first" in statements:
            yield from (self._fingerprint(member, depth) for member in self._list(node))
            return
        for predicate in sorted(statements):
            defining = predicate.startswith((OWL, _XSD)) or predicate == RDF + "langRange"
            if defining and predicate not in _AXIOM_PREDICATES:
                yield predicate
                yield from sorted(
                    self._fingerprint(target, depth) for target in statements[predicate]
                )

    def _height(self, concept: str) -> int:
        """Shared nodes let an expression be far taller than any one descent that read it."""
        if concept not in self._heights:
            expression = self.ontology.expressions.get(concept)
            below = map(self._height, expression.args if expression else ())
            self._heights[concept] = max(below, default=-1) + 1
        return self._heights[concept]

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise LimitError(
                f"a class expression contains itself, or nests more than {MAX_NESTING} deep",
                Span(self.ontology.file),
            )

    def _list(self, node: str) -> list[str]:
        members: dict[str, str] = {}
        while node != RDF + "nil":
            if node in members:
                raise self._fault("a list never ends")
            members[node] = self._only(node, RDF + "first")
            node = self._only(node, RDF + "rest")
        return list(members.values())

    def _values(self, node: str, predicate: str) -> list[str]:
        return self.triples.get(node, {}).get(predicate, [])

    def _only(self, node: str, predicate: str) -> str:
        values = self._values(node, predicate)
        if len(values) != 1:
            subject = "a node without a name" if _is_blank(node) else f"<{node}>"
            raise self._fault(f"{subject} needs one <{predicate}>, and has {len(values)}")
        return values[0]

    def _is(self, node: str, kind: str) -> bool:
        return OWL + kind in self._values(node, _TYPE)

    def _is_obsolete(self, node: str) -> bool:
        flags = [text_of(flag).lower() for flag in self._values(node, OWL + "deprecated")]
        return (
            not {"true", "1"}.isdisjoint(flags)
            or self._is(node, "DeprecatedClass")
            or _OBSOLETE_CLASS in self._values(node, RDFS + "subClassOf")
            or node == _OBSOLETE_CLASS
        )

    def _is_data(self, node: str) -> bool:
        built_in = node.startswith(('"', _XSD, RDF)) or node in _DATATYPES
        return built_in or not _DATATYPE_TYPES.isdisjoint(self._values(node, _TYPE))

    def _is_data_property(self, node: str) -> bool:
        ranges = self._values(node, RDFS + "range")
        return self._is(node, "DatatypeProperty") or any(map(self._is_data, ranges))

    def _fault(self, cause: str) -> SourceError:
        return SourceError(cause, Span(self.ontology.file))
