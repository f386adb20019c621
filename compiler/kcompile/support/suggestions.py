"""Hints for a name or a value that may be misspelled."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from kcompile_runtime.errors import SourceError, Span, did_you_mean, listing
from kcompile_runtime.ir.symbols import Domain

_MOST_SUGGESTIONS = 20_000


def suggest(name: str, known: Iterable[object]) -> str | None:
    names = [str(option)[:100] for option in islice(known, _MOST_SUGGESTIONS)]
    letters = sorted(name[:100])
    swapped = [option for option in names if len(option) == len(name) and sorted(option) == letters]
    return did_you_mean(name[:100], swapped) or did_you_mean(name[:100], names)


def not_a_value(text: str, domain: Domain, span: Span) -> SourceError:
    hint = suggest(text, domain.values or ()) if domain.named else None
    return SourceError(
        f"'{text[:100]}' is not a value of {domain.name}", span, hint or values_hint(domain)
    )


def values_hint(domain: Domain) -> str:
    values = domain.values or ()
    if isinstance(values, range):
        return f"its values are {values[0]}..{values[-1]}"
    return f"its values are {listing(values)}"
