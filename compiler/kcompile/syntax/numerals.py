"""Numbers as rule files and tables write them."""

from __future__ import annotations

import re
from fractions import Fraction

from kcompile_runtime.errors import Span
from kcompile_runtime.ir.static import MAX_DIGITS, check_magnitude, too_many_digits

_LONG_EXPONENT = re.compile(r"[eE][-+]?[\d_]*[^\D0][\d_]{3}")


def parse_number(text: str, span: Span | None) -> int | Fraction:
    """A decimal numeral's exact value. Raises ValueError if the text is none."""
    if text.isdecimal() and len(text) <= MAX_DIGITS:
        return int(text)
    if len(text) > 2 * MAX_DIGITS or _LONG_EXPONENT.search(text):
        raise too_many_digits(span)
    return check_magnitude(Fraction(text), span)
