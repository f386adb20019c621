"""Learning a ball's height from single frames with no labels, by projecting onto free fall."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

import kcompile
from examples.common import Results, example_parser, figure, fit
from examples.common.options import positive

FRAMES, SECONDS_APART = 6, 0.15
PIXELS, METRES = 24, 4.0


def film_throws(count: int) -> tuple[Tensor, Tensor]:
    """Noisy frames `[throws, FRAMES, PIXELS, PIXELS]` with a patch of glare, and the heights."""

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(count, 1).uniform_(low, high)

    def spot(x: Tensor, y: Tensor, radius: float) -> Tensor:
        across = torch.linspace(0, METRES, PIXELS)
        rows, columns = across.flip(0) - y[..., None], across - x[..., None]
        return (-(rows[..., None].square() + columns[..., None, :].square()) / radius**2).exp()

    time = (torch.arange(FRAMES) - (FRAMES - 1) / 2) * SECONDS_APART
    height = uniform(1.5, 3.3) + uniform(-2, 2) * time - 9.8 * time.square() / 2
    ball = spot(uniform(1, 3) + uniform(-2, 2) * time, height, 0.25)
    glare = 0.4 * spot(*(METRES * torch.rand(2, count, FRAMES)), 0.6)
    return ball + glare + 0.05 * torch.randn_like(ball), height


class Height(nn.Module):
    """It sees one frame at a time, so the frame's place in the throw cannot help it.

    It averages from left to right, because the equation would allow any multiple of the ball's
    steady sideways motion to be added to the height.
    """

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 8, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 8, 4, stride=2, padding=1),
            nn.ReLU(),
        )
        self.head = nn.Linear(8 * (PIXELS // 4), 1)

    def forward(self, frames: Tensor) -> Tensor:
        frames = frames.reshape(-1, 1, PIXELS, PIXELS)
        return self.head(self.features(frames).mean(-1).flatten(1)).view(-1, FRAMES)


def correlation(predicted: Tensor, true: Tensor) -> float:
    return torch.stack([predicted.flatten(), true.flatten()]).corrcoef()[0, 1].item()


def train(
    rules: kcompile.Rules | None, rows: tuple[Tensor, ...], valid: tuple[Tensor, ...], epochs: int
) -> tuple[nn.Module, list[float]]:
    """With rules, neither training nor validation looks at a true height."""
    model = Height()

    def loss(frames: Tensor, true: Tensor) -> Tensor:
        heights = model(frames)
        return (heights - (rules.project(heights) if rules else true)).abs().mean()

    def score() -> float:
        return -loss(*valid).item()

    options = {"epochs": epochs, "batch_size": 16, "learning_rate": 0.01, "one_cycle": True}
    return model, fit(model, loss, rows, score=score, **options)


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser("free_fall", __doc__, epochs=12, data=None)
    parser.add_argument("--throws", type=positive, default=1000, help="(default: %(default)s)")
    arguments = parser.parse_args(argv)
    constants = {"T": FRAMES, "DT": SECONDS_APART}
    rules = kcompile.compile(Path(__file__).with_name("rules.kr"), constants=constants)
    results = Results(decimals=3)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        rows, valid, (frames, true) = map(film_throws, (arguments.throws, 100, 300))
        average = rows[1].mean(0).expand_as(true)
        results.add("average throw", {"correlation": correlation(average, true)})
        results.add("untrained network", {"correlation": correlation(Height()(frames), true)})
        for method, knowledge in (("with labels", None), ("with project, no labels", rules)):
            model, curve = train(knowledge, rows, valid, arguments.epochs)
            heights = model(frames).detach()
            results.add(method, {"correlation": correlation(heights, true)}, curve)
    with figure(arguments.out / "heights.png") as (axes,):
        axes.scatter(true, heights, s=4)
        axes.set(xlabel="true height (m)", ylabel="height learned without labels (m, any origin)")
    results.show(arguments.out / "correlation.png", "correlation", "minus the validation loss")
    return results


if __name__ == "__main__":
    main()
