"""Rules over many values: right, and in proportion to the domain."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.backends.elimination import eliminate as elimination
from kcompile.backends.elimination import states as layout
from kcompile.backends.elimination import transitions as step
from kcompile.backends.elimination.eliminate import eliminate
from kcompile.circuits import builder
from kcompile.circuits.builder import CircuitBuilder
from kcompile.cnf.constraints.sum_bounds import Weights
from kcompile.support.bit_masks import bits
from kcompile.support.budget import Budget
from kcompile_runtime.errors import UnsatisfiableError
from tests.compiler.backends import truth
from tests.compiler.backends.test_portfolio import circuit_of
from tests.compiler.backends.test_strategies import check, prepared

PRIME = 2**31 - 1


def weighted_count(circuit, weights):
    """Modulo a prime, with weights that sum to 1. A model lost or counted twice changes it."""
    nodes = [weight for row in weights for weight in row]
    for is_or, children in zip(
        circuit.is_or, np.split(circuit.children, circuit.starts[1:-1]), strict=True
    ):
        nodes.append((sum if is_or else math.prod)(nodes[child] for child in children) % PRIME)
    return nodes[-1]


def random_weights(rng, size):
    weights = [rng.randrange(PRIME) for _ in range(size - 1)]
    return [*weights, (1 - sum(weights)) % PRIME]


def random_comparison(rng):
    """Text that is both a rule and a numpy expression."""
    one, other, third = rng.sample("abc", 3)
    relation, shift = rng.choice(["!=", "!=", "<", ">=", "=="]), rng.randint(-3, 3)
    plain = f"({one} {relation} {other} + {shift})"
    return rng.choice(
        [
            *[plain] * 4,
            f"({plain} | z)",
            f"({plain} ^ z)",
            f"({one} + {other} {relation} 2 * {third})",
            f"({one} // 2 {relation} {other} * 7 % 31)",
            f"({plain} | ({third} % 3 == 0))",
            f"({one} % 5 != 1)",
        ]
    )


@settings(max_examples=15)
@given(truth.generators())
def test_comparisons_equal_enumeration(rng):
    sizes = [rng.randint(26, 40) for _ in "abc"] + [2]
    rules = [random_comparison(rng) for _ in range(rng.randint(1, 3))]
    a, b, c, z = np.indices(sizes)
    holds = np.all([eval(rule, {"a": a, "b": b, "c": c, "z": z == 1}) for rule in rules], 0)
    text = "".join(f"output {x}: 0..{size - 1}\n" for x, size in zip("abc", sizes, strict=False))
    text += "output z: bool\n" + "\n".join(f"rule: {rule}" for rule in rules)
    if not holds.any():
        with pytest.raises(UnsatisfiableError):
            circuit_of(text)
        return
    weights = [random_weights(rng, size) for size in sizes]
    expected = holds.astype(object)
    for row in reversed(weights):
        expected = expected @ np.array(row, object)
    assert weighted_count(circuit_of(text), weights) == expected % PRIME


@settings(max_examples=150)
@given(truth.generators())
def test_elimination_is_right_when_every_domain_counts_as_large(rng):
    cnf = truth.random_cnf(rng)
    component = prepared(cnf)
    order = rng.sample(range(len(component.sizes)), len(component.sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elimination, "_is_worth_sharing", lambda *_: rng.random() < 0.6)
        patch.setattr(elimination, "FEW_SETS", rng.choice([0, 1]))
        patch.setattr(builder, "_MOST_FLAT_VALUES", 0)
        patch.setattr(step, "MANY_VALUES", 1)
        patch.setattr(layout, "MANY_VALUES", 2)
        check(eliminate(component, order, Budget()), cnf)


@given(truth.generators())
def test_a_literal_has_each_of_its_values_once(rng):
    size = rng.randint(25, 300)
    made = CircuitBuilder([size])
    for _ in range(6):
        mask = 0
        for _ in range(rng.choice([1, 2, 3, 6, 100])):
            mask ^= (1 << rng.choice([size, rng.randint(1, size)])) - 1
        if 0 < mask.bit_count() < size:
            table = truth.evaluate(made.circuit(made.literal(0, mask)))
            assert table.tolist() == [mask >> value & 1 for value in range(size)]


@given(st.integers(0, 2**300))
def test_bits(mask):
    assert bits(mask) == [at for at in range(301) if mask >> at & 1]


@pytest.mark.parametrize("kind", ["rising", "falling", "shuffled", "repeating"])
def test_weights_too_many_to_store(kind):
    rng, size = random.Random(0), 5000
    table = {
        "rising": range(size),
        "falling": range(size, 0, -1),
        "shuffled": rng.sample(range(size), size),
        "repeating": [value % 2000 for value in range(size)],
    }[kind]
    weights = Weights(tuple(table))
    for low, high in [(-5, 7), (700, 700), (900, 800), (1500, 10**30)]:
        within = [value for value in range(size) if low <= table[value] <= high]
        assert bits(weights.between(low, high)) == within
    assert bits(weights.mask(9)) == [v for v in range(size) if table[v] == weights.values[9]]
    assert weights.span(1 << 3 | 1 << 4321) == tuple(sorted((table[3], table[4321])))


@pytest.mark.parametrize("size", [300, 700])
@pytest.mark.parametrize(
    ("rule", "models", "edges_per_value"),
    [
        ("forall i in 1..3: t[i] != t[i - 1]", lambda n: n * (n - 1) ** 3, 28),
        ("forall i in 1..3: t[i] == t[i - 1]", lambda n: n, 5),
        ("forall i in 1..3: t[i] > t[i - 1]", lambda n: math.comb(n, 4), 22),
        ("all_different(t[0], t[1])", lambda n: n**3 * (n - 1), 10),
        ("t[0] == t[1] or t[1] < t[2]", lambda n: n * (n**2 + (n - 1) * math.comb(n, 2)), 25),
    ],
)
def test_comparisons_are_linear_in_the_domain(size, rule, models, edges_per_value):
    circuit = circuit_of(f"output t[4]: 1..{size} rule: {rule}")
    assert circuit.model_count() == models(size)
    assert circuit.edges <= edges_per_value * size
