"""Scores samples with all of a run's rewards."""

import asyncio
import copy
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch

from lit_rlhf._patches.alarms import NeedsMainThread
from lit_rlhf.chat.conversation import Transcript, reply_of
from lit_rlhf.chat.template import fix_date
from lit_rlhf.core.concurrency import PoolThread, Thread, run_together
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage
from lit_rlhf.rewards.calling import IMAGES_SEEN, UNSCORABLE, Outcome, RewardBatch, opens_reasoning, split_reasoning
from lit_rlhf.rewards.code import code_tasks_of
from lit_rlhf.rewards.importing import CallableSpec
from lit_rlhf.rewards.independence import are_independent
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.spans import token_offsets
from lit_rlhf.rewards.state import definition_of, has_state, load_state, state_of
from lit_rlhf.types import Message, Sample, Score, Tokenizer

RewardSpec: TypeAlias = list[CallableSpec] | CallableSpec  # The order matters, as in CallableSpec.
Metrics = dict[str, list[float]]

NAMES_OF_THE_TOTAL = ("mean", "std", "min", "max", "unscored")  # `reward/<these>` describe the total.
_HEAD_START_SECONDS = 0.05  # A blocking reward that takes longer than this has the next one started beside it.


class EpisodeContext(NamedTuple):
    """What rewards may read of an episode with turns, and its `Sample` does not hold."""

    messages: list[Message]
    environment: object = None
    environment_thread: PoolThread | None = None


def environment(step_rewards: list[list[float] | None]) -> list[list[float] | None]:
    """Return the environment's own rewards, each on the last token of the turn that earned it."""
    return step_rewards


def agent(agent_scores: list[float | None]) -> list[float | None]:
    """Return the scores that an agent has returned, in a run without a reward."""
    return agent_scores


class Scorer:
    """Calls each reward and sums the weighted terms. It is no module, so strategies leave reward models alone.

    Attributes:
        by_name: The rewards in their order, under the names by which they are logged.
        agent_term: The name of the agent's own score, if that is the total because no reward has a weight.
        code_tasks: What the data module needs to read the rows of a `CodeReward`, or None without one.
    """

    def __init__(
        self,
        reward: RewardSpec | None,
        *,
        environment_scores: bool = False,
        agent_may_score: bool = False,
        optional: bool = False,
    ) -> None:
        specs: list[CallableSpec] = []
        if isinstance(reward, list | tuple):
            specs += reward
        elif reward is not None:
            specs.append(reward)
        if environment_scores:
            specs.append(environment)
        require(specs or reward is None, "`reward` is an empty list; give at least one reward.")
        require(specs or optional, "Give a `reward`, or an `environment_factory` whose environment scores.")

        self.by_name: dict[str, Reward] = {}
        for spec in specs:
            each = Reward(spec)
            self.by_name[self._unused_name(each.name)] = each
        self.agent_term: str | None = None
        if agent_may_score and not self.weighted:
            self.agent_term = self._unused_name(agent.__name__)
            self.by_name[self.agent_term] = Reward(agent)
        self.names = list(self.by_name)
        self.code_tasks = code_tasks_of(self.by_name.values())
        self._definitions = {name: definition_of(each.fn) for name, each in self.by_name.items()}
        self._with_state = [name for name, each in self.by_name.items() if has_state(each.fn)]
        # A model needs the device to itself, and a reward with a state may share that state with another.
        self._in_order = {name for name, each in self.by_name.items() if each.in_order or each.takes_a_device}
        self._in_order.update(self._with_state)

    def _unused_name(self, name: str) -> str:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        taken = {*self.by_name, *NAMES_OF_THE_TOTAL}
        return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)

    async def score(
        self,
        samples: Sequence[Sample],
        *,
        tokenizer: Tokenizer,
        seeds: Sequence[int],
        trainer_state: object,
        thread: Thread,
        groups: Sequence[int] = (),
        contexts: Sequence[EpisodeContext] = (),
        more_columns: Mapping[str, list[Any]] | None = None,
    ) -> tuple[list[Score], Metrics]:
        """Return each sample's score, and the values to average for each further metric.

        Args:
            seeds: A seed for each sample, for rewards that draw random numbers.
            thread: Where blocking rewards run, unless they overlap.
            groups: The number of each sample's group. By default all are in one.
            contexts: One for each sample, if the episodes have tools or an environment.
            more_columns: Further keywords, with one entry for each sample.
        """
        columns = _columns_of(samples) | self._columns_on_request(samples, tokenizer)
        columns.update(more_columns or {})
        columns["sample_seeds"] = list(seeds)
        columns["sample_groups"] = list(groups) or [0] * len(samples)
        if contexts:
            columns |= _columns_of_episodes(samples, contexts)
        threads = [context.environment_thread for context in contexts]
        decoded_images: dict = {}
        batches = {}
        for name in self.names:
            shared = {"trainer_state": trainer_state, "logged_as": name}
            batches[name] = RewardBatch(len(samples), columns, shared, threads, decoded_images)

        for reward in self.by_name.values():
            await reward.start_workers(len(samples))
        outcomes = await self._call_rewards(batches, thread)
        scores = [self._combine({name: outcomes[name][index] for name in self.names}) for index in range(len(samples))]
        return scores, self._metrics_of(outcomes)

    async def _call_rewards(self, batches: Mapping[str, RewardBatch], thread: Thread) -> dict[str, list[Outcome]]:
        """Call all the rewards at once, except that the blocking ones start in their order.

        Quick blocking rewards thus run one after another on `thread`, as they would in a plain loop. When one is slow,
        as when it waits for a service, the next starts on another thread, provided that the two share no state.
        """
        blocking = [name for name, reward in self.by_name.items() if reward.is_blocking]
        has_started = {name: asyncio.Event() for name in blocking}
        has_ended = {name: asyncio.Event() for name in blocking}

        async def call_blocking(name: str) -> list[Outcome]:
            earlier = blocking[: blocking.index(name)]
            if earlier:
                await has_started[earlier[-1]].wait()
            endings = [has_ended[each] for each in earlier]
            have_ended = await _are_set_within(endings, _HEAD_START_SECONDS)
            if not have_ended and self._may_overlap(name, earlier):
                has_started[name].set()
                try:
                    return await self.by_name[name].score(batches[name])
                except NeedsMainThread:
                    self._in_order.add(name)
            await _are_set_within(endings, None)
            has_started[name].set()
            return await self.by_name[name].score(batches[name], thread)

        async def call_reward(name: str) -> list[Outcome]:
            if name not in blocking:
                return await self.by_name[name].score(batches[name])
            outcomes = await call_blocking(name)
            has_ended[name].set()
            return outcomes

        return dict(zip(self.names, await run_together(map(call_reward, self.names)), strict=True))

    def _may_overlap(self, name: str, earlier: Sequence[str]) -> bool:
        if name in self._in_order:
            return False
        return all(are_independent(self.by_name[name].fn, self.by_name[other].fn) for other in earlier)

    def _columns_on_request(self, samples: Sequence[Sample], tokenizer: Tokenizer) -> dict[str, list[Any]]:
        """Return the columns that take time to make, if a reward asks for them."""
        columns: dict[str, list[Any]] = {}
        if self.is_taken("token_offsets"):
            columns["token_offsets"] = [token_offsets(tokenizer, sample) for sample in samples]
        if self.is_taken("image_data_urls"):
            as_url = cache(LazyImage.upright_data_url)
            columns["image_data_urls"] = [[as_url(each.image) for each in sample.images] for sample in samples]
        return columns

    def is_taken(self, keyword: str) -> bool:
        return any(reward.keywords.takes(keyword) for reward in self.by_name.values())

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Score:
        """Return one sample's score, from each reward's outcome for it."""
        total: float | None = None
        per_token: list[float] | None = None
        terms: dict[str, float | None] = {}
        extras: dict[str, Any] = {}
        failures: dict[str, str] = {}
        has_total = True
        for name, outcome in outcomes.items():
            reward = self.by_name[name]
            extras.update(outcome.extras)
            why_unscorable = extras.pop(UNSCORABLE, None)
            if outcome.timed_out:
                failures[name] = f"it took longer than its `timeout` of {reward.timeout:g} s"
            elif outcome.error or why_unscorable:
                failures[name] = outcome.error or why_unscorable

            term = outcome.value
            if isinstance(term, list):
                earlier = per_token or [0.0] * len(term)
                per_token = [old + reward.weight * new for old, new in zip(earlier, term, strict=True)]
                term = float(sum(term))
            terms[name] = term

            if not reward.weight:  # It is only logged, so it must not turn "no score" into 0 or the reverse.
                continue
            if why_unscorable or (term is None and reward.required):
                has_total = False
            if term is not None:
                total = (total or 0.0) + reward.weight * term
        if total is None or not has_total:
            return Score(terms=terms, extras=extras, failures=failures)
        return Score(total=total, per_token=per_token, terms=terms, extras=extras, failures=failures)

    def _metrics_of(self, outcomes_by_name: Mapping[str, list[Outcome]]) -> Metrics:
        metrics: Metrics = defaultdict(list)
        for name, outcomes in outcomes_by_name.items():
            reward = self.by_name[name]
            metrics[f"reward/{name}/unscored"] = [float(outcome.value is None) for outcome in outcomes]
            if reward.timeout:
                metrics[f"reward/{name}/timed_out"] = [float(outcome.timed_out) for outcome in outcomes]
            if reward.on_error == "skip":
                metrics[f"reward/{name}/failed"] = [float(outcome.error is not None) for outcome in outcomes]
            for outcome in outcomes:
                for key, value in outcome.metrics:
                    metrics[key].append(value)
        return dict(metrics)

    @property
    def weighted(self) -> dict[str, Reward]:
        """The rewards that count in the total, by name."""
        return {name: reward for name, reward in self.by_name.items() if reward.weight}

    @property
    def is_rule_based(self) -> bool:
        """Whether the total is known to come from rules alone. A user's function may call a model, so it is not."""
        rewards = self.weighted.values()
        return bool(rewards) and all(getattr(reward.fn, "is_rule_based", False) is True for reward in rewards)

    @property
    def columns(self) -> frozenset[str]:
        """The columns of the data that a reward names, as an argument or in its settings."""
        names: set[str] = set()
        for reward in self.by_name.values():
            names.update(reward.keywords.named, getattr(reward.fn, "named_columns", ()))
        return frozenset(names)

    def name_of(self, reward: int | str | None, setting: str) -> str | None:
        """Return the reward that a setting names, by its name or by its place among the `weighted`."""
        if reward is None:
            return None
        if type(reward) is int and 0 <= reward < len(self.weighted):
            return list(self.weighted)[reward]
        require(reward in self.names, f"`{setting}` is {reward!r}; choose one of {', '.join(self.names)}.")
        return str(reward)

    def setup(self, device: torch.device | str) -> None:
        for reward in self.by_name.values():
            reward.setup(device)

    def close(self) -> None:
        for reward in self.by_name.values():
            reward.close()

    def fix_date(self, date: str | None) -> None:
        """Give the run's date to the chat templates of the reward models, once they are loaded."""
        for reward in self.by_name.values():
            fix_date(getattr(reward.fn, "loaded_tokenizer", None), date)

    def sources(self) -> list[object]:
        """Return what the reward models and their tokenizers are loaded from."""
        sources: list[object] = []
        for reward in self.by_name.values():
            sources += getattr(reward.fn, "model_sources", ())
        return sources

    def model_outlines(self) -> list[torch.nn.Module]:
        """Return the reward models without their weights, for the memory plan."""
        makers = [getattr(reward.fn, "model_outline", None) for reward in self.by_name.values()]
        return [make_outline() for make_outline in makers if make_outline]

    def describe(self) -> dict[str, Any]:
        """Return what a resumed run reports if it has changed."""
        rewards = {}
        for name, reward in self.by_name.items():
            rewards[name] = {"weight": reward.weight, "function": self._definitions[name]}
        return {"reward names": self.names, "reward": rewards}

    @property
    def has_state(self) -> bool:
        """Whether a reward keeps a state, which checkpoints hold."""
        return bool(self._with_state)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of this rank's state of each reward that keeps one, by its name."""
        states = {name: state_of(self.by_name[name].fn) for name in self._with_state}
        return copy.deepcopy({name: state for name, state in states.items() if state is not None})

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.by_name.keys():
            load_state(self.by_name[name].fn, copy.deepcopy(states[name]))


async def _are_set_within(events: Sequence[asyncio.Event], seconds: float | None) -> bool:
    try:
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
    except TimeoutError:
        return False
    return True


def _columns_of(samples: Sequence[Sample]) -> dict[str, list[Any]]:
    """Return the data's own columns, and the keywords that describe the samples."""
    columns: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for sample in samples for key in sample.prompt.columns):
        if isinstance(key, str):
            columns[key] = [sample.prompt.columns.get(key) for sample in samples]
    are_open = [opens_reasoning(sample.prompt) for sample in samples]
    parts = [split_reasoning(sample.text, is_open) for sample, is_open in zip(samples, are_open, strict=True)]
    return columns | {
        "prompts": [sample.prompt.content for sample in samples],
        "completions": [_completion(sample) for sample in samples],
        "completion_ids": [_completion_ids(sample) for sample in samples],
        "completion_texts": [sample.text for sample in samples],
        "opens_reasoning": are_open,
        "completion_reasonings": [part.reasoning for part in parts],
        "completion_answers": [part.answer for part in parts],
        "truncated": [sample.episode.truncated for sample in samples],
        IMAGES_SEEN: [[placed.image for placed in sample.images] for sample in samples],
    }


def _columns_of_episodes(samples: Sequence[Sample], contexts: Sequence[EpisodeContext]) -> dict[str, list[Any]]:
    pairs = zip(samples, contexts, strict=True)
    return {
        "completions": [Transcript(context.messages, sample.text) for sample, context in pairs],
        "environments": [context.environment for context in contexts],
        "step_rewards": [sample.turns.rewards if sample.turns else None for sample in samples],
    }


def _completion_ids(sample: Sample) -> list[int]:
    """Return the tokens that follow the prompt, in all the sequences of an episode."""
    if not sample.earlier_sequences:
        return sample.episode.ids
    return [token for sequence in sample.trajectory.sequences for token in sequence.episode.ids]


def _completion(sample: Sample) -> str | list[Message]:
    """Return a completion in the form of its prompt: as text, or as messages."""
    if sample.turns and sample.branches is None:
        return Transcript(sample.turns.messages, sample.text)
    if isinstance(sample.prompt.content, str):
        return sample.text
    return reply_of(sample.text)
