"""`predict` on files that mix reals with bools and choices, against enumeration."""

import itertools

import pytest
import torch

import kcompile

PLANT = """
output on[3]: bool
output flow[3]: real
output mode: {idle, eco, boost}
given demand: real
given night: bool
rule pumps:  forall i in 0..2: (on[i] -> 1 <= flow[i] <= 2 + i) and (not on[i] -> flow[i] == 0)
rule supply: sum(flow) == demand
rule limit:  (mode == idle -> sum(flow) <= 2) and (mode == eco -> flow[2] <= 1 + count(on))
rule quiet:  night -> not (on[0] and on[1] and mode == boost)
rule spare weight 0.7: not on[2]
rule habit weight 0.4: on[0] and not on[1]
"""


def best_by_enumeration(x, demand, night):
    """Flows in a box can sum to anything between its corners, which decides what can be met."""
    answers = []
    for *on, mode in itertools.product([0, 1], [0, 1], [0, 1], range(3)):
        most = [2 * on[0], 3 * on[1], min(4, 1 + sum(on) if mode == 1 else 4) * on[2]]
        is_met = sum(on) <= demand <= min(sum(most), 2 if mode == 0 else 99)
        if is_met and not (night and on[0] and on[1] and mode == 2):
            score = x[:3] @ torch.tensor(on).to(x) + x[6 + mode] - 0.7 * on[2]
            answers.append((score + 0.4 * (on[0] > on[1]), on, mode))
    return max(answers)[1:]


def test_it_is_the_most_probable_answer_that_some_reals_suit():
    rules, random = kcompile.compile_text(PLANT), torch.Generator().manual_seed(0)
    x = 2 * torch.randn(2, 12, 9, generator=random)
    given = {"demand": 1 + 7.5 * torch.rand(2, 12, generator=random), "night": [[True], [False]]}
    y = rules.predict(x, given)
    assert rules.satisfied(y, given).all()
    for at in itertools.product(range(2), range(12)):
        expected = best_by_enumeration(x[at], given["demand"][at], at[0] == 0)
        assert (y[at][:3].tolist(), y[at][6:].argmax()) == expected
    chosen = torch.cat([y[..., :3] - 0.5, x[..., 3:6], y[..., 6:]], -1)
    torch.testing.assert_close(rules.project(chosen, given, partial=True)[..., 3:6], y[..., 3:6])


def test_what_is_known_and_what_is_impossible():
    rules = kcompile.compile_text(PLANT)
    x = {"on": torch.tensor([3.0, 2, 1]), "flow": torch.zeros(3), "mode": torch.zeros(3)}
    given = {"demand": 1.5, "night": False}
    assert rules.predict(x, given)["flow"].tolist() == [1.5, 0, 0]
    assert rules.predict(x, given, known={"on": [0, -100, -100]})["flow"].tolist() == [0, 1.5, 0]
    with pytest.raises(kcompile.InputError, match=r"no valid assignment.*'pumps'.*'supply'"):
        rules.predict(x, {**given, "demand": 0.5})
    with pytest.raises(kcompile.LimitError, match="'supply'"):
        rules.predict(x, given, timeout=1e-9)


def test_rows_without_givens_share_what_they_learn():
    text = "output a, b: bool\noutput y: real\nrule: (a -> y >= 1) and (b -> y <= 0)"
    x = torch.tensor([[2.0, 1, 0.5], [1, 2, 0.5], [-1, -1, 0.5]])
    assert kcompile.compile_text(text).predict(x).tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0.5]]


def test_reals_alone_are_projected_and_other_rules_over_reals_are_named():
    text = "output a, b: real\nrule: a >= 1\nrule curved: a * b <= 1\nrule likely weight 1: b > 0"
    rules, x = kcompile.compile_text(text), torch.zeros(2, requires_grad=True)
    with pytest.raises(kcompile.UnsupportedError, match=r"'curved'.*'likely'"):
        rules.predict(x)
    assert rules.predict(x, partial=True).tolist() == [1, 0]


def test_a_mask_over_real_outputs_is_refused():
    rules = kcompile.compile_text("domain T\noutput y[T]: real\nrule: sum(y) <= 0")
    with pytest.raises(kcompile.UnsupportedError, match="mask"):
        rules.predict({"y": torch.ones(2)}, mask=torch.tensor([True, False]))
