"""The annotations of the Visual Relationship Detection set (Lu et al. 2016), without images."""

from __future__ import annotations

import csv
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from examples.common import standardize
from examples.common.data import read_bytes

_DIRECTIONS = ("left", "above", "right", "below")
LAYOUTS = (
    "inside",
    "around",
    *_DIRECTIONS,
    *(f"{direction}_overlapping" for direction in _DIRECTIONS),
)


class Relations(NamedTuple):
    """One row for each annotated (subject, predicate, object)."""

    geometry: Tensor
    subject: Tensor
    object: Tensor
    layout: Tensor
    predicate: Tensor

    @property
    def given(self) -> dict[str, Tensor]:
        return {"subject": self.subject, "object": self.object, "layout": self.layout}


@dataclass(frozen=True)
class Vrd:
    things: list[str]
    predicates: list[str]
    word_vectors: Tensor
    train: Relations
    valid: Relations
    test: Relations

    def write_rules(self, folder: Path) -> Path:
        """Write the rule file, beside the names and the combinations seen in training."""
        folder.mkdir(parents=True, exist_ok=True)
        lists = {"things": self.things, "predicates": self.predicates, "layouts": LAYOUTS}
        for name, values in lists.items():
            (folder / f"{name}.txt").write_text("\n".join(values) + "\n", encoding="utf-8")
        for role, values in self.train.given.items():
            names = LAYOUTS if role == "layout" else self.things
            seen = sorted(set(zip(self.train.predicate.tolist(), values.tolist(), strict=True)))
            with (folder / f"takes_{role}.csv").open("w", encoding="utf-8", newline="") as stream:
                csv.writer(stream).writerows((self.predicates[p], names[at]) for p, at in seen)
        return Path(shutil.copy(Path(__file__).with_name("rules.kr"), folder))


def load_vrd(folder: Path) -> Vrd:
    """Every tenth training image is held out for validation."""

    def read(name: str) -> Any:
        return json.loads(read_bytes(folder / f"{name}.json"))

    things, words = read("objects"), read("word_embed")
    vectors = torch.stack([torch.tensor(words[thing]).mean(0) for thing in things])
    images = [relations for _, relations in sorted(read("annotations_train").items())]
    parts = [
        _relations([image for at, image in enumerate(images) if at % 10]),
        _relations(images[::10]),
        _relations(list(read("annotations_test").values())),
    ]
    scaled = standardize(*(part.geometry for part in parts))
    splits = [
        part._replace(geometry=geometry) for part, geometry in zip(parts, scaled, strict=True)
    ]
    return Vrd(things, read("predicates"), vectors, *splits)


def _relations(images: list[list[dict[str, Any]]]) -> Relations:
    rows = [relation for image in images for relation in image]
    roles = ("subject", "object")
    # A box is [top, bottom, left, right]; these are [role, relation, axis].
    boxes = torch.tensor([[row[role]["bbox"] for row in rows] for role in roles]).float()
    low, high = boxes[..., 0::2], boxes[..., 1::2] + 1
    sizes, shift = high - low, (low + high)[0] / 2 - (low + high)[1] / 2
    shared = (high.amin(0) - low.amax(0)).clamp(min=0).prod(-1)
    covered = shared / sizes.prod(-1)
    geometry = torch.cat([*(shift / sizes).asinh(), *sizes.log(), covered.T], 1)
    direction = (torch.atan2(-shift[:, 0], -shift[:, 1]) / (math.pi / 2)).round().long() % 4
    layout = 2 + direction + 4 * (shared > 0)
    layout = torch.where(covered[0] == 1, 0, torch.where(covered[1] == 1, 1, layout))
    things = torch.tensor([[row[role]["category"] for row in rows] for role in roles])
    return Relations(geometry, *things, layout, torch.tensor([row["predicate"] for row in rows]))
