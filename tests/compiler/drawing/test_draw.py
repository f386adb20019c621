import re
from itertools import combinations, product
from xml.etree import ElementTree

import pytest

from kcompile.cli import main
from kcompile.drawing.outline import Captions, Outline, Style
from kcompile.drawing.svg import draw
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program

SVG = "{http://www.w3.org/2000/svg}"


def compiled(text):
    return compile_program(parse_program(text))


def texts(picture):
    return [text.text for text in ElementTree.fromstring(picture).iter(f"{SVG}text")]


def frames(picture):
    rectangles = list(ElementTree.fromstring(picture).iter(f"{SVG}rect"))[1:]
    return [[float(it.get(key)) for key in ("x", "y", "width", "height")] for it in rectangles]


@pytest.mark.parametrize(
    "formula",
    [
        "a != b and (p or a + b == 3)",
        "(a in {0, 1} and p) or (b != 2 and not p)",
        "a < b or a not in {1, 4} and p",
        "p",
        "a == 2 or a != 2",
    ],
)
def test_the_boxes_say_what_the_rule_says(formula):
    rules = compiled(f"output a, b: 0..4\ngiven p: bool\nrule: {formula}")

    def holds(box, values):
        parts = [eval(line, {"true": True}, values) for line in box.lines]
        parts += [holds(child, values) for child in box.children]
        return all(parts) if box.style is Style.ALL else sum(parts) == 1

    root = Outline(rules.circuits[0], Captions(rules), 1000).boxes[0]
    for a, b, p in product(range(5), range(5), (False, True)):
        values = {"a": a, "b": b, "p": p}
        assert holds(root, values) == eval(formula, {}, values)


def test_soft_rules_are_named():
    rules = compiled("output x[2]: bool\nrule usual weight 1: forall i in 0..1: x[i]")
    assert {"holds(usual #1)", "not holds(usual #2)"} <= set(texts(draw(rules, "", 60)[0]))


def test_names_stay_text():
    rules = compiled(
        f'domain D = {{"</text><script>&", "{"long" * 30}"}}\noutput x[D]: bool\nrule: all(x)'
    )
    picture, _ = draw(rules, "a\x01<b>.pt", 60)
    assert {"a <b>.pt", "x[</text><script>&]"} <= set(texts(picture))
    assert ElementTree.fromstring(picture).find(f".//{SVG}title").text == f"x[{'long' * 30}]"


@pytest.mark.parametrize("most", [1, 5, 40])
@pytest.mark.parametrize(
    "rule", ["count(x) == 20", "forall i in 0..99: x[2 * i] -> x[2 * i + 1]"], ids=["deep", "wide"]
)
def test_a_large_circuit_is_summarised(rule, most):
    picture, whole = draw(compiled(f"output x[200]: bool\nrule: {rule}"), "large.pt", most)
    boxes = frames(picture)
    assert not whole
    assert 1 <= len(boxes) <= most
    assert any(re.fullmatch(r"\d+ variables:", text) for text in texts(picture))
    for (x, y, width, height), (left, top, other_width, other_height) in combinations(boxes, 2):
        assert (
            min(x + width - left, left + other_width - x, y + height - top, top + other_height - y)
            < 0
        )


def test_a_summary_counts_what_it_hides():
    rules = compiled("output x[30], free: bool\nrule: count(x) == 7")
    shown = texts(draw(rules, "", 1)[0])
    assert {f"{rules.edges:,} edges", "30 variables:", "x[0]", "x[29]"} <= set(shown)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.kr").write_text("output cat, dog: bool\nrule: cat xor dog")
    assert main(["r.kr", "-o", "r.pt"]) == main(["r.kr", "-o", "bare.pt", "--no-circuit"]) == 0
    assert main(["draw", "r.pt", "-o", "r.svg"]) == 0
    picture = (tmp_path / "r.svg").read_bytes()
    assert {"cat", "not dog"} <= set(texts(picture))
    for arguments, message in [
        (["r.pt", "-o", "r.pt"], "cannot write r.pt"),
        (["r.pt", "-o", "r.png"], "end -o in .svg"),
        (["r.kr", "-o", "r.svg"], "compile it first"),
        (["bare.pt", "-o", "r.svg"], "no circuit"),
    ]:
        assert main(["draw", *arguments]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "r.svg").read_bytes() == picture
