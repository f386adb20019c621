"""Molecules are classified by mined patterns, with and without a hierarchy of atoms and bonds."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from pathlib import Path

import networkx as nx
import numpy as np
from sklearn.ensemble import RandomForestClassifier

import kcompile
from examples.common import Results, example_parser, read_lines


def load(folder: Path) -> tuple[list[nx.Graph], np.ndarray, np.ndarray, dict[str, str]]:
    """The molecules that have a fold, their labels and folds, and each label's parent."""
    molecules, atoms, bonds = (
        list(csv.DictReader(read_lines(folder / f"{name}.csv")))
        for name in ("molecules", "atoms", "bonds")
    )
    graphs = {row["molecule"]: nx.Graph() for row in molecules}
    parents = {}
    for row in atoms:
        label = row["element"] + row["atom_type"]
        graphs[row["molecule"]].add_node(row["atom"], label=label, element=row["element"])
        parents |= {label: row["element"], row["element"]: "atom"}
    for row in bonds:
        label = "bond" + row["bond_type"]
        graphs[row["molecule"]].add_edge(row["atom1"], row["atom2"], label=label, element=label)
        parents[label] = "bond"
    molecules = [row for row in molecules if row["subset"] == "188"]
    labels, folds = (
        np.array([int(row[column]) for row in molecules]) for column in ("mutagenic", "fold")
    )
    return [graphs[row["molecule"]] for row in molecules], labels, folds, parents


def main(argv: Sequence[str] | None = None) -> Results:
    data = "molecules.csv, atoms.csv and bonds.csv"
    parser = example_parser("mutagenesis", __doc__, epochs=None, data=data)
    parser.add_argument("--max-edges", type=int, default=3)
    arguments = parser.parse_args(argv)
    graphs, labels, folds, parents = load(arguments.data)
    miners = {
        "plain patterns of elements": kcompile.GraphPatterns(attribute="element"),
        "plain patterns of atom types": kcompile.GraphPatterns(),
        "generalised patterns": kcompile.GraphPatterns(parents),
    }
    results = Results(decimals=1)
    for name, miner in miners.items():
        miner.set_params(max_edges=arguments.max_edges)
        right, sizes = np.zeros((arguments.seeds, len(graphs)), bool), []
        for fold in np.unique(folds):
            train, test = folds != fold, folds == fold
            # Patterns are mined from the training folds alone.
            features = miner.fit(graphs[at] for at in np.flatnonzero(train)).transform(graphs)
            sizes.append(features.shape[1])
            for seed in range(arguments.seeds):
                forest = RandomForestClassifier(random_state=seed)
                forest.fit(features[train], labels[train])
                right[seed, test] = forest.predict(features[test]) == labels[test]
        for run in right:
            results.add(name, {"accuracy": 100 * run.mean(), "patterns": np.mean(sizes)})
    results.add("commonest label", {"accuracy": 100 * np.bincount(labels).max() / len(labels)})
    results.show(arguments.out / "mutagenesis.png", "accuracy")
    return results


if __name__ == "__main__":
    main()
