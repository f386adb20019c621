"""`satisfied` and `report` on rules over unsized domains."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kcompile_runtime.direct.lowering.connectives import needs_search
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.masks import Mask
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.ir.hidden_links import linked_rules
from kcompile_runtime.queries import verdicts
from kcompile_runtime.queries.report import Report
from kcompile_runtime.sequences.by_length import for_each_length
from kcompile_runtime.sequences.compacted import by_name, compact
from kcompile_runtime.sequences.padded_circuit import values_at
from kcompile_runtime.sequences.padded_engine import PaddedEngine
from kcompile_runtime.sequences.sequence_question import even_scores


def satisfied(
    engine: Engine, padded: PaddedEngine | None, y: Tensors, given: Given, mask: Mask
) -> Tensor:
    def judge(y: Any, given: Given) -> Tensor:
        return verdicts.satisfied(*_for_search(engine, padded, y, given))

    y = by_name(engine.layout, y)
    if mask is None:
        return judge(y, given)
    program, holds = engine.compiled.program, torch.tensor(True)
    return for_each_length(program, engine.layout, y, given, mask, judge, holds, False).values


def report(
    engine: Engine, padded: PaddedEngine | None, x: Tensors, given: Given, inputs: str, mask: Mask
) -> Report:
    program, layout = engine.compiled.program, engine.layout
    x = by_name(layout, x)
    if mask is None and not _is_searched(padded):
        return verdicts.report(engine, x, given, inputs)

    def broken(x: Any, given: Given) -> Tensor:
        found = verdicts.report(*_for_search(engine, padded, x, given, inputs), inputs)
        return found.broken[..., : len(program.rules)]

    none, holds_scores = (
        torch.zeros(len(program.rules), dtype=torch.bool),
        not verdicts.is_assignment(layout, x),
    )
    found = for_each_length(program, layout, x, given, mask, broken, none, holds_scores)
    searched = [at for at, rule in enumerate(program.rules) if needs_search(program, rule)]
    return Report(program.rules, found.values, linked_rules(program, searched))


def _is_searched(padded: PaddedEngine | None) -> bool:
    """Whether a rule takes a search, and a circuit that is made on demand can judge all of them."""
    if padded is None or padded.program.sized or padded.left_out:
        return False
    return any(needs_search(padded.program, rule) for rule in padded.program.rules)


def _for_search(
    engine: Engine, padded: PaddedEngine | None, x: Any, given: Given, inputs: str | None = None
) -> tuple[Engine, Any, Given]:
    """Rows of one length, for the engine that can judge them. With `inputs`, they may be scores."""
    if padded is None or not _is_searched(padded):
        return engine, x, given
    layout = engine.layout
    batch = layout.assignments(x) if inputs is None else verdicts.decided(layout, x, inputs)
    even = even_scores(padded, batch.tensors, given, None)
    rows, _ = compact(
        padded.program, layout, even, given, None, {}, "logits", torch.zeros(0), padded.givens
    )
    circuit, y = padded.circuit_for(rows), {}
    for output in layout.outputs:
        values = values_at(output, circuit.resized(batch.rows(output), output.axes))
        y[output.name] = values.reshape((*batch.shape, *values.shape[1:]))
    return circuit.engines[padded.kernel], y, circuit.given(rows)
