"""Reading a table of labels as assignments to a program's variables, and spelling new ones."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from kcompile.readers.fact_rows import decimal, position_of
from kcompile.readers.tables import Table
from kcompile_runtime.errors import InputError, SourceError, Span
from kcompile_runtime.inputs.cell_values import BadCell, code_in, opposite, real_in, truth_in
from kcompile_runtime.inputs.headings import Headings, Placed
from kcompile_runtime.ir.symbols import Domain, Kind, Variable

# A spreadsheet would run such a cell, unless an apostrophe stands before it.
_FORMULA = re.compile(r"\s*[-=+@].", re.DOTALL)


class LabelTable:
    """A table's columns by name. `names` stands in for a header where the table has none."""

    def __init__(self, table: Table, names: Sequence[str] | None = None) -> None:
        self.table = table
        self.first = 0 if names else 1
        if len(table.rows) <= self.first:
            raise SourceError("the table has no rows of labels", Span(table.file))
        self.header = list(names or table.rows[0])
        if len(self.header) != len(table.rows[0]):
            width = len(table.rows[0])
            cause = f"--columns has {len(self.header)} names, and the table {width} columns"
            raise SourceError(cause, table.span(0))
        self.rows = table.rows[self.first :]
        self.lines = table.lines[self.first :]
        self.used: set[int] = set()
        self.placed: dict[str, list[Placed]] = {}
        self._spellings: dict[int, dict[float, str]] = {}

    def read(self, variables: Sequence[Variable]) -> dict[str, Any]:
        """Each variable's values, `[rows, *shape]`, as an assignment holds them."""
        headings = Headings(self.header)
        try:
            self.placed = {variable.name: headings.locate(variable) for variable in variables}
            advice = "if the table has no header, name its columns with --columns"
            everything = [placed for elements in self.placed.values() for placed in elements]
            headings.require(everything, advice if self.first and not headings.claims else None)
        except InputError as error:
            span = self.table.span(0) if self.first else Span(self.table.file)
            raise SourceError(error.cause, span, error.hint) from None
        self.used, values = set(headings.claims), {}
        for variable in variables:
            columns = [self._values(variable, placed) for placed in self.placed[variable.name]]
            array = np.array(columns, np.float64 if variable.kind is Kind.REAL else np.int64)
            values[variable.name] = array.T.reshape(len(self.rows), *variable.shape)
        return values

    def rewritten(
        self, row: int, variable: Variable, element: int, old: int, new: int
    ) -> dict[tuple[int, int], str]:
        """The cells, by row and column, that give an element a new code."""
        (_, places, is_one_hot), domain = self.placed[variable.name][element], variable.domain
        if is_one_hot and domain:
            before, after = (places[position] for position in domain.positions([old, new]))
            return self._spelled(row, before, None, 0) | self._spelled(row, after, None, 1)
        return self._spelled(row, places[0], domain, new)

    def _spelled(
        self, row: int, place: int, domain: Domain | None, code: int
    ) -> dict[tuple[int, int], str]:
        """The column's commonest spelling of the value, if it has one that stays text."""
        if place not in self._spellings:
            cells = Counter(each[place] for each in self.rows).most_common()[::-1]
            self._spellings[place] = {_reader(domain)(cell): cell for cell, _ in cells}
        if (text := self._spellings[place].get(code)) is None or _is_formula(text):
            text = _as_text(domain, code) if domain else opposite(self.rows[row][place])
        return {(row, place): text}

    def _values(self, variable: Variable, placed: Placed) -> Any:
        domain, (element, places, is_one_hot) = variable.domain, placed
        if not (is_one_hot and domain):
            return self._column(
                places[0], real_in if variable.kind is Kind.REAL else _reader(domain)
            )
        marks = np.array([self._column(place, truth_in) for place in places])
        for row in np.flatnonzero(marks.sum(0) != 1)[:1]:
            cause = f"exactly one of the columns of {element} must be true"
            raise SourceError(cause, self.table.span(self.first + row))
        return domain.codes(marks.argmax(0))

    def _column(self, place: int, parse: Callable[[str], float]) -> list[float]:
        parse, cells = cache(parse), [row[place] for row in self.rows]
        try:
            return list(map(parse, cells))
        except BadCell as bad:
            error, row = bad.in_column(self.header[place]), cells.index(bad.args[0])
            raise SourceError(error.cause, self.table.span(self.first + row), error.hint) from None


def _reader(domain: Domain | None) -> Callable[[str], int]:
    return partial(_code, domain) if domain else truth_in


def _code(domain: Domain, cell: str) -> int:
    position = position_of(cell, domain) if domain.named else None
    return code_in(domain, cell) if position is None else position


def _as_text(domain: Domain, code: int) -> str:
    label = domain.label(code) if domain.named else str(code)
    return f"'{label}" if _is_formula(label) else label


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and decimal(cell) is None
