"""What the OBO, OWL and RDF specifications say of files that are seldom seen."""

import pytest

import kcompile
from kcompile.axioms.read_ontology import read_ontology
from kcompile_runtime.ir.ontology_facts import left_out
from tests.compiler.axioms.generated import BASE, HEADER
from tests.compiler.axioms.test_files import XML, pairs


@pytest.fixture
def read(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return read_ontology(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("clauses", "expected"),
    [
        ("is_a: X:\\\n1", {"a, X:1"}),
        ("comment: no \\\nis_a: b", set()),
        ('def: "Oh! one \\\ntwo! \\\nis_a: b" []\nis_a: c', {"a, c"}),
        ("is_a: b ! C:\\\nis_a: c", {"a, b", "a, c"}),
        ("! C:\\\nis_a: c", {"a, c"}),
        ("comment: C:\\\\\nis_a: c", {"a, c"}),
        (r"is_a: b\Wc\:\{\!\\ ! d", {"a, b c:{!\\"}),
        (r'is_a: b {comment="{x} ! \"y\"", source="z"} ! {', {"a, b"}),
        ('is_a: b {comment="gci_relation=r, gci_filler=c"}', {"a, b"}),
        ("intersection_of: b\n[Term]\nid: a\nintersection_of: b", {"a, b"}),
        ("union_of: b\nunion_of: b", {"b, a"}),
        ('intersection_of: b {gci_relation="r", gci_filler="c"}\nintersection_of: d', set()),
        ("relationship: part_of b {not_necessary=true}", set()),
        ("relationship: part_of b {not_necessary=false}", {"a, b"}),
        ('relationship: p b\n[Typedef]\nid: p\nxref: BFO:0000050 "part of"', {"a, b"}),
        ("relationship: p b\n[Typedef]\nid: p\nname: part of ! a comment", {"a, b"}),
        ("relationship: p b\n[Typedef]\nid: p\nintersection_of: part_of", {"a, b"}),
        ("relationship: p b\n[Typedef]\nid: part_of\nunion_of: p\nunion_of: q", {"a, b"}),
        ("relationship: p b\n[Typedef]\nid: p\nunion_of: part_of\nunion_of: q", set()),
    ],
)
def test_obo_subclasses(read, clauses, expected):
    assert pairs(read("o.obo", f"[Term]\nid: a\n{clauses}", part_of=True), "is_a") == expected


def test_a_continued_line_keeps_the_numbers_of_later_lines(read):
    with pytest.raises(kcompile.SourceError, match=r"o\.obo:5:.*takes one id"):
        read("o.obo", "[Term]\nid: a\nname: b \\\n c\nis_a: d \\\n e")


def test_datatypes_are_no_terms_and_unread_headers_are_counted(read):
    header = "owl-axioms: SubClassOf(:a :b)\ntreat-xrefs-as-is_a: CL\n"
    text = header + "[Term]\nid: a\n[Typedef]\nid: r\ndomain: OBO:TERM\nrange: xsd:string"
    program = read("o.obo", text)
    assert program.domains["Term"].values == ("a",)
    assert left_out(program) == {"owl-axioms line": 1, "treat-xrefs line": 1, "property axiom": 2}


def in_language(tag):
    facets = f'owl:withRestrictions ([ rdf:langRange "{tag}" ])'
    return f"owl:someValuesFrom [ a rdfs:Datatype ; owl:onDatatype rdf:PlainLiteral ; {facets} ]"


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ("owl:hasValue _:x", "owl:hasValue _:y", False),
        ("owl:hasValue _:x", "owl:hasValue _:x", True),
        ("owl:someValuesFrom [ owl:oneOf (_:x) ]", "owl:hasValue _:x", True),
        (in_language("en"), in_language("de"), False),
        (in_language("en"), in_language("en"), True),
    ],
)
def test_restrictions_are_the_same_only_if_they_say_the_same(read, first, second, alike):
    text = f""":A rdfs:subClassOf [ owl:onProperty :r ; {first} ] .
        [ owl:onProperty :r ; {second} ] rdfs:subClassOf :B ."""
    expected = {f"{BASE}A, {BASE}B"} if alike else set()
    assert pairs(read("o.ttl", HEADER + text), "is_a") == expected


@pytest.mark.parametrize(
    "statement",
    [
        ':p rdfs:range [ a owl:DataRange ; owl:oneOf ("low" "high") ] .',
        ":p rdfs:range owl:rational .",
        ":p a owl:OntologyProperty ; rdfs:domain owl:Ontology .",
    ],
)
def test_what_is_no_class(read, statement):
    program = read("o.ttl", f"{HEADER}:A a owl:Class . {statement}")
    assert program.domains["Term"].values == (f"{BASE}A",)


@pytest.mark.parametrize(
    "body",
    [
        '<rdfs:label xml:lang="">a</rdfs:label>',
        '<rdfs:seeAlso rdf:resource="http://example.org/100% [sure]"/>',
        '<rdfs:comment rdf:parseType="Literal"></rdfs:comment>',
        '<rdfs:subClassOf resource="#1.0"/>',
        '<rdfs:subClassOf><owl:Class about="#1.0"/></rdfs:subClassOf>',
    ],
)
def test_rdf_xml_that_a_strict_parser_refuses(read, body):
    text = XML.format(encoding="utf-8", entities="", body=body)
    assert pairs(read("o.owl", text), "is_a") == {"#Café, #1.0"}


@pytest.mark.parametrize("name", ["{a}", '"a', "_:a"])
def test_an_odd_address_stays_a_class(read, name):
    body = f"<rdfs:subClassOf rdf:resource='./{name}'/>"
    text = XML.format(encoding="utf-8", entities="", body=body)
    assert f"#Café, ./{name}" in pairs(read("o.owl", text), "is_a")


@pytest.mark.parametrize("prefix", ["", "Ontology"])
def test_turtle_that_starts_like_another_syntax(read, prefix):
    text = f"Prefix {prefix}: <{BASE}>\n{prefix}:A a <http://www.w3.org/2002/07/owl#Class> ."
    assert read("o.owl", text).domains["Term"].values == (f"{BASE}A",)


@pytest.mark.parametrize("start", ["Prefix: : <http://example.org/>", "Ontology: <urn:o>"])
def test_manchester_syntax_is_recognised(read, start):
    assert read("o.owl", f"{start}\nClass: <{BASE}A>").domains["Term"].values == (f"{BASE}A",)
