"""Sentences are classified from their words, with and without the words' WordNet concepts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import kcompile
from examples.common import Results, example_parser, read_lines

DEPTHS = (0, 1, 2, 4)
STRENGTHS = (1, 3, 10)
SHARES = {"a tenth": 0.1, "nine tenths": 0.9}


def load_wordnet(folder: Path) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Each noun synset's hypernyms, and the commonest sense of each noun and of its plural."""

    def records(name: str) -> list[list[str]]:
        lines = read_lines(folder / name)
        return [line.partition("|")[0].split() for line in lines if not line.startswith(" ")]

    hypernyms = {
        fields[0]: [fields[at + 1] for at, field in enumerate(fields) if field in ("@", "@i")]
        for fields in records("data.noun")
    }
    senses = {fields[0]: fields[-int(fields[2])] for fields in records("index.noun")}
    plurals = {noun + "s": sense for noun, sense in senses.items() if len(noun) > 2}
    plurals |= {forms[0]: senses[forms[1]] for forms in records("noun.exc") if forms[1] in senses}
    return hypernyms, plurals | senses


def load_sentences(path: Path) -> tuple[list[list[str]], np.ndarray]:
    rows = [line.split() for line in read_lines(path)]
    return [row[1:] for row in rows], np.array([int(row[0]) for row in rows])


def main(argv: Sequence[str] | None = None) -> Results:
    data = "train.txt, dev.txt and test.txt of SST-2"
    parser = example_parser("wordnet_concepts", __doc__, epochs=None, data=data)
    parser.add_argument("wordnet", type=Path, help="a folder with WordNet's noun files")
    arguments = parser.parse_args(argv)
    hypernyms, senses = load_wordnet(arguments.wordnet)
    (train, labels), dev, test = (
        load_sentences(arguments.data / f"{part}.txt") for part in ("train", "dev", "test")
    )
    methods = {
        "words": [kcompile.ConceptExpansion({})],
        "words and concepts": [
            kcompile.ConceptExpansion(hypernyms, senses, depth=depth) for depth in DEPTHS
        ],
    }

    def accuracy(expansions: list[kcompile.ConceptExpansion], rows: np.ndarray) -> float:
        """The test accuracy of the depth and strength that do best on the dev set."""
        runs = []
        for expansion in expansions:
            features = make_pipeline(expansion, TfidfTransformer(sublinear_tf=True))
            x = features.fit_transform([train[row] for row in rows])
            held_out = [(features.transform(sentences), y) for sentences, y in (dev, test)]
            for strength in STRENGTHS:
                model = LogisticRegression(C=strength, solver="liblinear").fit(x, labels[rows])
                runs.append([model.score(*part) for part in held_out])
        return 100 * max(runs, key=lambda run: run[0])[1]

    results = Results(decimals=1)
    for seed in range(arguments.seeds):
        # The classifier is deterministic, so the seed draws its share of the training sentences.
        order = np.random.default_rng(seed).permutation(len(train))
        samples = {name: order[: round(share * len(order))] for name, share in SHARES.items()}
        for method, expansions in methods.items():
            results.add(
                method, {name: accuracy(expansions, sample) for name, sample in samples.items()}
            )
    commonest = 100 * np.mean(test[1] == np.bincount(labels).argmax())
    results.add("commonest label", dict.fromkeys(SHARES, commonest))
    results.show(arguments.out / "sst2.png", "nine tenths")
    return results


if __name__ == "__main__":
    main()
