"""Train one network twice on a few labelled pictures, without the rules and with them."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import trange

import kcompile
from examples.common import Results, Rows, mlp, percent
from examples.common.comparison import binary_loss, threshold
from examples.common.options import positive

FEATURES, NOISE = 128, 3.5
LABELLED, UNLABELLED, TEST = 40, 2000, 2000


def make_pictures(rules: kcompile.Rules) -> list[Rows]:
    """Stand-ins for image features: a pattern for each true label, and much noise."""
    counts = [LABELLED, UNLABELLED, TEST]
    labels = rules.sample(torch.zeros(len(rules.columns)), sum(counts))
    patterns = torch.randn(len(rules.columns), FEATURES)
    features = (labels - labels.mean(0)) @ patterns + NOISE * torch.randn(len(labels), FEATURES)
    return list(zip(features.split(counts), labels.split(counts), strict=True))


def train(
    labelled: Rows, unlabelled: Tensor, logic: kcompile.SemanticLoss | None, steps: int
) -> nn.Module:
    features, labels = labelled
    network = mlp(FEATURES, 64, labels.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for step in trange(steps, desc="   with the rules" if logic else "without the rules", ncols=88):
        loss = binary_loss(network(jitter(features)), labels)
        if logic:
            # The rules need no labels, so every picture teaches something.
            batch = unlabelled[torch.randint(len(unlabelled), (128,))]
            loss = loss + step / steps * logic(network(jitter(batch)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network.requires_grad_(False)


def jitter(features: Tensor) -> Tensor:
    return features + NOISE * torch.randn_like(features)


def main(argv: list[str] | None = None) -> Results:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("circuit", type=Path, help="examples/demo/rules.kr, compiled")
    parser.add_argument("--steps", type=positive, default=1000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args(argv)
    # Threads only get in each other's way on a network this small.
    torch.set_num_threads(1)

    logic = kcompile.SemanticLoss(options.circuit)
    rules = logic.rules
    torch.manual_seed(options.seed)
    labelled, (unlabelled, _), (features, labels) = make_pictures(rules)
    print(f"Training on {LABELLED} labelled and {UNLABELLED:,} unlabelled generated pictures.\n")
    networks = []
    for loss in (None, logic):
        torch.manual_seed(options.seed)
        networks.append(train(labelled, unlabelled, loss, options.steps))
    plain, taught = (network(features) for network in networks)

    print(f"\nOn {TEST:,} new pictures, the network without the rules breaks them:\n")
    print(rules.report(plain))
    results = Results(decimals=1)
    for name, answers in (
        ("without the rules", threshold(plain)),
        ("SemanticLoss", threshold(taught)),
        ("SemanticLoss and predict", rules.predict(taught)),
    ):
        right, valid = (answers == labels).all(-1), rules.satisfied(answers)
        results.record(
            name, {"all labels right %": percent(right), "obey the rules %": percent(valid)}
        )
    print(f"\n{results}")
    return results


if __name__ == "__main__":
    main()
