"""Prices, durations and other given numbers: in a fact's real column, or in a list."""

from fractions import Fraction
from operator import mul

import pytest

from kcompile.semantics.read_program import parse_program
from kcompile_runtime.errors import LimitError, SourceError
from tests.compiler.semantics.test_language import BOOL, assert_means, models

PRICES = [Fraction("0.1"), Fraction("0.2"), Fraction("10"), Fraction("-9.75")]
SHOP = """domain Item = {a, b, c, d}
output pick[Item]: bool
fact price(Item, real) = {(a, 0.1), (b, 1 / 5), (c, 10), (d, -9.75)}
const PRICE = [0.1, 0.2, 10, -9.75]
const PLACES = [[0, 1], [3, 2]]
"""


def cost(picks):
    return sum(price * pick for price, pick in zip(PRICES, picks, strict=True))


@pytest.mark.parametrize(
    ("rule", "predicate"),
    [
        ("sum(p * pick[i] for (i, p) in price) <= 0.3", lambda *x: cost(x) <= Fraction("0.3")),
        ("sum(p for (i, p) in price if pick[i]) == 0.55", lambda *x: all(x)),
        ("forall (i, p) in price where 0 < p < 9.5: pick[i]", lambda a, b, c, d: a and b),
        ("forall i in Item: pick[i] <-> price(i, 0.2)", lambda *x: x == (0, 1, 0, 0)),
        ("forall i in Item: pick[i] <-> (i, 10) in price", lambda *x: x == (0, 0, 1, 0)),
        ("count(pick) == PRICE[1] * 5 * len(PLACES)", lambda *x: sum(x) == 2),
        (
            "exists k in 0..3: sum(p * pick[i] for (i, p) in price) == PRICE[k]",
            lambda *x: sum(x) == 1,
        ),
        ("exists i, j in 0..1 where i > j: count(pick) == PLACES[i][j]", lambda *x: sum(x) == 3),
        ("exists i in 0..0: count(pick) in PLACES[i]", lambda *x: sum(x) <= 1),
        (
            "sum(p * pick[i] * pick[a] for (i, p) in price) > 0.3",
            lambda *x: x[0] * cost(x) > Fraction("0.3"),
        ),
        (
            "max(p * pick[i] for (i, p) in price) - min(p * pick[i] for (i, p) in price) < 10",
            lambda *x: max(map(mul, PRICES, x)) - min(map(mul, PRICES, x)) < 10,
        ),
        ("[pick[a], pick[d]][1]", lambda a, b, c, d: d),
    ],
)
def test_meaning(rule, predicate):
    assert_means(f"{SHOP}rule: {rule}", [BOOL] * 4, predicate)


def test_a_list_gives_indices():
    text = "const NEXT = [2, 0, 1]\noutput x[3]: bool\nrule: forall i in 0..1: x[i] -> x[NEXT[i]]"
    assert_means(text, [BOOL] * 3, lambda a, b, c: b <= a <= c)


def test_a_range_in_brackets_has_no_length():
    with pytest.raises(SourceError, match="not a range"):
        parse_program("output x: 0..9 rule: x < len([0..4])")


def read(folder, table):
    (folder / "prices.csv").write_text(table)
    text = """fact price(Item, real) from "prices.csv"
        output pick[Item]: bool
        rule: forall (i, p) in price: pick[i] <-> p < 9.5"""
    return parse_program(text, folder=folder)


@pytest.mark.parametrize("top", ["", "sku;EUR\n", "Prices\nname;unit price\n"])
def test_a_table_with_or_without_a_header(tmp_path, top):
    program = read(tmp_path, top + "a;9.25\nb;10\nc;+1e-2\n")
    assert program.domains["Item"].values == ("a", "b", "c")
    assert models(program) == {(1, 0, 1)}


@pytest.mark.parametrize(
    ("table", "error", "cause", "line"),
    [
        ("a;1\nb;2,5\n", SourceError, "'2,5' is not a number", 2),
        ("a;N/A\nb;2\n", SourceError, "'N/A' is not a number", 1),
        ("a;$3\nb;2\n", SourceError, "'$3' is not a number", 1),
        ("a;1\nb;0.30000000000000004\n", LimitError, "15 digits", 2),
    ],
)
def test_a_cell_that_is_no_number_is_named(tmp_path, table, error, cause, line):
    with pytest.raises(error) as caught:
        read(tmp_path, table)
    assert cause in caught.value.cause
    assert caught.value.span.line == line


def test_a_set_has_no_length_since_its_items_may_repeat():
    with pytest.raises(SourceError, match="len takes no set"):
        parse_program("define S = {1, 1, 2}\noutput a: 0..5\nrule: a < len(S)")
