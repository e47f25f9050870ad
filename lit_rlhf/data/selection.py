"""Prompt selection: what each prompt's groups have scored so far, and which prompts a round skips for that.

The prompts come in their usual order, pass after pass. Under adaptive selection, a prompt may be skipped for one pass
if it is more likely than the others to give a zero-variance group. Its own earlier groups are evidence for that, and so
are those of its stratum: the prompts of the same source and task that are about as long.

Three numbers locate a prompt. Its `position` counts the prompts that the run has sampled before it. Its `place` counts
those before it in its `lane`, skipped ones included. A lane is one source of a weighted mixture, or else all the data.
The history knows a prompt by its `key`, which is the same in every pass.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
import torch

from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.data.prompts import Candidate, PromptDataModule, Stratum
from lit_rlhf.metrics import Groups, zero_variance_groups
from lit_rlhf.types import PassTest, Prompt, Sample

PromptSelection = Literal["uniform", "adaptive"]
Solved = Literal["any", "never", "sometimes", "always", "unscored"]

MIN_PROBABILITY = 1 / 16
_PRIOR_GROUPS = 0.5  # It is added to an observed count and to the expected one, so that little evidence changes little.
_MAX_SAMPLE_COUNT = 2**16 - 1  # Counting stops here.
_WEIGHT_OF_NEW_SCORES = 1 / 8  # This is the latest group's weight in the moving average of a stratum's scores.

# "Outcomes" say which of the latest groups had scores that differed. They are the bits of an integer that follow its
# leading 1, with the newest last. So 0b1001 stands for two zero-variance groups and then one with variance.
_NO_OUTCOMES = 0b1
_OUTCOMES_OF_A_PROMPT = 7  # They fit in a byte.
_OUTCOMES_OF_A_STRATUM = 16
_OUTCOMES_OF_A_LANE = 64


def _with_outcome(outcomes: int, has_variance: bool, limit: int) -> int:
    """Append an outcome, and drop the oldest if there are more than `limit`."""
    outcomes = 2 * outcomes + has_variance
    if outcomes.bit_length() - 1 > limit:
        return 2**limit + outcomes % 2**limit
    return outcomes


def _share_with_variance(outcomes: int) -> float:
    groups = outcomes.bit_length() - 1
    return (outcomes.bit_count() - 1) / max(groups, 1)


def _observed_over_expected(outcomes: int, expected_share: float) -> float:
    """Return how many of the groups had variance, relative to the number that this share of them would be."""
    observed = outcomes.bit_count() - 1
    expected = (outcomes.bit_length() - 1) * expected_share
    return (observed + _PRIOR_GROUPS) / (expected + _PRIOR_GROUPS)


def _tally_of(mean_scores: np.ndarray) -> np.ndarray:
    """Return a group's `mean_scores` in a form that can be summed, although some may be NaN.

    The first row of a tally holds the scores, with 0 for NaN. The second counts them: it is 0 for NaN, and else 1.
    """
    has_mean = ~np.isnan(mean_scores)
    return np.array([np.where(has_mean, mean_scores, 0), has_mean], dtype=float)


def _means_of(tally: np.ndarray) -> list[float]:
    """Return the mean of each score in a sum of tallies. It is NaN for a reward that has given no score."""
    return [float(total / count) if count > 0 else float("nan") for total, count in tally.T]


class PromptHistory:
    """What the groups of each lane, stratum and prompt have scored.

    Each prompt that has been sampled has a row, and the rows are sorted by the prompts' keys. With one reward, a key
    and a row take 18 bytes. A row's fields are:

    - `outcomes`: which of its latest groups had variance.
    - `samples`, `solved`: its completions that were judged, and those that passed.
    - `is_counted`: whether it has had a group since those counts last started again.
    - `scores`: the latest group's mean total, followed by the mean of each reward, as the bits of bf16 numbers.
    """

    def __init__(self, reward_names: Sequence[str]) -> None:
        self.reward_names = list(reward_names)
        fields: list[Any] = [("outcomes", "u1"), ("samples", "<u2"), ("solved", "<u2"), ("is_counted", "?")]
        fields.append(("scores", "<i2", (1 + len(reward_names),)))
        self._rows = np.zeros(0, dtype=fields)
        self._keys = np.zeros(0, dtype="<i8")
        self._lane_outcomes: dict[int, int] = {}
        self._stratum_outcomes: dict[Stratum, int] = {}
        self._stratum_tallies: dict[Stratum, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def probability(self, candidate: Candidate) -> float:
        """Return the probability with which adaptive selection samples a prompt.

        That is its estimated chance of a group with variance, relative to that of the latest groups in its lane.
        """
        key, stratum = candidate
        lane_share = _share_with_variance(self._lane_outcomes.get(stratum.lane, _NO_OUTCOMES))
        ratio = _observed_over_expected(self._stratum_outcomes.get(stratum, _NO_OUTCOMES), lane_share)
        row = self._row(key)
        if row is not None:
            stratum_share = min(1.0, ratio * lane_share)
            ratio *= _observed_over_expected(int(row["outcomes"]), stratum_share)
        return min(1.0, max(MIN_PROBABILITY, ratio))

    def expected_tally(self, candidate: Candidate) -> np.ndarray | None:
        """Return the tally of a prompt's latest group, or else its stratum's average, or None if neither has one."""
        row = self._row(candidate.key)
        if row is None:
            return self._stratum_tallies.get(candidate.stratum)
        bits_of_fp32 = row["scores"].astype(np.int32) << 16
        return _tally_of(bits_of_fp32.view(np.float32))

    def mean_scores(self, group: Sequence[Sample]) -> np.ndarray:
        """Return a group's mean total and the mean of each reward. A reward that scored nothing has the mean NaN."""
        table = [[sample.score.total, *map(sample.score.terms.get, self.reward_names)] for sample in group]
        return torch.from_numpy(np.array(table, dtype=float)).nanmean(0).numpy()

    def counts(self, solved: Solved) -> dict[int, dict[str, int]]:
        """Return `samples` and `solved` by key, for the prompts that were solved never, sometimes or always."""
        unscored = self._rows["samples"] == 0
        never = ~unscored & (self._rows["solved"] == 0)
        always = ~unscored & (self._rows["solved"] == self._rows["samples"])
        masks = {"never": never, "always": always, "unscored": unscored, "sometimes": ~(unscored | never | always)}
        counts = {}
        for index in np.flatnonzero(self._rows["is_counted"] & masks.get(solved, True)):
            row = self._rows[index]
            counts[int(self._keys[index])] = {"samples": int(row["samples"]), "solved": int(row["solved"])}
        return counts

    def add(self, prompts: Sequence[Candidate], groups: Groups, tie_reward: str | None) -> None:
        """Record the outcome and the scores of a group of each prompt."""
        self._add_rows([prompt.key for prompt in prompts])
        have_variance = (~zero_variance_groups(groups, tie_reward)).tolist()
        for (key, stratum), group, has_variance in zip(prompts, groups, have_variance, strict=True):
            row = self._row(key)
            assert row is not None
            # If errors have left fewer than two scores, that says nothing about the prompt.
            if sum(not (sample.fault or sample.score.failures) for sample in group) > 1:
                self._add_outcome(row, stratum, has_variance)
            self._add_scores(row, stratum, self.mean_scores(group))

    def count(self, key: int, verdicts: Sequence[bool | None]) -> None:
        """Count which completions solved a prompt that has been added. The verdict on an unscored one is None."""
        row = self._row(key)
        assert row is not None
        row["is_counted"] = True
        judged = len(verdicts) - verdicts.count(None)
        if int(row["samples"]) + judged <= _MAX_SAMPLE_COUNT:
            row["samples"] += judged
            row["solved"] += verdicts.count(True)

    def clear_counts(self) -> None:
        for field in ("samples", "solved", "is_counted"):
            self._rows[field] = 0

    def _add_outcome(self, row: np.void, stratum: Stratum, has_variance: bool) -> None:
        row["outcomes"] = _with_outcome(int(row["outcomes"]), has_variance, _OUTCOMES_OF_A_PROMPT)
        of_stratum = self._stratum_outcomes.get(stratum, _NO_OUTCOMES)
        self._stratum_outcomes[stratum] = _with_outcome(of_stratum, has_variance, _OUTCOMES_OF_A_STRATUM)
        of_lane = self._lane_outcomes.get(stratum.lane, _NO_OUTCOMES)
        self._lane_outcomes[stratum.lane] = _with_outcome(of_lane, has_variance, _OUTCOMES_OF_A_LANE)

    def _add_scores(self, row: np.void, stratum: Stratum, mean_scores: np.ndarray) -> None:
        row["scores"] = torch.from_numpy(mean_scores).bfloat16().view(torch.int16).numpy()
        tally = _tally_of(mean_scores)
        average = self._stratum_tallies.get(stratum, tally)
        self._stratum_tallies[stratum] = average + _WEIGHT_OF_NEW_SCORES * (tally - average)

    def _row(self, key: int) -> np.void | None:
        """Return a prompt's row, or None if it has none. Writing to the row changes the history."""
        index = self._keys.searchsorted(key)
        if index < len(self._keys) and self._keys[index] == key:
            return self._rows[index]
        return None

    def _add_rows(self, keys: Sequence[int]) -> None:
        new_keys = np.array(sorted({key for key in keys if self._row(key) is None}), dtype=self._keys.dtype)
        new_rows = np.zeros(len(new_keys), dtype=self._rows.dtype)
        new_rows["outcomes"] = _NO_OUTCOMES
        indices = self._keys.searchsorted(new_keys)
        self._keys = np.insert(self._keys, indices, new_keys)
        as_bytes = f"V{self._rows.itemsize}"  # numpy copies plain bytes faster than fields.
        self._rows = np.insert(self._rows.view(as_bytes), indices, new_rows.view(as_bytes)).view(new_rows.dtype)

    def state_dict(self) -> dict[str, Any]:
        return {
            "reward_names": list(self.reward_names),
            "keys": torch.tensor(self._keys.view(np.uint8)),
            "rows": torch.tensor(self._rows.view(np.uint8)),
            "lane_outcomes": list(self._lane_outcomes.items()),
            "stratum_outcomes": [(tuple(stratum), outcomes) for stratum, outcomes in self._stratum_outcomes.items()],
            "stratum_tallies": [(tuple(stratum), tally.tolist()) for stratum, tally in self._stratum_tallies.items()],
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "PromptHistory":
        history = cls(state["reward_names"])
        history._keys = np.frombuffer(state["keys"].cpu().numpy().tobytes(), history._keys.dtype).copy()
        history._rows = np.frombuffer(state["rows"].cpu().numpy().tobytes(), history._rows.dtype).copy()
        history._lane_outcomes = dict(state["lane_outcomes"])
        history._stratum_outcomes = {Stratum(*stratum): outcomes for stratum, outcomes in state["stratum_outcomes"]}
        history._stratum_tallies = {Stratum(*stratum): np.array(tally) for stratum, tally in state["stratum_tallies"]}
        return history


@dataclass(kw_only=True)
class Choice:
    """The prompt that was chosen for one position of the run.

    Attributes:
        probability: The probability that it had of being chosen.
        skipped: The prompts that were skipped since the choice before it in its lane.
    """

    place: int
    prompt: Candidate
    probability: float
    skipped: list[Candidate]

    @property
    def lane(self) -> int:
        return self.prompt.stratum.lane

    def state_dict(self) -> dict[str, Any]:
        prompts = [(key, *stratum) for key, stratum in (self.prompt, *self.skipped)]
        return {"place": self.place, "probability": self.probability, "prompts": prompts}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Choice":
        prompt, *skipped = [Candidate(key, Stratum(*stratum)) for key, *stratum in state["prompts"]]
        return cls(place=state["place"], prompt=prompt, probability=state["probability"], skipped=skipped)


class Choices(TypedDict):
    """Consecutive choices as plain values.

    Attributes:
        chosen: The `state_dict` of each `Choice`.
        skipped_by_lane: For each lane, the prompts that the run had skipped by the last of these choices.
    """

    chosen: list[dict[str, Any]]
    skipped_by_lane: list[tuple[int, int]]


def _lanes_with_skips(skipped_by_lane: Counter[int]) -> list[tuple[int, int]]:
    return sorted((lane, count) for lane, count in skipped_by_lane.items() if count)


class PromptSelector:
    """Chooses the prompt for each position of a run. Every rank has one, and they all choose alike.

    A choice is made once, and kept until its round has been recorded. A round that is begun again, after an error or a
    resume, thus gets the same prompts, although the history may have grown since.

    Attributes:
        cursor: The number of groups that have been recorded, and so the position of the next.
        criteria: Describes the rewards and the settings by which the history's completions were counted as solved.
        first_counted: The groups before this position may have been scored under other criteria.
    """

    def __init__(self, reward_names: Sequence[str], cursor: int = 0) -> None:
        self.history = PromptHistory(reward_names)
        self.cursor = cursor
        self.criteria: Mapping[str, Any] = {}
        self.first_counted = 0
        self._choices: list[Choice] = []  # These are for the positions from `cursor` on.
        self._skipped_by_lane: Counter[int] = Counter()

    def take(self, data: PromptDataModule, position: int, count: int, *, seed: int, adaptive: bool) -> list[Prompt]:
        """Return the `count` training prompts from this position on."""
        start = position - self.cursor
        end = start + count
        for choice in self._choices[start:end]:  # A run that resumes with another seed has other prompts there.
            choice.prompt = data.candidate_at(choice.lane, choice.place, seed)
        self.choose(data, end, seed=seed, adaptive=adaptive)
        return data.prompts_at([(choice.lane, choice.place) for choice in self._choices[start:end]], seed)

    def choose(self, data: PromptDataModule, count: int, *, seed: int, adaptive: bool) -> None:
        """Choose prompts until the `count` positions from `cursor` on each have one."""
        while len(self._choices) < count:
            lane, place = data.lane_of(self.cursor + len(self._choices))
            place += self._skipped_by_lane[lane]
            skipped = []
            while True:
                prompt = data.candidate_at(lane, place, seed)
                probability = self.history.probability(prompt) if adaptive else 1.0
                if derive_seed(seed, "selection", lane, place) < probability * 2**63:  # A derived seed has 63 bits.
                    break
                skipped.append(prompt)
                place += 1
            self._choices.append(Choice(place=place, prompt=prompt, probability=probability, skipped=skipped))
            self._skipped_by_lane[lane] += len(skipped)

    def record(self, groups: Groups, tie_reward: str | None, is_solved: PassTest) -> None:
        """Add the groups of the next prompts to the history, and move the cursor past them."""
        if not groups:
            return
        prompts = [choice.prompt for choice in self._choices[: len(groups)]]
        self.history.add(prompts, groups, tie_reward)
        for position, (prompt, group) in enumerate(zip(prompts, groups, strict=True), self.cursor):
            if position >= self.first_counted:
                self.history.count(prompt.key, [is_solved(sample.score) for sample in group])
        del self._choices[: len(groups)]
        self.cursor += len(groups)

    def count_under(self, criteria: Mapping[str, Any]) -> bool:
        """Clear the counts of solved completions if they were made under other criteria, and return whether they were.

        The rest of the history stays, so that a resume is exact although a reward's address or comments have changed.
        """
        has_changed = bool(self.criteria) and criteria != self.criteria
        if has_changed:
            self.history.clear_counts()
            self.first_counted = self.cursor + len(self._choices)
        self.criteria = criteria
        return has_changed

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

        A skipped prompt counts with its expected scores. One that was chosen with the probability p counts as
        expected + (observed - expected) / p. On average, that makes up for what is wrong with the expectations. This is
        the difference estimator of survey sampling.
        """
        choices = self._choices[: len(groups)]
        if all(choice.probability == 1 and not choice.skipped for choice in choices):
            return {}
        tallies = self._tallies_by_task(choices, groups)
        names = ["reward/mean", *(f"reward/{name}" for name in self.history.reward_names)]
        metrics = dict(zip(names, _means_of(np.sum(list(tallies.values()), axis=0)), strict=True))
        for task in tallies.keys() - {""}:
            means = _means_of(tallies[task])
            metrics |= {f"train/{task}/{name}": mean for name, mean in zip(names, means, strict=True)}
        return metrics

    def _tallies_by_task(self, choices: Sequence[Choice], groups: Groups) -> dict[str, np.ndarray]:
        """Sum the tallies of the chosen and skipped prompts, weighted so that each lane keeps its share of a round."""
        chosen_by_lane = Counter(choice.lane for choice in choices)
        considered_by_lane: Counter[int] = Counter()
        for choice in choices:
            considered_by_lane[choice.lane] += 1 + len(choice.skipped)
        sums: dict[str, np.ndarray] = {}
        for choice, group in zip(choices, groups, strict=True):
            weight = chosen_by_lane[choice.lane] / considered_by_lane[choice.lane]
            tallies = [self._corrected_tally(choice, group), *map(self.history.expected_tally, choice.skipped)]
            for prompt, tally in zip([choice.prompt, *choice.skipped], tallies, strict=True):
                if tally is not None:  # A skipped prompt has none if the history has been cleared since.
                    task = prompt.stratum.task
                    sums[task] = sums.get(task, 0) + weight * tally
        return sums

    def _corrected_tally(self, choice: Choice, group: Sequence[Sample]) -> np.ndarray:
        """Return expected + (observed - expected) / p for each score, or the observed one if none was expected."""
        scores = self.history.mean_scores(group)
        expected = self.history.expected_tally(choice.prompt)
        if expected is not None:
            surprise = np.nan_to_num(scores - _means_of(expected))
            scores += surprise * (1 / choice.probability - 1)
        return _tally_of(scores)

    # The round log

    def describe_choices(self, start: int, stop: int) -> Choices:
        """Return the choices for the positions from `start` to `stop`, none of which has been recorded yet."""
        skipped_by_lane = self._skipped_by_lane.copy()
        for later in self._choices[stop - self.cursor :]:
            skipped_by_lane[later.lane] -= len(later.skipped)
        return Choices(
            chosen=[choice.state_dict() for choice in self._choices[start - self.cursor : stop - self.cursor]],
            skipped_by_lane=_lanes_with_skips(skipped_by_lane),
        )

    def adopt_choices(self, choices: Choices) -> None:
        """Take these choices for the positions from `cursor` on, in place of any that were made."""
        self._choices = [Choice.from_state_dict(choice) for choice in choices["chosen"]]
        self._skipped_by_lane = Counter(dict(choices["skipped_by_lane"]))

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history.state_dict(),
            "choices": [choice.state_dict() for choice in self._choices],
            "skipped_by_lane": _lanes_with_skips(self._skipped_by_lane),
            "criteria": self.criteria,
            "first_counted": self.first_counted,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = PromptHistory.from_state_dict(state["history"])
        self._choices = [Choice.from_state_dict(choice) for choice in state["choices"]]
        self._skipped_by_lane = Counter(dict(state["skipped_by_lane"]))
        self.criteria = state["criteria"]
        self.first_counted = state["first_counted"]
