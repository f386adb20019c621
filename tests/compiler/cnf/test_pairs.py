"""Terms of a sum that read the same two variables or sums become one auxiliary."""

from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile
from kcompile.cnf.encode import encode
from kcompile.grounding.grounder import ground
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from tests.compiler.semantics.test_language import BOOL, assert_means

TESTS = ["(a < b)", "(a + b == 3)", "(a != b)", "(a > 0 and b < 2)", "(a == 1 or b == 3)"]
TESTS += ["((a < 2) == (b > 1))", "(a >= b)", "(a < b and c)", "(c and b > 0)", "(c or b == 2)"]
TERMS = st.tuples(st.integers(-3, 3), st.sampled_from(TESTS))


@settings(max_examples=60)
@given(
    st.lists(TERMS, min_size=3, max_size=8), st.sampled_from(["<=", "==", "!="]), st.integers(-2, 3)
)
def test_any_sum_of_them_means_what_it_does_in_python(terms, sign, bound):
    total = " + ".join(f"{factor} * {test}" for factor, test in terms)
    rule = f"({total} + a {sign} {bound}) == c or a + b == 0"
    text = f"output a: 0..2\noutput b: 0..3\noutput c: bool\nrule: {rule}"
    domains = [range(3), range(4), BOOL]
    assert_means(text, domains, lambda a, b, c: eval(rule, {"a": a, "b": b, "c": c}))


@pytest.mark.parametrize(("bound", "count"), [(1, 18), (0, 9)])
def test_they_may_add_up_to_a_constant(bound, count):
    rule = f"count(a < b, a == b, a > b) - 1 + c <= {bound}"
    assert (
        kcompile.compile_text(f"output a, b: 0..2 output c: bool rule: {rule}").model_count()
        == count
    )


def test_a_budget_over_given_prices_has_one_auxiliary_for_each_item():
    text = """output pick[6]: bool given price[6]: 0..12
    rule: sum(price[i] * pick[i] for i in 0..5) <= 20"""
    assert len(encode(ground(parse_program(text), Budget()), Budget()).cnf.sizes) == 3 * 6
    ways = Counter([0])
    for _ in range(6):
        before, ways = ways, Counter()
        for spent, price, pick in product(before, range(13), (0, 1)):
            ways[spent + price * pick] += before[spent]
    assert kcompile.compile_text(text).model_count() == sum(ways[spent] for spent in range(21))


def test_deeply_nested_arithmetic_is_tabulated_once():
    value = "x"
    for _ in range(10):
        value = f"max(min({value}, y), x)"
    assert kcompile.compile_text(f"output x, y: 0..3 rule: {value} == 1").model_count() == 4


SUMS = ["(a + b)", "(a + b + c)", "(b - d)", "(a * b)", "((a + b + d) // 2)", "a", "d", "c"]
FORMS = ["{} * {}", "abs({} - {})", "max({}, {})", "{} * {} * c", "({} + 1) // 2", "{} * {} % 3"]
FORMS += ["({0} > 0) + ({0} > 1) - 2 * ({0} > 3) + (1 <= {0} <= 2)", "(not (1 <= {} <= 2))"]
PARTS = st.builds(str.format, st.sampled_from(FORMS), *[st.sampled_from(SUMS)] * 2)


@settings(max_examples=80)
@given(
    st.lists(st.tuples(PARTS, st.sampled_from(["<=", "==", "!="]), PARTS), min_size=1, max_size=2)
)
def test_rules_that_share_their_sums_mean_what_they_do_in_python(comparisons):
    rules = [f"{left} {sign} {right} or a + d == 0" for left, sign, right in comparisons]
    text = "output a, b: 0..3 output c: bool output d: -1..1 rule: " + " rule: ".join(rules)
    assert_means(
        text,
        [range(4), range(4), BOOL, range(-1, 2)],
        lambda *row: all(eval(rule, dict(zip("abcd", row, strict=True))) for rule in rules),
    )


@pytest.mark.parametrize(
    ("value", "auxiliaries"),
    [
        ("(10 * a + b) * c", 2),
        ("a * b * c", 2),
        ("(a + b) * (b + c)", 3),
        ("(a + b) * (a + b)", 1),
        ("a * b % 7", 2),
    ],
)
def test_each_step_of_a_product_is_one_auxiliary(value, auxiliaries):
    text = f"output a, b, c: 0..9 given t: 0..300 rule: {value} == t"
    assert len(encode(ground(parse_program(text), Budget()), Budget()).cnf.sizes) == 4 + auxiliaries
    code = compile(value, "rule", "eval")
    values = [
        eval(code, dict(zip("abc", row, strict=True))) for row in product(range(10), repeat=3)
    ]
    assert kcompile.compile_text(text).model_count() == sum(it <= 300 for it in values)
