"""The process that runs PySDD, which can crash, prints, and cannot be interrupted.

It is started as a script in the job's folder, and imports nothing of kcompile so that it starts
quickly. `sdd_job` says what a job holds.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

_STACK_BYTES = 2**30
_PR_SET_PDEATHSIG = 1
_FOREVER = 10**9
# Searching for a better vtree takes time in proportion to variables times size, or worse.
_MOST_MINIMISED = 1_000_000
_LEAST_COLLECTED = 100_000


class _SddCompiler:
    def __init__(self, groups: Sequence[tuple[int, int, bool]]) -> None:
        from pysdd.sdd import SddManager, Vtree

        self.groups = groups
        self.manager = manager = SddManager.from_vtree(Vtree.from_file(b"start.vtree"))
        # Only limits on size then end a search, so the result does not depend on the clock.
        manager.set_vtree_search_time_limit(_FOREVER)
        manager.set_vtree_fragment_time_limit(_FOREVER)
        manager.set_vtree_operation_time_limit(_FOREVER)
        manager.set_vtree_apply_time_limit(_FOREVER)
        self.one_of = cache(self._one_of)

    def _one_of(self, first: int, count: int, mask: int) -> Any:
        """One of these variables is true and its bit is set; or with no bit set, none is true."""
        if count == 1:
            return self.manager.literal(first if mask else -first)
        half = count // 2
        left, right = mask & ((1 << half) - 1), mask >> half
        sides = [(left, 0), (0, right)] if left and right else [(left, right)]
        return self.join(
            True,
            [
                self.one_of(first, half, low) & self.one_of(first + half, count - half, high)
                for low, high in sides
            ],
        )

    def literal(self, variable: int, mask: int) -> Any:
        first, size, one_hot = self.groups[variable]
        if one_hot:
            return self.one_of(first, size, mask)
        return self.manager.literal(first if mask == 0b10 else -first)

    def join(self, is_or: bool, nodes: list[Any]) -> Any:
        """Neighbours are paired, so that a long list costs little more than its length."""
        if not nodes:
            return self.manager.false() if is_or else self.manager.true()
        combine = self.manager.disjoin if is_or else self.manager.conjoin
        while len(nodes) > 1:
            unpaired = nodes[-1:] if len(nodes) % 2 else []
            nodes = [*map(combine, nodes[::2], nodes[1::2]), *unpaired]
            self.collect()
        return nodes[0]

    def collect(self) -> None:
        if self.manager.dead_size() > max(_LEAST_COLLECTED, self.manager.live_size()):
            self.manager.garbage_collect()

    def factor(self, literals: Sequence[tuple[int, int]], gates: Any, result: int | None) -> Any:
        nodes = [self.literal(*literal) for literal in literals]
        if gates is None:
            return self.join(True, nodes)
        kinds, starts, children = gates
        for is_or, (start, stop) in zip(kinds, pairwise(starts), strict=True):
            nodes.append(self.join(is_or, [nodes[child] for child in children[start:stop]]))
        return nodes[-1] if result is None else nodes[-1].equiv(self.literal(result, 0b10))

    def compile(self, steps: Sequence[Any]) -> Any:
        done: dict[int, Any] = {}
        for step in reversed(range(len(steps))):
            below, factors, projected = steps[step]
            parts = [self.factor(*factor) for factor in factors]
            node = self.join(False, [self.join(False, parts), *map(done.pop, below)])
            for variable in projected:
                first, size, one_hot = self.groups[variable]
                for bit in range(first, first + (size if one_hot else 1)):
                    node = self.manager.exists(bit, node)
            done[step] = node
        self.one_of.cache_clear()
        return done[0]


def _run(groups: Any, steps: Any, last: int | None) -> None:
    try:
        compiler = _SddCompiler(groups)
        manager = compiler.manager
        root = compiler.compile(steps)
        if last is not None:
            manager.garbage_collect()
            for _ in range(last, manager.var_count()):
                manager.remove_var_added_last()
        if root.size() * manager.var_count() <= _MOST_MINIMISED:
            manager.minimize_limited()
        root.save(b"result.sdd")
        manager.vtree().save(b"result.vtree")
    except Exception:
        traceback.print_exc()
        os._exit(1)
    # Freeing the manager would take longer than the job often does.
    os._exit(0)


def _main() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:], *job = marshal.loads(Path("job").read_bytes())
    threading.stack_size(_STACK_BYTES if os.name == "posix" else _STACK_BYTES // 8)
    threading.Thread(target=_run, args=job, daemon=True).start()
    # The input ends when the parent does.
    sys.stdin.read()
    os._exit(1)


if __name__ == "__main__":
    _main()
