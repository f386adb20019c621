"""`check` on linear rules over reals, against Fourier-Motzkin elimination."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kcompile.checking.findings import examine
from kcompile.checking.findings_text import report_lines
from kcompile.semantics.read_program import parse_program
from kcompile.support.budget import Budget

HEADER = "output x, y, z, v[3]: real\noutput on: bool\noutput n: 1..3\ngiven u: real\n"
# Each way in which a comparison can hold, as the sign of its sum and whether that is strict.
WAYS = {
    "<=": [[(1, False)]],
    "<": [[(1, True)]],
    ">=": [[(-1, False)]],
    ">": [[(-1, True)]],
    "==": [[(1, False), (-1, False)]],
    "!=": [[(1, True)], [(-1, True)]],
}
OPPOSITES = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "==": "!=", "!=": "=="}
factors = st.integers(-2, 2)
comparisons = st.tuples(st.tuples(factors, factors, factors, factors), st.sampled_from(list(WAYS)))
disjunctions = st.lists(comparisons, min_size=1, max_size=2)


def findings_of(*rules):
    text = HEADER + "".join(f"rule r{at}: {rule}\n" for at, rule in enumerate(rules))
    return examine(parse_program(text), Budget())


def feasible(rows):
    for at in range(3):
        above, below = ([each for each in rows if sign * each[0][at] > 0] for sign in (1, -1))
        rows = {each for each in rows if not each[0][at]} | {
            (tuple(p * -b[at] + q * a[at] for p, q in zip(a, b, strict=True)), strict or other)
            for (a, strict), (b, other) in product(above, below)
        }
    return all(row[3] < 0 if strict else row[3] <= 0 for row, strict in rows)


def satisfiable(rules):
    cases = [
        [
            [(tuple(sign * factor for factor in row), strict) for sign, strict in way]
            for row, symbol in rule
            for way in WAYS[symbol]
        ]
        for rule in rules
    ]
    return any(feasible({row for way in ways for row in way}) for ways in product(*cases))


def implied(rule, others):
    return not satisfiable([*others, *([(row, OPPOSITES[symbol])] for row, symbol in rule)])


@settings(max_examples=100)
@given(st.lists(disjunctions, min_size=3, max_size=7))
def test_conflicts_and_redundancy_are_exact_and_minimal(rules):
    texts = [
        " or ".join("{} * x + {} * y + {} * z + {} {} 0".format(*row, op) for row, op in rule)
        for rule in rules
    ]
    findings = findings_of(*texts)
    assert findings.satisfiable == satisfiable(rules)
    if conflict := [rules[int(rule.name[1:])] for rule in findings.conflict]:
        assert not satisfiable(conflict)
        assert all(satisfiable(conflict[:at] + conflict[at + 1 :]) for at in range(len(conflict)))
        return
    kept = [
        rule
        for at, rule in enumerate(rules)
        if f"r{at}" not in {each.name for each in findings.redundant}
    ]
    for rule, reasons in findings.redundant.items():
        assert implied(rules[int(rule.name[1:])], [rules[int(each.name[1:])] for each in reasons])
    assert not any(implied(rule, kept[:at] + kept[at + 1 :]) for at, rule in enumerate(kept))


@pytest.mark.parametrize(
    ("rules", "conflict"),
    [
        (["y >= 2", "x >= 0", "y <= 1"], "r0 r2"),
        (["x < y", "y < z", "z <= x"], "r0 r1 r2"),
        (["x <= y", "y <= z", "z <= x"], ""),
        (["x == 0.1", "y == 0.2", "x + y == 0.3"], ""),
        (["x == 0.1", "y == 0.2", "x + y == 0.30000000000001"], "r0 r1 r2"),
        (["forall i in 0..2: v[i] >= i", "sum(v) / 3 < 1"], "r0 r1"),
        (["on -> u > 5", "not on -> u < 0", "abs(u - 2) <= 1"], "r0 r1 r2"),
        (["x == n / 2 + on", "x in {0, 0.75, 3}"], "r0 r1"),
        (["x == n / 2 + on", "x in {0, 0.75, 2.5}"], ""),
        (["count(v[i] > 0 for i in 0..2) >= 2", "max(v[0], v[1]) <= 0"], "r0 r1"),
        (["all_different(x, y, 1)", "x <= y <= x"], "r0 r1"),
        (["all_different(v)", "v[0] == v[2]"], "r0 r1"),
        (["all_different(v, x)", "sum(v) == 0", "x == 0", "v[0] == -v[1]"], "r0 r1 r2 r3"),
        (["all_different(v, x)", "all(0 <= e <= 0.1 for e in v)"], ""),
        (["x * sqrt(4) == 1", "x > 0.5"], "r0 r1"),
        (["increasing(y, u)", "y <= 1"], ""),
    ],
)
def test_known_conflicts(rules, conflict):
    findings = findings_of(*rules)
    assert [rule.name for rule in findings.conflict] == conflict.split()
    assert findings.satisfiable == (not conflict)


def test_reals_take_part_in_the_other_findings():
    findings = findings_of("x >= 2", "on -> x + y <= 1", "y >= 0", "x + y > 1.5", "n <= y or n < 4")
    assert findings.impossible == {"on": [True]}
    redundant = {rule.name: [by.name for by in rest] for rule, rest in findings.redundant.items()}
    assert redundant == {"r3": ["r0", "r2"], "r4": []}


@pytest.mark.parametrize("odd", ["n % 2", "on * x", "1 / (1 + x * x)", "sin(x)"])
def test_what_was_not_decided_is_not_called_satisfiable(odd):
    program = parse_program(HEADER + f"rule odd: y == {odd}\nrule: y >= 5")
    findings = examine(program, Budget())
    lines = report_lines("a.kr", program, findings, None)
    assert findings.satisfiable is None
    assert lines[0] == "a.kr: 2 rules, no errors"
    assert "not checked" in lines[-1]
    assert "'odd'" in lines[-1]
