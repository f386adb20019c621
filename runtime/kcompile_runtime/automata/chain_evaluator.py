"""A chain with the sweep for each device, built when it is first needed."""

from __future__ import annotations

import hashlib
from dataclasses import fields
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from kcompile_runtime.automata.chain import Chain
from kcompile_runtime.automata.inference import Backend
from kcompile_runtime.automata.pooling import Pools
from kcompile_runtime.automata.trellis import PlacedChain
from kcompile_runtime.errors import UnsupportedError
from kcompile_runtime.extras import require

_by_key: WeakValueDictionary[str, ChainEvaluator] = WeakValueDictionary()


class ChainEvaluator:
    """Equal chains share one. Its `key` stands for it in a custom operator's arguments."""

    def __init__(self, key: str, chain: Chain) -> None:
        self.key, self.chain = key, chain
        self._backends: dict[tuple[str, torch.device], Backend] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return evaluator_of_chain, (self.chain,)

    def backend(self, kernel: str, device: torch.device) -> Backend:
        """The kernel is "numba" or "triton"."""
        if (kernel, device) not in self._backends:
            # Tensors made under inference_mode could not serve later calls outside it.
            with torch.inference_mode(False):
                self._backends[kernel, device] = self._build(kernel, device)
        return self._backends[kernel, device]

    def _build(self, kernel: str, device: torch.device) -> Backend:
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
