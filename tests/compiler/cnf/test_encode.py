import numpy as np
import pytest
from hypothesis import given, settings

from kcompile.cnf.constraints import Clause, Linear, Path
from kcompile.cnf.plain_clauses import to_clauses
from kcompile.pipeline import compile_program
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError, SourceError
from kcompile_runtime.ir.clauses import STRUCTURAL
from tests.compiler.cnf.helpers import encoded, sat_models, with_clauses
from tests.compiler.semantics.test_language import BOOL, assert_means
from tests.oracle import rule_files

TRIANGLE = """
domain Node = 0..2
fact edge(Node, Node) = {(0, 1), (1, 2), (0, 2)}
output used[edge], ends[Node], z: bool
"""


def auxiliaries(cnf):
    return len(cnf.sizes) - cnf.kept - cnf.hidden


def count(text):
    return compile_program(parse_program(text)).circuits[0].model_count()


@settings(max_examples=60)
@given(rule_files(satisfiable=False))
def test_clauses_have_one_model_for_each_valid_assignment_with_any_rule_left_out(case):
    compiled = with_clauses(case.text)
    clauses, hard = compiled.clauses, [k for k, it in enumerate(case.rules) if it.weight is None]
    kept = hard[len(case.text) % 2 :]
    valid = np.ones(len(case.assignments), bool)
    for index in kept:
        valid &= case.rules[index].violations == 0
    owned = zip(clauses.as_lists(), clauses.owners, strict=True)
    chosen = [clause for clause, owner in owned if owner in (STRUCTURAL, *kept)]
    assert len(sat_models(chosen, clauses.variables)) == valid.sum()


@given(rule_files())
def test_constraints_are_well_formed(case):
    cnf = encoded(case.text).cnf
    for constraint in cnf.constraints:
        if isinstance(constraint, Clause):
            variables = [variable for variable, _ in constraint.literals]
            assert all(0 < mask < 2 ** cnf.sizes[v] - 1 for v, mask in constraint.literals)
        elif isinstance(constraint, Linear):
            variables = [*(variable for variable, _ in constraint.terms), constraint.result]
            assert all(len(table) == cnf.sizes[v] for v, table in constraint.terms)
        else:
            variables = [*constraint.used, *constraint.marked, constraint.result]
        assert len(set(variables)) == len(variables)


def test_literals_of_one_variable_merge():
    cnf = encoded("output t: 0..4\noutput a: bool\nrule: t == 0 or t % 2 == 1 or a").cnf
    assert [set(it.literals) for it in cnf.constraints] == [{(0, 0b01011), (1, 0b10)}]


@pytest.mark.parametrize(
    "rule", ["a and b or c and not a", "a -> x == y", "(a xor b) <-> c", "a or count(a, b, c) == 2"]
)
def test_small_formulas_need_no_auxiliary(rule):
    assert auxiliaries(encoded(f"output a, b, c: bool\noutput x, y: 0..9\nrule: {rule}").cnf) == 0


@pytest.mark.parametrize(("terms", "offset", "divisor"), [(3, 1, 2), (4, 1, 2), (5, 2, 3)])
@pytest.mark.parametrize("order", [1, -1])
def test_a_quotient_and_bounds_with_the_same_numbers_stay_apart(terms, offset, divisor, order):
    rules = [f"(sum(x) + {offset}) // {divisor} == 1", f"not ({offset} <= sum(x) <= {divisor})"]
    text = "".join(f"rule: {rule} or free\n" for rule in rules[::order])
    assert_means(
        f"output x[{terms}], free: bool\n{text}",
        [BOOL] * (terms + 1),
        lambda *row: row[-1] or all(eval(rule, {"x": row[:-1]}) for rule in rules),
    )


def test_a_chain_of_bounds_is_one_sum():
    [linear] = encoded("output x[50]: bool\nrule: 1 <= count(x) <= 7").cnf.constraints
    assert (len(linear.terms), linear.low, linear.high, linear.result) == (50, 1, 7, None)


def test_a_nested_sum_is_reified_once_for_all_instances():
    cnf = encoded("output x[50], y[9]: bool\nrule: forall i in 0..8: y[i] -> count(x) == 3").cnf
    assert [it.result for it in cnf.constraints if isinstance(it, Linear)] == [59]


def test_all_different_is_a_sum_for_each_value():
    permutation = encoded("output q[5]: 1..5\nrule: all_different(q)").cnf.constraints
    assert [(it.low, it.high) for it in permutation] == [(1, 1)] * 5
    diagonals = encoded("output q[5]: 1..5\nrule: all_different(q[i] + i for i in 0..4)").cnf
    assert auxiliaries(diagonals) == 0
    assert sorted(len(it[0]) for it in diagonals.constraints) == [2, 2, 3, 3, 4, 4, 5]


@pytest.mark.parametrize(
    ("rule", "models"),
    [("path(used, ends)", 12), ("not path(used, ends)", 116), ("z <-> path(used, ends)", 64)],
)
def test_a_path_stays_whole_in_any_polarity(rule, models):
    text = f"{TRIANGLE}rule: {rule}"
    assert sum(isinstance(it, Path) for it in encoded(text).cnf.constraints) == 1
    assert count(text) == models


@pytest.mark.parametrize("most_spread", [0, 1000])
def test_clauses_of_a_path_refuse_a_loose_cycle(most_spread):
    edges = "(0, 1), (2, 3), (3, 4), (2, 4), (1, 1), (1, 0)"
    text = f"domain N = 0..4\nfact e(N, N) = {{{edges}}}\noutput u[e], m[N]: bool\nrule: path(u, m)"
    clauses = to_clauses(encoded(text), Budget(), most_spread)
    assert len(sat_models(clauses.as_lists(), clauses.variables)) == 2 + 6


@pytest.mark.parametrize("most_spread", [0, 1000])
@pytest.mark.parametrize("nodes", [2, 5, 6])
def test_clauses_of_a_reified_path_keep_the_count(nodes, most_spread):
    edges = ", ".join(f"({k}, {k + 1})" for k in range(nodes - 1))
    text = (
        f"domain N = 0..{nodes - 1}\nfact e(N, N) = {{{edges}}}\noutput z, u[e], m[N]: bool\n"
        "rule: z <-> path(u, m)"
    )
    clauses = to_clauses(encoded(text), Budget(), most_spread)
    models = sat_models(clauses.as_lists(), clauses.variables)
    assert len(models) == 2 ** (2 * nodes - 1)
    assert sum(model[0] > 0 for model in models) == nodes * (nodes - 1) // 2


def test_huge_and_fractional_coefficients_are_exact():
    big = 10**30
    head = "output a, b: 0..3\nrule: "
    pairs = [(a, b) for a in range(4) for b in range(4)]
    expected = sum((big * a + b) % 7 == 3 for a, b in pairs)
    assert count(f"{head}({big} * a + b) % 7 == 3") == expected
    assert count(f"{head}{big} * a + b <= {big} + 1") == 6
    assert count(f"{head}0.1 * a + 0.2 * b == 0.3") == 2


def test_each_instance_of_a_soft_rule_has_an_indicator():
    encoding = encoded(
        "output x[3]: bool\noutput r: real\nrule: r >= 0\n"
        "rule weight 1: forall i in 0..2: i == 0 or x[i]\nrule weight 2: x[0] and x[1]"
    )
    assert encoding.indicator_rules.tolist() == [1, 1, 1, 2]
    assert encoding.cnf.kept == 7


def test_shared_defines_stay_linear():
    steps = "".join(
        f"define f{k + 1} = f{k} and x[{k}] or not f{k} and y[{k}]\n" for k in range(40)
    )
    text = f"output x[40], y[40], z: bool\ndefine f0 = z\n{steps}rule: f40"
    assert len(encoded(text).cnf.constraints) < 1000
    assert count(text) == 2**80


def test_the_deepest_nesting_encodes():
    formula = "x[0]"
    for k in range(1, 140):
        formula = f"x[{k}] {('and', 'or', '<->')[k % 3]} ({formula})"
    assert auxiliaries(encoded(f"output x[140]: bool\nrule: {formula}").cnf) < 140


def test_clauses_of_a_count_grow_linearly():
    small, large = (
        len(with_clauses(f"output x[{n}]: bool\nrule: count(x) == {n // 2}").clauses.literals)
        for n in (100, 1000)
    )
    assert large < 12 * small


@pytest.mark.parametrize(
    "body",
    [
        "forall i in 0..99, j in 0..99: x[i] == 1 -> x[j] == 2",
        "forall i in 0..99: x[i] + sum(x) < 50",
        "all_different(x[i] + x[0] for i in 1..99)",
    ],
)
def test_the_ground_size_limit_names_the_rule(body):
    with pytest.raises(LimitError, match=r"rule 'wide' .* 5,000 terms"):
        encoded(f"output x[100]: 0..9\nrule fine: x[0] > 0\nrule wide: {body}", ground_size=5000)


def test_an_index_out_of_range_in_one_instance_is_an_error():
    with pytest.raises(SourceError, match="index 3 is out of range"):
        compile_program(
            parse_program("output x[3]: bool\nrule: forall i in 0..2: x[i + 1]"), Budget()
        )
