"""Sentences in CoNLL columns, as padded tensors."""

from __future__ import annotations

import re
from itertools import groupby
from pathlib import Path
from zlib import crc32

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.common import Rows, read_lines

BUCKETS, FEATURES = 2**14, 5
UNKNOWN = -100


def load_sentences(path: Path, tags: list[str]) -> Rows:
    """(hashed features, tags, live), padded to the longest sentence with 0, -100 and false."""
    features, targets = [], []
    for filled, lines in groupby(read_lines(path), lambda line: bool(line.strip())):
        if filled:
            words, names = zip(*(line.rsplit("\t", 1) for line in lines), strict=True)
            features.append(torch.tensor([_hashed_features(word) for word in words]))
            targets.append(torch.tensor([tags.index(name) for name in names]))
    padded = pad_sequence(targets, batch_first=True, padding_value=UNKNOWN)
    return pad_sequence(features, batch_first=True), padded, padded != UNKNOWN


def entities(positions: Tensor, live: Tensor, tags: list[str]) -> set[tuple[int, int, int, str]]:
    """(sentence, first token, last token, type). As is usual, a stray I- opens an entity too."""
    found: list[tuple[int, int, int, str]] = []
    marked = live & (positions != tags.index("O"))
    for (row, at), position in zip(
        marked.nonzero().tolist(), positions[marked].tolist(), strict=True
    ):
        prefix, kind = tags[position].split("-", 1)
        continues = (
            prefix == "I" and found and (found[-1][0], *found[-1][2:]) == (row, at - 1, kind)
        )
        found.append((row, found.pop()[1] if continues else at, at, kind))
    return set(found)


def _hashed_features(word: str) -> list[int]:
    shape = re.sub("[0-9]+", "0", re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", word)))
    lower = word.lower()
    views = [lower, lower[:3], lower[-3:], shape[:5], f"{shape[:2]} {min(len(word), 8)}"]
    return [1 + crc32(f"{at} {view}".encode()) % (BUCKETS - 1) for at, view in enumerate(views)]
