"""What leaves the chain for the general route, and the Triton sweeps without a card."""

import os
import subprocess
import sys
import warnings
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile_runtime.automata import chain_operators
from kcompile_runtime.automata.finite_state import finite_state
from kcompile_runtime.circuit import trust
from tests.runtime.automata import test_chains
from tests.runtime.automata.test_chains import HEAD

INTERPRETED = ("triton", "cpu")


@pytest.mark.parametrize(
    "statement",
    [
        "rule: count(y == 0) == count(y == 1)",
        "rule: 2 * count(y == 0) <= len(T)",
        "rule: all_different(y)",
        "rule: forall t in T: y[t] == y[len(T) - 1 - t]",
        "rule: sum(y[t] - 1 for t in T) >= 0",
        "factor skip[V, V]: (y[t - 2], y[t]) for t in 2..len(T) - 1",
        "factor late[V, V]: (y[t - 1], y[t]) for t in 2..len(T) - 1",
        "given g[T]: V\nrule: forall t in T: y[t] != g[t]",
    ],
)
def test_other_rules_have_no_chain(statement):
    assert finite_state(kcompile.compile_text(HEAD.format(2) + statement).program) is None


def test_second_derivatives_and_zero_probabilities_take_the_general_route():
    text = HEAD.format(2) + "rule: any(y == 1)"
    losses = [kcompile.SemanticLoss(kcompile.compile_text(text), inputs="probs") for _ in "ab"]
    losses[1].rules.kernel = "torch"
    probs = torch.tensor([[0.5, 0.0, 0.5], [0.2, 0.3, 0.5]], requires_grad=True)
    assert_close(*(torch.autograd.grad(loss(probs), probs) for loss in losses))
    losses[0].inputs = "logits"
    assert torch.autograd.gradgradcheck(losses[0], probs.double())
    likelihood, x = kcompile.ConstrainedNLLLoss(losses[0].rules), probs[None]
    values = [likelihood(x, torch.tensor([[1, -100]])) for _ in "ab"]
    pairs = zip(values, (False, True), strict=True)
    assert_close(*(torch.autograd.grad(value, x, create_graph=graph) for value, graph in pairs))


def check_sweeps_are_tried_first():
    from kcompile_runtime.automata.gpu_trellis import GpuTrellis

    flow = "factor flow[V, V]: (y[t - 1], y[t]) for t in 1..len(T) - 1"
    rules = kcompile.compile_text(HEAD.format(2) + "rule: any(y == 1)\n" + flow)
    test_chains.randomise(rules, generator := torch.Generator().manual_seed(0))
    x = torch.randn(2, 3, 3, generator=generator, requires_grad=True)
    labels = torch.tensor([[2, 1, -100], [-100, 1, 0]])

    def learn():
        loss = kcompile.ConstrainedNLLLoss(rules)(x, labels, mask=labels != -100)
        return torch.autograd.grad(loss, [x, rules.factors["flow"]])

    def draw():
        return rules.sample(x, 2, generator=generator.manual_seed(0))

    faults = [
        (learn, "gradients", lambda found: (found[0], 2 * found[1])),
        (lambda: rules.predict(x), "descend", torch.zeros_like),
        (draw, "descend", torch.zeros_like),
        (lambda: rules.entropy(x), "alphas", torch.zeros_like),
    ]
    for ask, method, spoil in faults:
        expected, sound = ask(), getattr(GpuTrellis, method)

        def faulty(*arguments, sound=sound, spoil=spoil):
            return spoil(sound(*arguments))

        with patch.object(chain_operators, "_TRITON_DEVICE", "cpu"):
            with patch.dict(trust.verdicts), warnings.catch_warnings(action="error"):
                assert_close(ask(), expected)
                assert list(trust.verdicts.values()) == [True]
            with patch.dict(trust.verdicts), patch.object(GpuTrellis, method, faulty):
                with pytest.warns(UserWarning, match="a slower one runs"):
                    assert_close(ask(), expected)
                assert_close(ask(), expected)


def check_interpreted():
    check_sweeps_are_tried_first()
    for seed, scale in (0, 1.0), (3, 1e4):
        test_chains.check_file(INTERPRETED, seed, lengths=(3, 0, 1), scale=scale)
    test_chains.check_crf(INTERPRETED, tags=70, rows=2, positions=3)
    test_chains.check_huge_masks(INTERPRETED, torch.float32, 3)
    test_chains.check_samples(INTERPRETED, 3, 0.0, draws=40)
    test_chains.test_certainties_nan_and_impossible_rows(INTERPRETED, 3)


def test_the_interpreted_triton_sweeps_equal_enumeration(pytestconfig):
    pytest.importorskip("triton")
    # Triton reads the variable when a kernel is defined.
    script = "from tests.runtime.automata.test_chain_routes import *; check_interpreted()"
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath
    )
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("name", "states"), [("sweep_forward", 9), ("sweep_backward", 200), ("descend", 37)]
)
def test_the_triton_sweeps_build(name, states):
    assert build_for_a_card(name, states, MAXIMISE=False, DRAWS=True).asm["cubin"]


def build_for_a_card(name, states, **flags):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from kcompile_runtime.automata import gpu_sweeps, gpu_trellis

    program, shape = getattr(gpu_sweeps, name), gpu_trellis.block_shape(states, states)
    constants = {key: value for key, value in (shape | flags).items() if key in program.arg_names}
    types = dict.fromkeys(["target", "lengths", "labels", "letters"], "*i64")
    types |= dict.fromkeys(["rows", "runs", "positions", "classes", "states", "width"], "i32")
    types |= {"scores": "*fp32", "log_floor": "fp32"} | dict.fromkeys(constants, "constexpr")
    signature = {key: types.get(key, "*fp64") for key in program.arg_names}
    source = triton.compiler.ASTSource(program, signature, constants)
    options = {key: value for key, value in shape.items() if key.islower()}
    return triton.compile(source, GPUTarget("cuda", 90, 32), options)
