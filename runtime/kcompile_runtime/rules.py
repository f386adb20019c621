"""`Rules`: compiled knowledge as a module."""

from __future__ import annotations

from torch import nn

from kcompile_runtime.files import FilePath
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.tensors import Layout


class Rules(nn.Module):
    """Compiled rules, and the questions that they answer."""

    def __init__(self, compiled: Compiled) -> None:
        super().__init__()
        self.compiled = compiled
        self.program = compiled.program
        self.layout = Layout(self.program)


def load(path: FilePath) -> Rules:
    """Read and verify a compiled file."""
    from kcompile_runtime.artifact import read_artifact

    return Rules(read_artifact(path))
