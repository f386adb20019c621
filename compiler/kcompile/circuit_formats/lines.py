"""What .sdd, .vtree and .nnf files share: lines of a keyword and some integers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from kcompile.support.budget import Budget
from kcompile_runtime.errors import LimitError, SourceError, Span

MAX_VARIABLES = 1_000_000
_LINES_PER_CHECK = 4096


class Line(NamedTuple):
    """The keyword is empty if the line starts with a number."""

    number: int
    keyword: str
    values: list[int]


class Lines:
    """A file's lines, without comments and blank ones."""

    def __init__(self, text: str, file: str, budget: Budget) -> None:
        self.file = file
        self.budget = budget
        self._texts = text.split("\n")
        self.all: list[Line] = []
        for number, source in enumerate(self._texts, 1):
            if not number % _LINES_PER_CHECK:
                budget.check()
            words = source.split()
            if not words or words[0][0] == "c":
                continue
            keyword = words.pop(0) if words[0][0].isalpha() else ""
            try:
                self.all.append(Line(number, keyword, list(map(int, words))))
            except ValueError:
                raise self.error(number, "expected whole numbers here") from None
        if not self.all:
            raise SourceError("the file is empty", Span(file))

    def span(self, number: int) -> Span:
        return Span(self.file, number, 0, self._texts[number - 1] if number else "")

    def error(self, number: int, cause: str, hint: str | None = None) -> SourceError:
        return SourceError(cause, self.span(number), hint)

    def header(self, keyword: str, form: str) -> list[int]:
        """The first line's numbers. The first of them says how many lines follow."""
        number, found, values = self.all[0]
        if found != keyword or len(values) != len(form.split()):
            raise self.error(number, f"expected the header '{keyword} {form}'")
        if values[0] != len(self.all) - 1:
            raise self.error(
                number,
                f"the header announces {values[0]:,} nodes, but {len(self.all) - 1:,} follow",
                "the file may have been cut short",
            )
        if not values[0]:
            raise self.error(number, "the file has no nodes")
        return values

    def body(self, start: int = 1) -> Iterator[Line]:
        for first in range(start, len(self.all), _LINES_PER_CHECK):
            self.budget.fraction = first / len(self.all)
            self.budget.check()
            yield from self.all[first : first + _LINES_PER_CHECK]

    def check_variables(self, count: int) -> int:
        if count > MAX_VARIABLES:
            raise LimitError(
                f"the file has {count:,} variables, and the limit is {MAX_VARIABLES:,}",
                Span(self.file),
            )
        return count
