"""What the text of a table's cell means, and how to write another value in its place."""

from __future__ import annotations

import math
from decimal import Decimal, InvalidOperation

from kcompile_runtime.errors import InputError, did_you_mean, listing
from kcompile_runtime.ir.symbols import Domain

_OPPOSITES = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"))
_TRUTHS = {word: truth for pair in _OPPOSITES for truth, word in enumerate(pair)}


class BadCell(Exception):
    """The cell, what was expected, and a hint."""

    def in_column(self, heading: object, place: str = "") -> InputError:
        cell, expected, hint = self.args
        found = f"has '{cell}'" if cell else "is empty"
        return InputError(f"the column '{heading}' {found}{place}; expected {expected}", hint=hint)


def truth_in(cell: str) -> int:
    value = _TRUTHS.get(cell.casefold(), _integer(cell))
    if value not in (0, 1):
        raise BadCell(cell, "1 or 0, true or false, or yes or no", None)
    return value


def code_in(domain: Domain, cell: str) -> int:
    known, number = domain.position_by_value, _integer(cell)
    if not domain.named:
        if number is not None and number in known:
            return number
    elif cell in known:
        return known[cell]
    elif cell.startswith("'") and cell[1:] in known:  # A spreadsheet's mark for text.
        return known[cell[1:]]
    elif len(alike := [label for label in known if str(label).casefold() == cell.casefold()]) == 1:
        return known[alike[0]]
    hint = did_you_mean(cell, map(str, known)) if domain.named else None
    raise BadCell(cell, f"one of {listing(known)}", hint)


def real_in(cell: str) -> float:
    try:
        value = float(cell.replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        hint = "write numbers as 1234.5, with no comma or unit" if cell else None
        raise BadCell(cell, "a number", hint)
    return value


def opposite(cell: str) -> str:
    """The other truth in the same style: `No` for `Yes`, and `0.0` for `1.0`."""
    truth = truth_in(cell)
    for pair in _OPPOSITES:
        if cell.casefold() in pair:
            word = pair[1 - truth]
            return word.upper() if cell.isupper() else word.title() if cell.istitle() else word
    return f"{1 - truth}{'.0' * cell.endswith('.0')}"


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
