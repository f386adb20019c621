"""The derivatives of a call's reals by its givens, through autograd."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kcompile_runtime.direct.lowering.derivative_variables import Path
from kcompile_runtime.errors import InputError
from kcompile_runtime.inputs.tensors import Batch
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Role, Variable


def add_derivatives(
    program: Program,
    wanted: Mapping[Path, Variable],
    outputs: Batch,
    batch: Batch,
    given: Mapping[str, Any],
) -> None:
    """Add the `wanted` to a batch that has its givens. Call it with autograd on.

    A row's outputs depend on its own givens alone, so one backward pass serves all the rows.
    """
    found: dict[Path, Tensor] = {}
    for prefix in dict.fromkeys(path[:-1] for path in wanted):
        variable = program.variables[prefix[0]]
        is_output = variable.role is Role.OUTPUT
        values = found[prefix] if prefix[1:] else (outputs if is_output else batch).spread(variable)
        paths = [path for path in wanted if path[:-1] == prefix]
        inputs = [_input(program.variables[path[-1]], given, batch) for path in paths]
        jacobians = _jacobians(values, inputs, len(batch.shape))
        for path, tensor, jacobian in zip(paths, inputs, jacobians, strict=True):
            if jacobian is None:
                if is_output and not prefix[1:] and values.numel():
                    raise InputError(
                        f"autograd finds no path from '{path[1]}' to '{path[0]}'",
                        hint=f"compute '{path[0]}' outside no_grad, from the very tensor that is "
                        f"passed as '{path[1]}', after calling requires_grad_() on it",
                    )
                jacobian = values.new_zeros((*values.shape, *tensor.shape[len(batch.shape) :]))
            found[path] = jacobian.to(batch.device)
            batch.add(wanted[path], found[path])


def _input(variable: Variable, given: Mapping[str, Any], batch: Batch) -> Tensor:
    """The user's own tensor, since a copy on another device is not in the network's graph."""
    tensor, name = given[variable.name], variable.name
    if not (isinstance(tensor, Tensor) and tensor.requires_grad):
        raise InputError(
            f"a derivative by '{name}' needs a tensor that requires a gradient",
            hint=f"call {name}.requires_grad_() before the network reads it",
        )
    if tuple(tensor.shape[: tensor.dim() - len(variable.axes)]) != batch.shape:
        raise InputError(
            f"a derivative by '{name}' needs its value in each row of {list(batch.shape)}, "
            f"and it has shape {list(tensor.shape)}",
            hint="expand it before the network reads it",
        )
    return tensor


def _jacobians(values: Tensor, inputs: list[Tensor], lead: int) -> list[Tensor | None]:
    """`[*batch, *own shape, *input's shape]` for each input, or None if it has no effect."""
    if not (values.requires_grad and values.numel()):
        return [None] * len(inputs)
    shape = values.shape[lead:]
    columns = values.flatten(lead).unbind(-1) if shape else [values]
    passes = [
        torch.autograd.grad(
            column, inputs, torch.ones_like(column), create_graph=True, allow_unused=True
        )
        for column in columns
    ]
    return [
        torch.stack(slopes, lead).unflatten(lead, shape)
        if shape and slopes[0] is not None
        else slopes[0]
        for slopes in zip(*passes, strict=True)
    ]
