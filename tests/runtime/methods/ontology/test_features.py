import pickle
import random
from collections import Counter
from itertools import combinations, permutations, product

import networkx as nx
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import kcompile

PARENTS = {"a": ["p"], "b": ["p", "q"], "c": ["q"], "x": ["e"], "y": ["e"]}


def random_graphs(seed, directed, count=4):
    generator, graphs = random.Random(seed), []
    for _ in range(count):
        graph = nx.gnm_random_graph(4, generator.randint(2, 4), generator, directed)
        nx.set_node_attributes(graph, {it: generator.choice("aabcp") for it in graph}, "label")
        nx.set_edge_attributes(graph, {it: generator.choice("xxy") for it in graph.edges}, "label")
        graphs.append(graph)
    return graphs


def canonical(nodes, edges, directed):
    def renumbered(new):
        ends = tuple if directed else sorted
        arcs = sorted((*ends((new[u], new[v])), label) for u, v, label in edges)
        return tuple(nodes[new.index(at)] for at in range(len(nodes))), tuple(arcs)

    return min(map(renumbered, permutations(range(len(nodes)))))


def occurrences(graph, max_edges):
    """How many connected subgraphs each pattern generalises."""
    found = Counter()
    parts = [graph.subgraph([node]) for node in graph]
    for size in range(1, max_edges + 1):
        parts += map(graph.edge_subgraph, combinations(graph.edges, size))
    for part in (it for it in parts if nx.is_connected(nx.Graph(it))):
        part = nx.convert_node_labels_to_integers(part)
        labels = [it[-1] for it in (*part.nodes("label"), *part.edges(data="label"))]
        for choice in product(*([it, *PARENTS.get(it, [])] for it in labels)):
            edges = [(*ends, it) for ends, it in zip(part.edges, choice[len(part) :], strict=True)]
            found[canonical(choice[: len(part)], edges, graph.is_directed())] += 1
    return found


def as_graph(pattern, directed):
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_nodes_from((at, {"label": it}) for at, it in enumerate(pattern[0]))
    graph.add_weighted_edges_from(pattern[1], "label")
    return graph


@pytest.mark.parametrize(("seed", "directed"), list(product(range(4), (False, True))))
def test_the_miner_equals_brute_force(seed, directed):
    graphs, max_edges, least = random_graphs(seed, directed), 3 - seed % 2, 3 - seed // 2
    support = Counter(it for graph in graphs for it in occurrences(graph, max_edges))
    closed = {it: count for it, count in support.items() if count >= least}
    for pattern in sorted(closed, key=lambda it: -len(it[1])):
        if pattern in closed:
            for wider in occurrences(as_graph(pattern, directed), max_edges).keys() - {pattern}:
                if support[wider] == support[pattern]:
                    closed.pop(wider, None)
    miner = kcompile.GraphPatterns(PARENTS, min_support=least, max_edges=max_edges).fit(graphs)
    mined = [(canonical(it.nodes, it.edges, directed), it.support) for it in miner.patterns_]
    assert sorted(mined) == sorted(closed.items())
    unseen = random_graphs(100 + seed, directed, 2)
    for graph, row in zip(unseen, miner.transform(unseen), strict=True):
        counts = occurrences(graph, max_edges)
        assert (row > 0).tolist() == [pattern in counts for pattern, _ in mined]


def ring(labels):
    graph = nx.cycle_graph(len(labels))
    nx.set_node_attributes(graph, dict(enumerate(labels)), "label")
    return graph


def test_counts_are_places_not_symmetries():
    miner = kcompile.GraphPatterns({"a": "p", "b": "p"}, min_support=1.0, max_edges=3)
    miner.fit([ring("aaa"), ring("bbb")])
    assert miner.get_feature_names_out().tolist() == ["0:p 1:p 2:p 0-1 0-2 1-2"]
    clique = nx.complete_graph(9)
    nx.set_node_attributes(clique, "a", "label")
    graphs = [clique, ring("aab"), ring("aaz"), nx.Graph()]
    assert miner.transform(graphs).tolist() == [[84], [1], [0], [0]]
    assert miner.set_params(binary=True).transform(graphs).tolist() == [[1], [1], [0], [0]]


def test_equivalent_labels_give_one_pattern():
    miner = kcompile.GraphPatterns({"a": "b", "b": "a"}, min_support=2, max_edges=0)
    assert [it.nodes for it in miner.fit([ring("aaa"), ring("bbb")]).patterns_] == [("a",)]


@pytest.mark.parametrize("budget", ["max_candidates", "max_matches"])
def test_the_budget_stops_the_search(budget):
    with pytest.raises(kcompile.LimitError, match=budget):
        kcompile.GraphPatterns(PARENTS, **{budget: 10}).fit(random_graphs(0, False))


@pytest.mark.parametrize(
    "graphs", [[], [nx.path_graph(2)], [nx.MultiGraph()], [nx.Graph(), nx.DiGraph()], [ring("a")]]
)
def test_bad_graphs(graphs):
    with pytest.raises(kcompile.InputError):
        kcompile.GraphPatterns().fit(graphs)


ANIMALS = """domain Kind = {dog, cat, pet, animal}
fact is_a(Kind, Kind) = {(dog, pet), (cat, pet), (pet, animal)}"""


def bags(expansion, documents):
    names = expansion.get_feature_names_out()
    rows = expansion.transform(documents).toarray()
    return [{name: n for name, n in zip(names, row, strict=True) if n} for row in rows]


def test_expansion_counts_concepts_to_a_depth():
    rules = kcompile.compile_text(ANIMALS)
    expansion = kcompile.ConceptExpansion(rules, depth=1).fit([["dog", "the"]])
    assert bags(expansion, [["dog", "the", "cat", "dog"], {"cat": 0.5}, []]) == [
        {"term=dog": 2, "term=the": 1, "concept=dog": 2, "concept=pet": 3},
        {"concept=pet": 0.5},
        {},
    ]
    lexicon = {"puppy": "dog", "stray": ["dog", "cat"]}
    expansion = kcompile.ConceptExpansion(rules, lexicon, keep_terms=False, min_documents=2)
    assert bags(expansion.fit([["puppy"], ["stray"]]), [["stray"]]) == [
        {"concept=dog": 1, "concept=pet": 1, "concept=animal": 1}
    ]
    with pytest.raises(kcompile.InputError, match="split a text"):
        expansion.transform(["a dog"])
    with pytest.warns(UserWarning, match="look like 'dog'"):
        kcompile.ConceptExpansion(rules).fit([["Dog"]])
    with pytest.raises(kcompile.InputError, match="no fact 'parent'"):
        kcompile.ConceptExpansion(rules, fact="parent").fit([])


@pytest.mark.parametrize(
    ("transformer", "inputs"),
    [
        (kcompile.ConceptExpansion, [["dog"], ["stone"], ["cat"]]),
        (kcompile.GraphPatterns, [ring(["dog"] * 3), ring(["stone"] * 3), ring(["cat"] * 3)]),
    ],
)
def test_transformers_work_in_a_pipeline(transformer, inputs):
    step = transformer(kcompile.compile_text(ANIMALS))
    with pytest.raises(NotFittedError):
        step.transform(inputs)
    pipeline = clone(make_pipeline(step, LogisticRegression())).fit(inputs * 5, [1, 0, 1] * 5)
    assert np.array_equal(pickle.loads(pickle.dumps(pipeline)).predict(inputs), [1, 0, 1])


@pytest.mark.parametrize(
    ("options", "document"),
    [
        ({"depth": "2"}, ["a"]),
        ({"min_documents": 0.5}, ["a"]),
        ({"lexicon": ["a"]}, ["a"]),
        ({}, [["a"]]),
        ({}, {"a": "many"}),
    ],
)
def test_bad_options_and_documents(options, document):
    with pytest.raises(kcompile.InputError, match=next(iter(options), "document 0")):
        kcompile.ConceptExpansion(PARENTS, **options).fit([document])


@pytest.mark.parametrize("option", ["min_support", "max_edges", "max_candidates", "max_matches"])
@pytest.mark.parametrize("value", [None, "3", -1])
def test_bad_mining_options(option, value):
    with pytest.raises(kcompile.InputError, match=option):
        kcompile.GraphPatterns(PARENTS, **{option: value}).fit(random_graphs(0, False))


def test_a_numpy_float_is_a_share():
    graphs = random_graphs(0, False)
    share, count = (kcompile.GraphPatterns(min_support=it).fit(graphs) for it in (np.float32(1), 4))
    assert share.patterns_ == count.patterns_
