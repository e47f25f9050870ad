"""The learner's weights, as a sampler that keeps its own copy is given them."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.ranks import SECONDS_BETWEEN_WAITS, Heartbeat
from lit_rlhf.distributed.sharding import has_finite_weights, is_sharded, replicate
from lit_rlhf.experience import Experience
from lit_rlhf.models import lora
from lit_rlhf.models.loading import quietly
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.writing import merge_any_adapter, write_replica
from lit_rlhf.types import Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class Weights:
    """Good for the length of one `update_weights`. Each method is a collective, and none changes the learner.

    Attributes:
        version: The optimizer steps that they have taken.
        sampling: How training samples are drawn.
        needs_logprobs: Whether the loss reads the sampler's.
    """

    networks: Networks
    heartbeat: Heartbeat
    version: int
    sampling: Sampling
    needs_logprobs: bool

    def copy(self) -> nn.Module:
        """The whole model on every rank's host, with any adapter merged."""
        replica = replicate(self.networks.policy.model, lambda weight: weight.to("cpu", copy=True))
        merge_any_adapter(replica)
        return replica.cpu()  # its buffers

    def save(self, folder: str | Path, *, adapter: bool = False, dtype: str | None = None) -> None:
        """The first rank writes the model, or its adapter alone. When this returns, the files are there."""
        policy, ranks, replica = self.networks.policy, self.heartbeat.ranks, None
        narrow = getattr(torch, dtype) if dtype and not lora.has_adapter(policy.model) else None  # merge, then round
        if ranks.rank == 0:
            replica = replicate(policy.model, lambda weight: weight.to("cpu", narrow), only_trained=adapter)
        elif is_sharded(policy.model):
            replicate(policy.model, lambda weight: torch.empty(0), only_trained=adapter)
        with self.heartbeat.join(), quietly():
            if replica is not None:
                self._write(replica, Path(folder), adapter, dtype)

    def _write(self, replica: Any, folder: Path, adapter: bool, dtype: str | None) -> None:
        require(has_finite_weights(replica.parameters()), "Some weights are NaN or infinite, and were not sent.")
        folder.mkdir(parents=True, exist_ok=True)
        config = self.networks.policy.exported_config
        write_replica(replica, folder, config, adapter=adapter, dtype=None if adapter else dtype)

    @torch.no_grad()
    def logprobs(self, prompt: list[int], ids: list[int]) -> list[float]:
        """The learner's, of the `ids` after the `prompt`, at the temperature of `sampling`."""
        policy, ranks = self.networks.policy, self.heartbeat.ranks
        device = ranks.device if is_sharded(policy) else next(policy.parameters()).device  # shards may be offloaded
        return policy(Experience.from_ids([prompt], [[ids]]).to(device)).logprobs.tolist()

    def on_first_rank(self, start: Callable[[], Future[T]]) -> T:
        """Every rank gets the result, or the error, and heeds signals meanwhile."""
        result: Any = None
        with self.heartbeat.join():
            if self.heartbeat.ranks.rank == 0:
                future = start()
                while not wait([future], SECONDS_BETWEEN_WAITS).done:
                    self.heartbeat.on_wait()
                result = future.result()
        return self.heartbeat.ranks.gather(result)[0]
