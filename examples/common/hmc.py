"""The ARFF sets for hierarchical multi-label classification, and their usual metric."""

from __future__ import annotations

import csv
from dataclasses import dataclass
from pathlib import Path

import networkx as nx
import torch
from torch import Tensor

from examples.common.data import Rows, read_lines, split_rows, standardize

# Every gene has these three, so published scores leave them out.
_GENE_ONTOLOGY_ROOTS = ("GO0003674", "GO0005575", "GO0008150")


@dataclass(frozen=True)
class HmcSet:
    """Each part is (standardized features, 0/1 labels with all their ancestors).

    `parents` has the (child, parent) pairs. The artificial root is not a label.
    """

    labels: list[str]
    parents: list[tuple[str, str]]
    train: Rows
    valid: Rows
    test: Rows

    def score(self, scores: Tensor, targets: Tensor) -> float:
        """AU(PRC) over the labels that published results count."""
        counted = torch.tensor([label not in _GENE_ONTOLOGY_ROOTS for label in self.labels])
        return average_precision(scores[:, counted], targets[:, counted])

    def write_hierarchy(self, folder: Path) -> None:
        """Write labels.txt and parents.csv, for a rule file to read."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "labels.txt").write_text("\n".join(self.labels) + "\n", encoding="utf-8")
        with (folder / "parents.csv").open("w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows([("child", "parent"), *self.parents])


def load_hmc(folder: Path) -> HmcSet:
    """Read train.arff, valid.arff and test.arff. With no valid.arff, 15% of train stands in."""
    declared, _ = _read_arff(folder / "train.arff")
    graph = _hierarchy(declared)
    graph.remove_node("root")
    labels = sorted(graph)
    position = {label: at for at, label in enumerate(labels)}
    implied = {
        label: [position[up] for up in {label, *nx.descendants(graph, label)}] for label in labels
    }

    def read(part: str) -> Rows:
        _, records = _read_arff(folder / f"{part}.arff")
        features = [[float(cell.replace("?", "nan")) for cell in record[:-1]] for record in records]
        targets = torch.zeros(len(records), len(labels))
        for row, record in enumerate(records):
            targets[row, [at for label in record[-1].split("@") for at in implied[label]]] = 1
        return torch.tensor(features), targets

    if any(folder.glob("valid.arff*")):
        parts = [read("train"), read("valid"), read("test")]
    else:
        parts = [*split_rows(read("train"), 0.85), read("test")]
    features, targets = zip(*parts, strict=True)
    train, valid, test = zip(standardize(*features), targets, strict=True)
    return HmcSet(labels, sorted(graph.edges), train, valid, test)


def average_precision(scores: Tensor, targets: Tensor) -> float:
    """The step-wise area under the precision-recall curve of all (row, label) pairs together."""
    ranked, order = scores.flatten().sort(descending=True)
    # Equal scores pass a threshold together.
    passed = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = targets.flatten()[order].double().cumsum(0)[passed - 1]
    return float((hits.diff(prepend=hits.new_zeros(1)) * hits / passed).sum() / hits[-1])


def _read_arff(path: Path) -> tuple[list[str], list[list[str]]]:
    """What the class attribute lists, and each record's cells."""
    lines = [text for line in read_lines(path) if (text := line.partition("%")[0].strip())]
    start = [line.lower() for line in lines].index("@data")
    return lines[start - 1].split()[-1].split(","), [line.split(",") for line in lines[start + 1 :]]


def _hierarchy(declared: list[str]) -> nx.DiGraph:
    """Edges from child to parent. A DAG is declared as parent/child edges, a tree as paths."""
    if any(entry.startswith("root/") for entry in declared):
        return nx.DiGraph([tuple(reversed(entry.split("/"))) for entry in declared])
    return nx.DiGraph([(path, path.rpartition("/")[0] or "root") for path in declared])
