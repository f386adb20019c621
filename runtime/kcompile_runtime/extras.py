"""Importing what only an extra installs."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from kcompile_runtime.errors import UnsupportedError


def require(module: str, extra: str) -> ModuleType:
    """The module, or an error with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"this needs {error.name}, which is not installed",
            hint=f'in a clone of kcompile, run: pip install ".[{extra}]"',
        ) from None
