"""Tools and environments, and adapters for other libraries' environments."""

from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.command import AgentCommand
from lit_rlhf.environments.openenv import OpenEnv
from lit_rlhf.environments.python_tool import PythonTool
from lit_rlhf.environments.reasoning_gym import ReasoningGym
from lit_rlhf.environments.textarena import TextArena
from lit_rlhf.environments.verifiers import Verifiers
from lit_rlhf.sandbox.runner import ProgramResult, Sandbox, SandboxError

__all__ = [
    "AgentCommand",
    "Environment",
    "OpenEnv",
    "ProgramResult",
    "PythonTool",
    "ReasoningGym",
    "Sandbox",
    "SandboxError",
    "Step",
    "TextArena",
    "Verifiers",
]
