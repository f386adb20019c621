"""Predict the missing links of a knowledge graph with the TransE embedding of `KnowledgeContext`.

Each held-out triple ranks its head and its tail among all entities, other true triples aside.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import kcompile
from examples.common import Results, example_parser, fit, percent, read_lines
from examples.common.facts import compile_facts

PARTS = {"train": "triple", "valid": "valid", "test": "test"}


@torch.no_grad()
def rank_metrics(score: Callable[..., Tensor], triples: Tensor, true: Tensor) -> dict[str, float]:
    """Filtered metrics of `triples`, `[3, n]`, where `true[head, relation, tail]` is any part's."""
    heads, relations, tails = triples[..., None]
    everyone = torch.arange(len(true))
    own = score(heads, relations, tails)
    ranks = []
    for rivals in ((everyone, relations, tails), (heads, relations, everyone)):
        scores = score(*rivals).masked_fill(true[rivals], -torch.inf)
        ranks.append(1 + (scores > own).sum(1) + (scores == own).sum(1) / 2)
    rank = torch.cat(ranks)
    hits = {f"Hits@{k}": percent(rank <= k) for k in (10, 1)}
    return {**hits, "MRR": percent(1 / rank)}


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser("umls", __doc__, epochs=10, data="train.tsv, valid.tsv and test.tsv")
    arguments = parser.parse_args(argv)
    tables = {
        part: [line.split("\t") for line in read_lines(arguments.data / f"{part}.tsv")]
        for part in PARTS
    }
    rules = compile_facts(Path(__file__).with_name("rules.kr"), arguments.out, **tables)
    graphs = [kcompile.FactGraph(rules, fact) for fact in PARTS.values()]
    train, valid, test = (
        torch.stack([graph.edge_index[0], graph.edge_type, graph.edge_index[1]]) for graph in graphs
    )
    entities, relations = len(graphs[0].entities), len(graphs[0].relations)
    trained = torch.zeros(entities, relations, entities, dtype=torch.bool)
    trained[*train] = True
    true = trained.clone()
    true[*torch.cat([valid, test], 1)] = True

    def frequency(heads: Tensor, relations: Tensor, tails: Tensor) -> Tensor:
        return (trained.sum(2)[heads, relations] + trained.sum(0)[relations, tails]).float()

    results = Results(decimals=1)
    results.add("frequency with the relation", rank_metrics(frequency, test, true))

    def run(context: kcompile.KnowledgeContext) -> None:
        results.add("TransE, no facts", rank_metrics(context.score, test, true))
        curve = fit(
            context,
            lambda _: context.fact_loss(),
            (torch.arange(100),),  # steps in an epoch
            epochs=arguments.epochs,
            batch_size=1,
            learning_rate=0.01,
            one_cycle=True,
            score=lambda: rank_metrics(context.score, valid, true)["Hits@10"],
        )
        results.add("TransE", rank_metrics(context.score, test, true), curve)

    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        run(kcompile.KnowledgeContext(rules, "triple", in_features=1, width=64))
    results.show(arguments.out / "hits.png", "Hits@10", "validation Hits@10")
    return results


if __name__ == "__main__":
    main()
