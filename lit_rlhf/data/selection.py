"""Prompt selection: what each prompt's groups have scored so far, and which prompts a round skips for that.

The prompts come in their usual order, pass after pass. Under adaptive selection, each is sampled with the probability
that its group will have scores that differ, as far as its earlier groups tell. The others are skipped for this pass.

Three numbers locate a prompt. Its `position` counts the prompts that the run has sampled before it. Its `place` counts
those before it in its `lane`, skipped ones included. A lane is one source of a weighted mixture, or else all the data.
The history knows a prompt by its `key`, which is the same in every pass.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.metrics import Groups, zero_variance_groups
from lit_rlhf.types import PassTest, Prompt, Sample

PromptSelection = Literal["uniform", "adaptive"]
Solved = Literal["any", "never", "sometimes", "always", "unscored"]

MIN_PROBABILITY = 1 / 16
_RATE_SCALE = 254  # A rate from 0 to 1 is stored in one byte, as an integer up to this.
_NO_RATE = 255
_MAX_SAMPLE_COUNT = 2**16 - 1  # Counting stops here.


class PromptHistory:
    """A row for each prompt that has been sampled, sorted by the prompt's key. With one reward, both take 15 bytes.

    A row's fields are:

    - `variance_rate`: the moving average of whether its group's scores differed. The latest group has half the weight.
    - `samples`, `solved`: its completions that were judged, and those that passed.
    - `task`: the index of its task's name in `tasks`.
    - `scores`: the latest group's mean total, followed by the mean of each reward, as the bits of bf16 numbers.
    """

    def __init__(self, reward_names: Sequence[str]) -> None:
        self.reward_names = list(reward_names)
        self.tasks: list[str] = []
        fields: list[Any] = [("variance_rate", "u1"), ("samples", "<u2"), ("solved", "<u2"), ("task", "<u2")]
        fields.append(("scores", "<i2", (1 + len(reward_names),)))
        self._rows = np.zeros(0, dtype=fields)
        self._keys = np.zeros(0, dtype="<u4")

    def __len__(self) -> int:
        return len(self._keys)

    def probability(self, key: int) -> float:
        """Return the probability with which adaptive selection samples a prompt. It is 1 for a new prompt."""
        row = self._row(key)
        if row is None or row["variance_rate"] == _NO_RATE:
            return 1.0
        return max(MIN_PROBABILITY, int(row["variance_rate"]) / _RATE_SCALE)

    def latest(self, key: int) -> tuple[str, np.ndarray] | None:
        """Return a prompt's task and the `mean_scores` of its latest group, or None for a new prompt."""
        row = self._row(key)
        if row is None:
            return None
        scores = torch.tensor(row["scores"].tolist(), dtype=torch.int16).view(torch.bfloat16)
        return self.tasks[row["task"]], scores.double().numpy()

    def counts(self, solved: Solved) -> dict[int, dict[str, int]]:
        """Return `samples` and `solved` by key, for the prompts that were solved never, sometimes or always."""
        unscored = self._rows["samples"] == 0
        never = ~unscored & (self._rows["solved"] == 0)
        always = ~unscored & (self._rows["solved"] == self._rows["samples"])
        masks = {"never": never, "always": always, "unscored": unscored, "sometimes": ~(unscored | never | always)}
        counts = {}
        for index in np.flatnonzero(masks.get(solved, np.ones(len(self), dtype=bool))):
            row = self._rows[index]
            counts[int(self._keys[index])] = {"samples": int(row["samples"]), "solved": int(row["solved"])}
        return counts

    def add(self, keys: Sequence[int], groups: Groups, tie_reward: str | None, is_solved: PassTest) -> None:
        """Record a group of each prompt."""
        self._add_rows(keys)
        for key, group, has_zero_variance in zip(keys, groups, zero_variance_groups(groups, tie_reward), strict=True):
            row = self._row(key)
            assert row is not None
            # If errors have left fewer than two scores, that says nothing about the prompt.
            if sum(not (sample.fault or sample.score.failures) for sample in group) > 1:
                row["variance_rate"] = _updated_rate(int(row["variance_rate"]), has_variance=not has_zero_variance)
            verdicts = [is_solved(sample.score) for sample in group]
            judged = len(verdicts) - verdicts.count(None)
            if int(row["samples"]) + judged <= _MAX_SAMPLE_COUNT:
                row["samples"] += judged
                row["solved"] += verdicts.count(True)
            row["task"] = self._index_of_task(group[0].prompt.source)
            row["scores"] = torch.from_numpy(self.mean_scores(group)).bfloat16().view(torch.int16).numpy()

    def mean_scores(self, group: Sequence[Sample]) -> np.ndarray:
        """Return a group's mean total and the mean of each reward. A reward that scored nothing has the mean NaN."""
        table = [[sample.score.total, *map(sample.score.terms.get, self.reward_names)] for sample in group]
        return torch.from_numpy(np.array(table, dtype=float)).nanmean(0).numpy()

    def _row(self, key: int) -> np.void | None:
        """Return a prompt's row, or None if it has none. Writing to the row changes the history."""
        index = self._keys.searchsorted(np.uint32(key))
        if index < len(self._keys) and self._keys[index] == key:
            return self._rows[index]
        return None

    def _add_rows(self, keys: Sequence[int]) -> None:
        new_keys = np.array(sorted({key for key in keys if self._row(key) is None}), dtype=self._keys.dtype)
        new_rows = np.zeros(len(new_keys), dtype=self._rows.dtype)
        new_rows["variance_rate"] = _NO_RATE
        indices = self._keys.searchsorted(new_keys)
        self._keys = np.insert(self._keys, indices, new_keys)
        as_bytes = f"V{self._rows.itemsize}"  # numpy copies plain bytes faster than fields.
        self._rows = np.insert(self._rows.view(as_bytes), indices, new_rows.view(as_bytes)).view(new_rows.dtype)

    def _index_of_task(self, task: str) -> int:
        if task not in self.tasks:
            self.tasks.append(task)
        return self.tasks.index(task)

    def state_dict(self) -> dict[str, Any]:
        return {
            "reward_names": list(self.reward_names),
            "tasks": list(self.tasks),
            "keys": torch.tensor(self._keys.view(np.uint8)),
            "rows": torch.tensor(self._rows.view(np.uint8)),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "PromptHistory":
        history = cls(state["reward_names"])
        history.tasks = list(state["tasks"])
        history._keys = np.frombuffer(state["keys"].cpu().numpy().tobytes(), history._keys.dtype).copy()
        history._rows = np.frombuffer(state["rows"].cpu().numpy().tobytes(), history._rows.dtype).copy()
        return history


def _updated_rate(rate: int, *, has_variance: bool) -> int:
    latest = _RATE_SCALE if has_variance else 0
    if rate == _NO_RATE:
        return latest
    return (rate + latest + 1) // 2


@dataclass(kw_only=True)
class Choice:
    """The prompt that was chosen for one position of the run.

    Attributes:
        probability: The probability that it had of being chosen.
        skipped: The keys of the prompts that were skipped since the choice before it in its lane.
    """

    lane: int
    place: int
    key: int
    probability: float
    skipped: list[int]


class PromptSelector:
    """Chooses the prompt for each position of a run. Every rank has one, and they all choose alike.

    A choice is made once, and kept until its round has been recorded. A round that is begun again, after an error or a
    resume, thus gets the same prompts, although the history may have grown since.

    Attributes:
        cursor: The number of groups that have been recorded, and so the position of the next.
    """

    def __init__(self, reward_names: Sequence[str], cursor: int = 0) -> None:
        self.history = PromptHistory(reward_names)
        self.cursor = cursor
        self._choices: list[Choice] = []  # These are for the positions from `cursor` on.
        self._skipped_by_lane: Counter[int] = Counter()

    def take(self, data: PromptDataModule, position: int, count: int, *, seed: int, adaptive: bool) -> list[Prompt]:
        """Return the `count` training prompts from this position on."""
        start = position - self.cursor
        self.choose(data, start + count, seed=seed, adaptive=adaptive)
        choices = self._choices[start : start + count]
        for choice in choices:  # A run that resumes with another seed has other prompts at these places.
            choice.key = data.key_at(choice.lane, choice.place, seed)
        return data.prompts_at([(choice.lane, choice.place) for choice in choices], seed)

    def choose(self, data: PromptDataModule, count: int, *, seed: int, adaptive: bool) -> None:
        """Choose prompts until the `count` positions from `cursor` on each have one."""
        while len(self._choices) < count:
            lane, place = data.lane_of(self.cursor + len(self._choices))
            place += self._skipped_by_lane[lane]
            skipped = []
            while True:
                key = data.key_at(lane, place, seed)
                probability = self.history.probability(key) if adaptive else 1.0
                if derive_seed(seed, "selection", lane, place) < probability * 2**63:  # A derived seed has 63 bits.
                    break
                skipped.append(key)
                place += 1
            self._choices.append(Choice(lane=lane, place=place, key=key, probability=probability, skipped=skipped))
            self._skipped_by_lane[lane] += len(skipped)

    def record(self, groups: Groups, tie_reward: str | None, is_solved: PassTest) -> None:
        """Add the groups of the next prompts to the history, and move the cursor past them."""
        if not groups:
            return
        self.history.add([choice.key for choice in self._choices[: len(groups)]], groups, tie_reward, is_solved)
        del self._choices[: len(groups)]
        self.cursor += len(groups)

    @property
    def stream_position(self) -> int:
        """How many of a stream's prompts have been recorded or skipped. None of those is needed again."""
        skipped_later = sum(len(choice.skipped) for choice in self._choices)
        return self.cursor + self._skipped_by_lane[0] - skipped_later

    def skipped_share(self, count: int) -> float:
        """Return the share of the prompts that were skipped while the next `count` were chosen."""
        skipped = sum(len(choice.skipped) for choice in self._choices[:count])
        return skipped / (skipped + count)

    def estimate_uniform_rewards(self, groups: Groups) -> dict[str, float]:
        """Estimate the reward metrics that the next groups would have had if no prompt had been skipped.

        A skipped prompt counts with its old scores. One that was chosen with the probability p counts as
        old + (new - old) / p. On average, that makes up for the changes that the skipped prompts hide. This is the
        difference estimator of survey sampling.
        """
        choices = self._choices[: len(groups)]
        if all(choice.probability == 1 and not choice.skipped for choice in choices):
            return {}
        terms = self._terms(choices, groups)
        names = ["reward/mean", *(f"reward/{name}" for name in self.history.reward_names)]
        metrics = dict(zip(names, _weighted_means(terms), strict=True))
        for task in {term.task for term in terms} - {""}:
            means = _weighted_means([term for term in terms if term.task == task])
            metrics |= {f"train/{task}/{name}": mean for name, mean in zip(names, means, strict=True)}
        return metrics

    def _terms(self, choices: Sequence[Choice], groups: Groups) -> list["_Term"]:
        """Return a term for each chosen or skipped prompt, weighted so that each lane keeps its share of the round."""
        chosen_by_lane = Counter(choice.lane for choice in choices)
        considered_by_lane: Counter[int] = Counter()
        for choice in choices:
            considered_by_lane[choice.lane] += 1 + len(choice.skipped)
        terms = []
        for choice, group in zip(choices, groups, strict=True):
            weight = chosen_by_lane[choice.lane] / considered_by_lane[choice.lane]
            scores = self.history.mean_scores(group)
            latest = self.history.latest(choice.key)
            if latest:
                _, old_scores = latest
                scores += np.nan_to_num(scores - old_scores) * (1 / choice.probability - 1)
            terms.append(_Term(group[0].prompt.source, scores, weight))
            # A skipped prompt is unknown if the history has been cleared since.
            for task, old_scores in filter(None, map(self.history.latest, choice.skipped)):
                terms.append(_Term(task, old_scores, weight))
        return terms

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.state_dict(),
            "choices": [dict(vars(choice)) for choice in self._choices],
            "skipped_by_lane": list(self._skipped_by_lane.items()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = PromptHistory.from_state_dict(state["history"])
        self._choices = [Choice(**choice) for choice in state["choices"]]
        self._skipped_by_lane = Counter(dict(state["skipped_by_lane"]))


@dataclass(frozen=True)
class _Term:
    """One prompt's part in the estimate of a round's rewards. `scores` is laid out as `mean_scores` is."""

    task: str
    scores: np.ndarray
    weight: float


def _weighted_means(terms: Sequence[_Term]) -> list[float]:
    """Return the mean of each score, without the NaNs. It is NaN if there are no others."""
    scores = torch.from_numpy(np.stack([term.scores for term in terms]))
    weights = torch.tensor([[term.weight] for term in terms]) * ~scores.isnan()
    return ((scores * weights).nansum(0) / weights.sum(0)).tolist()
