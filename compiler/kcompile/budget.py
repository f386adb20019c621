"""How long and how large a compilation may grow."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import psutil

from kcompile_runtime.errors import LimitError, listing
from kcompile_runtime.ir.program import Rule

DEFAULT_SECONDS = 120.0
DEFAULT_BYTES = 4 * 2**30
DEFAULT_GROUND_SIZE = 10_000_000
_POLL_SECONDS = 0.05
_RAISE = "raise --timeout or --max-memory"
_AVOID = (
    "pass --split to cover the rules with a few circuits; "
    "or pass --no-circuit and train with FuzzyLoss"
)


class Budget:
    """Stages call `check` every few milliseconds. It stops a job but never steers it."""

    def __init__(
        self,
        seconds: float = DEFAULT_SECONDS,
        max_bytes: int = DEFAULT_BYTES,
        ground_size: int = DEFAULT_GROUND_SIZE,
        on_progress: Callable[[str, float], None] | None = None,
    ) -> None:
        self.seconds = seconds
        self.max_bytes = max_bytes
        self.ground_size = ground_size
        self.rules: Sequence[Rule] = ()
        self.costly: Sequence[int] = ()
        """Indices into `rules` of those being worked on, the costliest first."""
        self.stage = "reading"
        self.fraction = 0.0
        """How much of the stage is done, from 0 to 1."""
        self._on_progress = on_progress
        self._process = psutil.Process()
        self._initial_bytes = self._process.memory_info().rss
        self._started = self._polled = time.monotonic()

    def check(self, worker_bytes: int = 0) -> None:
        """Report progress, and raise if time or memory is spent. A worker's memory counts too."""
        now = time.monotonic()
        if now - self._started > self.seconds:
            raise self.exceeded(f"the time limit of {self.seconds:g} s")
        if now - self._polled < _POLL_SECONDS:
            return
        self._polled = now
        if self._process.memory_info().rss - self._initial_bytes + worker_bytes > self.max_bytes:
            raise self.exceeded(f"the memory limit of {self.max_bytes / 2**20:,.0f} MB")
        if self._on_progress:
            self._on_progress(self.stage, self.fraction)

    def exceeded(self, limit: str) -> LimitError:
        """The error for a spent limit, which names the costly rules."""
        costly = [self.rules[index] for index in self.costly] if self.rules else []
        blame = f"; the costly rules are {listing(costly, 5)}" if costly else ""
        span = costly[0].span if costly else None
        advice = _RAISE if self.stage == "reading" else f"{_RAISE}; {_AVOID}"
        return LimitError(f"reached {limit} while {self.stage}{blame}", span, advice)
