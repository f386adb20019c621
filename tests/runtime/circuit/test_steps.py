"""The training step's shortcuts give what the general path under `torch.func` gives."""

import math

import pytest
import torch
from torch.testing import assert_close

import kcompile
from tests.runtime.truth import KERNELS, rules_on

HARD = "output a, b: bool\noutput c: 0..2\nrule: a -> b\nrule: a or c != 1"
SOFT = HARD + "\nrule weight 0.7: b -> c == 2"


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("text", [HARD, SOFT], ids=["hard", "soft"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("batch", [(), (1,), (500,), (2, 3)], ids=str)
def test_repeated_scaled_and_retained_steps(kernel, text, reduction, batch):
    rules, random = rules_on(kernel, text), torch.Generator().manual_seed(0)
    semantic = kcompile.SemanticLoss(rules, reduction)
    likelihood = kcompile.ConstrainedNLLLoss(rules, reduction)
    target = rules.predict(torch.randn(*batch, 5, generator=random).to(kernel[1]))
    for loss in (semantic, lambda x: likelihood(x, target)):
        for factor in (1.0, -0.25, 1.0):
            x = torch.randn(*batch, 5, generator=random).to(kernel[1])
            expected, pull_back = torch.func.vjp(loss, x)
            upstream = torch.full_like(expected, factor)
            assert_close(loss(x), expected)
            found = loss(x.requires_grad_())
            assert_close(found, expected)
            for _ in range(2):
                gradients = torch.autograd.grad(found, x, upstream, retain_graph=True)
                assert_close(gradients, pull_back(upstream))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_row_with_huge_logarithms_leaves_the_others_likelihood(kernel):
    rules = rules_on(kernel, "output a, b: bool\nrule: a")
    x = torch.tensor([[-1e30, math.inf], [0.0, 0.0]], device=kernel[1])
    loss = kcompile.ConstrainedNLLLoss(rules, "sum")(x, torch.ones_like(x))
    assert loss.item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_weight_changed_in_place_counts_at_once(kernel):
    rules = rules_on(kernel, "output a: bool\nrule weight 1: a")
    loss, x = kcompile.SemanticLoss(rules), torch.zeros(1, 1, device=kernel[1])
    for weight in (1.0, 3.0):
        rules.weights[0] = weight
        assert loss(x).item() == pytest.approx(-math.log((1 + math.exp(-weight)) / 2))
