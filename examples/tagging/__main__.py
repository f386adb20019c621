"""Tag named entities in padded sentences, so that every I- tag continues an entity."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, example_parser, mlp, percent
from examples.common.comparison import Method, compare
from examples.tagging.data import BUCKETS, FEATURES, entities, load_sentences


@cache
def rules_for(length: int) -> kcompile.Rules:
    """Each file is padded to its own longest sentence, so each gets its own circuit."""
    return kcompile.compile(Path(__file__).with_name("rules.kr"), constants={"T": length})


class Tagger(nn.Module):
    """Embeddings of each word's spelling, and a convolution over five words."""

    def __init__(self, tags: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, 16, padding_idx=0)
        self.embedding.weight.data *= 0.1
        self.context = nn.Conv1d(FEATURES * 16, 96, 5, padding=2)
        self.head = mlp(96, 96, tags)

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            # Most test entities are new words, so hide words, prefixes and suffixes often.
            features = features * (torch.rand(features.shape) > torch.tensor([0.6, 0.4, 0.4, 0, 0]))
        return self.head(self.context(self.embedding(features).flatten(2).mT).mT.relu())


def token_loss(logits: Tensor, targets: Tensor, live: Tensor) -> Tensor:
    return functional.cross_entropy(logits[live], targets[live], reduction="sum") / len(logits)


def constrained_loss(logits: Tensor, targets: Tensor, live: Tensor) -> Tensor:
    """The targets are -100 on padding, which the loss sums over."""
    likelihood = kcompile.ConstrainedNLLLoss(rules_for(live.shape[1]))
    return likelihood({"tag": logits}, {"tag": targets}, given={"live": live})


def best_valid_tags(logits: Tensor, live: Tensor) -> Tensor:
    return rules_for(live.shape[1]).predict({"tag": logits}, given={"live": live})["tag"]


def main(argv: list[str] | None = None) -> Results:
    files = "train.conll, dev.conll and test.conll, with WNUT-17's tags"
    options = example_parser("tagging", __doc__, epochs=8, data=files).parse_args(argv)
    tags = [column.partition("=")[2] for column in rules_for(1).columns]
    train, valid, test = (
        load_sentences(options.data / f"{part}.conll", tags) for part in ("train", "dev", "test")
    )
    methods = {
        "network alone": Method(token_loss, lambda logits, _: logits.argmax(-1)),
        "network alone, predict": Method(token_loss, best_valid_tags),
        "constrained likelihood, predict": Method(constrained_loss, best_valid_tags),
    }

    def judge(answers: Tensor, targets: Tensor, live: Tensor) -> dict[str, float]:
        found, wanted = entities(answers, live, tags), entities(targets, live, tags)
        obeys = rules_for(live.shape[1]).satisfied({"tag": answers}, given={"live": live})
        return {
            "entity F1 %": 200 * len(found & wanted) / max(1, len(found) + len(wanted)),
            "valid %": percent(obeys),
        }

    results = Results()
    results.add("no entities", judge(torch.full_like(test[1], tags.index("O")), *test[1:]))
    compare(
        results,
        methods,
        lambda: Tagger(len(tags)),
        (train, valid, test),
        judge,
        options.seeds,
        epochs=options.epochs,
        batch_size=32,
        learning_rate=5e-3,
        one_cycle=True,
    )
    results.show(options.out / "tagging.png", "entity F1 %", "entity F1 %, validation")
    return results


if __name__ == "__main__":
    main()
