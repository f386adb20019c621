"""Circuits: deterministic, decomposable and/or graphs over variables with several values."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.variable_table import first_of_each


@dataclass(frozen=True, eq=False)
class Circuit:
    """A d-DNNF that need not be smooth.

    Variable v takes one of `sizes[v]` values; a bool has false at 0 and true at 1. The first
    nodes are the leaves: node `first_leaves[v] + k` says that v has its k-th value. Gate g is node
    `leaves + g`, and its children are `children[starts[g]:starts[g + 1]]`, all of them earlier
    nodes. The last gate is the root. An and-gate without children is true, an or-gate false.
    """

    sizes: Ints
    is_or: NDArray[np.bool_]
    starts: Ints
    children: Ints

    @cached_property
    def first_leaves(self) -> Ints:
        return first_of_each(self.sizes)

    @cached_property
    def leaves(self) -> int:
        return int(self.sizes.sum())

    @property
    def edges(self) -> int:
        return len(self.children)

    def model_count(self) -> int:
        """How many assignments to all the variables satisfy the circuit."""
        # A node's share of all assignments needs no smoothing.
        shares: list[tuple[int, int] | None] = [
            (1, size) for size in self.sizes.tolist() for _ in range(size)
        ]
        readers = np.bincount(self.children, minlength=self.leaves + len(self.is_or)).tolist()
        starts, children = self.starts.tolist(), self.children.tolist()
        top, bottom = 1, 1
        for gate, is_or in enumerate(self.is_or.tolist()):
            top, bottom = (0, 1) if is_or else (1, 1)
            for child in children[starts[gate] : starts[gate + 1]]:
                child_top, child_bottom = shares[child] or (0, 1)
                if is_or:
                    common = math.lcm(bottom, child_bottom)
                    top = top * (common // bottom) + child_top * (common // child_bottom)
                    bottom = common
                else:
                    top, bottom = top * child_top, bottom * child_bottom
                readers[child] -= 1
                if not readers[child]:
                    shares[child] = None
            shares.append((top, bottom))
        sizes, repeats = np.unique(self.sizes, return_counts=True)
        return top * math.prod(map(pow, sizes.tolist(), repeats.tolist())) // bottom
