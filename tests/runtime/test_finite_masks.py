"""A finite mask is a score like any other, also for distillation and on split rules."""

import math
from fractions import Fraction
from itertools import product

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import kcompile
from kcompile.backends import portfolio, splitter

MASKS = [-1e9, -1e20, torch.finfo(torch.float32).min]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("temperature", [1, 2])
def test_distillation_is_cross_entropy_with_the_teacher(mask, temperature):
    rules = kcompile.compile_text("output c: {x, y, z} given g: bool rule: g -> c == x")
    loss = kcompile.DistillationLoss(rules, 0.25, temperature=temperature, reduction="none")
    x = torch.tensor([[mask, 0, 1], [mask, mask, mask], [mask, 0, 1]], requires_grad=True)
    found = loss(x, given={"g": torch.tensor([1, 0, 0])})
    cooled = x.double() / temperature
    teacher = torch.cat([torch.eye(3)[:1], cooled[1:].detach().softmax(1)])
    expected = (0.25 * temperature**2 * cross_entropy(cooled, teacher, reduction="none")).float()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(losses.sum(), x) for losses in (found, expected)))


def test_a_low_temperature_does_not_make_a_mask_a_certainty():
    rules = kcompile.compile_text("output c: {x, y, z} rule: c == x")
    loss = kcompile.DistillationLoss(rules, temperature=0.5)
    x = torch.tensor([MASKS[-1], 0, 0], requires_grad=True)
    assert loss.teacher(x).tolist() == [1, 0, 0]
    assert torch.autograd.grad(loss(x), x)[0].tolist() == [-0.25, 0.125, 0.125]


@pytest.mark.parametrize("mask", MASKS)
def test_predict_on_split_rules_weighs_the_rest_beside_a_forced_mask(monkeypatch, mask):
    monkeypatch.setattr(portfolio, "WORK_BEFORE_SPLITTING", -math.inf)
    monkeypatch.setattr(splitter, "WORK_PER_PART", -math.inf)
    text = "output a, b, c, d, e: bool rule: a or b rule: a -> c or d rule: not (c and d and e)"
    rules = kcompile.compile_text(text, split=True)
    x = 3 * torch.randn(12, 5, generator=torch.Generator().manual_seed(0))
    x[:, :2] = mask
    answers = torch.tensor(list(product((0, 1), repeat=5)))
    answers = answers[rules.satisfied(answers)]
    assert not rules.exact
    for scores, best in zip(x, rules.predict(x), strict=True):
        totals = [sum(map(Fraction, (scores * y).tolist())) for y in (best, *answers)]
        assert totals[0] == max(totals[1:])
