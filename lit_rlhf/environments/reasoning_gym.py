"""reasoning-gym's generated problems."""

from collections.abc import Mapping
from typing import Any

from lit_rlhf.core.errors import extra
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.randomness import global_seed


class ReasoningGym(Environment):
    """A new problem for each seed. Its own scorer gets what the answer has in `<answer>` tags, or else all of it.

    Args:
        dataset: Its name, such as chain_sum.
        options: For `reasoning_gym.create_dataset`.
    """

    def __init__(self, dataset: str, options: dict[str, Any] | None = None) -> None:
        self._library = extra("reasoning_gym", "reasoning-gym")
        self._name, self._options = dataset, dict(options or {})
        if dataset == "composite":  # a config can give its parts only as mappings
            self._options["datasets"] = [self._as_spec(part) for part in self._options.get("datasets", ())]

    def _as_spec(self, part: object) -> object:
        if not isinstance(part, Mapping):
            return part
        return extra("reasoning_gym.composite", "reasoning-gym").DatasetSpec(**{"weight": 1.0, "config": {}, **part})

    def reset(self, seed: int) -> str:
        with global_seed(seed):
            self._dataset = self._library.create_dataset(self._name, **{**self._options, "seed": seed, "size": 1})
            self.entry = self._dataset[0]
        return self.entry["question"]

    def step(self, message: str) -> Step:
        tagged = self._library.utils.extract_answer(message)
        try:
            reward = self._dataset.score_answer(message if tagged is None else tagged, self.entry)
        except Exception:
            self._dataset.score_answer(self.entry["answer"], self.entry)  # if this raises too, the scorer is broken
            reward = 0.0  # many scorers raise on an answer that they cannot parse
        return Step(reward=reward, done=True)
