"""Whole rule files whose counts and losses are known. Column k has the logit 2 sin(k + 1)."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

import kcompile
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from tests.oracle import rule_files

CASES = Path(__file__).parent / "cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("backend", ["auto", "ddnnf", "sdd"])
@pytest.mark.parametrize("name", EXPECTED)
def test_count_and_loss(name, backend):
    expected = EXPECTED[name]
    rules = kcompile.compile(CASES / name, backend=backend)
    assert rules.model_count() == expected["models"]
    logits = 2 * torch.arange(1, len(rules.columns) + 1, dtype=torch.float64).sin()
    givens = {key: torch.tensor(value) for key, value in expected.get("given", {}).items()}
    for kernel in ("numba", "torch"):
        rules.kernel = kernel
        loss = kcompile.SemanticLoss(rules)(logits, given=givens or None)
        assert loss.item() == pytest.approx(expected["loss"], abs=1e-8)


@pytest.mark.parametrize("backend", ["auto", "sdd"])
def test_conflict_names_its_rules_and_lines(backend):
    with pytest.raises(kcompile.UnsatisfiableError) as caught:
        kcompile.compile(CASES / "conflict.kr", backend=backend)
    for name, line in [("seen", 3), ("taxonomy", 4), ("usual", 6), ("grounded", 7)]:
        assert f"'{name}' ({CASES / 'conflict.kr'}:{line})" in str(caught.value)
    assert "wet" not in str(caught.value)


@given(rule_files())
def test_counts_equal_enumeration(case):
    program = parse_program(case.text)
    for backend in ("auto", "ddnnf"):
        [circuit] = compile_program(program, backend=backend).circuits
        assert circuit.model_count() == case.model_count


@settings(max_examples=25)
@given(rule_files())
def test_counts_equal_enumeration_through_pysdd(case):
    [circuit] = compile_program(parse_program(case.text), backend="sdd").circuits
    assert circuit.model_count() == case.model_count
