"""Reading text files, lists and CSV or TSV tables as people save them."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from kcompile.frontend.file_formats import UNPACKING_ERRORS, open_unpacked
from kcompile.frontend.limits import MAX_DATA_FILE_BYTES, MAX_ROWS
from kcompile_runtime.errors import LimitError, SourceError, Span
from kcompile_runtime.files import FilePath

_SEPARATORS = (",", "\t", ";", "|")
# Files of triples leave the quotes in names as they are.
_LITERAL = "\t|"
_SAMPLE_ROWS = 200
_SAMPLE_LETTERS = 2**21
_SAVE_AS_UTF8 = "save the file as UTF-8"


@dataclass(frozen=True)
class Table:
    """Rows of one width, the header among them if there is one, and the line of each.

    Cells are stripped. Blank rows are left out, and so are `titles`: lone cells above the table.
    """

    file: str
    rows: list[list[str]]
    lines: list[int]
    titles: list[tuple[int, str]]

    def span(self, row: int) -> Span:
        return Span(self.file, self.lines[row], 0, ", ".join(self.rows[row]))


def read_bytes(path: FilePath, max_bytes: int = MAX_DATA_FILE_BYTES) -> bytes:
    span = Span(str(path))
    try:
        with open_unpacked(path) as stream:
            content = stream.read(max_bytes + 1)
    except (OSError, ValueError, *UNPACKING_ERRORS) as error:
        reason = getattr(error, "strerror", None) or error
        raise SourceError(f"cannot read the file: {reason}", span) from None
    if len(content) > max_bytes:
        raise LimitError(f"the file is larger than the limit of {max_bytes >> 20} MB", span)
    return content


def read_text(path: FilePath, max_bytes: int = MAX_DATA_FILE_BYTES) -> str:
    """A UTF-8 file's text, as `clean_text` leaves it."""
    file, content = str(path), read_bytes(path, max_bytes)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        span = Span(file, content.count(b"\n", 0, error.start) + 1)
        raise SourceError("the file is not UTF-8 text", span, _SAVE_AS_UTF8) from None
    if "\0" in text:
        raise SourceError("the file is not UTF-8 text: it has NUL bytes", Span(file), _SAVE_AS_UTF8)
    return clean_text(text)


def clean_text(text: str) -> str:
    """The text with plain newlines and composed accents, so that like names are equal."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_lines(path: FilePath) -> list[tuple[int, str]]:
    """The number and the value of each line that is not blank."""
    lines = enumerate(_read_rows(path).split("\n"), 1)
    return [(number, value) for number, line in lines if (value := _unquoted(line.strip()))]


def read_table(path: FilePath, width: int | None = None) -> Table:
    """A table of `width` columns, or of as many as its rows have."""
    return parse_table(_read_rows(path), str(path), width)


def _read_rows(path: FilePath) -> str:
    text = read_text(path)
    if text.count("\n") > MAX_ROWS:
        raise LimitError(f"the file is past the limit of {MAX_ROWS:,} rows", Span(str(path)))
    return text


def parse_table(text: str, file: str, width: int | None = None) -> Table:
    """Cells are separated by commas, tabs, semicolons or bars, whichever fits the width."""
    text, separator = _separator(text, width)
    lines, rows = [], []
    for line, row in _rows(text, separator, file, _has_plain_quotes(text, separator)):
        lines.append(line)
        rows.append(row)
    if width is None:
        width = next((_filled_width(row) for row in rows if _filled_width(row) > 1), 1)
    start = next((at for at, row in enumerate(rows) if _filled_width(row) > 1), 0)
    start = start if width > 1 else 0
    titles = [(lines[at], rows[at][0]) for at in range(start)]
    table = Table(file, rows[start:], lines[start:], titles)
    for at, row in enumerate(table.rows):
        if len(row) < width or (len(row) > width and any(row[width:])):
            found = _filled_width(row)
            hint = (
                "remove other columns, such as an index, and quote a cell that holds the separator"
            )
            cause = f"expected {width} columns, but this row has {found}"
            raise SourceError(cause, table.span(at), hint if found > width else None)
        del row[width:]
    return table


def _separator(text: str, width: int | None) -> tuple[str, str]:
    """The text without a spreadsheet's `sep=;` line, and its separator."""
    if text.startswith("sep=") and text[4:5] in _SEPARATORS and text[5:6] == "\n":
        return text[5:], text[4]
    sample = text[:_SAMPLE_LETTERS]

    def fit(separator: str) -> tuple[int, int]:
        widths: Counter[int] = Counter()
        with suppress(SourceError):
            for _, row in islice(_rows(sample, separator, "", separator in _LITERAL), _SAMPLE_ROWS):
                widths[_filled_width(row) if width else len(row)] += 1
        if width:
            return widths[width], 0
        return max(((rows, cells) for cells, rows in widths.items() if cells > 1), default=(0, 0))

    if width == 1:
        # A separator that some lines lack is part of a value.
        lines = list(filter(None, sample.split("\n")[:_SAMPLE_ROWS]))
        return text, next((it for it in _SEPARATORS if all(it in line for line in lines)), "\t")
    # Names hold commas far more often than tabs, so a tab wins a tie.
    candidates = sorted((it for it in _SEPARATORS if it in sample), key=lambda it: it != "\t")
    return text, max(candidates or [" " if width else ","], key=fit)


def _has_plain_quotes(text: str, separator: str) -> bool:
    """Spreadsheets quote cells that hold a tab or a line end, and only then do their rows fit."""

    def is_even(literal: bool) -> bool:
        with suppress(SourceError):
            return len({len(row) for _, row in _rows(text, separator, "", literal)}) == 1
        return False

    return separator in _LITERAL and ('"' not in text or is_even(True) or not is_even(False))


def _rows(text: str, separator: str, file: str, literal: bool) -> Iterator[tuple[int, list[str]]]:
    if separator in ",;" and re.search(rf'"[ \t]+(?:{separator}|$)', text, re.MULTILINE):
        # The reader skips spaces before a quoted cell, but refuses those after it.
        quoted = rf'(?<![^\n{separator}])( *+"(?:[^"]|"")*+")[ \t]*'
        text = re.sub(quoted, r"\1", text)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,
    )
    unquote, line = literal and '"' in text, 1
    try:
        for cells in reader:
            row = list(map(str.strip, cells))
            if any(row):
                yield line, list(map(_unquoted, row)) if unquote else row
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'close each quoted cell, and write a quote inside one as ""'
        raise SourceError(f"cannot read this row: {error}", Span(file, line), hint) from None


def _unquoted(cell: str) -> str:
    inner = cell[1:-1]
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"').strip() if quoted else cell


def _filled_width(row: list[str]) -> int:
    """The row's width without its last empty cells."""
    width = len(row)
    while width and not row[width - 1]:
        width -= 1
    return width
