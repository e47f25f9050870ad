"""One `vllm serve`, over HTTP: its endpoints, and which of its errors may pass."""

import asyncio
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import printable

if TYPE_CHECKING:
    from aiohttp import ClientSession

AS_STARTED = "default"  # the label of weights that no client has replaced
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_DESCRIBE = 60  # the first `/server_info` lists the server's packages
_EMBEDDINGS = re.compile(r"embedding_dim=(\d+), org_vocab_size=(\d+)")  # no endpoint gives the model's config
_DEV_MODE = "Start it with VLLM_SERVER_DEV_MODE=1, from vLLM 0.33 or later."
_ADVICE_IF_MISSING = {
    "/v1/load_lora_adapter": "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, or set `merge_lora`.",
    "/v1/models": "Is it a vLLM server?",
}


class Unavailable(Exception):
    """What trying again, or another server, may mend."""


class Failed(Unavailable):
    """The server answered with an error of its own."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How a server was started."""

    model: str  # the name that requests give
    source: str  # the folder or hub id that it was started from
    embeddings: tuple[int, int] | None  # vocabulary size and width
    dtype: str
    is_quantized: bool
    logprobs_mode: str
    context: int
    block_tokens: int  # of its prefix cache
    max_lora_rank: int  # 0 without `--enable-lora`


@dataclass(frozen=True, kw_only=True)
class Ready:
    """A server that has passed the probe."""

    setup: Setup
    model: str  # to ask for: its own, or an adapter
    label: str  # of its own model's weights
    gap: float = 0.0

    @property
    def is_adapter(self) -> bool:
        return self.model != self.setup.model


class Server:
    """Used on one event loop.

    Attributes:
        ready: What it was last proven to hold; None after any failure.
        down: Why it is given no requests; empty while it is.
        failures: Of the tries to make it ready.
        last_probe: Its log-probs, and the learner's when it first gave those.
    """

    def __init__(self, url: str, session: "ClientSession", *, timeout: float, max_requests: int) -> None:
        self.url, self._session, self._timeout = url, session, timeout
        self.ready: Ready | None = None
        self.down = self.last_failure = ""
        self.failures = 0
        self.last_probe: tuple[list[float], list[float]] | None = None
        self.preparing, self.slots = asyncio.Lock(), asyncio.Semaphore(max_requests)

    async def describe(self) -> Setup:
        card, *_ = await self._cards()
        reply = await self._call("GET", "/server_info?config_format=json", timeout=_SECONDS_TO_DESCRIBE)
        config = reply["vllm_config"]
        layers = await self._call("POST", "/collective_rpc", {"method": "get_model_inspection"})
        model, sizes = config["model_config"], _EMBEDDINGS.search(str(layers["results"]))
        return Setup(
            model=card["id"],
            source=card["root"],
            embeddings=(int(sizes[2]), int(sizes[1])) if sizes else None,
            dtype=model["dtype"].removeprefix("torch."),
            is_quantized=bool(model["quantization"]),
            logprobs_mode=model["logprobs_mode"],
            context=model["max_model_len"],
            block_tokens=config["cache_config"]["block_size"],
            max_lora_rank=(config["lora_config"] or {}).get("max_lora_rank", 0),
        )

    async def label(self) -> str:
        return (await self._call("GET", "/weight_info"))["weight_version"]

    async def adapters(self) -> list[str]:
        return [each["id"] for each in await self._cards() if each.get("parent")]

    async def _cards(self) -> list[dict[str, Any]]:
        listed = await self._call("GET", "/v1/models", timeout=_SECONDS_TO_CONNECT)
        require(listed and "data" in listed, f"What answers at {self.url} is not a vLLM server.")
        return listed["data"]

    async def post(self, path: str, **body: object) -> Any:
        return await self._call("POST", path, body)

    async def complete(self, ready: Ready, **request: object) -> dict[str, Any]:
        """Each token comes with the label of the weights that drew it, so a restart cannot go unseen."""
        fixed = {"model": ready.model, "return_token_ids": True, "return_weight_versions": True}
        (choice,) = (await self.post("/v1/completions", **fixed, **request))["choices"]
        if choice["finish_reason"] not in ("stop", "length") or not choice["token_ids"]:
            raise Unavailable(f"it ended a request with {choice['finish_reason']!r}")
        require(choice.get("weight_versions"), f"The vLLM server at {self.url} does not label its tokens. {_DEV_MODE}")
        if others := {span["version"] for span in choice["weight_versions"]} - {ready.label}:
            raise Unavailable(f"it sampled with the weights {min(others)!r}, as after a restart")
        return choice

    async def _call(self, method: str, path: str, body: dict | None = None, timeout: float | None = None) -> Any:
        import aiohttp

        seconds, name = min(timeout or self._timeout, self._timeout), path.partition("?")[0]
        limit = aiohttp.ClientTimeout(total=seconds, sock_connect=_SECONDS_TO_CONNECT)
        try:
            async with self._session.request(method, self.url + path, json=body, timeout=limit) as response:
                if response.ok:
                    return await response.json() if response.content_type == "application/json" else None
                status, text = response.status, printable((await response.text(errors="replace"))[:600])
        except TimeoutError as error:
            raise Unavailable(f"it did not answer {name} within the `timeout` of {seconds:g} s") from error
        except aiohttp.ClientError as error:
            raise Unavailable(str(error) or type(error).__name__) from error
        said = f"{status} to {name}: {text}"
        if status == 500:
            raise Failed(f"it answered {said}")
        if status > 500 or status in (408, 429) or (status, name) == (404, "/v1/completions"):  # an adapter is gone
            raise Unavailable(f"it answered {said}")
        advice = {401: "Set VLLM_API_KEY to its key.", 404: _ADVICE_IF_MISSING.get(name, _DEV_MODE)}.get(status, "")
        if "maximum context length" in text or "max_model_len" in text:
            advice = "Raise its --max-model-len to the longest prompt plus `max_new_tokens`."
        if status == 404 and "NotFoundError" in text:  # vLLM's own word for a file, where a route is "Not Found"
            raise Failed(f"it answered {said}")
        raise UsageError(f"The vLLM server at {self.url} answered {said} {advice}".rstrip())
