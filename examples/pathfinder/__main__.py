"""Learn to see dots and dashes, told only whether the dashes join the two dots."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, example_parser, fit, mlp, percent
from examples.common.options import positive
from examples.pathfinder.data import CELL, draw_pictures


class Reader(nn.Module):
    """The same few layers look at each node, and score its dot and its dashes right and down."""

    def __init__(self, edges: Tensor) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.ZeroPad2d((1, CELL // 2, 1, CELL // 2)),
            nn.Conv2d(1, 32, CELL + CELL // 2 + 1, stride=CELL),
            nn.ReLU(),
            nn.Conv2d(32, 3, 1),
        )
        self.starts, self.directions = edges[:, 0], 1 + (edges[:, 1] > edges[:, 0] + 1)

    def forward(self, pictures: Tensor) -> Tensor:
        scores = self.layers(pictures).flatten(2)
        return torch.cat([scores[:, 0], scores[:, self.directions, self.starts]], 1)


def main(argv: list[str] | None = None) -> Results:
    parser = example_parser("pathfinder", __doc__, epochs=4, data=None)
    parser.add_argument("--side", type=positive, default=6, help="nodes a side (default: 6)")
    parser.add_argument("--pictures", type=positive, default=2000, help="default: 2000")
    options = parser.parse_args(argv)

    rules = kcompile.compile(Path(__file__).with_name("rules.kr"), constants={"N": options.side})
    edges, nodes = rules.graph("edge").edge_index.T, options.side**2
    train = draw_pictures(options.pictures, options.side, edges, seed=0)[:2]
    pictures, labels, dots, dashes = draw_pictures(1000, options.side, edges, seed=1)
    results = Results()

    def run(name: str, network: nn.Module, log_probs: Callable[[Tensor], Tensor]) -> None:
        curve = fit(
            network,
            lambda pictures, labels: functional.nll_loss(log_probs(network(pictures)), labels),
            train,
            epochs=options.epochs,
            batch_size=16,
            learning_rate=1e-2,
            one_cycle=True,
            label=name,
        )
        with torch.no_grad():
            x = network(pictures)
            metrics = {"label %": percent(log_probs(x).argmax(1) == labels)}
        if isinstance(network, Reader):
            seen = rules.predict(x)
            metrics["both dots %"] = percent((seen[:, :nodes] == dots).all(1))
            metrics["dashes %"] = percent(seen[:, nodes:] == dashes)
        results.add(name, metrics, curve)

    for seed in range(options.seeds):
        torch.manual_seed(seed)
        alone = nn.Sequential(Reader(edges), mlp(nodes + len(edges), 256, 2))
        run("network alone", alone, lambda x: x.log_softmax(1))
        run("log_distribution", Reader(edges), lambda x: rules.log_distribution(x, "joined"))
    results.show(options.out / "pathfinder.png", "label %", "training loss")
    return results


if __name__ == "__main__":
    main()
