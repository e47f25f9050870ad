"""Decides which completions count as a pass, for pass@k."""

import functools
import re

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.types import PassTest, Score

_FORMAT_REWARD_NAME = re.compile(r"(?i)(?<!in)format|length|repetition|brevity|penalty")
_ANSWER_COLUMNS = {"ground_truth", "answer", "solution"}


class PassCriteria:
    """Chooses the reward that decides a pass.

    A wrong answer in the right format can have a high total. So unless the user names a reward in `pass_reward`, the
    task's own reward decides, and those for format or length do not.
    """

    def __init__(self, scorer: Scorer, pass_reward: str | int | None) -> None:
        self._pass_reward = scorer.name_of(pass_reward, "pass_reward")
        self._weighted_names = list(scorer.weighted)
        self._task_names = _task_reward_names(scorer.by_name)
        self._warned = False

    def test(self, pass_score: float) -> PassTest:
        """Return the test of whether a completion has solved its prompt."""
        if self._pass_reward or self._total_decides:
            return functools.partial(Score.reaches, reward=self._pass_reward, pass_score=pass_score)
        if len(self._task_names) == 1 and pass_score == 1:  # Another `pass_score` was chosen for the total.
            return functools.partial(Score.reaches, reward=self._task_names[0], pass_score=pass_score)
        return functools.partial(_passes_total_and_tasks, task_names=self._task_names, pass_score=pass_score)

    def tests(self, pass_score: float) -> dict[str, PassTest]:
        """Return the test of each pass@k metric, keyed by what follows `pass@k` in the metric's name."""
        tests = {"": self.test(pass_score)}
        if self._pass_reward or self._total_decides or len(self._task_names) == 1:
            return tests
        self._warn_once()
        for name in self._task_names:
            tests[f"/{name}"] = functools.partial(Score.reaches, reward=name, pass_score=pass_score)
        return tests

    @property
    def _total_decides(self) -> bool:
        return len(self._weighted_names) < 2 and set(self._task_names) <= set(self._weighted_names)

    def _warn_once(self) -> None:
        if self._warned:
            return
        self._warned = True
        candidates = ", ".join(self._task_names or self._weighted_names)
        rank_zero_warn(
            f"Set `pass_reward` to the one of {candidates} that decides a pass. "
            "Until then, pass@k needs the total to reach `pass_score`, and each of the task's rewards above 0."
        )


def _passes_total_and_tasks(score: Score, task_names: list[str], pass_score: float) -> bool | None:
    """A reward that returned None without an error is meant for other rows, and has no say."""
    judges = [name for name in task_names if score.of(name) is not None or name in score.failures]
    if task_names and not judges:
        return None
    return score.reaches(None, pass_score) and all((score.of(name) or 0) > 0 for name in judges)


def _task_reward_names(rewards: dict[str, Reward]) -> list[str]:
    """Return the rewards that judge the task. Prefer those with a weight, and then those that read an answer column."""
    names = [name for name, reward in rewards.items() if not _is_format_reward(name, reward)]
    weighted = [name for name in names if rewards[name].weight]
    if weighted:  # Otherwise the task's reward is only logged, and it still decides.
        names = weighted
    reading_answers = [name for name in names if _ANSWER_COLUMNS & set(rewards[name].keywords.named)]
    return reading_answers or names


def _is_format_reward(name: str, reward: Reward) -> bool:
    return bool(_FORMAT_REWARD_NAME.search(f"{name} {type(reward.fn).__name__}"))
