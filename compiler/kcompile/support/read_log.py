"""What reading found out, besides the program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kcompile_runtime.errors import SourceError, Span

_MOST_DOUBTS = 20


@dataclass
class ReadLog:
    """`files` are all that were read, and `notes` say what was left out of them.

    `doubts` become warnings: what the input leaves unsaid, or says to no effect.
    Readers call `check` now and then, which may raise to stop them.
    """

    check: Callable[[], None] = lambda: None
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    no_rules: SourceError | None = None
    """Set by an ontology that yields no rule, for callers that need one."""

    def doubt(self, span: Span, text: str) -> None:
        line = f"{Span(span.file, span.line)}: {text}"
        if len(self.doubts) < _MOST_DOUBTS and line not in self.doubts:
            self.doubts.append(line)
