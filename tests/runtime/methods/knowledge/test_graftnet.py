import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile
from tests.runtime.methods.knowledge.graphs import ENTITIES, padded_rows, rules_of, triple_lists

SENTENCES = torch.tensor([[1, 2, 3, 0], [4, 4, 0, 0], [3, 1, 2, 4]])
QUESTIONS = torch.tensor([[1, 2, 0], [4, 0, 0], [3, 3, 1]])
mention_tables = st.none() | padded_rows(3, 4).map(
    lambda rows: torch.tensor(rows).masked_fill(SENTENCES == 0, -100)
)


def build(triples, mentions=None, hops=2):
    torch.manual_seed(0)
    text = {} if mentions is None else {"sentences": SENTENCES, "mentions": mentions}
    return kcompile.GraftNet(rules_of(triples), "triple", 5, hops, width=4, **text).double()


def unpadded(row):
    return [number for number in row.tolist() if number >= 0]


def literal_ranks(triples, mentions, topics, hops):
    step, entering = torch.zeros(ENTITIES, ENTITIES), torch.zeros(ENTITIES, 3)
    for head, _, tail in triples:
        step[head, tail] += 1
        step[tail, head] += 1
    for sentence, named in enumerate(map(unpadded, [] if mentions is None else mentions)):
        for source in named:
            entering[source, sentence] += 1
            for target in named:
                step[source, target] += 1 / len(named)
    degrees = step.sum(1, keepdim=True).clamp(min=1)
    start = torch.tensor([(node in topics) / max(len(topics), 1) for node in range(ENTITIES)])
    walks = [start @ (0.8 * step / degrees).matrix_power(k) for k in range(hops + 1)]
    return sum(walks), sum(walks[:-1]) @ (entering / degrees)


def assert_best_first(chosen, scores, room):
    best = scores[scores > 0].sort(descending=True).values[:room]
    torch.testing.assert_close(scores[chosen], best)
    assert len(set(chosen)) == len(chosen)


@settings(max_examples=40)
@given(triple_lists, mention_tables, padded_rows(3, 2), st.integers(1, 3), st.integers(2, 7))
def test_retrieval_is_personalised_pagerank(triples, mentions, topics, hops, size):
    topics = torch.tensor(topics)
    found = build(triples, mentions, hops).retrieve(topics, size, tolerance=0)
    for row, seeds in enumerate(set(unpadded(it)) for it in topics):
        ranks, visits = literal_ranks(triples, mentions, seeds, hops)
        ranks[list(seeds)] = 0
        assert set(found.nodes[row, found.is_topic[row]].tolist()) == seeds
        assert_best_first(unpadded(found.nodes[row])[len(seeds) :], ranks, size - len(seeds))
        assert_best_first(unpadded(found.sentences[row]), visits, size)


def test_tolerance_stops_walks_at_hubs_but_not_at_the_topic():
    network = build([(0, 0, tail) for tail in range(1, 6)])
    found = network.retrieve(torch.tensor([[1], [0]]), 6, tolerance=0.5)
    assert [unpadded(row) for row in found.nodes] == [[1, 0], [0, 1, 2, 3, 4, 5]]


def read(reader, vectors):
    return sum(reader.lstm(vectors[None])[0][0].chunk(2, 1))


def literal_logits(network, triples, mentions, question, subgraph):
    nodes, topics = unpadded(subgraph.nodes[0]), subgraph.nodes[subgraph.is_topic].tolist()
    edges = [(h, 2 * r, t) for h, r, t in triples] + [(t, 2 * r + 1, h) for h, r, t in triples]
    edges = [edge for edge in edges if edge[0] in nodes and edge[2] in nodes]
    asked = read(network.question_reader, network.words(question[question > 0])).mean(0)
    text = {
        row: read(network.sentence_reader, network.words(SENTENCES[row][SENTENCES[row] > 0]))
        for row in unpadded(subgraph.sentences[0])
    }
    named = [(row, at, v) for row in text for at, v in enumerate(mentions[row].tolist())]
    named = [mention for mention in named if mention[2] in nodes]
    state = {v: (v in topics) * network.start(asked) for v in nodes}
    rank = {v: (v in topics) / len(topics) for v in nodes}
    for layer in network.layers:
        query = layer.ask(asked) / 2
        on_edges = {edge: (query @ layer.relations[edge[1]]).exp() for edge in edges}
        on_words = {(row, at, v): (query @ text[row][at]).exp() for row, at, v in named}
        total = dict.fromkeys(nodes, 0)
        for (source, _, _), weight in on_edges.items():
            total[source] = total[source] + weight
        for (_, _, source), weight in on_words.items():
            total[source] = total[source] + weight

        arrivals = []
        for (u, relation, v), weight in on_edges.items():
            message = (layer.send(state[u]) + layer.relations[relation]).relu()
            arrivals.append((v, rank[u] * weight / total[u], message))
        for row in text:
            own = {
                (at, v): rank[v] * w / total[v] for (r, at, v), w in on_words.items() if r == row
            }
            for (at, v), share in own.items():
                text[row][at] += share * layer.send(state[v])
            text[row] = read(layer.reader, text[row])
            arrivals += [(v, sum(own.values()) / len(own), text[row][at].relu()) for at, v in own]
        for node in nodes:
            own = [(share, message) for v, share, message in arrivals if v == node]
            received = sum((share * message for share, message in own), torch.zeros(4).double())
            joined = torch.cat([state[node], layer.norm(received)])
            state[node] = (layer.update(joined) + layer.condition(asked)).relu()
            rank[node] = 0.2 * rank[node] + 0.8 * sum(share for share, _ in own)
    return torch.tensor([network.answer(state[node]).item() for node in nodes], dtype=torch.float64)


@settings(max_examples=40)
@given(triple_lists, mention_tables, padded_rows(3, 2), st.integers(1, 3), st.integers(2, 7))
def test_logits_equal_the_equations(triples, mentions, topics, hops, size):
    network = build(triples, mentions, hops)
    subgraphs = network.retrieve(torch.tensor(topics), size)
    logits = network(QUESTIONS, subgraphs)
    assert not logits[subgraphs.nodes < 0].sigmoid().any()
    for row, question in enumerate(QUESTIONS):
        with torch.no_grad():
            expected = literal_logits(network, triples, mentions, question, subgraphs[row])
        torch.testing.assert_close(logits[row, : len(expected)], expected)
    network.loss(QUESTIONS, subgraphs, torch.tensor([[0, 1], [2, -100], [3, 3]])).backward()
    assert all(it.grad is None or it.grad.isfinite().all() for it in network.parameters())


def test_loss_and_predict_follow_the_logits():
    network = build([(0, 0, 1), (0, 1, 2)])
    subgraphs = network.retrieve(torch.tensor([[0], [5], [-100]]), 4)
    answers = torch.tensor([[2, 1, 4], [0, -100, -100], [1, -100, -100]])
    assert subgraphs.mark(answers).nonzero().tolist() == [[0, 1], [0, 2]]
    first = network(QUESTIONS, subgraphs)[0, :3].log_softmax(0)
    torch.testing.assert_close(network.loss(QUESTIONS, subgraphs, answers), -first[1:].mean() / 3)
    assert network.predict(QUESTIONS, subgraphs).tolist() == [first.argmax().item(), 5, -100]
    assert network.loss(QUESTIONS[:0], network.retrieve(answers[:0]), answers[:0]) == 0


def test_errors_name_the_cause():
    network, topics = build([(0, 0, 1)]), torch.tensor([[0, 1]])
    subgraphs = network.retrieve(topics)
    mentions = torch.zeros_like(SENTENCES)
    with_text = build([], mentions.masked_fill(SENTENCES == 0, -100)).retrieve(topics)
    for call, message in [
        (lambda: network.retrieve(topics + 5), "topics must hold entities.*has 6"),
        (lambda: network.retrieve(topics[0]), r"\[questions, n\]"),
        (lambda: network.retrieve(topics, size=1), "no room"),
        (lambda: network.retrieve(topics, tolerance=-1), "tolerance"),
        (lambda: network(QUESTIONS, subgraphs), "3 questions but 1 subgraphs"),
        (lambda: network(QUESTIONS[:1] + 4, subgraphs), "tokens, from 0 to 4"),
        (lambda: network(QUESTIONS[:1], with_text), "sentences"),
        (lambda: network.loss(QUESTIONS[:1], subgraphs, topics[0]), r"\[1, n\]"),
        (lambda: build([], mentions[:2]), "the shape of sentences"),
        (lambda: build([], mentions), "padding"),
        (lambda: kcompile.GraftNet(rules_of([]), "triple", 5, sentences=SENTENCES), "both"),
    ]:
        with pytest.raises(kcompile.InputError, match=message):
            call()
