"""One rank's groups of a rollout. No step here makes a collective, so each may run beside training."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

import torch

from lit_rlhf.core.errors import UsageError, memory_advice
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import decode_completion
from lit_rlhf.distributed.ranks import SECONDS_BETWEEN_WAITS, Heartbeat
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.builtin import LocalSampler, PolicyView, checked_sample
from lit_rlhf.generation.resubmit import Resubmitter, Submitter
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.generation.vllm.sampler import VLLMSampler
from lit_rlhf.reading.formatting import TaskPrompt
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.episodes import Episodes
from lit_rlhf.rollout.play import Play
from lit_rlhf.rollout.round import Key, TrainerState
from lit_rlhf.types import Episode, Prompt, Request, Sample, Sampler, Sampling, Score, Tokenizer


def plays_of(prompt: Prompt, tasks: Tasks, seeds: list[int], key: Key) -> list[Play]:
    if not isinstance(prompt, TaskPrompt):
        raise UsageError("With tools or environments, make the prompts by a data module's `render(..., tasks=...)`.")
    task_seed = derive_seed(*key, "environment") % 2**31  # which any library takes
    return [Play(prompt, tasks, seed=seed, task_seed=task_seed) for seed in seeds]


class Share:
    """Call `open`, `sample`, `finish` and `score` in this order, and `close` in any case.

    Attributes:
        heartbeat: Is told of progress. None once the work has moved to other threads.
        progress: The completions that are finished, and of how many.
        sampled: On other threads, done when the sampler is no longer needed.
        scored: On other threads, done when all is.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        heartbeat: Heartbeat,
        *,
        key: Key,
        first: int,
        group_size: int,
        sampling: Sampling,
        tasks: Tasks,
        state: TrainerState,
    ) -> None:
        self.prompts, self.group_size, self.sampling, self.state = prompts, group_size, sampling, state
        self.heartbeat: Heartbeat | None = heartbeat
        slots = range(heartbeat.ranks.rank, len(prompts), heartbeat.ranks.size)
        self._seeds = {slot: [derive_seed(*key, first + slot, i) for i in range(group_size)] for slot in slots}
        self._episodes = None
        if tasks:
            plays = [plays_of(prompts[slot], tasks, self._seeds[slot], (*key, first + slot)) for slot in slots]
            self._episodes = Episodes(plays, self._on_wait)
        self.samples: list[Sample] = []
        self.metrics: dict[str, list[float]] = {}
        self.seconds = {"sample": 0.0, "reward": 0.0}
        self.progress, self.cancelled = (0, 0), False
        self.sampled: Future | None = None
        self.scored: Future | None = None
        self._closed = threading.Lock()

    def open(self) -> None:
        if self._episodes:
            self._episodes.open()

    def sample(self, sampler: Sampler, policy: PolicyView, *, in_order: bool) -> None:
        """`in_order` keeps the sampler's batches from depending on which tool answers first."""
        if self._episodes is None:
            self.samples = self._complete(sampler, policy)
            return
        if isinstance(sampler, LocalSampler) and sampler.loop is None:
            sequences = Sequences(self.sampling, policy.tokenizer, policy.stop_ids, sampler.on_forward, policy.encode)
            with sampler.engine(policy.model, sequences, batch_invariant=True) as engine:
                self._episodes.play(engine, policy.stop_ids, in_order=in_order)
        elif submit := _submit_of(sampler):
            submitter = Submitter(partial(submit, policy), self.sampling, self._on_progress)
            self._episodes.play(submitter, policy.stop_ids, in_order=False)
        else:  # the general loops round a row by the batch that it is in
            resubmitter = Resubmitter(partial(checked_sample, sampler, policy), self.sampling)
            self._episodes.play(resubmitter, policy.stop_ids, in_order=in_order or isinstance(sampler, LocalSampler))
        self.samples = [play.sample() for play in self._episodes.plays]

    def _complete(self, sampler: Sampler, policy: PolicyView) -> list[Sample]:
        asked = [(self.prompts[slot], seeds) for slot, seeds in self._seeds.items()]
        requests = [Request(prompt_ids=prompt.ids, seeds=seeds, images=prompt.images) for prompt, seeds in asked]
        if submit := _submit_of(sampler):
            futures = [future for request in requests for future in submit(policy, request, self.sampling)]
            while waiting := wait(futures, SECONDS_BETWEEN_WAITS).not_done:
                self._on_progress(len(futures) - len(waiting), len(futures))
            episodes = [future.result() for future in futures]
        else:
            episodes = checked_sample(sampler, policy, requests, self.sampling) if requests else []
        prompts = (prompt for prompt, seeds in asked for _ in seeds)
        return [
            Sample(prompt=p, episode=e, text=p.prefill + decode_completion(policy.tokenizer, p.ids, e.ids))
            for p, e in zip(prompts, episodes, strict=True)
        ]

    def finish(self) -> None:
        """Adds the environments' last rewards, or their faults."""
        if self._episodes:
            self._episodes.finish()
            both = zip(self.samples, self._episodes.plays, strict=True)
            self.samples = [replace(sample, turns=play.turns()) for sample, play in both]

    def score(self, scorer: Scorer, tokenizer: Tokenizer, device: torch.device) -> None:
        """No reward sees an episode whose environment failed."""
        whole = [at for at, sample in enumerate(self.samples) if not sample.fault]
        seeds = [*chain(*self._seeds.values())]
        plays = [self._episodes.plays[at] for at in whole] if self._episodes else []
        if not self.samples:
            return
        with (
            memory_advice("while scoring: lower the reward model's `batch_size`, or set its `dtype`."),
            torch.autocast(device.type, enabled=False),  # Lightning validates inside autocast
        ):
            scores, self.metrics = scorer.score(
                [self.samples[at] for at in whole],
                tokenizer=tokenizer,
                seeds=[derive_seed(seeds[at], "reward") for at in whole],
                trainer_state=self.state,
                environments=[play.session.instance for play in plays],
                environment_threads=[play.session.on_own_thread for play in plays],
                transcripts=[play.messages_for_rewards() for play in plays],
                groups=[at // self.group_size for at in whole],
                on_wait=self._on_wait,
            )
        found, unscored = dict(zip(whole, scores, strict=True)), Score(terms=dict.fromkeys(scorer.names))
        self.samples = [replace(sample, score=found.get(at, unscored)) for at, sample in enumerate(self.samples)]

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started

    def close(self) -> None:
        if self._episodes and self._closed.acquire(blocking=False):
            self._episodes.close()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError("The run ended before this round was finished.")

    def _on_wait(self) -> None:
        self.raise_if_cancelled()
        if self.heartbeat:
            self.heartbeat.on_wait()

    def _on_progress(self, finished: int, total: int) -> None:
        self.raise_if_cancelled()
        self.progress = finished, total
        if self.heartbeat:
            self.heartbeat.on_forward(finished, total)


def _submit_of(sampler: Sampler) -> Callable[[PolicyView, Request, Sampling], list[Future[Episode]]] | None:
    """What asks without waiting. A subclass's own `sample` must not be bypassed."""
    return sampler.submit if isinstance(sampler, VLLMSampler) and type(sampler).sample is VLLMSampler.sample else None
