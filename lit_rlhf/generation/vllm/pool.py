"""Keeps requests going over servers that stall, restart or stay down."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from lit_rlhf.core.errors import SamplerError
from lit_rlhf.generation.vllm.probe import Probe
from lit_rlhf.generation.vllm.server import Ready, Server, Setup, Unavailable
from lit_rlhf.generation.vllm.transfer import FolderTransfer, Version

T = TypeVar("T")
log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0  # seconds
Status = tuple[Ready | None, str]  # of a server: what it holds, and why it is down


@dataclass(eq=False)
class Home:
    """The server of a group and its later turns, whose prefix cache holds them."""

    number: int
    server: Server | None = None


@dataclass(frozen=True)
class Wanted:
    """What a server must hold and pass before it samples."""

    transfer: FolderTransfer
    version: Version
    probe: Probe


class Pool:
    """Used on one event loop. The options are those of `VLLMSampler`."""

    wanted: Wanted

    def __init__(self, servers: list[Server], *, retries: int, patience: float) -> None:
        self.servers, self._retries, self._patience = servers, retries, patience
        self._reviving = asyncio.Lock()

    async def first_setup(self) -> Setup:
        """Of any server, once one is up."""
        return next(iter(await self._on_all(Server.describe)))

    async def prepare_all(self) -> list[Status]:
        """Those that were down get another chance."""
        for server in self.servers:
            server.ready = None
        await self._on_all(self._prepare)
        return [(server.ready, server.down) for server in self.servers]

    async def run(self, home: Home, work: Callable[[Server, Ready], Awaitable[T]]) -> T:
        """On the home's server, or on another if that is down."""
        deadline = None
        while True:
            if not (up := [server for server in self.servers if not server.down]):
                deadline = deadline or time.monotonic() + self._patience
                async with self._reviving:
                    if all(server.down for server in self.servers):
                        await self._revive(self._prepare, deadline)
                continue
            if home.server not in up:
                first_choice = self.servers[home.number % len(self.servers)]
                home.server = up[home.number // len(self.servers) % len(up)] if first_choice.down else first_choice
            for result in await self._attempts(home.server, lambda server: self._work(server, work)):
                return result

    async def _work(self, server: Server, work: Callable[[Server, Ready], Awaitable[T]]) -> T:
        async with server.slots:
            if server.down:  # since this request began to wait
                raise Unavailable(server.down)
            ready = await self._prepare(server)
            try:
                return await work(server, ready)
            except Unavailable:
                server.ready = None if server.ready is ready else server.ready  # it may have restarted
                raise

    async def _prepare(self, server: Server) -> Ready:
        failures, wanted = server.failures, self.wanted
        async with server.preparing:
            if server.ready is None and server.failures > failures:  # one try serves all that waited for it
                raise Unavailable(server.last_failure)
            if server.ready is None:
                try:
                    wanted.probe.check_setup(server.url, setup := await server.describe())
                    ready = await wanted.transfer.load(server, setup, wanted.version)
                    server.ready = replace(ready, gap=await wanted.probe.gap(server, ready))
                except Unavailable as error:
                    server.failures, server.last_failure = server.failures + 1, str(error)
                    raise
            return server.ready

    async def _on_all(self, work: Callable[[Server], Awaitable[T]]) -> list[T]:
        return await self._on_each(work) or await self._revive(work, time.monotonic() + self._patience)

    async def _on_each(self, work: Callable[[Server], Awaitable[T]]) -> list[T]:
        results = await asyncio.gather(*(self._attempts(server, work, revives=True) for server in self.servers))
        return [result for each in results for result in each]

    async def _revive(self, work: Callable[[Server], Awaitable[T]], deadline: float) -> list[T]:
        """Waits for any one server."""
        if time.monotonic() < deadline:
            log.warning("No vLLM server is up. Waiting for one, for up to %g s (`patience`).", self._patience)
        pause = _FIRST_PAUSE
        while (left := deadline - time.monotonic()) > 0:
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)
            if results := await self._on_each(work):
                return results
        causes = "; ".join(f"{server.url}: {server.down}" for server in self.servers)
        raise SamplerError(f"No vLLM server is left, after a `patience` of {self._patience:g} s. {causes}")

    async def _attempts(self, server: Server, work: Callable[[Server], Awaitable[T]], revives: bool = False) -> list[T]:
        """Its one result; or none, and then the server is down. One that was down already is tried only once."""
        for attempt in range(self._retries + 1):
            await asyncio.sleep(attempt and min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                result = await work(server)
            except Unavailable as error:
                cause = str(error)
                if server.down:
                    break
                continue
            if revives and server.down:
                server.down = ""
                log.warning("The vLLM server at %s is up.", server.url)
            return [result]
        if not server.down:
            log.warning("The vLLM server at %s is down, and gets no requests for now: %s", server.url, cause)
        server.down, server.ready = cause, None
        return []
