"""Training, the embedder file and the loss, as users call them."""

import copy
import io
import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile_runtime.storage.container import read_container, write_container

DECLARED = "output a, b, c: bool\noutput tag: {X, Y, Z}\ngiven night: bool\ngiven size: 1..3\n"
RULES = "rule: a -> b\nrule: c xor tag == X\nrule: night and size > 1 -> not b"
GIVEN = {"night": torch.tensor([0, 1, 1, 0]), "size": 2}
ENCODERS = ["order", "lensr"]


@cache
def rules_for(body=RULES):
    return kcompile.compile_text(DECLARED + body)


@cache
def trained(encoder):
    options = {"dimension": 32, "epochs": 4} if encoder == "order" else {"form": "formula"}
    return kcompile.train_embedder(rules_for(), encoder=encoder, **options)


def quick(rules=None, **options):
    return kcompile.train_embedder(rules or rules_for(), **{"dimension": 4, "epochs": 1, **options})


def everything():
    a, b, c, tag, night, size = torch.cartesian_prod(*map(torch.arange, (2, 2, 2, 3, 2, 3))).T
    valid = (a <= b) & (c.bool() ^ (tag == 0)) & ~(night.bool() & (size > 0) & b.bool())
    x = torch.cat([torch.stack([a, b, c], 1), torch.eye(3)[tag]], 1)
    return x, {"night": night, "size": size + 1}, valid


@pytest.mark.parametrize("encoder", ENCODERS)
def test_training_separates_the_assignments(encoder):
    x, given, valid = everything()
    distances = kcompile.EmbeddingLoss(rules_for(), trained(encoder), "none", "probs")(x, given)
    if encoder == "order":
        assert distances[valid].max() < 1e-5 and distances[~valid].min() > 0.5
    assert (distances[valid, None] < distances[~valid]).float().mean() > 0.98
    assert trained(encoder).separation(rules_for()) > 0.98


@pytest.mark.parametrize("encoder", ENCODERS)
def test_descending_the_loss_lowers_violations(encoder):
    torch.manual_seed(0)
    rules, given = rules_for(), {"night": 1, "size": 3}
    loss, logits = kcompile.EmbeddingLoss(rules, trained(encoder)), torch.randn(200, 6)
    optimizer = torch.optim.Adam([logits.requires_grad_()], 0.2)

    def broken():
        y = torch.cat([logits[:, :3] > 0, torch.eye(3)[logits[:, 3:].argmax(1)]], 1)
        return (~rules.satisfied(y, given)).float().mean()

    before = broken()
    for _ in range(40):
        optimizer.zero_grad()
        loss(logits, given).backward()
        optimizer.step()
    # LENSR's distance has minima between the assignments, where some rows come to rest.
    assert before > 0.7 and broken() < (0.3 if encoder == "order" else before / 2)


@pytest.mark.parametrize("rare", ["any(x)", "count(x) >= 2"])
def test_a_rule_that_random_draws_never_break_is_learned(rare, tmp_path):
    rules = kcompile.compile_text(
        f"output x[60], y[20]: bool\nrule: ({rare}) and (forall i in 1..19: y[i] -> y[i - 1])"
    )
    kcompile.train_embedder(rules, epochs=2).save(tmp_path / "embedder.pt")
    loss = kcompile.EmbeddingLoss(rules, tmp_path / "embedder.pt", "none", "probs")
    rows = torch.cat([torch.zeros(1, 80), torch.eye(60, 80), torch.ones(1, 80)])
    valid, losses = rules.satisfied(rows), loss(rows)
    assert losses[valid].max() < 1e-4 and losses[~valid].min() >= 0.5


def test_a_seed_decides_the_result_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (quick(seed=seed).vocabulary() for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)
    assert torch.get_rng_state().equal(state)


def test_training_stops_early_and_shows_progress(capsys):
    embedder = quick(epochs=50, patience=2, learning_rate=np.float32(1e-9), progress=True)
    assert len(embedder.history) == 3
    assert "epoch" in capsys.readouterr().err


@pytest.mark.parametrize("encoder", ENCODERS)
def test_rule_sets_may_differ_in_variables_and_features_reach_unseen_ones(encoder):
    one, two, unseen = (
        kcompile.compile_text(f"output {names}: bool\nrule: {body}")
        for names, body in (("p, q", "p -> q"), ("r, q, s", "r or s"), ("t, q", "t -> q"))
    )
    features = {"p": [1.0, 2.0], "t": torch.tensor([1.0, 2.0]), "r": [0, 1]}
    embedder = quick([one, two], encoder=encoder, features=features, validation=unseen)
    assert_close(embedder.embed_rules(unseen), embedder.embed_rules(one))
    with pytest.raises(kcompile.InputError, match="no vector for 'a'"):
        kcompile.EmbeddingLoss(rules_for(), embedder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "lens"}, "did you mean 'lensr'"),
        ({"form": "cnf"}, "'lensr' only"),
        ({"epoch": 3}, "unknown option 'epoch'"),
        ({"encoder": "lensr", "form": "dnf"}, "form must be"),
        ({"encoder": "lensr", "regularizer": -1}, "regularizer must"),
        ({"seed": -1}, "seed must"),
        ({"epochs": 0}, "epochs must"),
        ({"dimension": 0}, "dimension must"),
        ({"learning_rate": 0}, "learning_rate must"),
        ({"learning_rate": "fast"}, "learning_rate must"),
        ({"validation": []}, "at least one rule set"),
        ({"features": {"tag=x": [1]}}, "did you mean 'tag=X'"),
        ({"features": {"a": [1], "b": [1, 2]}}, r"'b' has shape \[2\]"),
        ({"features": {"a": [torch.nan]}}, "not finite"),
        ({"features": {"a": "word"}}, "vector of numbers"),
        ({"features": torch.ones(3, 2)}, "dict"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(kcompile.InputError, match=message):
        quick(**options)


@pytest.mark.parametrize("extra", ["output y: real\nrule odd: y >= 0", "rule odd weight 1: a"])
def test_leaving_a_rule_out_needs_partial(extra):
    rules, embedder = rules_for(f"{RULES}\n{extra}"), trained("order")
    for call in (quick, embedder.embed_rules, embedder.separation):
        with pytest.raises(kcompile.UnsupportedError, match="cannot honour 'odd'"):
            call(rules)
    assert_close(embedder.embed_rules(rules, partial=True), embedder.embed_rules(rules_for()))


def test_rules_that_cannot_be_embedded_are_refused():
    with pytest.raises(kcompile.UnsupportedError, match="nothing to separate"):
        quick(rules_for("rule weight 1: a"), partial=True)
    with pytest.raises(kcompile.UnsupportedError, match="one exact circuit"):
        quick(kcompile.compile_text(DECLARED + RULES, circuit=False))
    with pytest.raises(kcompile.LimitError, match="10,001 columns"):
        quick(kcompile.compile_text("output x[10001]: bool"))


@pytest.mark.parametrize("encoder", ENCODERS)
def test_the_file_round_trips_without_code(encoder, tmp_path):
    path, embedder = tmp_path / "embedder.pt", trained(encoder)
    embedder.save(path)
    assert torch.load(path, weights_only=True)["format"] == "kcompile embedder"
    loaded, x = kcompile.load_embedder(path), torch.randn(4, 6)
    assert (loaded.history, loaded._settings()) == (embedder.history, embedder._settings())
    losses = [kcompile.EmbeddingLoss(rules_for(), it)(x, GIVEN) for it in (path, embedder)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content, arrays: content["names"].pop(),
        lambda content, arrays: content["names"].__setitem__(0, "b"),
        lambda content, arrays: content["settings"].update(dimension=10**12),
        lambda content, arrays: content.update(encoder="other"),
        lambda content, arrays: content.update(history=[]),
        lambda content, arrays: arrays["vocabulary.table"].fill(float("nan")),
        lambda content, arrays: arrays.pop("vocabulary.table"),
    ],
)
def test_an_inconsistent_file_is_refused(spoil, tmp_path):
    path = tmp_path / "embedder.pt"
    trained("order").save(path)
    content, arrays = read_container(path, "embedder", 1)
    spoil(content, arrays)
    write_container(path, "embedder", 1, content, arrays)
    with pytest.raises(kcompile.ArtifactError, match="damaged"):
        kcompile.load_embedder(path)


def test_swapped_arguments_are_named(tmp_path):
    rules_for().save(tmp_path / "circuit.pt")
    with pytest.raises(kcompile.ArtifactError, match="circuit file, not"):
        kcompile.EmbeddingLoss(rules_for(), tmp_path / "circuit.pt")
    with pytest.raises(kcompile.InputError, match="expected an embedder"):
        kcompile.EmbeddingLoss(rules_for(), rules_for())


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_form_of_input_gives_the_same_loss(encoder):
    rules, embedder, x = rules_for(), trained(encoder), 3 * torch.randn(2, 4, 6)
    loss = kcompile.EmbeddingLoss(rules, embedder, "none")
    expected = embedder.distance(embedder.embed_rules(rules), embedder.embed(rules, x, GIVEN))
    assert expected.shape == (2, 4)
    by_name = {"a": x[..., 0], "b": x[..., 1], "c": x[..., 2], "tag": x[..., 3:]}
    assert_close(loss(by_name, GIVEN), expected)
    p = torch.cat([x[..., :3].sigmoid(), x[..., 3:].softmax(-1)], -1)
    for inputs, values in (("probs", p), ("log_probs", p.log())):
        assert_close(
            kcompile.EmbeddingLoss(rules, embedder, "none", inputs)(values, GIVEN), expected
        )
    with torch.autocast("cpu"):
        assert_close(loss(x.bfloat16(), GIVEN), loss(x.bfloat16().float(), GIVEN))
    assert torch.autograd.gradcheck(lambda it: loss(it, GIVEN), x[0].double().requires_grad_())
    assert kcompile.EmbeddingLoss(rules, embedder)(x[0, :0], {"night": 0, "size": 1}) == 0
    extreme = torch.tensor([1.0, -1, 1, 1, -1, -1]).mul(torch.inf).requires_grad_()
    loss(extreme, {"night": 0, "size": 1}).backward()
    assert extreme.grad.isfinite().all()


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_a_model_does_not_round_its_loss(encoder, dtype):
    loss, x = kcompile.EmbeddingLoss(rules_for(), trained(encoder), "none"), torch.randn(8, 6)
    given = {"night": 0, "size": 1}
    expected = loss(x, given)
    torch.nn.ModuleList([loss]).to(dtype)
    assert loss(x, given).equal(expected)
    assert loss.double().centers.dtype == torch.float64


@pytest.mark.parametrize("encoder", ENCODERS)
def test_each_row_may_have_its_own_rules(encoder):
    rule_sets, embedder = [rules_for(), rules_for("rule: not a")], trained(encoder)
    x, which = torch.randn(4, 6), torch.tensor([1, 0, 0, 1])
    loss = kcompile.EmbeddingLoss(rule_sets, embedder, "none")
    alone = [kcompile.EmbeddingLoss(it, embedder, "none")(x, GIVEN) for it in rule_sets]
    assert_close(loss(x, GIVEN, which), torch.where(which == 1, alone[1], alone[0]))
    for wrong, message in ((None, "pass which="), (which + 1, "0 to 1"), (which[:, None], "shape")):
        with pytest.raises(kcompile.InputError, match=message):
            loss(x, GIVEN, wrong)
    with pytest.raises(kcompile.InputError, match="rule set 1 does not declare"):
        kcompile.EmbeddingLoss([rules_for(), kcompile.compile_text("output a: bool")], embedder)


def test_soft_and_numeric_rules_are_left_out_only_on_request():
    rules = rules_for(f"output r: real\n{RULES}\nrule warm: r > 0\nrule usual weight 1: a")
    with pytest.raises(kcompile.UnsupportedError, match="'warm'"):
        kcompile.EmbeddingLoss(rules, trained("order"))
    loss = kcompile.EmbeddingLoss(rules, trained("order"), partial=True)
    x = torch.randn(4, 7)
    assert_close(
        loss(x, GIVEN), kcompile.EmbeddingLoss(rules_for(), trained("order"))(x[:, :6], GIVEN)
    )


@pytest.mark.parametrize("encoder", ENCODERS)
def test_the_loss_is_a_frozen_well_behaved_module(encoder):
    embedder, x = copy.deepcopy(trained(encoder)), torch.randn(4, 6)
    loss = kcompile.EmbeddingLoss(rules_for(), embedder)
    expected = loss(x, GIVEN)
    assert not any(it.requires_grad for it in loss.parameters())
    for weight in embedder.parameters():
        torch.nn.init.normal_(weight)
    other, stream = kcompile.EmbeddingLoss(rules_for(), embedder), io.BytesIO()
    torch.save(loss.state_dict(), stream)
    other.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    compiled = torch.compile(loss, fullgraph=True, backend="eager")
    for same in (loss, other, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)), compiled):
        assert_close(same(x, {**GIVEN, "size": torch.tensor(2)}), expected)
    assert copy.deepcopy(loss).to("meta")(x.to("meta"), GIVEN).is_meta


def test_the_default_encoder_needs_no_graph_library_or_parser(tmp_path):
    rules_for().save(tmp_path / "circuit.pt")
    trained("order").save(tmp_path / "embedder.pt")
    script = (
        "import sys, kcompile; kcompile.EmbeddingLoss('circuit.pt', 'embedder.pt');"
        "sys.exit(str({'torch_geometric', 'lark', 'pysat'} & set(sys.modules) or '') or 0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
