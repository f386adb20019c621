"""`NumericLoss` against literal computations."""

import pytest
import torch

import kcompile

HEADER = """
output a, b, v[3]: real
output running: bool
output gear: 1..3
given load: real
given on: bool
"""


def numeric_loss(rule, **options):
    return kcompile.NumericLoss(kcompile.compile_text(f"{HEADER}rule {rule}"), **options)


def tensors(rows=20):
    torch.manual_seed(0)
    shapes = {"a": (), "b": (), "v": (3,), "running": (), "gear": (3,)}
    x = {name: 2 * torch.randn(rows, *it, dtype=torch.float64) for name, it in shapes.items()}
    return x, {"load": torch.randn(rows), "on": torch.rand(rows) < 0.5}


MEANINGS = {
    ": -1 <= a <= 1": lambda a, **_: (-1 - a).relu() + (a - 1).relu(),
    " weight 3: 2 * a - b / 4 == 0.5": lambda a, b, **_: 3 * (2 * a - b / 4 - 0.5).abs(),
    ": not (a > b)": lambda a, b, **_: (a - b).relu(),
    ": a < 0 or a > 1": lambda a, **_: torch.minimum(a.relu(), (1 - a).relu()),
    ": a in {0, 2}": lambda a, **_: torch.minimum(a.abs(), (a - 2).abs()),
    ": running -> a >= 1": lambda a, running, **_: running.sigmoid() * (1 - a).relu(),
    ": a > 1 -> running": lambda a, running, **_: (-running).sigmoid() * (a - 1).relu(),
    ": on and load > 0 -> a <= load": lambda a, on, load, **_: on * (load > 0) * (a - load).relu(),
    ": load > 0 -> running": lambda running, load, **_: (load > 0) * (-running).sigmoid(),
    ": gear == 1 -> a == 0": lambda a, gear, **_: gear.softmax(1)[:, 0] * a.abs(),
    ": a <= gear + running": lambda a, gear, running, **_: (
        a - gear.softmax(1) @ torch.tensor([1.0, 2, 3]).double() - running.sigmoid()
    ).relu(),
    ": sum(v) == 1": lambda v, **_: (v.sum(1) - 1).abs(),
    ": forall i in 1..2: v[i - 1] <= v[i]": lambda v, **_: (-v.diff()).relu().mean(1),
    ": exists i in 0..2: v[i] >= i": lambda v, **_: (torch.arange(3) - v).relu().amin(1),
    ": forall i in 0..2: exists j in 0..i: v[j] >= 3": lambda v, **_: (
        (3 - v).relu().cummin(1).values.mean(1)
    ),
}


@pytest.mark.parametrize("rule", MEANINGS)
def test_violations_and_gradients(rule):
    x, given = tensors()
    leaves = [tensor.requires_grad_() for tensor in x.values()]
    results = numeric_loss(rule, reduction="none")(x, given), MEANINGS[rule](**x, **given)
    torch.testing.assert_close(*results)
    gradients = (torch.autograd.grad(it.sum(), leaves, materialize_grads=True) for it in results)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("forall", ["sum", "max"])
def test_other_quantifiers(forall):
    x, _ = tensors()
    expected = x["v"].relu().sum(1) if forall == "sum" else x["v"].relu().amax(1)
    loss = numeric_loss(" weight 2: forall i in 0..2: v[i] <= 0", forall=forall)
    torch.testing.assert_close(loss.violation(x), expected[:, None])


@pytest.mark.parametrize(("name", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_monotonicity_is_the_mean_over_ordered_pairs(name, sign):
    x, _ = tensors(60)
    y, load = x["a"].requires_grad_(), torch.randint(12, (60,)) + 10**12
    ordered = sign * load[:, None] < sign * load
    pairs = (y[:, None] - y).relu() * ordered
    shares = numeric_loss(f": {name}(a, load)", reduction="none")(x, {"load": load})
    expected = pairs.sum() / ordered.sum()
    torch.testing.assert_close(shares.mean(), expected)
    torch.testing.assert_close(*(torch.autograd.grad(it, y) for it in (shares.mean(), expected)))


def test_only_rows_out_of_order_get_a_share():
    loss = kcompile.NumericLoss(
        kcompile.compile_text("output y: real\ngiven x: real\nrule: increasing(y, x)"),
        reduction="none",
    )
    y = torch.tensor([[1.0], [0], [3], [2], [3], [3]], requires_grad=True)
    shares = loss(y, {"x": [0, 0, 1, 2, 3, 4]})
    shares.sum().backward()
    assert (shares > 0).tolist() == (y.grad[:, 0] != 0).tolist() == [0, 0, 1, 1, 0, 0]
    assert loss(y[:1], {"x": [0]}) == 0
    assert loss(y[:0], {"x": []}).shape == (0,)


def test_monotonicity_over_many_rows():
    rows = 100_000
    loss = kcompile.NumericLoss(
        kcompile.compile_text("output y: real\ngiven x: real\nrule: increasing(y, x)")
    )
    x = torch.arange(rows, dtype=torch.float64)
    assert loss({"y": -x}, {"x": x}).item() == pytest.approx((rows + 1) / 3)


@pytest.mark.parametrize(
    "rule",
    ["a != b", "a == 1 -> running", "count(a > 0, b > 0) <= 1", "on -> increasing(a, load)"],
)
def test_what_has_no_distance_is_refused_by_name(rule):
    with pytest.raises(kcompile.UnsupportedError, match="rule 'odd'"):
        numeric_loss(f"odd: {rule}")


def test_no_rule_is_dropped_silently():
    rules = kcompile.compile_text(f"{HEADER}rule low: a <= 1\nrule moving: on -> running")
    with pytest.raises(kcompile.UnsupportedError, match="'moving'"):
        kcompile.NumericLoss(rules)
    assert kcompile.NumericLoss(rules, partial=True).names == ["low"]
    with pytest.raises(kcompile.UnsupportedError, match="'low'"):
        kcompile.FuzzyLoss(rules)
    assert kcompile.FuzzyLoss(rules, partial=True).names == ["moving"]
    with pytest.raises(kcompile.UnsupportedError, match="FuzzyLoss"):
        kcompile.NumericLoss(kcompile.compile_text(f"{HEADER}rule: running"))


def test_it_compiles_whole():
    loss = numeric_loss(": (running -> a >= 1) and decreasing(b, load)")
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors()), loss(*tensors()))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_real_given_gets_its_gradient(create_graph):
    rules = kcompile.compile_text("output a: real given w[2]: real rule: a + w[1] <= 2 * w[0]")
    w = torch.tensor([[0.5, 0.0], [4.0, 0.0]], requires_grad=True)
    loss = kcompile.NumericLoss(rules, reduction="sum")(torch.full((2, 1), 3.0), {"w": w})
    (gradient,) = torch.autograd.grad(loss, w, create_graph=create_graph)
    assert gradient.tolist() == [[-2, 1], [0, 0]]
