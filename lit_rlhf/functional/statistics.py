"""Statistics that describe a run, and that no loss depends on, and the load of a router's experts."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import cast

import numpy as np
from torch import Tensor
from torchmetrics.functional import explained_variance as _explained_variance

from lit_rlhf.functional.sequences import owners

_ROUNDING = 1e-4  # of an entropy, between two passes


def highest_share(entropy: Tensor, mask: Tensor, share: float) -> Tensor:
    """(T,): True for that share of the tokens in `mask` whose entropy is highest (Wang et al. 2025).

    A group's first tokens have one entropy but for rounding, so those that nearly tie with the lowest are kept too.
    """
    if not mask.any():
        return mask
    return mask & (entropy >= float(np.quantile(entropy[mask].cpu(), 1 - share)) - _ROUNDING)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 when the values predict the returns, 0 when a constant would do as well; NaN for under two of them."""
    if len(returns) < 2:
        return math.nan
    return float(cast(Tensor, _explained_variance(values.double(), returns.double())))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The mean of second - first, and half the width of its 95% Student interval. Pairs with a NaN are left out."""
    differences = [b - a for a, b in zip(first, second, strict=True) if not math.isnan(b - a)]
    if len(differences) < 2:
        return next(iter(differences), math.nan), math.nan
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    return statistics.fmean(differences), _critical_t(min(len(differences) - 1, 1000)) * error


@functools.cache
def _critical_t(freedom: int) -> float:
    """The t that 5% of Student's distribution exceeds in size."""
    import mpmath

    def beyond(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True) - 0.05

    return float(mpmath.findroot(beyond, (1.9, 13), solver="bisect", tol=1e-12))


def balance_loss(probabilities: Tensor, chosen: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """(T,): each token's term of the auxiliary loss of Fedus et al. 2021, taken within its own completion.

    It is E * sum_e f_e * p_e, for the router's `probabilities` p (T, E) and the share f of the completion's tokens that
    have `chosen` (T, E) each expert. An even spread gives k, the experts per token. Shares over a whole micro-batch
    would make the loss depend on devices and accumulation.
    """
    rows, counted = owners(lengths, len(mask)), mask[:, None].to(chosen.dtype)
    counts = chosen.new_zeros(len(lengths), chosen.shape[1]).index_add_(0, rows, chosen * counted)
    tokens = chosen.new_zeros(len(lengths), 1).index_add_(0, rows, counted)
    return chosen.shape[1] * (probabilities * (counts / tokens.clamp(min=1))[rows]).sum(1)


def expert_load(counts: Tensor) -> dict[str, Tensor]:
    """From the (layers, E) tokens that each expert got. A load of 1 is an even share; each is a mean over layers."""
    load = counts / counts.mean(1, keepdim=True)
    return {"max_load": load.amax(1).mean(), "min_load": load.amin(1).mean(), "unused": (counts == 0).float().mean()}
