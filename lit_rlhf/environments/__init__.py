"""Tools and environments, and adapters for other libraries' environments."""

from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.openenv import OpenEnv
from lit_rlhf.environments.reasoning_gym import ReasoningGym
from lit_rlhf.environments.textarena import TextArena

__all__ = ["Environment", "OpenEnv", "ReasoningGym", "Step", "TextArena"]
