"""Rewards. Any callable is a reward. `Reward` adds a weight and time limits, and the other classes are ready to use."""

from lit_rlhf.rewards.code import CodeReward
from lit_rlhf.rewards.judge import JudgeReward
from lit_rlhf.rewards.maths import MathReward
from lit_rlhf.rewards.models import ClassifierReward, RewardModel
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.rules import LengthReward, RepetitionReward, ThinkFormatReward
from lit_rlhf.rewards.spans import align_spans
from lit_rlhf.rewards.verl import VerlReward

__all__ = [
    "ClassifierReward",
    "CodeReward",
    "JudgeReward",
    "LengthReward",
    "MathReward",
    "RepetitionReward",
    "Reward",
    "RewardModel",
    "ThinkFormatReward",
    "VerlReward",
    "align_spans",
]
