"""How the runtime compiles on demand. It cannot import the compiler, so `kcompile` passes it in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kcompile_runtime.errors import UnsupportedError

_finders: list[Callable[[], Any]] = []


def provide_compiler(find: Callable[[], Any]) -> None:
    """`find` imports the function that takes a `Program` and `CompileOptions` to a `Compiled`."""
    _finders[:] = [find]


def compile_on_demand(program: Any, options: Any) -> Any:
    if not _finders:
        raise UnsupportedError("these rules are compiled as they are used", hint="import kcompile")
    return _finders[0]()(program, options)
