"""The metrics of samples, and weighted means over a round, across micro-batches and ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, get_args

import torch
from torch import Tensor
from torchmetrics import MeanMetric

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import with_nan_for_none
from lit_rlhf.functional import pass_at_k, tied
from lit_rlhf.functional.statistics import expert_load
from lit_rlhf.types import Ending, PassTest, Sample

Values = Tensor | float | Sequence[float]
Groups = Sequence[Sequence[Sample]]


class Meters:
    """Sums for the means of metrics. It is not a module, so that no strategy casts, shards or saves them."""

    def __init__(self) -> None:
        # Each tensor holds a total and a count. They stay on the device, so that a GPU never waits for the host.
        self._sums: dict[str, Tensor] = {}
        self._routed_tokens: Tensor | None = None  # (layers, experts)

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None:
        """Add values to a mean. NaN stands for "no value", and is left out like what `mask` hides."""
        values = torch.as_tensor(values).detach().float().flatten()
        counted = ~values.isnan()
        if mask is not None:
            counted &= mask.to(values.device)
        self._add_sums(name, torch.stack([values.where(counted, 0).sum(), counted.sum()]))

    def _add_sums(self, name: str, sums: Tensor) -> None:
        if name in self._sums:
            sums = sums + self._sums[name].to(sums.device)
        self._sums[name] = sums

    def count_routed(self, counts: Tensor) -> None:
        """Add the tokens that each expert got. Its load is taken from the sum, so micro-batches do not change it."""
        counts = counts.detach()
        if self._routed_tokens is not None:
            counts = self._routed_tokens.to(counts.device) + counts
        self._routed_tokens = counts

    def copy(self) -> "Meters":
        """Return meters with the same sums. They share the tensors, which are never changed in place."""
        copied = Meters()
        copied._sums = dict(self._sums)
        copied._routed_tokens = self._routed_tokens
        return copied

    def state_dict(self) -> dict[str, Any]:
        """Return the sums as plain values."""
        routed_tokens = []
        if self._routed_tokens is not None:
            routed_tokens = self._routed_tokens.tolist()
        return {"sums": {name: sums.tolist() for name, sums in self._sums.items()}, "routed_tokens": routed_tokens}

    def add(self, state: Mapping[str, Any]) -> None:
        """Add the sums of a `state_dict` to these."""
        for name, sums in state["sums"].items():
            self._add_sums(name, torch.tensor(sums))
        if state["routed_tokens"]:
            self.count_routed(torch.tensor(state["routed_tokens"]))

    def collect(self, ranks: Ranks) -> dict[str, MeanMetric]:
        """Return the means since the last call. One collective serves all names, where each metric would make six."""
        own_state = self.state_dict()
        self._sums = {}
        self._routed_tokens = None

        states = ranks.gather(own_state)
        sums_by_rank = [state["sums"] for state in states]
        routed = torch.tensor([state["routed_tokens"] for state in states if state["routed_tokens"]])
        if routed.any():
            loads = expert_load(routed.sum(0))
            sums_by_rank.append({f"experts/{name}": [float(load), 1] for name, load in loads.items()})
        means: dict[str, MeanMetric] = defaultdict(lambda: MeanMetric(sync_on_compute=False))
        for sums in sums_by_rank:
            for name, (total, count) in sums.items():
                if count and not math.isnan(total):
                    means[name].update(total / count, count)
        return dict(sorted(means.items()))


def sample_metrics(groups: Groups, tie_reward: str | None = None, *, has_rewards: bool = True) -> dict[str, Values]:
    """Return the metrics of these samples. Those of rewards describe the raw scores, before any clipping or penalty."""
    samples = list(chain.from_iterable(groups))
    metrics: dict[str, Values] = {
        "completion/length": [math.nan if sample.fault else sample.trajectory.num_chosen for sample in samples],
        "completion/truncated": [sample.episode.truncated for sample in samples],
        **_turn_metrics(samples),
    }
    if not has_rewards:
        return metrics

    terms: dict[str, list[float | None]] = defaultdict(list)
    for sample in samples:
        for name, term in sample.score.terms.items():
            terms[name].append(term)
    for name, values in terms.items():
        metrics[f"reward/{name}"] = with_nan_for_none(values)
    for role in _roles_of(samples):
        metrics[f"reward/role/{role or 'unnamed'}"] = with_nan_for_none([_total_of(each, role) for each in samples])
    scores = with_nan_for_none([sample.score.total for sample in samples])
    metrics["reward/mean"] = scores
    metrics["reward/std"] = (scores - scores.nanmean()).square().nanmean().sqrt()
    metrics["reward/unscored"] = scores.isnan()
    if len(samples) > len(groups):
        metrics["completion/tied"] = zero_variance_groups(groups, tie_reward)
    return metrics


def _turn_metrics(samples: Sequence[Sample]) -> dict[str, Values]:
    """Return a value for each episode that has turns."""
    metrics: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        turns = sample.turns
        if turns is None:
            continue
        for ending in get_args(Ending):
            metrics[f"ended/{ending}"].append(turns.ended == ending)
        if turns.branches is not None:
            metrics["episode/turns"].append(turns.model_calls)
            metrics["episode/branches"].append(len(turns.branches))
            metrics["episode/refusals"].append(turns.refusals)
            metrics["tools/calls"].append(turns.calls)
            metrics["tools/seconds"].append(turns.seconds)
            continue
        reply_tokens = 0
        if turns.messages:  # An episode that never began holds one masked token.
            reply_tokens = len(sample.episode.ids) - sample.episode.num_chosen
        metrics["episode/turns"].append(sum(message["role"] == "assistant" for message in turns.messages))
        metrics["episode/reply_tokens"].append(reply_tokens)
        for name in ("calls", "errors", "timeouts", "cut_replies", "seconds"):
            metrics[f"tools/{name}"].append(getattr(turns, name))
    return dict(metrics)


def by_source(groups: Groups) -> dict[str, list[list[Sample]]]:
    """Return the groups of each task or source, where there are several."""
    groups_by_source = defaultdict(list)
    for group in groups:
        if group[0].prompt.source:
            groups_by_source[group[0].prompt.source].append(list(group))
    return groups_by_source


def zero_variance_groups(groups: Groups, reward: str | None = None) -> Tensor:
    """Return for each group whether one reward's scores, or else the totals of each role, are all equal.

    If that reward has scored none of a group, as when it is meant for other rows, the totals decide.
    """
    samples = list(chain.from_iterable(groups))
    columns: list[list[float | None]] = [[]]
    for group in groups:
        has_scored = any(sample.score.of(reward) is not None for sample in group)
        columns[0] += [sample.score.of(reward if has_scored else None) for sample in group]
    if reward is None and _roles_of(samples):
        roles = {*_roles_of(samples), *chain.from_iterable(map(_played_roles, samples))}
        columns = []
        for role in roles:
            columns.append([_total_of(each, role) if role in _played_roles(each) else None for each in samples])
    sizes = torch.tensor([len(group) for group in groups])
    last_rows = sizes.cumsum(0) - 1
    are_tied = [tied(with_nan_for_none(scores), torch.repeat_interleave(sizes))[last_rows] for scores in columns]
    return torch.stack(are_tied).all(0)


def _roles_of(samples: Sequence[Sample]) -> list[str]:
    """Return the roles for which an agent has reported a score."""
    return sorted(set().union(*(sample.score.by_role for sample in samples)))


def _played_roles(sample: Sample) -> set[str]:
    return {sequence.role for sequence in sample.trajectory.sequences if sequence.episode.num_chosen}


def _total_of(sample: Sample, role: str) -> float | None:
    """Return a role's score. One that has played without a score of its own, as at a limit, has the episode's."""
    if role not in sample.score.by_role and role in _played_roles(sample):
        return sample.score.total
    return sample.score.by_role.get(role)


def pass_metrics(groups: Groups, tests: Mapping[str, PassTest]) -> dict[str, Values]:
    """Return pass@k for the group size and each power of 2 up to it. A test's key ends the metric's name."""
    size = len(groups[0])
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    metrics: dict[str, Values] = {}
    for ending, passes in tests.items():
        counts = [sum(bool(passes(sample.score)) for sample in group) for group in groups]
        for k in ks:
            metrics[f"pass@{k}{ending}"] = [pass_at_k(size, count, k) for count in counts]
    return metrics
