"""The errors that users see."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from math import inf
from numbers import Integral, Real
from typing import NamedTuple, SupportsFloat, cast

_EXCERPT_WIDTH = 100


class Span(NamedTuple):
    """A place in a file. Lines and columns count from 1, and 0 means unknown."""

    file: str
    line: int = 0
    column: int = 0
    source_line: str = ""

    def __str__(self) -> str:
        return ":".join(str(part) for part in (self.file, self.line, self.column) if part)

    def excerpt(self) -> list[str]:
        """The line, cut to what lies near the column, and a caret below it."""
        if not self.source_line:
            return []
        start = max(0, self.column - _EXCERPT_WIDTH)
        window = self.source_line.rstrip("\r\n")[start : self.column + _EXCERPT_WIDTH]
        caret = [" " * (self.column - 1 - start) + "^"] if self.column else []
        return [f"    {line}" for line in (printable(window), *caret)]


class KCompileError(Exception):
    r"""The base of every error that kcompile raises for bad input.

    Args:
        cause: what is wrong.
        span: the `file`, `line` and `column` where it is, if it has a place.
        hint: what to do about it, if that is known.

    Each is also an attribute.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.compile_text("output cat: bool\nrule: cta")
        ... except kcompile.KCompileError as error:
        ...     print(error.span.line, error.hint)
        2 did you mean 'cat'?
    """

    def __init__(self, cause: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(cause, span, hint)
        self.cause = cause
        self.span = span
        self.hint = hint

    def __str__(self) -> str:
        lines = [self.cause]
        if self.span:
            lines = [f"{self.span}: error: {self.cause}", *self.span.excerpt()]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class SourceError(KCompileError):
    r"""A rule file, or a file that it reads, is unreadable or wrong.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.compile_text("output a: bool\nrule: a and b")
        ... except kcompile.SourceError as error:
        ...     print(error.span)
        <text>:2:13
    """


class UnsatisfiableError(KCompileError):
    r"""No assignment obeys the hard rules. The message lists a minimal conflict.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.compile_text("output a: bool\nrule yes: a\nrule no: not a")
        ... except kcompile.UnsatisfiableError as error:
        ...     print("yes" in str(error))
        True
    """


class LimitError(KCompileError):
    """The job is past a budget or a documented limit.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.compile_text("output a[100000, 100000]: bool")
        ... except kcompile.LimitError as error:
        ...     print(type(error).__name__)
        LimitError
    """


class ArtifactError(KCompileError):
    """A compiled file cannot be read or written.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.load("missing.pt")
        ... except kcompile.ArtifactError as error:
        ...     print("missing.pt" in str(error))
        True
    """


class InputError(KCompileError, ValueError):
    """A tensor or an option is not what the rules expect. It is also a `ValueError`.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.SemanticLoss(kcompile.compile_text("output a: bool"), reduction="avg")
        ... except kcompile.InputError as error:
        ...     print(error.cause)
        reduction must be one of 'mean', 'sum', 'none', not 'avg'
    """


class UnsupportedError(KCompileError):
    r"""The chosen method has no meaning for these rules. The hint names one that has.

    Example:
        >>> import kcompile
        >>> try:
        ...     kcompile.SemanticLoss(kcompile.compile_text("output u: real\nrule: u >= 0"))
        ... except kcompile.UnsupportedError as error:
        ...     print(error.hint)
        declare a bool or a choice; for rules over reals, use NumericLoss
    """


def printable(text: str) -> str:
    """Users' text with a space for each character that could steer a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """A hint that names the closest known name, if one is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = get_close_matches(name.casefold(), by_folded, n=1)
    return f"did you mean '{by_folded[matches[0]]}'?" if matches else None


def listing(items: Iterable[object], most: int = 8) -> str:
    """The items joined by commas, with the tail of a long list only counted."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a keyword's value unless it is one of `choices`."""
    allowed = list(choices)
    if value not in allowed:
        raise InputError(
            f"{option} must be one of {listing(map(repr, allowed))}, not {value!r}",
            hint=did_you_mean(str(value), allowed),
        )


def check_count(option: str, value: object, least: int = 1, most: float = inf) -> int:
    """A keyword's value as an `int`, unless it is no whole number within these bounds."""
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{option} must be a whole number {_bounds(least, most)}, not {value!r}")
    return int(value)


def check_number(
    option: str, value: object, least: int = 0, most: float = inf, *, above: bool = False
) -> float:
    """The same for a finite `float`. With `above`, it may not be `least` itself."""
    is_scalar = isinstance(value, Real) or getattr(value, "shape", None) == ()
    number = float(cast(SupportsFloat, value)) if is_scalar else inf
    if number == inf or not least <= number <= most or (above and number == least):
        capped = f" and at most {most}" if most < inf else ""
        bounds = f"above {least}{capped}" if above else _bounds(least, most)
        raise InputError(f"{option} must be a finite number {bounds}, not {value!r}")
    return number


def _bounds(least: int, most: float) -> str:
    return f"of at least {least}" if most == inf else f"from {least} to {most:,}"
