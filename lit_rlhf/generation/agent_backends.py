"""The backends that answer agents' calls in batches, in blocking code on another thread.

Nobody knows how many calls an agent is about to make, so a batch does not wait for one. The exception is the Trainer's
`deterministic`. A batch then waits until every agent has called or ended, and takes the calls by their content.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch

from lit_rlhf.core.errors import require
from lit_rlhf.generation.adapters import AgentRequest, Backend, checked_turn, require_one_per_seed, with_logprobs
from lit_rlhf.generation.builtin import LocalSampler, PolicyView
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.prefixes import CallScheduler, EngineCall
from lit_rlhf.generation.rescoring import Answered
from lit_rlhf.models.parts import contains_recurrent_layers
from lit_rlhf.types import Episode, Sampler, Sampling

Run = Callable[[Callable[[], None]], Awaitable]  # It runs a function on the thread that may sample.

_QUIET_SECONDS = 0.25  # Under `deterministic`, a batch waits this long after its latest call, for parallel ones.
_MOST_SECONDS_FOR_AN_AGENT = 30.0  # An agent may be waiting for another, whose call would never be sampled.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _OpenCall:
    request: AgentRequest
    reply: asyncio.Future[Episode]


class BatchedCalls(Backend, ABC):
    """Hands calls from the event loop to the sampling thread, and replies back.

    Attributes:
        rescore: If it is set, it gets each episode's answered calls on the sampling thread, once all have ended.
    """

    def __init__(self, stop_ids: frozenset[int], run: Run) -> None:
        super().__init__(stop_ids)
        self.rescore: Callable[[list[Answered]], None] | None = None
        self._answered: dict[int, list[Answered]] = defaultdict(list)  # By episode.
        self._run = run
        self._has_news = asyncio.Event()
        self._is_closed = False
        self._begun: set[int] = set()
        self._ended: set[int] = set()
        self._total_episodes = 0
        self._inbox: deque[Callable[[], None]] = deque()  # What the sampling thread is to do before its next step.
        self._in_order = torch.are_deterministic_algorithms_enabled()
        self._held_back: list[tuple[tuple[int, ...], Callable[[], None]]] = []  # Each job has its place in the order.
        self._callers: set[int] = set()  # The episodes that have a call among those.

    def begin_episode(self, episode: int) -> None:
        self._begun.add(episode)

    async def complete(self, request: AgentRequest) -> Episode:
        require(request.prompt_ids and request.max_tokens > 0, "A call needs a prompt, and room for one token.")
        call = _OpenCall(request, asyncio.get_running_loop().create_future())
        place = (request.group, request.episode, request.seed)
        self._callers.add(request.episode)
        self._post(partial(self._add, call), (0, *place))
        try:
            reply = await call.reply
        except asyncio.CancelledError:
            self._post(partial(self._drop, call), (1, *place))
            raise
        if self.rescore:
            self._answered[request.episode].append((request, reply))
        return reply

    def end_episode(self, episode: int) -> None:
        self._ended.add(episode)
        self._post(partial(self._forget, episode), (2, episode))

    def free(self) -> None:
        self._is_closed = True
        self.rescore = None

    def _post(self, job: Callable[[], None], place: tuple[int, ...]) -> None:
        if self._in_order:
            self._held_back.append((place, job))
        else:
            self._inbox.append(job)
        self._has_news.set()

    async def serve_agents(self, episodes: Collection[int]) -> None:
        self._total_episodes = len(episodes)
        try:
            while not self._ended.issuperset(episodes):
                await self._has_news.wait()
                if self._in_order:
                    await self._wait_for_all_agents()
                    self._inbox.extend(job for _, job in sorted(self._held_back, key=lambda pair: pair[0]))
                    self._held_back.clear()
                    self._callers.clear()
                self._has_news.clear()
                await self._run(partial(self._sample_while_there_is_work, asyncio.get_running_loop()))
            while self.rescore and self._answered:
                await self._run(partial(self.rescore, self._answered.popitem()[1]))
        finally:
            self._is_closed = True

    async def _wait_for_all_agents(self) -> None:
        """Return when every agent has called or ended, and no further call has come for a moment."""
        while True:
            self._has_news.clear()
            silent = self._begun - self._ended - self._callers
            try:
                async with asyncio.timeout(_MOST_SECONDS_FOR_AN_AGENT if silent else _QUIET_SECONDS):
                    await self._has_news.wait()
            except TimeoutError:
                break
        if silent and self._callers:
            self._in_order = False
            log.warning(
                f"An agent has made no call for {_MOST_SECONDS_FOR_AN_AGENT:g} s, so the others go on without it. "
                "Despite `deterministic`, this rollout's batches now depend on timing, and so does their rounding."
            )

    def _sample_while_there_is_work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closed:
            while self._inbox:
                self._inbox.popleft()()
            if not self._has_work():
                return
            replies = self._step()
            if replies:
                loop.call_soon_threadsafe(_deliver, replies)

    @abstractmethod
    def _add(self, call: _OpenCall) -> None: ...

    @abstractmethod
    def _drop(self, call: _OpenCall) -> None:
        """Stop working on a call, which may have been answered already."""

    @abstractmethod
    def _forget(self, episode: int) -> None: ...

    @abstractmethod
    def _has_work(self) -> bool: ...

    @abstractmethod
    def _step(self) -> list[tuple[_OpenCall, Episode]]:
        """Sample for a while, and return the replies that are complete."""


def _deliver(replies: list[tuple[_OpenCall, Episode]]) -> None:
    for call, reply in replies:
        if not call.reply.cancelled():
            call.reply.set_result(reply)


class EngineCalls(BatchedCalls):
    """The built-in engine. A call joins the next step, and reads only the tokens that are not in the KV cache."""

    def __init__(self, engine: Engine, stop_ids: frozenset[int], run: Run) -> None:
        super().__init__(stop_ids, run)
        assert isinstance(engine.scheduler, CallScheduler)
        self._engine = engine
        self._scheduler = engine.scheduler
        self._open_calls: dict[EngineCall, _OpenCall] = {}

    @classmethod
    @contextmanager
    def opened(cls, sampler: LocalSampler, policy: PolicyView, sampling: Sampling, run: Run) -> Iterator[Self]:
        """Yield the backend on a new engine."""
        sequences = sampler.sequences(policy, sampling)
        scheduler = partial(CallScheduler, sequences=sequences, is_recurrent=contains_recurrent_layers(policy.model))
        with sampler.engine(policy.model, sequences, batch_invariant=True, make_scheduler=scheduler) as engine:
            backend = cls(engine, policy.stop_ids, run)
            sequences.on_forward = lambda *_: sampler.on_forward(len(backend._ended), backend._total_episodes)
            yield backend

    def free(self) -> None:
        super().free()
        del self._engine, self._scheduler

    def _add(self, call: _OpenCall) -> None:
        self._open_calls[self._scheduler.submit(call.request)] = call

    def _drop(self, call: _OpenCall) -> None:
        for in_engine in [in_engine for in_engine, open_call in self._open_calls.items() if open_call is call]:
            del self._open_calls[in_engine]
            self._scheduler.cancel(in_engine)

    def _forget(self, episode: int) -> None:
        self._scheduler.end_episode(episode)

    def _has_work(self) -> bool:
        return self._engine.ready

    def _step(self) -> list[tuple[_OpenCall, Episode]]:
        replies = self._scheduler.collect(self._engine.step())
        return [(self._open_calls.pop(call), reply) for call, reply in replies]


class SamplerCalls(BatchedCalls):
    """Any sampler with a blocking `sample`. It gets all the waiting calls that have the same limit and stops at once.

    Args:
        adds_logprobs: Compute the log-probs that the sampler leaves out, while its weights are still there.
    """

    def __init__(
        self, sampler: Sampler, policy: PolicyView, sampling: Sampling, run: Run, *, adds_logprobs: bool = False
    ) -> None:
        super().__init__(policy.stop_ids, run)
        self._sampler = sampler
        self._policy = policy
        self._sampling = sampling
        self._adds_logprobs = adds_logprobs
        self._waiting: dict[_OpenCall, tuple] = {}  # Each has the settings that a batch must share.

    def free(self) -> None:
        super().free()
        del self._policy

    def _add(self, call: _OpenCall) -> None:
        request = call.request
        self._waiting[call] = (min(request.max_tokens, self._sampling.token_limit), request.stop, set(request.stop_ids))

    def _drop(self, call: _OpenCall) -> None:
        self._waiting.pop(call, None)

    def _forget(self, episode: int) -> None:
        """There is nothing to free."""

    def _has_work(self) -> bool:
        return bool(self._waiting)

    def _step(self) -> list[tuple[_OpenCall, Episode]]:
        oldest = next(iter(self._waiting.values()))
        calls = [call for call, settings in self._waiting.items() if settings == oldest]
        calls.sort(key=lambda call: (call.request.group, call.request.seed))
        requests = []
        for call in calls:
            del self._waiting[call]
            policy, request, sampling = call.request.for_sampler(self._policy, self._sampling)
            requests.append(request)
        turns = list(self._sampler.sample(policy, requests, sampling))
        require_one_per_seed(self._sampler, len(turns), len(calls))
        replies = []
        for call, request, turn in zip(calls, requests, turns, strict=True):
            reply = checked_turn(self._sampler, request, turn, policy.routers)
            if self._adds_logprobs:
                reply = with_logprobs(policy.model, request, reply, sampling.temperature)
            replies.append((call, reply))
        return replies
