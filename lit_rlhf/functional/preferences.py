"""Preference losses for each pair or example, which are minimised.

A margin is the chosen reply's reward minus the rejected reply's.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_MAX_LOGPROB = -1e-6  # A mean log-prob of 0 would have infinite odds.


def sigmoid_loss(margins: Tensor) -> Tensor:
    """Return minus the log-prob that the chosen reply wins (Bradley and Terry 1952; DPO, Rafailov et al. 2023)."""
    return -logsigmoid(margins)


def hinge_loss(margins: Tensor) -> Tensor:
    """Return how far each margin falls short of 1 (SLiC, Zhao et al. 2023; on log-ratios, Liu et al. 2023)."""
    return (1 - margins).relu()


def ipo_loss(margins: Tensor, *, beta: float) -> Tensor:
    """Return IPO's loss, which pulls the log-ratios' gap, margin / beta, towards 1 / (2 beta) (Azar et al. 2023)."""
    return ((margins - 0.5) / beta).square()


def smoothed(loss: Callable[[Tensor], Tensor], margins: Tensor, label_smoothing: float) -> Tensor:
    """Return the expected loss if each label is wrong with probability `label_smoothing` (Mitchell 2023)."""
    return (1 - label_smoothing) * loss(margins) + label_smoothing * loss(-margins)


def log_odds(logprobs: Tensor) -> Tensor:
    """Return log(p / (1 - p)), which ORPO compares (Hong et al. 2024)."""
    logprobs = logprobs.clamp(max=_MAX_LOGPROB)
    return logprobs - (-logprobs.expm1()).log()


def kto_loss(log_ratios: Tensor, desirable: Tensor, reference_point: Tensor | float, *, beta: float) -> Tensor:
    """Return 1 minus the value of a gain or a loss against the reference point (KTO, Ethayarajh et al. 2024)."""
    gains = beta * (log_ratios - reference_point)
    return torch.sigmoid(gains.where(~desirable, -gains))


def best_and_worst(scores: Tensor, groups: Tensor) -> Tensor:
    """Return the rows of each group's highest and lowest score, (groups, 2).

    Among equal scores the first is taken, and NaN is skipped.
    """
    pairs = []
    for group in groups.unique():
        rows = torch.nonzero(groups == group)[:, 0]
        best = scores[rows].nan_to_num(-torch.inf).argmax()
        worst = (-scores[rows]).nan_to_num(-torch.inf).argmax()
        pairs.append(rows[torch.stack([best, worst])])
    return torch.stack(pairs)
