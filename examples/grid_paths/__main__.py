"""Predict the shortest path between two nodes of a grid that lacks some of its edges."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

import kcompile
from examples.common import Results, Rows, example_parser, mlp, percent, read_lines, split_rows
from examples.common.comparison import Method, binary_loss, compare, threshold

EDGES, NODES = 24, 16


def load_grids(folder: Path) -> Rows:
    """(features, path, present edges, endpoints). Of several shortest paths, the first counts."""
    records = [line.split(",") for line in read_lines(folder / "test.data") if line]

    def marks(field: int, width: int) -> Tensor:
        marked = torch.zeros(len(records), width)
        for row, record in enumerate(records):
            marked[row, [int(index) for index in record[field].split("-")]] = 1
        return marked

    present, endpoint = 1 - marks(0, EDGES), marks(1, NODES)
    return torch.cat([present, endpoint], 1), marks(2, EDGES), present, endpoint


def ends_only(present: Tensor, endpoint: Tensor) -> dict[str, Tensor]:
    """Every edge counts as present, so the rules ask only for a path between the ends."""
    return {"present": torch.ones_like(present), "endpoint": endpoint}


def ends_and_edges(present: Tensor, endpoint: Tensor) -> dict[str, Tensor]:
    return {"present": present, "endpoint": endpoint}


def main(argv: list[str] | None = None) -> Results:
    options = example_parser("grid_paths", __doc__, epochs=60, data="test.data").parse_args(argv)
    train, valid, test = split_rows(load_grids(options.data), 0.6, 0.8)

    rules = kcompile.compile(Path(__file__).with_name("rules.kr"))
    penalty, likelihood = kcompile.SemanticLoss(rules), kcompile.ConstrainedNLLLoss(rules)
    methods = {
        "network alone": Method(binary_loss, threshold),
        "semantic loss": Method(
            lambda x, y, *grid: binary_loss(x, y) + 0.5 * penalty(x, given=ends_only(*grid)),
            threshold,
        ),
        "constrained, path rule": Method(
            lambda x, y, *grid: likelihood(x, y, given=ends_only(*grid)),
            lambda x, *grid: rules.predict(x, given=ends_only(*grid)),
        ),
        "constrained, removed edges given": Method(
            lambda x, y, *grid: likelihood(x, y, given=ends_and_edges(*grid)),
            lambda x, *grid: rules.predict(x, given=ends_and_edges(*grid)),
        ),
    }

    def judge(answers: Tensor, targets: Tensor, *grid: Tensor) -> dict[str, float]:
        return {
            "wholly right %": percent((answers == targets).all(-1)),
            "a path %": percent(rules.satisfied(answers, given=ends_only(*grid))),
            "a path on present edges %": percent(
                rules.satisfied(answers, given=ends_and_edges(*grid))
            ),
        }

    results = Results()
    paths, counts = train[1].unique(dim=0, return_counts=True)
    results.add("commonest path", judge(paths[counts.argmax()].expand_as(test[1]), *test[1:]))
    # Equal negative logits make the shortest valid path the most probable one.
    shortest = rules.predict(-torch.ones_like(test[1]), given=ends_and_edges(*test[2:]))
    results.add("a shortest path, no network", judge(shortest, *test[1:]))
    compare(
        results,
        methods,
        lambda: mlp(EDGES + NODES, 512, EDGES, dropout=0.3),
        (train, valid, test),
        judge,
        options.seeds,
        epochs=options.epochs,
        batch_size=64,
        learning_rate=1e-2,
        weight_decay=0.1,
        one_cycle=True,
    )
    results.show(options.out / "grid_paths.png", "wholly right %", "wholly right %, validation")
    return results


if __name__ == "__main__":
    main()
