"""Reading and splitting small data sets."""

from __future__ import annotations

import gzip
import lzma
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Rows = tuple[Tensor, ...]
"""Tensors that share their first axis, such as (features, labels)."""


def read_bytes(path: Path) -> bytes:
    """The file's content, or else that of `NAME.xz` or `NAME.gz` beside it."""
    for suffix, decompress in (("", bytes), (".xz", lzma.decompress), (".gz", gzip.decompress)):
        stored = path.with_name(path.name + suffix)
        if stored.is_file():
            return decompress(stored.read_bytes())
    raise SystemExit(f"error: {path.parent} has no {path.name}, {path.name}.xz or {path.name}.gz")


def read_lines(path: Path) -> list[str]:
    # Bytes split at line ends only; text would also split at separators inside a token.
    return [line.decode("utf-8-sig") for line in read_bytes(path).splitlines()]


def take(rows: Rows, index: Tensor | slice) -> Rows:
    return tuple(tensor[index] for tensor in rows)


def split_rows(rows: Rows, *cuts: float) -> list[Rows]:
    """One fixed shuffle, cut at the given fractions: 0.6, 0.8 gives parts of 60, 20 and 20%."""
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(rows[0])))
    return [take(rows, part) for part in order.tensor_split([int(at * len(order)) for at in cuts])]


def standardize(train: Tensor, *others: Tensor) -> list[Tensor]:
    """Scale each column by the training rows' mean and deviation. A NaN becomes the mean."""
    mean = train.nanmean(0)
    deviation = (train - mean).square().nanmean(0).sqrt()
    scale = torch.where(deviation > 0, deviation, 1.0)
    return [((part - mean) / scale).nan_to_num(0.0) for part in (train, *others)]
