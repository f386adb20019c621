import pytest

import kcompile
from kcompile.cli import main

QUICK = ["--epochs", "1", "--dimension", "8"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.kr").write_text("const N = 2\noutput x[N]: bool\nrule: x[0] -> x[1]\n")
    kcompile.compile_text("output x[2]: bool\nrule: x[0] or x[1]").save("two.pt")


def test_embed_trains_on_rule_files_and_circuits(capsys):
    assert main(["embed", "one.kr", "two.pt", "-D", "N=3", "-o", "out.pt", *QUICK]) == 0
    embedder = kcompile.load_embedder("out.pt")
    assert list(embedder.vocabulary.positions) == ["x[0]", "x[1]", "x[2]"]
    assert f"AUC {embedder.kept.validation_auc:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "table",
    [
        b"x[1],0.5,2\ny,1,4",
        b"\xef\xbb\xbfname,f1,f2\r\nx[1],0.5,2\r\ny,1,4\r\n",
        b"x[1]\t.5\t2\ny\t1\t4",
    ],
)
def test_lensr_options_and_features_reach_the_file(table, tmp_path, capsys):
    (tmp_path / "words.csv").write_bytes(table)
    options = "--encoder lensr --form formula --untyped --features words.csv --validation two.pt -q"
    assert main(["embed", "one.kr", "-o", "out.pt", *options.split(), *QUICK]) == 0
    embedder = kcompile.load_embedder("out.pt")
    assert (embedder.form, embedder.typed) == ("formula", False)
    assert embedder.vocabulary.mixing.flatten().tolist() == pytest.approx([1, 2])
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("two.pt -o two.pt", "is an input"),
        ("two.pt -o one.kr", "cannot write a .kr file"),
        ("none.kr -o out.pt", "none.kr"),
        ("one.kr -o out.pt --form cnf", "'lensr' only"),
        ("one.kr -o out.pt --features bad.csv", "bad.csv:2"),
        ("one.kr -o out.pt --features first.csv", "first.csv:1"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(words, message, tmp_path, capsys):
    (tmp_path / "bad.csv").write_text("x[0],1,1\nx[1],1,one\n")
    (tmp_path / "first.csv").write_text("x[0],1,one\nx[1],1,1\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["embed", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
