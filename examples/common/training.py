"""One training loop for all the examples."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor, nn
from tqdm import tqdm

from examples.common.data import Rows, take


def fit(
    model: nn.Module,
    loss: Callable[..., Tensor],
    rows: Rows,
    *,
    epochs: int,
    batch_size: int | None = 128,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.0,
    one_cycle: bool = False,
    score: Callable[[], float] | None = None,
    patience: int | None = None,
    label: str = "training",
) -> list[float]:
    """Minimise `loss(*batch)` with AdamW over shuffled batches of `rows`; None is one batch.

    `score()` rates the model on validation data after each epoch, and higher is better. The best
    epoch's weights are kept, and training stops after `patience` epochs without a better one.
    Returns each epoch's score, or its mean loss without `score`. The model ends in eval mode.
    """
    size = len(rows[0])
    batches = math.ceil(size / (batch_size or size))
    optimizer = torch.optim.AdamW(
        model.parameters(), learning_rate, weight_decay=weight_decay, fused=True
    )
    schedule = (
        torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, epochs * batches)
        if one_cycle
        else None
    )
    history: list[float] = []
    best_epoch, best_state = 0, None
    # disable=None draws the bar only on a terminal.
    with tqdm(total=epochs * batches, desc=label, unit="step", leave=False, disable=None) as bar:
        for epoch in range(epochs):
            model.train()
            total = torch.zeros(())
            for index in torch.randperm(size).tensor_split(batches):
                optimizer.zero_grad()
                value = loss(*take(rows, index))
                value.backward()
                optimizer.step()
                if schedule:
                    schedule.step()
                total = total + value.detach()
                bar.update()
            model.eval()
            with torch.no_grad():
                history.append(float(score() if score else total / batches))
            bar.set_postfix({"validation" if score else "loss": history[-1]}, refresh=False)
            if score and (best_state is None or history[-1] > history[best_epoch]):
                best_epoch, best_state = epoch, deepcopy(model.state_dict())
            elif score and patience and epoch - best_epoch >= patience:
                break
    if best_state is not None:
        model.load_state_dict(best_state)
    return history
