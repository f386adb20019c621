"""What `kernel="auto"` does with tensors that are not on the CPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from kcompile_runtime.circuit import trust
from kcompile_runtime.circuit.interface import AS_COMPUTED, Job, Kernel, Runner
from kcompile_runtime.circuit.plan import Plan
from kcompile_runtime.torch_compat.precision import widest

_WORK_FOR_A_LAYER = 500_000
"""The terms x rows that the CPU kernel does while the torch kernel launches one layer."""
_LAYERS_FOR_THE_COLUMNS = 20


class ThroughCpu:
    """Copies a device's tensors to the CPU kernel, and the results back."""

    def __init__(self, cpu: Callable[[], Kernel]) -> None:
        self._cpu = cpu

    def prepare(self, job: Job) -> Runner:
        on_cpu = self._cpu().prepare(job)

        def run(scores: Tensor, direction: Tensor | None) -> tuple[Tensor, Tensor]:
            values, results = on_cpu(scores.cpu(), None if direction is None else direction.cpu())
            dtype = job.outcome.dtype or widest(scores.device)
            return values.to(dtype).to(scores.device), results.to(scores.device)

        return run


class WithoutTriton:
    """The CPU kernel, unless the work is large enough for the torch kernel to win."""

    def __init__(
        self, plan: Plan, device: torch.device, through_cpu: Kernel, layered: Callable[[], Kernel]
    ) -> None:
        self._through_cpu, self._layered = through_cpu, layered
        sweeps = plan.forward, plan.backward
        self._terms = sum(len(sweep.left) for sweep in sweeps) + 20 * plan.columns
        self._layers = sum(len(sweep.layers) for sweep in sweeps) + _LAYERS_FOR_THE_COLUMNS
        # Logarithms in float32 are not precise enough to be a default.
        self._has_float64 = widest(device) is torch.float64

    def prepare(self, job: Job) -> Runner:
        is_large = job.rows * self._terms > self._layers * _WORK_FOR_A_LAYER
        return (self._layered() if is_large and self._has_float64 else self._through_cpu).prepare(
            job
        )


class CheckedOnce:
    """The Triton kernel, once its first call of each kind on a card has agreed with the CPU's."""

    def __init__(
        self, device: torch.device, triton: Callable[[], Kernel], cpu: Kernel, otherwise: Kernel
    ) -> None:
        self._device, self._triton, self._cpu, self._otherwise = device, triton, cpu, otherwise

    def prepare(self, job: Job) -> Runner:
        use = trust.Use("circuits", self._device, (job.task, job.inputs, job.dtype))
        if use in trust.verdicts:
            return (self._triton() if trust.verdicts[use] else self._otherwise).prepare(job)
        if not job.rows:
            return self._otherwise.prepare(job)

        def run(scores: Tensor, direction: Tensor | None) -> tuple[Tensor, Tensor]:
            def probe(kernel: Kernel) -> tuple[Tensor, ...]:
                rows = min(job.rows, trust.CHECKED_ROWS)
                few = kernel.prepare(
                    job._replace(rows=rows, wants_columns=True, outcome=AS_COMPUTED)
                )
                results = few(scores[:rows], None if direction is None else direction[:rows])
                # Ties and draws may fall differently, and such a task's value is only a sign.
                return results[:1] if job.task.descends else results

            trust.is_trusted(use, lambda: probe(self._triton()), lambda: probe(self._cpu))
            return self.prepare(job)(scores, direction)

        return run
