"""Which completions count as a pass, for pass@k."""

import re
from collections.abc import Callable

from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.types import Score

Passes = Callable[[Score], bool]
_JUDGES_FORM = re.compile(r"(?i)(?<!in)format|length|repetition|brevity|penalty")
_ANSWERS = {"ground_truth", "answer", "solution"}


class Passing:
    """A well-formed wrong answer can have a high total, so among several rewards the task's own decides."""

    def __init__(self, scorer: Scorer, pass_reward: str | int | None) -> None:
        self._named, self._weighted = scorer.name_of(pass_reward, "pass_reward"), scorer.weighted
        task = {name: each for name, each in scorer.by_name.items() if not _judges_form(name, each)}
        task = {name: each for name, each in task.items() if each.weight} or task  # it may be only logged
        self._task = [name for name, each in task.items() if _ANSWERS & set(each.keywords.named)] or list(task)
        self._warned = False

    def tests(self, pass_score: float) -> dict[str, Passes]:
        """By what follows `pass@k` in the metric's name."""

        def by(name: str | None) -> Passes:
            return lambda score: (value := score.of(name)) is not None and value >= pass_score

        def by_all(score: Score) -> bool:
            return by(None)(score) and all((score.of(name) or 0) > 0 for name in self._task)

        if self._named or (len(self._weighted) < 2 and self._weighted.keys() >= set(self._task)):
            return {"": by(self._named)}
        if len(self._task) == 1:  # another `pass_score` was chosen for the total
            return {"": by(self._task[0]) if pass_score == 1 else by_all}
        if not self._warned:
            self._warned = True
            rank_zero_warn(
                f"Set `pass_reward` to the one of {', '.join(self._task or self._weighted)} that decides a pass. "
                "Until then, pass@k needs the total to reach `pass_score`, and each of the task's rewards above 0."
            )
        return {"": by_all} | {f"/{name}": by(name) for name in self._task}


def _judges_form(name: str, reward: Reward) -> bool:
    return bool(_JUDGES_FORM.search(f"{name} {type(reward.fn).__name__}"))
