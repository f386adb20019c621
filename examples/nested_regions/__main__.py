"""Segment noisy images into three nested regions, of which the innermost avoids the outermost."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, fit, percent
from examples.common.options import positive

# A nucleus looks much like the background, so only its surroundings tell them apart.
BRIGHTNESS, NOISE = torch.tensor([0.0, 1.0, 0.25]), 0.3


def generate(count: int, side: int) -> Rows:
    """Images `[count, 1, side, side]` of blobs within blobs, and each pixel's class."""
    coarse = torch.randn(count, 1, side // 12 + 2, side // 12 + 2)
    height = functional.interpolate(coarse, size=side, mode="bicubic", align_corners=True)
    is_nucleus = (height > 0.6).float()
    is_cell = functional.max_pool2d(is_nucleus, 5, stride=1, padding=2).maximum(height > 0)
    classes = (is_cell + is_nucleus).long()
    return BRIGHTNESS[classes] + NOISE * torch.randn(classes.shape), classes[:, 0]


def segmenter() -> nn.Module:
    """Each output sees 5 x 5 pixels."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, padding_mode="replicate"), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1, padding_mode="replicate"), nn.ReLU()),
        nn.Conv2d(16, 3, 1),
    )


def main(argv: list[str] | None = None) -> Results:
    parser = example_parser("nested_regions", __doc__, epochs=6, data=None)
    parser.add_argument("--side", type=positive, default=64, help="default: %(default)s")
    parser.add_argument("--images", type=positive, default=64, help="default: %(default)s")
    parser.add_argument("--test-images", type=positive, default=12, help="default: %(default)s")
    options = parser.parse_args(argv)
    path = Path(__file__).with_name("rules.kr")
    rules = kcompile.compile(path, constants={"SIDE": options.side}, split=True)
    constrained, results = kcompile.ConstrainedNLLLoss(rules), Results()

    def likelihood(logits: Tensor, classes: Tensor) -> Tensor:
        return constrained({"pixel": logits.movedim(1, -1)}, {"pixel": classes}) / options.side**2

    def run(name: str, loss: Callable[[Tensor, Tensor], Tensor], train: Rows, test: Rows) -> None:
        network = segmenter()
        curve = fit(
            network,
            lambda images, classes: loss(network(images), classes),
            train,
            epochs=options.epochs,
            batch_size=4,
            learning_rate=2e-2,
            one_cycle=True,
            label=name,
        )
        logits = network(test[0]).detach().movedim(1, -1)
        answers = {f"{name}, and predict": rules.predict({"pixel": logits})["pixel"]}
        # Trained with the rules, the logits are only meant to be read through them.
        if loss is not likelihood:
            answers = {name: logits.argmax(-1), **answers}
        for method, classes in answers.items():
            metrics = {
                "pixels right %": percent(classes == test[1]),
                "valid images %": percent(rules.satisfied({"pixel": classes})),
            }
            results.add(method, metrics, curve if method.endswith("predict") else ())

    losses = {"network alone": functional.cross_entropy, "constrained likelihood": likelihood}
    for seed in range(options.seeds):
        for name, loss in losses.items():
            torch.manual_seed(seed)
            parts = [
                generate(count, options.side) for count in (options.images, options.test_images)
            ]
            run(name, loss, *parts)
    results.show(options.out / "pixels.png", "pixels right %", "training loss")
    return results


if __name__ == "__main__":
    main()
