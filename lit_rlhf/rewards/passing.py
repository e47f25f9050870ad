"""Decides which completions count as a pass, for pass@k."""

import functools
import re
from collections.abc import Callable

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.types import Score

PassTest = Callable[[Score], bool]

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

    def tests(self, pass_score: float) -> dict[str, PassTest]:
        """Return the test of each pass@k metric, keyed by what follows `pass@k` in the metric's name."""

        def test_of(name: str | None) -> PassTest:
            return functools.partial(_reaches, name=name, pass_score=pass_score)

        def passes_total_and_tasks(score: Score) -> bool:
            if not _reaches(score, None, pass_score):
                return False
            return all((score.of(name) or 0) > 0 for name in self._task_names)

        if self._pass_reward:
            return {"": test_of(self._pass_reward)}
        total_decides = len(self._weighted_names) < 2 and set(self._task_names) <= set(self._weighted_names)
        if total_decides:
            return {"": test_of(None)}
        if len(self._task_names) == 1:
            if pass_score == 1:
                return {"": test_of(self._task_names[0])}
            return {"": passes_total_and_tasks}  # A `pass_score` other than the default was chosen for the total.

        self._warn_once()
        tests: dict[str, PassTest] = {"": passes_total_and_tasks}
        for name in self._task_names:
            tests[f"/{name}"] = test_of(name)
        return tests

    def _warn_once(self) -> None:
        if self._warned:
            return
        self._warned = True
        candidates = ", ".join(self._task_names or self._weighted_names)
        rank_zero_warn(
            f"Set `pass_reward` to the one of {candidates} that decides a pass. "
            "Until then, pass@k needs the total to reach `pass_score`, and each of the task's rewards above 0."
        )


def _reaches(score: Score, name: str | None, pass_score: float) -> bool:
    """Return whether the named reward, or the total for None, has a score of at least `pass_score`."""
    value = score.of(name)
    return value is not None and value >= pass_score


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
