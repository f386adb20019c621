"""The encoders by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kcompile_runtime.errors import InputError, check_choice, check_count, did_you_mean
from kcompile_runtime.methods.embeddings.atoms import GraphBuilder
from kcompile_runtime.methods.embeddings.embedder import Embedder
from kcompile_runtime.methods.embeddings.order import OrderEmbedder

MAX_DIMENSION = 8192
_LENSR_OPTIONS = ("form", "typed", "regularizer")


def make_embedder(
    formula_graph: GraphBuilder,
    /,
    encoder: str,
    names: Sequence[str],
    mixing: Tensor,
    dimension: int | None,
    **options: Any,
) -> Embedder[Any]:
    """An untrained embedder. `names` and `mixing` are those of its `Vocabulary`."""
    check_choice("encoder", encoder, ("order", "lensr"))
    if dimension is not None:
        dimension = check_count("dimension", dimension, 1, MAX_DIMENSION)
    for option in options:
        if option not in _LENSR_OPTIONS:
            raise InputError(
                f"unknown option {option!r}", hint=did_you_mean(option, _LENSR_OPTIONS)
            )
        if encoder != "lensr":
            raise InputError(f"{option!r} is an option of the encoder 'lensr' only")
    if encoder == "order":
        return OrderEmbedder(names, mixing, dimension)
    # torch-geometric takes seconds to import.
    from kcompile_runtime.methods.embeddings.lensr import LensrEmbedder

    return LensrEmbedder(formula_graph, names, mixing, dimension, **options)
