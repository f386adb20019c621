"""The public logic embeddings: the runtime's, given the one form of graph that needs grounding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from inspect import signature
from typing import Any, Concatenate, ParamSpec

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.losses.embedding import EmbeddingDistance
from kcompile_runtime.methods.embeddings import embedder_file, training
from kcompile_runtime.methods.embeddings.atoms import GraphBuilder, built_once
from kcompile_runtime.methods.embeddings.embedder import Embedder, RuleSets
from kcompile_runtime.storage.atomic_write import FilePath

_Arguments = ParamSpec("_Arguments")


@built_once
def formula_graph(compiled: Compiled) -> Any:
    # torch-geometric takes seconds to import.
    from kcompile.grounding.formula_graph import formula_graph

    return formula_graph(compiled)


def _given_formula_graph(
    make: Callable[Concatenate[GraphBuilder, _Arguments], Embedder[Any]],
) -> Callable[_Arguments, Embedder[Any]]:
    """A function with its first argument filled in, and with the rest as `help` shows them."""

    @wraps(make)
    def public(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Embedder[Any]:
        return make(formula_graph, *arguments, **keywords)

    public.__module__ = __name__
    vars(public)["__signature__"] = signature(partial(make, formula_graph))
    return public


train_embedder = _given_formula_graph(training.train_embedder)
load_embedder = _given_formula_graph(embedder_file.load_embedder)


class EmbeddingLoss(EmbeddingDistance):
    """The distance from the rules' embedding to a prediction's.

        loss = embedder.distance(q(rules), q(prediction))

    The loss keeps a frozen copy of the embedder, and embeds the rules once. It approximates what
    `SemanticLoss` computes exactly, but one call serves a different rule set in each row.

    Args:
        rules: a `Rules`, the path of a saved one, or a list of them with the same declarations.
        embedder: an `Embedder`, or the path of a saved one.
        reduction: "mean", "sum" or "none".
        inputs: what `x` holds: "logits", "probs" or "log_probs".
        partial: accept that soft rules and rules over reals are left out.
        dim: the axis of a flat tensor that holds the columns, as in `[B, C, H, W]`.

    Shape:
        - x: `[..., columns]`, or a dict with a tensor for each output.
        - given: a dict with a tensor for each given. It broadcasts over the batch.
        - which: `[...]`, each row's position in a list of rule sets.
        - Output: a scalar, or `[...]` with `reduction="none"`.

    Example:
        >>> import kcompile, torch
        >>> rules = kcompile.compile_text('''
        ...     output dog, animal: bool
        ...     rule: dog -> animal
        ... ''')
        >>> embedder = kcompile.train_embedder(rules, dimension=8, epochs=1)
        >>> loss = kcompile.EmbeddingLoss(rules, embedder, reduction="none", inputs="probs")
        >>> loss(torch.tensor([[1.0, 1.0], [1.0, 0.0]])) > 0.01
        tensor([False,  True])
    """

    def __init__(
        self,
        rules: RuleSets,
        embedder: Embedder[Any] | FilePath,
        reduction: str = "mean",
        inputs: str = "logits",
        partial: bool = False,
        dim: int = -1,
    ) -> None:
        opened = embedder if isinstance(embedder, Embedder) else load_embedder(embedder)
        super().__init__(rules, opened, reduction, inputs, partial, dim)
