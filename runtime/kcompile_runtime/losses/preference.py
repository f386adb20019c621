"""Learning a reward from pairwise choices."""

from __future__ import annotations

from math import inf

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from kcompile_runtime.errors import InputError
from kcompile_runtime.inputs.tensors import as_tensor, check_scores, require, result_dtype
from kcompile_runtime.losses.base import Loss


class PreferenceLoss(Loss):
    """Cross-entropy of the Bradley-Terry probability σ(first - second) that `first` is preferred.

    With `segments=True`, each item has a last axis of steps, whose rewards are summed.
    """

    def __init__(self, reduction: str = "mean", segments: bool = False) -> None:
        super().__init__(reduction)
        self.segments = segments

    def forward(self, first: Tensor, second: Tensor, target: Tensor | float = 1.0) -> Tensor:
        """`target` is 1 where `first` was chosen, 0 where `second` was, and 0.5 for a tie."""
        check_scores(first)
        check_scores(second)
        dtype = result_dtype(first, second)
        first, second = first.to(dtype), second.to(dtype)
        if self.segments:
            first, second = first.sum(-1), second.sum(-1)
        target = as_tensor("target", target).to(first)
        if first.shape != second.shape or target.shape not in (first.shape, ()):
            raise InputError(
                "first, second and target must have one entry for each pair, but their shapes are "
                f"{list(first.shape)}, {list(second.shape)} and {list(target.shape)}",
                hint=None if self.segments else "segments=True sums rewards over a last axis",
            )
        require((target >= 0) & (target <= 1), target, "target must be from 0 to 1")
        margin = first - second
        # torch's cross-entropy is NaN at infinity. Equal infinities are as good as each other.
        certain = margin.isinf()
        finite = margin.masked_fill(certain | (first.isinf() & (first == second)), 0)
        losses = binary_cross_entropy_with_logits(
            finite, target.expand_as(margin), reduction="none"
        )
        wrong = certain & (target != (margin > 0))
        return self.reduce(losses.masked_fill(certain, 0).masked_fill(wrong, inf))
