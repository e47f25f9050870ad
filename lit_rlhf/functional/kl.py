"""One-sample estimates of KL(policy || reference), for tokens drawn from the policy (Schulman 2020)."""

import math

from torch import Tensor

# Clamping before exp() keeps the gradient finite too, which clamping its result does not.
MAX_LOG_RATIO = 20.0
_STEEPEST = 4.0
_ROUNDING = 1e-4  # about how far two fp32 passes of one model differ in a log-prob


def kl_k1(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The log-ratio: unbiased, and negative for some tokens."""
    return logprobs.float() - reference.float()


def kl_abs(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The log-ratio's size. Between equal policies its sign is rounding noise, which gets no gradient."""
    size = kl_k1(logprobs, reference).abs()
    return size.where(size > _ROUNDING, size.detach())


def kl_k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Half the squared log-ratio: biased, with the gradient of the true KL."""
    return kl_k1(logprobs, reference).square() / 2


def kl_k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """r - 1 - log r for r = reference / policy: unbiased, and never negative.

    Its gradient is r - 1, with which one rare token would outweigh a whole batch. So that stops growing at log r = 4.
    """
    log_r = (-kl_k1(logprobs, reference)).clamp(max=MAX_LOG_RATIO)
    exact = log_r.expm1() - log_r
    bounded = exact.detach() + math.expm1(_STEEPEST) * (log_r - log_r.detach())
    return bounded.where(log_r > _STEEPEST, exact)


def adapt_kl_coef(coef: float, kl: float, *, target: float, completions: int, horizon: int) -> float:
    """The next coefficient, after `completions` showed `kl` nats each (Ziegler et al. 2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(completions / horizon, 1.0))
