"""`project` against least squares."""

import pytest
import torch

import kcompile

FALL = """
output height[6]: real
rule falls: forall t in 1..4: height[t + 1] - 2 * height[t] + height[t - 1] == -9.8 * 0.1 * 0.1
"""
TABLE = """
domain R
output cell[R, 3]: real
output flag: bool
given row[R], column[3]: real
rule rows: forall r in R: sum(cell[r, :]) == row[r]
rule columns: forall c in 0..2: sum(cell[r, c] for r in R) / 2 == column[c] / 2
"""


def test_free_fall_is_the_least_squares_parabola():
    rules = kcompile.compile_text(FALL)
    x = torch.randn(2, 4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    time = 0.1 * torch.arange(6, dtype=torch.float64)
    lines, drop = torch.stack([time**0, time], 1), -9.8 * time**2 / 2
    expected = (x - drop) @ (lines @ lines.pinverse()) + drop
    torch.testing.assert_close(rules.project(x), expected)
    assert torch.autograd.gradcheck(rules.project, x[0].requires_grad_())
    for dtype in (torch.float32, torch.float64):
        assert rules.satisfied(rules.project(100 * x.to(dtype))).all()
    compiled = torch.compile(rules.project, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected)


@pytest.mark.parametrize("rows", [2, 5])
def test_redundant_equations_with_givens_at_any_size(rows):
    torch.manual_seed(0)
    rules = kcompile.compile_text(TABLE)
    true, cell = torch.randn(2, 7, rows, 3, dtype=torch.float64)
    given = {"row": true.sum(2), "column": true.sum(1)}
    x = {"cell": cell, "flag": torch.randn(7)}
    gap = cell - true
    centred = gap - gap.mean(1, True) - gap.mean(2, True) + gap.mean((1, 2), True)
    moved = rules.project(x, given)
    torch.testing.assert_close(moved["cell"], true + centred)
    assert moved["flag"] is x["flag"]
    with pytest.raises(kcompile.InputError, match="contradict"):
        rules.project(x, {**given, "row": given["row"] + 1})


def test_independent_equations_are_not_one_large_system():
    text = (
        "output a[N], b[N]: real\ngiven total: 1..3\nrule: forall i in 0..N-1: a[i] + b[i] == total"
    )
    rules = kcompile.compile_text("const N = 20000\n" + text)
    moved = rules.project(torch.zeros(40000), {"total": 3})
    torch.testing.assert_close(moved, torch.full((40000,), 1.5))


def test_what_it_cannot_meet_is_named():
    header = "output a, b: real\noutput on: bool\nrule counted: count(a > 0, b > 0) == 1\n"
    with pytest.raises(kcompile.UnsupportedError, match="'counted'"):
        kcompile.compile_text(header).project(torch.zeros(3))
    rules = kcompile.compile_text(
        header + "rule trend: b == 2 and increasing(a, b)\nrule off: not on"
    )
    with pytest.raises(kcompile.UnsupportedError, match=r"'counted'.*'trend'"):
        rules.project(torch.zeros(3))
    assert rules.project(torch.zeros(3), partial=True).tolist() == [0, 2, 0]
    rules = kcompile.compile_text("output a: real\noutput on: bool\nrule: a > 0\nrule off: not on")
    with pytest.raises(kcompile.UnsupportedError, match="'off'"):
        rules.project(torch.zeros(2))
    chain = "output a[3000]: real\nrule: forall i in 1..2999: a[i] == a[i - 1]"
    with pytest.raises(kcompile.LimitError, match="3,000 outputs"):
        kcompile.compile_text(chain).project(torch.zeros(3000))


@pytest.mark.parametrize("large", ["b == 1000000", "a + b == 1000000"])
def test_a_large_equation_hides_no_contradiction(large):
    text = f"output a, b: real\ngiven u: real\nrule: {large}\nrule: a == 0.1\nrule: 3 * a == u"
    rules, x = kcompile.compile_text(text), torch.tensor([1e4, -1e4])
    assert rules.project(x, {"u": torch.tensor(0.3)})[0].item() == pytest.approx(0.1)
    with pytest.raises(kcompile.InputError, match="contradict"):
        rules.project(x, {"u": 0.6})
    assert rules.project(x.to("meta"), {"u": 0.3}).is_meta


@pytest.mark.parametrize(("dtype", "gap"), [(torch.float32, 5e-6), (torch.float64, 1e-10)])
def test_a_contradiction_that_satisfied_would_see_is_refused(dtype, gap):
    rules = kcompile.compile_text("output a: real\ngiven u: real\nrule: a == 1\nrule: a == u")
    with pytest.raises(kcompile.InputError, match="contradict"):
        rules.project(torch.zeros(1, dtype=dtype), {"u": 1 + gap})
