"""MNIST, with a convolutional network and an augmentation that are cheap on a CPU."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.common.data import Rows, read_bytes, split_rows

FILES = "MNIST's four IDX files, such as train-images-idx3-ubyte.gz"


def load_mnist(folder: Path) -> tuple[Rows, Rows, Rows]:
    """(images, digits) for training, validation (a twelfth of the training file) and test."""

    def read(part: str) -> Rows:
        pixels = np.frombuffer(
            read_bytes(folder / f"{part}-images-idx3-ubyte"), np.uint8, offset=16
        )
        digits = np.frombuffer(read_bytes(folder / f"{part}-labels-idx1-ubyte"), np.uint8, offset=8)
        return torch.tensor(pixels).view(-1, 28, 28) / 255, torch.tensor(digits).long()

    train, valid = split_rows(read("train"), 11 / 12)
    return train, valid, read("t10k")


class DigitNetwork(nn.Module):
    """Images `[..., 28, 28]` to logits `[..., outputs]`. Training distorts each image at random."""

    def __init__(self, outputs: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *_normalized(nn.Conv2d(1, 16, 5, stride=2, padding=1, bias=False)),
            *_normalized(nn.Conv2d(16, 48, 3, stride=2, bias=False)),
            *_normalized(nn.Conv2d(48, 64, 3, bias=False)),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Sequential(
            nn.Linear(4 * 4 * 64, 128, bias=False),
            nn.BatchNorm1d(128),
            nn.LeakyReLU(inplace=True),
            nn.Linear(128, outputs),
        )

    def forward(self, images: Tensor) -> Tensor:
        flat = images.reshape(-1, 1, 28, 28)
        features = self.features(distort(flat) if self.training else flat)
        # Flattening in memory order keeps the backward pass channels-last too.
        return self.head(features.permute(0, 2, 3, 1).flatten(1)).unflatten(0, images.shape[:-2])


def distort(images: Tensor) -> Tensor:
    """Shift, turn, shear and stretch each image a little."""
    matrices = torch.eye(2, 3) + 0.15 * (2 * torch.rand(len(images), 2, 3) - 1)
    # The same grid as `affine_grid` gives, which is several times slower on a CPU.
    axis = torch.linspace(-1, 1, 28)
    points = torch.stack([axis.repeat(28), axis.repeat_interleave(28), torch.ones(28 * 28)])
    grid = (matrices @ points).mT.unflatten(1, (28, 28))
    return functional.grid_sample(images, grid, align_corners=True)


def _normalized(convolution: nn.Conv2d) -> list[nn.Module]:
    return [convolution, nn.BatchNorm2d(convolution.out_channels), nn.LeakyReLU(inplace=True)]
