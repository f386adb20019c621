"""The real outputs nearest to a prediction that meet the hard linear equations."""

from __future__ import annotations

import weakref

from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.solvers.projection import Projector, project
from kcompile_runtime.torch_compat.preparation import preparation

_projectors: dict[int, Projector] = {}
"""By their engine's `id`, since `torch.compile` cannot look into a weak dictionary."""


def nearest_point(engine: Engine, x: Tensors, given: Given, partial: bool) -> Tensors:
    _find_equations(engine)
    return project(_projectors[id(engine)], engine.layout, x, given, partial)


@preparation
def _find_equations(engine: Engine) -> None:
    if id(engine) not in _projectors:
        _projectors[id(engine)] = Projector(engine.compiled.program)
        weakref.finalize(engine, _projectors.pop, id(engine))
