import math
import os
import pathlib
import random
import subprocess
import sys

import networkx as nx
import pytest
from hypothesis import given, settings

from kcompile.backends import portfolio, shapes
from kcompile.backends.portfolio import compile_cnf
from kcompile.cnf.constraints import Clause, Cnf, Path
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from kcompile_runtime.errors import InputError, LimitError, UnsatisfiableError
from kcompile_runtime.ir.verify import verify_circuit
from tests.compiler.backends import truth


def circuit_of(text, **options):
    (circuit,) = compile_program(parse_program(text), **options).circuits
    return circuit


def check(cnf, backend):
    expected = truth.truth_table(cnf)
    if not expected.any():
        with pytest.raises(UnsatisfiableError):
            compile_cnf(cnf, backend, Budget())
        return
    (circuit,) = compile_cnf(cnf, backend, Budget())
    verify_circuit(circuit)
    assert (truth.evaluate(circuit) == expected).all()


@settings(max_examples=200)
@given(truth.generators())
def test_random_cnfs_equal_enumeration(rng):
    check(truth.random_cnf(rng), "auto")


def test_pysdd_takes_over_when_the_work_is_spent(monkeypatch):
    calls = []
    compile_sdd = portfolio.compile_sdd
    monkeypatch.setattr(portfolio, "WORK_BEFORE_PYSDD", -math.inf)
    monkeypatch.setattr(portfolio, "compile_sdd", lambda *it: calls.append(1) or compile_sdd(*it))
    for seed in range(8):
        check(truth.random_cnf(random.Random(seed), paths=False), "auto")
    assert calls


@pytest.mark.parametrize(
    ("text", "models", "most_edges"),
    [
        ("output x[200]: bool rule: count(x) == 20", math.comb(200, 20), 15_000),
        ("output x[1000]: bool rule: exactly_one(x)", 1000, 8_000),
        ("output x[1000]: bool rule: exists i in 0..999: x[i]", 2**1000 - 1, 5_000),
        ("output x[7]: 1..7 rule: all_different(x)", 5040, 1_400),
        ("output x, y: 1..1000 rule: x < y", math.comb(1000, 2), 8_000),
        ("output x, y: 1..300 rule: x != y", 300 * 299, 4_000),
        ("output x[100]: bool rule: count(x) % 2 == 0", 2**99, 1_200),
        (
            "output x[300]: bool hidden k: 0..299 rule: forall i in 0..299: k == i -> x[i]",
            2**300 - 1,
            1_500,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_known_counts_from_small_circuits(text, models, most_edges):
    circuit = circuit_of(text)
    assert circuit.model_count() == models
    assert circuit.edges <= most_edges


def test_a_long_chain_is_shallow():
    circuit = circuit_of("output x[2000]: bool rule: forall i in 1..1999: x[i] -> x[i - 1]")
    depths = [0] * circuit.leaves
    for start, stop in zip(circuit.starts, circuit.starts[1:], strict=False):
        depths.append(1 + max(depths[child] for child in circuit.children[start:stop]))
    assert circuit.model_count() == 2001
    assert depths[-1] < 50


@pytest.mark.parametrize("graph", [nx.petersen_graph(), nx.complete_graph(6), nx.star_graph(5)])
def test_paths_are_those_that_networkx_lists(graph):
    edges = tuple(graph.edges)
    count = len(edges) + len(graph)
    path = Path(edges, tuple(range(len(edges))), tuple(range(len(edges), count)), None, 0)
    (circuit,) = compile_cnf(Cnf((2,) * count, count, 0, (path,)), "auto", Budget())
    pairs = [(one, other) for one in graph for other in graph if one < other]
    assert circuit.model_count() == sum(len(list(nx.all_simple_paths(graph, *it))) for it in pairs)


def test_a_path_with_everything_ruled_out():
    nothing = tuple(Clause(((variable, 0b01),), 0) for variable in range(3))
    for result in (None, 3):
        check(Cnf((2,) * 4, 4, 0, (*nothing, Path(((0, 1),), (0,), (1, 2), result, 0))), "auto")


def test_components_of_one_shape_compile_once(monkeypatch):
    compiled = []
    best_circuit = shapes.best_circuit
    monkeypatch.setattr(shapes, "best_circuit", lambda *it: compiled.append(1) or best_circuit(*it))
    circuit = circuit_of("output x[500, 3]: 1..3 rule: forall i in 0..499: all_different(x[i, :])")
    assert circuit.model_count() == 6**500
    assert len(compiled) == 1


def test_the_circuit_does_not_depend_on_the_hash_seed():
    script = """
import random
from kcompile.backends.portfolio import compile_cnf
from kcompile.support.budget import Budget
from kcompile_runtime.errors import UnsatisfiableError
from tests.compiler.backends.truth import random_cnf
for seed in range(40):
    try:
        print(compile_cnf(random_cnf(random.Random(seed)), "auto", Budget())[0].children.tolist())
    except UnsatisfiableError:
        pass
"""
    root = os.fspath(pathlib.Path(__file__).parents[3])
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_running_out_names_the_costly_rule():
    text = "output a, b: bool output x[40]: 1..40 rule easy: a -> b rule hard: all_different(x)"

    def run_out_on_the_hard_rule(stage, _):
        if stage == "compiling" and list(budget.costly) == [1]:
            budget.seconds = 0

    budget = Budget(on_progress=run_out_on_the_hard_rule)
    with pytest.raises(LimitError, match=r"while compiling; the costly rules are .*hard") as caught:
        circuit_of(text, budget=budget)
    assert "easy" not in caught.value.cause


def test_the_sdd_back_end_refuses_to_split():
    with pytest.raises(InputError, match="cannot split"):
        compile_cnf(Cnf((2,), 1, 0, ()), "sdd", Budget(), split=True)


def test_an_order_that_lost_the_race_can_still_give_the_circuit():
    # With the tags on top, a pixel has 3^5 states. With the tags last, it has 2^5.
    circuit = circuit_of(
        "output pixel[24]: 0..4 given has[5]: bool "
        "rule: forall k in 0..4: has[k] <-> exists p in 0..23: pixel[p] == k"
    )
    assert circuit.model_count() == 5**24
    assert circuit.edges <= 24 * 2**5 * 12
