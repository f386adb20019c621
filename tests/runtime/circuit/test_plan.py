"""Circuits that no compiler would emit: unsmoothed, unsimplified, with constants and dead gates."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kcompile_runtime.circuit.evaluator import evaluator_of
from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.circuit.operators import KernelCall, run
from kcompile_runtime.circuit.plan import Run, Source
from kcompile_runtime.ir.gate_graph import Circuit

VARIABLES, SIZE = 4, 3
RUNS = (Run(Source.CHOICE, SIZE, VARIABLES),)
ASSIGNMENTS = np.array(list(itertools.product(range(SIZE), repeat=VARIABLES)))
ONE_HOT = (ASSIGNMENTS[:, :, None] == np.arange(SIZE)).reshape(len(ASSIGNMENTS), -1)


def random_circuit(seed):
    """A circuit, and whether each assignment satisfies it."""
    rng, gates, truths, built = random.Random(seed), [], list(ONE_HOT.T), {}

    def gate(is_or, children):
        gates.append((is_or, children))
        rows = np.array([truths[child] for child in children], bool).reshape(-1, len(ASSIGNMENTS))
        truths.append(rows.any(0) if is_or else rows.all(0))
        return len(truths) - 1

    def over(scope):
        if scope in built and rng.random() < 0.6:
            return built[scope]
        if not scope or rng.random() < 0.1:
            return gate(rng.random() < 0.15, [])
        if rng.random() < 0.3:
            cut = rng.randint(0, len(scope))
            return gate(False, [over(scope[:cut]), over(scope[cut:]), over(())])
        first = rng.choice(scope)
        rest = tuple(it for it in scope if it != first)
        leaves = rng.sample(range(first * SIZE, (first + 1) * SIZE), rng.randint(1, SIZE))
        options = [
            leaf if rng.random() < 0.3 else gate(False, [leaf, over(rest)]) for leaf in leaves
        ]
        built[scope] = gate(True, options)
        return built[scope]

    over((0, 1))
    gate(rng.random() < 0.5, [over(tuple(range(VARIABLES)))])
    starts = np.cumsum([0, *(len(children) for _, children in gates)])
    children = np.array([child for _, it in gates for child in it], np.int64)
    is_or = np.array([it for it, _ in gates])
    return Circuit(np.full(VARIABLES, SIZE), is_or, starts, children), truths[-1]


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@given(seed=st.integers(0, 2**32))
def test_any_circuit_equals_enumeration(kernel, seed):
    circuit, holds = random_circuit(seed)
    assert circuit.model_count() == holds.sum()
    call = KernelCall(evaluator_of(circuit, RUNS), kernel, "logits")
    x = torch.tensor(np.random.default_rng(seed).standard_normal((6, VARIABLES * SIZE)))
    models = torch.tensor(ONE_HOT[holds]).double()
    joint = x.view(6, VARIABLES, SIZE).log_softmax(-1).flatten(1) @ models.T
    log_z, marginals = run(call, Task.MARGINALS, x)
    torch.testing.assert_close(log_z, joint.logsumexp(1))
    torch.testing.assert_close(marginals, joint.softmax(1) @ models)
    value, best = run(call, Task.PREDICT, x)
    if holds.any():
        torch.testing.assert_close(best, models[joint.argmax(1)])
    else:
        assert (value == -math.inf).all()
