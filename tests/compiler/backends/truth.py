"""Random CNFs, their models by enumeration, and a check of a circuit against those."""

from itertools import product

import networkx as nx
import numpy as np
from hypothesis import strategies as st

from kcompile.cnf.constraints import Clause, Cnf, Linear, Path
from kcompile.support.bit_masks import bits


def is_path(edges, used, marked):
    graph = nx.MultiGraph([edge for edge, taken in zip(edges, used, strict=True) if taken])
    ends = {node for node, mark in enumerate(marked) if mark}
    return (
        len(ends) == 2
        and graph.number_of_edges() > 0
        and nx.is_tree(graph)
        and {node for node, degree in graph.degree if degree == 1} == ends
    )


def holds(constraint, rows):
    """For each row of values, whether the constraint holds."""
    if isinstance(constraint, Clause):
        truths = [np.isin(rows[:, variable], bits(mask)) for variable, mask in constraint.literals]
        return np.any([np.zeros(len(rows), bool), *truths], axis=0)
    if isinstance(constraint, Linear):
        total = np.zeros(len(rows), int)
        for variable, table in constraint.terms:
            total += np.array(table)[rows[:, variable]]
        truth = (constraint.low <= total) & (total <= constraint.high)
    else:
        columns = rows[:, [*constraint.used, *constraint.marked]]
        distinct, places = np.unique(columns, axis=0, return_inverse=True)
        cut = len(constraint.used)
        truth = np.array(
            [
                sum(row[cut:]) == 2 and is_path(constraint.edges, row[:cut], row[cut:])
                for row in distinct.tolist()
            ]
        )[places]
    return truth if constraint.result is None else truth == rows[:, constraint.result]


def assignments(sizes):
    return np.array(list(product(*map(range, sizes))), int).reshape(int(np.prod(sizes)), -1)


def truth_table(cnf):
    """For each assignment to the kept variables, in order, whether it extends to a model."""
    rows = assignments(cnf.sizes)
    truth = np.ones(len(rows), bool)
    for constraint in cnf.constraints:
        truth &= holds(constraint, rows)
    return truth.reshape(int(np.prod(cnf.sizes[: cnf.kept])), -1).any(axis=1)


def evaluate(circuit):
    """The circuit's truth table. Fails unless it is deterministic and decomposable."""
    rows = assignments(circuit.sizes.tolist())
    truths, scopes = [], []
    for variable, size in enumerate(circuit.sizes):
        truths += [rows[:, variable] == value for value in range(size)]
        scopes += [{variable}] * size
    for gate, is_or in enumerate(circuit.is_or):
        children = circuit.children[circuit.starts[gate] : circuit.starts[gate + 1]]
        true_children = sum((truths[child].astype(int) for child in children), np.zeros(len(rows)))
        scopes.append(set().union(*(scopes[child] for child in children)))
        if is_or:
            assert true_children.max() <= 1, "not deterministic"
        else:
            assert len(scopes[-1]) == sum(len(scopes[each]) for each in children), (
                "not decomposable"
            )
        truths.append(true_children == (1 if is_or else len(children)))
    return truths[-1]


def random_clause(rng, sizes, among, rule=0):
    variables = rng.sample(among, min(len(among), rng.choice([1, *[2] * 6, *[3] * 6, 4, 5])))
    return Clause(tuple((v, rng.randrange(1, 2 ** sizes[v] - 1)) for v in variables), rule)


def random_linear(rng, sizes, among, result=None, rule=0):
    variables = rng.sample(among, rng.randint(1, min(len(among), 6)))
    spread = rng.choice([1, 3, 20])
    terms = tuple(
        (v, tuple(rng.randint(-spread // 2, spread) for _ in range(sizes[v]))) for v in variables
    )
    reached = sum(rng.choice(table) for _, table in terms)
    low, high = (reached + sign * rng.choice([0, 0, 1, 4, 999]) for sign in (-1, 1))
    return Linear(terms, low, high, result, rule)


def random_path(rng, bools, result=None, rule=0):
    """Any multigraph: it may have loops, parallel edges and lone nodes."""
    variables = rng.sample(bools, len(bools))
    nodes = rng.randint(2, len(bools) // 2)
    pairs = [rng.sample(range(nodes), 2) for _ in variables[nodes:]]
    edges = tuple((one, one if rng.random() < 0.05 else other) for one, other in pairs)
    return Path(edges, tuple(variables[nodes:]), tuple(variables[:nodes]), result, rule)


def one_hot(rng, group, rule):
    if rng.random() < 0.5:
        return [Linear(tuple((each, (0, 1)) for each in group), 1, 1, None, rule)]
    pairs = [Clause(((a, 1), (b, 1)), rule) for a in group for b in group if a < b]
    return [Clause(tuple((each, 2) for each in group), rule), *pairs]


def random_cnf(rng, *, paths=True):
    with_path = paths and rng.random() < 0.3
    sizes = [2] * rng.randint(6, 10) if with_path else []
    room = rng.choice([16, 500, 1500, 1500])
    while np.prod(sizes) * 2 <= room:
        sizes.append(rng.choice([2, 2, 2, 2, 3, 4]))
    rng.shuffle(sizes)
    hidden = rng.choice([0, 0, 1, 2, len(sizes) // 2, len(sizes)])
    kept = len(sizes) - hidden
    constraints = []
    for rule in range(rng.choice([0, 0, 1, 2])):
        among, result = list(range(len(sizes))), len(sizes)
        if with_path and rng.random() < 0.5:
            constraints.append(random_path(rng, [v for v in among if sizes[v] == 2], result, rule))
        elif rng.random() < 0.5:
            constraints.append(random_linear(rng, sizes, among, result, rule))
        else:
            literals = random_clause(rng, sizes, among).literals
            constraints.append(Clause((*literals, (result, 1)), rule))
            for variable, mask in literals:
                opposite = (variable, 2 ** sizes[variable] - 1 - mask)
                constraints.append(Clause((opposite, (result, 2)), rule))
        sizes.append(2)
    among = list(range(len(sizes)))
    bools = [variable for variable in among if sizes[variable] == 2]
    if with_path and rng.random() < 0.8:
        result = bools.pop(rng.randrange(len(bools))) if rng.random() < 0.3 else None
        constraints.append(random_path(rng, bools, result))
    for _ in range(rng.choice([0, 1, 3] if with_path else [1, 3, 6, 9, 12])):
        kind, rule = rng.random(), rng.randrange(4)
        if kind < 0.7:
            constraints.append(random_clause(rng, sizes, among, rule))
        elif kind < 0.8 and len(bools) > 3:
            constraints += one_hot(rng, rng.sample(bools, rng.randint(3, 4)), rule)
        else:
            result = rng.choice(bools) if bools and rng.random() < 0.3 else None
            others = [variable for variable in among if variable != result]
            constraints.append(random_linear(rng, sizes, others, result, rule))
    return Cnf(tuple(sizes), kept, hidden, tuple(constraints))


def generators():
    """Seeded generators. Drawing each choice through Hypothesis would make most CNFs trivial."""
    return st.randoms(use_true_random=True)
