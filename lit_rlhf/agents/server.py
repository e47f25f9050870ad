"""The HTTP server that agents call. It runs on the event loop, and knows each episode by its API key.

A reply is sampled whole, and only then sent, even as a stream. So an error is always an HTTP status, and a client that
gives up has received nothing. Its call goes on, and if it sends the same request again it gets that call's reply.
A retry after a timeout thus samples nothing new, and the episode does not depend on how long a call took.
"""

import asyncio
import hashlib
import json
import logging
import os
import re
import secrets
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lit_rlhf._patches.open_files import many_open_files
from lit_rlhf.agents.apis.anthropic_messages import AnthropicMessage
from lit_rlhf.agents.apis.chat_completions import ChatCompletion
from lit_rlhf.agents.apis.exchange import CREATED, EpisodeMemory, Exchange, Fields, Json, decoded, refuse
from lit_rlhf.agents.apis.openai_responses import Response
from lit_rlhf.agents.apis.token_ids import TokenGeneration
from lit_rlhf.agents.calls import Answer, Refusal
from lit_rlhf.core.redaction import SECRET
from lit_rlhf.environments.command import LOOPBACK, proxy_exemption

if TYPE_CHECKING:
    from aiohttp import web

MAX_REQUEST_BYTES = 32 * 2**20
_BACKLOG = 4096  # Connections that may wait while the event loop is busy.
_SECONDS_TO_CLOSE = 0.1

# Anthropic's clients add /v1 to the base URL that they are given, and OpenAI's do not. Any number of them is accepted.
_VERSION_PREFIX = re.compile(r"^(?:/+v1)*/+")
_APIS: dict[str, type[Exchange]] = {
    "chat/completions": ChatCompletion,
    "responses": Response,
    "messages": AnthropicMessage,
    "inference/v1/generate": TokenGeneration,
}


class _ErrorKind(NamedTuple):
    """How the APIs report one cause of errors.

    Frameworks recognise an overlong prompt by words in the message. LiteLLM looks for OpenAI's wording, which the
    episode's message has, or for Anthropic's opening. LangChain looks for the code, which the client does not print.
    """

    status: int
    openai_code: str | None
    anthropic_type: str
    openai_opening: str = ""
    anthropic_opening: str = ""


_ERROR_KINDS = {
    "invalid": _ErrorKind(400, None, "invalid_request_error"),
    "context_length": _ErrorKind(
        400,
        "context_length_exceeded",
        "invalid_request_error",
        openai_opening="context_length_exceeded: ",
        anthropic_opening="prompt is too long: ",
    ),
    "episode_over": _ErrorKind(401, "invalid_api_key", "authentication_error"),
    "episode_limit": _ErrorKind(403, "episode_limit", "permission_error"),  # Agents would wait and retry after a 429.
    "not_found": _ErrorKind(404, "unknown_url", "not_found_error"),
    "too_large": _ErrorKind(413, "request_too_large", "request_too_large"),
    "internal": _ErrorKind(500, "server_error", "api_error"),
}
NO_EPISODE = "The API key is not that of a running episode. Use the `api_key` that this episode was given."


class _Result(NamedTuple):
    """An HTTP response."""

    body: str
    status: int = 200
    content_type: str = "application/json"


@dataclass
class _Attempt:
    """A call, and the connection on which its latest request came."""

    task: asyncio.Task[_Result]
    connection: asyncio.BaseTransport | None
    is_sent: bool = False

    @property
    def is_disconnected(self) -> bool:
        return self.connection is None or self.connection.is_closing()


@dataclass
class _Episode:
    key: str = field(repr=False)
    answer: Answer
    on_refusal: Callable[[str], None]
    memory: EpisodeMemory = field(default_factory=EpisodeMemory)
    attempts: dict[bytes, list[_Attempt]] = field(default_factory=dict)  # They are listed by their request's hash.


class AgentServer:
    """Serves Chat Completions, Responses, Anthropic's Messages and the token-level route, on loopback.

    Args:
        model: The name that `/v1/models` lists.
        context_length: The length that it reports for that model.
    """

    def __init__(self, model: str = "policy", context_length: int | None = None) -> None:
        self._model = model
        self._context_length = context_length
        self._episodes: dict[str, _Episode] = {}
        self._runner: web.ServerRunner | None = None
        self.base_url = ""

    async def start(self) -> None:
        """Listen on a free port, and set `base_url`."""
        from aiohttp import web

        silent = logging.Logger("silent", logging.CRITICAL + 1)  # aiohttp logs a malformed header, with any key in it.
        server = web.Server(self._handle, access_log=None, logger=silent)
        _process_settings.apply()
        self._runner = web.ServerRunner(server, shutdown_timeout=_SECONDS_TO_CLOSE)
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, 0, backlog=_BACKLOG).start()
        port = self._runner.addresses[0][1]
        self.base_url = f"http://{LOOPBACK}:{port}/v1"

    async def close(self) -> None:
        """Stop listening, and close every connection."""
        runner = self._runner
        self._runner = None
        if runner is not None:
            _process_settings.release()
            await runner.cleanup()

    @contextmanager
    def episode(self, answer: Answer, on_refusal: Callable[[str], None]) -> Iterator[str]:
        """Yield a new API key, whose calls go to `answer`. At the end, the calls that are still running are cancelled.

        `on_refusal` gets the reason for each request with this key that fails other than by a `Refusal` of `answer`.
        """
        key = f"sk-{secrets.token_hex(24)}"  # `without_secrets` knows this shape.
        episode = _Episode(key, answer, on_refusal)
        self._episodes[key] = episode
        try:
            yield key
        finally:
            del self._episodes[key]
            for attempts in episode.attempts.values():
                for attempt in attempts:
                    attempt.task.cancel()

    async def _handle(self, request: "web.BaseRequest") -> "web.Response":
        from aiohttp import web

        result = await self._result_of(request)
        headers = {}
        if result.status != 200:
            headers["x-should-retry"] = "false"  # The same request would fail in the same way.
        return web.Response(text=result.body, status=result.status, content_type=result.content_type, headers=headers)

    async def _result_of(self, request: "web.BaseRequest") -> _Result:
        route = _VERSION_PREFIX.sub("", request.path).rstrip("/")
        errors = _Errors(is_anthropic=route.startswith("messages") or "anthropic-version" in request.headers)
        episode = self._episode_of(request)
        if episode is None:
            return errors.result("episode_over", NO_EPISODE)
        if request.method == "GET" and route.partition("/")[0] == "models":
            return _Result(json.dumps(self._models(route.partition("/")[2])))
        if request.method != "POST" or route not in _APIS:
            message = f"{request.method} {request.path!r:.100} is not served. POST to one of {', '.join(_APIS)}."
            return errors.reported(episode, "not_found", message)

        body = await _read_body(request)
        if episode.key not in self._episodes:
            return errors.result("episode_over", NO_EPISODE)
        if body is None:
            return errors.reported(episode, "too_large", f"The request has over {MAX_REQUEST_BYTES:,} bytes.")
        # An agent that prints its environment variables would otherwise put its key into the transcript.
        body = body.replace(episode.key.encode(), SECRET.encode())

        attempts = episode.attempts.setdefault(hashlib.sha256(route.encode() + body).digest(), [])
        attempt = _lost_attempt(attempts, request)
        if attempt is None:
            attempt = _Attempt(asyncio.create_task(_exchange(_APIS[route], body, episode, errors)), None)
            attempts.append(attempt)
        attempt.connection = request.transport
        attempt.is_sent = False
        await asyncio.wait([attempt.task])
        if attempt.task.cancelled():
            return errors.result("episode_over", NO_EPISODE)
        attempt.is_sent = not attempt.is_disconnected
        return attempt.task.result()

    def _episode_of(self, request: "web.BaseRequest") -> _Episode | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token in self._episodes:
            return self._episodes[token]
        return self._episodes.get(request.headers.get("x-api-key", ""))

    def _models(self, name: str) -> Json:
        """Return the model of this name, or without a name the list of models. It has the fields of every API."""
        model = {
            "id": name or self._model,
            "object": "model",
            "created": CREATED,
            "owned_by": "lit_rlhf",
            "max_model_len": self._context_length,
            "type": "model",
            "display_name": name or self._model,
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": self._context_length,
        }
        if name:
            return model
        return {"object": "list", "data": [model], "has_more": False, "first_id": self._model, "last_id": self._model}


@dataclass(frozen=True)
class _Errors:
    """Writes errors as the API of one request has them."""

    is_anthropic: bool

    def result(self, cause: str, message: str) -> _Result:
        kind = _ERROR_KINDS[cause]
        if self.is_anthropic:
            error: Json = {"type": kind.anthropic_type, "message": kind.anthropic_opening + message}
            return _Result(json.dumps({"type": "error", "error": error}), kind.status)
        error_type = "server_error" if kind.status >= 500 else "invalid_request_error"
        error = {"message": kind.openai_opening + message, "type": error_type, "param": None, "code": kind.openai_code}
        return _Result(json.dumps({"error": error}), kind.status)

    def reported(self, episode: _Episode, cause: str, message: str) -> _Result:
        """Return the error, and tell the episode of it, because many agents swallow errors."""
        episode.on_refusal(message)
        return self.result(cause, message)


async def _read_body(request: "web.BaseRequest") -> bytes | None:
    """Return a request's body, or None as soon as it is known to be too large."""
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        return None
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            return None
    return bytes(body)


def _lost_attempt(attempts: list[_Attempt], request: "web.BaseRequest") -> _Attempt | None:
    """Return the earlier attempt of this very request whose reply did not reach the client, if there is one.

    A client may also time out just as its reply is sent. The SDKs of OpenAI and Anthropic then mark their retry.
    """
    disconnected = [attempt for attempt in attempts if attempt.is_disconnected]
    for attempt in disconnected:
        if not attempt.is_sent:
            return attempt
    if disconnected and request.headers.get("x-stainless-retry-count", "0") != "0":
        return disconnected[-1]
    return None


async def _exchange(api: type[Exchange], body: bytes, episode: _Episode, errors: _Errors) -> _Result:
    """Read a request, have the episode answer it, and return the response or the error."""
    try:
        exchange = api(Fields(decoded(_text_of(body), "The body")), episode.memory)
        try:
            reply = await episode.answer(exchange.call)
        except Refusal as refusal:
            return errors.result(refusal.cause, str(refusal))
        response = exchange.response(reply)
        if exchange.is_streamed:
            return _Result("".join(exchange.events(response)), content_type="text/event-stream")
        return _Result(json.dumps(response))
    except Refusal as refusal:
        return errors.reported(episode, refusal.cause, str(refusal))
    except Exception as error:
        episode.on_refusal(f"The server failed on a request:\n{traceback.format_exc()}")
        return errors.result("internal", f"The server failed on this request: {error!r}")


def _text_of(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        refuse(f"The body is not UTF-8: {error}.")


class _ProcessSettings:
    """What agents in this process need while any server is open: enough open files, and no proxy for loopback."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers = 0
        self._undo = ExitStack()

    def apply(self) -> None:
        with self._lock:
            self._servers += 1
            if self._servers == 1:
                self._undo.enter_context(many_open_files())  # A connection takes a file at each end.
                self._bypass_proxy()

    def release(self) -> None:
        with self._lock:
            self._servers -= 1
            if self._servers == 0:
                self._undo.close()

    def _bypass_proxy(self) -> None:
        for name, value in proxy_exemption().items():
            if name in os.environ:
                self._undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self._undo.callback(os.environ.pop, name, None)
            os.environ[name] = value


_process_settings = _ProcessSettings()
