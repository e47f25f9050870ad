"""The interface of a backend, and its adapter for each kind of sampler.

Those that answer agents' calls in batches are in `agent_backends.py`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lit_rlhf.core.concurrency import run_together, until_done, wait_for
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.checks import forward_logprobs
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.sequence import LaterTurn, LiveSequence
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models.routing import Routers
from lit_rlhf.types import Episode, Request, Sampler, Sampling

Recording = dict[int, Episode]  # Turns that were sampled, by a digest of the seed and the context that gave each.


@dataclass(frozen=True, kw_only=True)
class AgentRequest:
    """One call of an agent. It stands by itself: the backend finds out what it has cached of the context.

    Attributes:
        prompt_ids: The whole context. With `max_tokens`, it must fit the model's context length.
        images: The images in `prompt_ids`.
        seed: The reply's first token is drawn with this seed's first random number, whatever was cached.
        max_tokens: The longest reply, unless the run's `max_new_tokens` is less.
        stop, stop_ids: The strings and tokens that end the reply, beside the run's own. They stay in it.
        episode, group: Numbers that are equal for the calls of one episode, and for those of one group.
        already_read: How many of `prompt_ids` an earlier call has read. The reply may leave out their `experts`.
    """

    prompt_ids: list[int]
    images: Placed = ()
    seed: int
    max_tokens: int
    stop: tuple[str, ...] = ()
    stop_ids: Collection[int] = ()
    episode: int
    group: int
    already_read: int = 0

    @property
    def digest(self) -> int:
        """A number that stands for all that decides the reply, apart from the weights and the run's settings."""
        images = [(placed.image.digest, placed.start) for placed in self.images]
        stops = (sorted(self.stop), sorted(self.stop_ids))
        return derive_seed(self.seed, self.max_tokens, str(self.prompt_ids), str(images), ascii(stops))

    def for_sampler(self, policy: PolicyView, sampling: Sampling) -> tuple[PolicyView, Request, Sampling]:
        """Return the arguments with which a sampler is asked for the reply, given the run's own."""
        policy = replace(policy, stop_ids=policy.stop_ids.union(self.stop_ids))
        request = LaterTurn(
            prompt_ids=self.prompt_ids,
            seeds=[self.seed],
            images=self.images,
            group=self.group,
            first_seed=self.seed,
            position=0,
            already_read=self.already_read,
        )
        max_tokens = min(self.max_tokens, sampling.token_limit)
        return policy, request, replace(sampling, max_new_tokens=max_tokens, stop=[*sampling.stop, *self.stop])


class Backend:
    """Samples for one rollout. Each kind of sampler has an adapter, so a new sampler needs none.

    It is opened either for turns (`generate`, `release` and `serve`) or for agents (`complete`, `end_episode` and
    `serve_agents`).

    Attributes:
        stop_ids: The tokens that end a turn.
        blocks_training: Whether the Trainer's thread must wait until it has finished, as when it samples with the
            learner's own weights.
    """

    blocks_training = False

    def __init__(self, stop_ids: frozenset[int]) -> None:
        self.stop_ids = stop_ids

    async def generate(self, sequence: LiveSequence) -> Episode:
        """Return the policy's next turn of this sequence."""
        raise NotImplementedError("This backend was opened for agents.")

    def release(self, sequence: LiveSequence) -> None:
        """Note that this sequence will have no further turn."""

    async def serve(self, sequences: Sequence[LiveSequence]) -> None:
        """Do the backend's own work beside the episodes, until all these sequences have been released."""

    async def complete(self, request: AgentRequest) -> Episode:
        """Return the reply to an agent's call. A call that is cancelled frees what it holds."""
        raise NotImplementedError("This backend was opened for turns.")

    def end_episode(self, episode: int) -> None:
        """Note that this episode of an agent will make no further call."""

    async def serve_agents(self, episodes: Collection[int] | None = None) -> None:
        """Do the backend's own work beside the agents, until all these episodes have ended or this is cancelled.

        A backend that has no such work returns at once.
        """


class AsyncSampler(ABC):
    """The base of a sampler that takes requests while it works on others, as an inference server does.

    It keeps its own copy of the weights. With `rounds_ahead`, it samples while the learner trains.
    """

    @abstractmethod
    def update_weights(self, weights: Weights) -> Mapping[str, float] | None:
        """Take new weights, and perhaps return metrics. It is called on every rank, while no request is open."""

    @abstractmethod
    async def generate(self, policy: Any, request: Request, sampling: Sampling) -> Episode:
        """Return the completion of a request that has one seed.

        `policy.tokenizer` is the tokenizer, and `policy.stop_ids` are the tokens that end a completion.
        """

    def require_supported(self, sampling: Sampling) -> None:  # noqa: B027
        """Raise a `UsageError` for settings that this sampler cannot honour. A module asks before it loads anything."""

    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        """Return one episode per seed, and block meanwhile. If a subclass overrides this, all turns go through it."""
        turns = []
        for request in requests:
            for seed in request.seeds:
                turns.append(self.generate(policy, replace(request, seeds=[seed]), sampling))
        return wait_for(run_together(turns))


class AsyncBackend(Backend):
    """Passes each turn or call on as it comes, so that no episode waits for another."""

    def __init__(self, sampler: AsyncSampler, policy: PolicyView, sampling: Sampling) -> None:
        super().__init__(policy.stop_ids)
        self._sampler = sampler
        self._policy = policy
        self._sampling = sampling

    async def generate(self, sequence: LiveSequence) -> Episode:
        sampling = replace(self._sampling, max_new_tokens=sequence.room)
        return await self._ask(self._policy, sequence.request(), sampling)

    async def complete(self, request: AgentRequest) -> Episode:
        return await self._ask(*request.for_sampler(self._policy, self._sampling))

    async def _ask(self, policy: PolicyView, request: Request, sampling: Sampling) -> Episode:
        turn = await self._sampler.generate(policy, request, sampling)
        return checked_turn(self._sampler, request, turn, policy.routers)


class _BatchingBackend(Backend, ABC):
    """Collects the turns that episodes ask for, and samples them in batches, in blocking code on another thread.

    The first batch always waits for every episode's request. With `in_order`, so does each later one, and then no batch
    depends on which tool was quicker. Otherwise an episode joins the next step as soon as its own replies are in.

    Args:
        run: Runs a function on the thread that may sample.
    """

    def __init__(
        self, stop_ids: frozenset[int], run: Callable[[Callable[[], None]], Awaitable], in_order: bool
    ) -> None:
        super().__init__(stop_ids)
        self._run = run
        self._in_order = in_order
        self._has_news = asyncio.Event()
        self._is_cancelled = False
        # The event loop adds to the inbox, and the sampling thread takes from it. None stands for a release.
        self._inbox: dict[LiveSequence, Future[Episode] | None] = {}
        self._expected: dict[LiveSequence, None] = {}  # An ordered set of those whose next request is due.
        self._being_sampled: dict[LiveSequence, Future[Episode]] = {}

    async def generate(self, sequence: LiveSequence) -> Episode:
        turn: Future[Episode] = Future()
        self._inbox[sequence] = turn
        self._has_news.set()
        await until_done(turn)
        return turn.result()

    def release(self, sequence: LiveSequence) -> None:
        if not sequence.is_single_turn:
            self._inbox[sequence] = None
            self._has_news.set()

    async def serve(self, sequences: Sequence[LiveSequence]) -> None:
        self._expected = dict.fromkeys(sequences)
        waits_for_all = True
        try:
            while self._expected:
                await self._has_news.wait()
                self._has_news.clear()
                needed = len(self._expected) if waits_for_all else 1
                if len(self._inbox) >= needed:
                    await self._run(self._sample_while_there_is_work)
                    waits_for_all = self._in_order
        finally:
            self._is_cancelled = True

    def _sample_while_there_is_work(self) -> None:
        self._take_inbox()
        while self._has_work() and not self._is_cancelled:
            for sequence, turn in self._step():
                if not sequence.is_single_turn:
                    self._expected[sequence] = None
                self._being_sampled.pop(sequence).set_result(turn)
            if self._inbox and not self._in_order:
                self._take_inbox()

    def _take_inbox(self) -> None:
        """Take the requests in the order in which their sequences were handed out, and not as they came back."""
        first_turns: dict[tuple, list[LiveSequence]] = {}  # A group shares its prompt, unless the resets differed.
        for sequence in [sequence for sequence in self._expected if sequence in self._inbox]:
            del self._expected[sequence]
            turn = self._inbox.pop(sequence)
            if turn is None:
                self._forget(sequence)
                continue
            self._being_sampled[sequence] = turn
            if sequence.turns:
                self._add_later_turn(sequence)
            else:
                prompt = sequence.prompt
                first_turns.setdefault((sequence.group, tuple(prompt.ids), prompt.images), []).append(sequence)
        for group in first_turns.values():
            self._add_first_turns(replace(group[0].request(), seeds=[sequence.seed for sequence in group]), group)

    @abstractmethod
    def _add_first_turns(self, request: Request, group: list[LiveSequence]) -> None: ...

    @abstractmethod
    def _add_later_turn(self, sequence: LiveSequence) -> None: ...

    @abstractmethod
    def _forget(self, sequence: LiveSequence) -> None: ...

    @abstractmethod
    def _has_work(self) -> bool: ...

    @abstractmethod
    def _step(self) -> list[tuple[LiveSequence, Episode]]:
        """Sample for a while, and return the turns that have ended."""


class EngineBackend(_BatchingBackend):
    """The built-in engine. A sequence keeps its KV cache while it waits for its tools, so no token is read twice."""

    def __init__(self, engine: Engine, stop_ids: frozenset[int], run: Callable, *, in_order: bool) -> None:
        super().__init__(stop_ids, run, in_order)
        self._engine = engine
        self._in_engine: dict[LiveSequence, Any] = {}  # The engine's own record of each sequence.
        self._owners: dict[Any, LiveSequence] = {}

    def free(self) -> None:
        """Let go of the KV cache at once, since the rewards and the update need its memory."""
        self._is_cancelled = True
        del self._engine

    def _add_first_turns(self, request: Request, group: list[LiveSequence]) -> None:
        for sequence, record in zip(group, self._engine.add(request), strict=True):
            self._in_engine[sequence] = record
            self._owners[record] = sequence

    def _add_later_turn(self, sequence: LiveSequence) -> None:
        record = self._in_engine[sequence]
        start = len(record.ids)
        images = tuple(image for image in sequence.episode.images if image.start >= start)
        self._engine.extend(record, sequence.episode.ids[start:], images and moved(images, -start))

    def _forget(self, sequence: LiveSequence) -> None:
        record = self._in_engine.pop(sequence)
        del self._owners[record]
        self._engine.release(record)

    def _has_work(self) -> bool:
        return self._engine.ready

    def _step(self) -> list[tuple[LiveSequence, Episode]]:
        turns = []
        for record in self._engine.step():
            sequence = self._owners[record]
            start = len(sequence.episode.ids)
            turn = Episode(
                ids=record.ids[start:],
                logprobs=record.logprobs[start:],
                truncated=not record.stopped,
                experts=record.experts_from(sequence.already_read),
            )
            turns.append((sequence, turn))
            if sequence.is_single_turn:
                self._forget(sequence)
        return turns


class SamplerBackend(_BatchingBackend):
    """Any sampler with a blocking `sample`. It keeps no cache, so a later turn's prompt is the episode so far.

    Args:
        adds_logprobs: Compute the log-probs that the sampler leaves out, while its weights are still there.
    """

    def __init__(
        self,
        sampler: Sampler,
        policy: PolicyView,
        sampling: Sampling,
        run: Callable,
        *,
        in_order: bool,
        adds_logprobs: bool = False,
    ) -> None:
        super().__init__(policy.stop_ids, run, in_order)
        self._sampler = sampler
        self._policy = policy
        self._sampling = sampling
        self._adds_logprobs = adds_logprobs
        # One call has one `max_new_tokens`, so the requests wait by the tokens that their episodes have left.
        self._waiting: dict[int, list[tuple[Request, list[LiveSequence]]]] = {}

    def _add_first_turns(self, request: Request, group: list[LiveSequence]) -> None:
        self._waiting.setdefault(group[0].room, []).append((request, group))

    def _add_later_turn(self, sequence: LiveSequence) -> None:
        self._waiting.setdefault(sequence.room, []).append((sequence.request(), [sequence]))

    def _forget(self, sequence: LiveSequence) -> None:
        """There is nothing to free."""

    def _has_work(self) -> bool:
        return bool(self._waiting)

    def _step(self) -> list[tuple[LiveSequence, Episode]]:
        room = max(self._waiting)  # The episodes that are behind go first, and may catch up with others.
        requests = []
        sequences = []
        for request, group in self._waiting.pop(room):
            requests.append(request)
            sequences += group
        turns = list(self._sampler.sample(self._policy, requests, replace(self._sampling, max_new_tokens=room)))
        require(
            len(turns) == len(sequences),
            f"`sampler` ({type(self._sampler).__name__}) returned {len(turns)} episodes for {len(sequences)} seeds.",
        )
        return [(sequence, self._checked(sequence, turn)) for sequence, turn in zip(sequences, turns, strict=True)]

    def _checked(self, sequence: LiveSequence, turn: Episode) -> Episode:
        request = sequence.request()
        turn = checked_turn(self._sampler, request, turn, self._policy.routers)
        if not self._adds_logprobs:
            return turn
        return with_logprobs(self._policy.model, request, turn, self._sampling.temperature)


class RecordedBackend(Backend):
    """Hands out the turns that a checkpoint holds, so that a round can be played again and scored after a resume.

    Attributes:
        has_diverged: Whether an episode has asked for a turn in a context that was not recorded.
    """

    blocks_training = True  # It needs no weights, but the collector must see how it went before it goes on.

    def __init__(self, recording: Recording, stop_ids: frozenset[int]) -> None:
        super().__init__(stop_ids)
        self._recording = recording
        self.has_diverged = False

    async def generate(self, sequence: LiveSequence) -> Episode:
        return self._look_up(sequence.digest(len(sequence.episode.ids)), sequence.prompt.ids)

    async def complete(self, request: AgentRequest) -> Episode:
        return self._look_up(request.digest, request.prompt_ids)

    def _look_up(self, digest: int, prompt_ids: list[int]) -> Episode:
        turn = self._recording.get(digest)
        if turn is None:
            self.has_diverged = True
            return Episode(ids=prompt_ids[-1:], truncated=True)  # The round is sampled anew, so this is not used.
        return turn


def with_logprobs(model: nn.Module, request: Request, turn: Episode, temperature: float) -> Episode:
    """Return the turn with log-probs. If the sampler gave none, they come from the model's standard forward pass."""
    if turn.logprobs is not None:
        return turn
    logprobs, _ = forward_logprobs(model, [request], [turn], temperature)
    return replace(turn, logprobs=logprobs.tolist())


def checked_turn(sampler: object, request: Request, episode: object, routers: Routers | None) -> Episode:
    """Return a sampler's result, with its experts only if they will be replayed. Say what is wrong, if anything is."""
    name = f"`sampler` ({type(sampler).__name__})"
    require(isinstance(episode, Episode), f"{name} must return `Episode`s, not {type(episode).__name__}.")
    assert isinstance(episode, Episode)
    require(len(episode.ids), f"{name} returned an empty episode; one that stops at once holds its stop token.")
    for setting, values in (("logprobs", episode.logprobs), ("chosen", episode.chosen)):
        require(values is None or len(values) == len(episode.ids), f"{name} must give `{setting}` for each token.")
    if episode.experts is None:
        return episode
    if routers is None:
        return replace(episode, experts=None)
    experts = routers.checked(episode.experts, name)
    positions = len(request.prompt_ids) + len(episode.ids) - 1
    already_read = request.already_read if isinstance(request, LaterTurn) else 0
    require(
        len(experts) in (positions, positions - already_read),  # An earlier turn's rows may be left out.
        f"{name} gave `experts` for {len(experts)} positions. It must give {positions}: one for each token of "
        "`prompt_ids` and `ids`, except the last.",
    )
    return replace(episode, experts=experts)
