"""Work is counted, never timed, so that the same rules always give the same circuit."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from heapq import heappop, heappush
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from kcompile.backends.builder import CircuitBuilder
from kcompile.budget import Budget

Built = tuple[CircuitBuilder, int]
"""Gates, and their root."""

Attempt = Generator[tuple[int, float], None, Built]
"""One way to compile a component. It yields the work done since it last yielded, in units of about
a microsecond, and how far it is, from 0 to 1."""

WORK_PER_YIELD = 2_000

_Item = TypeVar("_Item")


def checked(items: Iterable[_Item], budget: Budget) -> Iterator[_Item]:
    """The items, with a look at the budget before every few."""
    source = iter(items)

    def batch() -> list[_Item]:
        budget.check()
        return list(islice(source, 256))

    return chain.from_iterable(iter(batch, []))


class Entrant(NamedTuple):
    """An attempt that starts once its rivals have done `delay` work, and runs at `pace`."""

    start: Callable[[], Attempt]
    delay: int = 0
    pace: float = 1.0


class Race:
    """Runs attempts side by side, always the one that has done the least work."""

    def __init__(self, entrants: Iterable[Entrant], budget: Budget) -> None:
        self.work = 0
        self._entrants = list(entrants)
        self._budget = budget
        self._running: dict[int, Attempt] = {}
        self._queue = sorted((float(each.delay), at) for at, each in enumerate(self._entrants))
        self.clock = 0.0
        """The delay and work, at its pace, of the attempt that ran last."""

    def next_finished(
        self, most_work: float, deadline: float = float("inf"), share: float = 0.0
    ) -> tuple[int, Built] | None:
        """The next entrant to finish, before the total work or the clock passes its limit.

        The race stands for this `share` of the stage's progress.
        """
        budget, begun = self._budget, self._budget.fraction
        while self._queue and self.work <= most_work and self._queue[0][0] <= deadline:
            self.clock, place = heappop(self._queue)
            entrant = self._entrants[place]
            if place not in self._running:
                self._running[place] = entrant.start()
            try:
                work, done = next(self._running[place])
            except StopIteration as finished:
                return place, finished.value
            self.work += work
            heappush(self._queue, (self.clock + work / entrant.pace, place))
            budget.fraction = max(budget.fraction, begun + share * done)
            budget.check()
        return None


def run_alone(attempt: Attempt, most_work: float, budget: Budget) -> tuple[Built | None, int]:
    """The attempt's result, unless it needs more work than this, and the work it did."""
    race = Race([Entrant(lambda: attempt)], budget)
    finished = race.next_finished(most_work)
    return finished and finished[1], race.work
