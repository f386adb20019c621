"""Moving real predictions to the nearest point that meets the hard linear rules."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.direct.known_terms import KnownValues
from kcompile_runtime.direct.lowering.linear_conjuncts import LinearConjuncts
from kcompile_runtime.direct.lowering.linear_system import UNITS, LinearSystem
from kcompile_runtime.direct.rule_evaluator import sizes_of
from kcompile_runtime.errors import InputError, LimitError
from kcompile_runtime.inputs.tensors import Batch
from kcompile_runtime.ir.program import Program
from kcompile_runtime.solvers.affine_projection import AffineProjection
from kcompile_runtime.solvers.linear_solver import LinearSolver
from kcompile_runtime.solvers.projection_operator import key_of, projected
from kcompile_runtime.torch_compat.precision import widest
from kcompile_runtime.torch_compat.preparation import Preparable, preparation

MAX_SYSTEM = 2**22
"""The most numbers in the dense factors of one part: its outputs times its constraints."""
_KEPT_SYSTEMS = 16


class Projection:
    """The linear rules at one size, for one device."""

    def __init__(
        self, conjuncts: LinearConjuncts, sizes: dict[str, int], device: torch.device
    ) -> None:
        system = LinearSystem(conjuncts, sizes)
        _check_size(system)
        self.solver = LinearSolver(system, conjuncts.program.rules)
        self._key = key_of(self.solver)
        self._known = KnownValues(conjuncts.program, system.known) if system.known else None
        self._affine = AffineProjection(system, device) if system.is_affine else None

    def parameters(self, batch: Batch) -> Tensor | None:
        """What the batch's givens and discrete assignments decide."""
        return self._known(batch) if self._known else None

    def project(self, points: Tensor, batch: Batch, scales: Tensor | None = None) -> Tensor:
        """The nearest valid point to each row of `[rows, outputs]`, in the same type."""
        parameters = self.parameters(batch)
        if self._affine and scales is None:
            wide = widest(points.device)
            known = (
                points.new_ones(len(points), len(UNITS))
                if parameters is None
                else parameters[..., 0]
            )
            values = torch.cat([points.to(wide), known.to(wide)], 1)
            read = points, *batch.tensors.values()
            coarse = any(each.is_floating_point() and each.dtype != torch.float64 for each in read)
            with suppress(InputError):  # The solver names the rules that contradict each other.
                return self._affine.project(values, coarse).to(points.dtype)
        return projected(self._key, points, parameters, scales, list(batch.shape))


class Projector(Preparable):
    """A program's hard linear rules, ready at each size that was asked for."""

    def __init__(self, program: Program) -> None:
        self.conjuncts = LinearConjuncts(program)
        self.projections: dict[str, Projection] = {}

    def at_size(self, batch: Batch) -> Projection:
        domains = sorted({*self.conjuncts.unsized, *batch.sizes})
        sizes = tuple(zip(domains, sizes_of(batch, domains), strict=True))
        is_traced = torch.compiler.is_compiling()
        projection = None if is_traced else self.projections.get(_key(sizes, batch.device))
        while projection is None:  # Another thread may empty the cache in between.
            key = _prepare(self, sizes, batch.device)
            projection = self.projections.get(key)
        return projection


def _key(sizes: tuple[tuple[str, int], ...], device: torch.device) -> str:
    return f"{sizes} {device}"


@preparation
def _prepare(projector: Projector, sizes: tuple[tuple[str, int], ...], device: torch.device) -> str:
    key = _key(sizes, device)
    if key not in projector.projections:
        if len(projector.projections) >= _KEPT_SYSTEMS:
            projector.projections = {}
        projector.projections[key] = Projection(projector.conjuncts, dict(sizes), device)
    return key


def _check_size(system: LinearSystem) -> None:
    constraints, widths = system.part_sizes()
    # No more constraints than outputs are active at once.
    numbers = widths * (constraints if system.is_affine else np.minimum(constraints, widths))
    if numbers.max(initial=0) > MAX_SYSTEM:
        part = numbers.argmax()
        raise LimitError(
            f"{constraints[part]:,} constraints link {widths[part]:,} outputs, and project takes "
            f"at most {MAX_SYSTEM:,} for their product",
            hint="train with NumericLoss, which has no such limit",
        )
