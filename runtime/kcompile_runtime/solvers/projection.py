"""Moving real predictions to the nearest point that meets the hard linear equations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import block_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from kcompile_runtime.direct.execution.spaces import extreme
from kcompile_runtime.direct.lowering.equations import Equations
from kcompile_runtime.direct.lowering.reals import EQUATION_ROUNDINGS
from kcompile_runtime.direct.rule_evaluator import sizes_of
from kcompile_runtime.errors import LimitError, UnsupportedError, listing
from kcompile_runtime.inputs.tensors import Given, Layout, Tensors, codes_of, require, result_dtype
from kcompile_runtime.ir.omissions import omission
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Kind
from kcompile_runtime.torch_compat.precision import widest
from kcompile_runtime.torch_compat.preparation import Preparable, preparation

MAX_SYSTEM = 2**22
"""The most equations times unknowns in one linked system, which is inverted as a dense matrix."""
# The residuals that rounding explains, as shares of the size of an equation's terms: what
# `satisfied` allows below float64, less the result's own rounding, and what solving leaves in all
# the equations that are linked.
_COARSE_ROUNDING, _SOLVING_ROUNDING = (EQUATION_ROUNDINGS - 1) * 2.0**-24, 1e-13
_REDUNDANT = 1 - 1e-9
_KEPT_SYSTEMS = 16


class _System:
    """The equations at one size. Independent parts of one shape are solved together."""

    def __init__(self, equations: Equations, sizes: dict[str, int], device: torch.device) -> None:
        matrix, self.unknowns = equations.matrix(sizes)
        # Rows of like size keep the rank from depending on the units of an equation.
        norms = np.sqrt(matrix[:, : self.unknowns].power(2).sum(1))
        matrix = (matrix * (1 / np.where(norms > 0, norms, 1))[:, None]).tocsr()
        self.count, entries, dtype = matrix.shape[0], matrix.tocoo(), widest(device)
        self.rows = torch.tensor(entries.row, dtype=torch.int64, device=device)
        self.columns = torch.tensor(entries.col, dtype=torch.int64, device=device)
        self.coefficients = torch.tensor(entries.data, dtype=dtype, device=device)
        self.parts: list[tuple[Tensor, Tensor, Tensor]] = []
        # An equation that no others imply has a leverage of 1, and is always met.
        leverage, linked = torch.zeros(self.count, dtype=torch.float64), torch.arange(self.count)
        for rows, columns, dense in _independent_parts(matrix[:, : self.unknowns]):
            inverse = torch.linalg.pinv(dense)
            leverage[rows] = (inverse.mT * dense).sum(2).ravel()
            linked[rows] = rows[:: dense.shape[1]].repeat_interleave(dense.shape[1])
            self.parts.append((rows.to(device), columns.to(device), inverse.to(device, dtype)))
        redundant = leverage < _REDUNDANT
        self.can_contradict = bool(redundant.any())
        self.redundant, self.linked = redundant.to(device), linked.to(device)

    def project(self, values: Tensor, precise: bool, coarse: bool) -> Tensor:
        """Move the unknowns among `[rows, columns]`. A second step removes the first's rounding."""
        moved = (
            self._step(self._step(values)) if precise or self.can_contradict else self._step(values)
        )
        if self.can_contradict:
            self._check(self._terms(values.detach()), self._terms(moved.detach()), coarse)
        return moved[:, : self.unknowns]

    def _check(self, before: Tensor, after: Tensor, coarse: bool) -> None:
        """Refuse a residual that the rounding in its own linked system does not explain."""
        slack = _COARSE_ROUNDING * coarse * self._totals(after.abs()) * self.redundant
        slack = slack + _SOLVING_ROUNDING * self._totals(before.abs() + after.abs())
        slack = extreme(slack.T, self.linked, self.count, greatest=True)[self.linked].T
        misses = self._totals(after).abs()
        cause = "the equations contradict each other: each must have a residual of 0"
        require(~(misses > slack) | ~self.redundant, misses, cause)

    def _step(self, values: Tensor) -> Tensor:
        residuals = self._totals(self._terms(values))
        for rows, columns, inverse in self.parts:
            own = residuals.index_select(1, rows).unflatten(1, (len(inverse), -1))
            step = torch.bmm(own.transpose(0, 1), inverse.mT).transpose(0, 1)
            values = values.index_add(1, columns, step.flatten(1), alpha=-1)
        return values

    def _terms(self, values: Tensor) -> Tensor:
        return values.index_select(1, self.columns) * self.coefficients

    def _totals(self, terms: Tensor) -> Tensor:
        return terms.new_zeros(len(terms), self.count).index_add(1, self.rows, terms)


class Projector(Preparable):
    """A program's hard linear equations, with their solution at each size that was asked for."""

    def __init__(self, program: Program) -> None:
        self.equations = Equations(program)
        self.systems: dict[str, _System] = {}
        self.left_out = list(self.equations.left_out)
        if not self.equations.found:
            raise UnsupportedError(
                "project needs a hard linear equation over real outputs that always has to hold"
                + (f", and cannot honour {listing(self.left_out)}" if self.left_out else ""),
                hint="NumericLoss covers inequalities, guards and soft rules",
            )


def project(
    projector: Projector, layout: Layout, x: Tensors, given: Given, partial: bool
) -> Tensors:
    """`x`, with its reals moved by the least Euclidean distance. Other outputs stay as they are."""
    if projector.left_out and not partial:
        reason = "it meets only linear equations over real outputs that always have to hold"
        raise omission("project", projector.left_out, reason, "a loss can penalise the rest")
    equations = projector.equations
    batch = layout.predictions(x)
    dtype = result_dtype(*batch.tensors.values())
    layout.add_givens(batch, given, equations.givens)
    domains = sorted({*equations.unsized, *batch.sizes})
    sizes = tuple(zip(domains, sizes_of(batch, domains), strict=True))
    system = None
    while system is None:  # Another thread may empty the cache in between.
        key = _solve(projector, sizes, batch.device)
        system = projector.systems.get(key)
    rows, wide = math.prod(batch.shape), widest(batch.device)
    parts = []
    for variable in equations.outputs + equations.givens:
        values = batch.rows(variable)
        if variable.kind is Kind.CHOICE:
            values = codes_of(variable, values.device)[values]
        parts.append(values.reshape(rows, math.prod(values.shape[1:])).to(wide))
    read = (batch.tensors[variable.name] for variable in equations.outputs + equations.givens)
    coarse = any(each.is_floating_point() and each.dtype is not torch.float64 for each in read)
    moved = system.project(
        torch.cat([*parts, parts[0].new_ones(rows, 1)], 1), precise=dtype is wide, coarse=coarse
    )
    widths = [part.shape[1] for part in parts[: len(equations.outputs)]]
    for variable, values in zip(equations.outputs, moved.split(widths, 1), strict=True):
        batch.tensors[variable.name] = values.reshape(batch.tensors[variable.name].shape).to(dtype)
    if isinstance(x, Tensor):
        return layout.flatten(batch)
    return {output.name: batch.tensors[output.name] for output in layout.outputs}


@preparation
def _solve(projector: Projector, sizes: tuple[tuple[str, int], ...], device: torch.device) -> str:
    key = f"{sizes} {device}"
    if key not in projector.systems:
        if len(projector.systems) >= _KEPT_SYSTEMS:
            projector.systems = {}
        projector.systems[key] = _System(projector.equations, dict(sizes), device)
    return key


def _independent_parts(matrix: Any) -> list[tuple[Tensor, ...]]:
    """For each shape of linked system: the rows, the columns and the dense matrix of each."""
    count = matrix.shape[0]
    if not matrix.nnz:
        return []
    total, labels = connected_components(block_array([[None, matrix], [matrix.T, None]]))
    sides = labels[:count], labels[count:]
    orders = [np.argsort(side, kind="stable") for side in sides]
    lengths = np.stack([np.bincount(side, minlength=total) for side in sides], 1)
    starts = lengths.cumsum(0) - lengths
    parts = []
    for shape in np.unique(lengths[lengths.all(1)], axis=0):
        if shape.prod() > MAX_SYSTEM:
            raise LimitError(
                f"{shape[0]:,} equations link {shape[1]:,} outputs, and project takes at most "
                f"{MAX_SYSTEM:,} for their product",
                hint="train with NumericLoss, which has no such limit",
            )
        alike = starts[(lengths == shape).all(1)]
        rows, columns = (orders[k][alike[:, k, None] + np.arange(shape[k])] for k in range(2))
        entries = matrix[rows.ravel()][:, columns.ravel()].tocoo()
        dense = np.zeros((rows.size, shape[1]))
        dense[entries.row, entries.col % shape[1]] = entries.data
        arrays = rows.ravel(), columns.ravel(), dense.reshape(-1, *shape)
        parts.append(tuple(map(torch.from_numpy, arrays)))
    return parts
