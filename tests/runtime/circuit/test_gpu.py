"""The Triton kernel: interpreted on CPU tensors, built for cards, and run on one if present."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile_runtime.circuit.interface import Task
from tests.oracle import random_case
from tests.runtime import test_precision
from tests.runtime.queries import test_conditioning
from tests.runtime.truth import ON_GPU, Truth, assert_same_with_gradient, rules_on

triton = pytest.importorskip("triton")
INTERPRETED = ("triton", "cpu")
CHAIN = "output t[40]: 0..6\nrule: forall i in 1..39: t[i] != t[i - 1]"


def check_queries():
    for seed, kind in enumerate(["ordinary", "extreme", "tied"]):
        case = random_case(seed)
        rules, truth = rules_on(INTERPRETED, case.text), Truth(case, rows=3)
        x, given = truth.logits(kind), truth.given()
        for query in ("log_prob", "marginals", "entropy"):
            ours = partial(getattr(rules, query), given=given)
            assert_same_with_gradient(ours, getattr(truth, query), x)
        joint = truth.joint(x)
        best = joint.gather(1, truth.model_indices(rules.predict(x, given))[:, None])
        assert_close(best[:, 0], joint.amax(1))


def check_extremes():
    test_precision.check_log_marginals(INTERPRETED, random_case(3), 25)
    test_precision.check_log_prob_near_0(INTERPRETED, random_case(1), 40, torch.float64)
    test_precision.check_masks(INTERPRETED, random_case(4), *test_precision.MASKS[1])
    test_precision.test_zero_infinity_lets_an_invalid_target_cost_nothing(INTERPRETED)


def check_marginal_logits():
    for seed, kind in enumerate(["ordinary", "extreme"]):
        test_conditioning.check_marginal_logits(INTERPRETED, random_case(seed), kind)
    test_conditioning.check_forced_mask(INTERPRETED)


def check_wide_layers_and_many_rows():
    wide = "output x[80, 2]: bool\noutput c: 0..40\nrule: forall i in 0..79: x[i, 0] xor x[i, 1]"
    rules = rules_on(INTERPRETED, wide)
    x = torch.cat([torch.tensor([1.0, -0.5]).repeat(80), torch.linspace(-2, 2, 41)])
    chance = torch.tensor(1.5).sigmoid()
    assert_close(rules.marginals(x)[:160:2], chance.expand(80))
    assert_close(rules.marginals(x)[160:], x[160:].softmax(0))
    samples = rules.sample(x, 24, generator=torch.Generator().manual_seed(0))[:, :160]
    assert (samples[:, ::2] != samples[:, 1::2]).all()
    assert abs(samples[:, ::2].mean() - chance) < 0.035  # four standard deviations

    either = kcompile.SemanticLoss(rules_on(INTERPRETED, "output a, b: bool\nrule: a or b"))
    x = torch.randn(300, 2, generator=torch.Generator().manual_seed(0)).double()
    assert_same_with_gradient(either, lambda x: -(-(-x).sigmoid().prod(1)).log1p().mean(), x)


@pytest.mark.parametrize(
    "check", [check_queries, check_extremes, check_marginal_logits, check_wide_layers_and_many_rows]
)
def test_the_interpreter_equals_enumeration(check, pytestconfig):
    # Triton reads the variable when a kernel is defined.
    script = f"from tests.runtime.circuit.test_gpu import *; {check.__name__}()"
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath
    )
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("task", "capability"),
    [(Task.LOG_PROB, 75), (Task.PREDICT, 90), (Task.LOG_PROB, 120)],
)
def test_programs_build(task, capability):
    from triton.backends.compiler import GPUTarget

    from kcompile_runtime.circuit.gpu.triton_program import Specialization, build

    built = build(Specialization(task, "logits", 4), GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"] and "bar" in built.asm["ptx"]


@ON_GPU
@pytest.mark.parametrize("rows", [1, 70, 1000, 40_000])
def test_every_size_of_batch_equals_the_cpu(rows):
    rules = kcompile.compile_text(CHAIN)
    x = 3 * torch.randn(rows, 280, generator=torch.Generator().manual_seed(0))
    x[rows // 2] *= 300
    target = rules.predict(x.flip(1))
    target[::3, :70] = -100
    assert torch.equal(rules.predict(x.cuda()).cpu(), rules.predict(x))
    likelihood = partial(kcompile.ConstrainedNLLLoss(rules), target=target)
    for query in (kcompile.SemanticLoss(rules), likelihood, rules.marginals, rules.entropy):
        results = []
        for scores in (x.cuda().requires_grad_(), x.clone().requires_grad_()):
            value = query(scores)
            results.append((value, *torch.autograd.grad(value.square().sum(), scores)))
        assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


@ON_GPU
def test_a_step_is_one_launch_and_can_be_captured():
    rules = kcompile.compile_text(CHAIN).cuda()
    loss, x = kcompile.SemanticLoss(rules), torch.randn(64, 280, device="cuda", requires_grad=True)

    def step():
        value = loss(x)
        return value.detach(), *torch.autograd.grad(value, x)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_card = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    # The others are autograd's: the upstream gradient of 1, and the product with it.
    assert on_card.count("program") == 1 and len(on_card) == 3, on_card

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_close(captured, step())


@ON_GPU
def test_a_kernel_that_disagrees_with_the_cpu_is_not_used(monkeypatch):
    from kcompile_runtime.circuit import trust
    from kcompile_runtime.circuit.gpu.launch import TritonKernel

    def wrong(_kernel, job):
        return lambda scores, _: (scores[:, 0].double(), scores)

    monkeypatch.setattr(trust, "verdicts", {})
    monkeypatch.setattr(TritonKernel, "prepare", wrong)
    rules, x = kcompile.compile_text(CHAIN), torch.randn(3, 280)
    with pytest.warns(UserWarning, match="a slower one runs"):
        assert_close(rules.entropy(x.cuda()).cpu(), rules.entropy(x))
