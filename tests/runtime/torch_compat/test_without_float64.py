"""Nothing asks a device such as Apple's MPS for float64.

The stand-in says that it is on the meta device, holds its values on the CPU, and refuses float64.
"""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import kcompile
from kcompile_runtime.circuit.evaluator import CircuitEvaluator
from kcompile_runtime.torch_compat import precision

DEVICE = torch.device("meta")


class OnDevice(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("this device has no float64")
        layout = {"strides": values.stride(), "dtype": values.dtype, "device": DEVICE}
        made = cls._make_wrapper_subclass(cls, values.shape, **layout)
        made.held = values
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, _types, args=(), kwargs=None):
        return run_on_cpu(operation, args, kwargs or {})

    def numpy(self, force=False):
        assert force
        return self.held.numpy(force=True)

    def tolist(self):
        return self.held.tolist()


def run_on_cpu(operation, args, kwargs):
    if operation.namespace == "kcompile":  # Its code must see the device too.
        with Constructors(), Operations():
            keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
            return operation.redispatch(keys, *args, **kwargs)
    if operation.overloadpacket is torch.ops.aten.to:
        with Operations():
            return operation.decompose(*args, **kwargs)
    on_device = {id(t.held): t for t in tree_leaves((args, kwargs)) if isinstance(t, OnDevice)}
    stays = kwargs["device"] == DEVICE if kwargs.get("device") else bool(on_device)
    args, kwargs = tree_map(lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        return on_device.get(id(result), result)
    return tree_map(lambda t: OnDevice(t) if stays and isinstance(t, torch.Tensor) else t, result)


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        return run_on_cpu(operation, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """torch drops the values of a new meta tensor before any operation sees them."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function in (torch.tensor, torch.as_tensor) and (kwargs or {}).get("device") == DEVICE:
            return OnDevice(function(*args, **kwargs | {"device": "cpu"}))
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return args[0][torch.tensor(args[1], dtype=torch.int64)]
        if function is torch.Tensor.new_tensor:
            made = torch.tensor(args[1], dtype=args[0].dtype)
            return OnDevice(made) if isinstance(args[0], OnDevice) else made
        return function(*args, **kwargs or {})


@contextmanager
def device_without_float64():
    build = CircuitEvaluator._build

    def as_on_mps(evaluator, name, device):
        layered = build(evaluator, name, device)
        return layered._fallback if (name, device) == ("auto", DEVICE) else layered

    with (
        patch.object(precision, "_WITHOUT_FLOAT64", "meta"),
        patch.object(CircuitEvaluator, "_build", as_on_mps),
        Constructors(),
        Operations(),
    ):
        yield


MIXED = """
output a, b: bool
output c: {1, 20000001, 40000002}
given t: real
rule: t > 0.1 -> a or b
rule: c + a != 20000002
rule weight 1.5: a -> c == 1
query total = c + b
"""
REALS = "output a: bool\noutput u, v: real\ngiven t: real\nrule: u + v == t\nrule: a -> u <= 0"
TAGS = "domain T\noutput tag[T]: 0..2\nrule: forall t in 1..len(T) - 1: tag[t] != tag[t - 1]"
GIVEN = {"t": np.array([0.0, 0.2, 0.3])}
CALLS = {
    "predict": (MIXED, lambda rules, x: rules.predict(x.sigmoid(), GIVEN, inputs="probs")),
    "sample": (MIXED, lambda rules, x: rules.sample(x.sigmoid(), 2, GIVEN, inputs="probs").shape),
    "top_k": (MIXED, lambda rules, x: rules.top_k(x.sigmoid(), 2, GIVEN, inputs="probs")),
    "log_prob": (MIXED, lambda rules, x: rules.log_prob(x, {"t": 0.5})),
    "marginals": (MIXED, lambda rules, x: rules.marginals(x, GIVEN)),
    "torch kernel": (MIXED, lambda r, x: kcompile.Rules(r.compiled, "torch").marginals(x, GIVEN)),
    "satisfied": (MIXED, lambda rules, x: rules.satisfied(rules.predict(x, GIVEN), GIVEN)),
    "report": (MIXED, lambda rules, x: rules.report(x, GIVEN).broken),
    "evaluate": (MIXED, lambda rules, x: rules.evaluate(rules.predict(x, GIVEN), "total")),
    "repair": (MIXED, lambda rules, x: rules.repair(rules.predict(x, {"t": 0}), GIVEN)),
    "fuzzy": (MIXED, lambda rules, x: kcompile.FuzzyLoss(rules, penalty="log")(x, GIVEN)),
    "numeric": (REALS, lambda rules, x: kcompile.NumericLoss(rules)(x[:, :3], GIVEN)),
    "project": (REALS, lambda rules, x: rules.project(x[:, :3], GIVEN)),
    "predict reals": (REALS, lambda rules, x: rules.predict(x[:, :3], GIVEN)),
    "tags": (TAGS, lambda rules, x: rules.predict(x.T[None])),
    "tag marginals": (TAGS, lambda rules, x: rules.marginals(x.T[None])),
    "tag samples": (TAGS, lambda rules, x: rules.sample(x.T[None]).shape),
    "best tags": (TAGS, lambda rules, x: rules.top_k(x.T[None], 2)),
    "allowed tags": (TAGS, lambda rules, x: rules.allowed({"tag": x[0].long() * 0 - 100})),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_it_does_on_the_cpu(name):
    text, call = CALLS[name]
    rules = kcompile.compile_text(text)
    x = torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    with device_without_float64():
        found = call(rules, x.to(DEVICE))
        found = tree_map(lambda part: part.cpu() if isinstance(part, OnDevice) else part, found)
    assert_close(found, call(rules, x), rtol=1e-4, atol=1e-4)
