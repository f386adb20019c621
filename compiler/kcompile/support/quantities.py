"""Reading the time and memory limits that users give."""

from __future__ import annotations

import re

from kcompile_runtime.errors import InputError

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?) *(?:([KMGT])(?:I?B)?|(B))?")
_POWERS = {"B": 0, "K": 10, "M": 20, "G": 30, "T": 40}
# No machine has this many megabytes, and no compilation fits in this few bytes.
_LEAST_BARE_BYTES = 10_000_000


def parse_seconds(value: float | str) -> float:
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = 0
    if not seconds > 0:
        raise InputError(f"the timeout must be a positive number of seconds, not {value!r}")
    return seconds


def parse_bytes(value: int | str) -> int:
    """A size such as `8G` or `500MB`. A bare number is megabytes, or bytes if it is huge."""
    match = _SIZE.fullmatch(str(value).strip().upper())
    if not match or not float(match[1]):
        raise InputError(f"the memory limit must be a size such as 500M or 8G, not {value!r}")
    amount = float(match[1])
    unit = match[2] or match[3] or ("M" if amount < _LEAST_BARE_BYTES else "B")
    return int(amount * 2 ** _POWERS[unit])
