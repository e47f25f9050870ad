"""The two threads on which rounds are sampled and scored while the Trainer trains. Each takes rounds in order."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import nullcontext

import torch

from lit_rlhf.core.concurrency import Worker
from lit_rlhf.distributed.ranks import SECONDS_BETWEEN_WAITS, Heartbeat
from lit_rlhf.rollout.share import Share

_SECONDS_TO_STOP = 5


class Background:
    """Its waits are collectives, which raise one rank's error on all. It adds how long each side waited to `waits`."""

    def __init__(self, heartbeat: Heartbeat, waits: dict[str, float]) -> None:
        self._heartbeat, self._waits = heartbeat, waits
        self._sampling, self._scoring = Worker("lit_rlhf sampling"), Worker("lit_rlhf scoring")
        self._shares: list[Share] = []  # not yet handed back
        self._idle_since: float | None = None

    def start(self, share: Share, sample: Callable[[], None] | None, score: Callable[[], None]) -> None:
        """Without `sample`, the share has been sampled already."""
        device, share.heartbeat = torch.device(self._heartbeat.ranks.device), None

        def run(work: Callable[[], None]) -> None:
            share.raise_if_cancelled()
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # it is set for each thread
                work()

        def then_score() -> None:
            try:
                if share.sampled:
                    share.sampled.result()
                run(score)
            finally:
                share.close()

        since, self._idle_since = self._idle_since, None
        self._waits["time/sampler_wait"] += 0.0 if since is None else time.perf_counter() - since
        share.sampled = self._sampling.submit(lambda: run(sample)) if sample else None
        share.scored = self._scoring.submit(then_score)
        self._shares.append(share)
        (share.sampled or share.scored).add_done_callback(lambda _: self._note_idle(share))

    def _note_idle(self, share: Share) -> None:
        if share in self._shares[-1:]:
            self._idle_since = time.perf_counter()

    def wait_until_sampled(self) -> None:
        self._wait([(share, share.sampled) for share in self._shares])

    def wait_until_scored(self) -> None:
        self._wait([(share, share.scored) for share in self._shares])

    def hand_back(self, share: Share) -> None:
        self._wait([(share, share.scored)])
        self._shares.remove(share)

    def _wait(self, futures: list[tuple[Share, Future | None]]) -> None:
        started = time.perf_counter()
        with self._heartbeat.join():
            for share, future in futures:
                while future and not wait([future], SECONDS_BETWEEN_WAITS).done:
                    self._heartbeat.on_forward(*share.progress)
                if future:
                    future.result()
        self._waits["time/learner_wait"] += time.perf_counter() - started

    def close(self) -> None:
        """A reward or a sampler that does not return soon is left behind."""
        with self._sampling, self._scoring:
            for share in self._shares:
                share.cancelled = True
            wait([share.scored for share in self._shares if share.scored], _SECONDS_TO_STOP)
            for share in self._shares:
                share.close()
