"""A fact of pairs or triples, as the edges of a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from kcompile_runtime.errors import InputError, did_you_mean, listing
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact, Ints

if TYPE_CHECKING:
    from kcompile_runtime.torch_compat.geometric import Data


class FactEdges(NamedTuple):
    """`ends` is `[2, edges]`, of positions in `entities`. `types` has positions in `relations`."""

    arity: int
    entities: tuple[int | str, ...]
    relations: tuple[int | str, ...]
    ends: Ints
    types: Ints


def fact_edges(program: Program, name: str) -> FactEdges:
    """If heads and tails have different domains, the tails' nodes follow the heads'."""
    fact = _find_fact(program, name)
    heads, *middle, tails = fact.domains
    entities = _values(heads) + (() if heads.name == tails.name else _values(tails))
    relations = _values(middle[0]) if middle else (name,)
    first_tail = len(entities) - len(_values(tails))
    ends = np.stack([fact.rows[:, 0], fact.rows[:, -1] + first_tail])
    types = fact.rows[:, 1].copy() if middle else np.zeros(fact.size, np.int64)
    return FactEdges(len(fact.domains), entities, relations, ends, types)


def geometric_graph(program: Program, name: str) -> Data:
    # torch-geometric takes seconds to import.
    from kcompile_runtime.torch_compat.geometric import Data

    edges = fact_edges(program, name)
    ends, types = torch.from_numpy(edges.ends), torch.from_numpy(edges.types)
    return Data(edge_index=ends, edge_type=types, num_nodes=len(edges.entities))


def _find_fact(program: Program, name: str) -> Fact:
    facts = program.facts
    if not isinstance(name, str) or name not in facts:
        raise InputError(
            f"unknown fact {name!r}; the rules declare {listing(facts) or 'none'}",
            hint=did_you_mean(str(name), facts),
        )
    if len(facts[name].domains) not in (2, 3):
        raise InputError(
            f"a graph needs a fact of (head, tail) or (head, relation, tail), "
            f"but '{name}' is over ({listing(domain.name for domain in facts[name].domains)})"
        )
    return facts[name]


def _values(domain: Domain) -> tuple[int | str, ...]:
    return tuple(domain.values or ())
