import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile

nodes = st.integers(0, 4)


def rules_of(pairs):
    tuples = ", ".join(map(str, pairs))
    return kcompile.compile_text(f"domain Node = 0..4\nfact near(Node, Node) = {{{tuples}}}")


@settings(max_examples=30)
@given(st.lists(st.tuples(nodes, nodes), unique=True), st.booleans())
def test_equals_the_quadratic_form(pairs, weighted):
    torch.manual_seed(0)
    rules, x = rules_of(pairs), torch.randn(2, 5, 3, dtype=torch.float64)
    weights = torch.rand(len(pairs), dtype=torch.float64) if weighted else None
    adjacency = torch.zeros(5, 5, dtype=torch.float64)
    for at, pair in enumerate(pairs):
        adjacency[pair] = weights[at] if weighted else 1
    adjacency = adjacency + adjacency.T
    expected = torch.einsum("bid,ij,bjd->b", x, adjacency.sum(1).diag() - adjacency, x)

    def loss(reduction):
        return kcompile.LaplacianLoss(rules, "near", weights, reduction)(x)

    assert loss("none").shape == (2, len(pairs))
    torch.testing.assert_close(loss("none").sum(1), expected)
    torch.testing.assert_close(loss("sum"), expected.sum())
    torch.testing.assert_close(loss("mean"), expected.sum() / max(2 * len(pairs), 1))


def test_large_and_half_precision_features_lose_nothing():
    loss = kcompile.LaplacianLoss(rules_of([(0, 3)]), "near")
    assert loss(1e6 + torch.arange(5.0)[:, None]) == 9
    assert loss(1000 * torch.arange(5)[:, None].half()) == 9e6
    with torch.autocast("cpu", torch.bfloat16):
        assert loss(101 * torch.arange(5.0)[:, None]) == 303**2


def test_casting_does_not_round_fixed_weights():
    loss = kcompile.LaplacianLoss(rules_of([(0, 1)]), "near", torch.tensor([100_001.0]))
    assert loss.half()(torch.arange(5.0)[:, None]) == 100_001


def test_weights_may_be_learned():
    loss = kcompile.LaplacianLoss(rules_of([(0, 2)]), "near", torch.nn.Parameter(torch.ones(1)))
    loss(torch.arange(5.0)[:, None]).backward()
    assert [parameter.grad.item() for parameter in loss.parameters()] == [4]


def test_errors_name_the_cause():
    rules = rules_of([(0, 1)])
    triples = kcompile.compile_text("domain N = 0..1\nfact near(N, N, N) = {(0, 1, 1)}")
    for call, message in [
        (lambda: kcompile.LaplacianLoss(rules, "near")(torch.ones(6, 2)), r"\[..., 5, n\]"),
        (lambda: kcompile.LaplacianLoss(rules, "near")(torch.ones(5)), r"\[..., 5, n\]"),
        (lambda: kcompile.LaplacianLoss(rules, "near", torch.ones(2)), r"shape \[1\]"),
        (lambda: kcompile.LaplacianLoss(rules, "near", -torch.ones(1)), "has -1.0"),
        (lambda: kcompile.LaplacianLoss(rules, "near", "sum"), "'weights' must be a tensor"),
        (lambda: kcompile.LaplacianLoss(rules, ["near"]), "unknown fact"),
        (lambda: kcompile.LaplacianLoss(triples, "near"), "has triples"),
    ]:
        with pytest.raises(kcompile.InputError, match=message):
            call()
