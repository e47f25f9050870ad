"""Lets the ranks' coroutines exchange results while the Trainer's threads train.

A collective from another thread would get mixed up with those of training. These exchanges go through the ranks'
key-value store instead, and can be cancelled at any time.
"""

import asyncio
import pickle
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist

from lit_rlhf._patches.torch import shared_store
from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.core.errors import UsageError
from lit_rlhf.distributed.ranks import Ranks

T = TypeVar("T")
_SECONDS_BETWEEN_CHECKS = 0.05


class BackgroundRanks:
    """All ranks must make the same calls in the same order, one at a time.

    Args:
        name: It is the same on all ranks, and nothing else in the job has it.
    """

    def __init__(self, ranks: Ranks, name: str) -> None:
        self._ranks = ranks
        self._name = name
        self._exchanges = 0

    async def gather(self, work: Coroutine[Any, Any, T]) -> list[T]:
        """Await each rank's work, and return all their results. If any fails, every rank raises an error."""
        if self._ranks.size == 1:
            return [await work]
        try:
            result = await work
        except Exception as error:
            await self._exchange((None, self._for_other_ranks(error)))
            raise
        outcomes = await self._exchange((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    async def on_first(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await the work on the first rank. Every rank gets its result or its error."""
        own_work: Coroutine = work() if self._ranks.rank == 0 else asyncio.sleep(0)
        return (await self.gather(own_work))[0]

    def _for_other_ranks(self, error: Exception) -> Exception:
        if isinstance(error, UsageError):
            return UsageError(str(error))
        return RuntimeError(f"Rank {self._ranks.rank} failed in the background: {traceback.format_exc()}")

    async def _exchange(self, value: T) -> list[T]:
        store = dist.PrefixStore(f"lit_rlhf/background/{self._name}", shared_store())
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self._ranks.size)]
        await in_thread(partial(store.set, keys[self._ranks.rank], pickle.dumps(value).hex()))
        while not await in_thread(partial(store.check, keys)):
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        values = await in_thread(partial(store.multi_get, keys))
        # Every rank has begun this exchange, so all have read the one before.
        await in_thread(partial(store.delete_key, f"{self._exchanges - 1}/{self._ranks.rank}"))
        return [pickle.loads(bytes.fromhex(each.decode())) for each in values]
