"""A hyperbolic head, whose label regions nest as a hierarchy says, beside a linear head."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent
from examples.common.hmc import HmcSet, load_hmc

WIDTH = 256


def compile_as_ontology(data: HmcSet, folder: Path) -> kcompile.Rules:
    stanzas = {label: f"[Term]\nid: {label}\n" for label in data.labels}
    for child, parent in data.parents:
        stanzas[child] += f"is_a: {parent}\n"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.obo").write_text("\n".join(stanzas.values()), encoding="utf-8")
    return kcompile.compile(folder / "labels.obo", keep=data.labels, circuit=False)


def train(data: HmcSet, head: nn.Module, weight: float, epochs: int) -> nn.Module:
    """`weight` is that of the head's penalty. The epoch that validates best is kept."""
    body = mlp(data.train[0].shape[1], WIDTH, WIDTH, dropout=0.5)
    network = nn.Sequential(nn.Hardtanh(-3, 3), body[:-1], head)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        task = functional.binary_cross_entropy_with_logits(network(x), y)
        return task + weight * head.penalty() if weight else task

    def score() -> float:
        return -functional.binary_cross_entropy_with_logits(network(data.valid[0]), data.valid[1])

    rate = 0.01 if isinstance(head, nn.Linear) else 0.006
    fit(network, loss, data.train, epochs=epochs, learning_rate=rate, one_cycle=True, score=score)
    return network


def main(argv: Sequence[str] | None = None) -> Results:
    files = "train.arff, test.arff and perhaps valid.arff"
    parser = example_parser("hyperbolic_labels", __doc__, epochs=30, data=files)
    parser.add_argument("--weight", type=float, default=0.3, help="of the penalty")
    parser.add_argument("--validate", action="store_true", help="score the validation rows")
    arguments = parser.parse_args(argv)
    data = load_hmc(arguments.data)
    rules = compile_as_ontology(data, arguments.out)
    features, targets = data.valid if arguments.validate else data.test
    child, parent = torch.tensor(rules.program.facts["is_a"].rows).T
    results = Results(decimals=3)

    def report(name: str, logits: Tensor) -> None:
        metrics = {
            "AU(PRC)": data.score(logits, targets),
            "child above parent %": percent(logits[:, child] > logits[:, parent]),
            "invalid answers %": percent(~rules.satisfied(logits > 0)),
        }
        results.add(name, metrics)

    report("label frequencies", data.train[1].mean(0).expand_as(targets) - 0.5)
    for name, weight, make_head in (
        ("linear head", 0, lambda: nn.Linear(WIDTH, len(data.labels))),
        ("hyperbolic, no penalty", 0, lambda: kcompile.HyperbolicHead(rules, WIDTH)),
        ("hyperbolic head", arguments.weight, lambda: kcompile.HyperbolicHead(rules, WIDTH)),
    ):
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            network = train(data, make_head(), weight, arguments.epochs)
            report(name, network(features).detach())
    results.show(arguments.out / "heads.png", "AU(PRC)")
    return results


if __name__ == "__main__":
    main()
