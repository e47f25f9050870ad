"""A round as every rank holds it, and how its groups come together from the ranks and from several tries."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import printable
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import joined_lists
from lit_rlhf.metrics import zero_variance_groups
from lit_rlhf.types import Prompt, Sample

Group = list[Sample]  # The completions of one prompt.
Key = tuple[int | str, ...]  # The run's seed, and what the samples are for.
_CHANGED_BY_ENVIRONMENTS = ("ids", "text", "content", "prefill", "images")  # These are fields of a prompt.
_MIN_TOKENS_TO_COMPRESS = 512  # A shorter episode is sent faster as it is.


@dataclass(frozen=True, kw_only=True)
class Round:
    """The scored groups of one round. To train on fewer, use `dataclasses.replace(round, groups=...)`.

    Attributes:
        groups: The groups to train on, one for each prompt.
        version: The optimizer steps that the weights had taken when they sampled it.
        sampled: Every group in the order of the prompts, with the zero-variance groups that were replaced.
        reward_metrics: What the rewards counted or logged.
        seconds: What sampling and scoring took on this rank.
    """

    groups: list[Group]
    version: int
    sampled: list[Group]
    reward_metrics: Mapping[str, list[float]] = field(default_factory=dict)
    seconds: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainerState:
    """How far the run is. These are the fields of transformers' class that reward functions read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


class AllEpisodesFailed(UsageError):
    """The environment failed in every episode."""


def require_a_whole_episode(groups: Iterable[Group]) -> None:
    """Raise with the most common cause if an environment error ended every episode."""
    samples = list(chain.from_iterable(groups))
    causes = Counter(sample.fault for sample in samples)
    if "" not in causes:
        ((cause, _),) = causes.most_common(1)
        subject = "agent" if samples[0].branches is not None else "environment"
        raise AllEpisodesFailed(
            f"The {subject} failed in all {causes.total()} episodes. The most common cause: {printable(cause)}"
        )


def gather_groups(
    ranks: Ranks, prompts: Sequence[Prompt], group_size: int, samples: Sequence[Sample], metrics: Mapping[str, list]
) -> tuple[list[Group], dict[str, list[float]]]:
    """Return the groups and the rewards' metrics of all ranks. `samples` are those of this rank's prompts."""
    if ranks.size > 1:
        samples = [_compressed(sample) for sample in samples]
    gathered = ranks.gather(([_without_prompt(sample) for sample in samples], metrics))
    samples_by_rank = [iter(sent) for sent, _ in gathered]
    groups = []
    for place, prompt in enumerate(prompts):
        sent = islice(samples_by_rank[place % ranks.size], group_size)
        groups.append([_with_prompt(prompt, fields, changes) for fields, changes in sent])
    return groups, _merged(metrics for _, metrics in gathered)


def _without_prompt(sample: Sample) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a sample's fields, and those of its prompt that an environment may have changed.

    Every rank has the prompts already, and their columns may hold objects that cannot be sent.
    """
    fields = {name: value for name, value in vars(sample).items() if name != "prompt"}
    if sample.turns is None:
        return fields, {}
    return fields, {name: getattr(sample.prompt, name) for name in _CHANGED_BY_ENVIRONMENTS}


def _with_prompt(prompt: Prompt, fields: dict[str, Any], changes: dict[str, Any]) -> Sample:
    if changes:
        prompt = Prompt(columns=prompt.columns, source=prompt.source, **changes)
    return Sample(prompt=prompt, **fields)


def _compressed(sample: Sample) -> Sample:
    """Return a sample that is only good for pickling, and that unpickles as an equal of this one.

    Every rank unpickles the whole round, which takes a step for each number. An action mask and an environment's
    rewards seldom change from token to token, so they are sent as runs of equal values.
    """
    episode = sample.episode
    if len(episode.ids) < _MIN_TOKENS_TO_COMPRESS:
        return sample
    episode = replace(episode, chosen=as_runs(episode.chosen, bool))
    score = replace(sample.score, per_token=as_runs(sample.score.per_token, np.float64))
    turns = sample.turns and replace(sample.turns, rewards=as_runs(sample.turns.rewards, np.float64))
    return replace(sample, episode=episode, score=score, turns=turns)


@dataclass
class Runs:
    """A list that is pickled as its runs of equal values, and that unpickles as a plain list."""

    values: list
    lengths: list[int]

    def __reduce__(self) -> tuple[Callable[..., list], tuple]:
        return from_runs, (self.values, self.lengths)


def as_runs(values: list | None, dtype: type) -> Any:
    """Return the `Runs` of a list, or the list itself if that is shorter."""
    if not values:
        return values
    array = joined_lists([values], dtype)
    bits = array.view(f"u{array.itemsize}")  # Compared as numbers, 0.0 and -0.0 would be one run.
    starts = np.flatnonzero(np.append(True, bits[1:] != bits[:-1]))
    if 8 * len(starts) > len(values):  # Such short runs would take longer.
        return values
    return Runs(array[starts].tolist(), np.diff(starts, append=len(values)).tolist())


def from_runs(values: list, lengths: list[int]) -> list:
    result = []
    for value, length in zip(values, lengths, strict=True):
        result += [value] * length
    return result


def joined(parts: Sequence[Round]) -> Round:
    """Return one round with the groups of all these parts, which the same weights sampled."""
    groups = list(chain.from_iterable(part.groups for part in parts))
    return Round(
        groups=groups,
        version=parts[0].version,
        sampled=groups,
        reward_metrics=_merged(part.reward_metrics for part in parts),
        seconds={phase: sum(part.seconds[phase] for part in parts) for phase in parts[0].seconds},
    )


def count_with_variance(round_: Round, reward: str | None) -> int:
    """Return the number of groups in which one reward's scores, or else the totals, differ."""
    return int((~zero_variance_groups(round_.groups, reward)).sum())


def best_groups(round_: Round, count: int, reward: str | None) -> Round:
    """Keep `count` groups: first those whose scores differ, and last those in which every environment failed."""
    has_zero_variance = zero_variance_groups(round_.groups, reward).tolist()

    def rank_of(index: int) -> tuple[bool, bool]:
        return has_zero_variance[index], all(sample.fault for sample in round_.groups[index])

    order = sorted(range(len(round_.groups)), key=rank_of)
    return replace(round_, groups=[round_.groups[index] for index in order[:count]])


def _merged(parts: Iterable[Mapping[str, list[float]]]) -> dict[str, list[float]]:
    merged: dict[str, list[float]] = defaultdict(list)
    for part in parts:
        for name, values in part.items():
            merged[name] += values
    return dict(merged)
