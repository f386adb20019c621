"""Converting between logits, probabilities and log-probabilities: what `inputs` names.

The circuit kernels read all three forms themselves, in `circuit/variable_math.py`.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

LOG_ZERO = -1e30
"""Stands for log 0. It is finite so that no difference or gradient is NaN."""
EVEN_ODDS = {"logits": 0.0, "probs": 0.5, "log_probs": math.log(0.5)}
"""The score of a bool that is as likely true as false."""


def safe_log(values: Tensor) -> Tensor:
    """The logarithm, with `LOG_ZERO` and no gradient at 0."""
    none = values <= 0
    return torch.where(none, LOG_ZERO, torch.where(none, 1, values).log())


def bool_probs(scores: Tensor, inputs: str, complement: bool = False) -> Tensor:
    """The probability that each bool is true, or false if `complement`."""
    if inputs == "logits":
        return (-scores if complement else scores).sigmoid()
    if inputs == "probs":
        return 1 - scores if complement else scores
    return -scores.expm1() if complement else scores.exp()


def bool_log_probs(scores: Tensor, inputs: str, complement: bool = False) -> Tensor:
    """The logarithm of `bool_probs`, at least `LOG_ZERO`."""
    if inputs == "logits":
        return logsigmoid(-scores if complement else scores).clamp_min(LOG_ZERO)
    if inputs == "log_probs" and not complement:
        return scores.clamp_min(LOG_ZERO)
    return safe_log(bool_probs(scores, inputs, complement))


def choice_probs(scores: Tensor, inputs: str, axis: int = -1) -> Tensor:
    """The distribution over an axis. It is even if every value is ruled out."""
    if inputs == "probs":
        scores = scores + (scores.sum(axis, keepdim=True) == 0)
        return scores / scores.sum(axis, keepdim=True)
    return _finite(scores).softmax(axis)


def choice_log_probs(scores: Tensor, inputs: str, axis: int = -1) -> Tensor:
    """The logarithm of `choice_probs`, at least `LOG_ZERO`."""
    if inputs == "probs":
        return safe_log(choice_probs(scores, inputs, axis))
    return _finite(scores).log_softmax(axis).clamp_min(LOG_ZERO)


def exact_logits(scores: Tensor, inputs: str, is_bool: Tensor) -> Tensor:
    """Each column's logit, infinite for a certainty. The other columns are values of choices."""
    if inputs == "logits":
        return scores
    if inputs == "probs":
        log_true, log_false = scores.log(), (-scores).log1p()
    else:
        log_true, log_false = scores, bool_probs(scores, inputs, complement=True).log()
    return torch.where(is_bool, log_true - log_false, log_true)


def differentiable_logits(scores: Tensor, inputs: str, is_bool: Tensor) -> Tensor:
    """The same, but a probability of 0 or 1 has a gradient of 0 in place of NaN."""
    if inputs == "logits":
        return scores
    exact = exact_logits(scores.detach(), inputs, is_bool)
    log_true = safe_log(scores) if inputs == "probs" else scores
    log_false = bool_log_probs(scores, inputs, complement=True)
    return torch.where(exact.isinf(), exact, torch.where(is_bool, log_true - log_false, log_true))


def _finite(logits: Tensor) -> Tensor:
    """An infinite logit is a certainty, where softmax would give NaN."""
    return logits.clamp(LOG_ZERO, -LOG_ZERO)
