"""Explanations and broken instances, against enumeration."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import kcompile
from tests.oracle import rule_files
from tests.runtime.truth import KERNELS, Truth, rules_on

POLICY = """
fact requires(Label, Label) from "policy.csv" columns (label, needs)
output label[Label]: bool
rule needs: forall (a, b) in requires: label[a] -> label[b]
"""


@pytest.fixture
def policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = "label,needs\nrefund,billing\n\nrefund,billing\nbilling,account\n"
    (tmp_path / "policy.csv").write_text(table)
    (tmp_path / "policy.kr").write_text(POLICY)
    kcompile.compile("policy.kr").save("policy.pt")
    return kcompile.load("policy.pt")


def test_it_speaks_in_the_tables_terms(policy):
    explanation = policy.explain(torch.tensor([-1.0, -1.0, 5.0]))
    assert list(map(str, explanation)) == [
        "account is set because billing requires account (policy.csv:5)",
        "billing is set because refund requires billing (policy.csv:2)",
    ]
    assert repr(explanation).splitlines()[::2] == [
        "output          model  answer  rule   because                   where",
        "label[billing]  0      1       needs  refund requires billing   policy.csv:2",
    ]
    assert repr(policy.explain(torch.ones(1, 3))) == "the rules changed nothing"
    with pytest.raises(kcompile.InputError, match="one row"):
        policy.explain(torch.ones(2, 3))


def test_a_report_shows_the_instance_its_values_and_its_line(policy):
    y = torch.tensor([[[1, 1, 1], [0, 0, 1]]])
    report = policy.report(y)
    y.zero_()
    line = (
        "needs: refund requires billing (policy.csv:2), but label[refund] = 1, label[billing] = 0"
    )
    assert [str(instance) for instance in report.instances((0, -1))] == [line]
    assert report.instances((0, 0)) == []
    assert repr(report).endswith(f"row [0, 1] breaks {line}")
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)
    with pytest.raises(kcompile.InputError, match="no row 1"):
        report.instances(1)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (
            "forall a, b in L where e(a, b): x[a] -> x[b]",
            "p e q (<text>:6), but x[p] = 1, x[q] = 0",
        ),
        ("forall (a, c) in cost: x[a] -> c <= u", "cost(p, 2.5) (<text>:6), but x[p] = 1, u = 0.1"),
        ("forall a in L: x[a]", "forall a in L: x[a], for a = q (<text>:6), but x[q] = 0"),
        ("all(x)", "all(x) (<text>:6), but x[q] = 0"),
        ("count(x) == 2", "count(x) == 2 (<text>:6), but x[p] = 1, x[q] = 0"),
    ],
)
def test_ways_to_write_a_rule(rule, expected):
    text = "domain L = {p, q}\nfact e(L, L) = {(p, q)}\nfact cost(L, real) = {(p, 2.5)}\n"
    rules = kcompile.compile_text(text + f"output x[L]: bool\ngiven u: real\nrule r: {rule}")
    report = rules.report(torch.tensor([1, 0]), {"u": torch.tensor(0.1)})
    assert list(map(str, report.instances())) == [f"r: {expected}"]


def test_hidden_variables_beside_a_comparison_of_givens():
    text = "output ok: bool\ngiven u: real\ngiven k: 3..5\nhidden h: bool\n"
    rules = kcompile.compile_text(text + "rule a: ok -> h\nrule b: u < k -> not h")
    (change,) = rules.explain(torch.tensor([3.0]), {"u": 3.5, "k": 4})
    assert [reason.values for reason in change.reasons] == [{"ok": 1}, {"u": 3.5, "k": 4}]


def test_a_real_that_was_moved():
    rules = kcompile.compile_text("output u: real\nrule cap: u <= 2")
    assert str(*rules.explain(torch.tensor([3.5]))) == "u is 2.0 because u <= 2 (<text>:2)"


def test_users_text_stays_text():
    rules = kcompile.compile_text('output "<b>\x1b": bool\nrule: "<b>\x1b"')
    for shown in rules.explain(torch.tensor([-1.0])), rules.report(torch.tensor([0])):
        assert "<b>" not in shown._repr_html_() and "\x1b" not in repr(shown)


@pytest.mark.parametrize("kernel", KERNELS[::2])
@settings(max_examples=40)
@given(rule_files())
def test_on_random_rule_files(kernel, case):
    truth, rules = Truth(case, rows=3), rules_on(kernel, case.text)
    by_name, shown = {rule.name: rule for rule in case.rules}, len(case.sizes)
    names = [name for output in rules.layout.outputs for name in output.element_names()]
    for row, x in enumerate(truth.logits()):
        given = {name: values[row] for name, values in truth.given().items()}
        parts = x.split(truth.widths)
        own = [int(p > 0 if b else p.argmax()) for p, b in zip(parts, truth.is_bool, strict=True)]
        best = rules.predict(x.to(kernel[1]), given).cpu()
        is_best = (truth.flat_models == best).all(1) & (truth.prior[row] > -np.inf)
        answer = case.models[is_best.numpy()][0]
        explanation = rules.explain(x.to(kernel[1]), given)
        changed = [at for at, value in enumerate(own) if value != answer[at]]
        assert [change.output for change in explanation] == [names[at] for at in changed]
        for at, change in zip(changed, explanation, strict=True):
            trial = np.where(np.arange(shown) == at, own[at], answer)
            completions = (case.assignments[:, :shown] == trial).all(1)
            cited = {reason.rule for reason in change.reasons}
            broken = {name: by_name[name].violations[completions] > 0 for name in cited}
            assert cited and change.is_soft == (case.models == trial).all(1).any()
            assert np.any(list(broken.values()), 0).all()
            # A report names as many instances as the row breaks.
            report = rules.report(truth.one_hot(torch.tensor(trial)[None])[0].long(), given)
            for rule in case.rules:
                if rule.weight is not None:
                    listed = [each for each in report.instances() if each.rule == rule.name]
                    assert len(listed) == rule.violations[completions][0]


@pytest.mark.parametrize("seed", range(12))
def test_instances_are_sufficient_and_minimal(seed, tmp_path):
    """Each line of a table is one clause, so the lines that are cited can be checked alone."""
    rng, lines = random.Random(seed), {}
    kinds = {
        "implies": ("x[a] -> x[b]", lambda x, h, a, b: x[b] or not x[a]),
        "enters": ("x[a] -> h[b]", lambda x, h, a, b: h[b] or not x[a]),
        "passes": ("h[a] -> h[b]", lambda x, h, a, b: h[b] or not h[a]),
        "bars": ("h[a] -> not x[b]", lambda x, h, a, b: not (h[a] and x[b])),
        "likes": ("x[a] <-> x[b]", lambda x, h, a, b: x[a] == x[b]),
    }
    text, weight = "domain N = 0..4\noutput x[N]: bool\nhidden h[N]: bool\n", 0.7
    for name, (formula, holds) in kinds.items():
        pairs = rng.sample(list(itertools.permutations(range(5), 2)), 7 if name == "likes" else 3)
        (tmp_path / f"{name}.csv").write_text("".join(f"{a},{b}\n" for a, b in pairs))
        lines |= {f"{name}.csv:{at}": (holds, *pair) for at, pair in enumerate(pairs, 1)}
        text += f'fact {name}(N, N) from "{name}.csv" without header\n'
        text += f"rule {name}_{f' weight {weight}' * (name == 'likes')}: "
        text += f"forall (a, b) in {name}: {formula}\n"
    rules = kcompile.compile_text(text, folder=tmp_path)

    def can_hold(cited, x):
        return any(
            all(lines[line][0](x, h, *lines[line][1:]) for line in cited)
            for h in itertools.product([0, 1], repeat=5)
        )

    explained = 0
    for x in 1 + 2 * torch.randn(8, 5, generator=torch.Generator().manual_seed(seed)):
        answer = rules.predict(x).long().tolist()
        for change in rules.explain(x):
            at, explained = int(change.output[2]), explained + 1
            trial = [1 - value if k == at else value for k, value in enumerate(answer)]
            cited = [reason.where[0] for reason in change.reasons]
            if change.is_soft:
                soft = [line for line in lines if line.startswith("likes")]
                mended = sum(can_hold([line], trial) > can_hold([line], answer) for line in soft)
                assert all(can_hold([line], trial) < can_hold([line], answer) for line in cited)
                assert 0 <= weight * (len(cited) - mended) - abs(x[at]) < weight
            else:
                assert not can_hold(cited, trial)
                assert all(can_hold(set(cited) - {line}, trial) for line in cited)
    assert explained


def test_sequences_and_factors():
    text = "domain T\noutput on[T]: bool\nrule up: forall t in 1..len(T) - 1: on[t - 1] -> on[t]"
    (change,) = kcompile.compile_text(text).explain(torch.tensor([-3.0, 3.0, -1.0]))
    assert str(change).startswith("on[2] is set because forall") and ", for t = 2" in str(change)
    with pytest.raises(kcompile.UnsupportedError, match="factor"):
        kcompile.compile_text("output a: bool\nfactor f[bool]: a").explain(torch.ones(1))
