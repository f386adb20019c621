"""The ranking of assignments as a torch operation. It runs on the CPU, whatever the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kcompile_runtime.circuit.evaluator import CircuitEvaluator, evaluator_by_key
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.torch_compat.eager import is_eager
from kcompile_runtime.torch_compat.precision import widest


def rank(evaluator: CircuitEvaluator, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`Ranking.best` on tensors."""
    is_direct = not (torch.compiler.is_compiling() or logits.is_meta) and is_eager(logits)
    ranked: tuple[Tensor, Tensor] = (_rank if is_direct else _operator)(
        logits, evaluator.key, count
    )
    return ranked


def _rank(logits: Tensor, key: str, count: int) -> tuple[Tensor, Tensor]:
    evaluator, device = evaluator_by_key(key), logits.device
    if logits.shape[1:] != (evaluator.columns,):
        raise UnsupportedError("the scores do not fit the circuit")
    gaps, answers = map(torch.from_numpy, evaluator.ranking.best(logits.numpy(force=True), count))
    return gaps.to(widest(device)).to(device), answers.to(device)


def _shapes(logits: Tensor, _key: str, count: int) -> tuple[Tensor, Tensor]:
    gaps = logits.new_empty(count, logits.shape[0], dtype=widest(logits.device))
    return gaps, logits.new_empty(count, *logits.shape)


def _vmap(_info: Any, axes: Any, logits: Tensor, key: str, count: int) -> Any:
    """A mapped axis is just more rows."""
    logits = logits.movedim(axes[0], 0)
    ranked = _operator(logits.flatten(0, 1), key, count)
    return tuple(part.unflatten(1, logits.shape[:2]) for part in ranked), (1, 1)


_operator = torch.library.custom_op(
    "kcompile::rank", _rank, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(_shapes)
_operator.register_vmap(_vmap)
