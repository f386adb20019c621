"""`satisfied` and `report` on rules over unsized domains."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kcompile_runtime.direct.lowering.connectives import needs_search
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.inputs.masks import Mask
from kcompile_runtime.inputs.tensors import Batch, Given, Tensors
from kcompile_runtime.ir.hidden_links import linked_rules
from kcompile_runtime.queries import verdicts
from kcompile_runtime.queries.judge import Judge
from kcompile_runtime.queries.report import Report
from kcompile_runtime.sequences.by_length import for_each_length
from kcompile_runtime.sequences.compacted import by_name, compact
from kcompile_runtime.sequences.padded_engine import PaddedEngine
from kcompile_runtime.sequences.sequence_question import even_scores

_judges: WeakKeyDictionary[Engine, dict[tuple[int, ...], Judge]] = WeakKeyDictionary()


def satisfied(
    engine: Engine, padded: PaddedEngine | None, y: Tensors, given: Given, mask: Mask
) -> Tensor:
    program, layout = engine.compiled.program, engine.layout
    y = by_name(layout, y)

    def holds(y: Any, given: Given) -> Tensor:
        if padded is None or not _searched(padded):
            return verdicts.satisfied(engine, y, given)
        hard = [at for at, rule in enumerate(program.rules) if rule.weight is None]
        return ~_broken(engine, padded, layout.assignments(y), given, hard).any(-1)

    if mask is None:
        return holds(y, given)
    return for_each_length(
        program, layout, y, given, mask, holds, torch.tensor(True, device="cpu"), False
    ).values


def report(
    engine: Engine, padded: PaddedEngine | None, x: Tensors, given: Given, inputs: str, mask: Mask
) -> Report:
    program, layout = engine.compiled.program, engine.layout
    x, count = by_name(layout, x), len(program.rules)
    searched = _searched(padded) if padded else []
    if mask is None and not searched:
        return verdicts.report(engine, x, given, inputs)

    def broken(x: Any, given: Given) -> Tensor:
        if padded is None or not searched:
            return verdicts.report(engine, x, given, inputs).broken
        return _broken(engine, padded, verdicts.decided(layout, x, inputs), given, range(count))

    none, holds_scores = (
        torch.zeros(count, dtype=torch.bool, device="cpu"),
        not verdicts.is_assignment(layout, x),
    )
    found = for_each_length(program, layout, x, given, mask, broken, none, holds_scores)
    return Report(program.rules, found.values, linked_rules(program, searched))


def _searched(padded: PaddedEngine) -> list[int]:
    """The rules that only a circuit that is made on demand can judge."""
    program = padded.program
    if program.sized:
        return []
    return [
        at
        for at, rule in enumerate(program.rules)
        if needs_search(program, rule) and rule not in padded.left_out
    ]


def _broken(
    engine: Engine, padded: PaddedEngine, batch: Batch, given: Given, rules: Sequence[int]
) -> Tensor:
    """Whether rows of one length break each of these rules: `[..., rules]`."""
    program, layout, searched = padded.program, padded.layout, _searched(padded)
    even = even_scores(padded, batch.tensors, given, None)
    rows, _ = compact(
        program,
        layout,
        even,
        given,
        None,
        {},
        "logits",
        torch.zeros(0, device="cpu"),
        padded.givens,
    )
    circuit, longer = padded.circuit_for(rows), Batch()
    for output in circuit.engines[padded.kernel].layout.outputs:
        positions = circuit.resized(batch.rows(output), program.variables[output.name].axes)
        longer.add(output, positions.reshape((*batch.shape, *positions.shape[1:])))
    written, others = (
        [at for at in rules if at not in searched],
        [at for at in rules if at in searched],
    )
    parts = (
        _judged(engine, written, batch, given),
        _judged(circuit.engines[padded.kernel], others, longer, circuit.given(rows)),
    )
    order = sorted(range(len(rules)), key=(written + others).__getitem__)
    return torch.cat(parts, 1)[:, order].reshape(*batch.shape, len(rules))


def _judged(engine: Engine, rules: list[int], batch: Batch, given: Given) -> Tensor:
    known = _judges.setdefault(engine, {})
    if tuple(rules) not in known:
        known[tuple(rules)] = Judge(engine.compiled, rules)
    judge = known[tuple(rules)]
    judge.add_givens(engine, batch, given)
    return judge.broken(engine, batch, given)
