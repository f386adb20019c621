"""Distilling a soft rule into a sentiment classifier: in "A but B", the label follows B."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import kcompile
from examples.common import Results, example_parser, fit, percent, read_lines

Sentences = tuple[Tensor, Tensor, Tensor]
"""Word numbers (0 pads), whether each word follows the last "but", and the labels."""

PADDING, RARE = 0, 1
WEIGHTS = (1, 3)


def read_splits(folder: Path) -> tuple[list[Sentences], int]:
    """The training, validation and test sentences, and the size of the vocabulary."""
    splits = [
        [line.split() for line in read_lines(folder / f"{name}.txt") if line]
        for name in ("train", "dev", "test")
    ]
    counts = Counter(word for _, *words in splits[0] for word in words)
    numbers = {word: at for at, word in enumerate((word for word in counts if counts[word] > 1), 2)}

    def encode(lines: list[list[str]]) -> Sentences:
        rows = [torch.tensor([numbers.get(word, RARE) for word in words]) for _, *words in lines]
        buts = [
            max((at for at in range(1, len(line) - 2) if line[at + 1] == "but"), default=len(line))
            for line in lines
        ]
        words = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        ending = (torch.arange(words.shape[1]) > torch.tensor(buts)[:, None]) & (words != PADDING)
        return words, ending, torch.tensor([int(line[0]) for line in lines])

    return list(map(encode, splits)), len(numbers) + 2


class BagOfWords(nn.Module):
    """One classifier, applied to the sentence and to its ending. It knows nothing of word order."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(vocabulary, 16, mode="sum", padding_idx=PADDING)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, 1))
        nn.init.normal_(self.words.weight, std=0.01)

    def forward(self, words: Tensor, ending: Tensor) -> Tensor:
        if self.training:
            words = words * (torch.rand(words.shape) > 0.25)
        return torch.cat([self.head(self.words(part)) for part in (words, words * ending)], 1)


def correct(model: nn.Module, rows: Sentences, logic: kcompile.DistillationLoss | None) -> Tensor:
    """Which sentences the network gets right, or its teacher if there is `logic`."""
    words, ending, labels = rows
    logits = model(words, ending)
    chances = logic.teacher(logits, {"has_but": ending.any(1)}) if logic else logits.sigmoid()
    return (chances[:, 0] > 0.5) == labels


def train(
    logic: kcompile.DistillationLoss,
    vocabulary: int,
    rows: Sentences,
    valid: Sentences,
    epochs: int,
) -> tuple[nn.Module, list[float]]:
    model = BagOfWords(vocabulary)

    def loss(words: Tensor, ending: Tensor, labels: Tensor) -> Tensor:
        target = {"sentence": labels, "ending": torch.full_like(labels, -100)}
        return logic(model(words, ending), target, {"has_but": ending.any(1)})

    def score() -> float:
        logic.set_epoch(int(logic.epoch) + 1)
        return percent(correct(model, valid, None))

    logic.set_epoch(0)
    return model, fit(model, loss, rows, epochs=epochs, learning_rate=3e-3, score=score)


def main(argv: Sequence[str] | None = None) -> Results:
    data = "SST-2 as train.txt, dev.txt and test.txt"
    arguments = example_parser("sentiment_but", __doc__, epochs=8, data=data).parse_args(argv)
    (rows, valid, test), vocabulary = read_splits(arguments.data)
    source = Path(__file__).with_name("rules.kr")
    candidates = [kcompile.compile(source, constants={"W": weight}) for weight in WEIGHTS]
    results, has_but = Results(), test[1].any(1)

    def record(method: str, right: Tensor, curve: Sequence[float] = ()) -> None:
        results.add(
            method, {"accuracy": percent(right), 'with "but"': percent(right[has_but])}, curve
        )

    record("commonest class", test[2] == rows[2].mode().values)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        plain = kcompile.DistillationLoss(candidates[0], imitation=0)
        model, curve = train(plain, vocabulary, rows, valid, arguments.epochs)
        record("network alone", correct(model, test, None), curve)
        runs = []
        for rules in candidates:
            torch.manual_seed(seed)
            logic = kcompile.DistillationLoss(rules, imitation=0.9, decay=0.95)
            runs.append((*train(logic, vocabulary, rows, valid, arguments.epochs), logic))
        model, curve, logic = max(runs, key=lambda run: percent(correct(run[0], valid, run[2])))
        record("student", correct(model, test, None), curve)
        record("teacher", correct(model, test, logic))
    results.show(arguments.out / "accuracy.png", "accuracy")
    return results


if __name__ == "__main__":
    main()
