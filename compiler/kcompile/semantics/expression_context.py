"""What checking an expression needs to know about its surroundings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kcompile.semantics.meanings import Meaning
from kcompile.semantics.symbol_table import Symbols
from kcompile.syntax.parser import SourceText


class Context(NamedTuple):
    """Where an expression stands: its file, and the parameters and bound names around it."""

    symbols: Symbols
    source: SourceText
    local: Mapping[str, Meaning]
    noted: dict[int, Meaning] | None = None
    """If present, it collects each checked node's meaning by the node's `id`."""

    def noting(self) -> Context:
        return self if self.noted is not None else self._replace(noted={})
