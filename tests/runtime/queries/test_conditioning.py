"""`marginal_logits`, `known`, `allowed` and `top_k`, against enumeration."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kcompile
from kcompile.backends import portfolio, splitter
from tests.oracle import random_case, rule_files
from tests.runtime.truth import KERNELS, Truth, assert_same_with_gradient, rules_on

on_every_kernel = pytest.mark.parametrize("kernel", KERNELS)
KINDS = st.sampled_from(["ordinary", "tied", "extreme"])
ORDER = """
output express, gift: bool
output size: {small, medium, large}
given weekday: 0..6
rule weekend: weekday >= 5 -> not express
rule bulky: size == large -> not express
rule wrapped weight 2: gift -> size != large
"""
MONDAY = {"weekday": 0}


def log_sum(logs):
    """Over axis 1, with no NaN in the gradient of a sum of nothing."""
    empty = (logs == -math.inf).all(1)
    return logs.masked_fill(empty[:, None], 0).logsumexp(1).masked_fill(empty, -math.inf)


def true_logits(truth, joint):
    logs, holds = joint.log_softmax(1)[..., None], truth.flat_models.bool()
    true, false = (log_sum(logs.masked_fill(side, -math.inf)) for side in (~holds, holds))
    is_bool = torch.tensor(truth.is_bool).repeat_interleave(torch.tensor(truth.widths))
    return true - torch.where(is_bool, false, 0.0)


def finite(logits):
    """A bool that is certain has an infinite logit, whose gradient means nothing."""
    return torch.where(logits.isinf(), logits.detach().sign() * 12345, logits)


def hide(truth):
    """A partial assignment from each row's witness. The truth is conditioned on it."""
    known = truth.one_hot(truth.witnesses)
    hidden = torch.tensor(truth.random.random(known.shape) < 0.7)
    fits = ((known[:, None] == truth.flat_models) | hidden[:, None]).all(-1)
    truth.prior = truth.prior.masked_fill(~fits, -math.inf)
    return known.masked_fill(hidden, -100)


def check_marginal_logits(kernel, case, kind, dtype=torch.float64, inputs="logits"):
    rules, truth = rules_on(kernel, case.text), Truth(case)

    def ours(x):
        scores = truth.as_form(x, inputs)
        return finite(rules.marginal_logits(scores, truth.given(), inputs=inputs))

    def theirs(x):
        return finite(true_logits(truth, truth.joint(x)))

    assert_same_with_gradient(ours, theirs, truth.logits(kind), kernel[1], dtype)


def check_forced_mask(kernel, dtype=torch.float32):
    rules = rules_on(kernel, "output a, b, c: bool\nrule: a -> b and c")
    mask = torch.finfo(dtype).min
    x = torch.tensor([0.5, mask, 1.0], dtype=dtype, device=kernel[1], requires_grad=True)
    logits = rules.marginal_logits(x)
    assert_close(logits.cpu(), torch.tensor([mask, mask, 1.0], dtype=dtype))
    # The log-odds of a are x_a + log p(b) + log p(c).
    expected = torch.tensor([1, 1, 1 / (1 + math.e)], dtype=dtype)
    assert_close(torch.autograd.grad(logits[0], x)[0].cpu(), expected)


@on_every_kernel
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@settings(max_examples=30)
@given(case=rule_files(), kind=KINDS)
def test_marginal_logits_equal_enumeration(kernel, dtype, case, kind):
    check_marginal_logits(kernel, case, kind, dtype)


@on_every_kernel
@pytest.mark.parametrize("inputs", ["probs", "log_probs"])
def test_marginal_logits_take_probabilities(kernel, inputs):
    for seed in range(10):
        check_marginal_logits(kernel, random_case(seed), "ordinary", inputs=inputs)


@on_every_kernel
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_mask_costs_marginal_logits_no_digits(kernel, dtype):
    check_forced_mask(kernel, dtype)


@on_every_kernel
def test_a_log_probability_is_precise_near_0(kernel):
    rules = rules_on(kernel, "output c: 0..2\nrule: c != 2")
    gaps = torch.tensor([2.0, 20.0, 35.0, 80.0], dtype=torch.float64, device=kernel[1])
    x = torch.stack([gaps, 0 * gaps, 2 * gaps], 1)
    assert_close(rules.marginal_logits(x)[:, 0], -(-gaps).exp().log1p(), rtol=1e-12, atol=0)


@on_every_kernel
@settings(max_examples=30)
@given(case=rule_files(), kind=KINDS)
def test_known_conditions_every_query(kernel, case, kind):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    x, asked = truth.logits(kind), {"given": truth.given(), "known": hide(truth)}
    assert_same_with_gradient(partial(rules.marginals, **asked), truth.marginals, x, kernel[1])
    assert_same_with_gradient(
        lambda x: finite(rules.marginal_logits(x, **asked)),
        lambda x: finite(true_logits(truth, truth.joint(x))),
        x,
        kernel[1],
    )
    joint = truth.joint(x)
    for inputs in ["logits"] if kind == "extreme" else ["logits", "probs", "log_probs"]:
        scores = truth.as_form(x, inputs).to(kernel[1])
        best = truth.model_indices(rules.predict(scores, inputs=inputs, **asked))
        assert_close(joint.gather(1, best[:, None])[:, 0], joint.amax(1), rtol=0, atol=1e-9)
    truth.model_indices(rules.sample(x.to(kernel[1]), 8, **asked))


@on_every_kernel
@settings(max_examples=30)
@given(case=rule_files())
def test_allowed_equals_enumeration(kernel, case):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    found = rules.allowed(hide(truth).to(kernel[1]), truth.given())
    is_open, start = truth.prior > -math.inf, 0
    assert list(found) == [name for name, _, _ in case.outputs]
    for name, shape, values in case.outputs:
        positions = truth.models[:, start : (start := start + math.prod(shape))]
        has = positions[..., None] == torch.arange(2 if values is None else len(values))
        expected = (is_open[..., None, None] & has).any(1)
        assert torch.equal(found[name].cpu(), expected.reshape(truth.rows, *shape, -1))


def test_allowed_does_not_round():
    rules = kcompile.compile_text("output a, x[1500]: bool\nrule: a -> forall i in 0..1499: x[i]")
    assert rules.allowed()["a"].tolist() == [True, True]
    known = torch.full((1500,), -100).index_fill(0, torch.tensor(7), 0)
    assert rules.allowed({"x": known})["a"].tolist() == [True, False]


@on_every_kernel
@settings(max_examples=50)
@given(case=rule_files(), kind=KINDS, k=st.sampled_from([1, 3, 40]), is_known=st.booleans())
def test_top_k_equals_enumeration(kernel, case, kind, k, is_known):
    rules, truth = rules_on(kernel, case.text), Truth(case)
    x, known = truth.logits(kind), hide(truth) if is_known else None
    inputs = "probs" if kind == "ordinary" and k == 3 else "logits"

    def ask(x):
        return rules.top_k(truth.as_form(x, inputs), k, truth.given(), inputs=inputs, known=known)

    answers, log_probs = (part.cpu() for part in ask(x.to(kernel[1])))
    logs = torch.nn.functional.pad(truth.joint(x).log_softmax(1), (0, k), value=-math.inf)
    assert_close(log_probs, logs.topk(k).values.T, rtol=1e-9, atol=1e-9)
    exists = log_probs > -math.inf
    assert (answers[~exists] == -100).all()
    models = truth.model_indices(torch.where(exists[..., None], answers, answers[0]))
    assert [len(row.unique()) for row in models.T] == exists.sum(0).tolist()
    assert_same_with_gradient(
        lambda x: ask(x)[1].masked_fill(~exists.to(x.device), 0),
        lambda x: truth.joint(x).log_softmax(1).gather(1, models.T).T.masked_fill(~exists, 0),
        x,
        kernel[1],
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_top_k_ranks_beneath_masks_that_the_rules_force(dtype):
    rules = kcompile.compile_text("output a[3], c: bool\noutput d: 0..2\nrule: count(a) == 3")
    x = torch.tensor([0, 0, 0, 0.7, 0.1, 0.3, -2], dtype=dtype).repeat(2, 1)
    x[1, :3] = torch.finfo(dtype).min
    answers, log_probs = rules.top_k(x, 7)
    assert torch.equal(answers[:, 0], answers[:, 1])
    assert_close(log_probs[:, 0], log_probs[:, 1])


def test_top_k_of_dicts_impossible_rows_and_nan():
    rules = kcompile.compile_text(ORDER)
    x = {"express": torch.tensor([0, math.inf, math.nan]), "gift": torch.ones(3)}
    x["size"] = torch.tensor([0.0, 1, -math.inf]).expand(3, 3)
    answers, log_probs = rules.top_k(x, 5, {"weekday": 6})
    assert answers["size"].T.tolist() == [[1, *answers["size"][1:3, 0], 0, -100], *[[-100] * 5] * 2]
    assert_close(log_probs[:, 0].exp().sum(), torch.tensor(1.0))
    assert (log_probs[:, 1] == -math.inf).all() and log_probs[:, 2].isnan().all()
    assert rules.top_k(x, 0, MONDAY)[0]["gift"].shape == (0, 3)
    assert rules.top_k(torch.zeros(0, 5), 2, MONDAY)[0].shape == (2, 0, 5)


def test_a_dict_of_known_values_may_be_short_and_broadcasts():
    rules, x = kcompile.compile_text(ORDER), torch.randn(2, 4, 5)
    flat = torch.tensor([-100, -100, -100, -100, 1])
    assert_close(
        rules.marginals(x, MONDAY, known={"size": 2}), rules.marginals(x, MONDAY, known=flat)
    )
    found = rules.allowed({"express": [0, 1]}, {"weekday": [[0], [6]]})["size"]
    assert found.tolist() == [[[True] * 3, [True, True, False]], [[True] * 3, [False] * 3]]
    # What is known holds even where the network gave it no chance.
    probs = torch.tensor([0.0, 0.5, 0, 0, 1])
    known = {"express": 1, "size": 0}
    assert rules.marginals(probs, MONDAY, inputs="probs", known=known).tolist() == [1, 0.5, 1, 0, 0]


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"expres": 1}, "unknown output 'expres'"),
        ({"size": 3}, "'size' must be an integer from 0 to 2, or -100"),
        ({"gift": [0, 1, 0]}, r"known has batch shape \[3\]"),
        (torch.tensor([0, 0, 1, 1, 0]), "must have a single 1"),
        ([1, 0], "known must be a tensor or a dict"),
        ({"express": 1, "size": 2}, "row 0 has no valid assignment.*known.*bulky"),
    ],
)
def test_a_wrong_known_is_refused(known, message):
    with pytest.raises(kcompile.InputError, match=message):
        kcompile.compile_text(ORDER).predict(torch.zeros(2, 5), MONDAY, known=known)


@on_every_kernel
def test_torch_compile_captures_the_queries(kernel):
    rules = rules_on(kernel, ORDER).learn_weights()
    x = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(0)).to(kernel[1])
    given = {"weekday": torch.tensor([0, 3], device=kernel[1])}
    known = {"gift": torch.tensor([-100, 1], device=kernel[1])}

    def ask(x):
        answers, log_probs = rules.top_k(x, 3, given, known=known, dim=1)
        logits = rules.marginal_logits(x, given, known=known, dim=1)
        best = rules.predict(x, given, known=known, dim=1)
        return log_probs.sum() + logits.sigmoid().sum(), answers, best, rules.allowed(known, given)

    results = []
    for function in (ask, torch.compile(ask, fullgraph=True, backend="aot_eager")):
        found = function(x.requires_grad_())
        results.append((*found, *torch.autograd.grad(found[0], (x, rules.learned_weights))))
    assert_close(*results)
    mapped = torch.vmap(lambda x: rules.top_k(x, 2, MONDAY), 2, -1)(x.detach())
    assert_close(mapped[0], rules.top_k(x, 2, MONDAY, dim=1)[0])


def test_too_many_answers_are_refused():
    with pytest.raises(kcompile.LimitError, match="k x rows x columns"):
        kcompile.compile_text(ORDER).top_k(torch.zeros(5), 10**10, MONDAY)


def test_split_rules_take_known_and_refuse_top_k(monkeypatch):
    whole, x = kcompile.compile_text(ORDER), torch.linspace(0, 40, 30).sin().view(6, 5)
    monkeypatch.setattr(portfolio, "WORK_BEFORE_SPLITTING", -math.inf)
    monkeypatch.setattr(splitter, "WORK_PER_PART", -math.inf)
    rules, asked = kcompile.compile_text(ORDER, split=True), {"given": MONDAY, "known": {"gift": 1}}
    assert not rules.exact
    assert_close(rules.predict(x, **asked), whole.predict(x, **asked))
    assert_close(rules.allowed(**asked), whole.allowed(**asked))
    with pytest.raises(kcompile.UnsupportedError, match="split"):
        rules.top_k(x, 2, **asked)
