"""Sends the learner's weights to a sampler that keeps its own copy of them."""

import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.concurrency import CallingThread
from lit_rlhf.core.errors import UsageError, memory_advice
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.distributed.strategy import is_sharded, replicate, weights_digest
from lit_rlhf.experience import Experience
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.writing import merge_any_adapter, stored_tensors, write_folder
from lit_rlhf.types import Sampling

T = TypeVar("T")


class WeightSync:
    """Knows which weights the sampler has, and sends new ones.

    Args:
        context: Is entered around every use of the models.
    """

    def __init__(self, networks: Networks, heartbeat: Heartbeat, context: Callable[[], AbstractContextManager]) -> None:
        self._networks = networks
        self._heartbeat = heartbeat
        self._context = context
        self._sent: tuple[int, int] | None = None  # The version and the digest of the weights that the sampler has.

    def send_if_changed(
        self, sampler: Any, sampling: Sampling, *, version: int, needs_logprobs: bool, before: Callable[[], None]
    ) -> dict[str, float]:
        """Send the weights unless the sampler has them, and return the metrics of the sync. It is a collective.

        Args:
            before: Waits for all the work that still needs the old weights.
        """
        trained = (parameter for parameter in self._networks.policy.parameters() if parameter.requires_grad)
        current = (version, weights_digest(trained))  # A callback may change the weights without a step.
        (has_changed,) = self._heartbeat.ranks.max(current != self._sent)
        if not has_changed:
            return {}
        before()
        started = time.perf_counter()
        self._sent = None
        weights = Weights(self._networks, self._heartbeat, version, sampling, needs_logprobs)
        with self._context(), memory_advice("while copying the weights for the `sampler`, on the first rank's host."):
            metrics = dict(sampler.update_weights(weights) or {})
        self._sent = current
        return metrics | {"time/sync": time.perf_counter() - started}

    def forget(self) -> None:
        self._sent = None


@dataclass(frozen=True)
class Weights:
    """The learner's weights, for the length of one `update_weights`. Each method is a collective.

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
        policy = self.networks.policy
        # The gathers end before `join` makes its own collectives, also on a rank that has failed.
        with (
            self.heartbeat.join(),
            quietly(),
            stored_tensors(policy.model, adapter=adapter, dtype=None if adapter else dtype) as tensors,
        ):
            if self.heartbeat.ranks.rank == 0:
                Path(folder).mkdir(parents=True, exist_ok=True)
                try:
                    write_folder(tensors, Path(folder), policy.exported_config)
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
