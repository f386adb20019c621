"""`satisfied` and `report` against enumeration, and how a report prints."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings

import kcompile
from tests.oracle import rule_files
from tests.runtime.direct.cases import as_assignments, as_certainties

ANIMALS = """
output hair, mammal, bird: bool
rule hairy: hair -> mammal
rule one_class: not (mammal and bird)
rule rare weight 1: not bird
"""


def split(case, positions):
    outputs = as_assignments(case.outputs, positions)
    return outputs, as_assignments(case.givens, positions[:, case.outputs_count :])


@settings(max_examples=40)
@given(rule_files(hidden=False, paths=False, satisfiable=False))
def test_each_rule_is_judged_as_python_judges_it(case):
    assume("0" * 15 not in case.text)  # Such integers take a search, as in the next test.
    rules = kcompile.compile_text(case.text, circuit=False)
    y, givens = split(case, case.assignments)
    expected = np.array([rule.violations > 0 for rule in case.rules], bool)
    expected = expected.reshape(len(case.rules), len(case.assignments)).T
    np.testing.assert_array_equal(rules.report(y, givens).broken, expected)
    certain = as_certainties(case.outputs, case.assignments)
    np.testing.assert_array_equal(rules.report(certain, givens, inputs="probs").broken, expected)
    hard = [rule.weight is None for rule in case.rules]
    np.testing.assert_array_equal(rules.satisfied(y, givens), ~expected[:, hard].any(1))


@settings(max_examples=40)
@given(rule_files())
def test_hidden_variables_and_paths_are_searched(case):
    rules = kcompile.compile_text(case.text)
    shown, rows = np.unique(case.assignments[:, : len(case.sizes)], axis=0, return_inverse=True)
    y, givens = split(case, shown)
    models = set(map(tuple, case.models.tolist()))
    valid = [tuple(row) in models for row in shown.tolist()]
    report = rules.report(y, givens)
    assert rules.satisfied(y, givens).tolist() == report.valid.tolist() == valid
    by_name = {rule.name: rule for rule in case.rules}
    for at, count in enumerate(report):
        broken = sum(by_name[name].violations for name in (count.name, *count.together)) > 0
        holds = np.bincount(rows.ravel(), ~broken) > 0
        np.testing.assert_array_equal(report.broken[:, at], ~holds)


def test_a_soft_path_is_judged_even_where_a_hard_rule_is_broken():
    rules = kcompile.compile_text(
        "domain Node = 0..2\nfact edge(Node, Node) = {(0, 1), (1, 2)}\noutput used[edge]: bool\n"
        "rule lazy: not used[0, 1]\nrule route weight 1: path(used, {0, 2})"
    )
    report = rules.report(torch.tensor([[1, 1], [0, 1]]))
    assert report.broken.tolist() == [[True, False], [False, True]]


def test_hidden_variables_need_compiled_rules():
    rules = kcompile.compile_text("output a: bool\nhidden h: bool\nrule r: a <-> h", circuit=False)
    with pytest.raises(kcompile.UnsupportedError, match="'r'"):
        rules.satisfied(torch.ones(1))


@pytest.mark.parametrize("scale", [10**3, 10**9, 10**17])
def test_large_integers_are_exact(scale):
    rules = kcompile.compile_text(f"output a, b: 0..3\nrule: {scale} * a + b == {scale} + 1")
    y = {"a": torch.tensor([1, 1, 1, 2]), "b": torch.tensor([0, 1, 2, 1])}
    assert rules.satisfied(y).tolist() == [False, True, False, False]


def test_reals_are_compared_up_to_rounding_only():
    rules = kcompile.compile_text("output a, b: real\nrule sum: a + b == 0.3\nrule low: a <= 0.1")
    y = torch.tensor([[0.1, 0.2], [0.1, 0.2001], [0.1001, 0.1999], [torch.inf, 0], [torch.nan, 0]])
    expected = [[False, False], [True, False], [False, True], [True, True], [True, True]]
    assert rules.report(y).broken.tolist() == expected
    assert rules.satisfied(y).tolist() == [True, False, False, False, False]


def test_monotonicity_blames_the_rows_of_a_pair_out_of_order():
    rules = kcompile.compile_text("output y: real\ngiven x: real\nrule: increasing(y, x)")
    y, x = torch.tensor([[1.0], [0], [3], [2], [3]]), torch.tensor([0, 0, 1, 2, 3])
    assert rules.satisfied(y, {"x": x}).tolist() == [True, True, False, False, True]


def test_an_unsized_rule_is_judged_at_any_size():
    rules = kcompile.compile_text(
        "domain P\noutput likes[P, P]: bool\nrule: forall x in P: count(likes[x, :]) == 1"
    )
    for people in (2, 5):
        likes = torch.stack([torch.eye(people), torch.ones(people, people)])
        assert rules.satisfied({"likes": likes}).tolist() == [True, False]


def test_a_report_judges_the_networks_own_decisions():
    logits = torch.tensor([[[2.0, -1, -1], [2, 1, 1]], [[-1, -1, -1], [-1, -1, 3]]])
    report = kcompile.compile_text(ANIMALS).report(logits)
    assert [(it.name, it.line, it.broken) for it in report] == [
        ("hairy", 3, 1),
        ("one_class", 4, 1),
        ("rare", 5, 2),
    ]
    assert report["rare"].rate == 0.5
    assert report.valid.tolist() == [[False, False], [True, True]]
    lines = str(report).splitlines()
    assert lines[0] == "2 of 4 rows obey every hard rule (50.0%)"
    assert lines[2].split() == ["rare", "(soft)", "2", "50.0%", "<text>:5", "not", "bird"]
    with pytest.raises(kcompile.InputError, match="did you mean 'hairy'"):
        report["hary"]


def test_names_stay_text():
    rules = kcompile.compile_text('domain D = {"<b>x</b>"}\noutput a[D]: bool\nrule: a["<b>x</b>"]')
    page = rules.report(torch.zeros(1, 1))._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;x" in page


def test_no_rows_and_bad_input():
    rules = kcompile.compile_text(ANIMALS, circuit=False)
    assert rules.satisfied(torch.zeros(0, 3)).shape == (0,)
    assert rules.report(torch.zeros(0, 3))["hairy"].rate == 0
    with pytest.raises(kcompile.InputError, match="0 or 1"):
        rules.satisfied(torch.full((3,), 0.7))
    with pytest.raises(kcompile.InputError, match="nan"):
        rules.report(torch.full((3,), torch.nan))
    with pytest.raises(kcompile.InputError, match="probs"):
        rules.report(torch.full((3,), 2.0), inputs="probs")


def test_a_report_takes_every_form_that_the_other_queries_take():
    rules = kcompile.compile_text("output a: bool\noutput c: 1..2\nrule r: a -> c == 1")
    for a, c in ((1, 2), (np.array([1]), [2]), (torch.tensor(1.0), torch.tensor(2))):
        assert rules.report({"a": a, "c": c})["r"].broken == 1
    report = rules.report(torch.tensor([1.0, 3, 2]), inputs="probs")
    assert report["r"].broken == 0 and "r" in report and "s" not in report


def test_a_long_word_is_cut_and_not_dropped():
    rules = kcompile.compile_text(f"output {'a' * 99}: bool\nrule r: {'a' * 99}")
    assert f"output {'a' * 72}…" in repr(rules)
    assert rules.report(torch.zeros(1)).summary().endswith(f" {'a' * 59}…")
