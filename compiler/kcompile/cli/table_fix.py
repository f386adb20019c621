"""`kcompile audit --fix`: a copy of the table in which the fewest cells are changed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from kcompile.pipeline import compile_program
from kcompile.readers.cell_edits import with_cells
from kcompile.readers.labels import LabelTable
from kcompile.support.budget import Budget
from kcompile_runtime.engines.selection import make_engine
from kcompile_runtime.errors import UnsupportedError, listing, many, printable
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.symbols import Kind, Role
from kcompile_runtime.queries.cheapest_repair import try_repair
from kcompile_runtime.storage.atomic_write import write_atomically


class TableFix(NamedTuple):
    """New text by row and column, and the rows that no change of their outputs makes valid."""

    labels: LabelTable
    cells: dict[tuple[int, int], str]
    hopeless: list[int]

    def write(self, path: Path, content: bytes) -> None:
        """`content` is that of the table's file."""
        first = self.labels.first
        cells = {(first + row, column): text for (row, column), text in self.cells.items()}
        write_atomically(path, with_cells(content, self.labels.table, cells) if cells else content)

    def as_data(self) -> dict[str, Any]:
        lines = self.labels.lines
        return {"changes": self._changes(None), "unfixed": [lines[row] for row in self.hopeless]}

    def as_lines(self, path: Path, most: int | None) -> list[str]:
        rows, changes = many(len({row for row, _ in self.cells}), "row"), self._changes(most)
        lines = [f"wrote {path}, with {many(len(self.cells), 'cell')} changed in {rows}"]
        lines += [
            "  line {line}: {column} was {old}, and is {new}".format(**each) for each in changes
        ]
        if rest := len(self.cells) - len(changes):
            lines.append(f"  and {rest:,} more; --all lists them")
        if self.hopeless:
            where = listing(
                (self.labels.lines[row] for row in self.hopeless), most or len(self.hopeless)
            )
            cause = "since givens and reals are never changed"
            lines.append(
                f"{many(len(self.hopeless), 'row')} could not be fixed, {cause}: line {where}"
            )
        return list(map(printable, lines))

    def _changes(self, most: int | None) -> list[dict[str, Any]]:
        labels = self.labels
        return [
            {
                "line": labels.lines[row],
                "column": labels.header[column],
                "old": labels.rows[row][column],
                "new": self.cells[row, column],
            }
            for row, column in sorted(self.cells)[:most]
        ]


def fix_rows(
    compiled: Compiled, labels: LabelTable, values: dict[str, Tensor], rows: Tensor, budget: Budget
) -> TableFix:
    """`values` has each output and given in all rows, of which `rows` break a hard rule."""
    if not len(rows):
        return TableFix(labels, {}, [])
    engine = make_engine(_repairing_circuit(compiled, budget))
    outputs = engine.layout.outputs
    given = {name: tensor[rows] for name, tensor in values.items()}
    old = {output.name: given.pop(output.name) for output in outputs}
    # To move a one-hot choice, two cells change.
    cost = [
        2.0 if placed and placed[at].is_one_hot else 1.0
        for output in outputs
        for placed in [labels.placed.get(output.name)]
        for at in range(output.elements)
        for _ in range(output.width)
    ]
    budget.stage, budget.fraction = "repairing the rows", 0.0
    new, possible, *_ = try_repair(engine, old, given, cost, budget.seconds, budget.check)
    assert not isinstance(new, Tensor)
    cells: dict[tuple[int, int], str] = {}
    for output in outputs:
        before, after = (each[output.name].reshape(len(rows), -1).numpy() for each in (old, new))
        for at, element in zip(*np.nonzero(before != after), strict=True):
            codes = int(before[at, element]), int(after[at, element])
            cells |= labels.rewritten(int(rows[at]), output, element, *codes)
    return TableFix(labels, cells, rows[~possible].tolist())


def _repairing_circuit(compiled: Compiled, budget: Budget) -> Compiled:
    """The hard rules, with each real as a given: a measurement is never changed."""
    program = compiled.program
    if not program.discrete(Role.OUTPUT):
        raise UnsupportedError("--fix changes only bools and choices, and no output is one")
    variables = {
        name: replace(variable, role=Role.GIVEN) if variable.kind is Kind.REAL else variable
        for name, variable in program.variables.items()
    }
    has_reals = any(variable.kind is Kind.REAL for variable in variables.values())
    if has_reals or not compiled.circuits:
        hard = tuple(rule for rule in program.rules if rule.weight is None)
        program = replace(program, variables=variables, rules=hard, factors={}, queries={})
        compiled = compile_program(program, budget, split=True)
    if left_out := compiled.left_out:
        raise UnsupportedError(
            f"--fix cannot honour {listing(left_out)}",
            left_out[0].span,
            "it reads reals only in comparisons that mention no bool or choice among the outputs",
        )
    return compiled
