"""The engine for each way in which rules can be compiled."""

from __future__ import annotations

from kcompile_runtime.engines.convolution_engine import ConvolutionEngine
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.engines.exact_engine import ExactEngine
from kcompile_runtime.engines.split_engine import SplitEngine
from kcompile_runtime.ir.compiled import Compiled, Mode

_ENGINES: dict[Mode, type[Engine]] = {
    Mode.NO_CIRCUIT: Engine,
    Mode.ON_DEMAND: Engine,
    Mode.EXACT: ExactEngine,
    Mode.SPLIT: SplitEngine,
    Mode.CONVOLUTION: ConvolutionEngine,
}


def make_engine(compiled: Compiled) -> Engine:
    return _ENGINES[compiled.mode](compiled)
