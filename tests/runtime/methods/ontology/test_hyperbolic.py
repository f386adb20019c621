import pickle
from contextlib import nullcontext
from itertools import product

import networkx as nx
import pytest
import torch

import kcompile
from kcompile_runtime.methods.ontology.taxonomy import taxonomy
from tests.oracle import random_case

ANIMALS = """output animal, dog, cat, puppy: bool
rule: dog or cat -> animal
rule: puppy -> dog
rule: at_most_one(dog, cat)"""


def test_taxonomy_has_only_the_pairs_that_inheritance_does_not_give():
    found = taxonomy(kcompile.compile_text(ANIMALS))
    assert found.implications.tolist() == [[1, 0], [2, 0], [3, 1]]
    assert found.exclusions.tolist() == [[1, 2]]


def every_row(rules):
    options = [
        torch.eye(it.width) if it.domain else torch.tensor([[0.0], [1.0]])
        for it in rules.layout.outputs
        for _ in range(it.elements)
    ]
    return torch.stack([torch.cat(it) for it in product(*options)])


@pytest.mark.parametrize("seed", range(12))
def test_taxonomy_equals_enumeration(seed):
    case = random_case(seed, givens=False, hidden=False, soft=False, paths=False)
    rules = kcompile.compile_text(case.text)
    rows = every_row(rules)
    rows = rows[rules.satisfied(rows)].bool()
    found, graph = taxonomy(rules, partial=True), nx.empty_graph(rows.shape[1], nx.DiGraph)
    graph.add_edges_from(found.implications.tolist())
    above = [{it, *nx.descendants(graph, it)} for it in graph]
    apart = {frozenset(it) for it in found.exclusions.tolist()}
    for a, b in product(rows.any(0).nonzero().flatten().tolist(), repeat=2):
        assert (b in above[a]) == (not (rows[:, a] & ~rows[:, b]).any())
        excluded = any(frozenset(it) in apart for it in product(above[a], above[b]))
        assert excluded == (not (rows[:, a] & rows[:, b]).any())


@pytest.mark.parametrize("seed", range(40))
def test_rules_are_refused_exactly_if_the_pairs_allow_an_invalid_row(seed):
    rules = kcompile.compile_text(random_case(seed, givens=False, soft=False, paths=False).text)
    found, rows = taxonomy(rules, partial=True), every_row(rules).bool()
    (child, parent), (first, second) = found.implications.T, found.exclusions.T
    nested = (rows[:, child] <= rows[:, parent]).all(1)
    apart = ~(rows[:, first] & rows[:, second]).any(1)
    is_enough = rules.satisfied(rows[nested & apart]).all()
    with nullcontext() if is_enough else pytest.raises(kcompile.UnsupportedError):
        kcompile.HyperbolicHead(rules, 2)


@pytest.mark.parametrize("circuit", [True, False])
@pytest.mark.parametrize("rule", ["a or b", "a and b -> c", "not a", "c", "shown -> a"])
def test_a_rule_beyond_pairs_is_refused_by_name(rule, circuit):
    text = f"output a, b, c, d: bool\ngiven shown: bool\nrule: d -> c\nrule more: {rule}"
    rules = kcompile.compile_text(text, circuit=circuit)
    with pytest.raises(kcompile.UnsupportedError, match=r"honour 'more' \(<text>:4\):"):
        kcompile.HyperbolicHead(rules, 2)
    assert [3, 2] in kcompile.HyperbolicHead(rules, 2, partial=True).implications.tolist()


@pytest.mark.parametrize(
    "rule",
    [
        "at_most_one(x)",
        "any(x) -> top",
        "top -> all(x)",
        "x[0] or x[1] -> top and not (x[2] or x[3])",
        "size != small -> top",
        "(x[0] -> middle) and (middle -> top)",
    ],
)
def test_rules_that_amount_to_pairs_are_accepted(rule):
    declared = "output top, x[40]: bool\noutput size: {small, medium, large}\nhidden middle: bool"
    head = kcompile.HyperbolicHead(kcompile.compile_text(f"{declared}\nrule: {rule}"), 2)
    assert len(head.implications) or len(head.exclusions) > 3  # The sizes exclude each other.


def test_without_a_circuit_clauses_are_read_as_written():
    text = """output top, x[2, 2]: bool
    rule: forall i in 0..1: x[i, 1] -> top
    rule: not (x[0, 0] and top)
    rule odd: top xor x[1, 0]"""
    rules = kcompile.compile_text(text, circuit=False)
    with pytest.raises(kcompile.UnsupportedError, match="cannot honour 'odd'"):
        kcompile.HyperbolicHead(rules, 4)
    found = kcompile.HyperbolicHead(rules, 4, partial=True)
    assert found.implications.tolist() == [[2, 0], [4, 0]]
    assert found.exclusions.tolist() == [[0, 1]]


def test_logits_and_penalty_follow_the_formulas():
    torch.manual_seed(0)
    head = kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 3, dimensions=2).double()
    head.labels.data *= torch.tensor([[0.1], [1], [2], [5]])
    length = head.labels.norm(dim=-1)
    c = head.labels * ((length / 2).tanh() / length)[:, None]
    r = (1 - c.norm(dim=-1) ** 2) / (2 * c.norm(dim=-1))
    o = c * (1 + r / c.norm(dim=-1))[:, None]
    x = torch.randn(2, 5, 3).double()
    expected = head.log_sharpness.exp() * (r - (o - head.embed(x)[..., None, :]).norm(dim=-1))
    torch.testing.assert_close(head(x), expected)
    costs = [(o[u] - o[w]).norm() + r[u] - r[w] for u, w in [(1, 0), (2, 0), (3, 1)]]
    costs.append(r[1] + r[2] - (o[1] - o[2]).norm())
    torch.testing.assert_close(head.penalty(), torch.stack(costs).relu().mean())


def test_with_no_penalty_left_every_answer_is_valid():
    torch.manual_seed(0)
    rules = kcompile.compile_text(ANIMALS)
    head = kcompile.HyperbolicHead(rules, 2, dimensions=2)
    x = 4 * torch.randn(2000, 2)
    assert not rules.satisfied(head(x) > 0).all()
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        head.penalty().backward()
        optimizer.step()
    logits = head(x)
    assert head.penalty() == 0
    assert (logits[:, :3] > 0).any(0).all()
    assert rules.satisfied(logits > 0).all()
    assert torch.equal(rules.predict(logits).bool(), logits > 0)
    assert torch.equal(pickle.loads(pickle.dumps(head))(x), logits)


@pytest.mark.parametrize("size", [0.0, 1e4])
def test_extreme_points_keep_finite_gradients(size):
    head = kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 2)
    for parameter in (head.labels, *head.encoder.parameters()):
        parameter.data *= size
    (head(torch.ones(3, 2)).sum() + head.penalty()).backward()
    assert all(it.grad.isfinite().all() for it in head.parameters())


def test_it_traces_as_one_graph_and_keeps_float32_under_autocast():
    head, x = kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 2), torch.ones(3, 2)
    step = torch.compile(lambda x: head(x) + head.penalty(), fullgraph=True, backend="eager")
    torch.testing.assert_close(step(x), head(x) + head.penalty())
    with torch.autocast("cpu"):
        assert head(x).dtype is torch.float32


def test_it_follows_the_device():
    head = kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 2).to("meta")
    assert head(torch.ones(2, device="meta")).is_meta


def test_refusals():
    with pytest.raises(kcompile.InputError, match="in_features"):
        kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 0)
    with pytest.raises(kcompile.UnsupportedError, match="bool or choice"):
        kcompile.HyperbolicHead(kcompile.compile_text("output y: real\nrule: y > 0"), 2)
    with pytest.raises(kcompile.InputError, match=r"\[\.\.\., 2\]"):
        kcompile.HyperbolicHead(kcompile.compile_text(ANIMALS), 2)(torch.ones(3))
