import pytest

from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program, read_program
from kcompile_runtime.errors import InputError, SourceError
from kcompile_runtime.ir.verify import verify

ONTOLOGY = """format-version: 1.2

[Term]
id: T:animal

[Term]
id: T:mammal
is_a: T:animal

[Term]
id: T:dog
is_a: T:mammal

[Term]
id: T:paw
relationship: part_of T:dog
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "zoo.obo").write_text(ONTOLOGY)
    return tmp_path


def count(program):
    compiled = compile_program(program)
    verify(compiled)
    return compiled.circuits[0].model_count()


def test_paths_start_from_the_including_file_and_each_file_counts_once(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.kr").write_text("output b: bool rule weight 1: b")
    (tmp_path / "parts/more.kr").write_text('include "base.kr" output c: bool')
    (tmp_path / "all.kr").write_text(
        'output a: bool include "parts/more.kr" include "parts/base.kr" output d: bool'
    )
    program = read_program(tmp_path / "all.kr")
    assert list(program.variables) == ["a", "b", "c", "d"]
    assert [rule.span.file for rule in program.rules] == [str(tmp_path / "parts/base.kr")]


def test_a_cycle(tmp_path):
    (tmp_path / "a.kr").write_text('include "b.kr"')
    (tmp_path / "b.kr").write_text('\ninclude "./a.kr"')
    with pytest.raises(SourceError, match=r"b.kr:2:9: .*a.kr includes b.kr includes a.kr"):
        read_program(tmp_path / "a.kr")


@pytest.mark.parametrize(
    ("text", "models"),
    [
        ('include "zoo.obo"', 8),
        ('include "zoo.obo" with part_of', 5),
        ('include "zoo.obo" rule is_a: term["T:mammal"] and not "T:paw"', 2),
        ('output y[{"T:dog", "T:animal"}]: bool include "zoo.obo" over y rule: y["T:dog"]', 1),
        (
            'domain Term = {"T:paw", "T:animal"} output y[Term]: bool\n'
            'include "zoo.obo" over y with part_of rule: not y["T:animal"]',
            1,
        ),
    ],
)
def test_an_ontology_in_a_rule_file(folder, text, models):
    assert count(parse_program(text, folder=folder)) == models


def test_an_ontology_with_options(folder):
    (folder / "keep.txt").write_text("T:paw\nT:animal\n")
    program = read_program(folder / "zoo.obo", part_of=True, keep=folder / "keep.txt")
    assert list(program.variables["term"].column_names()) == ["T:paw", "T:animal"]
    assert count(program) == 3


def test_options_that_would_be_ignored_are_refused(folder):
    (folder / "a.kr").write_text("output a: bool")
    with pytest.raises(InputError, match="only to an ontology"):
        read_program(folder / "a.kr", part_of=True)
    with pytest.raises(InputError, match="only to a rule file"):
        read_program(folder / "zoo.obo", {"N": 1})
    with pytest.raises(SourceError, match="unexpected 'with part_of'"):
        parse_program('include "a.kr" with part_of', folder=folder)
