"""Replacing some cells of a table's file, and no other byte of it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from kcompile.readers.tables import Table, table_in
from kcompile_runtime.errors import SourceError

_LINE_START = re.compile(r"\r\n|\r|\n")
# The reader drops these characters, or takes them for spaces.
_PADDING = " \u00a0\u2000-\u200f\u202f\u205f\u00ad\u2060\ufeff"
_PADDED = re.compile(rf"([\t{_PADDING}]*)(.*?)([\t{_PADDING}]*)", re.DOTALL)


def with_cells(content: bytes, table: Table, cells: Mapping[tuple[int, int], str]) -> bytes:
    """The `content` that `table` was read from, with new text at some rows and columns."""
    text, separator = content.decode(), re.escape(table.separator)
    line_starts = [0, *(match.end() for match in _LINE_START.finditer(text))]
    quoted = "" if table.has_plain_quotes else rf'(?:[{_PADDING}]*+"(?:[^"]|"")*+")?'
    one_cell = re.compile(rf"{quoted}[^{separator}\r\n]*")
    by_row: dict[int, dict[int, str]] = defaultdict(dict)
    for (row, column), new in cells.items():
        by_row[row][column] = new
    pieces, copied = [], 0
    for row, changes in sorted(by_row.items()):
        start = line_starts[table.lines[row] - 1]
        for column in range(max(changes) + 1):
            old = one_cell.match(text, start)
            assert old, "an empty cell matches too"
            if column in changes:
                pieces += [text[copied:start], _in_style(old[0], changes[column], table)]
                copied = old.end()
            start = old.end() + 1
    edited = "".join([*pieces, text[copied:]]).encode()
    _check_edits(table, table_in(edited, table.file), by_row)
    return edited


def _in_style(old: str, new: str, table: Table) -> str:
    """The new text, with the old one's padding, and in quotes if it had them or needs them."""
    parts = _PADDED.fullmatch(old)
    assert parts, "any text matches"
    if parts[2].startswith('"') or any(mark in new for mark in (table.separator, '"', "\n", "\r")):
        new = '"' + new.replace('"', '""') + '"'
    return parts[1] + new + parts[3]


def _check_edits(old: Table, new: Table, changes: Mapping[int, Mapping[int, str]]) -> None:
    for at, row in enumerate(old.rows):
        if at in changes:
            row = [changes[at].get(column, cell) for column, cell in enumerate(row)]
        if new.rows[at : at + 1] != [row]:
            cause = "this row would not read back as it was meant, so nothing is written"
            raise SourceError(cause, old.span(at), "save the table as a plain CSV file")
