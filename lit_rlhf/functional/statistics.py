"""Statistics of a run: entropy quantiles, explained variance, pass@k, confidence intervals, and the load of experts."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import cast

import numpy as np
import torchmetrics.functional
from torch import Tensor

from lit_rlhf.functional.losses import owners

_ROUNDING = 1e-4  # Two passes of one model differ in an entropy by about this much.


def highest_share(entropy: Tensor, mask: Tensor, share: float) -> Tensor:
    """Return a mask (T,) of that share of the tokens in `mask` whose entropy is highest (Wang et al. 2025).

    The first tokens of a group have the same entropy except for rounding, so tokens just below the cut are kept too.
    """
    if not mask.any():
        return mask
    threshold = float(np.quantile(entropy[mask].cpu(), 1 - share))
    return mask & (entropy >= threshold - _ROUNDING)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """Return the share of the returns' variance that the values explain, or NaN for fewer than two returns.

    It is 1 if the values predict the returns, and 0 if a constant would do as well.
    """
    if len(returns) < 2:
        return math.nan
    explained = torchmetrics.functional.explained_variance(values.double(), returns.double())
    return float(cast(Tensor, explained))


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include a correct one (Chen et al. 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Return the mean of second - first, and half the width of its 95% t-interval. Pairs with a NaN are left out."""
    differences = [b - a for a, b in zip(first, second, strict=True) if not math.isnan(b - a)]
    if not differences:
        return math.nan, math.nan
    if len(differences) == 1:
        return differences[0], math.nan
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return statistics.fmean(differences), _critical_t(len(differences) - 1) * standard_error


def mean_with_interval(values_by_prompt: Sequence[Sequence[float]]) -> tuple[float | None, tuple[float, float] | None]:
    """Return the mean of all the values, and its 95% interval for another draw of as many prompts.

    NaNs are left out. A mean needs one prompt with a value, and an interval two. The values of one prompt are not
    independent, so the standard error is the cluster-robust one. If all values lie from 0 to 1, the interval is
    Wilson's at the effective sample size. That stays within the range, and has a width even if all values are equal.
    """
    clusters = [[value for value in values if not math.isnan(value)] for values in values_by_prompt]
    clusters = [cluster for cluster in clusters if cluster]
    if not clusters:
        return None, None
    values = [value for cluster in clusters for value in cluster]
    mean = statistics.fmean(values)
    if len(clusters) == 1:
        return mean, None
    squares = sum((sum(cluster) - mean * len(cluster)) ** 2 for cluster in clusters)
    variance = squares * len(clusters) / (len(clusters) - 1) / len(values) ** 2
    critical = _critical_t(len(clusters) - 1)
    if min(values) < 0 or max(values) > 1:
        margin = critical * math.sqrt(variance)
        return mean, (mean - margin, mean + margin)
    effective_size: float = len(clusters)
    if not math.isclose(variance, 0, abs_tol=1e-20):
        effective_size = mean * (1 - mean) / variance
    return mean, _wilson_interval(mean, effective_size, critical)


def _wilson_interval(share: float, size: float, critical: float) -> tuple[float, float]:
    weight = critical**2 / size
    centre = (share + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, centre - margin), min(1.0, centre + margin)


@functools.cache
def _critical_t(freedom: int) -> float:
    """Return the two-sided 5% critical value of Student's t-distribution with these degrees of freedom."""
    import mpmath

    freedom = min(freedom, 1000)  # Past this, the value hardly changes.

    def excess_tail(t: float) -> float:
        return mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True) - 0.05

    return float(mpmath.findroot(excess_tail, (1.9, 13), solver="bisect", tol=1e-12))


def balance_loss(probabilities: Tensor, chosen: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """Return each token's term (T,) of the load-balancing loss of Fedus et al. 2021, within its own completion.

    It is E * sum_e f_e * p_e, for the router's `probabilities` p (T, E) and the share f of the completion's tokens that
    have `chosen` (T, E) each expert. An even spread gives k, the experts per token. Shares over a whole micro-batch
    would make the loss depend on devices and accumulation.
    """
    rows = owners(lengths, len(mask))
    counted = mask[:, None].to(chosen.dtype)
    counts = chosen.new_zeros(len(lengths), chosen.shape[1]).index_add_(0, rows, chosen * counted)
    tokens = chosen.new_zeros(len(lengths), 1).index_add_(0, rows, counted)
    shares = counts / tokens.clamp(min=1)
    return chosen.shape[1] * (probabilities * shares[rows]).sum(1)


def expert_load(counts: Tensor) -> dict[str, Tensor]:
    """Return metrics of the experts' load, from the number of tokens that each expert got, (layers, E).

    A load of 1 is an even share. Each metric is a mean over the layers.
    """
    load = counts / counts.mean(1, keepdim=True)
    return {"max_load": load.amax(1).mean(), "min_load": load.amin(1).mean(), "unused": (counts == 0).float().mean()}
