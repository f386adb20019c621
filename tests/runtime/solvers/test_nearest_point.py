"""`project` on inequalities and disjunctions, against an enumeration of faces and branches."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import nnls

import kcompile
from kcompile_runtime.solvers import branching

MIXED = """
output y[3]: real
output on: bool
output mode: {low, high}
given cap, price[3]: real
rule positive: forall i in 0..2: y[i] >= 0
rule budget:   sum(price[i] * y[i] for i in 0..2) <= cap
rule running:  on -> y[0] >= y[1] + 0.25
rule either:   mode == high -> (y[1] >= 0.5 or y[2] == cap / 10)
"""


def nearest_in_polyhedron(x, constraints):
    """The nearest point lies on some face, so it is the nearest valid projection on one."""
    rows = np.array([row for row, _, _ in constraints], float)
    bounds = np.array([bound for _, _, bound in constraints], float)
    equal = np.array([symbol == "==" for _, symbol, _ in constraints])
    points = []
    for count in range(len(x) + 1):
        for face in map(list, itertools.combinations(range(len(rows)), count)):
            y = x - np.linalg.pinv(rows[face]) @ (rows[face] @ x - bounds[face]) if face else x
            excess = rows @ y - bounds
            if (np.where(equal, abs(excess), excess) <= 1e-9).all():
                points.append(y)
    return points


def as_rules(clauses, width):
    def text(row, symbol, bound):
        return " + ".join(f"{a} * y[{at}]" for at, a in enumerate(row)) + f" {symbol} {bound}"

    lines = ["rule: " + " or ".join(text(*each) for each in clause) for clause in clauses]
    return kcompile.compile_text("\n".join([f"output y[{width}]: real", *lines]))


def systems(symbols, most):
    """Small whole coefficients make many of them degenerate, redundant or contradictory."""
    row = st.tuples(*[st.integers(-2, 2)] * 3)
    constraint = st.tuples(row, st.sampled_from(symbols), st.integers(-2, 2))
    return st.lists(st.lists(constraint, min_size=1, max_size=2), min_size=1, max_size=most)


@settings(max_examples=40)
@given(systems(["<=", "<=", "<=", "=="], 5), st.integers(0, 99))
def test_it_is_the_nearest_point_of_the_best_branch(clauses, seed):
    rules, random = as_rules(clauses, 3), np.random.default_rng(seed)
    x, scale = 3 * random.normal(size=3), random.uniform(0.2, 5, 3) ** (seed % 2)
    scaled = [[(row * scale, *rest) for row, *rest in clause] for clause in clauses]
    points = [
        y for way in itertools.product(*scaled) for y in nearest_in_polyhedron(x / scale, way)
    ]
    options = {"scale": scale} if seed % 2 else {}
    if not points:
        with pytest.raises(kcompile.InputError, match="no valid point"):
            rules.project(torch.tensor(x), **options)
        return
    nearest = min(points, key=lambda y: np.linalg.norm(y - x / scale)) * scale
    assert rules.project(torch.tensor(x), **options).numpy() == pytest.approx(nearest, abs=1e-8)


@settings(max_examples=30)
@given(systems(["<=", "<", "==", "!=", ">"], 6))
def test_the_result_is_valid_in_its_own_type_at_any_scale(clauses):
    rules = as_rules(clauses, 3)
    x = torch.randn(5, 20, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x[:, :5] = x[:, :5].round()
    x *= torch.tensor([1e-6, 1e-3, 1, 1e3, 1e6])[:, None, None]
    try:
        rules.project(x[2, -1])
    except kcompile.InputError:
        assert not rules.satisfied(x).any()
        return
    for dtype in (torch.float32, torch.float64):
        assert rules.satisfied(rules.project(x.to(dtype))).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "rule",
    [
        "y[0] >= 16777217",
        "all_different(y[0..3], 1)",
        "0 < y[0] < y[1] < y[2] < 0.001",
        "sum(y) <= 1 and all(y[i] >= 0.001 for i in 0..199)",
        "sum(y[0..19]) <= 0.7 and sum(y[0..19]) >= 0.7",
        "y[0] not in {0, 1} and not (y[1] > 0 xor y[0] > 0) and y[2] in {0.1, 0.3}",
        "abs(y[0] - y[1]) >= 1 and max(y[0..5]) <= 2 and (exists i in 6..9: y[i] > 7)",
    ],
)
def test_awkward_edges_pass_satisfied(rule, dtype):
    rules = kcompile.compile_text(f"output y[200]: real\nrule: {rule}")
    x = torch.randn(40, 200, dtype=dtype, generator=torch.Generator().manual_seed(0))
    x[0], x[1], x[20:] = 0, 1, x[20:] * 1e4
    moved = rules.project(x)
    assert rules.satisfied(moved).all()
    rounding = 4 * torch.finfo(dtype).eps * moved.norm(dim=1) + 1e-30
    assert ((rules.project(moved) - moved).norm(dim=1) <= rounding).all()


def test_guards_read_the_networks_own_choice():
    rules = kcompile.compile_text(MIXED)
    known = {"cap": 10.0, "price": [1.0, 2.0, 1.0]}
    x = torch.tensor([[0, 0.25, 5, 1, 1, 0], [0, 0.25, 5, -1, 0, 1], [0, -3, 2, -1, 0, 1]])
    moved = rules.project(x, known)
    assert moved[:, :3].tolist() == [[0.25, 0, 5], [0, 0.5, 5], [0, 0, 1]]
    assert moved[:, 3:].equal(x[:, 3:])
    chances = torch.cat([x[:, :3], x[:, 3:].sigmoid()], 1)
    assert rules.project(chances, known, inputs="probs")[:, :3].equal(moved[:, :3])


def test_gradients_of_both_orders_reach_outputs_givens_and_scales():
    rules, random = kcompile.compile_text(MIXED), torch.Generator().manual_seed(1)
    x = 2 * torch.randn(4, 6, dtype=torch.float64, generator=random) + 0.5
    cap, price, scale = (1 + torch.rand(n, generator=random).double() for n in (4, 3, 6))

    def project(x, cap, price, scale):
        return rules.project(x, {"cap": 2 * cap, "price": price}, scale=scale)

    arguments = [each.requires_grad_() for each in (x, cap, price, scale)]
    assert torch.autograd.gradcheck(project, arguments)
    assert torch.autograd.gradgradcheck(project, arguments, fast_mode=True)


def test_it_works_under_torchs_transforms():
    rules = kcompile.compile_text("output a, b: real\nrule: a <= b and (b <= 0 or b >= 1)")
    x = torch.tensor([[2.0, 0.5], [-1.0, 0.25]], requires_grad=True)
    expected = torch.tensor([[1.25, 1.25], [-1.0, 0.0]])
    compiled = torch.compile(rules.project, backend="aot_eager", fullgraph=True)
    for project in (rules.project, compiled, torch.vmap(rules.project)):
        torch.testing.assert_close(project(x), expected)
        gradient = torch.autograd.grad(project(x)[:, 0].sum(), x)[0]
        torch.testing.assert_close(gradient, torch.tensor([[0.5, 0.5], [1.0, 0.0]]))
    torch.testing.assert_close(torch.func.jacrev(rules.project)(x[0]), torch.full((2, 2), 0.5))
    assert rules.project(x.to("meta")).is_meta
    assert rules.project(x[:0]).shape == (0, 2)


def test_an_impossible_row_names_itself_and_only_the_rules_in_conflict():
    rules = kcompile.compile_text("""
        output a, b: real
        given cap: real
        rule least: a >= 1
        rule spare: a + b <= 100
        rule order: a < b or b >= 50
        rule most:  b <= cap
    """)
    caps = torch.tensor([[5.0, torch.inf], [1.0, 5.0]])
    message = r"row \[1, 0\] has no valid point: the rules 'least' \S+, 'order' \S+(,| and) 'most'"
    with pytest.raises(kcompile.InputError, match=message):
        rules.project(torch.zeros(2, 2, 2), {"cap": caps})
    with pytest.raises(kcompile.InputError, match=r"'most'.*NaN"):
        rules.project(torch.zeros(2), {"cap": torch.nan})
    with pytest.raises(kcompile.InputError, match="row 1 holds NaN"):
        rules.project(torch.tensor([[0, 0], [0, torch.nan]]), {"cap": 5})
    for scale in (0.0, [1.0, 1.0, 1.0], {"c": 1.0}):
        with pytest.raises(kcompile.InputError, match="scale"):
            rules.project(torch.zeros(2), {"cap": 5}, scale=scale)


def test_past_the_limit_on_branches_it_is_still_valid(monkeypatch):
    text = "output y[6]: real\nrule: forall i in 0..5, j in 0..i-1: abs(y[i] - y[j]) >= 1"
    rules, x = kcompile.compile_text(text), torch.linspace(0, 1, 6, dtype=torch.float64)
    torch.testing.assert_close(rules.project(x), torch.arange(6.0).double() - 2)
    monkeypatch.setattr(branching, "BRANCHES_FOR_NEAREST", 1)
    with pytest.warns(UserWarning, match="may not be the nearest"):
        assert rules.satisfied(rules.project(x))


def test_a_guard_does_not_link_what_it_guards_at_any_size():
    text = "domain N\noutput y[N]: real\ngiven on: bool\nrule: on -> all(0 <= y[i] <= 1 for i in N)"
    rules = kcompile.compile_text(text)
    for size in (3, 5000):
        y = torch.randn(2, size)
        moved = rules.project({"y": y}, {"on": [True, False]})["y"]
        torch.testing.assert_close(moved, torch.stack([y[0].clamp(0, 1), y[1]]))


def test_a_short_row_skips_the_instances_that_it_lacks():
    rules = kcompile.compile_text("""
        domain T
        output y[T]: real
        given rise[T]: real
        rule: forall t in 0..len(T) - 2: y[t + 1] >= y[t] + rise[t + 1] / len(T)
        rule: y[2] <= 0
    """)
    for size, expected in [(1, [0]), (2, [-1.5, 1.5]), (3, [-4, -2, 0])]:
        given = {"rise": torch.full((size,), 6.0)}
        for query in (rules.project, rules.predict):
            assert query({"y": torch.zeros(size)}, given)["y"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(12))
def test_many_constraints_that_leave_a_single_point_are_met(seed):
    random = np.random.default_rng(seed)
    rows, point = random.integers(-999, 999, (24, 4)), random.integers(-2, 3, 4)
    symbols = ["=="] + ["<="] * 23
    clauses = [
        [(row / 1000, *rest)] for row, *rest in zip(rows, symbols, rows @ point / 1000, strict=True)
    ]
    rules = as_rules(clauses, 4)
    x = torch.tensor(random.normal(size=(40, 4)) * np.logspace(-3, 6, 40)[:, None])
    for dtype in (torch.float32, torch.float64):
        assert rules.satisfied(rules.project(x.to(dtype))).all()


def test_a_gap_that_float32_cannot_hold_says_so():
    rules = kcompile.compile_text("output y: real\nrule: 1 < y < 1.0000001")
    assert rules.satisfied(rules.project(torch.zeros(1).double()))
    with pytest.raises(kcompile.InputError, match="float32"):
        rules.project(torch.zeros(1))


@pytest.mark.parametrize("seed", range(3))
def test_long_constraints_among_short_ones_meet_the_optimality_conditions(seed):
    random, width = np.random.default_rng(seed), 30
    pairs = [random.choice(width, 2, replace=False) for _ in range(25)]
    short = [np.eye(width)[a] - 3 * np.eye(width)[b] for a, b in pairs]
    long = random.choice([-1.0, 1.0, 2.0], (3, width))
    rows = np.array([long[0], -long[0], *short[:9], *long[1:], *short[9:]])
    rules = as_rules([[(row, "<=", 0)] for row in rows], width)
    x = torch.tensor(random.normal(size=(6, width)), requires_grad=True)
    for point, moved in zip(x.detach().numpy(), rules.project(x).detach().numpy(), strict=True):
        # A point is its projection on a cone plus its projection on the polar cone.
        assert point - moved == pytest.approx(rows.T @ nnls(rows.T, point)[0], abs=1e-9)
    assert torch.autograd.gradcheck(rules.project, x, fast_mode=True)


def test_equations_alone_hold_in_float32_far_from_the_start():
    rules = kcompile.compile_text("output a, b: real\nrule: a + 3 * b == 0\nrule: a == 0.7 * b")
    x = 1e6 * torch.randn(50, 2, generator=torch.Generator().manual_seed(0))
    assert rules.satisfied(rules.project(x)).all()


@pytest.mark.parametrize("scale", [[1e-20, 1], [1e-200, 1e-200], [1e200, 1]])
def test_an_extreme_scale_is_not_blamed_on_the_rules(scale):
    rules = kcompile.compile_text("output a, b: real\nrule: a >= b + 1\nrule: b >= 0")
    with pytest.raises(kcompile.InputError, match="scale is too extreme"):
        rules.project(torch.zeros(2), scale=torch.tensor(scale, dtype=torch.float64))


@pytest.mark.parametrize(
    "comparison",
    ["y[0] >= log(c)", "y[0] / c > 1", "sum(y[i] * sqrt(c - 1 + i) for i in 0..1) > 1"],
)
def test_a_negated_comparison_holds_where_it_is_undefined(comparison):
    rules = kcompile.compile_text(f"output y[2]: real\ngiven c: real\nrule: not ({comparison})")
    known = {"c": torch.tensor([0.0, 2.0], requires_grad=True)}
    x = torch.full((2, 2), 5.0)
    moved = rules.project(x, known)
    assert rules.satisfied(x, known).tolist() == (moved == x).all(1).tolist() == [True, False]
    assert rules.satisfied(moved, known).all()
    assert torch.autograd.grad(moved.sum(), known["c"])[0].isfinite().all()
