"""Tensors for the oracle's random rule files."""

import math

import numpy as np
import torch
from torch.nn.functional import one_hot


def as_assignments(variables, positions):
    """A dict of assignments from `[rows, elements]` positions."""
    result, start = {}, 0
    for name, shape, values in variables:
        part = torch.as_tensor(positions[:, start : start + math.prod(shape)])
        start += math.prod(shape)
        if values and isinstance(values[0], int):
            part = torch.tensor(values)[part]
        result[name] = part.reshape(len(positions), *shape)
    return result


def as_certainties(variables, positions):
    """The same as probabilities of 0 and 1."""
    result, start = {}, 0
    for name, shape, values in variables:
        part = torch.as_tensor(positions[:, start : start + math.prod(shape)])
        start += math.prod(shape)
        part = part.reshape(len(positions), *shape)
        result[name] = (one_hot(part, len(values)) if values else part).double()
    return result


def random_logits(variables, rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        name: (rows, *shape, *([len(values)] if values else []))
        for name, shape, values in variables
    }
    return {
        name: 2 * torch.randn(it, generator=generator, dtype=torch.float64)
        for name, it in shapes.items()
    }


def random_givens(case, rows):
    """The positions of the givens in some assignments."""
    chosen = np.random.default_rng(0).integers(len(case.assignments), size=rows)
    return case.assignments[chosen, case.outputs_count : len(case.sizes)]
