"""A script that turns OWL on standard input, in the syntax of its argument, into RDF/XML.

Horned-OWL cannot be interrupted, and deep nesting overflows its stack, so it runs apart.
"""

import sys

DISJOINT_MARK = "urn:kcompile:disjoint:"
"""Starts the name of a disjoint union that stands for the disjointness of its members alone."""


def convert(text: str, syntax: str) -> str:
    from pyhornedowl import open_ontology_from_string
    from pyhornedowl.model import IRI, Class, DisjointClasses, DisjointUnion

    ontology = open_ontology_from_string(text, syntax)  # type: ignore[arg-type]
    for number, annotated in enumerate(ontology.get_axioms()):
        axiom = annotated.component
        # The RDF writer would make only the first class disjoint from the others.
        if isinstance(axiom, DisjointClasses) and len(axiom.first) > 2:
            mark = Class(IRI.parse(f"{DISJOINT_MARK}{number}"))
            ontology.remove_axiom(axiom)
            ontology.add_axiom(DisjointUnion(mark, axiom.first))
    return ontology.save_to_string("rdf")


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(convert(sys.stdin.buffer.read().decode(), sys.argv[1]).encode())
    except BaseException as error:  # A panic in Rust is no Exception.
        sys.exit(str(error))
