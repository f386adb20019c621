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
