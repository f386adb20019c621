"""Random rules over more variables than the oracle takes, so that every pass has work to do."""

import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile_runtime.errors import UnsatisfiableError

BOOLS, CHOICES, HIDDEN = 11, 2, 2
SIZES = [2] * BOOLS + [3] * CHOICES + [2] * HIDDEN
DECLARATIONS = f"output b[{BOOLS}]: bool output c[{CHOICES}]: 0..2 hidden h[{HIDDEN}]: bool\n"
CONNECTIVES = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
    "->": np.less_equal,
    "<->": np.equal,
}


@cache
def positions():
    return np.indices(SIZES, np.int8).reshape(len(SIZES), -1)


def formula(rng, depth):
    """Its text, and its truth in every assignment."""
    if depth and rng.random() < 0.9:
        word = rng.choices(list(CONNECTIVES), [5, 6, 1, 2, 1])[0]
        (left, one), (right, other) = formula(rng, depth - 1), formula(rng, depth - 1)
        text, truth = f"({left} {word} {right})", CONNECTIVES[word](one, other)
    elif rng.random() < 0.1:
        factors = {at: rng.choice([1, 1, 2, -1, 3]) for at in rng.sample(range(BOOLS), 5)}
        bound, total = rng.randint(0, 5), sum(k * positions()[at] for at, k in factors.items())
        text = f"({' + '.join(f'{k} * b[{at}]' for at, k in factors.items())} <= {bound})"
        truth = total <= bound
    else:
        at, value = rng.randrange(len(SIZES)), rng.randrange(3)
        if BOOLS <= at < BOOLS + CHOICES:
            text, truth = f"(c[{at - BOOLS}] == {value})", positions()[at] == value
        else:
            text = f"b[{at}]" if at < BOOLS else f"h[{at - BOOLS - CHOICES}]"
            truth = positions()[at] == 1
    return (f"(not {text})", ~truth) if rng.random() < 0.35 else (text, truth)


def true_terms(circuit):
    """How many of the circuit's products each assignment satisfies: at most one."""
    visible = positions()[: BOOLS + CHOICES, :: 2**HIDDEN]
    nodes = [
        row == value for row, size in zip(visible, SIZES, strict=False) for value in range(size)
    ]
    for is_or, children in zip(
        circuit.is_or, np.split(circuit.children, circuit.starts[1:-1]), strict=True
    ):
        rows = np.array([nodes[child] for child in children], np.int16).reshape(
            -1, visible.shape[1]
        )
        nodes.append(rows.sum(0, np.int16) if is_or else rows.prod(0, np.int16))
    return nodes[-1]


def check(seed):
    rng = random.Random(seed)
    rules = [formula(rng, rng.randint(2, 5)) for _ in range(rng.choice([1, 1, 2, 4]))]
    expected = np.all([truth for _, truth in rules], 0).reshape(-1, 2**HIDDEN).any(1)
    program = parse_program(DECLARATIONS + "\n".join(f"rule: {text}" for text, _ in rules))
    if not expected.any():
        with pytest.raises(UnsatisfiableError):
            compile_program(program)
        return
    (circuit,) = compile_program(program).circuits
    assert np.array_equal(true_terms(circuit), expected)
    assert circuit.model_count() == expected.sum()


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_the_circuit_has_exactly_the_models(seed):
    check(seed)


def test_a_product_with_two_factors_that_fold_to_true():
    text = """output a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t: bool
    rule: (not ((not ((not ((((not g) or k) or ((not j) or (not e))) and (not ((h or n) or (not
    (r or (not k))))))) or (((not (k or r)) or (not ((not f) and d))) or ((k and (not k)) or
    ((not h) and s))))) and (not ((not ((((not b) and (not m)) and (k and r)) and (not ((r or e)
    and ((not i) or t))))) and (not ((((not r) or (not p)) or (g and h)) or (((not l) or j) or
    ((not j) and n))))))))"""
    ours, peer = (compile_program(parse_program(text), backend=it) for it in ("auto", "sdd"))
    assert ours.circuits[0].model_count() == peer.circuits[0].model_count()
