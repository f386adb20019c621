import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import kcompile
from tests.oracle import random_case, rule_files
from tests.runtime.truth import KERNELS, Truth, assert_same_with_gradient, rules_on

pytestmark = pytest.mark.parametrize("kernel", KERNELS)
KINDS = st.sampled_from(["ordinary", "tied", "extreme"])
ROWS = st.sampled_from([5, 19])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("query", ["log_prob", "marginals", "entropy"])
@settings(max_examples=40)
@given(case=rule_files(), kind=KINDS, rows=ROWS)
def test_values_and_gradients_equal_enumeration(kernel, query, dtype, case, kind, rows):
    rules, truth = rules_on(kernel, case.text), Truth(case, rows)
    ours = partial(getattr(rules, query), given=truth.given())
    assert_same_with_gradient(ours, getattr(truth, query), truth.logits(kind), kernel[1], dtype)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@settings(max_examples=30)
@given(case=rule_files(), kind=KINDS)
def test_semantic_loss_equals_enumeration(kernel, reduction, case, kind):
    loss, truth = kcompile.SemanticLoss(rules_on(kernel, case.text), reduction), Truth(case)
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": lambda it: it}[reduction]
    assert_same_with_gradient(
        partial(loss, given=truth.given()),
        lambda x: reduce(-truth.log_prob(x)),
        truth.logits(kind),
        kernel[1],
    )


@pytest.mark.parametrize("inputs", ["probs", "log_probs"])
@settings(max_examples=40)
@given(case=rule_files())
def test_gradients_stay_exact_at_probabilities_of_0_and_1(kernel, inputs, case):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    probs = truth.as_form(truth.logits(), "probs")
    # Some variables are certain of a model's value, so that every row stays possible.
    certain = torch.tensor(truth.random.random((truth.rows, truth.count)) < 0.5)
    certain = certain.repeat_interleave(torch.tensor(truth.widths), 1)
    probs = torch.where(certain, truth.one_hot(truth.witnesses), probs)
    x = probs if inputs == "probs" else probs.log()

    def marginals(x):
        masses = truth.masses(x, inputs)
        return masses @ truth.flat_models / masses.sum(1, keepdim=True)

    def likelihood(x):
        masses = truth.masses(x, inputs)
        fits = truth.witnesses[:, None, 0] == truth.models[:, 0]
        return -((masses * fits).sum(1) / masses.sum(1)).log()

    first_known = truth.one_hot(truth.witnesses)
    first_known[:, truth.widths[0] :] = -100
    loss = kcompile.ConstrainedNLLLoss(rules, "none", inputs)
    for ours, theirs in (
        (lambda x, given, inputs: loss(x, first_known, given), likelihood),
        (rules.log_prob, lambda x: truth.masses(x, inputs).sum(1).log()),
        (rules.marginals, marginals),
    ):
        ours = partial(ours, given=truth.given(), inputs=inputs)
        assert_same_with_gradient(ours, theirs, x, kernel[1])


@settings(max_examples=60)
@given(case=rule_files(), kind=KINDS, rows=ROWS)
def test_predict_is_a_most_probable_model(kernel, case, kind, rows):
    rules, truth = rules_on(kernel, case.text), Truth(case, rows)
    x = truth.logits(kind)
    joint = truth.joint(x)
    for inputs in ["logits"] if kind == "extreme" else ["logits", "probs", "log_probs"]:
        found = rules.predict(truth.as_form(x, inputs).to(kernel[1]), truth.given(), inputs=inputs)
        weights = joint.gather(1, truth.model_indices(found)[:, None])[:, 0]
        torch.testing.assert_close(weights, joint.amax(1), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", ["ordinary", "extreme"])
def test_samples_pass_a_chi_squared_test(kernel, kind):
    generator, statistic, cells, tables = torch.Generator().manual_seed(0), [], [], 0
    for seed in range(12):
        case = random_case(seed)
        rules, truth = rules_on(kernel, case.text), Truth(case, rows=2)
        x = truth.logits(kind)
        samples = rules.sample(x.to(kernel[1]), 1500, truth.given(), generator)
        for drawn, chances in zip(
            truth.model_indices(samples).T, truth.joint(x).softmax(1), strict=True
        ):
            counts, expected = drawn.bincount(minlength=len(chances)), 1500 * chances
            assert not counts[expected < 1e-6].any()
            # Rare models are pooled with the likeliest, so that the test's approximation holds.
            pools = torch.where(expected < 5, expected.argmax(), torch.arange(len(expected)))
            statistic += pools.bincount(counts.double())[pools.unique()].tolist()
            cells += pools.bincount(expected)[pools.unique()].tolist()
            tables += 1
    assert len(cells) > tables + 5
    assert chisquare(statistic, cells, ddof=tables - 1).pvalue > 0.001


@settings(max_examples=40)
@given(case=rule_files(), kind=KINDS, unknown=st.sampled_from([0, 0.5, 1]))
def test_constrained_likelihood_equals_enumeration(kernel, case, kind, unknown):
    truth = Truth(case)
    loss = kcompile.ConstrainedNLLLoss(rules_on(kernel, case.text), "none")
    target = truth.one_hot(truth.witnesses)
    hidden = torch.tensor(truth.random.random(target.shape) < unknown)
    fits = ((target[:, None] == truth.flat_models) | hidden[:, None]).all(-1)
    target[hidden] = -100

    def expected(x):
        return -truth.joint(x).log_softmax(1).masked_fill(~fits, -math.inf).logsumexp(1)

    ours = partial(loss, target=target, given=truth.given())
    assert_same_with_gradient(ours, expected, truth.logits(kind), kernel[1])


@pytest.mark.parametrize("inputs", ["logits", "probs", "log_probs"])
def test_gradcheck(kernel, inputs):
    for seed in range(3):
        case = random_case(seed)
        rules, truth = rules_on(kernel, case.text), Truth(case, rows=5)
        x = truth.as_form(truth.logits() / 2, inputs).to(kernel[1]).requires_grad_()
        given = truth.given()
        likelihood = kcompile.ConstrainedNLLLoss(rules, inputs=inputs)
        semantic = partial(kcompile.SemanticLoss(rules, inputs=inputs), given=given)
        for function in (
            semantic,
            partial(rules.marginals, given=given, inputs=inputs),
            partial(rules.entropy, given=given, inputs=inputs),
            partial(likelihood, target=truth.one_hot(truth.witnesses), given=given),
        ):
            assert torch.autograd.gradcheck(function, x, fast_mode=True)
        if inputs == "logits":
            assert torch.autograd.gradgradcheck(semantic, x, fast_mode=True)


def test_learned_weights_get_the_expected_violations_as_gradient(kernel):
    text = (
        "output a[3]: bool\nrule weight 1.5: forall i in 0..2: a[i]\nrule weight 1: a[0] xor a[1]"
    )
    rules = rules_on(kernel, text).learn_weights().double()
    x = torch.tensor([0.3, -1.0, 2.0], dtype=torch.float64)
    models = torch.cartesian_prod(*[torch.tensor([0.0, 1.0], dtype=torch.float64)] * 3)
    broken = torch.stack([(1 - models).sum(1), (models[:, 0] == models[:, 1]).double()], 1)
    expected = (models @ x - broken @ torch.tensor([1.5, 1.0]).double()).softmax(0) @ broken
    kcompile.SemanticLoss(rules)(x.to(kernel[1])).backward()
    torch.testing.assert_close(rules.learned_weights.grad.cpu(), expected)
    torch.testing.assert_close(rules.expected_violations(x.to(kernel[1])).cpu(), expected)
