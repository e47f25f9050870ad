"""An environment for reasoning-gym's generated problems."""

from collections.abc import Mapping
from typing import Any

from lit_rlhf.core.errors import extra
from lit_rlhf.environments.base import Environment, Step
from lit_rlhf.environments.randomness import global_seed


class ReasoningGym(Environment):
    """Poses a new problem for each seed.

    The dataset's own scorer gets what the reply has in `<answer>` tags, or else the entire reply.

    Args:
        dataset: The dataset's name, such as chain_sum.
        options: Keywords for `reasoning_gym.create_dataset`.
    """

    def __init__(self, dataset: str, options: dict[str, Any] | None = None) -> None:
        self._library = extra("reasoning_gym", "reasoning-gym")
        self._name = dataset
        self._options = dict(options or {})
        if dataset == "composite":
            self._options["datasets"] = [_as_dataset_spec(part) for part in self._options.get("datasets", ())]

    def reset(self, seed: int) -> str:
        options = {**self._options, "seed": seed, "size": 1}
        with global_seed(seed):
            self._dataset = self._library.create_dataset(self._name, **options)
            self.entry = self._dataset[0]
        return self.entry["question"]

    def step(self, message: str) -> Step:
        answer = self._library.utils.extract_answer(message)
        if answer is None:
            answer = message
        try:
            reward = self._dataset.score_answer(answer, self.entry)
        except Exception:
            # Many scorers raise on an answer that they cannot parse. One that raises on the right answer is broken.
            self._dataset.score_answer(self.entry["answer"], self.entry)
            reward = 0.0
        return Step(reward=reward, done=True)


def _as_dataset_spec(part: object) -> object:
    """Return a part of a composite dataset as a `DatasetSpec`. A config file can give it only as a mapping."""
    if not isinstance(part, Mapping):
        return part
    fields = {"weight": 1.0, "config": {}, **part}
    return extra("reasoning_gym.composite", "reasoning-gym").DatasetSpec(**fields)
