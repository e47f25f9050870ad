"""Diagnostics."""

import math
from typing import cast

from torch import Tensor
from torchmetrics.functional import explained_variance as _explained_variance


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 when the values predict the returns, 0 when a constant would do as well; NaN for under two of them."""
    if len(returns) < 2:
        return math.nan
    return float(cast(Tensor, _explained_variance(values.double(), returns.double())))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
