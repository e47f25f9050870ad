"""Scores samples with all of a run's rewards."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import cache, partial
from typing import Any, TypeAlias

import torch

from lit_rlhf.chat.conversation import Transcript, reply_of
from lit_rlhf.chat.template import fix_date
from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage
from lit_rlhf.rewards.calling import SEEN, THREADS, UNSCORABLE, Batch, Cancellation, Outcome
from lit_rlhf.rewards.environment_threads import OnThread
from lit_rlhf.rewards.importing import CallableSpec
from lit_rlhf.rewards.messages import opens_reasoning, split_reasoning
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.spans import token_offsets
from lit_rlhf.rewards.state import definition_of, load_state, state_of
from lit_rlhf.rewards.waiting import results_of
from lit_rlhf.types import Message, Sample, Score, Tokenizer

RewardSpec: TypeAlias = list[CallableSpec] | CallableSpec  # the order matters, as in CallableSpec

_SECONDS_TO_GIVE_UP = 2
_TOTALS = ("mean", "std", "min", "max", "unscored")  # `reward/<these>` describe the total


def environment(step_rewards: list[list[float] | None]) -> list[list[float] | None]:
    """The environment's own rewards, each on the last token of the turn that earned it."""
    return step_rewards


class Scorer:
    """Calls each reward and sums the weighted terms. It is no module, so strategies leave reward models alone."""

    def __init__(self, reward: RewardSpec | None, *, environment_scores: bool = False, optional: bool = False) -> None:
        specs = [] if reward is None else list(reward) if isinstance(reward, list | tuple) else [reward]
        specs += [environment] * environment_scores
        require(specs or reward is None, "`reward` is an empty list; give at least one reward.")
        require(specs or optional, "Give a `reward`, or an `environment_factory` whose environment scores.")
        self._rewards = [Reward(spec) for spec in specs]
        self.names: list[str] = []
        for each in self._rewards:
            candidates = itertools.chain([each.name], (f"{each.name}_{number}" for number in itertools.count(2)))
            self.names.append(next(name for name in candidates if name not in (*self.names, *_TOTALS)))
        self._definitions = {name: definition_of(reward.fn) for name, reward in self.by_name.items()}

    def describe(self) -> dict[str, Any]:
        """Return what a resumed run reports if it has changed."""
        rewards = {
            name: {"weight": each.weight, "function": self._definitions[name]} for name, each in self.by_name.items()
        }
        return {"reward names": self.names, "reward": rewards}

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state of each reward that keeps one, by its name."""
        states = {name: state_of(reward.fn) for name, reward in self.by_name.items()}
        return copy.deepcopy({name: state for name, state in states.items() if state is not None})

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & set(self.names):
            load_state(self.by_name[name].fn, copy.deepcopy(states[name]))

    def fix_date(self, date: str | None) -> None:
        """Give the run's date to the chat templates of the reward models, once they are loaded."""
        for reward in self._rewards:
            fix_date(getattr(reward.fn, "loaded_tokenizer", None), date)

    @property
    def by_name(self) -> dict[str, Reward]:
        return dict(zip(self.names, self._rewards, strict=True))

    @property
    def weighted(self) -> dict[str, Reward]:
        """The rewards that count in the total, by name."""
        return {name: reward for name, reward in self.by_name.items() if reward.weight}

    @property
    def columns(self) -> frozenset[str]:
        """The columns of the data that a reward names, as an argument or in its settings."""
        named = ([*reward.keywords.named, *getattr(reward.fn, "named_columns", ())] for reward in self._rewards)
        return frozenset(itertools.chain.from_iterable(named))

    def name_of(self, reward: int | str | None, setting: str) -> str | None:
        """From a name, or a place among the `weighted`."""
        if type(reward) is int and 0 <= reward < len(self.weighted):
            return list(self.weighted)[reward]
        require(
            reward is None or reward in self.names, f"`{setting}` is {reward!r}; choose one of {', '.join(self.names)}."
        )
        return None if reward is None else str(reward)

    def setup(self, device: torch.device | str) -> None:
        for reward in self._rewards:
            reward.setup(device)

    def sources(self) -> list[object]:
        """What the reward models and their tokenizers are loaded from."""
        return [source for reward in self._rewards for source in getattr(reward.fn, "model_sources", ())]

    def model_outlines(self) -> list[torch.nn.Module]:
        """Return the reward models, for the memory plan. None is loaded for that."""
        outlines = (getattr(reward.fn, "model_outline", None) for reward in self._rewards)
        return [outline() for outline in outlines if outline]

    def close(self) -> None:
        for reward in self._rewards:
            reward.close()

    def score(
        self,
        samples: Sequence[Sample],
        *,
        tokenizer: Tokenizer,
        seeds: Sequence[int],
        trainer_state: object,
        environments: Sequence[object] = (),
        environment_threads: Sequence[OnThread] = (),
        transcripts: Sequence[list[Message]] = (),
        groups: Sequence[int] = (),
        on_wait: Callable[[], None] = lambda: None,
    ) -> tuple[list[Score], dict[str, list[float]]]:
        """Each sample's score, and the values to average for each further metric.

        `environment_threads` each run a function on the thread of that sample's environment. `transcripts` replace
        the samples' own messages. `on_wait` is called while rewards wait. If it raises, they are given up.
        """
        shared: dict[str, Sequence[Any]] = {"sample_seeds": seeds, "sample_groups": groups or [0] * len(samples)}
        if transcripts:
            shared["completions"] = [
                Transcript(turns, each.text) for turns, each in zip(transcripts, samples, strict=True)
            ]
        if environment_threads:
            shared[THREADS] = environment_threads
        if environments:
            shared["environments"] = environments
            shared["step_rewards"] = [sample.turns and sample.turns.rewards for sample in samples]
        if any(reward.keywords.takes("token_offsets") for reward in self._rewards):
            shared["token_offsets"] = [token_offsets(tokenizer, sample) for sample in samples]
        shared[SEEN] = [[each.image for each in sample.images] for sample in samples]
        if any(reward.keywords.takes("image_data_urls") for reward in self._rewards):
            as_url = cache(LazyImage.upright_data_url)
            shared["image_data_urls"] = [[as_url(image) for image in images] for images in shared[SEEN]]

        metrics: dict[str, list[float]] = defaultdict(list)
        by_reward = self._outcomes(len(samples), {**self._keywords(samples), **shared}, trainer_state, on_wait)
        for name, reward, outcomes in zip(self.names, self._rewards, by_reward, strict=True):
            metrics[f"reward/{name}/unscored"] = [float(outcome.value is None) for outcome in outcomes]
            if reward.timeout:
                metrics[f"reward/{name}/timed_out"] = [float(outcome.timed_out) for outcome in outcomes]
            if reward.on_error == "skip":
                metrics[f"reward/{name}/failed"] = [float(outcome.error is not None) for outcome in outcomes]
            for key, value in (metric for outcome in outcomes for metric in outcome.metrics):
                metrics[key].append(value)
        return [self._combine([each[at] for each in by_reward]) for at in range(len(samples))], dict(metrics)

    def _outcomes(
        self, size: int, columns: dict[str, Sequence[Any]], trainer_state: object, on_wait: Callable[[], None]
    ) -> list[list[Outcome]]:
        """Each reward that waits gets a thread. Meanwhile the others run on this one, in their order."""
        cancellation, rewards = Cancellation(), self.by_name

        def outcomes(name: str) -> list[Outcome]:
            shared = {"trainer_state": trainer_state, "logged_as": name}
            return rewards[name].outcomes(Batch(size, columns, shared, cancellation))

        waiting = [name for name, reward in rewards.items() if reward.waits]
        for name in waiting if size else ():
            rewards[name].start_workers(size)
        futures = [in_thread(partial(outcomes, name)) for name in waiting]
        try:
            found = {name: outcomes(name) for name in rewards if name not in waiting}
            found |= zip(waiting, results_of(futures, on_wait), strict=True)
        finally:
            cancellation.requested = True
            wait(futures, _SECONDS_TO_GIVE_UP)  # or one might start workers after `close`
        return [found[name] for name in rewards]

    def _keywords(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        names = dict.fromkeys(key for sample in samples for key in sample.prompt.columns if isinstance(key, str))
        opened = [opens_reasoning(sample.prompt) for sample in samples]
        parts = [split_reasoning(sample.text, is_open) for sample, is_open in zip(samples, opened, strict=True)]
        return {
            **{key: [sample.prompt.columns.get(key) for sample in samples] for key in names},
            "prompts": [sample.prompt.content for sample in samples],
            "completions": [_completion(sample) for sample in samples],
            "completion_ids": [sample.episode.ids for sample in samples],
            "completion_texts": [sample.text for sample in samples],
            "opens_reasoning": opened,
            "completion_reasonings": [each.reasoning for each in parts],
            "completion_answers": [each.answer for each in parts],
            "truncated": [sample.episode.truncated for sample in samples],
        }

    def _combine(self, outcomes: Sequence[Outcome]) -> Score:
        total: float | None = None
        per_token: list[float] | None = None
        terms: dict[str, float | None] = {}
        extras: dict[str, Any] = {}
        failures: dict[str, str] = {}
        is_unscorable = False
        for name, reward, outcome in zip(self.names, self._rewards, outcomes, strict=True):
            extras.update(outcome.extras)
            if cause := extras.pop(UNSCORABLE, None):
                failures[name] = cause
                is_unscorable = is_unscorable or bool(reward.weight)
            if outcome.timed_out or outcome.error is not None:
                failures[name] = outcome.error or f"it took longer than its `timeout` of {reward.timeout:g} s"
            term = outcome.value
            if isinstance(term, list):
                earlier = per_token or [0.0] * len(term)
                per_token = [old + reward.weight * new for old, new in zip(earlier, term, strict=True)]
                term = float(sum(term))
            terms[name] = term
            # A reward of weight 0 is only logged: alone, it must not turn "no score" into 0.
            if term is not None and reward.weight:
                total = (total or 0.0) + reward.weight * term
        if is_unscorable or any(terms[name] is None for name, reward in self.weighted.items() if reward.required):
            total = None
        per_token = None if total is None else per_token
        return Score(total=total, per_token=per_token, terms=terms, extras=extras, failures=failures)


def _completion(sample: Sample) -> str | list[Message]:
    if sample.turns:
        return Transcript(sample.turns.messages, sample.text)
    return sample.text if isinstance(sample.prompt.content, str) else reply_of(sample.text)
