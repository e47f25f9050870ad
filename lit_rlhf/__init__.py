"""PPO and GRPO for language and vision-language models, as PyTorch Lightning modules."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Each public name is imported from its module on first use. A reward's worker process, or a program that uses only
# `lit_rlhf.functional`, then does not load the rest of the package.
_DEFINING_MODULES = {
    "GRPO": "algorithms.grpo",
    "PPO": "algorithms.ppo",
    "SFT": "algorithms.sft",
    "RewardModeling": "algorithms.reward_modeling",
    "DPO": "algorithms.dpo",
    "KTO": "algorithms.kto",
    "OnlineDPO": "algorithms.online_dpo",
    "Distillation": "algorithms.distillation",
    "OnPolicyModule": "algorithms.on_policy",
    "RolloutCallback": "callbacks.rollout",
    "rewind": "history.rewinding",
    "ExperienceDataModule": "datamodules.experience",
    "ExampleDataModule": "datamodules.examples",
    "Source": "formats.sources",
    "Environment": "environments.base",
    "Step": "environments.base",
    "UsageError": "core.errors",
    "Batch": "experience",
    "Experience": "experience",
    "LoRA": "models.lora",
    "Vision": "models.processor",
    "ModuleAdapter": "models.adapter",
    "AsyncSampler": "generation.adapters",
    "VLLMSampler": "generation.vllm.sampler",
    "Episode": "types",
    "Prompt": "types",
    "Request": "types",
    "Sample": "types",
    "Sampler": "types",
    "Sampling": "types",
}
_PUBLIC_SUBMODULES = ("callbacks", "environments", "functional", "rewards", "strategies", "tasks")
__all__ = sorted(_DEFINING_MODULES)

if TYPE_CHECKING:  # Editors and type checkers need real imports. The `as` marks each name as exported.
    from lit_rlhf.algorithms.distillation import Distillation as Distillation
    from lit_rlhf.algorithms.dpo import DPO as DPO
    from lit_rlhf.algorithms.grpo import GRPO as GRPO
    from lit_rlhf.algorithms.kto import KTO as KTO
    from lit_rlhf.algorithms.on_policy import OnPolicyModule as OnPolicyModule
    from lit_rlhf.algorithms.online_dpo import OnlineDPO as OnlineDPO
    from lit_rlhf.algorithms.ppo import PPO as PPO
    from lit_rlhf.algorithms.reward_modeling import RewardModeling as RewardModeling
    from lit_rlhf.algorithms.sft import SFT as SFT
    from lit_rlhf.callbacks.rollout import RolloutCallback as RolloutCallback
    from lit_rlhf.core.errors import UsageError as UsageError
    from lit_rlhf.datamodules.examples import ExampleDataModule as ExampleDataModule
    from lit_rlhf.datamodules.experience import ExperienceDataModule as ExperienceDataModule
    from lit_rlhf.environments.base import Environment as Environment
    from lit_rlhf.environments.base import Step as Step
    from lit_rlhf.experience import Batch as Batch
    from lit_rlhf.experience import Experience as Experience
    from lit_rlhf.formats.sources import Source as Source
    from lit_rlhf.generation.adapters import AsyncSampler as AsyncSampler
    from lit_rlhf.generation.vllm.sampler import VLLMSampler as VLLMSampler
    from lit_rlhf.history.rewinding import rewind as rewind
    from lit_rlhf.models.adapter import ModuleAdapter as ModuleAdapter
    from lit_rlhf.models.lora import LoRA as LoRA
    from lit_rlhf.models.processor import Vision as Vision
    from lit_rlhf.types import Episode as Episode
    from lit_rlhf.types import Prompt as Prompt
    from lit_rlhf.types import Request as Request
    from lit_rlhf.types import Sample as Sample
    from lit_rlhf.types import Sampler as Sampler
    from lit_rlhf.types import Sampling as Sampling


def __getattr__(name: str) -> Any:
    """Import a public name or submodule when it is first asked for."""
    if name in _PUBLIC_SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _DEFINING_MODULES:
        module = importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}")
        return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_SUBMODULES]
