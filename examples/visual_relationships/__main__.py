"""Name the relation between two annotated boxes, with semantic and embedding losses.

The network sees the boxes' geometry and the two things' word vectors. The rules allow a predicate
only with the subjects, objects and layouts that it has in training.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent
from examples.visual_relationships.data import LAYOUTS, Relations, Vrd, load_vrd

WEIGHTS = (0.1, 1.0)


class Network(nn.Module):
    def __init__(self, data: Vrd) -> None:
        super().__init__()
        self.words = data.word_vectors
        self.things = nn.Linear(self.words.shape[1], 64)
        inputs = 2 * 64 + data.train.geometry.shape[1] + len(LAYOUTS)
        self.head = mlp(inputs, 256, len(data.predicates), dropout=0.2)

    def forward(self, rows: Relations) -> Tensor:
        things = self.things(self.words)
        layout = nn.functional.one_hot(rows.layout, len(LAYOUTS))
        return self.head(
            torch.cat([things[rows.subject], things[rows.object], rows.geometry, layout], 1)
        )


def recall(scores: Tensor, rows: Relations, top: int) -> float:
    best = scores.topk(min(top, scores.shape[1])).indices
    return percent((best == rows.predicate[:, None]).any(1))


def metrics(scores: Tensor, rows: Relations, rules: kcompile.Rules) -> dict[str, float]:
    obeys = rules.satisfied({"predicate": scores.argmax(1)}, given=rows.given)
    return {
        "top 1": recall(scores, rows, 1),
        "top 5": recall(scores, rows, 5),
        "break a rule": percent(~obeys),
    }


def train(
    data: Vrd, logic: nn.Module | None, weight: float, epochs: int, seed: int
) -> tuple[Network, float]:
    """The network, and its top-1 plus top-5 recall on validation data."""
    torch.manual_seed(seed)
    model = Network(data)

    def loss(*batch: Tensor) -> Tensor:
        rows = Relations(*batch)
        logits = model(rows)
        task = nn.functional.cross_entropy(logits, rows.predicate)
        return task + weight * logic(logits, given=rows.given) if logic else task

    history = fit(
        model,
        loss,
        data.train,
        epochs=epochs,
        batch_size=256,
        learning_rate=5e-3,
        one_cycle=True,
        score=lambda: sum(recall(model(data.valid), data.valid, top) for top in (1, 5)),
    )
    return model, max(history)


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser(
        "visual_relationships",
        __doc__,
        epochs=8,
        data="annotations_train.json, annotations_test.json, objects.json, predicates.json and "
        "word_embed.json",
    )
    parser.add_argument("--embedder-epochs", type=int, help="default: the encoder's own")
    arguments = parser.parse_args(argv)
    data = load_vrd(arguments.data)
    rules = kcompile.compile(data.write_rules(arguments.out))
    results, test = Results(), data.test

    counts = torch.zeros(len(data.things), len(data.things), len(data.predicates))
    seen = (data.train.subject, data.train.object, data.train.predicate)
    counts.index_put_(seen, torch.ones(()), accumulate=True)
    overall = counts.sum((0, 1)) / counts.sum()
    results.add("commonest predicates", metrics(overall.expand(len(test.subject), -1), test, rules))
    results.add(
        "frequency table", metrics(counts[test.subject, test.object] + overall, test, rules)
    )

    # Each role has its own half of the features, so that the two roles' vectors differ.
    by_role = torch.block_diag(data.word_vectors, data.word_vectors)
    names = [f"{role}={thing}" for role in ("subject", "object") for thing in data.things]
    lensr = {
        "encoder": "lensr",
        "features": dict(zip(names, by_role, strict=True)),
    }
    chosen: dict[str, float] = {"no logic": 0}
    for seed in range(arguments.seeds):
        losses = {"no logic": None, "semantic loss": kcompile.SemanticLoss(rules)}
        for encoder, options in (("order", {}), ("lensr", lensr)):
            embedder = kcompile.train_embedder(
                rules, seed=seed, epochs=arguments.embedder_epochs, **options
            )
            print(f"{encoder}: validation AUC {embedder.kept.validation_auc:.3f}")
            losses[f"embedding loss, {encoder}"] = kcompile.EmbeddingLoss(rules, embedder)
        for method, logic in losses.items():
            # The first seed chooses the weight, on validation data.
            weights = [chosen[method]] if method in chosen else WEIGHTS
            runs = {
                weight: train(data, logic, weight, arguments.epochs, seed) for weight in weights
            }
            weight = chosen[method] = max(runs, key=lambda weight: runs[weight][1])
            with torch.no_grad():
                results.add(method, metrics(runs[weight][0](test), test, rules))
    print(f"weights: {chosen}")
    results.show(arguments.out / "recall.png", "top 5")
    return results


if __name__ == "__main__":
    main()
