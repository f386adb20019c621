"""How the runtime compiles on demand. It cannot import the compiler, so `kcompile` passes it in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kcompile_runtime.errors import UnsupportedError

_finders: dict[str, Callable[[], Any]] = {}


def provide_compiler(circuits: Callable[[], Any], clauses: Callable[[], Any]) -> None:
    """Each imports a function from a `Program` to a `Compiled`. The first takes its options too."""
    _finders.update(circuits=circuits, clauses=clauses)


def compile_on_demand(program: Any, options: Any) -> Any:
    return _find("circuits")(program, options)


def clauses_on_demand(program: Any) -> Any:
    return _find("clauses")(program)


def _find(stage: str) -> Any:
    if not _finders:
        raise UnsupportedError("these rules are compiled as they are used", hint="import kcompile")
    return _finders[stage]()
