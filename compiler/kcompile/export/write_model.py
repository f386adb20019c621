"""A standalone query as an ONNX model or a `.pt2` program, with a free batch size."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from kcompile_runtime import __version__
from kcompile_runtime.errors import LimitError
from kcompile_runtime.extras import require
from kcompile_runtime.ir.symbols import Kind
from kcompile_runtime.rules import Rules
from kcompile_runtime.storage.replacing import WRITER

_OPSET = 18
_EXAMPLE_ROWS = 3
"""torch takes a size of 0 or 1 to be fixed."""
_MOST_ONNX_BYTES = 2**31 - 1
_DTYPES = {Kind.BOOL: torch.bool, Kind.CHOICE: torch.int64, Kind.REAL: torch.float32}


def example_inputs(rules: Rules) -> dict[str, Tensor]:
    """The graph's inputs by name: the flat tensor, and then the givens."""
    givens = {
        given.name: torch.zeros(_EXAMPLE_ROWS, *given.shape, dtype=_DTYPES[given.kind])
        for given in rules.layout.givens
    }
    return {_unused("x", givens): torch.zeros(_EXAMPLE_ROWS, rules.layout.width), **givens}


def output_name(query: str, inputs: dict[str, Tensor]) -> str:
    return _unused(query, inputs)


def as_pt2(module: torch.nn.Module, inputs: dict[str, Tensor]) -> bytes:
    stream = io.BytesIO()
    torch.export.save(_traced(module, inputs), stream, extra_files={WRITER: __version__})
    return stream.getvalue()


def as_onnx(module: torch.nn.Module, inputs: dict[str, Tensor], output: str) -> bytes:
    optimizer = require("onnxscript.optimizer", "onnx")
    with _quietly():
        program = torch.onnx.export(
            _traced(module, inputs), opset_version=_OPSET, optimize=False, verbose=False
        )
        assert program is not None
        # onnxruntime warns of each cast that is left to it. The other passes would only take time.
        optimizer.fold_constants(program.model)
        optimizer.remove_unused_nodes(program.model)
    model, names = program.model, [*inputs, output]
    # Inner values are renamed too, since a given may have the name of any of them.
    inner = [*model.graph.initializers.values()]
    for node in model.graph:
        node.metadata_props.clear()
        inner += node.outputs
    for number, value in enumerate(inner):
        value.name = _unused(f"value.{number}", inputs)
        value.metadata_props.clear()
    for name, value in zip(names, [*model.graph.inputs, *model.graph.outputs], strict=True):
        value.name = name
    model.producer_name, model.producer_version = WRITER, __version__
    model.graph.metadata_props.clear()
    constants = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in constants if tensor is not None) > _MOST_ONNX_BYTES:
        raise LimitError("an ONNX file holds at most 2 GB", hint="write a .pt2 file")
    proto = program.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    content: bytes = proto.SerializeToString()
    return content


def _traced(module: torch.nn.Module, inputs: dict[str, Tensor]) -> ExportedProgram:
    x, *givens = inputs.values()
    rows = {0: Dim("batch", min=0)}
    shapes = (rows, (rows,) * len(givens)) if givens else (rows,)
    program = torch.export.export(module.eval(), (x, *givens), dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def _unused(name: str, taken: dict[str, Tensor]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports each optional package that it lacks, and its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        # It reads Python's numbers as float32, so bounds that no float32 input reaches overflow.
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            np.errstate(over="ignore"),
        ):
            yield
    finally:
        logger.setLevel(level)
