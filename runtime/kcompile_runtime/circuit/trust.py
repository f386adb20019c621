"""Under `kernel="auto"`, a Triton program serves only once it has agreed with a proven kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CHECKED_ROWS = 8
Results = Callable[[], Sequence[Tensor]]


class Use(NamedTuple):
    """What one check vouches for. `variant` has whatever selects other code in the program."""

    subject: str
    device: torch.device
    variant: tuple[object, ...]


verdicts: dict[Use, bool] = {}


def is_trusted(use: Use, by_triton: Results, proven: Results, tolerance: float = 1e-4) -> bool:
    """Whether the two gave the same results, when this process first asked. If not, it warned."""
    if use not in verdicts:
        verdicts[use] = _agrees(use, by_triton, proven(), tolerance)
    return verdicts[use]


def _agrees(use: Use, by_triton: Results, expected: Sequence[Tensor], tolerance: float) -> bool:
    try:
        for ours, theirs in zip(by_triton(), expected, strict=True):
            size = theirs.nan_to_num(0.0, 0.0, 0.0).abs().sum().item() / max(theirs.numel(), 1)
            noise = tolerance / 10 * (1 + size)
            torch.testing.assert_close(
                ours, theirs, rtol=tolerance, atol=noise, equal_nan=True, check_device=False
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing C compiler, an old card or driver, and more.
        cause = f"the triton kernel for {use.subject} fails on {use.device}"
        warnings.warn(f"{cause}, so a slower one runs: {error}", stacklevel=2)
        return False
    return True
