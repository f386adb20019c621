"""Turning one call's tensors into a plan's blocks of inputs."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.direct.execution.spaces import LOGARITHMIC, PLAIN, Space
from kcompile_runtime.direct.lowering.blocks import Form, InputBlock
from kcompile_runtime.direct.lowering.reals import DOUBLE_ROUNDING, SINGLE_ROUNDING
from kcompile_runtime.direct.lowering.stages import Do
from kcompile_runtime.inputs.score_forms import (
    LOG_ZERO,
    bool_log_probs,
    bool_probs,
    choice_log_probs,
    choice_probs,
)
from kcompile_runtime.inputs.tensors import Batch, check_range, codes_of
from kcompile_runtime.ir.symbols import Kind, Role


class Call(NamedTuple):
    """Checked tensors, and the type of results from them.

    `inputs` is None for an assignment. `flat` is the prediction as `[rows, columns]`, if it is one.
    `scores` has its tensors in either form.
    """

    batch: Batch
    inputs: str | None = None
    dtype: torch.dtype = torch.float32
    flat: Tensor | None = None
    scores: tuple[Tensor, ...] = ()

    @property
    def rows(self) -> int:
        return math.prod(self.batch.shape)


def read_block(
    block: InputBlock, call: Call, dtype: torch.dtype, space: Space, any_shape: bool = False
) -> Tensor:
    """The block's slots, `[rows, slots]`. Plain zeros and ones stay bools, to save memory.

    With `any_shape`, only their order is sure: a reshape costs more than small rules do.
    """
    variable = block.variables[0]
    inputs = call.inputs if variable.role is Role.OUTPUT else None
    raw = _raw(block, call, inputs is not None, any_shape and not variable.domain)
    if variable.kind is Kind.REAL:
        return raw.to(dtype) if block.form is Form.VALUE else _rounding(raw, dtype)
    if block.form is Form.VALUE:
        return codes_of(variable, raw.device)[raw].to(dtype)
    complement = block.form is Form.COMPLEMENT
    if inputs is None:
        if variable.domain:
            raw = (raw[..., None] == torch.arange(variable.width, device=raw.device)).flatten(1)
        negate = _negate_once if any_shape else torch.logical_not
        truths = negate(raw) if complement else raw.bool()
        return truths if space is PLAIN else space.from_plain(truths.to(dtype))
    check_range(raw, inputs, variable.domain is None)
    if variable.domain is None:
        return bool_chances(raw if raw.dtype is dtype else raw.to(dtype), inputs, complement, space)
    chances = choice_chances(raw.to(dtype).unflatten(1, (-1, variable.width)), inputs, space)
    return (_others(chances, space) if complement else chances).flatten(1)


def _raw(block: InputBlock, call: Call, scores: bool, any_shape: bool) -> Tensor:
    if scores and call.flat is not None:
        whole = block.columns == ((0, call.flat.shape[1]),)
        parts = [call.flat if whole else call.flat[:, start:stop] for start, stop in block.columns]
    elif any_shape and len(block.variables) == 1:
        return call.batch.spread(block.variables[0], scores)
    else:
        tensors = (call.batch.rows(variable, scores) for variable in block.variables)
        parts = [tensor.reshape(call.rows, math.prod(tensor.shape[1:])) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _negate_once(truths: Tensor) -> Tensor:
    """What the rows share stays shared."""
    once = truths[tuple(slice(None if stride else 1) for stride in truths.stride())]
    return once.logical_not().expand_as(truths)


def _rounding(values: Tensor, dtype: torch.dtype) -> Tensor:
    coarse = values.is_floating_point() and values.dtype is not torch.float64
    sizes = values.detach().to(dtype).abs().nan_to_num(0, 0)
    return sizes * (SINGLE_ROUNDING if coarse else DOUBLE_ROUNDING)


def bool_chances(
    scores: Tensor, inputs: str, complement: bool = False, space: Space = PLAIN
) -> Tensor:
    """The probability that each bool is true, or false if `complement`."""
    return (bool_probs if space is PLAIN else bool_log_probs)(scores, inputs, complement)


def choice_chances(scores: Tensor, inputs: str, space: Space = PLAIN) -> Tensor:
    """The distribution over the last axis. It is even if every value is ruled out."""
    return (choice_probs if space is PLAIN else choice_log_probs)(scores, inputs)


def _others(chances: Tensor, space: Space) -> Tensor:
    """The sum of each value's rivals. Only the likeliest value's would cancel in a subtraction."""
    top = chances.argmax(-1, keepdim=True) == torch.arange(chances.shape[-1], device=chances.device)
    rivals = chances.masked_fill(top, LOG_ZERO if space is LOGARITHMIC else 0)
    whole = space.total(chances, [-1])[..., None]
    rest = space.operations[Do.SUBTRACT](whole, rivals)
    return torch.where(top, space.total(rivals, [-1])[..., None], rest)
