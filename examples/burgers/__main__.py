"""Solving Burgers' equation from its rule file alone, with no values from inside the domain."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from scipy.linalg.blas import dsymv, dsyr2
from scipy.optimize import line_search
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import trange

import kcompile
from examples.common import Results, example_parser, figure
from examples.common.options import positive

VISCOSITY = 0.01 / math.pi
INSIDE, ON_EDGES = 2000, 400
WEIGHTS = torch.tensor([1.0, 20.0, 20.0])
"""For each rule's squared violation. Few points lie on the edges."""
Violations = Callable[[Tensor, dict[str, Tensor]], Tensor]


class Velocity(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = 2, 16, 16, 16, 16
        hidden = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.Tanh())]
        self.layers = nn.Sequential(*hidden, nn.Linear(widths[-1], 1))
        for layer in self.layers[::2]:
            nn.init.xavier_normal_(layer.weight)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.stack([x, 2 * t - 1], -1))


def by_hand(u: Tensor, given: dict[str, Tensor]) -> Tensor:
    """The same violations without the rule file, to time it against."""
    u, x, t = u[:, 0], given["x"], given["t"]
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    start, walls = (t == 0) * (u + (math.pi * x).sin()), (x.abs() == 1) * u
    return torch.stack([u_t + u * u_x - VISCOSITY * u_xx, start, walls], 1).abs()


def violations_at(model: nn.Module, violations: Violations, points: Tensor) -> Tensor:
    x, t = (column.clone().requires_grad_() for column in points.T)
    return violations(model(x, t), {"x": x, "t": t})


def loss_and_gradient(model: nn.Module, violations: Violations, points: Tensor) -> tuple:
    loss = violations_at(model, violations, points).square().mean(0) @ WEIGHTS
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.item(), parameters_to_vector(gradients).double().numpy()


def draw_points(model: nn.Module, violations: Violations) -> Tensor:
    """Rows of (x, t). Half of those inside are drawn by how badly the equation fails there."""
    pool = torch.rand(20 * INSIDE, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0])
    failures = violations_at(model, violations, pool)[:, 0].detach()
    inside = pool[torch.multinomial(failures + failures.mean(), INSIDE)]
    start, walls = pool[: ON_EDGES // 2].clone(), pool[-ON_EDGES // 2 :].clone()
    start[:, 1], walls[:, 0] = 0, walls[:, 0].sign()
    return torch.cat([inside, start, walls])


def train(model: nn.Module, violations: Violations, rounds: int, steps: int) -> list[float]:
    """BFGS, on fresh points in each round. torch's L-BFGS needs many times the steps here."""
    weights = parameters_to_vector(model.parameters()).detach().double().numpy()
    inverse, curve = np.eye(len(weights), order="F"), []
    for _ in trange(rounds, desc="training", unit="round", leave=False, disable=None):
        points, known = draw_points(model, violations), {}

        def at(weights: np.ndarray, points: Tensor = points, known: dict = known) -> tuple:
            if (key := weights.tobytes()) not in known:
                vector_to_parameters(torch.from_numpy(weights).float(), model.parameters())
                known[key] = loss_and_gradient(model, violations, points)
            return known[key]

        for _ in range(steps):
            loss, gradient = at(weights)
            way = -dsymv(1.0, inverse, gradient)
            length = line_search(lambda w: at(w)[0], lambda w: at(w)[1], weights, way)[0]
            if length is None:
                break
            step = length * way
            weights = weights + step
            change = at(weights)[1] - gradient
            pulled, curvature = dsymv(1.0, inverse, change), step @ change
            other = step * (1 + change @ pulled / curvature) / 2 - pulled
            inverse = dsyr2(1 / curvature, step, other, a=inverse, overwrite_a=True)
        vector_to_parameters(torch.from_numpy(weights).float(), model.parameters())
        curve.append(math.log10(loss))
    return curve


def true_solution(x: Tensor, t: Tensor) -> Tensor:
    """The Cole-Hopf integrals, by Gauss-Hermite quadrature. Only the final error reads it."""
    nodes, shares = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
    origins = math.pi * (x[..., None] - (4 * VISCOSITY * t[..., None]).sqrt() * nodes)
    weights = (shares.log() - origins.cos() / (2 * math.pi * VISCOSITY)).softmax(-1)
    return -(weights * origins.sin()).sum(-1).float()


def step_ratio(model: nn.Module, violations: Violations) -> float:
    """The time of a loss and its gradient, over that by hand. They take turns."""
    points = draw_points(model, violations)
    torch.testing.assert_close(
        *(violations_at(model, each, points) for each in (violations, by_hand)),
        atol=1e-4,
        rtol=1e-4,
    )

    def seconds(way: Violations) -> float:
        began = time.perf_counter()
        loss_and_gradient(model, way, points)
        return time.perf_counter() - began

    return statistics.median(seconds(violations) / seconds(by_hand) for _ in range(50))


def main(argv: Sequence[str] | None = None) -> Results:
    parser = example_parser("burgers", __doc__, epochs=10, data=None)
    parser.add_argument("--steps", type=positive, default=200, help="in each epoch (default: 200)")
    arguments = parser.parse_args(argv)
    physics = kcompile.NumericLoss(kcompile.compile(Path(__file__).with_name("rules.kr")))
    x, t = torch.meshgrid(torch.linspace(-1, 1, 256), torch.linspace(0, 1, 100), indexing="ij")
    true, results = true_solution(x, t), Results(decimals=2)
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        model = Velocity()
        curve = train(model, physics.violation, arguments.epochs, arguments.steps)
        u = model(x, t).detach()[..., 0]
        metrics = {
            "relative error (%)": 100 * ((u - true).norm() / true.norm()).item(),
            "step time, over that by hand": step_ratio(model, physics.violation),
        }
        results.add("NumericLoss", metrics, curve)
    with figure(arguments.out / "solution.png") as (axes,):
        for at in (0, 25, 50, 99):
            axes.plot(x[:, at], true[:, at], color="lightgrey", linewidth=4)
            axes.plot(x[:, at], u[:, at], linewidth=1, label=f"t = {t[0, at]:.2f}")
        axes.set(xlabel="x", ylabel="u, with the true solution in grey")
        axes.legend()
    results.show(arguments.out / "error.png", "relative error (%)", "log10 of the loss")
    return results


if __name__ == "__main__":
    main()
