"""`repair` against the enumeration of every valid assignment."""

from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import kcompile
from kcompile.backends import portfolio, splitter
from tests.oracle import rule_files
from tests.runtime.truth import KERNELS, Truth, rules_on

CHAIN = "output a, b, c: bool\nrule first: a -> b\nrule second: b -> c"


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=25)
@given(rule_files())
def test_it_equals_brute_force(kernel, case):
    truth, rules = Truth(case, rows=12), rules_on(kernel, case.text)
    random, device = truth.random, kernel[1]
    y = truth.one_hot(torch.tensor(random.integers(case.sizes, size=(12, len(case.sizes)))))
    is_bool = torch.tensor(np.repeat(truth.is_bool, truth.widths))
    uneven = torch.tensor(random.choice([0, 0.5, 1, 3.25], y.shape[1]))
    for cost in None, uneven:
        found = rules.repair(y.to(device), truth.given(), cost).cpu()
        paid = (truth.flat_models != y[:, None]) & (is_bool | (truth.flat_models == 1))
        costs = paid.double() @ (torch.ones_like(uneven) if cost is None else cost)
        costs = costs.masked_fill(truth.prior == -inf, inf)
        is_found = (truth.flat_models == found[:, None]).all(-1) & (truth.prior > -inf)
        assert costs[is_found].tolist() == costs.amin(1).tolist()
        is_valid = ((truth.flat_models == y[:, None]).all(-1) & (truth.prior > -inf)).any(1)
        assert found[is_valid].equal(y[is_valid])


def test_costs_by_name_and_the_forms_of_an_answer():
    rules = kcompile.compile_text(CHAIN + "\noutput n: {2, 5, 9}\nrule: c -> n > 2")
    y = {"a": torch.tensor([True]), "b": torch.tensor([0]), "c": [0], "n": torch.tensor([2])}
    assert {name: value.tolist() for name, value in rules.repair(y).items()} == {
        "a": [False],
        "b": [0],
        "c": [0],
        "n": [2],
    }
    fixed = rules.repair(y, cost={"a": inf, "n": 2, "n=9": 1})
    assert [int(value) for value in fixed.values()] == [1, 1, 1, 9]
    flat = torch.tensor([1, 0, 0, 1, 0, 0], dtype=torch.int8).expand(2, 3, 6)
    assert rules.repair(flat).dtype is torch.int8 and not rules.repair(flat)[..., 0].any()
    assert rules.repair(flat.movedim(2, 1), dim=1).equal(rules.repair(flat).movedim(2, 1))
    assert rules.repair(flat[:0]).shape == (0, 3, 6)


def test_a_large_batch_goes_in_pieces(monkeypatch):
    rules = kcompile.compile_text(CHAIN + "\ngiven g: bool\nrule: g -> a")
    y = (torch.linspace(0, 900, 126).sin() > 0).long().view(7, 6, 3)
    given, named = {"g": y[..., 2]}, dict(zip("abc", y.unbind(-1), strict=True))
    expected = rules.repair(y, given)
    monkeypatch.setattr("kcompile_runtime.queries.cheapest_repair._CELLS_AT_ONCE", 40)
    assert rules.repair(y, given).equal(expected)
    assert torch.stack(list(rules.repair(named, given).values()), -1).equal(expected)
    y[5, 1, 0] = 2
    with pytest.raises(kcompile.InputError, match=r"at index \[5, 1\]"):
        rules.repair(y, given)


def test_a_free_column_changes_only_if_it_must():
    rules = kcompile.compile_text(CHAIN + "\noutput d[4]: bool")
    y = torch.tensor([1, 0, 0, 1, 0, 1, 0])
    assert rules.repair(y, cost=[1, 0, 0, 0, 0, 0, 0]).tolist() == [1, 1, 1, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cost": [1, 2]}, "a number for each of the 3 columns"),
        ({"cost": [1, -2, 1]}, "at least 0"),
        ({"cost": [1, torch.nan, 1]}, "at least 0"),
        ({"cost": {"aa": 1}}, "did you mean 'a'"),
        ({"cost": inf}, "row 1 cannot be repaired: no valid assignment has a finite cost"),
        ({"given": {"g": [0, 1]}}, "row 1 cannot be repaired: its givens break the rule 'never'"),
    ],
)
def test_errors(options, message):
    rules = kcompile.compile_text(CHAIN + "\ngiven g: bool\nrule never: not g")
    with pytest.raises(kcompile.InputError, match=message):
        rules.repair(torch.tensor([[0, 0, 0], [1, 0, 0]]), **{"given": {"g": 0}, **options})


def test_reals_pass_through_or_are_refused():
    text = "output u: real\n" + CHAIN
    y = torch.tensor([0.25, 1, 0, 0])
    assert kcompile.compile_text(text).repair(y).tolist() == [0.25, 0, 0, 0]
    rules = kcompile.compile_text(text + "\nrule large: u >= 1")
    with pytest.raises(kcompile.UnsupportedError, match="large"):
        rules.repair(y)
    assert rules.repair(y, partial=True).tolist() == [0.25, 0, 0, 0]


def test_split_rules_are_repaired_as_cheaply_and_explained(monkeypatch):
    text = "output m[3, 3]: bool\nrule rows: forall i in 0..2: exactly_one(m[i, :])\n"
    text += "rule columns: forall i in 0..2: exactly_one(m[:, i])"
    whole, x = kcompile.compile_text(text), torch.linspace(0, 90, 180).sin().view(20, 9)
    monkeypatch.setattr(portfolio, "WORK_BEFORE_SPLITTING", -inf)
    monkeypatch.setattr(splitter, "WORK_PER_PART", -inf)
    split, y = kcompile.compile_text(text, split=True), (x > 0).long()
    assert not split.exact and split.satisfied(split.repair(y)).all()
    assert (split.repair(y) != y).sum(1).equal((whole.repair(y) != y).sum(1))
    assert list(split.explain(x[0])) == list(whole.explain(x[0])) != []


def test_sequences_and_factors():
    rules = kcompile.compile_text(
        "domain T\noutput on[T]: bool\nrule: forall t in 1..len(T) - 1: on[t - 1] -> on[t]\n"
        "rule weight 9: forall t in T: not on[t]"
    )
    y = torch.tensor([[1, 1, 0, 1, 1], [1, -100, 0, 0, -100]])
    assert rules.repair(y, mask=y != -100).tolist() == [[1] * 5, [0, -100, 0, 0, -100]]
    with pytest.raises(kcompile.InputError, match="only where it is masked"):
        rules.repair(y)
    scored = kcompile.compile_text(CHAIN + "\nfactor likes[bool]: a")
    scored.factors["likes"].data[1] = 50
    assert scored.repair(torch.tensor([1, 0, 0])).tolist() == [0, 0, 0]
