"""An event loop on a thread of its own, so that requests go on while the caller's thread works."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from lit_rlhf.core.errors import SamplerError, UsageError

if TYPE_CHECKING:
    from aiohttp import ClientSession

T = TypeVar("T")
_SECONDS_TO_CLOSE = 5
_SECONDS_IDLE = 2  # before vLLM's 5, or a request could be sent on a connection that is being closed


class Connection:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="lit_rlhf vLLM", daemon=True)
        self._thread.start()
        self.session = self.start(self._open()).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(_stopping_all_ranks(work), self._loop)

    def close(self, last: list[Coroutine]) -> None:
        """Cancels what is under way, and then gives `last` a moment."""
        self.start(self._close(last)).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _open(self) -> "ClientSession":
        import aiohttp

        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("VLLM_API_KEY")) else {}
        return aiohttp.ClientSession(
            headers=headers, connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_SECONDS_IDLE)
        )

    async def _close(self, last: list[Coroutine]) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        limited = (asyncio.wait_for(each, _SECONDS_TO_CLOSE) for each in last)
        await asyncio.gather(*others, *limited, return_exceptions=True)
        await self.session.close()


async def _stopping_all_ranks(work: Coroutine[Any, Any, T]) -> T:
    """Whatever a server refuses, the run is saved before it stops."""
    try:
        return await work
    except UsageError as error:
        raise SamplerError(str(error)) from error.__cause__
