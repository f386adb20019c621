"""Compiling with numba, once for each installation where that is possible."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])


class _ForgivingCache(FunctionCache):  # type: ignore[misc]
    """numba's own lets a full disk or a damaged file stop the program."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(signature, context)
        except Exception:  # Unpickling raises nearly anything.
            with suppress(OSError):
                self.flush()
            return None
        # Processes that compile two signatures at once can give both the same file.
        return compiled if compiled and compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


@cache
def _processor() -> str:
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    asked = numba.config.CPU_NAME, numba.config.CPU_FEATURES, numba.config.ENABLE_AVX
    return "_" + hashlib.sha256(repr((host, asked)).encode()).hexdigest()[:8]


def jit(function: Function, allocates: bool = True) -> Function:
    """A function that `allocates` nothing is spared the counting of references to arrays."""
    # numba numbers a name's files as they come, so two kinds of processor that share a folder
    # could each take the other's code.
    if not function.__qualname__.endswith(_processor()):
        function.__qualname__ += _processor()
    dispatcher: Any = numba.njit(nogil=True, _nrt=allocates)(function)
    with suppress(RuntimeError):  # Neither the package's folder nor the user's can be written.
        dispatcher._cache = _ForgivingCache(function)
    return cast(Function, dispatcher)


def is_stored(dispatcher: Any) -> bool:
    """Whether an earlier process has left machine code for a function that `jit` gave."""
    try:
        return bool(dispatcher._cache._cache_file._load_index())
    except Exception:  # There is no cache, or a damaged one.
        return False


def subroutine(function: Function, reorders_sums: bool = False) -> Function:
    """For a function that only compiled code calls, and that allocates nothing.

    It gets no wrapper for Python, which takes long to compile, and counts no references. It is
    inlined, since a call would copy each array's description.
    """
    options: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "forceinline": True}
    options["fastmath"] = {"reassoc"} if reorders_sums else False
    return cast(Function, register_jitable(**options)(function))
