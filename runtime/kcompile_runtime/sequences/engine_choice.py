"""The engine for rules over unsized domains or with factors."""

from __future__ import annotations

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.sequences.chain_engine import ChainEngine
from kcompile_runtime.sequences.padded_engine import PaddedEngine


def sequence_engine(compiled: Compiled) -> PaddedEngine:
    return ChainEngine(compiled)
