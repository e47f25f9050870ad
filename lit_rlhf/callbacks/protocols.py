"""What callbacks read from a module that samples, and from its Trainer."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.experience import Experience
from lit_rlhf.metrics import Values
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.shaping import ScoreShaper
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.round import Group, Key, Round
from lit_rlhf.types import Prompt


class OnPolicyAlgorithm(Protocol):
    networks: Networks
    collector: Collector
    shaper: ScoreShaper
    seed: int
    prompt_format: dict[str, Any]
    kl_coef: float
    needs_reward: bool
    mask_truncated: bool
    importance_cap: float | None
    reference_refresh: int | None

    def verify_fast_paths(self) -> None: ...

    def prompt_room(self) -> int | None: ...

    def roll_out(self, prompts: Sequence[Prompt], *, key: Key, held_out: bool = False, **options: object) -> Round: ...

    def make_experience(self, groups: list[Group], schedule: ExperienceDataModule) -> Experience: ...

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None: ...

    def run_state(self) -> dict[str, Any]: ...

    def load_run_state(self, state: Mapping[str, Any]) -> None: ...


def on_policy(module: LightningModule) -> OnPolicyAlgorithm:
    return cast(OnPolicyAlgorithm, module)


def experience_data(trainer: Trainer) -> ExperienceDataModule:
    return trainer.datamodule  # type: ignore[attr-defined]
