"""Kernels write raw memory, which torch's tracers and batched gradients must not get wrong."""

import gc

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import kcompile

TEXT = "output a, b, c: bool\nrule: a and b -> c\nrule: a or b"
EXACT = {
    "semantic": kcompile.SemanticLoss,
    "log_prob": lambda rules: rules.log_prob,
    "marginals": lambda rules: rules.marginals,
    "entropy": lambda rules: rules.entropy,
}
QUERIES = {
    **EXACT,
    "fuzzy": kcompile.FuzzyLoss,
    "fuzzy rows": lambda rules: kcompile.FuzzyLoss(rules, reduction="none"),
    "fuzzy log": lambda rules: kcompile.FuzzyLoss(rules, penalty="log"),
    "fuzzy truth": lambda rules: kcompile.FuzzyLoss(rules).truth,
}
every_query = pytest.mark.parametrize("name", QUERIES)
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def query(name):
    return QUERIES[name](kcompile.compile_text(TEXT))


def logits(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(4, 3, generator=generator, dtype=torch.float64).requires_grad_()


def with_gradient(function, x):
    value = function(x)
    return value, torch.autograd.grad(value.square().sum(), x)


@every_query
@pytest.mark.parametrize("learns", [True, False])
def test_a_trace_holds_the_computation(name, learns):
    function = query(name)
    with torch.set_grad_enabled(learns):
        function(logits(0))  # A loss remembers how it ran last.
        traces = [
            make_fx(lambda x: function(x), pre_dispatch=pre)(logits(0)) for pre in (True, False)
        ]
        if hasattr(torch.jit, "trace"):
            traces.append(torch.jit.trace(lambda x: function(x), logits(0)))
    for traced in traces:
        assert_close(with_gradient(traced, logits(1)), with_gradient(function, logits(1)))


@every_query
def test_gradients_may_come_in_batches(name):
    function, x = query(name), logits(0)
    expected = jacobian(function, x)
    assert_close(jacobian(function, x, vectorize=True), expected)
    value = function(x)
    basis = torch.eye(value.numel(), dtype=x.dtype).view(-1, *value.shape)
    (found,) = torch.vmap(lambda up: torch.autograd.grad(value, x, up))(basis)
    assert_close(found.view_as(expected), expected)


@pytest.mark.parametrize("name", sorted({*QUERIES} - {"marginals", "entropy"}))
def test_second_derivatives(name):
    function, x = query(name), logits(0)
    assert torch.autograd.gradgradcheck(function, x)
    assert_close(
        *(hessian(lambda x: function(x).sum(), x, vectorize=batched) for batched in (True, False))
    )


@every_query
def test_a_gradient_of_zeros_without_storage(name):
    x = logits(0)
    assert not torch.autograd.grad(query(name)(x).sgn().sum(), x)[0].any()


@every_query
def test_the_rules_may_be_dropped_before_backward(name):
    x = logits(0)
    value = query(name)(x)
    gc.collect()
    found = torch.autograd.grad(value.square().sum(), x)
    assert_close(found, with_gradient(query(name), x)[1])


@pytest.mark.parametrize("name", EXACT)
def test_a_forward_mode_tangent_is_never_dropped(name):
    function, x = query(name), logits(0).detach()
    with forward_ad.dual_level(), pytest.raises(kcompile.UnsupportedError, match="forward-mode"):
        function(forward_ad.make_dual(x, x))


@every_query
def test_vmap_inside_torch_compile(name):
    function, x = query(name), torch.stack([logits(0), logits(1)]).detach()
    torch.compiler.reset()
    mapped = torch.compile(torch.vmap(lambda x: function(x)), fullgraph=True, backend="aot_eager")
    assert_close(mapped(x), torch.stack([function(row) for row in x]))
