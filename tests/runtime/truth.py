"""Every query by enumerating a random rule file's models, with torch's autograd for gradients."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import kcompile

ON_GPU = pytest.mark.gpu
KERNELS = [
    pytest.param(("numba", "cpu"), id="numba"),
    pytest.param(("torch", "cpu"), id="torch"),
    pytest.param(("torch", "cuda"), id="torch-cuda", marks=ON_GPU),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=ON_GPU),
]


@cache
def _compiled(text):
    return kcompile.compile_text(text).compiled


def rules_on(kernel, text):
    name, device = kernel
    return kcompile.Rules(_compiled(text), name).to(device)


class Truth:
    """Rows of predictions for a case, each with the givens of one of its models."""

    def __init__(self, case, rows=5, seed=0):
        self.case, self.rows = case, rows
        self.random = np.random.default_rng(seed)
        self.count = count = case.outputs_count
        self.is_bool = [
            values is None for _, shape, values in case.outputs for _ in range(math.prod(shape))
        ]
        self.widths = [
            1 if is_bool else size for is_bool, size in zip(self.is_bool, case.sizes, strict=False)
        ]
        self.models = torch.as_tensor(case.models).long()
        self.witnesses = self.models[self.random.integers(len(self.models), size=rows)]
        matches = (self.witnesses[:, None, count:] == self.models[:, count:]).all(-1)
        self.prior = torch.where(matches, torch.as_tensor(case.log_weights).double(), -math.inf)
        self.flat_models = self.one_hot(self.models)

    def one_hot(self, positions):
        parts = [
            positions[:, [at]] if is_bool else positions[:, [at]] == torch.arange(width)
            for at, (is_bool, width) in enumerate(zip(self.is_bool, self.widths, strict=True))
        ]
        return torch.cat([part.double() for part in parts], 1)

    def given(self):
        given, start = {}, self.count
        for name, shape, values in self.case.givens:
            positions = self.witnesses[:, start : start + math.prod(shape)]
            start += math.prod(shape)
            if values is not None and isinstance(values[0], int):
                positions = torch.tensor(values)[positions]
            given[name] = positions.reshape(self.rows, *shape)
        return given

    def logits(self, kind="ordinary"):
        shape = (self.rows, sum(self.widths))
        x = 2 * self.random.standard_normal(shape)
        if kind == "tied":
            x = x.round() // 2
        elif kind == "extreme":
            x += self.random.choice([0, 100, -100, 1e4, -1e4], shape)
        return torch.tensor(x).float().double()

    def as_form(self, logits, inputs):
        if inputs == "logits":
            return logits
        parts = zip(logits.split(self.widths, 1), self.is_bool, strict=True)
        probs = torch.cat([it.sigmoid() if is_bool else it.softmax(1) for it, is_bool in parts], 1)
        return probs if inputs == "probs" else probs.log()

    def joint(self, x):
        """[rows, models]: the log of each model's probability times its weight."""
        total = self.prior
        for at, part in enumerate(x.split(self.widths, 1)):
            if self.is_bool[at]:
                part = torch.cat([torch.zeros_like(part), part], 1)
            total = total + part.log_softmax(1)[:, self.models[:, at]]
        return total

    def masses(self, x, inputs):
        """The same without logarithms, whose gradient is right at probabilities of 0 and 1."""
        total = self.prior.exp()
        for at, part in enumerate((x if inputs == "probs" else x.exp()).split(self.widths, 1)):
            if self.is_bool[at]:
                part = torch.cat([1 - part, part], 1)
            total = total * (part / part.sum(1, keepdim=True))[:, self.models[:, at]]
        return total

    def log_prob(self, x):
        return self.joint(x).logsumexp(1)

    def marginals(self, x):
        return self.joint(x).softmax(1) @ self.flat_models

    def entropy(self, x):
        logs = self.joint(x).log_softmax(1)
        return -(logs.exp() * logs.masked_fill(logs == -math.inf, 0)).sum(1)

    def model_indices(self, flat):
        """Which model each flat assignment is, with its row's givens; fails if it is none."""
        same = (flat.cpu().double()[..., None, :] == self.flat_models).all(-1)
        same &= self.prior > -math.inf
        assert (same.sum(-1) == 1).all()
        return same.byte().argmax(-1)


def assert_same_with_gradient(ours, theirs, x, device="cpu", dtype=torch.float64):
    """Compare two functions of x, and their gradients along one random direction."""
    tolerance = 1e-9 if dtype is torch.float64 else 1e-5
    mine, exact = x.to(device, dtype, copy=True).requires_grad_(), x.clone().requires_grad_()
    found, expected = ours(mine), theirs(exact)
    assert found.dtype is dtype
    torch.testing.assert_close(found.cpu().double(), expected, rtol=tolerance, atol=tolerance)
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    found.backward(direction.to(found))
    expected.backward(direction.double())
    torch.testing.assert_close(mine.grad.cpu().double(), exact.grad, rtol=tolerance, atol=tolerance)
