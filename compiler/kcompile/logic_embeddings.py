"""The runtime's logic embeddings, with the one form of graph that needs the compiler."""

from __future__ import annotations

from typing import Any

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.losses.embedding import EmbeddingLoss
from kcompile_runtime.methods.embeddings.atoms import built_once
from kcompile_runtime.methods.embeddings.embedder import Embedder
from kcompile_runtime.methods.embeddings.embedder_file import load_embedder
from kcompile_runtime.methods.embeddings.rule_graphs import BUILDERS
from kcompile_runtime.methods.embeddings.training import train_embedder

__all__ = ["Embedder", "EmbeddingLoss", "load_embedder", "train_embedder"]


@built_once
def _formula_graph(compiled: Compiled) -> Any:
    from kcompile.grounding.formula_graph import formula_graph

    return formula_graph(compiled)


BUILDERS["formula"] = _formula_graph
