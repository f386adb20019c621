"""On a torch that lacks one of the private names, the losses are still right."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

ROOT = Path(__file__).parents[3]
PRIVATE_NAMES = [
    "torch._assert_async",
    "torch._C._are_functorch_transforms_active",
    "torch._C._DisableFuncTorch",
    "torch._C._dispatch_tls_is_dispatch_key_included",
    "torch._C._functorch.get_interpreter_stack",
    "torch._C._has_storage",
    "torch._C._is_torch_function_mode_enabled",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._set_tracing_state",
    "torch.autograd.forward_ad._current_level",
    "torch.utils._python_dispatch._disable_current_modes",
]


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_any_missing_name_selects_the_public_route(name, monkeypatch):
    from kcompile_runtime.torch_compat import eager

    assert not eager.PUBLIC_ONLY
    monkeypatch.delattr(name)
    assert runpy.run_path(eager.__file__)["PUBLIC_ONLY"]


def bound(loss, target):
    return lambda x: loss(x, *target)


def results():
    """Values and gradients, called directly and under torch's transforms and tracers."""
    from torch.fx.experimental.proxy_tensor import make_fx

    import kcompile
    from tests.runtime.stateful import BUILDERS, NAMES, TARGET, X

    found = {}
    for kind in ("semantic", "constrained", "fuzzy", "distillation"):
        loss = BUILDERS[kind](NAMES).eval()
        target = (TARGET,) if kind in ("constrained", "distillation") else ()

        value = bound(loss, target)
        traced = value if target else make_fx(value)(X)  # Checking a target reads values.
        x = X.clone().requires_grad_()
        found[kind] = (
            traced(2 * X),
            value(x),
            torch.autograd.grad(value(x), x),
            torch.vmap(torch.func.grad(value))(torch.stack([X, -X])),
        )
    with pytest.raises(kcompile.InputError, match="must lie in"):
        kcompile.SemanticLoss(loss.rules, inputs="probs")(X)
    return found


def test_the_public_route_gives_the_same_results(tmp_path):
    # torch needs the name itself, so it is missing only while kcompile looks for it.
    script = """if True:
        import sys, pytest, torch
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr("torch._C._has_storage")
            from kcompile_runtime.torch_compat import eager
        assert eager.PUBLIC_ONLY
        for name in [name for name in vars(eager) if name[0] == "_" and name[1] != "_"]:
            delattr(eager, name)
        from tests.runtime.torch_compat.test_public_route import results
        torch.save(results(), sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "results.pt"], cwd=ROOT, check=True)
    assert_close(torch.load(tmp_path / "results.pt"), results())
