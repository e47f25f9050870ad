"""What a collector hands back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import printable
from lit_rlhf.types import Sample

Group = list[Sample]  # the completions of one prompt
Key = tuple[int | str, ...]  # the run's seed, and what the samples are for


class Round(list[Group]):
    """The scored groups to train on, one for each prompt.

    Attributes:
        version: Of the weights that sampled it: the number of optimizer steps that they had taken.
        sampled: Every group in the order of the prompts, with the tied ones that were replaced.
        reward_metrics: What the rewards counted or logged.
        seconds: What sampling and scoring took on this rank.
    """

    def __init__(
        self,
        groups: Iterable[Group],
        *,
        version: int,
        sampled: list[Group] | None = None,
        reward_metrics: Mapping[str, list[float]] | None = None,
        seconds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(groups)
        self.version, self.sampled = version, sampled or list(self)
        self.reward_metrics, self.seconds = dict(reward_metrics or {}), dict(seconds or {})

    @property
    def groups(self) -> list[Group]:
        return list(self)


class OnlyFaults(UsageError):
    """The environment failed in every episode."""


def require_played(groups: Iterable[Group]) -> None:
    faults = Counter(sample.fault for group in groups for sample in group)
    if "" not in faults:
        cause = printable(faults.most_common(1)[0][0])
        raise OnlyFaults(f"The environment failed in all {faults.total()} episodes. The most common cause: {cause}")


@dataclass(frozen=True)
class TrainerState:
    """How far the run is. These are the fields of transformers' class that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
