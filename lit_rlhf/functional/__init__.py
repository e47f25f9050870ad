"""Advantages, losses and KL estimators, as pure functions of unpadded tensors.

A batch has N completions, which hold T tokens in all, one after another. `lengths` gives the tokens of each.
"""

from lit_rlhf.functional.advantages import (
    batch_scaled_advantages,
    decoupled_advantages,
    discounted_returns,
    gae,
    group_advantages,
    group_mean,
    leave_one_out_mean,
    tied,
    whiten,
)
from lit_rlhf.functional.losses import (
    adapt_kl_coef,
    cispo_loss,
    clipped_policy_loss,
    importance_weights,
    kl_abs,
    kl_k1,
    kl_k2,
    kl_k3,
    off_policy,
    sapo_loss,
    sequence_log_ratio,
    value_loss,
)
from lit_rlhf.functional.preferences import (
    best_and_worst,
    hinge_loss,
    ipo_loss,
    kto_loss,
    log_odds,
    sigmoid_loss,
    smoothed,
)
from lit_rlhf.functional.sequences import last_tokens, loss_weights, sequence_mean, sequence_sum
from lit_rlhf.functional.statistics import explained_variance, highest_share, pass_at_k

__all__ = [
    "adapt_kl_coef",
    "batch_scaled_advantages",
    "best_and_worst",
    "cispo_loss",
    "clipped_policy_loss",
    "decoupled_advantages",
    "discounted_returns",
    "explained_variance",
    "gae",
    "group_advantages",
    "group_mean",
    "highest_share",
    "hinge_loss",
    "importance_weights",
    "ipo_loss",
    "kl_abs",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "kto_loss",
    "last_tokens",
    "leave_one_out_mean",
    "log_odds",
    "loss_weights",
    "off_policy",
    "pass_at_k",
    "sapo_loss",
    "sequence_log_ratio",
    "sequence_mean",
    "sequence_sum",
    "sigmoid_loss",
    "smoothed",
    "tied",
    "value_loss",
    "whiten",
]
