"""A query answers on its input's device, whatever torch's default device is."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kcompile

TEXT = """
output a, b: bool
output size: 1..3
given night: bool
hidden guest: 0..1
rule: a and night -> b or size == 1
rule: guest == 1 -> a
rule weight 1: size < 3
"""
REALS = "output u, v: real\ngiven total: real\nrule: u + v == total"
X = torch.arange(10.0).sin().view(2, 5)
Y = torch.tensor([[1.0, 0.0, 1.0, 0.0, 0.0], [0.0, 1.0, 0.0, 0.0, 1.0]])
GIVEN = {"night": [1, 0]}
TOTAL = {"total": np.array([1.0, 2.0])}


def compiled():
    return kcompile.compile_text(TEXT)


def trained(encoder):
    embedder = kcompile.train_embedder(
        compiled(), encoder=encoder, dimension=4, epochs=1, partial=True
    )
    torch.manual_seed(0)
    loss = kcompile.EmbeddingLoss(compiled(), embedder, partial=True)
    return (
        loss(X, GIVEN),
        embedder.embed(compiled(), X, GIVEN),
        embedder.separation(compiled(), partial=True),
    )


def with_gradient(loss, *arguments):
    x = X.clone().requires_grad_()
    value = loss(x, *arguments)
    return value, torch.autograd.grad(value.sum(), x)


BOUNDED = "output u, v: real\nrule: u + v <= -1 or u >= 5\nrule: v >= 0"
TAGS = "domain T\noutput tag[T]: 0..1\nrule: forall t in 1..len(T) - 1: tag[t] >= tag[t - 1]\n"
MASK = torch.tensor([[True, False, True], [True, True, True]])


def tagged(text):
    rules = kcompile.compile_text(text)
    x = {"tag": torch.stack([X[:2, :3], -X[:2, :3]], -1)}
    x |= {"spare": X[:2, 0]} if "spare" in text else {}
    best = rules.predict(x, mask=MASK)
    loss = kcompile.ConstrainedNLLLoss(rules)(x, best, mask=MASK)
    return best, loss, rules.marginals(x, mask=MASK), rules.satisfied(best, mask=MASK)


def summed():
    text = "output d[2]: 0..1\n"
    ruled = kcompile.compile_text(text + "rule: sum(d) == 1", backend="convolution")
    asked = kcompile.compile_text(text + "query total = sum(d)", backend="convolution")
    return ruled.log_prob(X[:, :4]), asked.log_distribution(X[:, :4], "total")


CALLS = {
    "marginals": lambda: with_gradient(compiled().marginals, GIVEN),
    "entropy": lambda: with_gradient(compiled().entropy, GIVEN),
    "violations": lambda: compiled().expected_violations(X, GIVEN),
    "predict": lambda: compiled().predict(X, GIVEN),
    "sample": lambda: compiled().sample(X, 3, GIVEN, torch.Generator().manual_seed(0)),
    "satisfied": lambda: compiled().satisfied(Y, GIVEN),
    "satisfied by reals": lambda: kcompile.compile_text(REALS).satisfied(X[:, :2], TOTAL),
    "report": lambda: str(compiled().report(X, GIVEN)),
    "semantic": lambda: with_gradient(kcompile.SemanticLoss(compiled().learn_weights()), GIVEN),
    "constrained": lambda: with_gradient(kcompile.ConstrainedNLLLoss(compiled()), Y, GIVEN),
    "distillation": lambda: with_gradient(kcompile.DistillationLoss(compiled()), Y, GIVEN),
    "fuzzy": lambda: with_gradient(kcompile.FuzzyLoss(compiled(), partial=True), GIVEN),
    "fuzzy log": lambda: with_gradient(
        kcompile.FuzzyLoss(compiled(), penalty="log", partial=True), GIVEN
    ),
    "numeric": lambda: kcompile.NumericLoss(kcompile.compile_text(REALS))(X[:, :2], TOTAL),
    "project": lambda: kcompile.compile_text(REALS).project(X[:, :2], TOTAL),
    "preference": lambda: kcompile.PreferenceLoss()(X[0, :2], X[1, :2], [1.0, 0.0]),
    "top_k": lambda: compiled().top_k(X, 2, GIVEN),
    "marginal_logits": lambda: with_gradient(compiled().marginal_logits, GIVEN),
    "repair": lambda: compiled().repair(Y, GIVEN),
    "explain": lambda: str(compiled().explain(X[0], {"night": 1})),
    "nearest point": lambda: kcompile.compile_text(BOUNDED).project(X[:, :2]),
    "chain": lambda: tagged(TAGS),
    "any length": lambda: tagged(TAGS + "output spare: bool"),
    "long sum": summed,
    "order": lambda: trained("order"),
    "lensr": lambda: trained("lensr"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_default_device_changes_nothing(name):
    # It comes first, so that it fills the caches. A tensor made on it would hold no values.
    with torch.device("meta"):
        found = CALLS[name]()
    expected = CALLS[name]()
    if isinstance(expected, str):
        assert found == expected
    else:
        assert_close(found, expected)
