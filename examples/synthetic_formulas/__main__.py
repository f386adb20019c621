"""Embed unseen formulas, and tell by distance alone which assignments satisfy them.

Compares the order encoder with LENSR's graph network in each form, and with a guess that ignores
the formula. Draws one formula's assignments in both spaces.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kcompile
from examples.common import Results, example_parser, figure
from examples.synthetic_formulas.data import FILES, Formulas, random_formulas, read_formulas

_ROUNDING = 1e-3
_UNTRAINED = {"epochs": 1, "learning_rate": 1e-12}
DEFAULT = "order (default)"
METHODS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "order, untrained": {"dimension": 256, **_UNTRAINED},
    "order, 32 coordinates": {"dimension": 32},
    "order, 32 coordinates, untrained": {"dimension": 32, **_UNTRAINED},
    **{
        f"lensr {form}{' typed' * typed}{' regularised' * bool(weight)}": {
            "encoder": "lensr",
            "form": form,
            "typed": typed,
            "regularizer": weight,
        }
        for form, weights in (("formula", [0]), ("cnf", [0]), ("ddnnf", [0, 0.1]))
        for typed in (False, True)
        for weight in weights
    },
    "lensr ddnnf typed lightly regularised": {"encoder": "lensr", "regularizer": 0.001},
}


def weights(truth: Tensor) -> Tensor:
    """Each formula counts the same: half for its satisfying assignments and half for the rest."""
    satisfying = truth.sum(1, keepdim=True)
    return 0.5 / len(truth) / torch.where(truth, satisfying, truth.shape[1] - satisfying).double()


def accuracy(guess: Tensor, truth: Tensor) -> float:
    return 100 * ((guess == truth) * weights(truth)).sum().item()


def best_threshold(distances: Tensor, truth: Tensor) -> Tensor:
    """The distance up to which calling assignments satisfying is most accurate."""
    ranked, order = distances.flatten().sort()
    gains = (weights(truth) * (2 * truth - 1)).flatten()[order].cumsum(0)
    gaps = (ranked.diff() > 0).nonzero()[:, 0]
    at = gaps[gains[gaps].argmax()]
    return ranked[at : at + 2].mean()


@torch.no_grad()
def embed(embedder: kcompile.Embedder[Any], formulas: Formulas) -> tuple[Tensor, Tensor]:
    points = embedder.embed(formulas.rules[0], formulas.assignments, inputs="probs")
    return embedder.embed_rules(formulas.rules), points


def distances(embedder: kcompile.Embedder[Any], formulas: Formulas) -> Tensor:
    centers, points = embed(embedder, formulas)
    return torch.stack([embedder.distance(center, points) for center in centers])


def accuracy_on_own_formula(test: Formulas, epochs: int | None, seed: int) -> float:
    """The usual way to use the default: one embedder for one rule set. Tries three formulas."""
    guesses = []
    for rules in test.rules[:3]:
        embedder = kcompile.train_embedder(rules, epochs=epochs, seed=seed)
        loss = kcompile.EmbeddingLoss(rules, embedder, reduction="none", inputs="probs")
        guesses.append(loss(test.assignments) < _ROUNDING)
    return accuracy(torch.stack(guesses), test.truth[:3])


def blind_guess(train: Formulas) -> Tensor:
    """For each assignment, the answer that is more often right in training."""
    return (weights(train.truth) * (2 * train.truth - 1)).sum(0) > 0


def draw(embedders: dict[str, kcompile.Embedder[Any]], test: Formulas, path: Path) -> None:
    """The most balanced test formula: its assignments in a plane of each space."""
    shown = int((test.truth.double().mean(1) - 0.5).abs().argmin())
    truth = test.truth[shown]
    with figure(path, panels=len(embedders)) as panels:
        for axes, (method, embedder) in zip(panels, embedders.items(), strict=True):
            centers, points = embed(embedder, test)
            offsets = points - centers[shown]
            if embedder.encoder == "order":
                plane = torch.stack([half.amax(1) for half in offsets.chunk(2, 1)], 1)
                axes.axhline(0, color="0.8", zorder=0)
                axes.axvline(0, color="0.8", zorder=0)
                labels = [
                    f"largest excess, {ordinal} half of the axes" for ordinal in ("first", "second")
                ]
            else:
                plane = offsets @ torch.linalg.svd(offsets, full_matrices=False).Vh[:2].T
                labels = [f"{ordinal} principal direction" for ordinal in ("first", "second")]
            axes.scatter(0, 0, marker="*", s=400, color="gold", edgecolor="black", label="formula")
            axes.scatter(*plane[truth].T, s=16, color="C0", label=f"{truth.sum()} satisfying")
            axes.scatter(
                *plane[~truth].T, marker="x", color="C3", label=f"{(~truth).sum()} violating"
            )
            axes.set(title=method, xlabel=labels[0], ylabel=labels[1])
        panels[0].legend()


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser(
        "synthetic_formulas", __doc__, epochs=None, data=", ".join(FILES.values())
    )
    sets = [*FILES, "twenty"]
    parser.add_argument("--sets", nargs="+", choices=sets, default=sets)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument(
        "--generated", type=int, default=500, help="formulas in the set 'twenty' (default: 500)"
    )
    arguments = parser.parse_args(argv)
    results, on_validation = Results(decimals=1), Results(decimals=1)
    for name in arguments.sets:
        if name in FILES:
            formulas = read_formulas(arguments.data / FILES[name])
        else:
            formulas = random_formulas(arguments.generated, variables=20)
        for seed in range(arguments.seeds):
            train, valid, test = formulas.split(seed)
            results.add("formula ignored", {name: accuracy(blind_guess(train), test.truth)})
            drawn = {}
            for method in arguments.methods:
                embedder = kcompile.train_embedder(
                    train.rules,
                    validation=valid.rules,
                    seed=seed,
                    **{"epochs": arguments.epochs, **METHODS[method]},
                )
                found = distances(embedder, valid)
                threshold = best_threshold(found, valid.truth)
                on_validation.add(
                    f"validation: {method}", {name: accuracy(found <= threshold, valid.truth)}
                )
                guess = distances(embedder, test) <= threshold
                results.add(method, {name: accuracy(guess, test.truth)})
                if method in (DEFAULT, "lensr ddnnf typed"):
                    drawn[method] = embedder
            if name not in FILES:
                own = accuracy_on_own_formula(test, arguments.epochs, seed)
                results.add("order, trained on the formula itself", {name: own})
            if drawn and not seed:
                draw(drawn, test, arguments.out / f"space_{name}.png")
    print(f"\n{on_validation}")
    results.show(arguments.out / "accuracy.png", arguments.sets[-1])
    return results


if __name__ == "__main__":
    main()
