"""Losses for each token (T,), to be minimised, and the estimates of KL that they use."""

import math

import torch
from torch import Tensor

from lit_rlhf.functional.sequences import owners, sequence_mean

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


def _ratio(log_ratio: Tensor, cap: float | None = None) -> Tensor:
    return log_ratio.float().clamp(max=math.log(cap) if cap else MAX_LOG_RATIO).exp()


def clipped_policy_loss(
    log_ratio: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ratio_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate (Schulman et al. 2017), for `log_ratio` = current - old log-probs.

    `clip_high` widens the upper bound (DAPO, Yu et al. 2025). `dual_clip` bounds the loss of a negative advantage
    at that many times its size (Ye et al. 2020). `ratio_cap` bounds the ratio before anything else.
    """
    ratio = _ratio(log_ratio, ratio_cap)
    plain = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    loss = plain.where(plain >= bounded, bounded)
    if dual_clip is not None:
        loss = torch.where((advantages < 0) & (ratio > dual_clip), -advantages * dual_clip, loss)
    return loss, loss != plain


def sequence_log_ratio(log_ratio: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """Gives each token its completion's mean log-ratio. Clipping that ratio is GSPO (Zheng et al. 2025)."""
    return sequence_mean(log_ratio, lengths, mask)[owners(lengths, len(log_ratio))]


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, clip: float = 1.0, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """REINFORCE times a clipped, constant importance weight, so no token loses its gradient (CISPO, MiniMax 2025)."""
    ratio = _ratio(logprobs - old_logprobs).detach()
    weight = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return -weight * advantages * logprobs, weight != ratio


def sapo_loss(
    log_ratio: Tensor, advantages: Tensor, *, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> Tensor:
    """A sigmoid gate in place of the clip. At a ratio of 1 it has PPO's gradient (SAPO, Gao et al. 2025)."""
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * torch.sigmoid(tau * (_ratio(log_ratio) - 1)) * 4 / tau


def off_policy(log_ratio: Tensor, advantages: Tensor, lengths: Tensor, mask: Tensor, *, threshold: float) -> Tensor:
    """True where the advantage is negative and the policy has already left the completion (DeepSeek-V3.2, 2025).

    That is, its mean `log_ratio` of current to sampled log-probs is below minus `threshold`.
    """
    return (advantages < 0) & (sequence_log_ratio(log_ratio, lengths, mask) < -threshold)


def importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, *, cap: float) -> Tensor:
    """Truncated importance weights (Ionides 2008) for tokens from a sampler that differs from the learner."""
    return _ratio(learner_logprobs - sampler_logprobs, cap).detach()


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None = 0.2
) -> tuple[Tensor, Tensor]:
    """Half the squared error; with `clip`, the worse of it and that of a value kept within `clip` of the old one."""
    plain = (values - returns).square() / 2
    if clip is None:
        return plain, torch.zeros_like(plain, dtype=torch.bool)
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square() / 2
    return plain.where(plain >= bounded, bounded), bounded > plain
