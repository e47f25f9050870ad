"""The maths, as pure functions of unpadded tensors: N completions that hold T tokens in all, one after another."""

from lit_rlhf.functional.advantages import (
    discounted_returns,
    gae,
    group_advantages,
    group_mean,
    leave_one_out_mean,
    tied,
    whiten,
)
from lit_rlhf.functional.kl import adapt_kl_coef, kl_abs, kl_k1, kl_k2, kl_k3
from lit_rlhf.functional.losses import (
    cispo_loss,
    clipped_policy_loss,
    importance_weights,
    sequence_log_ratio,
    value_loss,
)
from lit_rlhf.functional.sequences import last_tokens, loss_weights, sequence_mean, sequence_sum
from lit_rlhf.functional.statistics import explained_variance, pass_at_k

__all__ = [
    "adapt_kl_coef",
    "cispo_loss",
    "clipped_policy_loss",
    "discounted_returns",
    "explained_variance",
    "gae",
    "group_advantages",
    "group_mean",
    "importance_weights",
    "kl_abs",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "last_tokens",
    "leave_one_out_mean",
    "loss_weights",
    "pass_at_k",
    "sequence_log_ratio",
    "sequence_mean",
    "sequence_sum",
    "tied",
    "value_loss",
    "whiten",
]
