"""Tiny marginals, probabilities next to 1, and huge finite masks, against exact arithmetic."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kcompile
from tests.oracle import rule_files
from tests.runtime.truth import KERNELS, Truth, assert_same_with_gradient, rules_on

pytestmark = pytest.mark.parametrize("kernel", KERNELS)
IMPLIES = "output dog, animal: bool\nrule: dog -> animal"
DTYPES = [torch.float32, torch.float64]


def tensor(kernel, values, dtype=torch.float64):
    return torch.as_tensor(values, dtype=dtype).to(kernel[1], copy=True).requires_grad_()


def check_log_marginals(kernel, case, deviation):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    x = torch.tensor(deviation * truth.random.standard_normal((truth.rows, sum(truth.widths))))
    mine, exact = tensor(kernel, x), x.clone().requires_grad_()
    found = rules.marginals(mine, truth.given()).cpu()
    logs = truth.joint(exact).log_softmax(1)[:, :, None] + truth.flat_models.log()
    possible = (logs > -math.inf).any(1)
    expected = logs.masked_fill(~possible[:, None], 0).logsumexp(1)
    assert not found[~possible].any()
    kept = possible & (expected > -690)
    assert_close(found[kept].log(), expected[kept], rtol=0, atol=1e-9)
    direction = torch.tensor(truth.random.standard_normal(int(kept.sum())))
    found[kept].log().backward(direction)
    expected[kept].backward(direction)
    assert_close(mine.grad.cpu(), exact.grad, rtol=0, atol=1e-9)


@settings(max_examples=40)
@given(case=rule_files(), deviation=st.sampled_from([25, 25, 150]))
def test_the_logs_of_the_marginals_equal_enumeration(kernel, case, deviation):
    check_log_marginals(kernel, case, deviation)


def test_the_gradient_of_a_tiny_marginal(kernel):
    x = tensor(kernel, [20, -60], torch.float32)
    rules_on(kernel, IMPLIES).marginals(x)[1].log().neg().backward()
    assert x.grad.tolist() == pytest.approx([-1, -1], abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_marginals_reach_the_smallest_number(kernel, dtype):
    rules = rules_on(
        kernel, "output a, b, c, never: bool\nrule: a -> b\nrule: b -> c\nrule: !never"
    )
    found = rules.marginals(tensor(kernel, [-20, -20, -15, 3], dtype))
    assert found[0].item() == pytest.approx(math.exp(-55), rel=1e-5, abs=0) and found[3] == 0
    least = math.log(torch.finfo(dtype).smallest_normal) - 7
    found = rules.marginals(tensor(kernel, [least, 100, 100, 560], dtype))
    assert found[0].item() == pytest.approx(math.exp(least), rel=1e-3, abs=0)


@pytest.mark.parametrize("inputs", ["logits", "probs", "log_probs"])
def test_a_marginal_next_to_1_keeps_its_gradient(kernel, inputs):
    rules = rules_on(kernel, "output a, b: bool\nrule: a or b")
    logits = tensor(kernel, [-10, -100])
    x = {"logits": logits, "probs": logits.sigmoid(), "log_probs": -(-logits).exp().log1p()}
    rules.marginals(x[inputs], inputs=inputs)[0].backward()
    # P(not a) = e^b / (e^a + e^b + e^(a + b))
    against = math.exp(-90)
    assert logits.grad.tolist() == pytest.approx([against, -against], rel=1e-9, abs=0)


def exact_log_prob(truth, x):
    """log P and its gradient for each row, with 400 digits."""
    values, gradients, is_bool = [], [], truth.is_bool
    flat_models = truth.flat_models.bool().tolist()
    for row, priors in zip(x, truth.prior.tolist(), strict=True):
        chances = []
        for part, two_valued in zip(row.split(truth.widths), is_bool, strict=True):
            odds = [Decimal(score).exp() for score in [0.0] * two_valued + part.tolist()]
            chances.append([weight / sum(odds) for weight in odds])
        masses = [
            math.prod(map(list.__getitem__, chances, model)) * Decimal(prior).exp()
            for model, prior in zip(truth.models.tolist(), priors, strict=True)
        ]
        total = sum(masses)
        unruled = [p for ps, skip in zip(chances, is_bool, strict=True) for p in ps[skip:]]
        ruled = [
            sum(mass for mass, flat in zip(masses, flat_models, strict=True) if flat[column])
            for column in range(len(unruled))
        ]
        values.append(float(total.ln()))
        gradients.append([float(a / total - b) for a, b in zip(ruled, unruled, strict=True)])
    return (torch.tensor(part, dtype=torch.float64) for part in (values, gradients))


def check_log_prob_near_0(kernel, case, margin, dtype):
    rules, truth = rules_on(kernel, case.text), Truth(case, rows=2)
    x = (truth.logits() + margin * (2 * truth.one_hot(truth.witnesses) - 1)).float().double()
    with localcontext(prec=400):
        expected, gradient = exact_log_prob(truth, x)
    mine = tensor(kernel, x, dtype)
    found = rules.log_prob(mine, truth.given())
    found.sum().backward()
    tolerance = 1e-7 if dtype is torch.float64 else 1e-5
    least = torch.finfo(dtype).smallest_normal
    assert_close(found.cpu().double(), expected, rtol=tolerance, atol=least)
    allowed = tolerance * expected.abs()[:, None] + least
    assert ((mine.grad.cpu().double() - gradient).abs() <= allowed).all()


@settings(max_examples=15)
@given(
    case=rule_files().filter(lambda case: len(case.models) < 200),
    margin=st.sampled_from([8, 20, 40, 150]),
    dtype=st.sampled_from(DTYPES),
)
def test_log_prob_near_0_has_relative_precision(kernel, case, margin, dtype):
    check_log_prob_near_0(kernel, case, margin, dtype)


@pytest.mark.parametrize("inputs", ["logits", "probs", "log_probs"])
def test_the_probability_of_breaking_a_rule_that_is_hard_to_break(kernel, inputs):
    rules = rules_on(kernel, "output x[1000]: bool\nrule: any(x)")
    logits = tensor(kernel, [[0.0] * 1000, [-9.0] * 1000])
    x = {"logits": logits, "probs": logits.sigmoid(), "log_probs": -(-logits).exp().log1p()}
    log_broken = rules.log_prob(x[inputs], inputs=inputs).expm1().neg().log()
    log_broken.sum().backward()
    assert_close(log_broken, -logits.exp().log1p().sum(1))
    assert_close(logits.grad, -logits.sigmoid())


def check_masks(kernel, case, masks, dtype):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    x = truth.logits()
    masked = torch.tensor(truth.random.random(x.shape) < 0.4)
    x[masked] = torch.tensor(truth.random.choice(masks, int(masked.sum()))).to(dtype).double()
    gaps = []
    for row, priors in zip(x.tolist(), truth.prior.tolist(), strict=True):
        sums = [
            sum(Fraction(score) for score, on in zip(row, model, strict=True) if on)
            for model in truth.flat_models.tolist()
        ]
        best = max(total for total, prior in zip(sums, priors, strict=True) if prior > -math.inf)
        gaps.append([float(min(max(total - best, -(10**307)), 0)) for total in sums])
    joint = torch.tensor(gaps, dtype=torch.float64) + truth.prior

    def posterior(x):
        return (joint + (x - x.detach()) @ truth.flat_models.T).log_softmax(1)

    def entropy(x):
        return -(posterior(x).exp() * posterior(x).clamp(min=-1e4)).sum(1)

    given, best = truth.given(), joint.argmax(1)
    target = truth.flat_models[best]
    target[:, : truth.widths[0]] = -100
    fits = ((target[:, None] == truth.flat_models) | (target[:, None] == -100)).all(-1)
    likelihood = kcompile.ConstrainedNLLLoss(rules, "none")
    for ours, theirs in (
        (lambda x: rules.marginals(x, given), lambda x: posterior(x).exp() @ truth.flat_models),
        (lambda x: rules.entropy(x, given), entropy),
        (
            lambda x: likelihood(x, target, given),
            lambda x: -posterior(x).masked_fill(~fits, -math.inf).logsumexp(1),
        ),
    ):
        assert_same_with_gradient(ours, theirs, x, kernel[1], dtype)
    scores = x.to(kernel[1], dtype)
    predicted = joint.gather(1, truth.model_indices(rules.predict(scores, given))[:, None])
    assert_close(predicted[:, 0], joint.amax(1))
    drawn = truth.model_indices(rules.sample(scores, 4, given))
    assert (joint.gather(1, drawn.T) > -100).all()


MASKS = [
    ([torch.finfo(torch.float32).min], torch.float32),
    ([-1e9, -1e20, -1e30, 1e30, torch.finfo(torch.float32).min], torch.float32),
    ([-1e30, torch.finfo(torch.float64).min], torch.float64),
]


@pytest.mark.parametrize(("masks", "dtype"), MASKS)
@settings(max_examples=12)
@given(case=rule_files())
def test_finite_masks_leave_the_other_scores_their_digits(kernel, masks, dtype, case):
    check_masks(kernel, case, masks, dtype)


def test_the_likelihood_is_never_negative(kernel):
    rules = rules_on(kernel, "output c[4]: 0..2\noutput a: bool\nrule: a -> sum(c) == 3")
    x = 25 * torch.randn(500, 13, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x = x.to(kernel[1])
    target = rules.predict(x)
    target[::2, :3] = -100
    assert kcompile.ConstrainedNLLLoss(rules, "none")(x, target).min() >= 0


def test_the_mean_leaves_out_wholly_unknown_rows(kernel):
    loss = kcompile.ConstrainedNLLLoss(rules_on(kernel, "output c: 0..2"))
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)).double()
    for labels in ([2, -100, 0, -100], [1, 1, 1, -100], [0, 1, 2, 0]):
        labels = torch.tensor(labels)
        flat = torch.eye(3).double()[labels.clamp(min=0)].masked_fill(labels[:, None] < 0, -100)
        for ours in (
            lambda x, flat=flat: loss(x, flat.to(x.device)),
            lambda x, labels=labels: loss({"c": x}, {"c": labels}),
            lambda x, flat=flat: torch.func.vmap(lambda x: loss(x, flat))(x[None])[0],
        ):
            theirs = lambda x, labels=labels: torch.nn.functional.cross_entropy(x, labels)  # noqa: E731
            assert_same_with_gradient(ours, theirs, logits, kernel[1])
    x = tensor(kernel, logits)
    nothing = loss(x, torch.full_like(x, -100))
    nothing.backward()
    assert nothing == 0 and not x.grad.any()


def test_zero_infinity_lets_an_invalid_target_cost_nothing(kernel):
    loss = kcompile.ConstrainedNLLLoss(rules_on(kernel, IMPLIES), "none", zero_infinity=True)
    x = tensor(kernel, [[0, 0], [0, 0]])
    found = loss(x, x.new_tensor([[1, 0], [1, 1]]))
    found.sum().backward()
    assert found.tolist() == pytest.approx([0, math.log(3)])
    assert x.grad.flatten().tolist() == pytest.approx([0, 0, -2 / 3, -1 / 3])
    if kernel[1] == "cpu":
        with pytest.raises(kcompile.InputError, match="must be 0 or 1"):
            loss(x, x.new_tensor([[1, 2], [1, 1]]))


def test_a_default_device_changes_nothing(kernel):
    rules, x = rules_on(kernel, IMPLIES), tensor(kernel, [[30, 60], [1, 2]])
    target = torch.ones_like(x)
    queries = [rules.log_prob, rules.marginals, rules.entropy, rules.predict]
    queries += [
        kcompile.SemanticLoss(rules),
        lambda x: kcompile.ConstrainedNLLLoss(rules)(x, target),
    ]
    with torch.device("meta"):
        found = [query(x) for query in queries]
        assert rules.sample(x).device == x.device
    assert_close(found, [query(x) for query in queries])
