import gzip

import pyhornedowl
import pyoxigraph
import pytest
from hypothesis import given, settings

import kcompile
from kcompile.axioms.read_ontology import read_ontology
from kcompile.support.read_log import ReadLog
from tests.compiler.axioms import generated
from tests.compiler.axioms.generated import BASE, CLASSES, HEADER

TURTLE = HEADER + ":A rdfs:subClassOf :B . :B owl:disjointWith :C ."
FUNCTIONAL = f"""# pets
Prefix(:=<{BASE}>)
Ontology(SubClassOf(:A :B) SubClassOf(:B owl:Thing) DisjointClasses(:B :C))"""
MANCHESTER = f"""Prefix: : <{BASE}>
Ontology:
Class: A SubClassOf: B
Class: B DisjointWith: C SubClassOf: owl:Thing
"""
OWL_XML = f"""<Ontology xmlns="http://www.w3.org/2002/07/owl#" xml:base="{BASE[:-1]}"
    ontologyIRI="http://example.org/other"><Prefix name="p" IRI="{BASE}"/>
  <SubClassOf><Class IRI="#A"/><Class abbreviatedIRI="p:B"/></SubClassOf>
  <DisjointClasses><Class IRI="#B"/><Class IRI="{BASE}C"/></DisjointClasses>
</Ontology>"""


def as_rdf(syntax):
    quads = pyoxigraph.parse(TURTLE, pyoxigraph.RdfFormat.TURTLE)
    return pyoxigraph.serialize(quads, format=getattr(pyoxigraph.RdfFormat, syntax)).decode()


FILES = [
    *((name, FUNCTIONAL) for name in ("o.ofn", "o.owl", "o.ofn.gz")),
    *((name, MANCHESTER) for name in ("o.omn", "o.owl")),
    *((name, OWL_XML) for name in ("o.owx", "o.owl", "o.xml")),
    *((name, as_rdf("RDF_XML")) for name in ("o.rdfs", "o.xml", "o.owl.gz")),
    *((name, TURTLE) for name in ("o.n3", "o.rdfs", "o.trig")),
    *((name, as_rdf("JSON_LD")) for name in ("o.jsonld", "o.owl")),
    ("o.nq", as_rdf("N_QUADS")),
]


@pytest.mark.parametrize(("name", "text"), FILES, ids=[name for name, _ in FILES])
def test_every_syntax_gives_the_same_rules(tmp_path, name, text):
    content = ("\ufeff" + text.replace("\n", "\r\n")).encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    rules = kcompile.compile(tmp_path / name)
    assert list(rules.columns) == [BASE + letter for letter in "ABC"]
    assert rules.model_count() == 4


def functional(expression):
    match expression:
        case str():
            return generated.spell(expression)
        case (shape, *parts):
            names = {"not": "Complement", "and": "Intersection", "or": "Union"}
            start = f"{names[shape]}Of(" if shape in names else f"SomeValuesFrom(:{shape} "
            return f"Object{start}{' '.join(map(functional, parts))})"


def rule_texts(path):
    program = read_ontology(path)
    facts = {name: fact.rows.tolist() for name, fact in program.facts.items() if " " not in name}
    return [rule.text for rule in program.rules], facts


@settings(max_examples=8)
@given(generated.axioms("and", "or", "not", "some"))
def test_converted_axioms_mean_what_their_turtle_does(tmp_path_factory, axioms):
    folder = tmp_path_factory.mktemp("syntaxes")
    names = {"subClassOf": "SubClassOf", "equivalentClass": "EquivalentClasses"}
    lines = [f"Declaration(Class(:{name}))" for name in CLASSES]
    lines += [
        f"{names.get(kind, 'DisjointClasses')}({functional(left)} {functional(right)})"
        for left, kind, right in axioms
    ]
    text = f"Prefix(:=<{BASE}>) Prefix(owl:=<http://www.w3.org/2002/07/owl#>) "
    text += f"Ontology({' '.join(lines)})"
    (folder / "o.ttl").write_text(generated.turtle(axioms))
    (folder / "o.ofn").write_text(text)
    parsed = pyhornedowl.open_ontology_from_string(text, "ofn")
    (folder / "o.owx").write_text(parsed.save_to_string("owx"))
    assert rule_texts(folder / "o.ofn") == rule_texts(folder / "o.ttl")
    assert rule_texts(folder / "o.owx") == rule_texts(folder / "o.ttl")


@pytest.mark.parametrize(
    ("axiom", "count"),
    [
        ("EquivalentClasses(:A :B :C)", 2),
        ("DisjointClasses(:A :B :C)", 4),
        ("SubClassOf(:A :B) DatatypeDefinition(:d DataUnionOf(xsd:int xsd:string))", 3),
        ("DisjointUnion(:A :B :C)", 3),
        ('SubClassOf(Annotation(rdfs:comment "why") :A ObjectUnionOf(:B :C))', 7),
        ('DisjointClasses(Annotation(rdfs:comment "why") :A :B :C)', 4),
        ('SubClassOf(Annotation(rdfs:comment "why") ObjectUnionOf(:B :C) :A)', 5),
    ],
)
def test_axioms_of_several_classes(tmp_path, axiom, count):
    (tmp_path / "o.ofn").write_text(f"Prefix(:=<{BASE}>) Ontology({axiom})")
    assert kcompile.compile(tmp_path / "o.ofn").model_count() == count


def test_no_json_ld_context_is_fetched(tmp_path):
    context = tmp_path / "context.jsonld"
    context.write_text('{"@context": {}}')
    (tmp_path / "o.jsonld").write_text(f'{{"@context": "{context.as_uri()}", "@id": "{BASE}A"}}')
    with pytest.raises(kcompile.SourceError, match=r"not valid JSON-LD.*context"):
        read_ontology(tmp_path / "o.jsonld")


def test_a_conversion_can_be_stopped(tmp_path):
    def stop():
        raise TimeoutError

    (tmp_path / "o.ofn").write_text(FUNCTIONAL)
    with pytest.raises(TimeoutError):
        read_ontology(tmp_path / "o.ofn", log=ReadLog(stop))


def test_an_ontology_that_yields_no_rule_is_no_loss(tmp_path):
    path = tmp_path / "o.obo"
    path.write_text("[Term]\nid: a\nrelationship: part_of b")
    with pytest.raises(kcompile.SourceError, match=r"(?s)yields no rule.*existential.*--part-of"):
        kcompile.compile(path)
    with pytest.raises(kcompile.SourceError, match="yields no rule"):
        kcompile.compile_text('include "o.obo"', folder=tmp_path)
    assert kcompile.compile(path, part_of=True).model_count() == 3
    with pytest.warns(UserWarning, match="yields no rule"):
        assert len(kcompile.compile(path, circuit=False).columns) == 2
    with pytest.warns(UserWarning, match="yields no rule"):
        assert kcompile.compile_text('include "o.obo" rule: a', folder=tmp_path).model_count() == 2
    with pytest.warns(UserWarning, match="no rule among the kept classes"):
        kcompile.compile(path, part_of=True, keep=["a"])
