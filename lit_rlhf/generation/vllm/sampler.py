"""Samples on stock vLLM servers."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from transformers import PreTrainedModel

from lit_rlhf.core.concurrency import until_done, wait_for
from lit_rlhf.core.errors import SamplerError, UsageError, require, require_count, require_number
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.distributed.background import BackgroundRanks
from lit_rlhf.generation.backends import AsyncSampler
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.sequence import LaterTurn
from lit_rlhf.generation.vllm.folder import WeightFolder
from lit_rlhf.generation.vllm.pool import Pool, Status, StickyRoute, TargetVersion
from lit_rlhf.generation.vllm.probe import Probe
from lit_rlhf.generation.vllm.requests import gives_logprobs, require_supported, settings_of, stop_length
from lit_rlhf.generation.vllm.server import LoadedWeights, Server, ServerSetup, Sessions
from lit_rlhf.generation.vllm.sparse import SparseTransfer
from lit_rlhf.generation.vllm.transfer import AdapterTransfer, FolderTransfer, Transfer, servable_adapter_rank
from lit_rlhf.generation.weight_sync import Delivery, SyncsInBackground, Weights
from lit_rlhf.models.routing import experts_from_text
from lit_rlhf.types import Episode, Request, Sampling

T = TypeVar("T")
_ADDRESS = re.compile(r"(?i)https?://([\w.-]+|\[[\da-f:]+\])(:(?P<port>\d+))?(/[^\s,?]*)?")
_SECONDS_TO_CLOSE = 5


class VLLMSampler(SyncsInBackground, AsyncSampler):
    """Samples on `vllm serve`, and keeps its weights equal to the learner's. A key is read from VLLM_API_KEY.

    Args:
        url: The server's address, such as http://127.0.0.1:8000, or a list of them. A run needs them to itself.
        folder: Where weights are written for the servers, which must see it at the same path. A run makes a folder
            of its own there, and removes it when it ends.
        merge_lora: Send whole weights with the adapter merged, in place of the adapter alone.
        max_requests: Most requests that one rank has open on one server.
        timeout: Seconds allowed for one request, which is a whole turn or a load of weights.
        retries: Further tries of a request on its server. Then that server is down until the next sync.
        patience: Seconds to wait when no server is up, at the start too. Then the run saves and stops.
        max_gap: Most nats per token, on average, by which a server's log-probs may differ from the learner's after a
            sync. By default 0.005 if both are in fp32, and otherwise 0.25; over the temperature, if that is below 1.
    """

    def __init__(
        self,
        url: list[str] | str,
        *,
        folder: str = ".",
        merge_lora: bool = False,
        max_requests: int = 256,
        timeout: float = 1800.0,
        retries: int = 3,
        patience: float = 300.0,
        max_gap: float | None = None,
    ) -> None:
        urls = url if isinstance(url, list | tuple) else [url]
        self.urls = [_address(each) for each in urls]
        require(self.urls, "`VLLMSampler` needs the `url` of at least one server.")
        require(len(set(self.urls)) == len(self.urls), f"`url` names a server twice: {', '.join(self.urls)}.")
        require(isinstance(folder, str | os.PathLike), f"`folder` must be a path, not {folder!r}.")
        require_count("max_requests", max_requests)
        require_count("retries", retries, minimum=0)
        require_number("timeout", timeout, positive=True)
        require_number("patience", patience)
        if max_gap is not None:
            require_number("max_gap", max_gap, positive=True)
        self.folder = folder
        self.merge_lora = merge_lora
        self.max_requests = max_requests
        self.timeout = timeout
        self.retries = retries
        self.patience = patience
        self.max_gap = max_gap
        self._connection: _Connection | None = None

    def require_supported(self, sampling: Sampling) -> None:
        require_supported(sampling)

    def take_weights(self, weights: Weights) -> Delivery:
        """Copy the weights and start writing them. After the delivery, each server that is up has passed the probe."""
        require(
            isinstance(weights.networks.policy.model, PreTrainedModel),
            "vLLM serves transformers models, and `policy` is a module of your own.",
        )
        require_supported(weights.sampling)
        if self._connection is None:
            self._connection = _Connection(self, weights)
        connection = self._connection
        if connection.setup is None:
            connection.setup = weights.on_first_rank(lambda: _stopping_all_ranks(connection.pool.first_setup))
        probe = Probe.of(weights, connection.setup, self.max_gap)
        transfer = connection.transfer_for(weights, connection.setup)
        target = TargetVersion(transfer, transfer.publish(weights, connection.setup), probe)
        return lambda: _stopping_all_ranks(lambda: connection.deliver(target))

    async def generate(self, policy: Any, request: Request, sampling: Sampling) -> Episode:
        """Return one turn. All the turns of a group go to one server, whose prefix cache holds their prompt."""
        connection = self._connection
        if connection is None:
            raise UsageError("`VLLMSampler` has sent no weights yet. Pass it to a module as `sampler`.")
        require_supported(sampling)
        route = connection.route_of(request)
        return await _stopping_all_ranks(lambda: _sample_turn(connection.pool, route, policy, request, sampling))

    def close(self) -> None:
        """Close the connections. The servers keep whole weights, and give up an adapter."""
        connection = self._connection
        self._connection = None
        if connection is not None:
            wait_for(connection.close())
            connection.folder.close()


class _Connection:
    """What lasts from the first weight sync to `close`."""

    def __init__(self, options: VLLMSampler, weights: Weights) -> None:
        ranks = weights.heartbeat.ranks
        self._sessions = wait_for(Sessions.open())
        servers = [
            Server(url, self._sessions, timeout=options.timeout, max_requests=options.max_requests)
            for url in options.urls
        ]
        self.pool = Pool(servers, retries=options.retries, patience=options.patience)
        self.folder = WeightFolder(Path(options.folder).expanduser(), weights.heartbeat)
        self.setup: ServerSetup | None = None
        self.routes: dict[int, StickyRoute] = {}
        self._merges_lora = options.merge_lora
        self._transfer: Transfer | None = None
        self._ranks = BackgroundRanks(ranks, self.folder.path.name)
        self._is_first_rank = ranks.rank == 0
        self._group_numbers = count(ranks.rank, ranks.size)  # As the prompts are dealt.

    def transfer_for(self, weights: Weights, setup: ServerSetup) -> Transfer:
        """Choose how these weights are sent. A callback may have unfrozen a part of the base since the last sync."""
        if not self._merges_lora and servable_adapter_rank(weights.networks):
            self._transfer = AdapterTransfer(self.folder)
        elif not setup.takes_patches:
            self._transfer = FolderTransfer(self.folder)
        elif not isinstance(self._transfer, SparseTransfer):
            self._transfer = SparseTransfer(self.folder, weights)
        return self._transfer

    async def deliver(self, target: TargetVersion) -> dict[str, float]:
        """Wait for every rank's files. Then the first rank has the servers load them, and tells the others."""

        async def finish_writing() -> None:
            for write in target.version.writes:
                await until_done(write)
                write.result()

        async def load_on_all_servers() -> list[Status]:
            await target.transfer.commit(target.version)
            return await self.pool.prepare_all()

        self.pool.target = target
        self.routes.clear()
        await self._ranks.gather(finish_writing())
        statuses = await self._ranks.on_first(load_on_all_servers)
        for server, (ready, why_down) in zip(self.pool.servers, statuses, strict=True):
            server.ready = ready
            server.down = why_down
        gaps = [ready.gap for ready, _ in statuses if ready]
        return {"sampler/probe_gap": max(gaps), "sampler/servers": len(gaps)}

    def route_of(self, request: Request) -> StickyRoute:
        group = request.seeds[0] if request.group is None else request.group
        if group not in self.routes:
            self.routes[group] = StickyRoute(next(self._group_numbers))
        return self.routes[group]

    async def close(self) -> None:
        unloads = []
        for server in self.pool.servers:
            if self._is_first_rank and self._transfer and not server.down:
                unloads.append(asyncio.wait_for(self._transfer.unload(server), _SECONDS_TO_CLOSE))
        await asyncio.gather(*unloads, return_exceptions=True)
        await self._sessions.close()


async def _stopping_all_ranks(work: Callable[[], Awaitable[T]]) -> T:
    """Turn whatever a server refuses into a `SamplerError`, so that the run is saved before it stops."""
    try:
        return await work()
    except UsageError as error:
        raise SamplerError(str(error)) from error.__cause__


async def _sample_turn(
    pool: Pool, route: StickyRoute, policy: PolicyView, request: Request, sampling: Sampling
) -> Episode:
    """Our rule decides where a turn ends. A server that stops sooner, at a stop token of its own, is asked to go on."""
    (seed,) = request.seeds
    ids: list[int] = []
    logprobs: list[float] = []
    are_the_policys_logprobs = True
    experts: list[np.ndarray | None] = []  # Each response adds those of the positions that it has read.
    already_read = request.already_read if isinstance(request, LaterTurn) else 0

    async def sample_more(server: Server, ready: LoadedWeights) -> tuple[dict[str, Any], ServerSetup]:
        settings = settings_of(replace(sampling, max_new_tokens=sampling.token_limit - len(ids)))
        settings["seed"] = derive_seed(seed, len(ids)) if ids else seed
        settings["stop_token_ids"] = sorted(policy.stop_ids)
        if policy.routers:
            settings["routed_experts_prompt_start"] = already_read
        return await server.complete(ready, prompt=[*request.prompt_ids, *ids], **settings), ready.setup

    end = None
    while end is None and len(ids) < sampling.token_limit:
        choice, setup = await pool.run(route, sample_more)
        ids += choice["token_ids"]
        logprobs += choice["logprobs"]["token_logprobs"]
        are_the_policys_logprobs &= gives_logprobs(setup, sampling)
        end = stop_length(ids, policy, sampling)
        read = len(request.prompt_ids) + len(ids) - 1
        if policy.routers:
            experts.append(_routed_experts(choice, read - already_read))
        already_read = read

    turn = Episode(ids=ids[:end], truncated=end is None)
    if are_the_policys_logprobs:
        turn = replace(turn, logprobs=logprobs[:end])
    reported = [each for each in experts if each is not None]
    if reported and len(reported) == len(experts):
        joined = np.concatenate(reported)
        tokens_past_the_end = len(ids) - len(turn.ids)
        turn = replace(turn, experts=joined[: len(joined) - tokens_past_the_end])
    return turn


def _routed_experts(choice: dict[str, Any], positions: int) -> np.ndarray | None:
    """Return the experts of a response's last `positions`, or None if the server does not report any."""
    if not choice.get("routed_experts"):
        return None
    experts = experts_from_text(choice["routed_experts"])
    require(
        len(experts) >= positions,
        f"A vLLM server reported the experts of {len(experts)} positions, and should have reported {positions}.",
    )
    return experts[-positions:]


def _address(url: object) -> str:
    """Return a server's address without the /v1 that OpenAI's clients take, and that people therefore paste."""
    match = _ADDRESS.fullmatch(str(url).strip())
    require(
        match and int(match["port"] or 0) < 2**16,
        f"`url` is {without_secrets(url)!r}; give an address such as http://127.0.0.1:8000, or a list of them.",
    )
    return str(url).strip().rstrip("/").removesuffix("/v1")
