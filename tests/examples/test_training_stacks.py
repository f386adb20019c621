"""DistributedDataParallel and Lightning."""

import os
import sys

import pytest
import torch
from torch import distributed, multiprocessing
from torch.nn.parallel import DistributedDataParallel

import kcompile
from examples.distributed.__main__ import train
from examples.distributed.task import Classifier, make_dataset


def gradients_of(model, features, labels):
    model(features, labels).backward()
    return [parameter.grad for parameter in model.parameters()]


def worker(rank, model_file, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    model, features, labels = torch.load(model_file, weights_only=False)
    gradients = gradients_of(DistributedDataParallel(model), features[rank::2], labels[rank::2])
    gradients = [gradient.clone() for gradient in gradients]
    train(model, torch.device("cpu"), epochs=6)
    torch.save((gradients, model.likelihood.rules.weights), folder / f"{rank}.pt")
    distributed.barrier()
    os._exit(0)  # Gloo's threads outlive their group, and can abort Python's shutdown.


def test_two_processes_give_one_process_s_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.manual_seed(0)
    model, rows = Classifier(), make_dataset(64).tensors
    torch.save((model, *rows), tmp_path / "model.pt")
    multiprocessing.spawn(worker, (tmp_path / "model.pt", tmp_path), nprocs=2)

    expected = gradients_of(model, *rows)
    assert model.likelihood.rules.weights.grad.abs().min() > 0.01
    (first, first_weights), (second, second_weights) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    torch.testing.assert_close(first, expected)
    torch.testing.assert_close(second, expected)
    assert torch.equal(first_weights, second_weights)
    assert first_weights.tolist() == pytest.approx([2, 0.5], abs=0.25)


def test_lightning_restores_learned_weights(tmp_path):
    pytest.importorskip("lightning")
    from examples.lightning_module.__main__ import main

    main(["--out", str(tmp_path)])
    learned = kcompile.load(tmp_path / "learned.pt")
    assert learned.weights.tolist() == pytest.approx([2, 0.5], abs=0.25)
