"""Baselines and advantages. A score of NaN means "no score", and is left out of every statistic.

`scores` and `groups` have one entry for each completion. Completions with the same number in `groups` form a group.
"""

import torch
from torch import Tensor


def group_advantages(scores: Tensor, groups: Tensor, *, scale: bool = True, eps: float = 1e-6) -> Tensor:
    """Return each score minus its group's mean, over the group's sample standard deviation (GRPO, Shao et al. 2024).

    Dr. GRPO (Liu et al. 2025) does not `scale`. The advantage is exactly 0 without a score and in a zero-variance
    group.
    """
    advantages = scores.double() - group_mean(scores.double(), groups)
    if scale:
        count = _group_sum(~scores.isnan(), groups)
        variance = _group_sum(advantages**2, groups) / (count - 1).clamp(min=1)
        advantages = advantages / (variance.sqrt() + eps)
    return advantages.masked_fill(scores.isnan() | tied(scores, groups), 0).float()


def batch_scaled_advantages(
    scores: Tensor, groups: Tensor, *, eps: float = 1e-6, roles: Tensor | None = None
) -> Tensor:
    """Return each score minus its group's mean, over the sample standard deviation of all scores.

    This is the advantage of Lite PPO (Liu et al. 2025). With `roles`, a difference between their means adds nothing to
    the deviation.
    """
    advantages = group_advantages(scores, groups, scale=False)
    if roles is not None:
        scores = scores.double() - group_mean(scores.double(), roles)
    valid_scores = scores[~scores.isnan()].double()
    if len(valid_scores) < 2:
        return advantages
    return advantages / (float(valid_scores.std()) + eps)


def decoupled_advantages(terms: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """Return advantages (N,) from the separate rewards in `terms`, (N, rewards), as in GDPO (Liu et al. 2026).

    Each reward is standardised within its group, and then their weighted sum is standardised over all completions.
    """
    total = sum(weight * group_advantages(term, groups) for term, weight in zip(terms.T, weights, strict=True))
    is_unscored = terms.isnan().all(1)
    return batch_scaled_advantages(torch.where(is_unscored, torch.nan, total), groups)


def group_mean(scores: Tensor, groups: Tensor) -> Tensor:
    """Return the mean score of each completion's group."""
    count = _group_sum(~scores.isnan(), groups)
    return (_group_sum(scores, groups) / count.clamp(min=1)).to(scores.dtype)


def leave_one_out_mean(scores: Tensor, groups: Tensor) -> Tensor:
    """Return the mean of the other scores in each completion's group (RLOO, Ahmadian et al. 2024).

    In a zero-variance group this is exactly the completion's own score.
    """
    is_scored = ~scores.isnan()
    other_count = _group_sum(is_scored, groups) - is_scored.double()
    other_sum = _group_sum(scores, groups) - scores.double().nan_to_num(0)
    mean = other_sum / other_count.clamp(min=1)
    return scores.where(tied(scores, groups), mean.to(scores.dtype))


def tied(scores: Tensor, groups: Tensor) -> Tensor:
    """Return True for each completion of a zero-variance group.

    Such a group has fewer than two different scores, so there is nothing to learn from it.
    """
    scores = scores.double()
    highest = _group_max(scores, groups)
    lowest = -_group_max(-scores, groups)
    return highest <= lowest


def _group_sum(values: Tensor, groups: Tensor) -> Tensor:
    """Return the sum over each completion's group. It is float64, so that rounding errors do not pass for signal."""
    _, index = groups.unique(return_inverse=True)
    sums = values.new_zeros(len(values), dtype=torch.float64).index_add(0, index, values.double().nan_to_num(0))
    return sums[index]


def _group_max(values: Tensor, groups: Tensor) -> Tensor:
    """Return the maximum over each completion's group. It is -inf for a group that holds only NaN."""
    _, index = groups.unique(return_inverse=True)
    values = values.where(~values.isnan(), -torch.inf)
    maxima = torch.full_like(values, -torch.inf).scatter_reduce(0, index, values, "amax")
    return maxima[index]


def whiten(values: Tensor, mask: Tensor | None = None, *, eps: float = 1e-8, roles: Tensor | None = None) -> Tensor:
    """Return the values with zero mean and unit sample variance over the entries in `mask`, and 0 elsewhere.

    With a number for each entry in `roles`, the entries of each role get zero mean, and all share one scale.
    """
    if mask is None:
        mask = torch.ones_like(values, dtype=torch.bool)
    if roles is not None:
        centred = values.double() - group_mean(values.double().where(mask, torch.nan), roles)
        return whiten(centred, mask, eps=eps).to(values.dtype)
    kept = values[mask].double()
    if len(kept) < 2:
        return torch.zeros_like(values)
    whitened = (values.double() - kept.mean()) / (kept.var() + eps).sqrt()
    return whitened.where(mask, 0).to(values.dtype)


def gae(
    rewards: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    mask: Tensor | None = None,
    previous: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return advantages and returns, (T,) each, by generalised advantage estimation (Schulman et al. 2016).

    `values[t]` is the value before token t is sampled, and nothing follows a completion's end. Tokens outside `mask`
    take no time step: their values are ignored, and their rewards go to the last token before them that is inside.

    For completions that branch, `previous` gives the index of the token before each on its branch, or -1. Nothing then
    follows a branch's end, and where several branches go on from a token, it gets the mean of what they would give it.
    """
    if mask is None:
        mask = torch.ones_like(rewards, dtype=torch.bool)
    values = values.where(mask, 0)
    if previous is not None:
        advantages = _gae_along_branches(rewards, values, mask, previous, gamma, lam)
        return advantages, advantages + values
    advantages = torch.zeros_like(rewards)
    starts = lengths.cumsum(0) - lengths

    # Walk backwards through all N completions at once. These hold one number for each.
    next_value = rewards.new_zeros(len(lengths))
    next_advantage = rewards.new_zeros(len(lengths))
    pending_reward = rewards.new_zeros(len(lengths))
    for step in reversed(range(int(lengths.max()))):
        has_token = lengths > step
        tokens = (starts + step).where(has_token, 0)
        is_action = has_token & mask[tokens]
        pending_reward = pending_reward + rewards[tokens].where(has_token, 0)
        td_error = pending_reward + gamma * next_value - values[tokens]
        advantage = td_error + gamma * lam * next_advantage
        advantages[tokens[is_action]] = advantage[is_action]
        next_value = values[tokens].where(is_action, next_value)
        next_advantage = advantage.where(is_action, next_advantage)
        pending_reward = pending_reward.masked_fill(is_action, 0)
    return advantages, advantages + values


def _gae_along_branches(
    rewards: Tensor, values: Tensor, mask: Tensor, previous: Tensor, gamma: float, lam: float
) -> Tensor:
    """Return the advantages, working back from the deepest tokens of all branches at once."""
    depths = sums_along_branches(torch.ones_like(previous), previous) - 1
    levels = depths.argsort(stable=True).split(depths.bincount().tolist())
    followers = (previous + 1).bincount(minlength=len(previous) + 1)[1:].clamp(min=1)
    futures = torch.zeros_like(rewards)  # For each token, this adds up what its followers hand back.
    for tokens in reversed(levels[1:]):
        target = rewards[tokens] + futures[tokens] / followers[tokens]
        after_action = gamma * (values[tokens] + lam * (target - values[tokens]))
        futures.index_add_(0, previous[tokens], after_action.where(mask[tokens], target))
    return (rewards + futures / followers - values).where(mask, 0)


def sums_along_branches(values: Tensor, previous: Tensor) -> Tensor:
    """Return for each token the sum of `values` from its branch's start up to itself. `previous` is as in `gae`."""
    while (has_previous := previous >= 0).any():  # Each turn doubles the stretch that a sum covers.
        values = values + values[previous].where(has_previous, 0)
        previous = previous[previous].where(has_previous, -1)
    return values


def branch_ends(previous: Tensor) -> Tensor:
    """Return the indices of the tokens that no token follows. `previous` is as in `gae`."""
    followers = (previous + 1).bincount(minlength=len(previous) + 1)[1:]
    return (followers == 0).nonzero()[:, 0]


def discounted_returns(
    rewards: Tensor,
    lengths: Tensor,
    *,
    gamma: float = 1.0,
    mask: Tensor | None = None,
    previous: Tensor | None = None,
) -> Tensor:
    """Return the reward still to come at each token, (T,). Whitened, it is the advantage of REINFORCE++ (Hu 2025)."""
    _, returns = gae(rewards, torch.zeros_like(rewards), lengths, gamma=gamma, lam=1.0, mask=mask, previous=previous)
    return returns
