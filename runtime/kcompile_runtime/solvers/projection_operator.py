"""The projection as a torch operation, with derivatives of every order.

With A y + b = 0 for the active constraints and W = 1 / scale², the point y and the multipliers u
solve W (y - x) + Aᵀu = 0. That system is symmetric, so its derivative is another solve of it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kcompile_runtime.solvers.linear_solver import LinearSolver, PointRows
from kcompile_runtime.torch_compat.eager import (
    has_memory,
    is_recorded,
    is_transformed,
    without_functorch,
)
from kcompile_runtime.torch_compat.precision import widest

Triple = tuple[Tensor, Tensor, Tensor]
_solvers: WeakValueDictionary[int, LinearSolver] = WeakValueDictionary()


def key_of(solver: LinearSolver) -> int:
    """What stands for the solver in an operator's arguments, while the solver lives."""
    _solvers[id(solver)] = solver
    return id(solver)


def projected(
    key: int, points: Tensor, parameters: Tensor | None, scales: Tensor | None, shape: list[int]
) -> Tensor:
    """Each row's nearest valid point. Errors name a row by its place in the batch's `shape`."""
    return _route(points, parameters, scales, None, None, key, shape)[0]


def as_rows(points: Tensor, parameters: Tensor | None, scales: Tensor | None) -> PointRows:
    single = points.dtype is torch.float32
    return PointRows(_array(points), _array(parameters), _array(scales), single)


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.numpy(force=True)


def _route(*arguments: Any) -> Triple:
    """Take the cheapest way in that serves the caller."""
    way: Callable[..., Triple]
    if torch.compiler.is_compiling():
        way = _operator
    elif is_transformed():
        way = _Solve.apply
    elif _needs_operator(arguments):
        way = _operator
    else:
        way = _eager if torch.is_grad_enabled() else _solve
    return way(*arguments)


def _needs_operator(arguments: tuple[Any, ...]) -> bool:
    tensors = (each for each in arguments[:5] if each is not None)
    return is_recorded() or any(tensor.is_meta or not has_memory(tensor) for tensor in tensors)


def _solve(
    points: Tensor,
    parameters: Tensor | None,
    scales: Tensor | None,
    sums: Tensor | None,
    is_active: Tensor | None,
    key: int,
    shape: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The points, the multipliers and the active set: the projection's, unless that is passed."""
    solver, rows, device = _solvers[key], as_rows(points, parameters, scales), points.device
    if is_active is None:
        moved, multipliers, active, endings = solver.project(rows)
        solver.check(rows, endings, shape)
    else:
        active = _array(is_active).copy()
        moved, multipliers = solver.solve_active(rows, _array(sums), active)
    if rows.single:
        moved = moved.astype(np.float32)
    found = torch.from_numpy(moved), torch.from_numpy(multipliers), torch.from_numpy(active)
    if points.is_cpu:
        return found
    return found[0].to(device), found[1].to(device, widest(device)), found[2].to(device)


def _shapes(points: Tensor, *others: Any) -> Triple:
    shape = points.shape[0], len(_solvers[others[-2]].graph.kinds)
    multipliers = points.new_empty(shape, dtype=widest(points.device))
    return points.new_empty(points.shape), multipliers, points.new_empty(shape, dtype=torch.bool)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Triple) -> None:
    points, parameters, scales, _, is_active, key, _ = inputs
    # The graph keeps the solver alive, since the rules may be dropped before `backward`.
    ctx.solver, ctx.is_projection = _solvers[key], is_active is None
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[2])
    # Most calls need only the active set, and their users may then change the result in place.
    kept = (points, *output[:2]) if any(ctx.needs_input_grad[1:3]) else ()
    ctx.save_for_backward(parameters, scales, output[2], *kept)
    ctx.points = points.shape, points.dtype


def _backward(ctx: Any, by_point: Tensor | None, by_multiplier: Tensor | None, _: Any) -> Any:
    parameters, scales, is_active, *kept = ctx.saved_tensors
    if by_point is None:
        by_point = is_active.new_zeros(ctx.points[0], dtype=ctx.points[1])
    start = by_point if scales is None else by_point * scales.square()
    moves, pulls, _ = _route(
        start, parameters, scales, by_multiplier, is_active, id(ctx.solver), []
    )
    by_parameter = by_scale = None
    if ctx.needs_input_grad[1]:
        system, device = ctx.solver.system, moves.device
        nodes, columns, places = (
            torch.tensor(array, device=device)
            for array in (system.entry_nodes, system.entry_columns, system.graph.parameters)
        )
        point = pad(kept[1], (0, 1), value=float(ctx.is_projection))[:, columns]
        entries = pulls[:, nodes] * point + kept[2][:, nodes] * pad(moves, (0, 1))[:, columns]
        entries = entries * torch.tensor(-system.graph.factors, dtype=entries.dtype, device=device)
        values = entries.new_zeros(parameters.shape[:2]).index_add(1, places, entries)
        by_parameter = pad(values[..., None], (0, 1))
    if ctx.needs_input_grad[2]:
        by_scale = 2 * moves * (kept[1] - kept[0]) / scales**3
    by_start = moves if scales is None else moves / scales.square()
    by_sum = pulls if ctx.needs_input_grad[3] else None
    return by_start, by_parameter, by_scale, by_sum, None, None, None


def _vmap(way: Callable[..., Triple], info: Any, axes: Any, *arguments: Any) -> Any:
    """A mapped axis is just more rows."""

    def as_more_rows(tensor: Tensor, axis: int | None) -> Tensor:
        size = info.batch_size
        return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    mapped = [
        as_more_rows(argument, axis) if isinstance(argument, Tensor) else argument
        for argument, axis in zip(arguments, axes, strict=True)
    ]
    results = way(*(each.flatten(0, 1) if isinstance(each, Tensor) else each for each in mapped))
    return tuple(result.unflatten(0, mapped[0].shape[:2]) for result in results), (0, 0, 0)


class _Solve(torch.autograd.Function):
    """For eager autograd and `torch.func`. It costs less than the operator, which tracers need."""

    setup_context = staticmethod(_remember)
    backward = staticmethod(_backward)
    vmap = staticmethod(partial(_vmap, _route))

    @staticmethod
    def forward(*arguments: Any) -> Triple:
        way: Callable[..., Triple] = _operator if _needs_operator(arguments) else _solve
        return way(*arguments)


_eager: Callable[..., Triple] = without_functorch(_Solve)

# The solver runs on the CPU, which a CUDA graph cannot replay.
_operator = torch.library.custom_op(
    "kcompile::project", _solve, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_operator.register_fake(_shapes)
_operator.register_autograd(_backward, setup_context=_remember)
_operator.register_vmap(partial(_vmap, _operator))
