"""The order encoder and the training pairs against enumeration."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import kcompile
from kcompile_runtime.methods.embeddings.triplets import auc, draw_pairs
from tests.oracle import rule_files
from tests.runtime.methods.embeddings.support import all_rows, untrained


@settings(max_examples=20)
@given(rule_files())
def test_the_rules_embedding_is_the_maximum_over_their_models(case):
    rules = kcompile.compile_text(case.text)
    embedder, (rows, valid) = untrained(rules, "order"), all_rows(case)
    found, expected = (
        embedder.embed_rules(rules, partial=True),
        (rows[valid] @ embedder.vocabulary()).amax(0),
    )
    assert_close(found, expected)
    weights = embedder.vocabulary.table
    assert_close(*(torch.autograd.grad(it.sum(), weights) for it in (found, expected)))


@settings(max_examples=20)
@given(rule_files())
def test_pairs_hold_a_model_and_a_well_formed_violation(case):
    compiled, (rows, valid) = kcompile.compile_text(case.text).compiled, all_rows(case)
    torch.manual_seed(0)
    pairs = draw_pairs(compiled, 50)
    assert (pairs is None) == bool(valid.all())
    for side, allowed in zip(pairs or (), (rows[valid], rows[~valid]), strict=False):
        assert len(side) == 50
        assert (side[:, None] == allowed).all(2).any(1).all()


def test_a_near_miss_changes_one_variable():
    rules = kcompile.compile_text("output x[5]: bool\noutput n: 0..5\nrule: count(x) == n")
    valid, invalid = draw_pairs(rules.compiled, 200, far=0)
    bools, values = (valid != invalid).split([5, 6], 1)
    assert (bools.sum(1) + values.any(1) == 1).all()
    assert (valid != invalid).any(0).all()


def test_auc_counts_ordered_pairs_and_half_the_ties():
    valid, invalid = torch.randint(5, (3, 20)).float(), torch.randint(1, 7, (3, 9)).float()
    differences = invalid[:, None] - valid[:, :, None]
    assert auc(valid, invalid) == pytest.approx((differences.sign().mean().item() + 1) / 2)


def test_a_prediction_is_its_sharpened_probabilities_times_the_vectors():
    rules = kcompile.compile_text("output a: bool\noutput n: 0..2\noutput b: bool")
    embedder, x = untrained(rules, "order"), torch.randn(3, 5).double()

    def probabilities(logits):
        a, n, b = logits.split([1, 3, 1], 1)
        return torch.cat([a.sigmoid(), n.softmax(1), b.sigmoid()], 1)

    expected = (7 * probabilities(4 * x) + probabilities(x)) / 8 @ embedder.vocabulary()
    assert_close(embedder.embed(rules, x), expected)
