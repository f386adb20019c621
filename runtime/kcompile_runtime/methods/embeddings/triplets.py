"""Pairs of a satisfying and a violating assignment, and how well distances tell them apart."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.methods.embeddings.atoms import Atoms, atoms_of, models_of

_CELLS_AT_ONCE = 2**21
_TRIES_FOR_EACH_PAIR = 16
_FEWEST_TRIES = 2**14


class Pairs(NamedTuple):
    """Bool tensors `[..., pairs, atoms]`. With the rules themselves, a pair is a triplet."""

    valid: Tensor
    invalid: Tensor


def draw_pairs(compiled: Compiled, count: int, far: float = 0.25) -> Pairs | None:
    """`count` pairs, or None if no violating assignment turns up.

    A valid assignment is an exact sample. Its partner is a *near miss*, which differs from it in
    one variable, or else, in the share `far` of the tries, is drawn anew in every variable.
    """
    atoms, models = atoms_of(compiled), models_of(compiled)
    rows = max(1, min(4 * count, _CELLS_AT_ONCE // len(atoms.names)))
    found: list[Pairs] = []
    tries = total = 0
    usual_tries = _TRIES_FOR_EACH_PAIR * count
    # The search goes on for longer while it has found nothing.
    while total < count and tries < (usual_tries if total else max(usual_tries, _FEWEST_TRIES)):
        # Uniform models are much alike: in a hierarchy, every label with descendants is on. So
        # each row leans its own way, and the rows together reach sparse and dense models alike.
        logits = 2 * torch.randn(rows, 1) + torch.randn(rows, len(atoms.names))
        valid = models.sample(logits) > 0
        changed = _change(valid, atoms, torch.rand(rows, 1) < far)
        broken = ~models.include(changed.float())
        found.append(Pairs(valid[broken], changed[broken]))
        tries, total = tries + rows, total + len(found[-1].valid)
    if not total:
        return None
    chosen = torch.arange(count) % total
    return Pairs(*(torch.cat(side)[chosen] for side in zip(*found, strict=True)))


def nothing_to_separate() -> UnsupportedError:
    return UnsupportedError(
        "found no assignment that breaks the hard rules, so there is nothing to separate",
        hint="for soft rules, or rules that are very rarely broken, use SemanticLoss",
    )


def _change(rows: Tensor, atoms: Atoms, everywhere: Tensor) -> Tensor:
    """Each row with one variable at another value, or with all of them at random values."""
    owners, is_bool = atoms.owners, atoms.is_bool
    values = torch.rand(rows.shape) < 0.5
    values = torch.where(everywhere, values, ~rows)
    if atoms.has_choices:
        draws = torch.rand(rows.shape, dtype=torch.float64) - (rows & ~everywhere).double()
        highest = draws.scatter_reduce(
            1, owners.expand_as(draws), draws, "amax", include_self=False
        )
        winners = draws == highest[:, owners]
        values = torch.where(is_bool, values, winners)
    picked = owners == torch.randint(atoms.scalars, (len(rows), 1))
    return torch.where(everywhere | picked, values, rows)


def triplet_loss(valid: Tensor, invalid: Tensor) -> Tensor:
    """max(d(rules, valid) - d(rules, invalid) + 1, 0), averaged, from the two distances."""
    return (valid - invalid + 1).relu().mean()


def auc(valid: Tensor, invalid: Tensor) -> float:
    """The chance that a valid assignment is nearer than an invalid one, a tie counting a half.

    Both are distances `[..., assignments]`, compared within each leading index.
    """
    ranked, invalid = valid.sort().values, invalid.contiguous()
    nearer = torch.searchsorted(ranked, invalid) + torch.searchsorted(ranked, invalid, right=True)
    return nearer.double().mean().item() / (2 * valid.shape[-1])
