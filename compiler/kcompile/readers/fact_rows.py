"""Facts: from cells of text, written in place or read from a table, to rows of positions."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from kcompile.support.limits import MAX_VALUE_DIGITS
from kcompile.support.suggestions import not_a_value
from kcompile.syntax.numerals import parse_number
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.ir.symbols import Domain, Fact

_WHOLE_NUMBER = re.compile(r"([-+]?[0-9]{1,18})(?:\.00?)?")
_WITH_POINT = re.compile(r"(0|-?[1-9][0-9]*)\.00?")
_WITH_EXPONENT = re.compile(r"-?[0-9](?:\.([0-9]{1,20}))?[eE]\+([01][0-9])")
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*")


class Cells(NamedTuple):
    """A fact's tuples as text, a column at a time, and the place of a row's cell."""

    columns: Sequence[Sequence[str]]
    span: Callable[[int, int], Span]
    header: Sequence[str] = ()
    lines: Sequence[int] = ()
    """Each row's line, if they come from a table."""


class Column(NamedTuple):
    """A domain's name, and the domain unless the data decides its values."""

    name: str
    domain: Domain | None
    is_real: bool = False

    @property
    def is_declared(self) -> bool:
        return self.is_real or self.domain is not None

    def holds(self, cell: str) -> bool:
        """Whether the cell is a value of this declared column."""
        return (position_of(cell, self.domain) if self.domain else decimal(cell)) is not None


def without_point(cell: str) -> str:
    """`1` for `1.0` or `1.000e+00`, as pandas and NumPy write ids that became floats."""
    if "." not in cell and "+" not in cell:
        return cell
    if match := _WITH_POINT.fullmatch(cell):
        return match[1]
    match = _WITH_EXPONENT.fullmatch(cell)
    # Fewer digits than the exponent needs may be a long id that a spreadsheet rounded.
    is_complete = match and len(match[1] or "") >= int(match[2])
    return str(number) if is_complete and (number := Fraction(cell)).denominator == 1 else cell


def plain_labels(cells: Collection[str]) -> list[str]:
    """The label of each cell. Among decimals such as `1.5`, `1.0` stays unless there is a `1`."""
    if not any(_FRACTION.fullmatch(cell) for cell in cells if "." in cell):
        return list(map(without_point, cells))
    present = set(cells)
    return [whole if (whole := without_point(cell)) in present else cell for cell in cells]


def scaled_column(cells: Cells, at: int) -> tuple[Cells, int]:
    """The cells with a column of decimals as whole numbers, and the factor that made them so."""
    column, numbers, scale, largest = cells.columns[at], {}, 1, Fraction(0)
    for row, cell in enumerate(column):
        if cell in numbers:
            continue
        if (number := decimal(cell)) is None:
            hint = f"column {at + 1} is real: write numbers as 1234.5, with no comma or unit"
            hint += "" if row or cells.header else "; if this row is a header, add 'with header'"
            raise SourceError(f"'{cell[:40]}' is not a number", cells.span(row, at), hint)
        numbers[cell] = number
        scale, largest = math.lcm(scale, number.denominator), max(largest, abs(number))
        if largest * scale >= 10**MAX_VALUE_DIGITS:
            cause = f"with '{cell[:40]}', the column is past the limit of {MAX_VALUE_DIGITS} digits"
            raise LimitError(cause, cells.span(row, at), "round its numbers")
    whole = {cell: str(number * scale) for cell, number in numbers.items()}
    columns = [*cells.columns[:at], [whole[cell] for cell in column], *cells.columns[at + 1 :]]
    return cells._replace(columns=columns), scale


def decimal(cell: str) -> Fraction | None:
    try:
        return Fraction(parse_number(cell, None))
    except (ValueError, ZeroDivisionError, LimitError):
        return None


def make_fact(name: str, domains: Sequence[Domain], cells: Cells) -> Fact:
    """The fact, with repeated tuples kept once, at their first place."""
    positions = []
    for at, (column, domain) in enumerate(zip(cells.columns, domains, strict=True)):
        known = {cell: position_of(cell, domain) for cell in dict.fromkeys(column)}
        for cell, position in known.items():
            if position is None:
                raise not_a_value(cell, domain, cells.span(column.index(cell), at))
        positions.append(np.fromiter(map(known.__getitem__, column), np.int64, len(column)))
    rows = np.stack(positions, axis=1)
    order = np.lexsort(positions)
    is_first = np.ones(len(rows), bool)
    is_first[order[1:]] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1)
    if not cells.lines:
        return Fact(name, tuple(domains), rows[is_first])
    lines = np.array(cells.lines, np.int64)[is_first]
    return Fact(name, tuple(domains), rows[is_first], cells.span(0, 0).file, lines)


def position_of(cell: str, domain: Domain) -> int | None:
    if domain.named:
        known = domain.position_by_value
        if cell in known:
            return known[cell]
        whole = without_point(cell)
        return known.get(whole, known.get(f"{whole}.0") if whole.lstrip("-").isdigit() else None)
    match = _WHOLE_NUMBER.fullmatch(without_point(cell))
    if match and isinstance(domain.values, range):
        return domain.values.index(int(match[1])) if int(match[1]) in domain.values else None
    return domain.position_by_value.get(int(match[1])) if match else None
