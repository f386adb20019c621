"""The tables of scores that `Rules` holds, and how they are stored."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kcompile_runtime.errors import InputError, SourceError
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.program import Program


def stored_tables(compiled: Compiled) -> dict[str, Tensor]:
    """A table for each factor whose axes have sizes: as it was saved, or else zeros."""
    dtype = torch.get_default_dtype()
    return {
        name: torch.tensor(compiled.tables[name], dtype=dtype)
        if name in compiled.tables
        else torch.zeros(factor.shape)
        for name, factor in compiled.program.factors.items()
        if factor.sized
    }


def table_parameters(compiled: Compiled) -> nn.ParameterDict:
    held = nn.ParameterDict()
    for name, table in stored_tables(compiled).items():
        if hasattr(held, name):
            cause = f"a factor cannot be called '{name}', which torch's ParameterDict uses itself"
            raise SourceError(cause, compiled.program.factors[name].span)
        held[name] = nn.Parameter(table)
    return held


def tables_to_store(program: Program, held: nn.ParameterDict) -> dict[str, NDArray[np.float64]]:
    tables = {}
    for name, table in held.items():
        if name not in program.factors or table.shape != program.factors[name].shape:
            raise InputError(f"the rules have no factor {name!r} of shape {list(table.shape)}")
        if not (table < torch.inf).all():
            raise InputError(f"the factor '{name}' holds NaN or +inf, so the rules cannot be saved")
        tables[name] = table.detach().cpu().double().numpy()
    return tables


def table_numbering(program: Program) -> dict[str, list[str]]:
    """What each position on each axis of a held table stands for."""
    return {
        f"values on axis {at} of the factor {name}": list(map(axis.label, range(axis.size or 0)))
        for name, factor in program.factors.items()
        for at, axis in enumerate(factor.axes)
        if factor.sized and axis
    }
