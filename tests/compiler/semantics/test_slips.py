"""Text that can be read in two ways is refused, and no other is."""

from itertools import product

import pytest

from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile.support.read_log import ReadLog
from kcompile_runtime.errors import SourceError

DECLARATIONS = "output a, b, c: bool, r: real, n: 0..5 fact f(P) = {9.5, 10} fact g(Q) = {01, 02}\n"


@pytest.mark.parametrize(
    ("rule", "sign"),
    [
        ("a & b == 0", "&"),
        ("a == b | c", "|"),
        ("a ^ b != c", "^"),
        ("a == b & b == c", "&"),
        ("n >= a & b", "&"),
        ("a | b in {0}", "|"),
        ("c and a == (b) | any(c) & a", "|"),
        ("(a or b) & (c or a) == 0", "&"),
        ("(c & (a & b == 0))", "&"),
        ("a == any(b) # or (\n | ~c", "|"),
        ("~a == b", "~"),
        ("~ a + b >= 1", "~"),
        ("~(a & b) * 2 <= n", "~"),
        ("!a < b", "!"),
        ("¬a == n", "¬"),
    ],
)
def test_a_sign_with_two_readings_needs_brackets(rule, sign):
    with pytest.raises(SourceError, match="before or after the comparison") as caught:
        parse_program(f"{DECLARATIONS}rule: {rule}")
    span = caught.value.span
    assert span.source_line[span.column - 1] == sign
    assert "add brackets" in caught.value.hint


def test_mixed_words_and_signs_mean_what_they_do_in_python_or_are_refused():
    rows = list(product([False, True], repeat=3))
    joints, starts = ["and", "or", "&", "|", "^"], ["", "not "]
    for first, left, second, right in product(starts, joints, starts, joints):
        if second and not left.isalpha():
            continue
        rule = f"{first}a {left} {second}b {right} c"
        in_words = rule.replace("&", "and").replace("|", "or").replace("^", "xor")
        in_python = " or ".join(
            "(a == {:d} and b == {:d} and c == {:d})".format(*row)
            for row in rows
            if eval(rule, dict(zip("abc", row, strict=True)))
        )
        text = f"output a, b, c: bool rule: ({in_words}) <-> ({in_python})"
        if compile_program(parse_program(text)).circuits[0].model_count() == len(rows):
            parse_program(f"{DECLARATIONS}rule: {rule}")
        else:
            # The same shape in words comes first, since the parser reuses repeated shapes.
            with pytest.raises(SourceError, match=r":7:.*before or after the '(and|not)'"):
                parse_program(DECLARATIONS + f"rule: {in_words}\n" * 5 + f"rule: {rule}")


@pytest.mark.parametrize(
    ("rule", "meaning"),
    [
        ("p == 1 | q == 2", lambda a, b, p, q, k: p == 1 or q == 2),
        ("a & p == 1", lambda a, b, p, q, k: a and p == 1),
        ("a == 1 | b == 0", lambda a, b, p, q, k: a or not b),
        ("a == b | p == 1 & a", lambda a, b, p, q, k: a == b or (p == 1 and a)),
        ("a & a + b >= 2", lambda a, b, p, q, k: a and b),
        ("k == a & b", lambda a, b, p, q, k: k == "a" and b),
        ("(a & b) == 0", lambda a, b, p, q, k: (a & b) == 0),
        ("a & (b == 0)", lambda a, b, p, q, k: a & (b == 0)),
        ("a and b == 0", lambda a, b, p, q, k: a and b == 0),
        ("a && b == 0 || a == b", lambda a, b, p, q, k: (a and b == 0) or a == b),
        ("~p == 1", lambda a, b, p, q, k: p != 1),
        ("~(a + b >= 1)", lambda a, b, p, q, k: not a + b >= 1),
        ("(~a) + b >= 1", lambda a, b, p, q, k: (not a) + b >= 1),
        ("~(a + b) + p >= 1", lambda a, b, p, q, k: not a + b + p >= 1),
        ("not a & not b", lambda a, b, p, q, k: not a and not b),
        ("(not a) | b", lambda a, b, p, q, k: not a or b),
        ("~a | b", lambda a, b, p, q, k: not a or b),
        ("(a and b) | (p == 1)", lambda a, b, p, q, k: (a and b) or p == 1),
        ("a and p == 1 | q == 2", lambda a, b, p, q, k: (a and p == 1) or q == 2),
        ("!a == b", lambda a, b, p, q, k: a != b),
    ],
)
def test_one_reading_stays(rule, meaning):
    # A repeated shape of statement takes another route through the parser.
    text = "output a, b: bool, p, q: 0..2, k: {a, z}\n" + f"rule: {rule}\n" * 5
    log = ReadLog()
    circuit = compile_program(parse_program(text, log=log)).circuits[0]
    rows = product([False, True], [False, True], range(3), range(3), "az")
    assert circuit.model_count() == sum(bool(meaning(*row)) for row in rows)
    assert not log.doubts


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("define d(x) = a == x | c rule: d(n) and d(b)", "before or after"),
        ("rule: r in [0, 1]", "an interval or two values"),
        ("output score: [0, 100]", "an interval or two values"),
        ("output share: [0.0, 1.0]", "an interval or two values"),
        ("rule: forall p, q in P where p < q: a", "as text"),
    ],
)
def test_refused(text, cause):
    with pytest.raises(SourceError, match=f"<text>:2:.*{cause}"):
        parse_program(DECLARATIONS + text)


@pytest.mark.parametrize(
    "text",
    [
        "rule: r in {0, 1} and n in [0, 1]",
        "output side: [left, right], bit: {0, 1}",
        "rule: forall p, q in Q where p < q: a",
        "domain V = {1.9, 1.10} rule: forall p, q in V where p < q: a",
    ],
)
def test_plain(text):
    log = ReadLog()
    parse_program(DECLARATIONS + text, log=log)
    assert not log.doubts


@pytest.mark.parametrize(("row", "option"), [("animal,dog", "with header"), ("1,2", "")])
def test_names_in_another_order_than_the_header(tmp_path, row, option):
    (tmp_path / "tree.csv").write_text(f"Parent,Child\n{row}\n")

    def read(names, option):
        text = f'fact tree(L, L) from "tree.csv" {option} rule: forall ({names}) in tree: true'
        return parse_program(text, folder=tmp_path).facts["tree"].label(0).split(", ")

    for names in ("p, c", "a, c", "e"):
        assert read(names, option) == row.split(",")
    for names in ("child, parent", "c, p"):
        with pytest.raises(SourceError, match=r"header is \(Parent, Child\)") as caught:
            read(names, option)
        assert "columns (Child, Parent)" in caught.value.hint
        assert read(names, "columns (Child, Parent)") == row.split(",")[::-1]
