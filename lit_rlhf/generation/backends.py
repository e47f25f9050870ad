"""One awaitable interface to every kind of sampler.

An episode calls `await backend.generate(sequence)` for each of its turns, or `await backend.complete(request)` for
each call of its agent. It does not know what answers it. Only `Backends.open` knows that:

- The built-in engine keeps each sequence's KV cache between turns, and runs on the Trainer's thread.
- A `Sampler` has a blocking `sample`, which gets the turns of many episodes in one call.
- An `AsyncSampler`, such as `VLLMSampler`, is asked for each turn by itself.

To add a backend, write a subclass of `AsyncSampler` in a file of its own. Nothing here needs to change.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from lit_rlhf.core.concurrency import CallingThread, Thread, until_done
from lit_rlhf.core.errors import memory_advice, require
from lit_rlhf.core.images import moved
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.distributed.strategy import is_sharded
from lit_rlhf.generation.adapters import (
    AgentRequest,
    AsyncBackend,
    AsyncSampler,
    Backend,
    RecordedBackend,
    Recording,
    checked_turn,
    require_one_per_seed,
    with_logprobs,
)
from lit_rlhf.generation.agent_backends import BatchedCalls, EngineCalls, SamplerCalls
from lit_rlhf.generation.builtin import LocalSampler, PolicyView
from lit_rlhf.generation.checks import replay_mismatch
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.rescoring import rescore, samples_in_fp32_on_a_cpu
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.models.checks import check_on_all_ranks
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.routing import Routers
from lit_rlhf.types import Episode, Prompt, Request, Sampler, Sampling, Tokenizer

__all__ = ["AgentRequest", "AsyncSampler", "Backend", "Backends", "RecordedBackend", "Recording", "SamplingJob"]


class Backends:
    """Opens the backend of each rollout. This is the only code that knows what kind of sampler a run has.

    Args:
        sampler: The user's, or None for the built-in one.
        context: Is entered around every use of the models, for autocast and the like.
    """

    def __init__(
        self,
        networks: Networks,
        heartbeat: Heartbeat,
        context: Callable[[], AbstractContextManager],
        *,
        sampler: Sampler | None,
        cache_tokens: int | None,
        lockstep: bool,
    ) -> None:
        require(
            sampler is None or hasattr(sampler, "sample"),
            "`sampler` needs a `sample(policy, requests, sampling)` method, or must subclass `AsyncSampler`.",
        )
        require(not (lockstep and networks.vision.train), "`lockstep` cannot be used with `vision.train`.")
        self.sampler: Sampler = sampler or LocalSampler(cache_tokens, heartbeat.on_forward)
        self.lockstep = lockstep
        self._networks = networks
        self._heartbeat = heartbeat
        self._context = context

    @property
    def builtin(self) -> LocalSampler | None:
        """The built-in sampler, unless the user has given another."""
        if isinstance(self.sampler, LocalSampler):
            return self.sampler
        return None

    @property
    def keeps_a_copy(self) -> bool:
        """Whether the sampler has its own copy of the weights."""
        return hasattr(self.sampler, "update_weights")

    @property
    def samples_from_its_copy(self) -> bool:
        """Whether the next rollout uses that copy.

        It does not when one of several ranks samples alone, as in `generate`, since a weight sync needs every rank.
        """
        is_alone = dist.is_initialized() and dist.get_world_size() > self._heartbeat.ranks.size
        return self.keeps_a_copy and not is_alone

    @property
    def image_refusal(self) -> str:
        """Why the sampler cannot be given images. It is empty if it can."""
        if self.builtin:
            return ""
        return (
            f"`sampler` ({type(self.sampler).__name__}) cannot be given images. Leave it out, to use the built-in one."
        )

    def require_supported(self, sampling: Sampling) -> None:
        if isinstance(self.sampler, AsyncSampler):
            self.sampler.require_supported(sampling)

    def verify_fast_paths(self, ranks: Ranks) -> None:
        """Run the built-in sampler's start-up check, after the networks' own. Until then it takes the fallback."""
        if self.builtin:
            policy = self._networks.policy
            with self._context(), policy.sampling_model(gather=not self.lockstep) as model:
                self._verify(self.builtin, model, policy.encoder_for(model), ranks, try_engine=policy.fast)

    def _verify(
        self, sampler: LocalSampler, model: nn.Module, encode: Encode | None, ranks: Ranks, *, try_engine: bool
    ) -> None:
        probe = self._networks.probe_batch()
        images = probe.images_of(len(probe) - 1)
        sampler.choose_loop(model, probe.prompts, ranks, try_engine=try_engine, images=images, encode=encode)

    def verify_routing_replay(self, ranks: Ranks) -> str | None:
        """Switch routing replay on, after `verify_fast_paths`. Return why the start-up check forbids it, if it does."""
        policy = self._networks.policy
        sample = self._sample_with_routing if self.builtin else None
        batch = self._networks.probe_batch().to(ranks.device)
        with self._context():
            reason = check_on_all_ranks(partial(replay_mismatch, policy, batch, sample), ranks)
        if reason:
            policy.routers = None
        return reason

    def _sample_with_routing(self, requests: list[Request], sampling: Sampling) -> list[Episode]:
        policy = self._networks.policy
        # Outside a rollout, no rank would answer the heartbeat that sampling sends now and then.
        with self._heartbeat.no_sync(), policy.sampling_model(gather=not self.lockstep) as model:
            no_tokenizer = cast(Tokenizer, None)  # Only stop strings would need one.
            view = PolicyView(model, no_tokenizer, frozenset(), policy.encoder_for(model), policy.routers)
            return self.sampler.sample(view, requests, sampling)

    def open(self, job: "SamplingJob") -> AbstractContextManager[Backend]:
        """Return the context of a backend. One that `blocks_training` must finish inside it, and so must every rank."""
        if job.recording is not None:
            return self._joined(RecordedBackend(job.recording, self._stop_ids(job)))
        if self.samples_from_its_copy and not job.from_reference:
            return self._open_on_copy(job)
        return self._open_on_learner(job)

    def close(self) -> None:
        close = getattr(self.sampler, "close", None)
        if close is not None:
            close()

    def _stop_ids(self, job: "SamplingJob") -> frozenset[int]:
        return self._networks.stop_ids | job.end_of_turn

    def _routers(self, job: "SamplingJob") -> Routers | None:
        """Return the layers whose experts are to be recorded. Only the samples that are trained on need any."""
        if not job.is_for_training:
            return None
        return self._networks.policy.routers

    @contextmanager
    def _joined(self, backend: Backend) -> Iterator[Backend]:
        with self._heartbeat.join():
            yield backend

    @contextmanager
    def _open_on_copy(self, job: "SamplingJob") -> Iterator[Backend]:
        sampler = self.sampler
        policy = PolicyView(
            cast(nn.Module, None), self._networks.tokenizer, self._stop_ids(job), None, self._routers(job)
        )
        if isinstance(sampler, AsyncSampler) and type(sampler).sample is AsyncSampler.sample:
            yield AsyncBackend(sampler, policy, job.sampling)
        else:
            run = partial(_run_on, job.background_thread or job.trainer_thread, self._heartbeat.ranks.device)
            in_order = job.logprobs_reach_the_loss or policy.routers is not None
            yield _blocking_backend(sampler, policy, job, run, in_order=in_order)

    @contextmanager
    def _open_on_learner(self, job: "SamplingJob") -> Iterator[Backend]:
        network = self._networks.policy
        if job.from_reference:
            network = self._networks.reference
        advice = memory_advice("while sampling: lower `cache_tokens`, or under ZeRO-3 set `lockstep`.")
        with advice, self._context(), network.sampling_model(gather=not self.lockstep) as model:
            encode = network.encoder_for(model)
            policy = PolicyView(model, self._networks.tokenizer, self._stop_ids(job), encode, self._routers(job))
            sampler = self.sampler
            if job.from_reference or self.keeps_a_copy:  # The reference may be of another architecture.
                cache_tokens = sum(len(prompt.ids) + job.sampling.token_limit for prompt in job.prompts)
                sampler = LocalSampler(cache_tokens, self._heartbeat.on_forward)
                self._verify(sampler, model, policy.encode, self._heartbeat.ranks, try_engine=network.fast)
            idle_forward = None
            if isinstance(sampler, LocalSampler) and is_sharded(model):
                idle_forward = partial(sampler.idle_forward, policy, job.prompts[0].ids[0])
            with self._heartbeat.join(idle_forward), self._backend_on(sampler, policy, job) as backend:
                backend.blocks_training = True
                if isinstance(backend, BatchedCalls) and self._needs_rescoring(job, model):
                    backend.rescore = partial(rescore, self._networks.policy, model)
                try:
                    yield backend
                finally:
                    backend.free()

    def _needs_rescoring(self, job: "SamplingJob", model: nn.Module) -> bool:
        if not job.logprobs_reach_the_loss or not self.builtin or is_sharded(model):
            return False
        return samples_in_fp32_on_a_cpu(model)

    @contextmanager
    def _backend_on(self, sampler: Sampler, policy: PolicyView, job: "SamplingJob") -> Iterator[Backend]:
        # The log-probs of an asynchronous round go into the loss, and so do replayed experts. Both depend on rounding,
        # which must then follow from the seed.
        is_asynchronous = job.background_thread is not None
        rounding_matters = is_asynchronous or policy.routers is not None
        in_order = rounding_matters or self.lockstep or torch.are_deterministic_algorithms_enabled()
        run: Callable = job.trainer_thread.run
        if not isinstance(sampler, LocalSampler):
            # A signal may interrupt a user's sampler, except in lockstep, where the other ranks wait for its passes.
            if not self.lockstep:
                run = partial(_run_on, job.trainer_thread, self._heartbeat.ranks.device)
            adds_logprobs = is_asynchronous and not self.lockstep
            yield _blocking_backend(sampler, policy, job, run, in_order=in_order, adds_logprobs=adds_logprobs)
        elif sampler.loop is not None:  # The fallback's numerical error depends on which rows share a batch.
            yield _blocking_backend(sampler, policy, job, run, in_order=True)
        elif job.has_agents:
            with EngineCalls.opened(sampler, policy, job.sampling, run) as calls:
                yield calls
        else:
            sequences = sampler.sequences(policy, job.sampling)
            with sampler.engine(policy.model, sequences, batch_invariant=job.has_turns) as engine:
                yield _EngineBackend(engine, policy.stop_ids, run, in_order=in_order)


def _blocking_backend(
    sampler: Sampler,
    policy: PolicyView,
    job: "SamplingJob",
    run: Callable,
    *,
    in_order: bool,
    adds_logprobs: bool = False,
) -> Backend:
    if job.has_agents:  # Nobody knows which calls are still to come, so only `deterministic` waits for them.
        return SamplerCalls(sampler, policy, job.sampling, run, adds_logprobs=adds_logprobs)
    return _SamplerBackend(sampler, policy, job.sampling, run, in_order=in_order, adds_logprobs=adds_logprobs)


@dataclass(frozen=True, kw_only=True)
class SamplingJob:
    """What a backend is opened for.

    Attributes:
        prompts: Those of all ranks.
        has_agents: Whether the backend answers agents' calls, in place of turns.
        end_of_turn: The tokens with which the chat template ends a turn, beside the model's own stop tokens.
        trainer_thread: Does the work that needs the model.
        background_thread: For an asynchronous round, the thread on which a blocking sampler works beside training.
        recording: Turns to hand out again, in place of sampling.
    """

    prompts: Sequence[Prompt]
    sampling: Sampling
    has_turns: bool
    has_agents: bool = False
    end_of_turn: frozenset[int]
    trainer_thread: CallingThread
    background_thread: Thread | None = None
    is_for_training: bool = False
    logprobs_reach_the_loss: bool = False
    from_reference: bool = False
    recording: Recording | None = None


async def _run_on(thread: Thread, device: torch.device | str, function: Callable[[], None]) -> None:
    """Run a user's sampler on a thread. There, "cuda" must mean this rank's GPU, as it does on the Trainer's thread."""

    def run_on_device() -> None:
        is_gpu = torch.device(device).type == "cuda"
        with torch.cuda.device(device) if is_gpu else nullcontext():
            function()

    future = thread.submit(run_on_device)
    await until_done(future)
    future.result()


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


class _EngineBackend(_BatchingBackend):
    """The built-in engine. A sequence keeps its KV cache while it waits for its tools, so no token is read twice."""

    def __init__(self, engine: Engine, stop_ids: frozenset[int], run: Callable, *, in_order: bool) -> None:
        super().__init__(stop_ids, run, in_order)
        self._engine = engine
        self._in_engine: dict[LiveSequence, Any] = {}  # The engine's own record of each sequence.
        self._owners: dict[Any, LiveSequence] = {}

    def free(self) -> None:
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


class _SamplerBackend(_BatchingBackend):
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
        require_one_per_seed(self._sampler, len(turns), len(sequences))
        return [(sequence, self._checked(sequence, turn)) for sequence, turn in zip(sequences, turns, strict=True)]

    def _checked(self, sequence: LiveSequence, turn: Episode) -> Episode:
        request = sequence.request()
        turn = checked_turn(self._sampler, request, turn, self._policy.routers)
        if not self._adds_logprobs:
            return turn
        return with_logprobs(self._policy.model, request, turn, self._sampling.temperature)
