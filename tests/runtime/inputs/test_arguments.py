"""The forms that tensors may take, and the errors for those that they may not."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kcompile

TEXT = """
output on[2]: bool
output size: {small, large}
output level[2]: 3..5
given floor: {10, 4, 5}
rule lit:   on[0] or on[1]
rule high:  floor != 10 -> level[0] >= floor
rule large: size == large -> level[1] == 5
"""


@pytest.fixture(scope="module")
def rules():
    return kcompile.compile_text(TEXT)


def as_dict(x):
    return {"on": x[..., :2], "size": x[..., 2:4], "level": x[..., 4:].unflatten(-1, (2, 3))}


def test_columns_follow_the_declarations(rules):
    assert rules.columns[:5] == ["on[0]", "on[1]", "size=small", "size=large", "level[0]=3"]
    assert len(rules.columns) == 10


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_dicts_and_batch_shapes_agree_with_flat_rows(rules, shape):
    torch.manual_seed(0)
    x, given = torch.randn(*shape, 10), {"floor": 5}
    rows = torch.stack([rules.log_prob(row, given) for row in x.reshape(-1, 10)])
    assert_close(rules.log_prob(as_dict(x), given), rows.reshape(shape))
    assert_close(rules.marginals(as_dict(x), given), as_dict(rules.marginals(x, given)))
    flat, named = rules.predict(x, given), rules.predict(as_dict(x), given)
    assert_close(named["on"], flat[..., :2].long())
    assert_close(named["size"], flat[..., 2:4].argmax(-1))
    assert_close(named["level"], as_dict(flat)["level"].argmax(-1) + 3)
    assert rules.sample(as_dict(x), 7, given)["level"].shape == (7, *shape, 2)
    likelihood = kcompile.ConstrainedNLLLoss(rules, "none")
    assert_close(likelihood(as_dict(x), named, given), likelihood(x, flat, given))


def test_strided_and_negated_views(rules):
    torch.manual_seed(0)
    x, given = torch.randn(20, 40).T[::2, ::2], {"floor": 4}
    assert_close(rules.log_prob(x, given), rules.log_prob(x.clone().contiguous(), given))
    plain = kcompile.compile_text("output a: bool\nrule: a")
    lazily_negated = torch.tensor([2j]).conj().imag
    assert_close(plain.log_prob(lazily_negated), plain.log_prob(torch.tensor([-2.0])))


def test_samples_follow_the_generator(rules):
    def draw(seed):
        return rules.sample(torch.zeros(10), 50, {"floor": 4}, torch.Generator().manual_seed(seed))

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


@pytest.mark.parametrize(
    ("x", "given", "message"),
    [
        (torch.zeros(3, 11), {"floor": 4}, r"shape \[\.\.\., 10\], not \[3, 11\]"),
        (torch.zeros(()), {"floor": 4}, r"shape \[\.\.\., 10\]"),
        (torch.zeros(10).long(), {"floor": 4}, "floating point"),
        ([0.0] * 10, {"floor": 4}, "a tensor or a dict"),
        (torch.zeros(10), None, "missing given 'floor'"),
        (torch.zeros(10), {"flor": 4}, "did you mean 'floor'"),
        (torch.zeros(2, 10), {"floor": [4, 6]}, r"one of 10, 4, 5, but has 6 at index \[1\]"),
        (torch.zeros(10), {"floor": 4.5}, "but has 4.5"),
        (torch.zeros(10), {"floor": "four"}, "numbers"),
        (torch.zeros(2, 10), {"floor": [[4], [4]]}, r"batch shape \[2, 1\]"),
        (torch.zeros(10), [4], "dict"),
        ({"on": torch.zeros(2)}, {"floor": 4}, "missing output 'size', 'level'"),
        (as_dict(torch.zeros(10)) | {"on": torch.zeros(3)}, {"floor": 4}, r"\[\.\.\., 2\]"),
        (as_dict(torch.zeros(10)) | {"size": torch.zeros(4, 2)}, {"floor": 4}, "batch shape"),
    ],
)
def test_wrong_arguments_say_what_was_expected(rules, x, given, message):
    with pytest.raises(kcompile.InputError, match=message):
        kcompile.SemanticLoss(rules)(x, given)


@pytest.mark.parametrize(("inputs", "value"), [("probs", 1.5), ("probs", -1), ("log_probs", 1)])
def test_logits_passed_as_probabilities_are_refused(rules, inputs, value):
    with pytest.raises(kcompile.InputError, match="must lie in"):
        rules.log_prob(torch.full((10,), float(value)), {"floor": 4}, inputs=inputs)


def test_wrong_options(rules):
    with pytest.raises(kcompile.InputError, match="did you mean 'mean'"):
        kcompile.SemanticLoss(rules, reduction="means")
    with pytest.raises(kcompile.InputError, match="'logits', 'probs', 'log_probs'"):
        rules.log_prob(torch.zeros(10), {"floor": 4}, inputs="odds")
    with pytest.raises(kcompile.InputError, match="kernel"):
        rules.kernel = "fast"


def test_a_target_that_breaks_a_rule_names_the_row_and_the_rule(rules):
    target = {"on": [[1, 0], [0, 0]], "size": [0, -100], "level": [[5, 3], [-100, -100]]}
    with pytest.raises(kcompile.InputError, match=r"row 1 breaks the rule 'lit' \(.*:6\)"):
        kcompile.ConstrainedNLLLoss(rules)(torch.zeros(2, 10), target, {"floor": 5})


@pytest.mark.parametrize("kernel", ["numba", "torch"])
@pytest.mark.parametrize(
    ("column", "value", "name"),
    [
        (0, 2, "on"),
        (1, 0.5, "on"),
        (0, -1, "on"),
        (2, 1, "size"),
        (3, 0, "size"),
        (4, 7, "level"),
    ],
)
def test_a_malformed_flat_target_is_named(rules, kernel, column, value, name):
    target = torch.tensor([1.0, 0, 0, 1, 0, 0, 1, 0, 0, 1])
    loss = kcompile.ConstrainedNLLLoss(kcompile.Rules(rules.compiled, kernel))
    assert loss(torch.zeros(10), target, {"floor": 4}).isfinite()
    target[column] = value
    with pytest.raises(kcompile.InputError, match=f"'{name}' must"):
        loss(torch.zeros(10), target, {"floor": 4})


def test_a_partial_target_may_break_a_chain_of_rules():
    chain = kcompile.compile_text("output a, b, c: bool\nrule ab: a -> b\nrule bc: b -> c")
    with pytest.raises(kcompile.InputError, match=r"rules 'ab' .*, 'bc'"):
        kcompile.ConstrainedNLLLoss(chain)(torch.zeros(3), torch.tensor([1, -100, 0]))
    x = torch.tensor([0, -inf, 0], requires_grad=True)
    loss = kcompile.ConstrainedNLLLoss(chain)(x, torch.tensor([1, -100, 1]))
    loss.backward()
    assert loss == inf and not x.grad.any()


def test_predict_names_a_row_without_an_answer(rules):
    x = torch.zeros(2, 3, 10)
    x[1, 2, :2] = -inf
    with pytest.raises(kcompile.InputError, match=r"row \[1, 2\] .* probability 0"):
        rules.predict(x, {"floor": 4})
    x[0, 1, 5] = nan
    with pytest.raises(kcompile.InputError, match=r"row \[0, 1\] holds NaN"):
        rules.predict(x, {"floor": 4})


def test_numeric_rules_are_not_dropped_silently():
    mixed = kcompile.compile_text("output v: real\noutput a: bool\nrule: a\nrule slow: v <= 1")
    with pytest.raises(kcompile.UnsupportedError, match="cannot honour 'slow'"):
        kcompile.SemanticLoss(mixed)
    x = torch.tensor([7.0, 0.0])
    assert_close(kcompile.SemanticLoss(mixed, partial=True)(x), torch.tensor(2.0).log())
    assert mixed.predict(x).tolist() == [1, 1]


def test_exact_queries_need_a_circuit():
    bare = kcompile.compile_text("output a: bool\nrule: a", circuit=False)
    for use in (bare.model_count, lambda: kcompile.SemanticLoss(bare)):
        with pytest.raises(kcompile.UnsupportedError, match="FuzzyLoss"):
            use()


def test_rules_print_their_parts_as_text():
    rules = kcompile.compile_text('output "<b>": bool\nrule usual weight 2: "<b>"')
    assert "output <b>" in repr(rules) and "rule usual weight 2" in repr(rules)
    assert "<b>" not in rules._repr_html_() and "&lt;b&gt;" in rules._repr_html_()


def test_givens_from_reversed_and_read_only_arrays(rules):
    x, floors = torch.randn(3, 10), np.array([10, 4, 5])
    floors.flags.writeable = False
    expected = rules.log_prob(x, {"floor": [5, 4, 10]})
    assert_close(rules.log_prob(x, {"floor": floors[::-1]}), expected)


def test_a_value_of_minus_100_is_not_taken_for_unknown():
    loss = kcompile.ConstrainedNLLLoss(kcompile.compile_text("output a: -100..-99"))
    x = torch.tensor([0.0, 1.0])
    assert_close(loss(x, torch.tensor([1, 0])), -x.log_softmax(0)[0])
    assert_close(loss(x, {"a": -99}), -x.log_softmax(0)[1])
    with pytest.raises(kcompile.InputError, match="pass a flat target"):
        loss(x, {"a": -100})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it, x: it.sample(x, 2, {"floor": 4}, generator=7), "torch.Generator"),
        (lambda it, x: it.log_prob(x.to_sparse(), {"floor": 4}), "to_dense"),
        (
            lambda it, x: it.satisfied({"on": [1, 1], "size": "large", "level": [5, 5]}),
            "1 for large",
        ),
        (lambda it, x: it.save(None), "a file's path"),
        (lambda it, x: it.save("rules.kr"), "cannot write a .kr file"),
        (lambda it, x: it.save("rules.nnf"), "cannot write a .nnf file"),
        (lambda it, x: kcompile.load(b"rules.pt"), "a file's path"),
        (lambda it, x: kcompile.compile(None), "a file's path"),
    ],
)
def test_arguments_of_the_wrong_kind(rules, call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kcompile.InputError, match=message):
        call(rules, torch.zeros(10))
