"""Keeps requests going over servers that stall, restart or stay down."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from lit_rlhf.core.concurrency import run_together, with_retries
from lit_rlhf.core.errors import SamplerError
from lit_rlhf.generation.vllm.probe import Probe
from lit_rlhf.generation.vllm.server import LoadedWeights, Server, ServerSetup, Unavailable
from lit_rlhf.generation.vllm.transfer import Transfer, WeightVersion

T = TypeVar("T")
Status = tuple[LoadedWeights | None, str]  # What a server holds, and why it is down.

log = logging.getLogger(__name__)
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 4.0


@dataclass(eq=False)
class StickyRoute:
    """The server to which a group and its later turns go, since its prefix cache holds them."""

    group_number: int
    server: Server | None = None


@dataclass(frozen=True)
class TargetVersion:
    """The weights that a server must hold, and the probe that it must pass, before it samples."""

    transfer: Transfer
    version: WeightVersion
    probe: Probe


class Pool:
    """The servers of a run. It is used on the event loop, and its options are those of `VLLMSampler`."""

    target: TargetVersion

    def __init__(self, servers: list[Server], *, retries: int, patience: float) -> None:
        self.servers = servers
        self._retries = retries
        self._patience = patience
        self._waiting_for_a_server = asyncio.Lock()

    async def first_setup(self) -> ServerSetup:
        """Return how any one server was started, once one is up."""
        setups = await self._on_all(Server.describe)
        return setups[0]

    async def prepare_all(self) -> list[Status]:
        """Give every server the target version. Those that were down get another chance."""
        for server in self.servers:
            server.ready = None
        await self._on_all(self._prepare)
        return [(server.ready, server.down) for server in self.servers]

    async def run(self, route: StickyRoute, work: Callable[[Server, LoadedWeights], Awaitable[T]]) -> T:
        """Do the work on the route's server, or on another if that is down."""
        deadline = None
        while True:
            if all(server.down for server in self.servers):
                deadline = deadline or time.monotonic() + self._patience
                async with self._waiting_for_a_server:
                    if all(server.down for server in self.servers):
                        await self._wait_for_a_server(self._prepare, deadline)
                continue
            if route.server is None or route.server.down:
                route.server = self._server_for(route.group_number)
            try:
                return await self._try_on(route.server, partial(self._work_when_ready, work))
            except Unavailable:
                continue

    def _server_for(self, group_number: int) -> Server:
        """Deal the groups to the servers in turn. Those of a server that is down are dealt to the others."""
        lap, place = divmod(group_number, len(self.servers))
        if not self.servers[place].down:
            return self.servers[place]
        up = [server for server in self.servers if not server.down]
        return up[lap % len(up)]

    async def _work_when_ready(self, work: Callable[[Server, LoadedWeights], Awaitable[T]], server: Server) -> T:
        async with server.slots:
            if server.down:  # It has gone down while this request waited for a slot.
                raise Unavailable(server.down)
            ready = await self._prepare(server)
            try:
                return await work(server, ready)
            except Unavailable:
                if server.ready is ready:  # It may have restarted, and lost its weights.
                    server.ready = None
                raise

    async def _prepare(self, server: Server) -> LoadedWeights:
        """Load the target version and run the probe, unless the server has passed it already."""
        failures_before = server.failures
        target = self.target
        async with server.preparing:
            if server.ready is not None:
                return server.ready
            if server.failures > failures_before:  # One try serves all the requests that waited for it.
                raise Unavailable(server.last_failure)
            try:
                setup = await server.describe()
                target.probe.check_setup(server.url, setup)
                ready = await target.transfer.load(server, setup, target.version)
                server.ready = replace(ready, gap=await target.probe.gap(server, ready))
            except Unavailable as error:
                server.failures += 1
                server.last_failure = str(error)
                raise
            return server.ready

    async def _on_all(self, work: Callable[[Server], Awaitable[T]]) -> list[T]:
        """Return the results of the servers that are up. If none is, wait for one."""
        results = await self._on_each(work)
        return results or await self._wait_for_a_server(work, time.monotonic() + self._patience)

    async def _on_each(self, work: Callable[[Server], Awaitable[T]]) -> list[T]:
        """Try every server, even one that is down, and return the results of those that answer."""
        results: dict[Server, T] = {}

        async def try_server(server: Server) -> None:
            try:
                results[server] = await self._try_on(server, work)
            except Unavailable:
                return
            if server.down:
                server.down = ""
                log.warning("The vLLM server at %s is up.", server.url)

        await run_together(map(try_server, self.servers))
        return [results[server] for server in self.servers if server in results]

    async def _wait_for_a_server(self, work: Callable[[Server], Awaitable[T]], deadline: float) -> list[T]:
        async def on_any() -> list[T]:
            results = await self._on_each(work)
            if not results:
                raise Unavailable
            return results

        if time.monotonic() < deadline:
            log.warning("No vLLM server is up. Waiting for one, for up to %g s (`patience`).", self._patience)
            try:
                return await with_retries(
                    on_any,
                    retries=None,
                    first_wait=_FIRST_WAIT_SECONDS,
                    longest_wait=_LONGEST_WAIT_SECONDS,
                    should_retry=lambda error: isinstance(error, Unavailable) and time.monotonic() < deadline,
                )
            except Unavailable:
                pass
        causes = "; ".join(f"{server.url}: {server.down}" for server in self.servers)
        raise SamplerError(f"No vLLM server is left, after a `patience` of {self._patience:g} s. {causes}")

    async def _try_on(self, server: Server, work: Callable[[Server], Awaitable[T]]) -> T:
        """Return the result, or mark the server as down and raise. One that is down already is tried only once."""
        try:
            return await with_retries(
                partial(work, server),
                retries=self._retries,
                first_wait=_FIRST_WAIT_SECONDS,
                longest_wait=_LONGEST_WAIT_SECONDS,
                should_retry=lambda error: isinstance(error, Unavailable) and not server.down,
            )
        except Unavailable as error:
            if not server.down:
                log.warning("The vLLM server at %s is down, and gets no requests for now: %s", server.url, error)
            server.down = str(error)
            server.ready = None
            raise
