"""Untrained embedders, and the oracle's assignments as rows of atoms."""

import numpy as np
import torch

from kcompile.logic_embeddings import formula_graph
from kcompile_runtime.methods.embeddings.atoms import atoms_of
from kcompile_runtime.methods.embeddings.encoders import make_embedder


def untrained(rules, encoder="lensr", dimension=4, **options):
    torch.manual_seed(0)
    names = atoms_of(rules.compiled).names
    embedder = make_embedder(formula_graph, encoder, names, torch.zeros(0, 0), dimension, **options)
    torch.nn.init.normal_(embedder.vocabulary.table)
    return embedder.double()


def all_rows(case):
    """Every assignment to the outputs and givens as a row of atoms, and whether it is a model."""
    positions = np.indices(case.sizes).reshape(len(case.sizes), -1).T
    is_bool = [
        it.values is None for it in case.outputs + case.givens for _ in np.ndindex(*it.shape)
    ]
    parts = [
        values[:, None] if flag else np.eye(size)[values]
        for values, size, flag in zip(positions.T, case.sizes, is_bool, strict=True)
    ]
    models = set(map(tuple, case.models.tolist()))
    valid = [tuple(row) in models for row in positions.tolist()]
    return torch.tensor(np.hstack(parts)).double(), torch.tensor(valid)
