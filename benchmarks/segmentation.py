"""A label hierarchy on every pixel, beside `cross_entropy` on the same logits."""

from __future__ import annotations

from functools import partial

import torch
from torch.nn.functional import cross_entropy

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

IGNORED = -100
STREETS = (2, 3, 3, 2, 1, 2, 6)
"""The classes in each category, as in street scenes: 19 in 7."""


def hierarchies(groups: tuple[int, ...]) -> tuple[str, str]:
    """The rules with a softmax for each level, and with a sigmoid for each label."""
    parents = [group for group, size in enumerate(groups) for _ in range(size)]
    classes = len(parents)
    softmax = f"output fine: 0..{classes - 1}\noutput coarse: 0..{len(groups) - 1}\n"
    sigmoid = f"output label[{classes + len(groups)}]: bool\n"
    for child, parent in enumerate(parents):
        softmax += f"rule: fine == {child} -> coarse == {parent}\n"
        sigmoid += f"rule: label[{child}] -> label[{classes + parent}]\n"
    return softmax, sigmoid


def time_images(groups: tuple[int, ...], batch: int, height: int, width: int) -> None:
    parents = torch.arange(len(groups)).repeat_interleave(torch.tensor(groups))
    x = torch.randn(batch, len(parents) + len(groups), height, width)
    fine = torch.randint(len(parents), (batch, height, width))
    coarse, ignored = parents[fine], torch.rand(fine.shape) < 0.1
    flat = torch.zeros_like(x).scatter(1, torch.stack([fine, len(parents) + coarse], 1), 1.0)
    flat.masked_fill_(ignored[:, None], IGNORED)
    fine, coarse = (labels.masked_fill(ignored, IGNORED) for labels in (fine, coarse))
    vague = fine.masked_fill(torch.rand(fine.shape) < 0.3, IGNORED)

    softmax, sigmoid = map(kcompile.compile_text, hierarchies(groups))
    likelihood = kcompile.ConstrainedNLLLoss(softmax, dim=1)
    losses = {
        "cross_entropy": partial(cross_entropy, target=fine),
        "softmax": partial(likelihood, target={"fine": fine, "coarse": coarse}),
        "vague": partial(likelihood, target={"fine": vague, "coarse": coarse}),
        "sigmoid": partial(kcompile.ConstrainedNLLLoss(sigmoid, dim=1), target=flat),
        "semantic": kcompile.SemanticLoss(softmax, dim=1),
    }
    plain, *ours = race({name: with_gradient(loss, x) for name, loss in losses.items()}).values()
    print_row(list(x.shape), duration(plain), *(f"{seconds / plain:.2f}" for seconds in ours))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    titles = "two softmaxes", "the same, 30% only coarse", "sigmoids, flat target", "`SemanticLoss`"
    print_header("logits", "`cross_entropy`", *titles)
    time_images(STREETS, 2, 512, 512)
    time_images((3, 4, 2), 8, 65, 65)
    time_images((10,) * 15, 1, 240, 321)


if __name__ == "__main__":
    main()
