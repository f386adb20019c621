"""`FuzzyLoss` as users meet it. Random formulas are in tests/runtime/direct."""

import copy
import pickle
from unittest.mock import patch

import pytest
import torch

import kcompile
from kcompile_runtime.direct.rule_evaluator import Evaluator

SIMPLE = """
output a, b, c: bool
rule first: not a or (b and c)
rule second weight 2: a -> b
"""
SMOKERS = """
domain P
output smokes[P]: bool
given friends[P, P]: bool
rule: forall x in P, y in P: friends[x, y] and smokes[x] -> smokes[y]
"""


def fuzzy(text, *arguments, **options):
    return kcompile.FuzzyLoss(kcompile.compile_text(text, circuit=False), *arguments, **options)


@pytest.fixture(params=["fused", "layered"])
def each_path(request):
    torch.manual_seed(0)
    fuses = Evaluator.can_fuse if request.param == "fused" else lambda *_: False
    with patch.object(Evaluator, "can_fuse", fuses):
        yield


@pytest.mark.parametrize(
    ("tnorm", "truths"),
    [("product", [0.2 + 0.8 * 0.3, 0.75]), ("godel", [0.5, 0.6]), ("lukasiewicz", [0.3, 0.8])],
)
def test_the_table(tnorm, truths, each_path):
    x, truths = torch.tensor([0.8, 0.6, 0.5]), torch.tensor(truths)
    loss = fuzzy(SIMPLE, tnorm, inputs="probs")
    torch.testing.assert_close(loss.truth(x), truths)
    torch.testing.assert_close(loss(x), (1 - truths) @ torch.tensor([1.0, 2]))
    logarithmic = fuzzy(SIMPLE, tnorm, inputs="log_probs", penalty="log")
    torch.testing.assert_close(logarithmic(x.log()), -truths.log() @ torch.tensor([1.0, 2]))


def test_godels_residual_passes_a_gradient_to_the_conclusion(each_path):
    x = torch.tensor([[0.8, 0.6], [0.6, 0.8]], requires_grad=True)
    fuzzy("output a, b: bool\nrule: a -> b", "godel", inputs="probs", reduction="sum")(x).backward()
    assert x.grad.tolist() == [[0, -1], [0, 0]]


@pytest.mark.parametrize("tnorm", ["product", "godel", "lukasiewicz"])
@pytest.mark.parametrize("implication", ["residual", "material"])
def test_truths_equal_ltntorch(tnorm, implication):
    ltn = pytest.importorskip("ltn")
    ops = ltn.fuzzy_ops
    both, residual, material = {
        "product": (ops.AndProd(False), ops.ImpliesGoguen(False), ops.ImpliesReichenbach(False)),
        "godel": (ops.AndMin(), ops.ImpliesGodel(), ops.ImpliesKleeneDienes()),
        "lukasiewicz": (ops.AndLuk(), ops.ImpliesLuk(), ops.ImpliesLuk()),
    }[tnorm]
    torch.manual_seed(0)
    smokes, friends = torch.rand(7), torch.rand(7, 7)
    x, y = (ltn.Variable(name, torch.arange(7)) for name in "xy")
    smoker = ltn.Predicate(func=lambda i: smokes[i[:, 0]])
    friend = ltn.Predicate(func=lambda i, j: friends[i[:, 0], j[:, 0]])
    implies = ltn.Connective(residual if implication == "residual" else material)
    body = implies(ltn.Connective(both)(friend(x, y), smoker(x)), smoker(y))
    forall = ltn.Quantifier(ops.AggregPMeanError(3, stable=False), "f")
    exists = ltn.Quantifier(ops.AggregPMean(3, stable=False), "e")
    expected = torch.stack([forall([x, y], body).value, forall(x, exists(y, body)).value])
    text = SMOKERS.replace("given", "output")
    text += "rule: forall x in P: exists y in P: friends[x, y] and smokes[x] -> smokes[y]"
    options = {"forall": "pmean", "exists": "pmean", "p": 3, "inputs": "probs"}
    loss = fuzzy(text, tnorm, implication=implication, **options)
    torch.testing.assert_close(loss.truth({"smokes": smokes, "friends": friends}), expected)


@pytest.mark.parametrize("batch", [(), (3,), (2, 20)])
def test_unsized_domains_take_any_size(batch, each_path):
    loss = fuzzy(SMOKERS, reduction="none")
    for people in (1, 300 if not batch else 9, 4):
        logits = torch.randn(*batch, people, requires_grad=True)
        friends, chance = torch.rand(people, people) < 0.3, logits.sigmoid()
        expected = (friends * (1 - chance[..., None, :] / chance[..., None]).relu()).mean((-1, -2))
        actual = loss({"smokes": logits}, {"friends": friends})
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(it.sum(), logits) for it in (actual, expected))
        )
    assert not loss({"smokes": torch.zeros(*batch, 0)}, {"friends": torch.zeros(0, 0)}).any()


OFF_DIAGONAL = ~torch.eye(40, dtype=torch.bool)
NESTED = {
    "forall x in P, y in P where x != y: f[x, y] or f[y, x]": lambda f: (1 - (1 - f) * (1 - f.T))[
        OFF_DIAGONAL
    ].mean(),
    "forall x in P: exists y in P where x != y: f[x, y]": lambda f: (
        (f * OFF_DIAGONAL).amax(1).mean()
    ),
    "exists x in P, y in P where y > 0: f[x, y - 1]": lambda f: f[:, :-1].max(),
    "forall x in P, y in P, z in P: not (f[x, y] and f[y, z])": lambda f: 1 - (f @ f).mean() / 40,
    "forall x in P: exactly_one(f[x, y] for y in P where y != x)": lambda f: (
        (1 - f * OFF_DIAGONAL).prod(1) * (f * OFF_DIAGONAL / (1 - f)).sum(1)
    ).mean(),
}


@pytest.mark.parametrize("rule", NESTED)
def test_large_grids_with_masks(rule, each_path):
    f = (torch.rand(40, 40, dtype=torch.float64) / 10).requires_grad_()
    loss = fuzzy(f"domain P\noutput f[P, P]: bool\nrule: {rule}", inputs="probs")
    results = loss.truth({"f": f})[0], NESTED[rule](f)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(it, f) for it in results))


@pytest.mark.parametrize(
    ("binders", "size"),
    [("x in P", 500_000), ("x in P, y in P", 700), ("x in P, y in P where y < x", 700)],
)
def test_long_sums_do_not_drift(binders, size, each_path):
    loss = fuzzy(f"domain P\noutput v[P]: bool\nrule: forall {binders}: v[x]", inputs="probs")
    value = loss({"v": torch.full((2, size), 0.9)})
    torch.testing.assert_close(value, torch.tensor(0.1), rtol=5e-5, atol=0)


@pytest.mark.parametrize("size", [20.0, 100.0, 1000.0])
def test_the_log_penalty_keeps_a_gradient_on_confident_mistakes(size):
    loss = fuzzy("output a, b: bool\nrule: a -> b", implication="material", penalty="log")
    x = torch.tensor([size, -size], requires_grad=True)
    value = loss(x)
    value.backward()
    torch.testing.assert_close(value, size - torch.tensor(2.0).log())
    torch.testing.assert_close(x.grad, torch.tensor([0.5, -0.5]))


def test_a_false_rule_has_an_infinite_log_penalty_and_no_gradient():
    x = torch.tensor([[1.0, 0, 0.5], [0.5, 0.25, 0.5]], requires_grad=True)
    options = {"inputs": "probs", "penalty": "log", "reduction": "none"}
    losses = fuzzy(SIMPLE, **options)(x)
    losses.sum().backward()
    assert losses[0] == torch.inf and not x.grad[0].any() and x.grad[1].all()
    assert fuzzy(SIMPLE, zero_infinity=True, **options)(x).tolist() == [0, losses[1]]


@pytest.mark.parametrize("p", [2, 2.5, 30])
def test_gradients_are_finite_at_the_extremes(p, each_path):
    text = "output v[2]: bool\nrule: forall i in 0..1: v[i] -> exists j in 0..1: not v[j]"
    sizes = torch.tensor([-torch.inf, -200, -88, -69, 0, 69, 88, 200, torch.inf])
    x = torch.cartesian_prod(sizes, sizes).requires_grad_()
    for penalty in ("linear", "log"):
        loss = fuzzy(text, forall="pmean", exists="pmean", p=p, penalty=penalty, zero_infinity=True)
        assert torch.autograd.grad(loss(x), x)[0].isfinite().all()


@pytest.mark.parametrize("tnorm", ["product", "godel", "lukasiewicz"])
def test_nan_is_not_hidden(tnorm, each_path):
    assert fuzzy(SIMPLE, tnorm).truth(torch.tensor([torch.nan, 0, 0])).isnan().all()


def test_second_derivatives_and_functorch():
    loss, x = fuzzy(SIMPLE, implication="material"), torch.randn(2, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(loss, x.requires_grad_())
    torch.testing.assert_close(torch.func.grad(loss)(x), torch.autograd.grad(loss(x), x)[0])


def test_it_is_an_ordinary_module(each_path):
    loss, x = fuzzy(SIMPLE), torch.randn(300, 3).bfloat16()
    with torch.inference_mode():
        expected = loss(x.float()).clone()
    for twin in (copy.deepcopy(loss).half(), pickle.loads(pickle.dumps(loss))):
        torch.testing.assert_close(twin(x), expected)
    with torch.autocast("cpu"):
        value = loss(x.requires_grad_())
    value.backward()
    torch.testing.assert_close(value, expected)
    assert loss(torch.zeros(0, 3)) == 0


def test_a_second_derivative_counts_each_form_of_an_output_once():
    loss = fuzzy("output a, b: bool\nrule: a xor b", inputs="probs")
    x = torch.rand(2, 2, dtype=torch.float64, requires_grad=True)
    found = (torch.autograd.grad(loss(x), x, create_graph=again) for again in (True, False))
    torch.testing.assert_close(*found)


def test_many_tiles_of_rows():
    x = torch.randn(20_001, 3, dtype=torch.float64, requires_grad=True)
    a, b, c = x.sigmoid().unbind(1)
    results = fuzzy(SIMPLE).truth(x), torch.stack([1 - a + a * b * c, (b / a).clamp_max(1)], 1)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(it.sum(), x) for it in results))


def test_it_follows_the_device():
    loss = fuzzy(SIMPLE, penalty="log").to("meta")
    assert loss(torch.zeros(4, 3, device="meta")).device.type == "meta"


def test_it_compiles_whole():
    loss = fuzzy(SMOKERS)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for people in (4, 6):
        arguments = (
            {"smokes": torch.randn(2, people)},
            {"friends": torch.rand(people, people) < 0.5},
        )
        torch.testing.assert_close(compiled(*arguments), loss(*arguments))


def test_exporting_leaves_it_usable(each_path):
    loss, x = fuzzy(SIMPLE), torch.randn(4, 3)
    torch.testing.assert_close(torch.export.export(loss, (x,)).module()(x), loss(x))


def test_the_deepest_rule():
    body = "a"
    for _ in range(190):
        body = f"(b <-> {body})"
    loss = fuzzy(f"output a, b: bool\nrule: {body}", inputs="probs")
    x = torch.tensor([[1.0, 0], [0, 0]])
    assert copy.deepcopy(loss).truth(x).tolist() == [[1], [0]]
    assert loss.rules.satisfied(x).tolist() == [True, False]


def test_too_many_instances_are_refused_at_once():
    loss = fuzzy(
        "domain P\noutput v[P]: bool\nrule big: forall x in P, y in P, z in P: v[x] or v[z]"
    )
    with pytest.raises(kcompile.LimitError, match="rule 'big'"):
        loss({"v": torch.zeros(5000)})


def test_learned_weights_are_used_but_not_driven_down():
    loss, x = fuzzy(SIMPLE), torch.tensor([2.0, 0, 0], requires_grad=True)
    loss.rules.learn_weights().weights.data.fill_(5)
    value = loss(x)
    value.backward()
    torch.testing.assert_close(value, (1 - loss.truth(x)) @ torch.tensor([1.0, 5]))
    assert loss.rules.weights.grad is None


def test_what_has_no_fuzzy_meaning_is_refused_by_name():
    text = SIMPLE + "hidden h: bool\nrule secret: h -> a"
    with pytest.raises(kcompile.UnsupportedError, match=r"(?s)'secret'.*SemanticLoss"):
        fuzzy(text)
    assert fuzzy(text, partial=True).names == ["first", "second"]


def test_bad_input():
    with pytest.raises(kcompile.InputError, match="did you mean 'godel'"):
        fuzzy(SIMPLE, "goedel")
    with pytest.raises(kcompile.InputError, match="at least 1"):
        fuzzy(SIMPLE, p=0.5)
    with pytest.raises(kcompile.InputError, match="probs"):
        fuzzy(SIMPLE, inputs="probs")(torch.full((3,), 2.0))
    with pytest.raises(kcompile.InputError, match=r"\[\.\.\., 3, 3\]"):
        fuzzy(SMOKERS)({"smokes": torch.zeros(3)}, {"friends": torch.zeros(4, 4)})
    with pytest.raises(kcompile.InputError, match="0 or 1"):
        fuzzy(SMOKERS)({"smokes": torch.zeros(3)}, {"friends": torch.full((3, 3), 0.5)})
    with pytest.raises(kcompile.InputError, match="missing given"):
        fuzzy(SMOKERS)({"smokes": torch.zeros(3)})


@pytest.mark.parametrize("penalty", ["linear", "log"])
def test_backward_works_when_no_rule_reads_an_output(penalty, each_path):
    smokes = torch.zeros(2, 0, requires_grad=True)
    fuzzy(SMOKERS, penalty=penalty)({"smokes": smokes}, {"friends": torch.zeros(0, 0)}).backward()
    x = torch.tensor([torch.inf], requires_grad=True)
    value = fuzzy("output a: bool\ngiven g: bool\nrule: g", penalty=penalty)(x, {"g": 1})
    value.backward()
    assert smokes.grad.shape == (2, 0) and value == 0 and x.grad == 0


@pytest.mark.parametrize("inputs", ["probs", "log_probs", "logits"])
def test_a_choice_with_every_value_ruled_out_is_even(inputs):
    x = torch.zeros(4) if inputs == "probs" else torch.full((4,), -torch.inf)
    assert fuzzy("output c: 1..4\nrule: c == 1", inputs=inputs)(x) == 0.75


@pytest.mark.parametrize("other_row", [[0.5, 0.5], [0.0, 0.0], [1e-250, 0.0]])
def test_the_log_penalty_has_a_gradient_at_probability_zero_whatever_the_batch(other_row):
    rules = kcompile.compile_text("output a, b: bool rule: a or b")
    loss = kcompile.FuzzyLoss(rules, penalty="log", inputs="probs", reduction="none")
    p = torch.tensor([[0.0, 0.5], other_row], dtype=torch.float64, requires_grad=True)

    def first(p):
        return loss(p)[0]

    compiled = torch.compile(first, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(it(p), p)[0] for it in (first, compiled)]
    # -log(a + b - ab) has the gradient -(1 - b, 1 - a) / (a + b - ab).
    for gradient in (*gradients, torch.func.grad(first)(p)):
        assert gradient.flatten().tolist() == pytest.approx([-1, -2, 0, 0])


@pytest.mark.parametrize("mean", ["mean", "pmean"])
@pytest.mark.parametrize("counted", ["(min(x) > x[0])", "(min(x) >= x[0])", "all(x)", "any(x)"])
def test_a_formula_used_as_a_number_is_0_or_1_on_certain_predictions(counted, mean):
    rules = kcompile.compile_text(f"output x[3], y: bool\nrule: {counted} + y == 1")
    rows = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    loss = kcompile.FuzzyLoss(rules, forall=mean, exists=mean, reduction="none", inputs="probs")
    torch.testing.assert_close(loss(rows), 1 - rules.satisfied(rows).float())


@pytest.mark.parametrize("penalty", ["linear", "log"])
def test_large_grids_of_choices_on_any_number_of_threads(penalty, each_path):
    text = "output c[3, 30000]: 0..2\nrule: forall i in 0..2, j in 1..29999: c[i, j] == c[i, j - 1]"
    loss, x = fuzzy(text, penalty=penalty, reduction="none"), 3 * torch.randn(3, 3, 30000, 3)
    x = x.double().requires_grad_()
    chances = x.softmax(-1)
    truth = (chances[:, :, 1:] * chances[:, :, :-1]).sum(-1).mean((1, 2))
    expected, upstream = 1 - truth if penalty == "linear" else -truth.log(), torch.randn(3).double()
    with patch.object(torch, "get_num_threads", lambda: 3):
        found = loss({"c": x})
        gradients = [torch.autograd.grad(each, x, upstream * 1e5) for each in (found, expected)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)
