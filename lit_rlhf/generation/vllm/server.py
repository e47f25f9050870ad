"""The HTTP client of one `vllm serve`: its endpoints, and which of its errors are worth a retry."""

import asyncio
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import printable

if TYPE_CHECKING:
    from aiohttp import ClientSession

AS_STARTED = "default"  # This is the version label of weights that no client has replaced.
_SECONDS_TO_CONNECT = 10
_SECONDS_IDLE = 2  # This is less than vLLM's 5, or a request could be sent on a connection that is being closed.
_SECONDS_TO_DESCRIBE = 60  # The first `/server_info` is slow, because it lists the server's packages.
# No endpoint gives the model's config, so the shape of the embeddings is read from the printed model.
_EMBEDDING_SHAPE = re.compile(r"embedding_dim=(?P<width>\d+), org_vocab_size=(?P<vocab_size>\d+)")
_DEV_MODE_ADVICE = "Start it with VLLM_SERVER_DEV_MODE=1, from vLLM 0.33 or later."
_ADVICE_IF_MISSING = {
    "/v1/load_lora_adapter": (
        "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and with --api-server-count 1 if it is data-parallel. Or "
        "set `merge_lora`."
    ),
    "/v1/models": "Is it a vLLM server?",
}


class Unavailable(Exception):
    """A request failed in a way that a retry, or another server, may fix."""


class ServerError(Unavailable):
    """The server answered with an error of its own."""


@dataclass(frozen=True, kw_only=True)
class ServerSetup:
    """How a server was started.

    Attributes:
        model: The model name that requests give.
        source: The folder or hub id that the server was started from.
        embeddings: The vocabulary size and the width of the embeddings, if the server shows them.
        context: The most tokens in a prompt and its completion.
        block_tokens: The number of tokens in one block of the prefix cache.
        max_lora_rank: The highest rank of an adapter. It is 0 without `--enable-lora`.
        takes_patches: Whether its weight transfer backend is `sparse_disk`.
    """

    model: str
    source: str
    embeddings: tuple[int, int] | None
    dtype: str
    is_quantized: bool
    logprobs_mode: str
    context: int
    block_tokens: int
    max_lora_rank: int
    takes_patches: bool


@dataclass(frozen=True, kw_only=True)
class LoadedWeights:
    """What a server holds once it has loaded the weights and passed the probe.

    Attributes:
        model: The model name to ask for: the server's own, or that of an adapter.
        label: The version label of the server's own weights, without any adapter.
        gap: How far its log-probs were from the learner's in the probe, in nats per token.
    """

    setup: ServerSetup
    model: str
    label: str
    gap: float = 0.0

    @property
    def is_adapter(self) -> bool:
        return self.model != self.setup.model


@dataclass(frozen=True)
class Sessions:
    """The HTTP connections of one rank.

    Attributes:
        sampling: Keeps its connections open.
        control: Opens one for each request. vLLM drops a connection just after an error of its own, and the request
            that would repair its weights must not be lost with it.
    """

    sampling: "ClientSession"
    control: "ClientSession"

    @classmethod
    async def open(cls) -> Self:
        import aiohttp

        headers = {}
        key = os.environ.get("VLLM_API_KEY")
        if key:
            headers["Authorization"] = f"Bearer {key}"
        kept_open = aiohttp.TCPConnector(limit=0, keepalive_timeout=_SECONDS_IDLE)
        used_once = aiohttp.TCPConnector(limit=0, force_close=True)
        return cls(*(aiohttp.ClientSession(headers=headers, connector=each) for each in (kept_open, used_once)))

    async def close(self) -> None:
        await self.sampling.close()
        await self.control.close()


class Server:
    """One server, and what is known of its health. All its methods must run on the same event loop.

    Attributes:
        ready: What it was last verified to hold. This is None after any failure.
        down: Why it gets no requests. This is empty while it is up.
        failures: How many tries to make it ready have failed.
        last_failure: The error of the last such try.
        last_probe: Its log-probs in the last probe, and the learner's from when it first gave those.
        preparing: The lock that is held while it loads weights and is probed.
        slots: The semaphore that limits its open requests.
    """

    def __init__(self, url: str, sessions: Sessions, *, timeout: float, max_requests: int) -> None:
        self.url = url
        self._sessions = sessions
        self._timeout = timeout
        self.ready: LoadedWeights | None = None
        self.down = ""
        self.failures = 0
        self.last_failure = ""
        self.last_probe: tuple[list[float], list[float]] | None = None
        self.preparing = asyncio.Lock()
        self.slots = asyncio.Semaphore(max_requests)

    async def describe(self) -> ServerSetup:
        """Ask the server how it was started."""
        base_model, *_ = await self._models()
        info = await self._call("GET", "/server_info?config_format=json", timeout=_SECONDS_TO_DESCRIBE)
        config = info["vllm_config"]
        model_config = config["model_config"]
        lora_config = config["lora_config"] or {}
        transfer_config = config.get("weight_transfer_config") or {}
        return ServerSetup(
            model=base_model["id"],
            source=base_model["root"],
            embeddings=await self._embedding_shape(),
            dtype=model_config["dtype"].removeprefix("torch."),
            is_quantized=bool(model_config["quantization"]),
            logprobs_mode=model_config["logprobs_mode"],
            context=model_config["max_model_len"],
            block_tokens=config["cache_config"]["block_size"],
            max_lora_rank=lora_config.get("max_lora_rank", 0),
            takes_patches=transfer_config.get("backend") == "sparse_disk",
        )

    async def label(self) -> str:
        """Return the version label of the weights that the server holds."""
        info = await self._call("GET", "/weight_info")
        return info["weight_version"]

    async def reload_weights(self, path: str) -> None:
        """Replace the server's weights by those in a folder. Call `relabel` afterwards."""
        await self.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})

    async def relabel(self, label: str) -> None:
        """Label new weights. The prefix cache is reset first, so that no token from the old ones gets the label."""
        reset = await self.post("/reset_prefix_cache?reset_running_requests=true")
        if not reset["success"]:
            raise Unavailable("it could not reset its prefix cache")
        await self.post("/update_weight_version", new_version=label)

    async def adapters(self) -> list[str]:
        """Return the names of the LoRA adapters that the server holds."""
        return [model["id"] for model in await self._models() if model.get("parent")]

    async def complete(self, ready: LoadedWeights, **request: object) -> dict[str, Any]:
        """Sample one completion, and return its entry of `choices`.

        Each token comes with the version label of the weights that sampled it, so a restart cannot go unseen.
        """
        response = await self.post(
            "/v1/completions", model=ready.model, return_token_ids=True, return_weight_versions=True, **request
        )
        (choice,) = response["choices"]
        if choice["finish_reason"] not in ("stop", "length") or not choice["token_ids"]:
            raise Unavailable(f"it ended a request with {choice['finish_reason']!r}")
        require(
            choice.get("weight_versions"),
            f"The vLLM server at {self.url} does not label its tokens. {_DEV_MODE_ADVICE}",
        )
        wrong_labels = {span["version"] for span in choice["weight_versions"]} - {ready.label}
        if wrong_labels:
            raise Unavailable(f"it sampled with the weights {min(wrong_labels)!r}, as after a restart")
        return choice

    async def post(self, path: str, **body: object) -> Any:
        """Send the keywords as JSON, and return the JSON of the response, or None if it has none."""
        return await self._call("POST", path, body)

    async def _models(self) -> list[dict[str, Any]]:
        """Return the entries of `/v1/models`: the server's own model, and then its adapters."""
        listing = await self._call("GET", "/v1/models", timeout=_SECONDS_TO_CONNECT)
        require(listing and "data" in listing, f"What answers at {self.url} is not a vLLM server.")
        return listing["data"]

    async def _embedding_shape(self) -> tuple[int, int] | None:
        inspection = await self.post("/collective_rpc", method="get_model_inspection")
        shape = _EMBEDDING_SHAPE.search(str(inspection["results"]))
        if shape is None:
            return None
        return int(shape["vocab_size"]), int(shape["width"])

    async def _call(self, method: str, path: str, body: dict | None = None, timeout: float | None = None) -> Any:
        """Send one request. Raise `Unavailable` if a retry may help, and `UsageError` if the user must act."""
        import aiohttp

        endpoint = path.partition("?")[0]
        seconds = min(timeout or self._timeout, self._timeout)
        limit = aiohttp.ClientTimeout(total=seconds, sock_connect=_SECONDS_TO_CONNECT)
        session = self._sessions.sampling if endpoint == "/v1/completions" else self._sessions.control
        try:
            async with session.request(method, self.url + path, json=body, timeout=limit) as response:
                if response.ok and response.content_type == "application/json":
                    return await response.json()
                if response.ok:
                    return None
                text = await response.text(errors="replace")
        except TimeoutError as error:
            raise Unavailable(f"it did not answer {endpoint} within the `timeout` of {seconds:g} s") from error
        except aiohttp.ClientError as error:
            raise Unavailable(str(error) or type(error).__name__) from error
        raise self._error_for(response.status, endpoint, printable(text[:600]))

    def _error_for(self, status: int, endpoint: str, text: str) -> Exception:
        """Return the exception to raise for a response with an error status."""
        answered = f"answered {status} to {endpoint}: {text}"
        is_adapter_gone = status == 404 and endpoint == "/v1/completions"
        if status > 500 or status in (408, 429) or is_adapter_gone:
            return Unavailable(f"it {answered}")
        # vLLM says "NotFoundError" for a missing file, and "Not Found" for a missing route.
        is_file_missing = status == 404 and "NotFoundError" in text
        if status == 500 or is_file_missing:
            return ServerError(f"it {answered}")
        return UsageError(f"The vLLM server at {self.url} {answered} {_advice(status, endpoint, text)}".rstrip())


def _advice(status: int, endpoint: str, text: str) -> str:
    """Return what the user can do about a request that the server refused, or "" if that is not known."""
    if "maximum context length" in text or "max_model_len" in text:
        return "Raise its --max-model-len to the longest prompt plus `max_new_tokens`."
    if status == 401:
        return "Set VLLM_API_KEY to its key."
    if status == 404:
        return _ADVICE_IF_MISSING.get(endpoint, _DEV_MODE_ADVICE)
    return ""
