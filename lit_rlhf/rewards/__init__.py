"""Rewards. Any callable is one; these add weights and time limits, or are ready to use."""

from lit_rlhf.rewards.models import ClassifierReward, RewardModel
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.spans import align_spans

__all__ = ["ClassifierReward", "Reward", "RewardModel", "align_spans"]
