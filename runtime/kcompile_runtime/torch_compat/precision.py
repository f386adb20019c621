"""Which floating-point types a device offers, and keeping autocast from choosing a coarser one."""

from __future__ import annotations

import torch
from torch import Tensor

_WITHOUT_FLOAT64 = "mps"


def widest(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no float64."""
    return torch.float32 if device.type == _WITHOUT_FLOAT64 else torch.float64


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, in the nearest type that the device has."""
    return (tensor.to(widest(device)) if tensor.dtype is torch.float64 else tensor).to(device)


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)
