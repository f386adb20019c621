"""Interpreter settings for stages that build millions of objects."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from kcompile_runtime.errors import LimitError
from kcompile_runtime.ir.terms import MAX_DEPTH

_FRAMES_PER_LEVEL = 50


@contextmanager
def room_to_build() -> Iterator[None]:
    """Allow walks over the deepest terms, and spare the collector objects that all stay alive."""
    collecting, depth = gc.isenabled(), sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(depth + _FRAMES_PER_LEVEL * MAX_DEPTH)
    try:
        yield
    except LimitError as error:
        # Else the error keeps all that was built alive, and the collector walks through it.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        sys.setrecursionlimit(depth)
        if collecting:
            gc.enable()
