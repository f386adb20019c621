"""A vector for each atom's name: learned, or a learned linear function of supplied features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kcompile_runtime.errors import InputError, did_you_mean, listing


class Vocabulary(nn.Module):
    """`table` has a row for each name that occurs in training, and those names come first.

    The last `len(mixing)` names have features. Their vectors are `mixing` times the table's last
    rows. That is a linear map of the features, in a form that trains alike at any scale of theirs.
    """

    mixing: Tensor

    def __init__(self, names: Sequence[str], mixing: Tensor, width: int) -> None:
        super().__init__()
        self.positions = {name: at for at, name in enumerate(names)}
        self.register_buffer("mixing", mixing)
        self._free = len(names) - len(mixing)
        self.table = nn.Parameter(torch.zeros(self._free + mixing.shape[1], width))

    def forward(self) -> Tensor:
        """`[names, width]`."""
        if not len(self.mixing):
            return self.table
        return torch.cat([self.table[: self._free], self.mixing @ self.table[self._free :]])

    @torch.no_grad()
    def widen(self, columns: Tensor) -> None:
        """Append `[names, more]` to the vectors, as nearly as the features' linear map allows."""
        featured = torch.linalg.pinv(self.mixing) @ columns[self._free :]
        more = torch.cat([columns[: self._free], featured])
        self.table = nn.Parameter(torch.cat([self.table, more], 1))

    def find(self, names: Sequence[str]) -> Tensor:
        unknown = [name for name in names if name not in self.positions]
        if unknown:
            raise InputError(
                f"the embedder has no vector for {listing(map(repr, unknown))}",
                hint="train it on rules that declare these variables, or supply their features",
            )
        return torch.tensor([self.positions[name] for name in names], device=self.table.device)


def arrange(
    declared: Sequence[str], features: Mapping[str, Any] | None
) -> tuple[list[str], Tensor]:
    """A `Vocabulary`'s names and mixing matrix, for training on the `declared` names."""
    if not isinstance(features, Mapping | None):
        raise InputError(f"features must be a dict by column name, not {type(features).__name__}")
    if not features:
        return list(declared), torch.zeros(0, 0, device="cpu")
    vectors = dict(zip(features, _read_vectors(features), strict=True))
    trained = [name for name in declared if name in features]
    if not trained:
        raise InputError(
            f"no feature is named after a column, such as {declared[0]!r}",
            hint=did_you_mean(next(iter(features)), declared),
        )
    featured = list(dict.fromkeys([*trained, *features]))
    matrix = torch.stack([vectors[name] for name in featured])
    mixing = matrix @ torch.linalg.pinv(matrix[: len(trained)])
    return [*(name for name in declared if name not in features), *featured], mixing


def _read_vectors(features: Mapping[str, Any]) -> Iterator[Tensor]:
    length = 0
    for name, feature in features.items():
        try:
            vector = torch.as_tensor(feature, device="cpu").detach().float()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the feature of {name!r} must be a vector of numbers") from None
        length = length or vector.numel()
        if not isinstance(name, str) or not length or vector.shape != (length,):
            raise InputError(
                "features must be vectors of one length by column name, "
                f"but {name!r} has shape {list(vector.shape)}"
            )
        if not vector.isfinite().all():
            raise InputError(f"the feature of {name!r} has a value that is not finite")
        yield vector
