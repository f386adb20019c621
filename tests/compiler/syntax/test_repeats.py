"""Statements of a repeated shape parse as Lark alone would parse them."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.syntax import parser as syntax
from kcompile_runtime.errors import SourceError

GOOD = [
    "rule: x[{}] -> y",
    "rule r{} weight 2: not a and (b or c)",
    "rule: count(x[{}:], x[:1]) <= 2",
    "output v{}, w: bool",
    "domain D{}",
    "define d{}() = forall i in D where i > 0: x[i]",
    "rule: " + "a or " * 70 + "x[{}]",
]
BAD = ["rule: x[{}] ->", "rule: (x[{}]", "rule: a b{}", "rule: x[{}] ?", "rule: ) {} ?"]


def parse(text):
    return [it.tree for it in syntax.parse(syntax.SourceText(text, "f", Path()), lambda: None)]


def written(forms):
    return "\n".join(form.format(at) for at, form in enumerate(forms))


def places(trees):
    return [(it, it.line, it.column) for tree in trees for it in tree.scan_values(bool)]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(GOOD), min_size=8, max_size=30))
def test_the_trees_are_the_same(forms):
    found, expected = parse(written(forms)), syntax._parser().parse(written(forms)).children
    assert found == expected
    assert places(found) == places(expected)


@pytest.mark.parametrize("bad", BAD)
def test_the_first_error_is_the_one_that_is_told(bad):
    with pytest.raises(SourceError) as alone:
        parse(written([bad, GOOD[0]]))
    with pytest.raises(SourceError) as caught:
        parse(written([GOOD[0]] * 5 + [bad] * 3 + [GOOD[0]] * 3))
    assert caught.value.cause.replace("5", "0") == alone.value.cause
    assert caught.value.span[1:3] == (6, alone.value.span.column)
