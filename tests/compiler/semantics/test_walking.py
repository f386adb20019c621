"""Walking a list or a set gives the items that Python's `for` gives."""

from fractions import Fraction

import pytest

from tests.compiler.semantics.test_language import BOOL, assert_means

DECLARATIONS = """const W = [2, 2, 3]
const HALVES = [0.5, 1.5, 0.5]
const ROWS = [[0, 1], [3, 2], [0, 1]]
const CAP = sum(W) // 2
output x[4]: bool
output n: 0..sum(W)
"""
CONSTANTS = {
    "W": [2, 2, 3],
    "HALVES": [Fraction(1, 2), Fraction(3, 2), Fraction(1, 2)],
    "ROWS": [[0, 1], [3, 2], [0, 1]],
    "CAP": 3,
}


@pytest.mark.parametrize(
    "rule",
    [
        "n == sum(w for w in W)",
        "n == sum(w for w in [1, 1, 4])",
        "n == sum(w for w in {1, 4})",
        "n == sum(2 * w for w in HALVES)",
        "n == sum(2 * w for w in {0.5, 1.5, 0.5})",
        "n == sum(w for w in [i // 2 for i in range(5)])",
        "n == sum(w for w in {i // 2 for i in range(5)})",
        "n == sum(w for w in [i for i in range(3) if i > 5])",
        "n == sum(x[row[0]] + x[row[1]] for row in ROWS)",
        "n == sum(w for row in ROWS for w in row)",
        "n == sum(x[j] for i in range(1, 3) for j in {i - 1, i + 1})",
        "n == sum(x[j] for i in range(3) for j in {i, 2 - i})",
        "n == sum(x[j] for i in range(3) for j in [i, 2 - i])",
        "n == sum({1, 2}) + x[0]",
        "n > CAP",
    ],
)
def test_as_in_python(rule):
    def holds(*row):
        return eval(rule, {**CONSTANTS, "x": row[:4], "n": row[4]})

    assert_means(f"{DECLARATIONS} rule: {rule}", [BOOL] * 4 + [range(8)], holds)


@pytest.mark.parametrize("listed", ["{small, large}", "{large, small}", "[large, small]"])
def test_names_keep_their_domains_order(listed):
    text = f"""domain Size = {{small, medium, large}} output on[Size]: bool
    rule: forall a, b in {listed} where a < b: on[a] and not on[b]"""
    assert_means(text, [BOOL] * 3, lambda small, medium, large: small and not large)


def test_a_fact_computed_from_a_domain_that_data_gave():
    text = """fact road(Town, Town) = {(a, b), (b, c)}
    fact far(Town, Town) = {(s, t) for s, t in Town where s < t and not road(s, t)}
    output on[Town]: bool
    rule: forall (s, t) in far: on[s] != on[t]"""
    assert_means(text, [BOOL] * 3, lambda a, b, c: a != c)


def test_a_slice_may_end_below_zero_where_the_axis_does():
    assert_means("output x[-2..0]: bool rule: all(x[-2..-1])", [BOOL] * 3, lambda a, b, c: a and b)
