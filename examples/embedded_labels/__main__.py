"""Embed a large rule set over labels, measure its separation, and train a network with it.

The folder is either ROAD-R's or a hierarchical ARFF set's. ROAD-R's rules come without features,
so its rows are simulated: valid label sets, seen through a random linear map with noise.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent, split_rows
from examples.common.data import Rows
from examples.common.hmc import average_precision, load_hmc

WEIGHTS = (0.3, 1.0, 3.0)
_TOLERATED_DROP = 1.0


def load(folder: Path, out: Path) -> tuple[kcompile.Rules, list[Rows]]:
    """The rules, and the training, validation and test rows."""
    clauses = folder / "requirements_dimacs.txt"
    if not clauses.exists():
        data = load_hmc(folder)
        data.write_hierarchy(out)
        rules = kcompile.compile(shutil.copy(Path(__file__).with_name("hierarchy.kr"), out))
        return rules, [data.train, data.valid, data.test]
    out.mkdir(parents=True, exist_ok=True)
    rules = kcompile.compile(shutil.copyfile(clauses, out / "requirements.cnf"))
    torch.manual_seed(0)
    labels = rules.sample(torch.full((len(rules.columns),), -1.5), 3000)
    features = labels @ torch.randn(len(rules.columns), 64) / 3 + torch.randn(len(labels), 64)
    return rules, split_rows((features, labels), 1 / 3, 2 / 3)


def near_misses(rules: kcompile.Rules, valid: Tensor) -> Tensor:
    """Those of some single flips of each row that break the rules."""
    rows = valid.repeat(8, 1)
    flips = one_hot(torch.randint(rows.shape[1], (len(rows),)), rows.shape[1])
    flipped = (rows - flips).abs()
    return flipped[~rules.satisfied(flipped)]


def separation(rules: kcompile.Rules, embedder: kcompile.Embedder[Any], valid: Tensor) -> float:
    distance = kcompile.EmbeddingLoss(rules, embedder, reduction="none", inputs="probs")
    of_valid, of_misses = (
        torch.cat([distance(part) for part in rows.split(256)]).detach().double().numpy()
        for rows in (valid, near_misses(rules, valid))
    )
    # The AUC: U counts the pairs in which the near miss lies further away, and half of the ties.
    return float(mannwhitneyu(of_misses, of_valid).statistic) / (len(of_misses) * len(of_valid))


def train(rows: Rows, logic: nn.Module | None, weight: float, epochs: int, seed: int) -> nn.Module:
    """A quarter of the rows keep their labels. The logic loss sees the features of all of them."""
    torch.manual_seed(seed)
    model = mlp(rows[0].shape[1], 256, rows[1].shape[1], dropout=0.2)

    def loss(features: Tensor, labels: Tensor) -> Tensor:
        task = binary_cross_entropy_with_logits(model(features), labels, reduction="sum")
        unlabelled = rows[0][torch.randint(len(rows[0]), (128,))]
        return task / len(labels) + (weight * logic(model(unlabelled)) if logic else 0)

    labelled = split_rows(rows, 0.25)[0]
    fit(model, loss, labelled, epochs=epochs, batch_size=64, learning_rate=5e-3, one_cycle=True)
    return model


@torch.no_grad()
def metrics(model: nn.Module, rows: Rows, rules: kcompile.Rules) -> dict[str, float]:
    logits = model(rows[0])
    return {
        "AU(PRC)": 100 * average_precision(logits, rows[1]),
        "break a rule": percent(~rules.satisfied((logits > 0).float())),
    }


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser(
        "embedded_labels", __doc__, epochs=50, data="requirements_dimacs.txt, or ARFF files"
    )
    parser.add_argument("--encoder", choices=["order", "lensr"], default="order")
    parser.add_argument("--embedder-epochs", type=int, help="default: the encoder's own")
    arguments = parser.parse_args(argv)
    rules, (training, valid, test) = load(arguments.data, arguments.out)
    results = Results(decimals=3)
    prior = training[1].mean(0).logit(1e-6)
    results.add("label frequencies", metrics(lambda x: prior.expand(len(x), -1), test, rules))
    chosen: dict[str, float] = {"no logic": 0}
    for seed in range(arguments.seeds):
        started = time.process_time()
        embedder = kcompile.train_embedder(
            rules, encoder=arguments.encoder, epochs=arguments.embedder_epochs, seed=seed
        )
        seconds = time.process_time() - started
        torch.manual_seed(1000 + seed)
        uniform = rules.sample(torch.zeros(len(rules.columns)), 1000)
        separated = {
            "AUC, uniform models": separation(rules, embedder, uniform),
            "AUC, test labels": separation(rules, embedder, test[1]),
        }
        results.add("embedder", {**separated, "CPU seconds": seconds})
        losses = {
            "no logic": None,
            "semantic loss": kcompile.SemanticLoss(rules),
            "embedding loss": kcompile.EmbeddingLoss(rules, embedder),
        }
        for method, logic in losses.items():
            weights = [chosen[method]] if method in chosen else WEIGHTS
            models = {
                weight: train(training, logic, weight, arguments.epochs, seed) for weight in weights
            }
            # The first seed takes the fewest violations among the weights of near-best AU(PRC).
            scores = {weight: metrics(model, valid, rules) for weight, model in models.items()}
            floor = max(score["AU(PRC)"] for score in scores.values()) - _TOLERATED_DROP
            good = [weight for weight in weights if scores[weight]["AU(PRC)"] >= floor]
            weight = chosen[method] = min(good, key=lambda weight: scores[weight]["break a rule"])
            results.add(method, metrics(models[weight], test, rules))
    print(f"weights: {chosen}")
    results.show(arguments.out / "violations.png", "break a rule")
    return results


if __name__ == "__main__":
    main()
