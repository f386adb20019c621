"""Running the Triton sweeps on tensors. The host waits once, for the totals."""

from __future__ import annotations

from math import log
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from kcompile_runtime.automata import gpu_sweeps
from kcompile_runtime.automata.chain import Floats
from kcompile_runtime.automata.trellis import Problem
from kcompile_runtime.errors import UnsupportedError

_TILE = 4096
"""The arcs that a block holds at a time."""
_ARCS_FOR_A_WARP = 512
_FUSED = {"enable_fp_fusion": True}


def check_device(device: torch.device) -> None:
    if device.type != ("cpu" if triton.knobs.runtime.interpret else "cuda"):
        raise UnsupportedError(f"the triton kernel takes CUDA tensors, and these are on {device}")


def block_shape(states: int, classes: int) -> dict[str, int]:
    padded, letters = (max(16, 1 << (count - 1).bit_length()) for count in (states, classes))
    chunk = min(padded, _TILE // padded)
    warps = max(1, padded * chunk // _ARCS_FOR_A_WARP)
    return {"STATES": padded, "CLASSES": letters, "CHUNK": chunk, "num_warps": warps, **_FUSED}


class GpuTrellis:
    def __init__(self, problem: Problem) -> None:
        self._problem, chain, scores = problem, problem.placed.chain, problem.scores
        rows, positions, classes = scores.shape
        self._sizes = rows, problem.runs, positions, classes, chain.states, chain.width
        self._shape = block_shape(chain.states, classes)
        planes = (1 if problem.maximise else 3, rows, problem.runs, positions, chain.width)
        trellis = scores.new_zeros(planes, dtype=torch.float64).expand(3, *planes[1:])
        self._planes, totals = trellis.unbind(), trellis.new_empty(3, rows)
        arcs = torch.from_numpy(np.stack(problem.arcs[:2])).to(scores.device)
        self._tables = problem.lengths, problem.placed.labels, *arcs.unbind()
        target = problem.lengths if problem.target is None else problem.target
        arguments = scores, target, *self._tables, *self._planes, totals, log(problem.floor)
        self._launch(gpu_sweeps.sweep_forward, *arguments, MAXIMISE=problem.maximise)
        on_host = totals.numpy(force=True)
        self.totals, self.lengths = on_host[:2], on_host[2].astype(np.int64)

    def gradients(self, upstream: Floats, wants_flows: bool) -> tuple[Tensor, Floats | None]:
        problem, exps = self._problem, self._planes[1]
        width, weights = exps.shape[-1], self._tables[3]
        posteriors, ratios = torch.empty_like(exps), torch.zeros_like(exps)
        gradient, flows = exps.new_zeros(problem.scores.shape), torch.zeros_like(weights)
        inputs = problem.scores, *self._tables, *self._planes, torch.from_numpy(upstream).to(exps)
        outputs = posteriors, ratios, gradient, flows
        self._launch(gpu_sweeps.sweep_backward, *inputs, *outputs, log(problem.floor))
        if wants_flows:
            flows[:width].addcmul_(exps.view(-1, width).T @ ratios.view(-1, width), weights[:width])
        return gradient.to(problem.scores.dtype), flows.numpy(force=True) if wants_flows else None

    def descend(self, uniforms: Tensor | None) -> Tensor:
        rows, _, positions, _, states, width = self._sizes
        alphas, draws = self._planes[0], 1 if uniforms is None else len(uniforms)
        letters = alphas.new_zeros((draws, rows, positions), dtype=torch.int64)
        tensors = *self._tables[:3], alphas, alphas if uniforms is None else uniforms, letters
        with self._on_device():
            gpu_sweeps.descend[(draws * rows,)](
                *tensors,
                *(rows, positions, states, width),
                STATES=self._shape["STATES"],
                DRAWS=uniforms is not None,
                num_warps=1,
                **_FUSED,
            )
        return letters

    def alphas(self) -> Tensor:
        return self._planes[0][:, 0, :, : self._problem.placed.chain.states]

    def _launch(self, program: Any, *arguments: Any, **constants: Any) -> None:
        with self._on_device():
            program[self._sizes[:2]](*arguments, *self._sizes, **self._shape, **constants)

    def _on_device(self) -> Any:
        """Triton launches on the current card. Its interpreter computes with NumPy."""
        scores = self._problem.scores
        return np.errstate(all="ignore") if scores.is_cpu else torch.cuda.device(scores.device)
