from pathlib import Path

import pytest

import kcompile
from kcompile.support.quantities import parse_bytes

RULES = "const N = 2\noutput x[N]: bool\nrule: exactly_one(x)\n"


@pytest.mark.parametrize("backend", ["auto", "ddnnf", "sdd"])
def test_a_file_and_its_text_agree(tmp_path, backend):
    (tmp_path / "one.kr").write_text(RULES)
    options = {"constants": {"N": 5}, "backend": backend, "timeout": 60, "max_memory": "1G"}
    for rules in (
        kcompile.compile(tmp_path / "one.kr", **options),
        kcompile.compile_text(RULES, **options),
    ):
        assert rules.model_count() == 5
        assert rules.exact
        assert rules.compiled.clauses is not None


def test_without_a_circuit():
    rules = kcompile.compile_text(RULES, circuit=False)
    assert not rules.exact
    assert list(rules.columns) == ["x[0]", "x[1]"]


def test_unsatisfiable_rules_name_a_minimal_conflict():
    text = "output a, b: bool rule p: a rule idle: b rule q: not a"
    with pytest.raises(kcompile.UnsatisfiableError, match=r"(?s)'p'.*'q'") as caught:
        kcompile.compile_text(text)
    assert "idle" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "d4"},
        {"timeout": 0},
        {"timeout": "soon"},
        {"max_memory": -1},
        {"split": True, "circuit": False},
    ],
)
def test_bad_options(options):
    with pytest.raises(kcompile.InputError):
        kcompile.compile_text(RULES, **options)


def test_text_and_paths_mixed_up():
    with pytest.raises(kcompile.InputError, match="compile_text"):
        kcompile.compile(RULES)
    with pytest.raises(kcompile.InputError, match="to compile"):
        kcompile.compile_text(Path("one.kr"))


def test_a_possible_header_is_an_error_whose_hint_works(tmp_path):
    (tmp_path / "tree.csv").write_text("child,parent\ncat,animal\n")
    text = 'output y[L]: bool fact parent(L, L) from "tree.csv"'
    with pytest.raises(kcompile.SourceError, match=r"tree\.csv:1.*a header or data") as caught:
        kcompile.compile_text(text, folder=tmp_path)
    clause = "columns (child, parent)"
    assert clause in caught.value.hint
    rules = kcompile.compile_text(f"{text} {clause}", folder=tmp_path)
    assert list(rules.columns) == ["y[animal]", "y[cat]"]


def test_an_unused_part_of_the_input_is_a_warning(tmp_path):
    (tmp_path / "weighted.cnf").write_text("p cnf 2 1\nc p weight 1 0.3 0\n1 2 0\n")
    with pytest.warns(UserWarning, match=r"weighted\.cnf:2: .*weight"):
        assert kcompile.compile(tmp_path / "weighted.cnf").model_count() == 3


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8G", 2**33), ("1.5 gb", 3 * 2**29), ("512MiB", 2**29), (512, 2**29), (2**32, 2**32)],
)
def test_sizes(size, expected):
    assert parse_bytes(size) == expected
