"""What every loss must do alike: its arguments, shapes, types and errors, and life inside torch."""

import copy
import io
import pickle
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import kcompile
from tests.runtime.methods.embeddings.support import untrained

TEXT = """
domain Node = 0..2
fact near(Node, Node) = {(0, 1), (2, 1)}
output a, b: bool
output c: 1..3
output r: real
given g: 1..3
rule hard: a -> b and c != g
rule soft weight 0.1: c == g or a
rule numeric weight 0.3: a and c < g -> r >= 1
"""
GIVEN = {"g": torch.tensor(3)}
TARGET = torch.tensor([1, 1, 0, 1, 0, 0])


@cache
def compiled():
    return kcompile.compile_text(TEXT).compiled


def fresh_rules():
    return kcompile.Rules(compiled())


def embedding(rules, **options):
    return kcompile.EmbeddingLoss(rules, untrained(fresh_rules(), "order", 64).float(), **options)


ON_PREDICTIONS = {
    "semantic": kcompile.SemanticLoss,
    "constrained": kcompile.ConstrainedNLLLoss,
    "fuzzy": kcompile.FuzzyLoss,
    "fuzzy log": partial(kcompile.FuzzyLoss, penalty="log"),
    "numeric": kcompile.NumericLoss,
    "distillation": partial(kcompile.DistillationLoss, temperature=np.float32(2)),
    "embedding": embedding,
}
ON_FEATURES = {
    "laplacian": lambda rules, **options: kcompile.LaplacianLoss(rules, "near", **options),
    "preference": lambda _, **options: kcompile.PreferenceLoss(segments=True, **options),
}
on_predictions = pytest.mark.parametrize("name", ON_PREDICTIONS)
every_loss = pytest.mark.parametrize("name", ON_PREDICTIONS | ON_FEATURES)


def build(name, rules=..., **options):
    rules = fresh_rules() if rules is ... else rules
    if name in ON_FEATURES:
        return ON_FEATURES[name](rules, **options)
    return ON_PREDICTIONS[name](rules, partial=True, **options)


def call(loss, x, given=GIVEN, target=None):
    """The loss of six columns, whichever arguments it takes."""
    if isinstance(loss, kcompile.LaplacianLoss):
        return loss(x.reshape(*x.shape[:-1], 3, 2))
    if isinstance(loss, kcompile.PreferenceLoss):
        return loss(x[..., :3], x[..., 3:])
    if not isinstance(loss, kcompile.ConstrainedNLLLoss | kcompile.DistillationLoss):
        return loss(x, given=given)
    if target is None:
        target = TARGET.to(x.device).expand(*x.shape[:-1], 6)
    return loss(x, target, given=given)


def logits(*batch):
    """Predictions that lean towards breaking every rule."""
    noise = torch.randn(*batch, 6, generator=torch.Generator().manual_seed(0))
    return noise + torch.tensor([2, -2, 0, 0, 1, -1])


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return value, *torch.autograd.grad(value.sum(), x)


def results(loss, x, **arguments):
    return with_gradient(partial(call, loss, **arguments), x)


@every_loss
@pytest.mark.parametrize("batch", [(), (5,), (2, 3), (0,), (2, 0)])
def test_batch_shapes_and_reductions(name, batch):
    x = logits(*batch)
    rows, gradient = results(build(name, reduction="none"), x)
    assert rows.shape == (*batch, *[2] * (name == "laplacian"))
    assert not rows.numel() or (rows.isfinite().all() and gradient.any())
    assert_close(results(build(name, reduction="sum"), x), (rows.sum(), gradient))
    count = max(rows.numel(), 1)
    assert_close(results(build(name), x), (rows.sum() / count, gradient / count))
    alone = build(name, reduction="none")
    for index in np.ndindex(*batch):
        assert_close(call(alone, x[index]), rows[index])


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_results_are_float32_or_better(name, dtype):
    loss, x = build(name), logits(5).to(dtype)
    value, gradient = results(loss, x)
    assert value.dtype is (dtype if dtype is torch.float64 else torch.float32)
    assert gradient.dtype is dtype
    assert_close(value, call(loss, x.double()).to(value.dtype))


@pytest.mark.parametrize("weight", ["", "weight 0.5"])
@pytest.mark.parametrize("kind", [kcompile.SemanticLoss, kcompile.FuzzyLoss, kcompile.NumericLoss])
def test_a_loss_can_be_cast_to_bfloat16_with_its_model(kind, weight):
    text = f"output a, b: bool, r: real rule p {weight}: a -> b rule q {weight}: r <= 1"
    loss, x = kind(kcompile.compile_text(text), partial=True), torch.tensor([[1.0, -1, 3]])
    expected = loss(x)
    assert expected > 0
    assert_close(loss.to(torch.bfloat16)(x.bfloat16()), expected)


@on_predictions
def test_a_dict_is_the_same_as_its_columns(name):
    loss, x = build(name, reduction="none"), logits(2, 3)
    given = {"g": [1, 3, 3]}
    target = {"a": [[1] * 3] * 2, "b": [[1] * 3] * 2, "c": [[2] * 3] * 2, "r": [[0.0] * 3] * 2}

    def by_name(x):
        parts = {"r": x[..., 5], "c": x[..., 2:5], "b": x[..., 1], "a": x[..., 0]}
        return call(loss, parts, given, target)

    assert_close(with_gradient(by_name, x), results(loss, x, given=given))


@on_predictions
@pytest.mark.parametrize("inputs", ["probs", "log_probs"])
@pytest.mark.parametrize("scale", [1, 4])
def test_probabilities_are_the_same_as_their_logits(name, inputs, scale):
    def converted(x):
        chances = torch.cat([x[:, :2].sigmoid(), scale * x[:, 2:5].softmax(1)], 1)
        chances = torch.cat([chances if inputs == "probs" else chances.log(), x[:, 5:]], 1)
        return call(build(name, inputs=inputs), chances)

    x = logits(5).double()
    assert_close(with_gradient(converted, x), results(build(name), x))


@on_predictions
def test_masks_keep_the_gradient_finite_and_nan_stays_in_its_row(name):
    x = logits(3)
    x[0, 2], x[1, :2], x[2, 0] = -torch.inf, torch.inf, torch.nan
    rows, gradient = results(build(name, reduction="none"), x)
    assert rows[:2].isfinite().all() and gradient[:2].isfinite().all() and rows[2].isnan()


@pytest.mark.parametrize("name", [*ON_PREDICTIONS, "laplacian"])
def test_a_path_stands_for_the_rules(name, tmp_path):
    rules, x = fresh_rules(), logits(5)
    rules.save(tmp_path / "circuit.pt")
    assert build(name, rules).rules is rules
    for path in (tmp_path / "circuit.pt", str(tmp_path / "circuit.pt")):
        assert build(name, path).rules.columns == rules.columns
        assert_close(call(build(name, path), x), call(build(name), x))
    with pytest.raises(kcompile.ArtifactError, match="cannot read"):
        build(name, tmp_path / "missing.pt")
    for wrong, message in ((None, "not NoneType"), (TEXT, "compile_text")):
        with pytest.raises(kcompile.InputError, match=message):
            build(name, wrong)


@on_predictions
def test_rules_that_are_left_out_are_named(name):
    with pytest.raises(kcompile.UnsupportedError, match="cannot honour") as caught:
        ON_PREDICTIONS[name](fresh_rules())
    assert ("'hard'" if name == "numeric" else "'numeric'") in str(caught.value)


@every_loss
def test_what_is_no_tensor_or_no_reduction_is_refused(name):
    with pytest.raises(kcompile.InputError, match="reduction must be one of"):
        build(name, reduction="average")
    with pytest.raises(kcompile.InputError, match="ndarray"):
        call(build(name), logits(5).numpy(), target=TARGET)


@on_predictions
def test_the_same_mistake_gets_the_same_error(name):
    x, probs = logits(5), build(name, inputs="probs")
    loss = partial(call, build(name), target=TARGET.expand(5, 6))
    for mistake, message in [
        (lambda: build(name, inputs="prob"), "did you mean 'probs'"),
        (lambda: call(probs, 1 + x.abs()), r"inputs='probs', x must lie in \[0, 1\]"),
        (lambda: loss(x[:, :5]), r"shape \[\.\.\., 6\], not \[5, 5\]"),
        (lambda: loss(x.long()), "must be floating point"),
        (lambda: loss({"a": x[:, 0]}), "missing output 'b'"),
        (lambda: loss({"z": x}), "unknown output 'z'"),
        (lambda: loss(x, None), "missing given 'g'"),
        (lambda: loss(x, {"g": 1, "h": 1}), "unknown given 'h'"),
        (lambda: loss(x, {"g": 0}), "an integer from 1 to 3"),
        (lambda: loss(x, {"g": [[1]] * 5}), "does not fit the batch shape"),
        (lambda: loss(x, [1]), "given must be a dict"),
    ]:
        with pytest.raises(kcompile.InputError, match=message):
            mistake()


@every_loss
def test_torch_compile_captures_one_graph(name):
    torch.compiler.reset()
    loss, x = build(name), logits(5)
    step = torch.compile(lambda x: call(loss, x), fullgraph=True, backend="aot_eager")
    assert_close(with_gradient(step, x), results(loss, x))


@every_loss
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu", torch.bfloat16)]
)
def test_a_first_call_in_another_mode_changes_nothing(name, mode):
    loss, x = build(name), logits(5)
    with mode():
        value = call(loss, x)
    expected = results(build(name), x)
    assert_close(value, expected[0])
    assert_close(results(loss, x), expected)


@every_loss
def test_copies_casts_and_saved_state_agree(name):
    loss, restored, x = build(name), build(name), logits(5)
    expected, stream = results(loss, x), io.BytesIO()
    torch.save(loss.state_dict(), stream)
    restored.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    for twin in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)), restored, loss.double()):
        assert_close(results(twin, x), expected)
    assert call(loss.half(), x.half()).dtype is torch.float32


@every_loss
def test_a_step_on_a_device_reads_no_value(name):
    """A meta tensor has no values, so any synchronisation would fail."""
    loss, x = build(name), logits(5)
    call(loss, x)
    assert all(it.is_meta for it in results(loss.to("meta"), x.to("meta")))


@every_loss
def test_torch_func_gives_per_row_gradients(name):
    loss, x = build(name, reduction="sum"), logits(5)
    assert_close(torch.func.vmap(torch.func.grad(partial(call, loss)))(x), results(loss, x)[1])


@on_predictions
def test_vmap_maps_givens_and_probabilities_and_still_checks_them(name):
    loss, given = build(name, reduction="none", inputs="probs"), {"g": torch.tensor([3, 1, 3])}
    x = logits(3).sigmoid()
    mapped = torch.func.vmap(partial(call, loss))
    assert_close(mapped(x, given), call(loss, x, given))
    with pytest.raises(kcompile.InputError, match="'g' must be an integer from 1 to 3"):
        mapped(x, {"g": torch.tensor([3, 4, 3])})


@every_loss
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed it")
def test_jit_trace_records_the_loss(name):
    loss = build(name)
    traced = torch.jit.trace(lambda x: call(loss, x), logits(5))
    assert_close(traced(-logits(5)), call(loss, -logits(5)))


@every_loss
@pytest.mark.parametrize("average", [None, get_ema_multi_avg_fn(0.9)])
def test_averaging_a_models_buffers_leaves_the_rules_whole(name, average):
    model = torch.nn.ModuleDict({"net": torch.nn.Linear(1, 1), "loss": build(name)})
    averaged = AveragedModel(model, multi_avg_fn=average, use_buffers=True)
    for _ in range(5):
        averaged.update_parameters(model)
    assert_close(results(averaged.module.loss, logits(5)), results(model.loss, logits(5)))


@every_loss
def test_a_loss_comes_back_from_the_meta_device(name):
    loss = build(name)
    expected, state = results(loss, logits(5)), copy.deepcopy(loss.state_dict())
    loss.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert_close(results(loss, logits(5)), expected)


@pytest.mark.parametrize(
    ("name", "option", "value", "cause"),
    [
        ("semantic", "reduction", "batchmean", "must be one of"),
        ("fuzzy", "inputs", "logit", "must be one of"),
        ("distillation", "imitation", -1, "from 0 to 1"),
        ("distillation", "temperature", 0, "above 0"),
        ("fuzzy", "tnorm", "godel", "cannot change"),
        ("numeric", "forall", "max", "cannot change"),
        *[
            (it, "rules", fresh_rules, "cannot change")
            for it in ("fuzzy", "embedding", "laplacian")
        ],
    ],
)
def test_an_option_that_is_assigned_later_is_checked(name, option, value, cause):
    loss = build(name)
    with pytest.raises(kcompile.InputError, match=cause):
        setattr(loss, option, value() if callable(value) else value)
    assert_close(results(loss, logits(5)), results(build(name), logits(5)))


def test_a_schedule_may_assign_a_tensor():
    loss = build("distillation")
    loss.imitation = torch.tensor(0.25)
    assert_close(call(loss, logits(5)), call(build("distillation", imitation=0.25), logits(5)))


@pytest.mark.parametrize("build_loss", [kcompile.ConstrainedNLLLoss, kcompile.DistillationLoss])
def test_a_target_may_be_reused_before_backward(build_loss):
    loss = build_loss(kcompile.compile_text("output a, b: bool rule: a -> b"))
    x, target = torch.zeros(1, 2, requires_grad=True), torch.ones(1, 2)
    expected = torch.autograd.grad(loss(x, target), x)
    value = loss(x, target)
    target.zero_()
    assert_close(torch.autograd.grad(value, x, create_graph=True), expected)


@pytest.mark.parametrize("temperature", [1, 2])
def test_a_target_that_narrows_a_choice_down_counts_alike(temperature):
    rules = kcompile.compile_text("output a: bool output c, d: 0..2")
    target = torch.tensor([[1, -100, -100, 0, 0, 1, -100], [-100, 0, 0, -100, *[-100] * 3]])
    x = torch.randn(2, 7, generator=torch.Generator().manual_seed(0))
    labels_alone = kcompile.DistillationLoss(rules, 0, temperature=temperature)
    assert_close(
        with_gradient(partial(labels_alone, target=target), x),
        with_gradient(partial(kcompile.ConstrainedNLLLoss(rules), target=target), x),
    )
