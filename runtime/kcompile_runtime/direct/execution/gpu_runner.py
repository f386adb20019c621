"""Running a small plan on a CUDA card: one launch for its values, and one for their gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kcompile_runtime.circuit.trust import CHECKED_ROWS, Use, is_trusted
from kcompile_runtime.direct.execution import gpu_loops
from kcompile_runtime.direct.execution.scalar_program import is_small, scalar_program
from kcompile_runtime.direct.execution.spaces import negligible
from kcompile_runtime.direct.lowering.stages import StagePlan
from kcompile_runtime.torch_compat.eager import is_eager

ByTorch = Callable[[Sequence[Tensor]], Tensor]
"""The same values from torch's operations."""

_MOST_BLOCKS = 2048
_MOST_SCRATCH_NUMBERS = 2**26


def can_launch(plan: StagePlan) -> bool:
    return plan.operations <= gpu_loops.OPERATIONS and is_small(plan)


class LaunchedPlan:
    """`blocks` has the slots of each block of inputs. Tensors on the CPU need the interpreter."""

    def __init__(
        self, plan: StagePlan, blocks: Sequence[range], device: torch.device, dtype: torch.dtype
    ) -> None:
        program = scalar_program(plan, blocks, torch.finfo(dtype).max)
        self._device, self._dtype, self._roots = device, dtype, len(program.roots)
        numbers = [*program.constants, negligible(dtype)]
        constants = torch.tensor(numbers, dtype=dtype, device=device)
        tables = (torch.tensor(part, dtype=torch.int32, device=device) for part in program[1:])
        values = len(program.constants), len(program.adjoints), program.nodes.shape[1]
        depths = len(program.node_layers) - 1, len(program.sum_layers) - 1
        adjoints = self._roots, program.sums.shape[1]
        self._arguments = (constants, *tables, *values, *adjoints, *depths)
        self._row_size = 4 * sum(values) + sum(adjoints)

    def run(self, blocks: Sequence[Tensor], by_torch: ByTorch) -> Tensor:
        """Each rule's value, `[rows, rules]`, from blocks of `[rows, slots]`."""
        widths = [block.shape[1] for block in blocks]
        inputs = (blocks[0] if len(blocks) == 1 else torch.cat(list(blocks), 1)).to(self._dtype)

        def layered(joined: Tensor) -> Tensor:
            return by_torch(joined.split(widths, 1))

        launched: Callable[[Tensor], Tensor] = partial(_Launched.apply, self, layered)
        use = Use("rules as written", self._device, (self._dtype,))
        probes = partial(_probe, launched, inputs), partial(_probe, layered, inputs)
        if is_trusted(use, *probes, tolerance=1e-3):
            return launched(inputs.contiguous())
        return by_torch(blocks)

    def launch(self, inputs: Tensor, upstream: Tensor | None = None) -> Tensor:
        """The values, or with their gradient `upstream`, that of the inputs."""
        rows, is_interpreted = len(inputs), inputs.is_cpu
        out = inputs.new_empty((rows, self._roots) if upstream is None else inputs.shape)
        blocks = min(rows, _MOST_BLOCKS, _MOST_SCRATCH_NUMBERS // self._row_size)
        scratch = inputs.new_empty(blocks * self._row_size)
        seeds = (out, out, 0) if upstream is None else (upstream.contiguous(), out, 1)
        program = gpu_loops.row_program(is_interpreted)[(blocks,)]
        device = nullcontext() if is_interpreted else torch.cuda.device(self._device)
        with device, np.errstate(all="ignore"):
            program(scratch, inputs, *seeds, rows, *self._arguments, enable_fp_fusion=False)
        return out


def _probe(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, ...]:
    """Its values and gradient on a few rows, whatever the caller has set for autograd."""
    # Activation checkpointing would count the saved tensors, and miss them when it runs again.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        few = inputs[:CHECKED_ROWS].detach().clone(memory_format=torch.contiguous_format)
        values = function(few.requires_grad_())
        upstream = torch.arange(values.numel()).cos().view_as(values).to(values)
        return values.detach(), *torch.autograd.grad(values, few, upstream)


class _Launched(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: LaunchedPlan, again: Callable[[Tensor], Tensor], inputs: Tensor
    ) -> Tensor:
        ctx.plan, ctx.again = plan, again
        ctx.save_for_backward(inputs)
        return plan.launch(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, Tensor]:
        (inputs,), is_nested = ctx.saved_tensors, torch.is_grad_enabled()
        if not is_nested and is_eager(upstream):
            return None, None, ctx.plan.launch(inputs, upstream)
        with torch.enable_grad():
            values = ctx.again(inputs)
        return None, None, torch.autograd.grad(values, inputs, upstream, create_graph=is_nested)[0]
