"""`DistillationLoss` against enumeration and torch's own cross-entropies."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.nn import functional

import kcompile
from tests.oracle import rule_files
from tests.runtime.direct.cases import as_assignments, as_certainties, random_logits

TEXT = """
output bird, flies: bool
output size: 1..3
given alive: bool
rule grounded: flies -> size < 3
rule usual weight 2: bird -> flies
rule living: alive
"""
ALIVE = {"alive": 1}


@pytest.fixture
def rules():
    return kcompile.compile_text(TEXT)


def logits(rows=6):
    return torch.randn(rows, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def cross_entropy(x, chances):
    bools = functional.binary_cross_entropy_with_logits(x[:, :2], chances[:, :2], reduction="none")
    return bools.sum(1) + functional.cross_entropy(x[:, 2:], chances[:, 2:], reduction="none")


def probabilities(x):
    return torch.cat([x[:, :2].sigmoid(), x[:, 2:].softmax(1)], 1)


@settings(max_examples=30)
@given(rule_files())
def test_the_teacher_equals_enumeration(case):
    x = {name: it[0] for name, it in random_logits(case.outputs, 1).items()}
    observed = case.models[:1, case.outputs_count :]
    agree = (case.models[:, case.outputs_count :] == observed).all(1)
    models = as_certainties(case.outputs, case.models[agree])
    scores = sum((models[name] * x[name] / 2).reshape(agree.sum(), -1).sum(1) for name in x)
    weights = (scores + torch.tensor(case.log_weights[agree])).softmax(0)
    givens = {name: it[0] for name, it in as_assignments(case.givens, observed).items()}
    loss = kcompile.DistillationLoss(kcompile.compile_text(case.text), temperature=2)
    for name, marginals in loss.teacher(x, givens).items():
        np.testing.assert_allclose(marginals, torch.tensordot(weights, models[name], 1), atol=1e-9)


@pytest.mark.parametrize("inputs", ["logits", "probs", "log_probs"])
def test_labels_are_mixed_with_a_fixed_teacher(rules, inputs):
    x = logits().requires_grad_()
    target = torch.tensor([[1.0, 0, 0, 1, 0]] * 4 + [[-100] * 5] * 2).double()
    teacher = rules.marginals(x.detach() / 3, ALIVE)
    labelled = cross_entropy(x, target.clamp_min(0)) * (target[:, 0] >= 0)
    expected = 0.75 * labelled + 0.25 * 9 * cross_entropy(x / 3, teacher)
    form = {"logits": x, "probs": probabilities(x), "log_probs": probabilities(x).log()}[inputs]
    loss = kcompile.DistillationLoss(rules, 0.25, temperature=3, reduction="none", inputs=inputs)
    actual = loss(form, target, ALIVE)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in (actual, expected)))


def test_the_schedule_is_saved(rules):
    x, target = logits(), torch.tensor([[1, 0, 0, 1, 0]] * 6)
    scheduled = kcompile.DistillationLoss(rules, 0.8, decay=0.5)
    for epoch, share in ((0, 0), (2, 0.75), (9, 0.8)):
        scheduled.set_epoch(np.int64(epoch))
        restored = kcompile.DistillationLoss(rules, 0.8, decay=0.5)
        restored.load_state_dict(scheduled.state_dict())
        expected = kcompile.DistillationLoss(rules, share)(x, target, ALIVE)
        torch.testing.assert_close(restored(x, target, ALIVE), expected)


def test_an_expert_takes_the_place_of_the_rules():
    loss = kcompile.DistillationLoss(
        kcompile.compile_text(TEXT, circuit=False), 1, reduction="none"
    )
    x, other = logits(), logits().flip(0)
    expert = probabilities(other)
    expected = cross_entropy(x, expert) - cross_entropy(other, expert)
    torch.testing.assert_close(loss(x, expert=expert), expected)
    certain = torch.tensor([[1.0, 0, 0, 1, 0]] * 6).double()
    torch.testing.assert_close(loss(x, expert=certain), cross_entropy(x, certain))
    for wrong in (other, expert / 2, expert[:3]):
        with pytest.raises(kcompile.InputError, match="expert"):
            loss(x, expert=wrong)
    with pytest.raises(kcompile.InputError, match="unknown given"):
        loss(x, given={"dead": 1}, expert=expert)
    with pytest.raises(kcompile.UnsupportedError, match="DistillationLoss without an expert"):
        loss(x, given=ALIVE)


def test_weights_learn_how_often_a_rule_holds():
    def make():
        rules = kcompile.compile_text("output a: bool\nrule usual weight 0.1: a")
        return kcompile.DistillationLoss(rules, learn_weights=True)

    loss, target = make(), torch.tensor([[1]] * 9 + [[0]] + [[-100]] * 2)
    optimizer = torch.optim.SGD(loss.parameters(), lr=8)
    for _ in range(30):
        optimizer.zero_grad()
        loss(torch.zeros(12, 1), target).backward()
        optimizer.step()
    restored = make()
    restored.load_state_dict(loss.state_dict())
    assert restored.rules.weights.item() == pytest.approx(math.log(9), abs=1e-3)


def test_impossible_rows_and_extreme_logits(rules):
    x = torch.tensor([[100.0, -100, -torch.inf, 0, 100]] * 2, requires_grad=True)
    losses = kcompile.DistillationLoss(rules, reduction="none")(x, given={"alive": [1, 0]})
    losses.sum().backward()
    assert losses[0].isfinite() and losses[1] == torch.inf
    assert x.grad.isfinite().all() and not x.grad[1].any()
    assert kcompile.DistillationLoss(rules, zero_infinity=True)(x, given={"alive": 0}) == 0


@pytest.mark.parametrize("options", [{"imitation": 2}, {"decay": -1}, {"temperature": 0}])
def test_bad_options(rules, options):
    with pytest.raises(kcompile.InputError, match=next(iter(options))):
        kcompile.DistillationLoss(rules, **options)


def test_it_compiles_whole(rules):
    loss = kcompile.DistillationLoss(rules, decay=0.5, learn_weights=True)
    loss.set_epoch(3)
    arguments = logits(), torch.tensor([[1, 0, 0, 1, 0]] * 6), {"alive": torch.ones(6)}
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), loss(*arguments))
