"""Every loss and query over masked rows and factors, against enumeration."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kcompile
from tests.runtime.sequences.sequence_files import FACTORS, RULES, SequenceCase
from tests.runtime.truth import KERNELS, rules_on

NUMBA = ("numba", "cpu")


def on(device, tensors):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def arguments(case, device):
    """NaN stands at each masked position."""
    x = on(device, case.x | {"y": case.x["y"].masked_fill(~case.mask[..., None], math.nan)})
    options = {"given": on(device, case.given), "mask": case.mask.to(device)}
    return x, options, {"factors": on(device, case.tables)}


def assert_same(found, expected, case):
    """The values, and their gradients along a fixed direction."""
    found = found.cpu()
    assert_close(found, expected, rtol=1e-8, atol=1e-9)
    leaves = [*case.x.values(), *case.tables.values()]
    direction = torch.arange(1.0, found.numel() + 1).sin().reshape(found.shape)
    gradients = [
        torch.autograd.grad(
            (direction * values)[values.isfinite()].sum(),
            leaves,
            retain_graph=True,
            materialize_grads=True,
        )
        for values in (found, expected)
    ]
    assert_close(*gradients, rtol=1e-7, atol=1e-8)


def check_log_prob(case, kernel):
    x, options, factors = arguments(case, kernel[1])
    expected = torch.stack([case.enumerated(row)[2].logsumexp(0) for row in range(case.rows)])
    assert_same(rules_on(kernel, case.text).log_prob(x, **options, **factors), expected, case)
    return expected


@pytest.mark.parametrize("rule", RULES)
def test_each_form_of_rule(rule):
    check_log_prob(SequenceCase(list(RULES).index(rule), [rule], []), NUMBA)


@pytest.mark.parametrize("factor", FACTORS)
def test_each_form_of_factor(factor):
    check_log_prob(SequenceCase(list(FACTORS).index(factor), [], [factor]), NUMBA)


@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=12)
@given(st.integers(0, 2**20))
def test_every_query(kernel, seed):
    check_everything(SequenceCase(seed), kernel)


def check_everything(case, kernel):
    is_possible = check_log_prob(case, kernel).isfinite()
    if not is_possible.any():
        return
    case.keep(is_possible.nonzero()[:, 0].tolist())
    rules, device = rules_on(kernel, case.text), kernel[1]
    x, options, factors = arguments(case, device)
    both = options | factors
    valid, one_hot, weights = zip(*map(case.enumerated, range(case.rows)), strict=True)
    logs = [each.log_softmax(0) for each in weights]

    def expectation(features, logs=logs):
        return torch.stack(
            [torch.tensordot(log.exp(), f, 1) for log, f in zip(logs, features, strict=True)]
        )

    assert_same(rules.marginals(x, **both)["y"], expectation(one_hot), case)
    assert_same(rules.entropy(x, **both), -expectation(logs), case)
    assert_close(rules.marginal_logits(x, **both)["y"].exp().cpu(), expectation(one_hot))
    soft = [weight is not None for weight, _ in case.rules]
    counts = [torch.tensor(list(map(case.broken, each))).double()[:, soft] for each in valid]
    assert_close(rules.expected_violations(x, **both).cpu(), expectation(counts))

    def log_probs_of(answers):
        """-inf unless an answer is valid, and has -100 exactly where it is masked."""
        found = torch.full((case.rows,), -math.inf, dtype=torch.float64)
        for row, y in enumerate(answers["y"].tolist()):
            flag = int(answers["flag"][row]) if case.has_flag else 0
            for r, log in zip(valid[row], logs[row].tolist(), strict=True):
                if r.flag == flag and r.y == [y[t] for t in r.kept]:
                    found[row] = log if y.count(-100) == len(y) - r.n else -math.inf
        return found

    def each_of(answers):
        return torch.stack(
            [
                log_probs_of(dict(zip(answers, each, strict=True)))
                for each in zip(*answers.values(), strict=True)
            ]
        )

    padded = [torch.cat([log.detach(), torch.full((4,), -math.inf)]) for log in logs]
    best = torch.stack([log.topk(4).values for log in padded], 1)
    assert_close(log_probs_of(rules.predict(x, **both)), best[0])
    answers, log_probs = rules.top_k(x, 4, **both)
    assert_close(log_probs.detach().cpu(), best)
    assert_close(each_of(answers)[best.isfinite()], best[best.isfinite()])
    assert (answers["y"].cpu()[best.isinf()] == -100).all()
    for row in range(case.rows):
        listed = torch.cat([each[:, row].reshape(4, -1) for each in answers.values()], 1)
        assert len(listed[: len(valid[row])].unique(dim=0)) == min(4, len(valid[row]))
    assert each_of(rules.sample(x, 3, **both)).isfinite().all()

    pick = random.Random(0)
    chosen = list(map(pick.choice, valid))
    target = case.as_values(chosen)
    target["y"][1::2, ::2] = -100
    fits = [
        torch.tensor(
            [
                all(target["y"][row, t] in (-100, v) for t, v in zip(r.kept, r.y, strict=True))
                and r.flag == chosen[row].flag
                for r in each
            ]
        )
        for row, each in enumerate(valid)
    ]
    losses = torch.stack([-log[fit].logsumexp(0) for log, fit in zip(logs, fits, strict=True)])
    target = on(device, target)
    assert_same(kcompile.ConstrainedNLLLoss(rules, "none")(x, target, **both), losses, case)
    labelled = int((target["y"] != -100).any(1).sum()) if not case.has_flag else case.rows
    assert_close(
        kcompile.ConstrainedNLLLoss(rules)(x, target, **both).cpu(), losses.sum() / max(labelled, 1)
    )
    given_target = [
        log.masked_fill(~fit, -math.inf).log_softmax(0) for log, fit in zip(logs, fits, strict=True)
    ]
    conditional = expectation(one_hot, given_target)
    assert_close(rules.marginals(x, known=target, **both)["y"].cpu(), conditional)
    assert torch.equal(rules.allowed(target, **options)["y"].cpu(), conditional > 0)

    plain = torch.stack([-case.enumerated(row, False)[2].logsumexp(0) for row in range(case.rows)])
    counted = case.rows if case.has_flag else int(case.mask.any(1).sum())
    assert_same(
        kcompile.SemanticLoss(rules, partial=True)(x, **options),
        plain.sum() / max(counted, 1),
        case,
    )


def check_verdicts(case):
    rules, pick = rules_on(NUMBA, case.text), random.Random(1)
    chosen = [pick.choice(list(case.assignments(row))) for row in range(case.rows)]
    y = case.as_values(chosen)
    assert rules.satisfied(y, case.given, mask=case.mask).tolist() == list(
        map(case.is_valid, chosen)
    )
    broken = rules.report(y, case.given, mask=case.mask).broken[:, : len(case.rules)]
    assert broken.tolist() == [[count > 0 for count in case.broken(r)] for r in chosen]


@pytest.mark.parametrize("rule", RULES)
def test_each_form_of_rule_as_written(rule):
    check_verdicts(SequenceCase(list(RULES).index(rule), [rule], []))


@settings(max_examples=20)
@given(st.integers(0, 2**20))
def test_verdicts(seed):
    check_verdicts(SequenceCase(seed))
