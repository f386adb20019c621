import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile
from tests.runtime.methods.knowledge.graphs import ENTITIES, padded_rows, rules_of, triple_lists

CHAIN = [(0, 0, 1), (1, 0, 2), (2, 0, 3), (4, 1, 0)]


def vectors(context, head, relation, tail):
    entity = context.transe.node_emb.weight
    entity = entity / entity.abs().sum(1, keepdim=True)
    return entity[head], context.transe.rel_emb.weight[relation], entity[tail]


@settings(max_examples=40)
@given(triple_lists, padded_rows(4, 2), st.integers(1, 3))
def test_equals_the_equation(triples, entities, hops):
    torch.manual_seed(0)
    context = kcompile.KnowledgeContext(rules_of(triples), "triple", 5, width=3, hops=hops).double()
    features = torch.randn(4, 5, dtype=torch.float64)
    expected = []
    for row, reached in zip(features, map(set, entities), strict=True):
        for _ in range(hops):
            near = [triple for triple in triples if reached & {triple[0], triple[2]}]
            reached = reached | {end for triple in near for end in triple[::2]}
        keys = [3 * torch.cat(vectors(context, *triple)) for triple in near]
        weights = [(context.query(row) @ key / 3).exp() for key in keys]
        terms = [weight / sum(weights) * key for weight, key in zip(weights, keys, strict=True)]
        expected.append(torch.cat([row, sum(terms, torch.zeros(9))]))

    joined = context(features.view(2, 2, 5), torch.tensor(entities).view(2, 2, 2))
    torch.testing.assert_close(joined, torch.stack(expected).view(2, 2, context.out_features))
    torch.testing.assert_close(context(features[0], torch.tensor(entities[0])), expected[0])


def test_fact_loss_teaches_the_score():
    torch.manual_seed(0)
    context = kcompile.KnowledgeContext(rules_of(CHAIN), "triple", 1, width=8)
    optimizer = torch.optim.Adam(context.parameters(), 0.03)
    for _ in range(200):
        optimizer.zero_grad()
        context.fact_loss(64).backward()
        optimizer.step()
    heads, relations, tails = torch.tensor(CHAIN).T
    scores = context.score(heads[:, None], relations[:, None], torch.arange(ENTITIES))
    assert scores.argmax(1).tolist() == tails.tolist()
    head, relation, tail = vectors(context, 0, 0, 5)
    torch.testing.assert_close(scores[0, 5], -(head + relation - tail).abs().sum())


def test_no_rows_and_no_entities():
    context = kcompile.KnowledgeContext(rules_of(CHAIN), "triple", 2, width=4)
    assert context(torch.ones(0, 2), context.graph.nodes([])).shape == (0, 14)
    assert context(torch.ones(1, 2), context.graph.nodes([[]])).tolist() == [[1, 1] + [0] * 12]


def test_errors_name_the_cause():
    context = kcompile.KnowledgeContext(rules_of(CHAIN), "triple", 2)
    zero = torch.tensor(0)
    for call, message in [
        (lambda: context(torch.ones(1, 2), torch.tensor([[6]])), "from 0 to 5.*has 6"),
        (lambda: context(torch.ones(1, 3), torch.tensor([[0]])), r"\[..., 2\], not \[1, 3\]"),
        (lambda: context(torch.ones(2, 2), torch.tensor([0, 1])), r"\[2, n\]"),
        (lambda: context.score(zero, zero + 2, zero), "relations of 'triple'"),
        (lambda: kcompile.KnowledgeContext(rules_of(CHAIN), "triple", 2, hops=0), "hops"),
        (lambda: kcompile.KnowledgeContext(rules_of([]), "triple", 2).fact_loss(), "no tuples"),
    ]:
        with pytest.raises(kcompile.InputError, match=message):
            call()
