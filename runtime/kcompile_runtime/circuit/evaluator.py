"""A circuit with its plan and kernels, each built when it is first needed."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import groupby
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
import torch

from kcompile_runtime.circuit.automatic import CheckedOnce, ThroughCpu, WithoutTriton
from kcompile_runtime.circuit.interface import Job, Kernel, Runner, Task
from kcompile_runtime.circuit.near_certain import NearCertain
from kcompile_runtime.circuit.plan import Plan, Run, Source, make_plan
from kcompile_runtime.circuit.ranking import Ranking
from kcompile_runtime.circuit.smoothing import smooth
from kcompile_runtime.circuit.tensor.torch_kernel import LayeredKernel
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.extras import require
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.gate_graph import Circuit

KERNELS = ("auto", "numba", "torch", "triton")

Evaluator = TypeVar("Evaluator", bound="CircuitEvaluator")

_by_key: WeakValueDictionary[str, CircuitEvaluator] = WeakValueDictionary()


class CircuitEvaluator:
    """Equal circuits share one. Its `key` stands for it in a custom operator's arguments."""

    def __init__(self, key: str, circuit: Circuit, runs: tuple[Run, ...]) -> None:
        self.key, self.circuit, self.runs = key, circuit, runs
        self.columns = sum(run.variables * run.width for run in runs)
        self._kernels: dict[tuple[str, torch.device], Kernel] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return evaluator_of, (self.circuit, self.runs)

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.circuit, self.runs)

    @cached_property
    def unconstrained(self) -> CircuitEvaluator:
        """The same variables under no rule."""
        true = np.zeros(1, bool), np.zeros(2, np.int64), np.zeros(0, np.int64)
        return evaluator_of(Circuit(self.circuit.sizes, *true), self.runs)

    @cached_property
    def smoothed(self) -> CircuitEvaluator:
        is_output = [run.source in (Source.BOOL, Source.CHOICE) for run in self.runs]
        wanted = np.repeat(np.array(is_output, bool), [run.variables for run in self.runs])
        return evaluator_of(smooth(self.circuit, wanted), self.runs)

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking(self.smoothed.plan)

    def prepare(self, kernel: str, device: torch.device, job: Job) -> Runner:
        if job.task is Task.RELATIVE_LOG_PROB:
            return self._near_certain.prepare(self._kernel(kernel, device), job)
        return (self.smoothed if job.task.smooth else self)._kernel(kernel, device).prepare(job)

    @cached_property
    def _near_certain(self) -> NearCertain:
        return NearCertain(self.plan)

    def _kernel(self, name: str, device: torch.device) -> Kernel:
        if (name, device) not in self._kernels:
            # Tensors made under inference_mode could not serve later calls outside it.
            with torch.inference_mode(False):
                self._kernels[name, device] = self._build(name, device)
        return self._kernels[name, device]

    def _build(self, name: str, device: torch.device) -> Kernel:
        def other(name: str, device: torch.device = device) -> Callable[[], Kernel]:
            return partial(self._kernel, name, device)

        if name == "numba":
            if device.type != "cpu":
                cause = f"the numba kernel takes CPU tensors, and these are on {device}"
                raise UnsupportedError(cause)
            from kcompile_runtime.circuit.cpu.cpu_kernel import NativeKernel

            return NativeKernel(self.plan)
        if name == "triton":
            require("triton", "triton")
            from kcompile_runtime.circuit.gpu.launch import TritonKernel
            from kcompile_runtime.circuit.gpu.packed_plan import ARITY

            return TritonKernel(make_plan(self.circuit, self.runs, ARITY), device)
        cpu = other("numba", torch.device("cpu"))
        if name == "torch" or device.type == "meta":
            return LayeredKernel(self.plan, device, ThroughCpu(cpu))
        if device.type == "cpu":
            return cpu()
        without_triton = WithoutTriton(self.plan, device, ThroughCpu(cpu), other("torch"))
        if device.type != "cuda" or not find_spec("triton"):
            return without_triton
        return CheckedOnce(device, other("triton"), ThroughCpu(cpu), without_triton)


def evaluator_of(circuit: Circuit, runs: tuple[Run, ...]) -> CircuitEvaluator:
    digest = hashlib.sha256(repr((runs, len(circuit.is_or))).encode())
    for array in (circuit.is_or, circuit.starts, circuit.children):
        digest.update(array.tobytes())
    key = digest.hexdigest()
    return registered(CircuitEvaluator(key, circuit, runs))


def registered(evaluator: Evaluator) -> Evaluator:
    """The one evaluator that has this one's key."""
    return cast(Evaluator, _by_key.setdefault(evaluator.key, evaluator))


def evaluator_by_key(key: str) -> CircuitEvaluator:
    if key not in _by_key:
        raise UnsupportedError("a compiled graph uses rules that are not loaded in this process")
    return _by_key[key]


def runs_of(compiled: Compiled) -> tuple[Run, ...]:
    """The circuit's variables, as kernels read them."""
    table = compiled.table
    single = [
        *(
            Run(
                Source.CHOICE if variable.domain else Source.BOOL,
                variable.choices,
                variable.elements,
            )
            for variable in table.outputs
        ),
        *(Run(Source.OBSERVED, variable.choices, variable.elements) for variable in table.observed),
        Run(Source.INDICATOR, 2, table.indicators),
    ]
    alike = groupby((run for run in single if run.variables), lambda run: (run.source, run.size))
    return tuple(Run(*kind, sum(run.variables for run in runs)) for kind, runs in alike)
