"""Reading a table of labels as assignments to a program's variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from functools import cache, partial
from typing import Any

import numpy as np

from kcompile.readers.fact_rows import position_of
from kcompile.readers.tables import Table, folded
from kcompile_runtime.errors import SourceError, Span, did_you_mean, listing
from kcompile_runtime.ir.symbols import Domain, Kind, Variable

_TRUTHS = dict.fromkeys(("true", "yes", "t", "y"), 1) | dict.fromkeys(("false", "no", "f", "n"), 0)


class LabelTable:
    """A table's columns by name. `names` stands in for a header where the table has none."""

    def __init__(self, table: Table, names: Sequence[str] | None = None) -> None:
        self.table = table
        self._first = 0 if names else 1
        if len(table.rows) <= self._first:
            raise SourceError("the table has no rows of labels", Span(table.file))
        self.header = list(names or table.rows[0])
        if len(self.header) != len(table.rows[0]):
            width = len(table.rows[0])
            cause = f"--columns has {len(self.header)} names, and the table {width} columns"
            raise SourceError(cause, table.span(0))
        self.rows = table.rows[self._first :]
        self.lines = table.lines[self._first :]
        self.used: set[int] = set()
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(self.header):
            self._exact[name].append(at)
            self._loose[folded(name)].append(at)

    def read(self, variables: Sequence[Variable]) -> dict[str, Any]:
        """Each variable's values, `[rows, *shape]`, as an assignment holds them."""
        claimed = [name for variable in variables for name in variable.element_names()]
        claims: dict[int, str] = {}
        values, missing = {}, []
        for variable in variables:
            columns = []
            for element in variable.element_names():
                places = self._places(variable, element)
                if not places:
                    missing.append(element)
                    continue
                for place in places:
                    if claims.setdefault(place, element) != element:
                        cause = f"'{self.header[place]}' could be {claims[place]} or {element}"
                        raise SourceError(cause, self._header_span(), "name each column in full")
                columns.append(self._values(variable, element, places))
            if not missing:
                array = np.array(columns, np.float64 if variable.kind is Kind.REAL else np.int64)
                values[variable.name] = array.T.reshape(len(self.rows), *variable.shape)
        self.used = set(claims)
        if missing:
            unused = [name for at, name in enumerate(self.header) if at not in claims]
            hint = did_you_mean(missing[0], unused)
            if len(missing) == len(claimed) and self._first:
                hint = hint or "if the table has no header, name its columns with --columns"
            cause = f"the table has no column for {listing(missing)}"
            raise SourceError(cause, self._header_span(), hint)
        return values

    def _places(self, variable: Variable, element: str) -> list[int]:
        """The element's one column, or else a column for each of its values, or none."""
        index = element.removeprefix(f"{variable.name}[").removesuffix("]")
        names = [element, f"{variable.name}_{index.replace(', ', '_')}", index]
        names = names[: 1 if index == element else 3 if len(variable.axes) == 1 else 2]
        if (place := self._find(names)) is not None:
            return [place]
        values = variable.domain.values if variable.domain else None
        marks = [self._find([f"{element}={value}", f"{element}_{value}"]) for value in values or ()]
        return [] if None in marks or len(marks) < 2 else [at for at in marks if at is not None]

    def _find(self, names: Sequence[str]) -> int | None:
        for name in names:
            places = self._exact.get(name) or self._loose.get(folded(name))
            if places and len(places) > 1:
                raise SourceError(f"{len(places)} columns are named '{name}'", self._header_span())
            if places:
                return places[0]
        return None

    def _values(self, variable: Variable, element: str, places: list[int]) -> Any:
        domain = variable.domain
        if domain is None:
            return self._column(places[0], _real if variable.kind is Kind.REAL else _truth)
        if len(places) == 1:
            return self._column(places[0], partial(_choice, domain))
        marks = np.array([self._column(place, _truth) for place in places])
        for row in np.flatnonzero(marks.sum(0) != 1)[:1]:
            cause = f"exactly one of the columns of {element} must be true"
            raise SourceError(cause, self.table.span(self._first + row))
        return domain.codes(marks.argmax(0))

    def _column(self, place: int, parse: Callable[[str], float]) -> list[float]:
        parse, cells = cache(parse), [row[place] for row in self.rows]
        try:
            return list(map(parse, cells))
        except _BadCell as error:
            cell, expected, hint = error.args
            found = f"has '{cell}'" if cell else "is empty"
            cause = f"the column '{self.header[place]}' {found}; expected {expected}"
            raise SourceError(
                cause, self.table.span(self._first + cells.index(cell)), hint
            ) from None

    def _header_span(self) -> Span:
        return self.table.span(0) if self._first else Span(self.table.file)


class _BadCell(Exception):
    """The cell, what was expected, and a hint."""


def _integer(cell: str) -> int | None:
    """`4` or `4.0`. `4.000` could be four thousand, so it is neither."""
    whole, _, fraction = cell.partition(".")
    try:
        number = Decimal(cell)
    except InvalidOperation:
        return None
    ambiguous = len(fraction) == 3 and whole not in ("0", "")
    plain = number.is_finite() and abs(number.adjusted()) < 19 and not ambiguous
    return int(number) if plain and number == int(number) else None


def _truth(cell: str) -> int:
    value = _TRUTHS.get(cell.casefold(), _integer(cell))
    if value not in (0, 1):
        raise _BadCell(cell, "1 or 0, true or false, or yes or no", None)
    return value


def _choice(domain: Domain, cell: str) -> int:
    known = domain.position_by_value
    if not domain.named:
        number = _integer(cell)
        if number is not None and number in known:
            return number
    elif (position := position_of(cell, domain)) is not None:
        return position
    elif len(alike := [label for label in known if str(label).casefold() == cell.casefold()]) == 1:
        return known[alike[0]]
    hint = did_you_mean(cell, map(str, known)) if domain.named else None
    raise _BadCell(cell, f"one of {listing(known)}", hint)


def _real(cell: str) -> float:
    try:
        value = float(cell.replace("−", "-"))
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        hint = "write numbers as 1234.5, with no comma or unit" if cell else None
        raise _BadCell(cell, "a number", hint)
    return value
