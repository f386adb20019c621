import multiprocessing
import os
import threading
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile_runtime.errors import InputError, LimitError, UnsupportedError
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.solvers import clause_queries
from kcompile_runtime.solvers.clause_queries import breaks, conflicting_rules, most_probable
from tests.compiler.cnf.helpers import with_clauses
from tests.oracle import rule_files

SUDOKU = """
output cell[9, 9]: 1..9
rule: forall r in 0..8: all_different(cell[r, :]) and all_different(cell[:, r])
rule: forall i in 0..2, j in 0..2: all_different(cell[3*i + r, 3*j + c] for r in 0..2, c in 0..2)
"""


@settings(max_examples=40)
@given(rule_files(), st.integers(0, 999))
def test_partial_assignments_against_enumeration(case, seed):
    rng, compiled = np.random.default_rng(seed), with_clauses(case.text)
    hard = [index for index, rule in enumerate(case.rules) if rule.weight is None]
    shown = case.assignments[:, : len(case.sizes)]
    rows = rng.choice(shown, 6)
    rows[rng.random(rows.shape) < 0.3] = -1

    def allowed(row, indices):
        fits = ((shown == row) | (row < 0)).all(axis=1)
        return np.all([fits, *(case.rules[k].violations == 0 for k in indices)], axis=0).any()

    assert breaks(compiled, hard[1:], rows).tolist() == [not allowed(it, hard[1:]) for it in rows]
    for row in rows:
        conflict = conflicting_rules(compiled, row)
        assert bool(conflict) == (not allowed(row, hard)) == (not allowed(row, conflict))
        assert all(allowed(row, set(conflict) - {rule}) for rule in conflict)


@settings(max_examples=40)
@given(rule_files(), st.integers(0, 999), st.sampled_from([-np.inf, -1e30, -1e4, 0]))
def test_most_probable_equals_enumeration(case, seed, mask):
    rng, compiled = np.random.default_rng(seed), with_clauses(case.text)
    weights = np.where(rng.random(sum(case.sizes)) < 0.1, mask, rng.normal(size=sum(case.sizes)))
    firsts = np.cumsum(case.sizes) - case.sizes
    scores = weights[case.models + firsts].sum(axis=1) + case.log_weights
    soft = [(-case.rules[rule].weight, 0) for rule in compiled.indicator_rules]
    best = most_probable(compiled, np.append(weights, soft), 60)
    if scores.max() == -np.inf:
        assert best is None
    else:
        [score] = scores[(case.models == best[: len(firsts)]).all(axis=1)]
        assert score == pytest.approx(scores.max(), rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_the_minimum_cut_is_exact_over_any_range_of_weights(seed):
    rng = np.random.default_rng(seed)
    arcs = [(a, b) for a, b in rng.integers(0, 7, (8, 2)) if a != b]
    unit = seed % 2
    rules = [f"rule: x[{a}] -> x[{b}]" for a, b in arcs] + ["rule: x[0]"] * unit
    compiled = with_clauses("\n".join(["output x[7]: bool", *rules]))
    weights = np.zeros((7, 2))
    sizes = rng.random(7) * rng.choice([1e-40, 1e-9, 1, 1, 1e30, np.inf], 7)
    weights[np.arange(7), rng.integers(0, 2, 7)] = -sizes
    scores = {
        row: sum(map(Fraction, weights[np.arange(7), row]))
        for row in product((0, 1), repeat=7)
        if all(row[a] <= row[b] for a, b in arcs) and row[0] >= unit
        if np.isfinite(weights[np.arange(7), row]).all()
    }
    best = most_probable(compiled, weights.ravel(), 60)
    assert scores[tuple(best)] == max(scores.values()) if scores else best is None


def test_sudoku_decodes_and_stops_at_its_time():
    rng, compiled = np.random.default_rng(0), with_clauses(SUDOKU)
    solution = np.array([(3 * r + r // 3 + c) % 9 for r in range(9) for c in range(9)])
    weights = rng.normal(size=(81, 9)) + 3 * np.eye(9)[solution]
    assert (weights.argmax(axis=1) != solution).any()
    assert np.array_equal(most_probable(compiled, weights.ravel(), 60), solution)
    with pytest.raises(clause_queries.Unproven):
        most_probable(compiled, rng.normal(size=729), 0.05)


@pytest.mark.filterwarnings("ignore:Unrecognized options", "ignore:.*use of fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_search_after_its_parent(monkeypatch):
    threads, milp = [], scipy.optimize.milp

    def with_a_pool(*arguments, options, **keywords):
        threads.append(threading.current_thread())
        return milp(*arguments, options={**options, "threads": 3}, **keywords)

    monkeypatch.setattr(scipy.optimize, "milp", with_a_pool)
    compiled = with_clauses(
        "output s[6]: 0..5  rule: all_different(s)\n"
        "rule: s[0] + s[1] + 2 * s[2] == s[3] + s[4] + s[5]"
    )
    weights = np.random.default_rng(0).normal(size=36)
    best = most_probable(compiled, weights, 60)

    def search_again():
        assert np.array_equal(most_probable(compiled, weights, 60), best)

    worker = multiprocessing.get_context("fork").Process(target=search_again)
    worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0
    # So Ctrl-C reaches the caller, and an abandoned search does not hold up the exit.
    assert all(thread.daemon for thread in threads)


def test_judging_a_row_stops_at_its_time(monkeypatch):
    monkeypatch.setattr(clause_queries, "SECONDS_PER_ROW", 0.1)
    compiled = with_clauses(
        "output open: bool  hidden seat[13]: 0..11\n"
        "rule seats: open -> forall i, j in 0..12 where i < j: seat[i] != seat[j]"
    )
    with pytest.raises(LimitError, match=r"within 0\.1 s whether a row obeys 'seats'"):
        breaks(compiled, [0], np.array([[1]]))
    monkeypatch.undo()
    assert breaks(compiled, [0], np.array([[0]])).tolist() == [False]


@pytest.mark.parametrize("claim", [{"x": np.zeros(3)}, {"status": 2, "success": False}])
def test_a_mistake_of_the_presolver_is_not_passed_on(monkeypatch, claim):
    milp = scipy.optimize.milp

    def faulty(*arguments, options, **keywords):
        result = milp(*arguments, options=options, **keywords)
        result.update(claim if options["presolve"] else {})
        return result

    monkeypatch.setattr(scipy.optimize, "milp", faulty)
    compiled = with_clauses("output a, b, c: bool\nrule: a or b or c")
    assert most_probable(compiled, np.array([0, -3, 0, -1, 0, -2]), 60).tolist() == [0, 1, 0]


def test_naming_a_rule_does_not_wait_for_a_hard_proof():
    compiled = with_clauses(
        "output seat[14]: 0..13  given open: bool\n"
        "rule: forall i, j in 0..13 where i < j: seat[i] != seat[j]\n"
        "rule: forall s in seat: s == 0 -> open"
    )
    assert conflicting_rules(compiled, np.array([-1] * 14 + [0])) == []
    assert conflicting_rules(compiled, np.array([0] + [-1] * 13 + [0])) == [1]


def test_refusals():
    compiled = with_clauses("output a: bool\nrule: a")
    with pytest.raises(InputError, match="NaN"):
        most_probable(compiled, np.array([0, np.nan]), 1)
    with pytest.raises(UnsupportedError, match="clauses"):
        breaks(Compiled(compiled.program), [0], np.zeros((1, 1), int))
