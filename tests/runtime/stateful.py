"""Every module whose state depends on the names in its rules, with arguments to call it on."""

import tempfile
from functools import cache
from pathlib import Path

import torch

import kcompile

NAMES = ("hall", "kitchen", "lounge")
RENAMED = ("kitchen", "lounge", "porch")  # The hall is now a porch, and the names are sorted.
SOFT = ("rule dim weight 1: not lit[kitchen]", "rule weight 2: lit[lounge]")
_TEXT = """
domain Room = {{{rooms}}}
domain Way = {{door, hatch}}
fact near(Room, Room) = {{(kitchen, lounge), (lounge, {other})}}
fact joins(Room, Way, Room) = {{(kitchen, hatch, lounge), (lounge, door, {other})}}
output lit[Room]: bool
rule: lit[kitchen] -> lit[lounge]
"""
_AXIOM = "<urn:r:{}> <http://www.w3.org/2000/01/rdf-schema#subClassOf> <urn:r:room> .\n"
X = torch.tensor([[0.5, -1.0, 2.0], [1.5, 0.3, -0.7]])
TARGET = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 1.0]])
NODES = torch.tensor([[0], [2]])
WORDS = torch.tensor([[1, 2], [2, 0]])
PAIR_WEIGHTS = torch.tensor([1.0, 3.0])


def rules(names=NAMES, soft=()):
    (other,) = set(names) - {"kitchen", "lounge"}
    return kcompile.compile_text(
        _TEXT.format(rooms=", ".join(names), other=other) + "\n".join(soft)
    )


@cache
def embedder(names):
    return kcompile.train_embedder(rules(names), dimension=4, epochs=1)


def boxes(names):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rooms.ttl")
        path.write_text("".join(map(_AXIOM.format, names)))
        return kcompile.BoxEmbedding(kcompile.compile(path, circuit=False), 2)


BUILDERS = {
    "semantic": lambda names: kcompile.SemanticLoss(rules(names, SOFT).learn_weights()),
    "constrained": lambda names: kcompile.ConstrainedNLLLoss(rules(names)),
    "fuzzy": lambda names: kcompile.FuzzyLoss(rules(names)),
    "distillation": lambda names: kcompile.DistillationLoss(
        rules(names, SOFT), decay=0.9, learn_weights=True
    ),
    "laplacian": lambda names: kcompile.LaplacianLoss(rules(names), "near", PAIR_WEIGHTS.clone()),
    "embedding": lambda names: kcompile.EmbeddingLoss(rules(names), embedder(names)),
    "hyperbolic": lambda names: kcompile.HyperbolicHead(rules(names), 3, 2),
    "boxes": boxes,
    "context": lambda names: kcompile.KnowledgeContext(rules(names), "joins", 3, width=2),
    "graftnet": lambda names: kcompile.GraftNet(rules(names), "joins", 3, hops=1, width=4),
}


def result(kind, module):
    if kind == "graftnet":
        return module(WORDS, module.retrieve(NODES, 3))
    arguments = {
        "constrained": (X, TARGET),
        "distillation": (X, TARGET),
        "laplacian": (X.T,),
        "boxes": (),
        "context": (X, NODES),
    }
    return module(*arguments.get(kind, (X,)))


@torch.no_grad()
def trained(kind):
    """A module with every number in its state moved from its start."""
    module = BUILDERS[kind](NAMES)
    for tensor in module.state_dict().values():
        tensor.add_(0.3 * torch.rand_like(tensor) if tensor.is_floating_point() else 2)
    return module
