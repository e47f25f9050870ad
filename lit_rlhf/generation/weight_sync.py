"""Sends the learner's weights to a sampler that keeps its own copy of them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.concurrency import CallingThread, start
from lit_rlhf.core.errors import UsageError, memory_advice
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.distributed.strategy import is_sharded, replicate, weights_digest
from lit_rlhf.experience import Experience
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.writing import StoredTensors, merge_any_adapter, stored_tensors, write_folder
from lit_rlhf.types import Sampling

T = TypeVar("T")
Delivery = Callable[[], Coroutine[Any, Any, dict[str, float]]]  # Every rank awaits it, and it makes no collective.


class SyncsInBackground(ABC):
    """A sampler for which training waits only while it copies the weights. The rest of a sync is its `Delivery`."""

    @abstractmethod
    def take_weights(self, weights: "Weights") -> Delivery:
        """Copy the weights, on every rank. Requests for the old ones may still be open, but not at the delivery."""

    def update_weights(self, weights: "Weights") -> dict[str, float]:
        """Send the weights, and wait for their delivery. If a subclass overrides this, training waits for it."""
        deliver = self.take_weights(weights)
        with weights.heartbeat.join():
            return CallingThread().result_of(deliver(), weights.heartbeat.on_wait)


class WeightSync:
    """Knows which weights the sampler has, and sends new ones.

    Args:
        context: Is entered around every use of the models.

    Attributes:
        delivery: What is left of the last sync, if that goes on beside training. Sampling must wait for it. Its result
            is its metrics, and if it fails, it does so on every rank.
    """

    def __init__(self, networks: Networks, heartbeat: Heartbeat, context: Callable[[], AbstractContextManager]) -> None:
        self.delivery: Future[dict[str, float]] | None = None
        self._networks = networks
        self._heartbeat = heartbeat
        self._context = context
        self._sent: tuple[int, int] | None = None  # The version and the digest of the weights that were last sent.

    def send_if_changed(
        self, sampler: Any, sampling: Sampling, *, version: int, needs_logprobs: bool, before: Callable[[], None]
    ) -> dict[str, float]:
        """Send the weights unless the sampler has them, and return the metrics of the sync. It is a collective.

        Args:
            before: Waits for all the work that still needs the old weights.
        """
        trained = (parameter for parameter in self._networks.policy.parameters() if parameter.requires_grad)
        current = (version, weights_digest(trained))  # A callback may change the weights without a step.
        has_failed = self.delivery is not None and self.delivery.done() and self.delivery.exception() is not None
        (must_send,) = self._heartbeat.ranks.max(current != self._sent or has_failed)
        if not must_send:
            return {}

        weights = Weights(self._networks, self._heartbeat, version, sampling, needs_logprobs)
        if getattr(sampler.update_weights, "__func__", None) is SyncsInBackground.update_weights:
            # The copy comes first, so that it is written while the sampler finishes with the old weights.
            deliver, seconds = self._hand_over(sampler.take_weights, weights)
            before()
            self.wait_for_delivery()
            self.delivery = start(_timed(deliver))
            metrics = {}
        else:
            before()
            self._sent = None
            returned, seconds = self._hand_over(sampler.update_weights, weights)
            metrics = dict(returned or {})
        self._sent = current
        return metrics | {"time/sync": seconds}

    def _hand_over(self, take: Callable[["Weights"], T], weights: "Weights") -> tuple[T, float]:
        """Return what a sampler's method makes of the weights, and the seconds that it took."""
        started = time.perf_counter()
        with self._context(), memory_advice("while copying the weights for the `sampler` to the host."):
            result = take(weights)
        return result, time.perf_counter() - started

    def wait_for_delivery(self) -> None:
        """Wait for the last delivery, which may outlive a rollout that was cancelled. Its rollouts raise its error."""
        if self.delivery is not None:
            with self._heartbeat.join():
                CallingThread().wait_for(self.delivery, self._heartbeat.on_wait)

    def forget(self) -> None:
        """Cancel any delivery, without waiting for it. The next sync sends the weights again."""
        if self.delivery is not None:
            self.delivery.cancel()
        self.delivery = None
        self._sent = None


async def _timed(deliver: Delivery) -> dict[str, float]:
    started = time.perf_counter()
    metrics = await deliver()
    return metrics | {"time/delivery": time.perf_counter() - started}


@dataclass(frozen=True)
class Weights:
    """The learner's weights, for the length of the call that is given them. Each method is a collective.

    Attributes:
        version: The optimizer steps that they have taken.
        sampling: How training samples are drawn.
        needs_logprobs: Whether the loss reads the sampler's log-probs.
    """

    networks: Networks
    heartbeat: Heartbeat
    version: int
    sampling: Sampling
    needs_logprobs: bool

    def copy(self) -> nn.Module:
        """Return the whole model on every rank's host, with any adapter merged."""
        replica = replicate(self.networks.policy.model, lambda weight: weight.to("cpu", copy=True))
        merge_any_adapter(replica)
        return replica.cpu()  # This moves its buffers.

    def save(self, folder: str | Path, *, adapter: bool = False, dtype: str | None = None) -> None:
        """Have the first rank write the model, or its adapter alone. When this returns, the files are there."""
        with self.tensors(adapter=adapter, dtype=None if adapter else dtype) as tensors:
            if self.heartbeat.ranks.rank == 0:
                Path(folder).mkdir(parents=True, exist_ok=True)
                write_folder(tensors, Path(folder), self.networks.policy.exported_config)

    @contextmanager
    def tensors(self, *, adapter: bool = False, dtype: str | None = None) -> Iterator[StoredTensors]:
        """Yield what `stored_tensors` does. Any rank's error or signal is raised on all, as they leave the block."""
        # The gathers end before `join` makes its own collectives, also on a rank that has failed.
        with (
            self.heartbeat.join(),
            quietly(),
            stored_tensors(self.networks.policy.model, adapter=adapter, dtype=dtype) as tensors,
        ):
            try:
                yield tensors
            except FloatingPointError as error:
                raise UsageError("Some weights are NaN or infinite, and were not sent.") from error

    @torch.no_grad()
    def logprobs(self, prompt: list[int], ids: list[int]) -> list[float]:
        """Return the learner's log-probs of the `ids` after the `prompt`, at the temperature of `sampling`."""
        policy = self.networks.policy
        device = self.heartbeat.ranks.device  # Shards may be offloaded to the host.
        if not is_sharded(policy):
            device = next(policy.parameters()).device
        return policy(Experience.from_ids([prompt], [[ids]]).to(device)).logprobs.tolist()

    def on_first_rank(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await the work on the first rank. Every rank gets its result or its error, and heeds signals meanwhile."""
        result: Any = None
        with self.heartbeat.join():
            if self.heartbeat.ranks.rank == 0:
                result = CallingThread().result_of(work(), self.heartbeat.on_wait)
        return self.heartbeat.ranks.gather(result)[0]
