from itertools import permutations, product

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kcompile
from kcompile.axioms import forgetting as eliminate
from kcompile.axioms.read_ontology import read_ontology
from kcompile.pipeline import compile_program
from tests.compiler.axioms import generated
from tests.compiler.axioms.generated import BASE, CLASSES, HEADER, possible_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ontologies")


def compile_as(folder, name, text, **options):
    (folder / name).write_text(text, encoding="utf-8")
    # The command refuses an ontology without rules, whose meaning is under test here too.
    return kcompile.Rules(compile_program(read_ontology(folder / name, **options)))


def allowed_rows(folder, text, **options):
    try:
        rules = compile_as(folder, "o.ttl", text, **options)
    except kcompile.UnsatisfiableError:
        return set()
    rows = list(product((False, True), repeat=len(rules.columns)))
    flags = rules.satisfied(torch.tensor(rows)).tolist()
    assert rules.model_count() == sum(flags)
    return {row for row, flag in zip(rows, flags, strict=True) if flag}


@settings(max_examples=40)
@given(generated.axioms("and", "or", "not"))
def test_boolean_axioms_equal_enumeration_in_both_syntaxes(folder, axioms):
    text, expected = generated.turtle(axioms), possible_rows(axioms)
    assert allowed_rows(folder, text) == expected
    if expected:
        turtle = compile_as(folder, "o.ttl", text)
        xml = compile_as(folder, "o.owl", generated.as_xml(text))
        assert list(xml.columns) == list(turtle.columns) == [BASE + name for name in CLASSES]
        assert xml.model_count() == len(expected)
        assert [it.text for it in xml.program.rules] == [it.text for it in turtle.program.rules]


@settings(max_examples=40)
@given(
    generated.axioms("and", "or", "not"), st.permutations(CLASSES), st.integers(1, 4), st.booleans()
)
def test_keep_is_the_exact_projection(folder, axioms, order, size, hide):
    kept = order[:size]
    expected = {tuple(row[CLASSES.index(it)] for it in kept) for row in possible_rows(axioms)}
    with pytest.MonkeyPatch.context() as patch:
        if hide:
            patch.setattr(eliminate, "_SPARE_PAIRS", -2)
        assert allowed_rows(folder, generated.turtle(axioms), keep=kept) == expected


def small(axioms):
    return len({it for axiom in axioms for e in axiom[::2] for it in generated.restrictions(e)}) < 6


@settings(max_examples=30)
@given(generated.axioms("and", "or", "not", "some"))
def test_rules_never_forbid_a_possible_individual(folder, axioms):
    assume(small(axioms))
    assert allowed_rows(folder, generated.turtle(axioms)) >= possible_rows(axioms)


@settings(max_examples=60)
@given(generated.axioms("and", "some", most=7))
def test_every_el_subsumption_and_empty_class_is_found(folder, axioms):
    assume(small(axioms))
    found, true = allowed_rows(folder, generated.turtle(axioms)), possible_rows(axioms)
    assert found >= true
    for a, b in permutations(range(len(CLASSES)), 2):
        assert any(it[a] > it[b] for it in found) == any(it[a] > it[b] for it in true)
        assert any(it[a] for it in found) == any(it[a] for it in true)


def some(role, filler):
    return generated.spell((role, filler))


@pytest.mark.parametrize(
    ("role_axioms", "entailed"),
    [
        ("", False),
        (":t owl:propertyChainAxiom (:r :s) .", False),
        (":t owl:propertyChainAxiom (:r :s :s) .", True),
        (":t owl:propertyChainAxiom (:t :s) . :r rdfs:subPropertyOf :t .", True),
        (":t owl:propertyChainAxiom (:r :s) . :s a owl:TransitiveProperty .", True),
        (":r rdfs:domain :E .", True),
        (":s rdfs:domain :E .", False),
        (":r rdfs:range :D ; rdfs:subPropertyOf :t .", True),
    ],
)
def test_role_axioms_take_part(folder, role_axioms, entailed):
    text = f"""{HEADER}{role_axioms}
        :A rdfs:subClassOf {some("r", "B")} . :B rdfs:subClassOf {some("s", "C")} .
        :C rdfs:subClassOf {some("s", "D")} . {some("t", "D")} rdfs:subClassOf :E ."""
    assert compile_as(folder, "o.ttl", text, keep=["A", "E"]).model_count() == 4 - entailed
    assert compile_as(folder, "o.ttl", text, keep=["B", "D"]).model_count() == 4
