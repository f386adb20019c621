"""The graphs against enumeration, and the network against its equations in dense matrices."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from pysat.solvers import Solver
from torch.testing import assert_close

import kcompile
from kcompile.logic_embeddings import formula_graph
from kcompile_runtime.methods.embeddings.atoms import atoms_of
from kcompile_runtime.methods.embeddings.gcn import GraphBatch, and_penalty, or_penalty
from kcompile_runtime.methods.embeddings.lensr import FORMS
from kcompile_runtime.methods.embeddings.rule_graphs import NodeType, graph_of
from kcompile_runtime.methods.embeddings.triplets import Pairs, draw_pairs
from kcompile_runtime.torch_compat.geometric import Data
from tests.oracle import rule_files
from tests.runtime.methods.embeddings.support import all_rows, untrained

DECLARED = "output x[7]: bool\noutput tag: {A, B, C}\ngiven on: bool\n"
CPU = torch.device("cpu")


@cache
def rule_sets():
    bodies = [
        "rule: (x[0] <-> x[1] or tag == A)\nrule: on -> tag != B",
        "rule: forall i in 0..6: x[i]\nrule: on or tag == C",
        "rule: count(x) == 3\nrule weight 1: x[0] or on",
    ]
    return [kcompile.compile_text(DECLARED + body) for body in bodies]


def children_of(graph, node):
    return graph.edge_index[1, graph.edge_index[0] == node]


def dense_network(embedder, types, edges, z):
    joined = torch.eye(len(types)).double()
    for parent, child in edges:
        joined[parent, child] = joined[child, parent] = 1
    joined[0] = joined[:, 0] = 1
    root = torch.diag(joined.sum(1) ** -0.5)
    for depth, layer in enumerate(embedder.layers):
        weights = [layer.weight[it if embedder.typed else 0] for it in types]
        z = root @ joined @ root @ torch.stack([row @ w for row, w in zip(z, weights, strict=True)])
        z = z.relu() if depth < 2 else z
    return z


def dense_nodes(embedder, graph):
    features = [
        sign * (embedder.vocabulary()[column] if column >= 0 else embedder.type_features[kind])
        for kind, column, sign in zip(graph.node_type, graph.column, graph.sign, strict=True)
    ]
    return dense_network(embedder, graph.node_type, graph.edge_index.T, features)


def dense_prediction(embedder, p):
    vectors = embedder.vocabulary()
    leaves = [p[at] * vectors[at] + (1 - p[at]) * -vectors[at] for at in (*range(7), 10)]
    leaves.append(p[7:10] @ vectors[7:10])
    types = [NodeType.GLOBAL, NodeType.AND] + [NodeType.LEAF] * 9
    z = [*embedder.type_features[types[:2]], *leaves]
    return dense_network(embedder, types, [(1, leaf) for leaf in range(2, 11)], z)[0]


def dense_penalties(graph, z):
    of_or = of_and = z.new_zeros(())
    for node, kind in enumerate(graph.node_type):
        v = z[children_of(graph, node)].T
        if kind == NodeType.OR:
            of_or = of_or + (v.sum(1) - 1).square().sum()
        if kind == NodeType.AND:
            of_and = of_and + (v.T @ v - torch.diag(torch.diag(v.T @ v))).square().sum()
    return of_or, of_and


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("typed", [True, False])
def test_the_layers_and_regularisers_equal_their_equations(form, typed):
    # With 4 coordinates, some and-nodes have more children than that and some have fewer.
    embedder = untrained(rule_sets()[0], form=form, typed=typed)
    prepared = embedder._prepare([it.compiled for it in rule_sets()])
    nodes = embedder._encode_nodes(prepared)
    graphs = [graph_of(it.compiled, form, formula_graph) for it in rule_sets()]
    dense = [dense_nodes(embedder, graph) for graph in graphs]
    for at, z in enumerate(dense):
        assert_close(nodes[prepared[0].graph == at], z[graphs[at].node_type.argsort(stable=True)])
    of_or, of_and = map(sum, zip(*map(dense_penalties, graphs, dense), strict=True))
    assert of_or > 0 and of_and > 0
    assert_close(or_penalty(nodes, prepared[0]), of_or)
    assert_close(and_penalty(nodes, prepared[0]), of_and)


def test_the_objective_and_its_gradient_equal_the_equations():
    compiled = rule_sets()[0].compiled
    embedder, graph = (
        untrained(rule_sets()[0], regularizer=0.1),
        graph_of(compiled, "ddnnf", formula_graph),
    )
    pairs = draw_pairs(compiled, 6)
    groups = [(atoms_of(compiled), Pairs(pairs.valid[None], pairs.invalid[None]))]
    found = embedder._objective(embedder._prepare([compiled]), groups)
    z = dense_nodes(embedder, graph)
    near, far = (
        torch.stack([(dense_prediction(embedder, row) - z[0]).square().sum() for row in side])
        for side in (pairs.valid.double(), pairs.invalid.double())
    )
    expected = (near - far + 1).relu().mean() + 0.1 * sum(dense_penalties(graph, z))
    assert_close(found, expected)
    weights = [it for it in embedder.parameters() if it.numel()]
    assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))


def test_a_prediction_is_an_and_node_over_weighted_leaves():
    rules = rule_sets()[0]
    embedder, logits = untrained(rules), torch.randn(10).double()
    p = torch.cat([logits[:7].sigmoid(), logits[7:].softmax(0), torch.zeros(1)])
    assert_close(embedder.embed(rules, logits, {"on": 0}), dense_prediction(embedder, p))


@pytest.mark.parametrize("options", [{"form": it} for it in FORMS] + [{"encoder": "order"}])
def test_batch_neighbours_change_nothing(options):
    embedder = untrained(rule_sets()[0], **options)
    alone = torch.stack([embedder.embed_rules(it, partial=True) for it in rule_sets()])
    assert_close(embedder.embed_rules(rule_sets(), partial=True), alone)
    assert_close(embedder.embed_rules(rule_sets()[::-1], partial=True), alone.flip(0))


@pytest.mark.parametrize("form", FORMS)
def test_node_order_changes_nothing(form):
    rules = rule_sets()[2]
    embedder, graph = untrained(rules, form=form), graph_of(rules.compiled, form, formula_graph)
    order = torch.randperm(graph.num_nodes)
    shuffled = Data(
        **{name: graph[name][order] for name in ("node_type", "column", "sign")},
        edge_index=order.argsort()[graph.edge_index[:, torch.randperm(graph.num_edges)]],
        num_nodes=graph.num_nodes,
    )
    batch = GraphBatch([shuffled], CPU)
    rows = torch.where(batch.column < 0, batch.types, len(NodeType) + batch.column)
    assert_close(embedder._encode_rules((batch, rows)), embedder.embed_rules([rules], partial=True))


def test_a_wide_and_node_needs_no_square_of_its_fan_in():
    # Its Gram matrix would take 160 GB.
    fan_in = 200_000
    types = torch.tensor([NodeType.GLOBAL, NodeType.AND] + [NodeType.LEAF] * fan_in)
    edges = torch.stack([torch.ones(fan_in).long(), torch.arange(fan_in) + 2])
    graph = Data(node_type=types, column=types, sign=types, edge_index=edges, num_nodes=len(types))
    penalty = and_penalty(torch.ones(len(types), 1).double(), GraphBatch([graph], CPU))
    assert penalty == fan_in * (fan_in - 1)


def holds(graph, rows):
    """The graph's truth in each row, for some values of its auxiliary leaves."""
    with Solver() as solver:
        for node, kind in enumerate(graph.node_type.tolist()):
            below, sign = children_of(graph, node).tolist(), -1 if kind == NodeType.OR else 1
            if kind == NodeType.NOT:
                below = [-below[0]]
            if kind == NodeType.LEAF and graph.column[node] >= 0:
                below = [int(graph.sign[node] * (graph.num_nodes + graph.column[node]))]
            if below or kind in (NodeType.AND, NodeType.OR):
                solver.append_formula([[-sign * node, sign * it] for it in below])
                solver.add_clause([sign * node, *(-sign * it for it in below)])
        solver.add_clause([graph.num_nodes - 1])
        literals = (2 * rows.long() - 1) * (graph.num_nodes + torch.arange(rows.shape[1]))
        return torch.tensor([solver.solve(row) for row in literals.tolist()])


@settings(max_examples=25)
@given(rule_files())
def test_each_graph_means_the_hard_rules(case):
    compiled = kcompile.compile_text(case.text).compiled
    rows, valid = all_rows(case)
    for form in FORMS:
        graph = graph_of(compiled, form, formula_graph)
        assert graph is graph_of(compiled, form, formula_graph)
        found = holds(graph, rows)
        # In the CNF's graph, nothing ties an auxiliary's two literals together.
        relaxed = form == "cnf" and (graph.column[graph.node_type == NodeType.LEAF] < 0).any()
        assert found[valid].all() and (relaxed or not found[~valid].any())
