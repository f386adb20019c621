"""Boxes in the plane become a model of a small family ontology, and are drawn."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

import kcompile
from examples.common import Results, example_parser, figure


def main(argv: Sequence[str] | None = None) -> Results:
    arguments = example_parser("family_boxes", __doc__, epochs=300, data=None).parse_args(argv)
    rules = kcompile.compile(Path(__file__).with_name("family.ttl"), circuit=False)
    results, runs = Results(decimals=4), []
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        boxes = kcompile.BoxEmbedding(rules, dimensions=2)
        loss = boxes.fit(arguments.epochs, leak=1)
        runs.append((loss, boxes))
        inferred = boxes.subsumption(["mum", "dad"], ["Mother", "Father"]).diagonal() == 0
        metrics = {"loss": loss, "is a model": boxes.is_model(), "parents found": inferred.sum()}
        results.add("boxes", metrics)
    print(f"\n{results}\n")
    with figure(arguments.out / "family.png") as (axes,):
        min(runs, key=lambda run: run[0])[1].plot(axes)
    return results


if __name__ == "__main__":
    main()
