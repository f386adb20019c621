"""Learn a network and its rules' weights with DistributedDataParallel, under torchrun.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.distributed
"""

from __future__ import annotations

import os

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import trange

from examples.common import example_parser
from examples.distributed.task import Classifier, make_dataset, save_rules


def train(model: Classifier, device: torch.device, epochs: int) -> None:
    parallel = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.Adam(parallel.parameters(), 0.05)
    dataset = make_dataset()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=256, sampler=sampler)
    for epoch in trange(epochs, unit="epoch", disable=True if distributed.get_rank() else None):
        sampler.set_epoch(epoch)
        for features, labels in loader:
            optimizer.zero_grad()
            parallel(features.to(device), labels.to(device)).backward()
            optimizer.step()


def main(argv: list[str] | None = None) -> None:
    parser = example_parser("distributed", __doc__, epochs=6, data=None, seeds=False)
    options = parser.parse_args(argv)
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this example with torchrun; --help shows how")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    torch.manual_seed(0)
    model = Classifier()
    train(model, device, options.epochs)
    if distributed.get_rank() == 0:
        save_rules(model, options.out)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
