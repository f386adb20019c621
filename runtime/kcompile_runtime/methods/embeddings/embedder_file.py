"""Reading the file that `Embedder.save` writes."""

from __future__ import annotations

from typing import Any

import torch

from kcompile_runtime.errors import InputError
from kcompile_runtime.methods.embeddings.atoms import GraphBuilder
from kcompile_runtime.methods.embeddings.embedder import FILE_KIND, FILE_VERSION, Embedder, Epoch
from kcompile_runtime.methods.embeddings.encoders import make_embedder
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.storage.container import MALFORMED, damaged, read_container


def load_embedder(formula_graph: GraphBuilder, /, path: FilePath) -> Embedder[Any]:
    """Read and verify an embedder file. No code in the file can run.

    Args:
        path: a file from `Embedder.save` or `kcompile embed`.

    Returns:
        The `Embedder`, on the CPU and in eval mode.

    Raises:
        ArtifactError: the file is missing, damaged or from a newer format.

    Example:
        >>> import kcompile
        >>> rules = kcompile.compile_text('''
        ...     output dog, animal: bool
        ...     rule: dog -> animal
        ... ''')
        >>> kcompile.train_embedder(rules, dimension=8, epochs=1).save("embedder.pt")
        >>> kcompile.load_embedder("embedder.pt").embed_rules(rules).shape
        torch.Size([8])
    """
    if not isinstance(path, str) and not hasattr(path, "__fspath__"):
        raise InputError(f"expected an embedder or the path of one, not {type(path).__name__}")
    content, arrays = read_container(path, FILE_KIND, FILE_VERSION)
    try:
        names = content["names"]
        weights = {name: torch.tensor(array, device="cpu") for name, array in arrays.items()}
        if len({name for name in names if isinstance(name, str)}) != len(names):
            raise ValueError("its columns' names are not distinct texts")
        if not all(
            weight.dtype is torch.float32 and weight.isfinite().all() for weight in weights.values()
        ):
            raise ValueError("a weight is not a finite float32")
        # The settings allocate nothing until the stored weights are known to fit them.
        with torch.device("meta"):
            mixing = torch.empty(weights["vocabulary.mixing"].shape)
            embedder = make_embedder(
                formula_graph, content["encoder"], names, mixing, **content["settings"]
            )
        embedder.load_state_dict(weights, assign=True)
        embedder.history = [Epoch(*map(float, epoch)) for epoch in content["history"]]
        if not embedder.history:
            raise ValueError("it records no training")
    except MALFORMED as error:
        raise damaged(path, error) from None
    return embedder._trained()
