"""Samples on stock vLLM servers."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.sending import Weights
from lit_rlhf.generation.sequence import LaterTurn
from lit_rlhf.generation.vllm.connection import Connection
from lit_rlhf.generation.vllm.pool import Home, Pool, Wanted
from lit_rlhf.generation.vllm.probe import Probe
from lit_rlhf.generation.vllm.requests import gives_logprobs, require_supported, settings_of, stop_in
from lit_rlhf.generation.vllm.server import Ready, Server, Setup
from lit_rlhf.generation.vllm.transfer import FolderTransfer
from lit_rlhf.types import Episode, Request, Sampling

_ADDRESS = re.compile(r"(?i)https?://([\w.-]+|\[[\da-f:]+\])(:(?P<port>\d+))?(/[^\s,?]*)?")


class VLLMSampler:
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
        self.urls = [_address(each) for each in (url if isinstance(url, list | tuple) else [url])]
        require(self.urls, "`VLLMSampler` needs the `url` of at least one server.")
        require(len(set(self.urls)) == len(self.urls), f"`url` names a server twice: {', '.join(self.urls)}.")
        require(isinstance(folder, str | os.PathLike), f"`folder` must be a path, not {folder!r}.")
        require_count("max_requests", max_requests)
        require_count("retries", retries, minimum=0)
        require_number("timeout", timeout, positive=True)
        require_number("patience", patience)
        if max_gap is not None:
            require_number("max_gap", max_gap, positive=True)
        self.folder, self.merge_lora, self.max_requests, self.timeout = folder, merge_lora, max_requests, timeout
        self.retries, self.patience, self.max_gap = retries, patience, max_gap
        self._run: _Run | None = None

    def update_weights(self, weights: Weights) -> dict[str, float]:
        """On every rank. When it returns, each server that is up has them, and has passed the probe."""
        require(
            isinstance(weights.networks.policy.model, PreTrainedModel),
            "vLLM serves transformers models, and `policy` is a module of your own.",
        )
        require_supported(weights.sampling)
        run = self._run = self._run or _Run(self, weights)
        pool, start = run.pool, run.connection.start
        run.setup = run.setup or weights.on_first_rank(lambda: start(pool.first_setup()))
        probe = Probe.of(weights, run.setup, self.max_gap)
        pool.wanted = Wanted(run.transfer, run.transfer.publish(weights, run.setup), probe)
        statuses = weights.on_first_rank(lambda: start(pool.prepare_all()))
        for server, (ready, down) in zip(pool.servers, statuses, strict=True):
            server.ready, server.down = ready, down
        run.homes.clear()
        gaps = [ready.gap for ready, _ in statuses if ready]
        return {"sampler/probe_gap": max(gaps), "sampler/servers": len(gaps)}

    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        futures = [future for request in requests for future in self.submit(policy, request, sampling)]
        return [future.result() for future in futures]

    def submit(self, policy: PolicyView, request: Request, sampling: Sampling) -> list[Future[Episode]]:
        """One for each seed. It does not wait."""
        if (run := self._run) is None:
            raise UsageError("`VLLMSampler` has sent no weights yet. Pass it to a module as `sampler`.")
        require_supported(sampling)
        if isinstance(request, LaterTurn) and request.first_seed in run.homes:
            home = run.homes[request.first_seed]
        else:
            run.homes |= dict.fromkeys(request.seeds, home := Home(next(run.groups)))
        turns = (_turn(run.pool, home, policy, request.prompt_ids, seed, sampling) for seed in request.seeds)
        return [run.connection.start(turn) for turn in turns]

    def close(self) -> None:
        """The servers keep whole weights, and give up an adapter."""
        run, self._run = self._run, None
        if run:
            up = [server for server in run.pool.servers if server.ready and server.ready.is_adapter]
            run.connection.close([run.transfer.unload(server) for server in up if run.is_first_rank])
            run.transfer.close()


class _Run:
    """What lasts from the first sync to `close`."""

    setup: Setup | None = None

    def __init__(self, options: VLLMSampler, weights: Weights) -> None:
        ranks, self.connection = weights.heartbeat.ranks, Connection()
        limits: dict[str, Any] = {"timeout": options.timeout, "max_requests": options.max_requests}
        servers = [Server(url, self.connection.session, **limits) for url in options.urls]
        self.pool = Pool(servers, retries=options.retries, patience=options.patience)
        self.transfer = FolderTransfer(Path(options.folder).expanduser(), weights, merge_lora=options.merge_lora)
        self.is_first_rank, self.groups = ranks.rank == 0, count(ranks.rank, ranks.size)  # as prompts are dealt
        self.homes: dict[int, Home] = {}  # by an episode's first seed


async def _turn(
    pool: Pool, home: Home, policy: PolicyView, prompt: list[int], seed: int, sampling: Sampling
) -> Episode:
    """Our rule decides where it ends. If a server stops sooner, for a stop token of its own, it is asked to go on."""
    ids, logprobs, are_ours = list[int](), list[float](), True

    async def more(server: Server, ready: Ready) -> tuple[dict[str, Any], Setup]:
        settings = settings_of(replace(sampling, max_new_tokens=sampling.token_limit - len(ids)))
        settings |= {"seed": derive_seed(seed, len(ids)) if ids else seed, "stop_token_ids": sorted(policy.stop_ids)}
        return await server.complete(ready, prompt=[*prompt, *ids], **settings), ready.setup

    while (end := stop_in(ids, policy, sampling)) is None and len(ids) < sampling.token_limit:
        choice, setup = await pool.run(home, more)
        ids += choice["token_ids"]
        logprobs += choice["logprobs"]["token_logprobs"]
        are_ours = are_ours and gives_logprobs(setup, sampling)
    return Episode(ids=ids[:end], truncated=end is None, logprobs=logprobs[:end] if are_ours else None)


def _address(url: object) -> str:
    """OpenAI's clients take the address with /v1, so people paste that."""
    found = _ADDRESS.fullmatch(str(url).strip())
    require(
        found and int(found["port"] or 0) < 2**16,
        f"`url` is {without_secrets(url)!r}; give an address such as http://127.0.0.1:8000, or a list of them.",
    )
    return str(url).strip().rstrip("/").removesuffix("/v1")
