"""Each question's subgraph, found by personalised PageRank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from kcompile_runtime.errors import InputError
from kcompile_runtime.knowledge.graph import FactGraph
from kcompile_runtime.tensors import UNKNOWN

ONWARD = 0.8
"""The share of PageRank that moves on at each step."""

_QUESTIONS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Subgraphs:
    """A row for each question, padded with -100. Index it to take a batch of questions.

    `nodes` are the candidate answers, by falling PageRank after the topics, which `is_topic`
    marks. `sentences` are the rows of the linked text that the walk passed through.
    """

    nodes: Tensor
    is_topic: Tensor
    sentences: Tensor

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: Any) -> Subgraphs:
        parts = (self.nodes, self.is_topic, self.sentences)
        return Subgraphs(*(torch.atleast_2d(part[rows]) for part in parts))

    def to(self, device: torch.device | str) -> Subgraphs:
        return Subgraphs(self.nodes.to(device), self.is_topic.to(device), self.sentences.to(device))

    def mark(self, answers: Tensor) -> Tensor:
        """Whether each of `nodes` is among its question's `answers`, `[questions, any]`."""
        if answers.dim() != 2 or len(answers) != len(self):
            raise InputError(f"answers must have shape [{len(self)}, n], not {list(answers.shape)}")
        ordered = torch.nn.functional.pad(answers.to(self.nodes), (1, 0), value=UNKNOWN).sort()[0]
        places = torch.searchsorted(ordered, self.nodes.contiguous(), right=True) - 1
        return (ordered.gather(1, places) == self.nodes) & (self.nodes >= 0)


def retrieve(
    graph: FactGraph, mentions: Tensor, topics: Tensor, hops: int, size: int, tolerance: float
) -> Subgraphs:
    """The `size` nodes and sentences that rank highest in walks of up to `hops` from `topics`.

    A step follows an edge either way, or enters a sentence by one mention and leaves it by any.
    The rank is Σ_k ONWARD^k P(at the node after k steps). After the first step, a walk stops at
    a node that would send less than `tolerance` along each link, which bounds the cost of hubs.
    """
    count = len(graph.entities)
    heads, tails = graph.edge_index.cpu().numpy()
    edges = csr_array((np.ones(len(heads)), (heads, tails)), shape=(count, count))
    edges = (edges + edges.T).tocsr()
    mentioned = _as_sparse(mentions, count)
    entering, leaving = mentioned.T.tocsr(), _normalised(mentioned)
    links = np.maximum(edges.sum(1) + entering.sum(1), 1)

    distinct, inverse = np.unique(topics.cpu().numpy(), axis=0, return_inverse=True)
    seeds = _as_sparse(torch.from_numpy(distinct), count).sign()
    if seeds.sum(1).max(initial=0) > size:
        raise InputError(f"size={size} leaves no room for all of a question's topics")
    nodes = np.full((len(distinct), size), UNKNOWN)
    sentences = np.full((len(distinct), size if len(mentions) else 0), UNKNOWN)
    for start in range(0, len(distinct), _QUESTIONS_AT_ONCE):
        rows = slice(start, start + _QUESTIONS_AT_ONCE)
        walk = _normalised(seeds[rows])
        # No rank reaches hops + 1, so that the topics come first.
        rank = seeds[rows] * (hops + 1)
        visits = csr_array((walk.shape[0], len(mentions)))
        for hop in range(hops):
            walk.data /= links[walk.indices]
            if hop:
                walk.data[walk.data < tolerance] = 0
                walk.eliminate_zeros()
            entered = walk @ entering
            walk = ONWARD * (walk @ edges + entered @ leaving)
            rank, visits = rank + walk, visits + entered
        _fill_with_best(nodes[rows], rank)
        _fill_with_best(sentences[rows], visits)
    is_topic = np.arange(size) < seeds.sum(1)[:, None]
    parts = (torch.from_numpy(part[inverse.ravel()]) for part in (nodes, is_topic, sentences))
    return Subgraphs(*parts).to(topics.device)


def _as_sparse(padded: Tensor, columns: int) -> csr_array:
    """How often each row holds each number."""
    numbers = padded.cpu().numpy()
    rows, places = np.nonzero(numbers >= 0)
    return csr_array((np.ones(len(rows)), (rows, numbers[rows, places])), (len(numbers), columns))


def _normalised(matrix: csr_array) -> csr_array:
    return (diags_array(1 / np.maximum(matrix.sum(1), 1)) @ matrix).tocsr()


def _fill_with_best(best: np.ndarray[Any, Any], scores: csr_array) -> None:
    """Write each row's columns by falling score, the lower column first in a tie."""
    size = best.shape[1]
    for row, start, stop in zip(best, scores.indptr, scores.indptr[1:], strict=False):
        values, columns = scores.data[start:stop], scores.indices[start:stop]
        if len(values) > size:
            kept = values >= np.partition(values, -size)[-size]
            values, columns = values[kept], columns[kept]
        row[: len(values)] = columns[np.lexsort((columns, -values))[:size]]
