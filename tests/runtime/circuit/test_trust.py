"""The first call's check of a kernel, with the CPU's standing in for Triton."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile_runtime.circuit import trust
from kcompile_runtime.circuit.automatic import CheckedOnce
from kcompile_runtime.circuit.evaluator import CircuitEvaluator


@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_only_a_kernel_that_agrees_is_used_again(monkeypatch, fault):
    x, launches = torch.linspace(-2, 2, 60).view(20, 3), Mock()
    rules = kcompile.compile_text("output a, b, c: bool\nrule: a -> b xor c")
    expected, kernel_of = rules.marginals(x), CircuitEvaluator._kernel

    def checked(evaluator, _name, device):
        cpu = kernel_of(evaluator, "numba", device)

        def prepare(job):
            def run(scores, direction):
                launches(len(scores))
                if fault == "raises":
                    raise RuntimeError("no C compiler")
                return cpu.prepare(job)(scores + (fault == "wrong"), direction)

            return run

        return CheckedOnce(device, lambda: SimpleNamespace(prepare=prepare), cpu, cpu)

    monkeypatch.setattr(trust, "verdicts", {})
    monkeypatch.setattr(CircuitEvaluator, "_kernel", checked)
    with pytest.warns(UserWarning, match="a slower one runs") if fault else nullcontext():
        assert_close(rules.marginals(x[:10]), expected[:10])
    assert_close(rules.marginals(x), expected)
    assert [call.args[0] for call in launches.call_args_list] == ([8] if fault else [8, 10, 20])
