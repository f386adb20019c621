import bz2
import gzip
import lzma
import math
from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import kcompile
from kcompile.pipeline import compile_program
from kcompile.readers.dimacs import parse_dimacs
from kcompile.semantics.read_program import parse_program, read_program
from kcompile.support.read_log import ReadLog
from kcompile_runtime.errors import KCompileError, SourceError, UnsatisfiableError
from tests.compiler.circuit_formats.test_reading import models

CLAUSES = st.lists(st.lists(st.integers(-4, 4).filter(bool), min_size=1, max_size=4), max_size=6)
GAPS = st.sampled_from([" ", "\t", "\n", "  \n\n", "\nc a comment 1 2 0\n", " c rest 3 0\n"])


def clauses_of(text):
    return [clause.literals for clause in parse_dimacs(text, "x.cnf", ReadLog()).clauses]


@given(CLAUSES, st.data(), st.sampled_from(["", "\n%\n0\n"]))
def test_any_layout(clauses, data, ending):
    words = [str(literal) for clause in clauses for literal in (*clause, 0)]
    body = "".join(data.draw(GAPS) + word for word in words)
    assert clauses_of(f"c made by hand\np  cnf 5 {len(clauses)}\n{body}{ending}") == clauses


@pytest.mark.parametrize("name", ["x.cnf", "x.txt"])
def test_repeated_literals_and_unused_variables(tmp_path, name):
    path = tmp_path / name
    path.write_bytes(b"\xef\xbb\xbfp cnf 5 3\r\n1 1 -2 0\r\n3 -3 0\r\n2 4")
    compiled = compile_program(read_program(path))
    rows = product((0, 1), repeat=5)
    assert compiled.circuits[0].model_count() == sum(a >= b and b + d > 0 for a, b, _, d, _ in rows)
    assert [rule.span.line for rule in compiled.program.rules] == [2, 3, 4]


def test_an_empty_clause_is_false(tmp_path):
    (tmp_path / "x.cnf").write_text("p cnf 1 2\n1 0\n0\n")
    with pytest.raises(UnsatisfiableError, match="clause 2"):
        compile_program(read_program(tmp_path / "x.cnf"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p cnf 2 3\n1 0\n2 0", "x.cnf:1: .*declares 3 clauses, but the file has 2"),
        ("p cnf 2 1\n1 -3 0", "x.cnf:2:3: .*variable 3 .* the header declares 2"),
        ("p cnf 2 1\n1 x 0", "x.cnf:2:3: .*not 'x'"),
        ("p dnf 2 1\n1 0", "expected the header"),
        ("p wcnf 2 1 9\n-1 2 0", "x.cnf:2:1: .*a clause's weight, not '-1'"),
        ("p cnf 2 1\np cnf 3 1\n1 0", "x.cnf:2: .*differs from that in line 1"),
        ("p cnf 2 1\n1 0\np cnf 2 1\n2 0", "declares 1 clauses, but the file has 2"),
        ("p cnf 2 0\nc ind 3 0", "x.cnf:2: .*from 1 to 2, not '3'"),
        ("p cnf 2 0\nc ind 1, 2", "not '1,'"),
        ("p cnf 2 0\nc p show 0", "lists no variable"),
        ("p cnf 2 1\nx1 -2 0", "xor clauses are not read"),
        ("p cnf 2 1\nx -1 2 0", "xor clauses are not read"),
        ("h 1 2 0\n5 -1 0", "must end in .wcnf"),
        ("p cnf 2 1\nw 1 0.3\n1 2 0", "weights are not read"),
        ("p cnf 2 1\na 1 0\n1 2 0", "quantifiers are not read"),
        ("1 0\np cnf 1 1", "before the clauses"),
        ("p cnf 99999999999 0", "limit"),
    ],
)
def test_faults(text, message):
    with pytest.raises(KCompileError, match=message):
        clauses_of(text)


def test_over_an_array(tmp_path):
    (tmp_path / "x.cnf").write_text("p cnf 4 1\n2 -3 0\n")
    program = parse_program('output y[2, {a, b}]: bool include "x.cnf" over y', folder=tmp_path)
    assert program.rules[0].text == "y[0, b] or not y[1, a]"
    assert compile_program(program).circuits[0].model_count() == 12
    with pytest.raises(SourceError, match="4 variables, but 'y' has only 3"):
        parse_program('output y[3]: bool include "x.cnf" over y', folder=tmp_path)
    with pytest.raises(SourceError, match="needs 'over'"):
        parse_program('output y[4]: bool include "x.cnf"', folder=tmp_path)


@pytest.mark.parametrize(("name", "text"), [("x.wcnf", "p cnf 2 0"), ("x.dnf", "p cnf 2 1\n1 2 0")])
def test_files_that_only_look_like_cnf(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(SourceError, match="if it is plain CNF, rename it"):
        parse_program(f'output y[2]: bool include "{name}" over y', folder=tmp_path)


@pytest.mark.parametrize(
    ("comment", "doubts"),
    [
        ("c p weight -1 0.4 0", ["x.cnf:2: weights are not read"]),
        ("c weights 0.6 0.4 1 1 1 1", ["x.cnf:2: weights are not read"]),
        ("c p show 1 2 3 0\nc ind and others\nc weights are unused", []),
    ],
)
def test_comments_that_a_counter_obeys_are_never_passed_over_in_silence(comment, doubts):
    log = ReadLog()
    assert parse_dimacs(f"p cnf 3 1\n{comment}\n1 2 0", "x.cnf", log).variables == 3
    assert [doubt.split(";")[0].split(",")[0] for doubt in log.doubts] == doubts


@given(CLAUSES, st.sets(st.integers(1, 5), min_size=1, max_size=4).map(sorted))
def test_a_projection_hides_the_other_variables(tmp_path_factory, clauses, shown):
    folder = tmp_path_factory.mktemp("shown")
    lines = [f"p cnf 5 {len(clauses)}", *(f"c p show {k} 0" for k in reversed(shown))]
    lines += [" ".join(map(str, [*clause, 0])) for clause in clauses]
    (folder / "x.cnf").write_text("\n".join(lines))
    expected = {
        tuple(row[k - 1] for k in shown)
        for row in product((0, 1), repeat=5)
        if all(any(row[abs(it) - 1] == (it > 0) for it in clause) for clause in clauses)
    }
    assume(expected)
    text = f'output y[{len(shown)}]: bool include "x.cnf" over y include "x.cnf" over y'
    [circuit] = kcompile.compile_text(text, folder=folder).compiled.circuits
    assert models(circuit) == expected
    kcompile.compile(folder / "x.cnf").save(folder / "x.pt")
    direct = kcompile.load(folder / "x.pt")
    assert list(direct.columns) == [f"x[{k}]" for k in shown]
    assert models(direct.compiled.circuits[0]) == expected


@pytest.mark.parametrize(
    "text",
    [
        "p cnf 10 0\nc ind 1 2 3 4 5 0",
        "c ind 1 2 0\np cnf 10 1\nc again\np  cnf 10 1\nC IND 3 4 5\n1 6 0",
        "c p show 1 2 3 4 5 0 c the inputs\n1 10 0",
    ],
)
def test_a_projection_counts_the_shown_variables(tmp_path, text):
    (tmp_path / "x.cnf").write_text(text)
    assert kcompile.compile(tmp_path / "x.cnf").model_count() == 32


def test_hidden_variables_keep_their_numbers(tmp_path):
    (tmp_path / "x.cnf").write_text("p cnf 4 1\nc ind 1 3 0\n3 -4 0")
    assert read_program(tmp_path / "x.cnf").rules[0].text == "x[3] or not other[4]"


def test_an_array_for_every_variable_keeps_them_all(tmp_path):
    (tmp_path / "x.cnf").write_text("p cnf 3 1\nc ind 1 0\n2 3 0")
    rules = kcompile.compile_text('output y[3]: bool include "x.cnf" over y', folder=tmp_path)
    assert rules.model_count() == 6


def test_the_number_of_variables_of_a_file_without_a_header(tmp_path):
    (tmp_path / "x.cnf").write_text("1 2 0")
    assert kcompile.compile(tmp_path / "x.cnf", variables=4).model_count() == 12
    with pytest.warns(UserWarning, match="--variables"):
        assert kcompile.compile(tmp_path / "x.cnf").model_count() == 3
    with pytest.raises(SourceError, match="variable 2 is out of range"):
        kcompile.compile(tmp_path / "x.cnf", variables=1)


@pytest.mark.parametrize(
    "text",
    [
        "p wcnf 3 4 9\n9 1 2 0\n2 -1 0\n3 -2\n3 0\n1.5 -3 0",
        "c no header\nh 1 2 0\n2 -1 0\n3 -2 3 0 1.5 -3 0",
    ],
)
def test_a_weighted_clause_is_a_soft_rule(tmp_path, text):
    (tmp_path / "x.wcnf").write_text(text)
    rules = kcompile.compile(tmp_path / "x.wcnf", variables=3)
    rows = [row for row in product((0, 1), repeat=3) if row[0] or row[1]]
    costs = [2 * a + 3 * (b > c) + 1.5 * c for a, b, c in rows]
    expected = math.log(sum(math.exp(-cost) for cost in costs) / 8)
    assert rules.log_prob(torch.zeros(3)).item() == pytest.approx(expected)
    assert rules.predict(torch.zeros(3)).tolist() == [0, 1, 1]


@pytest.mark.parametrize(("suffix", "packer"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_compressed_files(tmp_path, suffix, packer):
    path, packed = tmp_path / f"x.cnf.{suffix}", packer.compress(b"p cnf 2 1\n1 2 0\n")
    path.write_bytes(packed)
    assert kcompile.compile(path).model_count() == 3
    text = f'output y[2]: bool include "{path.name}" over y'
    assert kcompile.compile_text(text, folder=tmp_path).model_count() == 3
    for damaged in (packed[:-9], packed[:12] + bytes(40), b"p cnf 1 0"):
        path.write_bytes(damaged)
        with pytest.raises(SourceError, match="cannot read the file"):
            kcompile.compile(path)


@pytest.mark.parametrize("name", ["x.zip", "x.tar.gz", "x.smt2", "x.json", "x.vtree", "x.opb.xz"])
def test_formats_that_are_not_read_are_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"\xff")
    with pytest.raises(SourceError, match=r"file holds .*, which is not read"):
        kcompile.compile(tmp_path / name)
    with pytest.raises(SourceError, match=r"file holds .*, which is not read"):
        kcompile.compile_text(f'include "{name}"', folder=tmp_path)
