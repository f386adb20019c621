"""Random small ontologies, their text in each syntax, and their meaning by enumeration."""

from itertools import product

import pyoxigraph
from hypothesis import strategies as st

BASE = "http://example.org/o#"
CLASSES = ("A", "B", "C", "D", "E")
HEADER = f"""@prefix : <{BASE}> .
@prefix owl: <http://www.w3.org/2002/07/owl#> .
@prefix rdf: <http://www.w3.org/1999/02/22-rdf-syntax-ns#> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix xsd: <http://www.w3.org/2001/XMLSchema#> .
"""


def expressions(shapes):
    def extend(inner):
        options = {
            "and": st.tuples(st.just("and"), inner, inner),
            "or": st.tuples(st.just("or"), inner, inner),
            "not": st.tuples(st.just("not"), inner),
            "some": st.tuples(st.sampled_from(["r", "s"]), inner),
        }
        return st.one_of([options[shape] for shape in shapes])

    return st.recursive(st.sampled_from(CLASSES * 3 + ("Thing",)), extend, max_leaves=3)


def axioms(*shapes, most=5):
    kinds = st.sampled_from(["subClassOf"] * 3 + ["equivalentClass", "disjointWith"])
    return st.lists(st.tuples(expressions(shapes), kinds, expressions(shapes)), max_size=most)


def spell(expression):
    match expression:
        case "Thing":
            return "owl:Thing"
        case str():
            return f":{expression}"
        case ("not", inner):
            return f"[ owl:complementOf {spell(inner)} ]"
        case (role, inner):
            return f"[ owl:onProperty :{role} ; owl:someValuesFrom {spell(inner)} ]"
        case (shape, left, right):
            name = "intersectionOf" if shape == "and" else "unionOf"
            return f"[ owl:{name} ( {spell(left)} {spell(right)} ) ]"


def turtle(statements):
    lines = [f":{name} a owl:Class ." for name in CLASSES]
    for left, kind, right in statements:
        prefix = "rdfs" if kind == "subClassOf" else "owl"
        lines.append(f"{spell(left)} {prefix}:{kind} {spell(right)} .")
    return HEADER + "\n".join(lines)


def as_xml(text):
    quads = list(pyoxigraph.parse(text, pyoxigraph.RdfFormat.TURTLE))
    return pyoxigraph.serialize(quads[::-1], format=pyoxigraph.RdfFormat.RDF_XML).decode()


def holds(expression, member):
    """`member` says which classes and existential restrictions an individual is in."""
    match expression:
        case "Thing":
            return True
        case ("not", inner):
            return not holds(inner, member)
        case ("and", left, right):
            return holds(left, member) and holds(right, member)
        case ("or", left, right):
            return holds(left, member) or holds(right, member)
    return member[expression]


def restrictions(expression):
    if isinstance(expression, str):
        return set()
    inner = {it for part in expression[1:] for it in restrictions(part)}
    return inner | {expression} if expression[0] in ("r", "s") else inner


def possible_rows(statements):
    """The rows of classes that an individual can have in some model, by type elimination."""
    somes = sorted(
        {it for axiom in statements for e in axiom[::2] for it in restrictions(e)}, key=str
    )
    tests = {
        "subClassOf": lambda a, b: a <= b,
        "equivalentClass": lambda a, b: a == b,
        "disjointWith": lambda a, b: not (a and b),
    }
    atoms = [*CLASSES, *somes]
    types = [dict(zip(atoms, it, strict=True)) for it in product((False, True), repeat=len(atoms))]
    types = [
        it for it in types if all(tests[k](holds(a, it), holds(b, it)) for a, k, b in statements)
    ]
    while True:
        offers = {frozenset(some for some in somes if holds(some[1], it)) for it in types}

        def witnessed(member, some, offers=offers):
            barred = {it for it in somes if it[0] == some[0] and not member[it]}
            return any(some in offer and not offer & barred for offer in offers)

        kept = [it for it in types if all(witnessed(it, some) for some in somes if it[some])]
        if len(kept) == len(types):
            return {tuple(it[name] for name in CLASSES) for it in types}
        types = kept
