"""`abs`, `min`, `max` and products of variables mean what they do in Python."""

import math
import re
from fractions import Fraction
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile
from kcompile.semantics.read_program import parse_program
from kcompile_runtime.ir.terms import Op, walk
from tests.compiler.semantics.test_language import BOOL, assert_means

DECLARATIONS = "output x[3]: -1..1\noutput y: {5, -2, 2}\noutput b: bool\n"
DOMAINS = [range(-1, 2)] * 3 + [(5, -2, 2), BOOL]


def in_python(rule):
    code = compile(rule.replace("0.5", "half"), "rule", "eval")
    return lambda *row: eval(code, {"x": row[:3], "y": row[3], "b": row[4], "half": Fraction(1, 2)})


RULES = [
    "abs(x[0] - x[1]) + abs(x[1] - x[2]) <= 1",
    "abs(x[0]) + abs(x[1]) + abs(x[2]) + abs(y) == 4",
    "sum(abs(x[i] - x[i + 1]) for i in range(2)) == 2",
    "sum(abs(x[i] - i) * (i - 1) for i in range(3)) >= 1",
    "sum(max(0, x[i] + y) for i in range(3)) < 7",
    "sum(min(x[j] for j in range(i + 1)) for i in range(3)) == -1",
    "sum(max(j * x[j] - i for j in range(i + 1)) for i in range(3)) == -3",
    "sum(abs(v - 0.5) for v in x) / 2 <= 1",
    "sum(abs(sum(x) % 3 - y // 2) for i in range(2)) == 4",
    "max(x) - min(x) <= 1",
    "max(x) - min(x) != abs(y) - 1",
    "-2 * max(x) + 1 > min(x[0], y) / 2",
    "abs(x[0] - y) in (1, 4)",
    "abs(max(x) - 2 * b) % 2 == 1",
    "max(abs(v - y) for v in x) == 3",
    "min(abs(v - y) for v in x) == 2",
    "sum(-3 * max(abs(v), abs(y - v)) for v in x) == -9",
    "sum(2 * x[i] + y for i in range(3) if x[i] != 0) == 4",
    "x[0] * y + b * y == 4",
    "y * y - x[0] * x[1] * x[2] == 5",
    "(x[0] > 0) * b + abs(y) * x[1] == 3",
    "(0.5 * y + 1) * (x[0] - b) < 0",
]


@pytest.mark.parametrize("rule", RULES)
def test_circuits_checks_and_fuzzy_truths_agree_with_python(rule):
    text, holds = f"{DECLARATIONS}rule: {rule}", in_python(rule)
    assert_means(text, DOMAINS, holds)
    assert_judged_as_written(text, holds)


def assert_judged_as_written(text, holds, forall="mean"):
    rows = list(product(*DOMAINS))
    expected = torch.tensor([bool(holds(*row)) for row in rows])
    one_hot = [[v == it for v, values in zip(row, DOMAINS) for it in values] for row in rows]  # noqa: B905
    flat = torch.tensor(one_hot)[:, [*range(12), 13]].double()
    rules = kcompile.compile_text(text, circuit=False)
    assert rules.satisfied(flat.long()).equal(expected)
    fuzzy = kcompile.FuzzyLoss(rules, forall=forall, inputs="probs", reduction="none")
    assert (fuzzy(flat) < 1e-9).equal(expected)


FORMS = [
    *("abs({})", "max({}, {})", "min({}, {})", "({} + {})", "({} - {})", "(-{})", "({} * {})"),
    *("({} * -2)", "({} * 0.5)", "({} > {})", "(i * {})"),
    *("max({} + v for v in x)", "min({} * j for j in range(i + 1))", "sum({} for i in range(2))"),
]
NUMBERS = st.recursive(
    st.sampled_from(["x[0]", "x[i]", "y", "b", "i", "2", "min(x)"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=5,
)


@settings(max_examples=60)
@given(NUMBERS, st.sampled_from(["<", "<=", "==", "!="]), NUMBERS)
def test_any_arithmetic(left, symbol, right):
    rule = f"y == 5 and b or any({left} {symbol} {right} for i in range(1, 3))"
    assert_means(f"{DECLARATIONS}rule: {rule}", DOMAINS, in_python(rule))
    assert_judged_as_written(f"{DECLARATIONS}rule: {rule}", in_python(rule), forall="min")


@pytest.mark.parametrize(
    "rule",
    [
        "y * (x[0] - 4 * x[1] + 2.5 * x[2] + b) <= 7",
        "x[0] * y + b * x[1] == 2",
        "(0.5 * y + 1) * (x[0] - b) * x[2] < 0",
        "sum(abs(v - 0.5) for v in x) + y <= 1",
        "sum(max(0, x[i] + i) for i in range(3)) < 3",
        "abs(x[0] - y) * x[1] in (1, 4)",
        "y * max(abs(v - 0.5) for v in x) >= 2",
        "y * min(x[j] - j for j in range(3) if j != 1) == 4",
        "(min(1, x[0], x[1]) + abs(y)) % 2 == 1",
        "y * max([-1, *(j for j in range(3) if x[j] > 0)]) > 0",
        "y * min([1, *(x[j] for j in range(1) if b)]) > 0",
        "sum(x[i] * 3 for i in range(1) if b) == 3",
    ],
)
def test_a_fuzzy_truth_is_the_probability_if_no_variable_repeats(rule):
    text = re.sub(r"\[(-?1), \*\((.*)\)\]", r"\1, \2", rule)
    rules = kcompile.compile_text(f"{DECLARATIONS}rule: {text}", circuit=False)
    logits = torch.randn(13, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    chances = [*logits[:12].view(4, 3).softmax(1), (logits[12] * torch.tensor([-1, 1])).sigmoid()]
    holds = in_python(rule)
    expected = sum(
        float(math.prod(row_chances))
        for row, row_chances in zip(product(*DOMAINS), product(*chances), strict=True)
        if holds(*row)
    )
    assert kcompile.FuzzyLoss(rules).truth(logits).item() == pytest.approx(expected, rel=1e-12)


def test_a_fuzzy_product_of_wide_factors():
    rules = kcompile.compile_text(
        "output g: -20..20  output x[4]: 0..9\n"
        "rule: g * (x[0] - 4 * x[1] + 2.5 * x[2] + 2 * x[3]) <= 7",
        circuit=False,
    )
    g, *x = torch.cartesian_prod(torch.arange(-20, 21), *[torch.arange(10)] * 4).T
    share = (g * (x[0] - 4 * x[1] + 2.5 * x[2] + 2 * x[3]) <= 7).double().mean()
    truth = kcompile.FuzzyLoss(rules).truth(torch.zeros(81, dtype=torch.float64))
    assert truth.item() == pytest.approx(share.item(), rel=1e-12)


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("count(x == 1) == 2", lambda x, y: x.count(1) == 2),
        ("all(0 <= x[1:] < y)", lambda x, y: all(0 <= v < y for v in x[1:])),
        ("any(x not in {0, 1}) -> 1 in x", lambda x, y: -1 not in x or 1 in x),
        ("exactly_one(abs(y) - 1 == x)", lambda x, y: x.count(abs(y) - 1) == 1),
    ],
)
def test_an_array_is_compared_element_by_element(rule, predicate):
    assert_means(f"{DECLARATIONS}rule: {rule}", DOMAINS, lambda *row: predicate(row[:3], row[3]))


@pytest.mark.parametrize(("array", "part"), [("x", slice(3)), ("x[1:]", slice(1, 3))])
@pytest.mark.parametrize("rule", ["count(alias == 1) == 1", "count(row not in {-1, 0}) == 1"])
def test_an_array_is_compared_through_a_define_too(array, part, rule):
    text = f"{DECLARATIONS}rule: {rule}\ndefine alias = row\ndefine row = {array}"
    assert_means(text, DOMAINS, lambda *row: row[part].count(1) == 1)


def test_a_define_may_be_used_twice_and_under_different_ranges():
    text = f"""{DECLARATIONS}
        define some = (x[i] for i in 0..1)
        define gap(i) = sum(abs(v - i) for v in x)
        rule: max(some) - min(some) <= 1
        rule: forall i in 0..0: gap(i) >= 1
        rule: forall i in 7..7: gap(i) >= 21
    """
    assert_means(
        text, DOMAINS, lambda p, q, r, *_: abs(p - q) <= 1 and any([p, q, r]) and p + q + r <= 0
    )


def test_an_item_that_always_counts_gives_an_empty_extreme_a_value():
    rule = "sum(max(-1, x[j] for j in range(i) if b) for i in range(3)) == 1"
    assert_means(f"{DECLARATIONS}rule: {rule}", DOMAINS, lambda p, q, r, y, b: b and p == 1)


@pytest.mark.parametrize(
    "rule",
    [
        "abs(x[0]) + abs(x[1]) + abs(x[2]) + abs(y) <= 3",
        "max(x) - min(x) < 2 * abs(y) - 1",
        "max(abs(v - y) for v in x) / 2 >= 1",
    ],
)
def test_reals(rule):
    rules = kcompile.compile_text(f"output x[3], y: real\nrule: {rule}")
    points = torch.randn(200, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    expected = torch.tensor([in_python(rule)(*row, None) for row in points.tolist()])
    assert 0 < expected.sum() < 200
    assert rules.satisfied(points).equal(expected)
    assert (kcompile.NumericLoss(rules, reduction="none")(points) == 0).equal(expected)


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("red in warm", lambda red, c, d: True),
        ("red in {c[0], green}", lambda red, c, d: c == 0),
        ("red in c", lambda red, c, d: 0 in (c, d)),
        ("count(c == red) == 1", lambda red, c, d: c != d),
    ],
)
def test_a_value_comes_before_an_array_of_its_name(rule, predicate):
    text = "domain Color = {red, green} fact warm(Color) = {red} output red[1]: bool, c[2]: Color"
    assert_means(f"{text} rule: {rule}", [(0, 1)] * 3, predicate)


def test_the_bounds_of_nested_products_are_worked_out_at_once():
    program = parse_program("output x: 0..3 rule: " + " * ".join("x" * 6) + " == 64")
    ranges = [term for term in walk([program.rules[0].body]) if term.op is Op.FOR_RANGE]
    assert {tuple(end.value for end in it.args) for it in ranges} == {
        (1, 3**k) for k in range(1, 6)
    }


def test_an_extreme_over_an_empty_unsized_domain_is_skipped():
    text = "domain P output x[P]: 0..2 output y: bool rule: max(x) - min(x) > 1 rule: y"
    rules, x = kcompile.compile_text(text), {"x": torch.zeros(1, 0, 3), "y": torch.zeros(1)}
    assert rules.log_prob(x).exp().item() == pytest.approx(0.5)
    assert kcompile.FuzzyLoss(rules)(x).item() == pytest.approx(0.5)
    assert rules.satisfied({"x": torch.zeros(1, 0).long(), "y": torch.ones(1)}).all()
