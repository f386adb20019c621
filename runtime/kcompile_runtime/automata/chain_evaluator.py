"""A chain with the sweep for each device, built when it is first needed."""

from __future__ import annotations

import hashlib
import warnings
from dataclasses import fields
from importlib.util import find_spec
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from kcompile_runtime.automata.chain import Chain
from kcompile_runtime.automata.inference import Backend, Inference
from kcompile_runtime.automata.pooling import Pools
from kcompile_runtime.automata.trellis import PlacedChain
from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.extras import require

_CPU = torch.device("cpu")
_by_key: WeakValueDictionary[str, ChainEvaluator] = WeakValueDictionary()


class ChainEvaluator:
    """Equal chains share one. Its `key` stands for it in a custom operator's arguments."""

    def __init__(self, key: str, chain: Chain) -> None:
        self.key, self.chain = key, chain
        self._backends: dict[tuple[str, torch.device], Backend] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return evaluator_of_chain, (self.chain,)

    def backend(self, kernel: str, device: torch.device) -> Backend:
        """It is on the CPU for a device that has no sweep of its own."""
        if (kernel, device) not in self._backends:
            # Tensors made under inference_mode could not serve later calls outside it.
            with torch.inference_mode(False):
                self._backends[kernel, device] = self._build(kernel, device)
        return self._backends[kernel, device]

    def _build(self, kernel: str, device: torch.device) -> Backend:
        if kernel == "auto":
            on_cpu = self.backend("numba", _CPU)
            has_triton = device.type == "cuda" and find_spec("triton")
            return self._checked(device, on_cpu) if has_triton else on_cpu
        sweep: Any
        if kernel == "triton":
            require("triton", "triton")
            from kcompile_runtime.automata.gpu_trellis import GpuTrellis, check_device

            check_device(device)
            sweep = GpuTrellis
        elif device.type == "cpu":
            from kcompile_runtime.automata.cpu_trellis import CpuTrellis

            sweep = CpuTrellis
        else:
            raise UnsupportedError(f"the numba kernel takes CPU tensors, and these are on {device}")
        chain = self.chain
        pools = None if chain.pools is None else Pools(torch.tensor(chain.pools, device=device))
        return Backend(PlacedChain(chain, torch.tensor(chain.labels, device=device)), pools, sweep)

    def _checked(self, device: torch.device, on_cpu: Backend) -> Backend:
        """The Triton sweep, if it runs on this card and agrees with the CPU's."""
        try:
            on_card = self.backend("triton", device)
            torch.testing.assert_close(_probe(on_card), _probe(on_cpu))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing C compiler, an old card or driver, and more.
            cause = f"the triton kernel fails on {device}, so a slower one runs: {error}"
            warnings.warn(cause, stacklevel=2)
            return on_cpu
        return on_card


def _probe(backend: Backend) -> list[torch.Tensor]:
    chain, device = backend.placed.chain, backend.placed.labels.device
    values = chain.values
    scores = torch.arange(16 * values, dtype=torch.float32, device=device).sin().view(2, 8, values)
    lengths = torch.tensor([8, 5], device=device)
    inference = Inference(backend, Task.LOG_PROB, scores, lengths, None, None)
    gradient = inference.gradients(np.ones(2), False)[0]
    return [inference.result().cpu(), gradient.cpu()]


def evaluator_of_chain(chain: Chain) -> ChainEvaluator:
    digest = hashlib.sha256()
    for field in fields(chain):
        part = getattr(chain, field.name)
        array = np.asarray(-1 if part is None else part)
        digest.update(repr(array.shape).encode() + array.tobytes())
    key = digest.hexdigest()
    return _by_key.setdefault(key, ChainEvaluator(key, chain))


def chain_by_key(key: str) -> ChainEvaluator:
    if key not in _by_key:
        raise UnsupportedError("a compiled graph uses rules that are not loaded in this process")
    return _by_key[key]
