"""A round from its first try to its last, with tied groups replaced."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

from lit_rlhf.metrics import zero_variance_groups
from lit_rlhf.rollout.gathering import merged
from lit_rlhf.rollout.round import Round, require_played
from lit_rlhf.types import Prompt


@dataclass(eq=False)
class PendingRound:
    """Every rank has one, in the same state. An interrupted `result` can be called again.

    Args:
        sample: From prompts and the number of the try, to their scored groups.
        warn: Is told once if ties remain.
    """

    prompts: Sequence[Prompt]
    sample: Callable[[Sequence[Prompt], int], Round]
    more_prompts: Callable[[int], Sequence[Prompt]]
    refill_tries: int
    tie_reward: str | None
    warn: Callable[[str], None]

    def __post_init__(self) -> None:
        self._next, self._tries = self.prompts, list[Round]()
        self._outcome: Round | Exception | None = None

    def result(self) -> Round:
        """A collective, the first time."""
        if self._outcome is None:
            try:
                self._outcome = self._finish()
            except Exception as error:
                self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    @property
    def is_over(self) -> bool:
        return self._outcome is not None

    def cancel(self) -> None:
        if self._outcome is None:
            self._outcome = CancelledError("The run ended before this round was finished.")

    def _varied(self) -> list[bool]:
        return [not tied for each in self._tries for tied in zero_variance_groups(each, self.tie_reward).tolist()]

    def _finish(self) -> Round:
        size, tries = len(self.prompts), self._tries
        while not tries or self._next:
            tries.append(self.sample(self._next, len(tries)))
            missing = size - sum(self._varied()) if len(tries) <= self.refill_tries else 0
            self._next = self.more_prompts(missing) if missing else []
        sampled = [group for each in tries for group in each]
        require_played(sampled)
        if not self.refill_tries:
            return tries[0]
        varied = self._varied()
        if sum(varied) < size:
            self.warn(
                f"After {self.refill_tries} `refill_tries`, only {sum(varied)} of {size} groups have scores that "
                "differ; tied ones fill the round. Check the reward, or raise `group_size` or `refill_tries`."
            )
        order = sorted(range(len(sampled)), key=lambda at: (not varied[at], all(each.fault for each in sampled[at])))
        kept = [sampled[index] for index in order[:size]]
        seconds = {phase: sum(each.seconds[phase] for each in tries) for phase in tries[0].seconds}
        metrics = merged(each.reward_metrics for each in tries)
        return Round(kept, version=tries[0].version, sampled=sampled, reward_metrics=metrics, seconds=seconds)
