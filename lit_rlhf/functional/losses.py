"""Per-token losses of shape (T,), the KL estimators that they use, and how they are summed over completions."""

import math
from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal["token", "sequence", "constant"]

# Clamping before exp() keeps the gradient finite too, which clamping its result does not.
MAX_LOG_RATIO = 20.0
_K3_STEEPEST = 4.0  # Above this log-ratio, the gradient of `kl_k3` stops growing.
_ROUNDING = 1e-4  # Two fp32 passes of one model differ in a log-prob by about this much.


def kl_k1(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return the log-ratio. This estimator of the KL is unbiased, but negative for some tokens."""
    return logprobs.float() - reference.float()


def kl_abs(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return the absolute log-ratio. Between equal policies its sign is rounding noise, which gets no gradient."""
    size = kl_k1(logprobs, reference).abs()
    return size.where(size > _ROUNDING, size.detach())


def kl_k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return half the squared log-ratio. This estimator is biased, but has the gradient of the true KL."""
    return kl_k1(logprobs, reference).square() / 2


def kl_k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Return r - 1 - log r, for r = reference / policy. This estimator is unbiased, and never negative.

    Its gradient is r - 1, with which one rare token could outweigh a whole batch. So the gradient stops growing at
    log r = 4, while the value stays exact.
    """
    log_r = (-kl_k1(logprobs, reference)).clamp(max=MAX_LOG_RATIO)
    exact = log_r.expm1() - log_r
    bounded = exact.detach() + math.expm1(_K3_STEEPEST) * (log_r - log_r.detach())
    return bounded.where(log_r > _K3_STEEPEST, exact)


def adapt_kl_coef(coef: float, kl: float, *, target: float, completions: int, horizon: int) -> float:
    """Return the next KL coefficient, after `completions` showed a KL of `kl` nats each (Ziegler et al. 2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(completions / horizon, 1.0))


def _ratio(log_ratio: Tensor, cap: float | None = None) -> Tensor:
    """Return exp(log_ratio) in fp32. It is at most `cap`, and always finite."""
    max_log_ratio = MAX_LOG_RATIO
    if cap:
        max_log_ratio = math.log(cap)
    return log_ratio.float().clamp(max=max_log_ratio).exp()


def _clip_ratio(ratio: Tensor, clip: float, clip_high: float | None) -> Tensor:
    if clip_high is None:
        clip_high = clip
    return ratio.clamp(1 - clip, 1 + clip_high)


def clipped_policy_loss(
    log_ratio: Tensor,
    advantages: Tensor,
    *,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float | None = None,
    ratio_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped surrogate loss (Schulman et al. 2017), and which tokens were clipped.

    `log_ratio` is the current minus the old log-probs. `clip_high` raises the upper bound (DAPO, Yu et al. 2025).
    `dual_clip` bounds the loss of a negative advantage at that many times its size (Ye et al. 2020). `ratio_cap` bounds
    the ratio before anything else.
    """
    ratio = _ratio(log_ratio, ratio_cap)
    unclipped = -advantages * ratio
    clipped = -advantages * _clip_ratio(ratio, clip, clip_high)
    loss = unclipped.where(unclipped >= clipped, clipped)
    if dual_clip is not None:
        loss = torch.where((advantages < 0) & (ratio > dual_clip), -advantages * dual_clip, loss)
    return loss, loss != unclipped


def sequence_log_ratio(log_ratio: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """Give each token its completion's mean log-ratio. Clipping that ratio is GSPO (Zheng et al. 2025)."""
    return sequence_mean(log_ratio, lengths, mask)[owners(lengths, len(log_ratio))]


def cispo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, *, clip: float = 1.0, clip_high: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return the CISPO loss (MiniMax 2025), and which tokens' weights were clipped.

    It is the REINFORCE loss times a clipped, constant importance weight, so no token loses its gradient.
    """
    ratio = _ratio(logprobs - old_logprobs).detach()
    weight = _clip_ratio(ratio, clip, clip_high)
    return -weight * advantages * logprobs, weight != ratio


def sapo_loss(
    log_ratio: Tensor, advantages: Tensor, *, tau_positive: float = 1.0, tau_negative: float = 1.05
) -> Tensor:
    """Return the SAPO loss (Gao et al. 2025), which has a sigmoid gate in place of PPO's clip.

    At a ratio of 1 it has PPO's gradient.
    """
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * torch.sigmoid(tau * (_ratio(log_ratio) - 1)) * 4 / tau


def off_policy(log_ratio: Tensor, advantages: Tensor, lengths: Tensor, mask: Tensor, *, threshold: float) -> Tensor:
    """Return the tokens that off-policy sequence masking drops (DeepSeek-V3.2, 2025).

    Their advantage is negative, and the policy has already moved away from their completion: its mean `log_ratio` of
    current to sampled log-probs is below minus `threshold`.
    """
    return (advantages < 0) & (sequence_log_ratio(log_ratio, lengths, mask) < -threshold)


def importance_weights(learner_logprobs: Tensor, sampler_logprobs: Tensor, *, cap: float) -> Tensor:
    """Return truncated importance weights (Ionides 2008) for tokens from a sampler that differs from the learner."""
    return _ratio(learner_logprobs - sampler_logprobs, cap).detach()


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, *, clip: float | None = 0.2
) -> tuple[Tensor, Tensor]:
    """Return half the squared error of the values, and which tokens were clipped.

    With `clip`, the loss is the larger of that error and the error of a value kept within `clip` of the old one.
    """
    unclipped = (values - returns).square() / 2
    if clip is None:
        return unclipped, torch.zeros_like(unclipped, dtype=torch.bool)
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    clipped = (clipped_values - returns).square() / 2
    return unclipped.where(unclipped >= clipped, clipped), clipped > unclipped


def owners(lengths: Tensor, total: int) -> Tensor:
    """Return the index of each token's completion, (T,). `total` is T, which spares the host a wait for the GPU."""
    return torch.repeat_interleave(lengths, output_size=total)


def sequence_sum(values: Tensor, lengths: Tensor) -> Tensor:
    """Sum the values of each completion's tokens, from (T, ...) to (N, ...)."""
    sums = values.new_zeros(len(lengths), *values.shape[1:])
    return sums.index_add(0, owners(lengths, len(values)), values)


def sequence_mean(values: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """Return each completion's mean over its tokens in `mask`, (N,). It is 0 for a completion that has none."""
    return sequence_sum(values.where(mask, 0), lengths) / sequence_sum(mask.long(), lengths).clamp(min=1)


def last_tokens(lengths: Tensor) -> Tensor:
    """Return the index of each completion's last token, (N,)."""
    return lengths.cumsum(0) - 1


def loss_weights(mask: Tensor, lengths: Tensor, aggregation: Aggregation = "token", max_length: int = 1) -> Tensor:
    """Return each token's weight in an optimizer step's loss. Completions with no token in `mask` do not count.

    "token" is the mean over tokens (DAPO, Yu et al. 2025), "sequence" the mean of each completion's mean (GRPO,
    Shao et al. 2024), and "constant" divides each completion's sum by `max_length` (Dr. GRPO, Liu et al. 2025).
    """
    counts = sequence_sum(mask.long(), lengths)  # (N,)
    completions = counts.count_nonzero()
    denominators = {
        "token": counts.sum(),
        "sequence": completions * counts[owners(lengths, len(mask))],
        "constant": completions * max_length,
    }
    return mask / denominators[aggregation].clamp(min=1)
