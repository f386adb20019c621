"""A checkpoint gives back the module that it came from, or says what has moved since."""

import copy
import itertools

import pytest
import safetensors.torch
import torch
import transformers
from torch import distributed, nn
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import kcompile
from tests.runtime.stateful import (
    BUILDERS,
    NAMES,
    RENAMED,
    SOFT,
    X,
    embedder,
    result,
    rules,
    trained,
)

MOVED = r"kitchen\]?' moved from \d to \d|'lounge, hall' at 1 gave way to 'lounge, porch'"
every_kind = pytest.mark.parametrize("kind", BUILDERS)


def assert_restores(kind, state, module, **options):
    fresh = BUILDERS[kind](NAMES)
    fresh.load_state_dict(state)
    assert_close(result(kind, fresh), result(kind, module), **options)


@every_kind
def test_safetensors_keeps_the_state_and_its_names(kind, tmp_path):
    module, path = trained(kind), tmp_path / "model.safetensors"
    safetensors.torch.save_file(module.state_dict(), path)
    state = safetensors.torch.load_file(path)
    assert_restores(kind, state, module)
    for strict in (True, False):
        with pytest.raises(kcompile.InputError, match=MOVED):
            BUILDERS[kind](RENAMED).load_state_dict(state, strict=strict)


def test_a_network_is_refused_whose_columns_moved():
    def network(text):
        loss = kcompile.FuzzyLoss(kcompile.compile_text(text))
        return nn.ModuleDict({"head": nn.Linear(2, 2), "loss": loss})

    unsized = "domain Token\noutput tag[Token]: {%s}\nrule: tag[0] == B"
    state = network(unsized % "B, I").state_dict()
    with pytest.raises(kcompile.InputError, match=r"'tag\[\*\]=B' moved from 0 to 1"):
        network(unsized % "I, B").load_state_dict(state)
    renamed = network(unsized % "B, Inside")
    with pytest.raises(kcompile.InputError, match=r"delete 'loss\.rules\._extra_state'"):
        renamed.load_state_dict(state)
    del state["loss.rules._extra_state"]
    renamed.load_state_dict(state)
    assert_close(renamed["head"].weight, state["head.weight"])


def test_other_things_that_a_state_is_numbered_by():
    def build(ways, pairs):
        text = f"domain N = 0..2\ndomain Way = {{{ways}}}\nfact near(N, N) = {{{pairs}}}\n"
        facts = kcompile.compile_text(text + "fact joins(N, Way, N) = {(0, up, 1)}")
        laplacian = kcompile.LaplacianLoss(facts, "near", torch.ones(2))
        return nn.ModuleList([kcompile.KnowledgeContext(facts, "joins", 2), laplacian])

    state = build("up, down", "(0, 1), (1, 2)").state_dict()
    with pytest.raises(kcompile.InputError, match=r"relations .* 'up' moved"):
        build("down, up", "(0, 1), (1, 2)").load_state_dict(state)
    with pytest.raises(kcompile.InputError, match=r"pairs .* '0, 1' at 0 gave way to '0, 2'"):
        build("up, down", "(0, 2), (1, 2)").load_state_dict(state)
    with pytest.raises(kcompile.InputError, match="moved"):
        copy.deepcopy(embedder(RENAMED)).load_state_dict(embedder(NAMES).state_dict())
    stricter = kcompile.EmbeddingLoss(rules(soft=["rule: lit[hall]"]), embedder(NAMES))
    with pytest.raises(kcompile.InputError, match="rule sets"):
        stricter.load_state_dict(trained("embedding").state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_weights_follow_their_rules(assign):
    # Made-up names are cut short, so these two differ only by a number that follows their order.
    long = " and ".join(["lit[hall]"] * 20)
    soft = [
        *SOFT,
        f"rule weight 3: {long} or lit[lounge]",
        f"rule weight 4: {long} or lit[kitchen]",
    ]
    saved = rules(soft=soft).learn_weights()
    saved.learned_weights.data *= 10
    for order in [*itertools.permutations(range(4))][::5]:
        other = rules(soft=[soft[at] for at in order]).learn_weights()
        other.load_state_dict(saved.state_dict(), assign=assign)
        assert other.weights.tolist() == [10 * (at + 1) for at in order]
        assert_close(other.log_prob(X), saved.log_prob(X))


def test_a_weight_without_a_partner_is_a_missing_or_unexpected_key():
    state = rules(soft=SOFT).learn_weights().state_dict()
    state["learned_weights"] = torch.tensor([10.0, 20.0])
    changed = ["rule a weight 5: lit[hall]", "rule b weight 6: lit[hall]", SOFT[0]]
    other = rules(soft=changed).learn_weights()
    with pytest.raises(RuntimeError, match=r"learned_weights\['a'\]"):
        other.load_state_dict(state)
    missing, unexpected = other.load_state_dict(state, strict=False)
    assert missing == ["learned_weights['a']", "learned_weights['b']"]
    assert unexpected == ["learned_weights['lit[lounge]']"]
    assert other.weights.tolist() == [5, 6, 10]


@every_kind
def test_averaging_and_casting_leave_the_names_readable(kind):
    module = trained(kind)
    states = [module.state_dict() for _ in range(7)]
    mean = {key: sum(state[key] / 7 for state in states) + 1e-6 for key in states[0]}
    assert_restores(kind, mean, module, atol=1e-3, rtol=1e-3)
    halved = {key: value.bfloat16() for key, value in mean.items()}
    assert_restores(kind, halved, module, atol=0.2, rtol=0.1)
    network = nn.ModuleList([nn.Linear(1, 1), module])
    averaged = AveragedModel(network, use_buffers=kind != "distillation")
    for _ in range(3):
        averaged.update_parameters(network)
    assert_restores(kind, averaged.module[1].state_dict(), module)


def test_a_damaged_record_is_named():
    state = rules().state_dict()
    state["_extra_state"][5:] = 0
    with pytest.raises(kcompile.InputError, match="'_extra_state', is damaged"):
        rules().load_state_dict(state)


def test_distributed_data_parallel(tmp_path):
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(trained("semantic"))
        wrapped(X).backward()
        wrapped.load_state_dict(wrapped.state_dict())
        assert_restores("semantic", wrapped.module.state_dict(), wrapped.module)
    finally:
        distributed.destroy_process_group()


@every_kind
def test_a_default_device_changes_no_result(kind):
    module = trained(kind)
    expected = result(kind, copy.deepcopy(module))
    with torch.device("meta"):
        embedder.cache_clear()
        hollow, assigned = (BUILDERS[kind](NAMES) for _ in range(2))
        assert_close(result(kind, module), expected)
    hollow.to_empty(device="cpu").load_state_dict(module.state_dict())
    assigned.load_state_dict(module.state_dict(), assign=True)
    for restored in (hollow, assigned):
        assert_close(result(kind, restored), expected)


@pytest.mark.parametrize("kind", ["hyperbolic", "boxes"])
def test_a_module_made_on_the_default_device_runs_there(kind):
    with torch.device("meta"):
        module = BUILDERS[kind](NAMES)
        found = module() if kind == "boxes" else module(torch.ones(2, 3)).sum() + module.penalty()
    assert found.is_meta


def spoil(module):
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.detach().fill_(torch.nan if tensor.is_floating_point() else 99)


def assert_at_the_start(kind, module):
    """Fixed starts are equal, and random ones are of the right size."""
    first, second = (BUILDERS[kind](NAMES).state_dict() for _ in range(2))
    for key, value in module.state_dict().items():
        if torch.equal(first[key], second[key]):
            assert_close(value, first[key], msg=key)
        else:
            assert 0 < value.abs().max() < 10, key
    assert result(kind, module).isfinite().all()


@every_kind
def test_reset_parameters(kind):
    module = trained(kind)
    spoil(module)
    module.reset_parameters()
    assert_at_the_start(kind, module)


class Config(transformers.PretrainedConfig):
    model_type = "with-rules"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, build=None):
        super().__init__(config)
        self.body = nn.Linear(2, 2)
        self.part = build() if build else None
        self.post_init()


class Resetting(Model):
    def _init_weights(self, module):
        if type(module).__module__.startswith("kcompile") or isinstance(module, nn.Linear):
            getattr(module, "reset_parameters", lambda: None)()


@pytest.fixture
def poisoned_memory(monkeypatch):
    """Bare memory is often harmless by luck."""
    monkeypatch.setattr(torch, "empty_like", lambda like, **to: torch.full_like(like, 99, **to))


def saved(path, module=None):
    model = Model(Config())
    model.part = module
    model.save_pretrained(path)
    return path


@every_kind
@pytest.mark.parametrize("model", [Model, Resetting])
def test_from_pretrained(kind, model, tmp_path, poisoned_memory):
    def load(path, names=NAMES):
        return model.from_pretrained(path, build=lambda: BUILDERS[kind](names)).part

    assert_at_the_start(kind, load(saved(tmp_path / "base")))
    module = trained(kind)
    loaded = load(saved(tmp_path / "tuned", module))
    assert_close(result(kind, loaded), result(kind, module))
    learning = [[p.requires_grad for p in part.parameters()] for part in (loaded, module)]
    assert learning[0] == learning[1]
    loaded.reset_parameters()
    assert_at_the_start(kind, loaded)
    with pytest.raises(kcompile.InputError, match=MOVED):
        load(tmp_path / "tuned", RENAMED)


def test_from_pretrained_matches_weights_by_name(tmp_path):
    def load(soft):
        return Model.from_pretrained(tmp_path, build=lambda: rules(soft=soft).learn_weights()).part

    module = rules(soft=SOFT).learn_weights()
    module.learned_weights.data *= 10
    saved(tmp_path, module)
    assert load(SOFT[::-1]).weights.tolist() == [20, 10]
    with pytest.raises(kcompile.InputError, match="not for 'new'"):
        load([SOFT[0], "rule new weight 1: lit[hall]"])


def test_from_pretrained_reads_a_checkpoint_without_names(tmp_path, poisoned_memory):
    module, path = trained("semantic"), tmp_path / "model.safetensors"
    saved(tmp_path, module)
    state = safetensors.torch.load_file(path)
    del state["part.rules._extra_state"]
    safetensors.torch.save_file(state, tmp_path / "old", {"format": "pt"})
    (tmp_path / "old").replace(path)
    loaded = Model.from_pretrained(tmp_path, build=lambda: BUILDERS["semantic"](NAMES))
    assert_close(loaded.part(X), module(X))


def test_building_a_transformers_model_keeps_learned_weights():
    module = trained("semantic")
    expected = module(X)
    assert_close(Model(Config(), lambda: module).part(X), expected)
