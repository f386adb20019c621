"""What reading found out, besides the program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class ReadLog:
    """`files` are all that were read, and `notes` say what was left out of them.

    Readers call `check` now and then, which may raise to stop them.
    """

    check: Callable[[], None] = lambda: None
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
