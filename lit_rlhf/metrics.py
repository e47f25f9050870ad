"""Weighted means over a round, across micro-batches and ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Experience
from lit_rlhf.functional import pass_at_k, tied
from lit_rlhf.functional.statistics import expert_load
from lit_rlhf.types import Ending, Sample, Score

Values = Tensor | float | Sequence[float]


class Meters:
    """Not a module, so that no strategy casts, shards or saves the sums."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # total and count; they stay on the device, so that a GPU never waits
        self._routed: Tensor | None = None  # (layers, experts)

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """NaN stands for "no value", and is left out like what `mask` hides."""
        values = torch.as_tensor(values).detach().float().flatten()
        counted = ~values.isnan() if mask is None else mask.to(values.device) & ~values.isnan()
        sums = torch.stack([values.where(counted, 0).sum(), counted.sum()])
        self._sums[name] = sums + self._sums[name].to(sums.device) if name in self._sums else sums

    def count_routed(self, counts: Tensor) -> None:
        """The tokens that each expert got. Its load is taken from the sum, so that micro-batches do not change it."""
        self._routed = counts.detach() if self._routed is None else self._routed + counts.detach()

    def collect(self, ranks: Ranks) -> dict[str, MeanMetric]:
        """The means since the last call. One collective serves all names, where each metric would make six."""
        sums, routed, self._sums, self._routed = self._sums, self._routed, {}, None
        means: dict[str, MeanMetric] = defaultdict(lambda: MeanMetric(sync_on_compute=False))
        own = {name: pair.tolist() for name, pair in sums.items()}, None if routed is None else routed.tolist()
        shares, counts = zip(*ranks.gather(own), strict=True)
        if (counts := torch.tensor([each for each in counts if each])).any():
            shares += ({f"experts/{name}": (float(value), 1) for name, value in expert_load(counts.sum(0)).items()},)
        for share in shares:
            for name, (total, count) in share.items():
                if count and not math.isnan(total):
                    means[name].update(total / count, count)
        return dict(sorted(means.items()))


def sample_metrics(
    groups: Sequence[Sequence[Sample]], tie_reward: str | None = None, *, has_rewards: bool = True
) -> dict[str, Values]:
    """Of the raw scores, before any clipping or penalty."""
    samples = [sample for group in groups for sample in group]
    experience = Experience.from_samples(groups)
    scores = experience.scores
    terms: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, term in sample.score.terms.items():
            terms[f"reward/{name}"].append(torch.nan if term is None else term)
    metrics: dict[str, Values] = {
        **terms,
        "reward/mean": scores,
        "reward/std": (scores - scores.nanmean()).square().nanmean().sqrt(),
        "reward/unscored": scores.isnan(),
        "completion/length": [torch.nan if sample.fault else sample.episode.num_chosen for sample in samples],
        "completion/truncated": experience.truncated,
        **_turn_metrics(samples),
    }
    if not has_rewards:
        return {name: values for name, values in metrics.items() if not name.startswith("reward/")}
    if len(samples) > len(groups):
        metrics["completion/tied"] = zero_variance_groups(groups, tie_reward)
    return metrics


def _turn_metrics(samples: Sequence[Sample]) -> dict[str, Values]:
    """For each episode."""
    played = [(sample.turns, sample.episode) for sample in samples if sample.turns]
    if not played:
        return {}
    counted = ("calls", "errors", "timeouts", "cut_replies", "seconds")
    return {
        "episode/turns": [sum(message["role"] == "assistant" for message in turns.messages) for turns, _ in played],
        "episode/reply_tokens": [len(each.ids) - each.num_chosen if turns.messages else 0 for turns, each in played],
        **{f"tools/{name}": [getattr(turns, name) for turns, _ in played] for name in counted},
        **{f"ended/{ending}": [turns.ended == ending for turns, _ in played] for ending in get_args(Ending)},
    }


def by_source(groups: Sequence[Sequence[Sample]]) -> dict[str, list[list[Sample]]]:
    """The groups of each task or source, where there are several."""
    found = defaultdict(list)
    for group in (group for group in groups if group[0].prompt.source):
        found[group[0].prompt.source].append(list(group))
    return found


def zero_variance_groups(groups: Sequence[Sequence[Sample]], reward: str | None = None) -> Tensor:
    """(groups,): whether one reward's scores, or else the totals, are all equal."""
    scores = [sample.score.of(reward) for group in groups for sample in group]
    sizes = torch.tensor([len(group) for group in groups])
    values = torch.tensor([torch.nan if score is None else score for score in scores], dtype=torch.float32)
    return tied(values, torch.repeat_interleave(sizes))[sizes.cumsum(0) - 1]


def pass_metrics(groups: Sequence[Sequence[Sample]], tests: Mapping[str, Callable[[Score], bool]]) -> dict[str, Values]:
    """pass@k for each power of 2 up to the group size, and for the group size. A test's key ends the metric's name."""
    size = len(groups[0])
    passed = {ending: [sum(test(each.score) for each in group) for group in groups] for ending, test in tests.items()}
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    return {f"pass@{k}{end}": [pass_at_k(size, count, k) for count in passed[end]] for end in passed for k in ks}
