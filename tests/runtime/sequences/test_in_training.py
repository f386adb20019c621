"""Masks and factors under torch.compile, DDP and transformers' Trainer, and their storage."""

import copy
import math
import os
import pickle
import sys

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import kcompile
from tests.runtime.sequences.test_calls import BIO, CRF, LABELS, MASK, logits
from tests.runtime.truth import KERNELS, rules_on

HALF = CRF + "rule weight 1: count(tag == O) >= len(Token) // 2"


@torch.no_grad()
def trained(rules):
    for table in rules.factors.values():
        table.copy_(logits(*table.shape))
    return rules


class Tagger(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.head = nn.Linear(3, 3)
        self.crf = kcompile.ConstrainedNLLLoss(kcompile.compile_text(text), reduction="sum")

    def forward(self, features, labels):
        return self.crf(self.head(features), labels, mask=labels != -100)


@pytest.mark.parametrize("kernel", KERNELS)
def test_torch_compile_captures_one_graph(kernel):
    torch.compiler.reset()
    rules, device = trained(rules_on(kernel, HALF)), kernel[1]
    loss = kcompile.ConstrainedNLLLoss(rules)

    def step(x, labels):
        mask = labels != -100
        return loss(x, labels, mask=mask), rules.predict(x, mask=mask)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for length in (5, 2):
        x = logits(4, length, 3).float().to(device).requires_grad_()
        labels, leaves = LABELS[:, :length].to(device), [x, *rules.parameters()]
        found, expected = compiled(x, labels), step(x, labels)
        assert_close(found, expected)
        assert_close(
            torch.autograd.grad(found[0], leaves), torch.autograd.grad(expected[0], leaves)
        )
    if device == "cpu":
        with pytest.raises(RuntimeError, match="breaks a hard rule"):
            compiled(x, torch.tensor([[2, 0]] * 4))


def test_a_masked_fuzzy_loss_under_torch_compile():
    loss, x = kcompile.FuzzyLoss(kcompile.compile_text(BIO)), logits(4, 5, 3)
    assert_close(torch.compile(loss, backend="eager")(x, mask=MASK), loss(x, mask=MASK))


def gradients_of(model, features, labels):
    model(features, labels).backward()
    return [parameter.grad for parameter in model.parameters()]


def worker(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    models, features, labels = torch.load(folder / "models.pt", weights_only=False)
    own = slice(2 * rank, 2 * rank + 2)  # The second has only a row of one and an empty row.
    wrapped = list(map(DistributedDataParallel, models))
    for _ in range(2):
        gradients = [gradients_of(model, features[own], labels[own]) for model in wrapped]
    torch.save(gradients, folder / f"{rank}.pt")
    distributed.barrier()
    os._exit(0)  # Gloo's threads outlive their group, and can abort Python's shutdown.


def test_two_processes_with_rows_of_different_lengths(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    models, features = [Tagger(CRF), Tagger(HALF)], logits(4, 5, 3).float()
    torch.save((models, features, LABELS), tmp_path / "models.pt")
    multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    # Two steps add up, and each is the mean of two processes.
    expected = [gradients_of(model, features, LABELS) for model in models]
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def test_the_trainer_learns_saves_and_reloads(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.embedding = nn.Embedding(1, 3)
            self.crf = kcompile.ConstrainedNLLLoss(kcompile.compile_text(CRF))
            self.post_init()

        def forward(self, input_ids, labels):
            scores = self.embedding(input_ids)
            return {"loss": self.crf(scores, labels, mask=labels != -100), "logits": scores}

    def collate(rows):
        labels = nn.utils.rnn.pad_sequence([row["labels"] for row in rows], True, -100)
        return {"input_ids": torch.zeros_like(labels), "labels": labels}

    # Every token is the same, so only the factors can tell that the tags go B, I, O in turn.
    rows = [{"labels": torch.tensor([-100, 1, 2, -100, 0, 1, 2, 0][:end])} for end in range(2, 9)]
    options = {"learning_rate": 0.3, "per_device_train_batch_size": 4, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=20, save_steps=10, report_to=[], disable_tqdm=True, **options
    )

    def trainer():
        return transformers.Trainer(
            Model(transformers.PreTrainedConfig()), arguments, collate, rows
        )

    first, resumed = trainer(), trainer()
    first.train()
    assert first.evaluate(rows)["eval_loss"] < 0.5
    first.save_model(tmp_path / "final")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    for model in (resumed.model, Model.from_pretrained(tmp_path / "final")):
        assert_close(dict(model.crf.rules.factors), dict(first.model.crf.rules.factors))
        scores = model.embedding(torch.zeros(11).long())
        assert model.crf.rules.predict(scores).tolist() == [1, 2, 0] * 3 + [1, 2]


def test_tables_survive_every_way_of_storing(tmp_path):
    rules, x = trained(kcompile.compile_text(HALF)), logits(4, 5, 3)
    with torch.no_grad():
        rules.factors["flow"][1, 1] = -math.inf
    expected = rules.log_prob(x, mask=MASK)
    rules.save(tmp_path / "crf.pt")
    restored = kcompile.compile_text(HALF)
    assert not any(table.any() for table in restored.factors.values())
    restored.load_state_dict(rules.state_dict())
    loaded = kcompile.load(tmp_path / "crf.pt")
    for other in (loaded, restored, copy.deepcopy(rules), pickle.loads(pickle.dumps(rules))):
        assert other.exact
        assert torch.equal(other.log_prob(x, mask=MASK), expected)
    nn.init.ones_(loaded.factors["flow"])
    loaded.reset_parameters()
    assert torch.equal(loaded.factors["flow"], rules.factors["flow"])
    assert "factor flow[3, 3]" in repr(loaded)

    nn.init.constant_(rules.factors["start"], math.nan)
    with pytest.raises(kcompile.InputError, match="'start' holds NaN"):
        rules.save(tmp_path / "crf.pt")


def test_a_checkpoint_with_a_table_in_another_order_is_refused():
    text = BIO + "given word[Token]: {%s}\nfactor emit[{%s}]: word[t] for t in Token"
    state = kcompile.compile_text(text % ("a, b", "a, b")).state_dict()
    with pytest.raises(kcompile.InputError, match=r"the factor emit .* 'a' moved from 0 to 1"):
        kcompile.compile_text(text % ("a, b", "b, a")).load_state_dict(state)
