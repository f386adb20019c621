"""The Triton kernels without a GPU: interpreted on CPU tensors, and built for real cards."""

import os
import subprocess
import sys

import pytest
import torch

from tests.oracle import random_case
from tests.runtime.truth import Truth, assert_same_with_gradient, rules_on

triton = pytest.importorskip("triton")


def check_interpreted():
    from functools import partial

    for seed, kind in enumerate(["ordinary", "extreme", "tied", "extreme"]):
        case = random_case(seed)
        rules, truth = rules_on(("triton", "cpu"), case.text), Truth(case)
        x, given = truth.logits(kind), truth.given()
        for query in ("log_prob", "marginals", "entropy"):
            ours = partial(getattr(rules, query), given=given)
            assert_same_with_gradient(ours, getattr(truth, query), x)
        joint = truth.joint(x)
        best = joint.gather(1, truth.model_indices(rules.predict(x, given))[:, None])
        torch.testing.assert_close(best[:, 0], joint.amax(1))

    # A layer wider than one chunk, and samples whose mean must approach the marginals.
    wide = "output x[80, 2]: bool\nrule: forall i in 0..79: x[i, 0] xor x[i, 1]"
    rules, x = rules_on(("triton", "cpu"), wide), torch.tensor([1.0, -0.5]).repeat(80)
    chance = torch.tensor(1.5).sigmoid()
    torch.testing.assert_close(rules.marginals(x)[::2], chance.expand(80))
    samples = rules.sample(x, 24, generator=torch.Generator().manual_seed(0))
    assert (samples[:, ::2] != samples[:, 1::2]).all()
    assert abs(samples[:, ::2].mean() - chance) < 0.035  # four standard deviations


def test_the_interpreter_equals_enumeration(pytestconfig):
    # Triton reads the variable when a kernel is defined.
    script = "from tests.runtime.kernels.test_fused import *; check_interpreted()"
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath
    )
    assert done.returncode == 0


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sweep_kernel", {"DUAL": False, "MAXIMISE": False}),
        ("sweep_kernel", {"DUAL": True, "MAXIMISE": False}),
        ("sweep_kernel", {"DUAL": False, "MAXIMISE": True}),
        ("descent_kernel", {"SAMPLE": False}),
        ("descent_kernel", {"SAMPLE": True}),
    ],
)
def test_kernels_build(name, options, capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from kcompile_runtime.kernels import fused

    kernel, constants = getattr(fused, name), {"NODES": fused.NODES, "ROWS": fused.ROWS, **options}
    types = {"slots": "*fp64", "seed": "*i64", "rows": "i32", "chunk_count": "i32", "first": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {it: types.get(it, "*i32") for it in kernel.arg_names}, constants)
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert built.asm["cubin"] and "bar" in built.asm["ptx"]
