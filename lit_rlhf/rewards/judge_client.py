"""Sends requests to a judge's server through the `openai` client, which retries and honours `Retry-After`."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_rlhf.core.concurrency import with_retries
from lit_rlhf.core.errors import extra
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.rewards.calling import Unusable
from lit_rlhf.types import Message

_OPENAI_KEY_ENV = "OPENAI_API_KEY"
_DEFAULT_FIELDS = {"temperature": 0, "response_format": {"type": "json_object"}}
_SETTING_BY_STATUS = {401: "`api_key_env`", 403: "`api_key_env`", 404: "`model` and `base_url`"}
_HARMLESS_REQUEST: list[Message] = [{"role": "user", "content": 'Answer with the JSON object {"score": 0}.'}]
_ERROR_BY_FINISH_REASON = {
    "length": "the judge ran out of tokens (finish_reason: length). Raise `max_tokens` in `request_options`",
    "content_filter": "the server withheld the judge's answer (finish_reason: content_filter)",
}
# Every tokenizer splits a text into at least these pieces, so their count is a lower bound on the tokens.
_PIECE = re.compile(r"[^\W\d]+|\d{1,3}|[^\w\s]+")
_MIN_TOKENS_PER_PIECE = 0.8  # It is below 1 because a few tokens span two pieces.
_MAX_MISSING_TOKENS = 200


class Reply(NamedTuple):
    """What came of one request.

    Attributes:
        text: The judge's answer. It may quote the key, so whatever is shown of it must go through `redact`.
        prompt_tokens: The number of tokens that the server read.
        completion_tokens: The number of tokens that it wrote.
        error: Why there is no text.
        is_unanswered: No try got any response from the server.
    """

    text: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    error: str = ""
    is_unanswered: bool = False


class _NoCompletion(Exception):
    """The status is 200, but the body is not a chat completion. Gateways report a provider's error in this way."""


@dataclass
class JudgeClient:
    """Asks the judge. The key is read from the environment when it is needed, so that no object holds it.

    Attributes:
        fields: The user's fields for the body of each request. A value of None leaves out one of our defaults. The
            other attributes are options of `JudgeReward`.
    """

    model: str
    base_url: str | None
    api_key_env: str | None
    fields: dict[str, Any]
    max_concurrency: int
    retries: int
    timeout: float
    _refused_defaults: set[str] = field(default_factory=set)
    _is_key_accepted: bool = False

    async def ask(self, requests: Sequence[list[Message]]) -> list[Reply]:
        """Return a reply for each request. If the server ignores all of the first ones, the rest are not sent."""
        slots = asyncio.Semaphore(self.max_concurrency)
        finished: list[Reply] = []

        async def ask_one(messages: list[Message]) -> Reply:
            async with slots:
                is_down = len(finished) >= self.max_concurrency and all(reply.is_unanswered for reply in finished)
                if is_down:
                    reply = finished[0]
                else:
                    reply = await self._reply(client, messages)
                finished.append(reply)
                return reply

        async with self._new_client() as client:
            tasks = [asyncio.create_task(ask_one(messages)) for messages in requests]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    def key(self) -> str:
        """Return the key to send, or "" for none. Raise if a key is needed and is not set."""
        if self.api_key_env is not None:
            key = os.environ.get(self.api_key_env, "").strip()
            # Configs that earlier releases saved name OPENAI_API_KEY even for a server that needs no key.
            if key or self.api_key_env == _OPENAI_KEY_ENV:
                return key
            raise Unusable("The environment variable that the judge's `api_key_env` names is not set.")
        if not self._uses_default_server:
            return ""
        key = os.environ.get(_OPENAI_KEY_ENV, "").strip()
        if not (key or self.base_url or os.environ.get("OPENAI_BASE_URL")):
            raise Unusable("The judge needs the `base_url` of a server, or a key in OPENAI_API_KEY.")
        return key

    def redact(self, text: str) -> str:
        """Return a text from the server without secrets. A server may quote the key."""
        return without_secrets(text, {"api_key": self.key()})

    @property
    def _uses_default_server(self) -> bool:
        """Whether requests go to OpenAI, or to the server in OPENAI_BASE_URL."""
        default = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        return self.base_url is None or self.base_url.rstrip("/") == default.rstrip("/")

    def _new_client(self) -> Any:
        openai = extra("openai", "judge")
        options: dict[str, Any] = {"base_url": self.base_url, "max_retries": self.retries, "timeout": self.timeout}
        if not self._uses_default_server:  # The client would fill in these headers from the environment.
            options["default_headers"] = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        return openai.AsyncOpenAI(api_key=self.key() or "none", **options)

    async def _reply(self, client: Any, messages: list[Message]) -> Reply:
        """Send one request. A failure becomes the reply's `error`, unless a wrong setting caused it."""
        try:
            body = await self._complete_with_accepted_defaults(client, messages)
            reply = _read_body(body, messages)
        except Exception as error:  # The client does not check the shape of a body, so any error can occur.
            cause = self.redact(f"{type(error).__name__} from {client.base_url}: {error}")
            cause = cause[:500].rstrip(".")
            status = _status_of(error)
            is_this_input_refused = status == 403 and await self._accepts_key(client)
            if status in _SETTING_BY_STATUS and not is_this_input_refused:
                raise Unusable(f"The judge refused the request; check {_SETTING_BY_STATUS[status]}. {cause}") from None
            is_unanswered = isinstance(error, extra("openai", "judge").APIConnectionError)
            return Reply(error=cause, is_unanswered=is_unanswered)
        self._is_key_accepted = True
        return reply._replace(error=self.redact(reply.error))

    async def _accepts_key(self, client: Any) -> bool:
        """Return whether the server takes a harmless request. A moderation filter and a bad key both give 403."""
        if self._is_key_accepted:
            return True
        try:
            await self._complete_with_accepted_defaults(client, _HARMLESS_REQUEST)
        except Exception as error:
            return _status_of(error) not in _SETTING_BY_STATUS
        self._is_key_accepted = True
        return True

    async def _complete_with_accepted_defaults(self, client: Any, messages: list[Message]) -> Mapping[str, Any]:
        """Return the body of the response. While the server refuses the request, drop one default field and retry."""
        dropped = set(self._refused_defaults)
        while True:
            left_out = dropped | self.fields.keys()
            defaults = {name: value for name, value in _DEFAULT_FIELDS.items() if name not in left_out}
            try:
                body = await self._complete(client, messages, defaults | self.fields)
            except Exception as error:
                if _status_of(error) not in (400, 422) or not defaults:
                    raise
                dropped.add(_field_to_drop(list(defaults), error))
            else:
                self._refused_defaults |= dropped
                return body

    async def _complete(self, client: Any, messages: list[Message], fields: dict[str, Any]) -> Mapping[str, Any]:
        """Return the body of a chat completion. This retries errors in a body, and the client retries the others."""

        async def request() -> Mapping[str, Any]:
            extra_body = {name: value for name, value in fields.items() if value is not None}
            create = client.chat.completions.with_raw_response.create
            raw = await create(model=self.model, messages=messages, extra_body=extra_body)
            response = raw.http_response
            body = response.json()
            if not _is_completion(body):
                raise _NoCompletion(response.text[:400])
            return body

        return await with_retries(
            request,
            retries=self.retries,
            first_wait=0.5,
            longest_wait=8,
            should_retry=lambda error: isinstance(error, _NoCompletion),
        )


def _status_of(error: Exception) -> int:
    """Return the HTTP status of an error, or 0 if it has none."""
    return getattr(error, "status_code", 0)


def _field_to_drop(names: list[str], error: Exception) -> str:
    """Return the field that the server's error names, or else the last one."""
    for name in names:
        if name in str(error):
            return name
    return names[-1]


def _is_completion(body: Mapping[str, Any]) -> bool:
    if body.get("error") or not body.get("choices"):
        return False
    choice = body["choices"][0]
    if choice.get("error") or choice.get("finish_reason") == "error":
        return False
    return bool(choice)


def _read_body(body: Mapping[str, Any], messages: list[Message]) -> Reply:
    """Return the text of a chat completion, or the reason why it cannot be trusted."""
    usage = body.get("usage") or {}
    prompt_tokens = usage.get("prompt_tokens") or 0
    completion_tokens = usage.get("completion_tokens") or 0
    choice = body["choices"][0]
    refusal = choice["message"].get("refusal")
    text = ""
    error = ""
    if refusal:
        error = f"the judge answered with a refusal: {refusal!r:.200}"
    elif choice.get("finish_reason") in _ERROR_BY_FINISH_REASON:
        # A score in an unfinished text may be a draft or a quotation.
        error = _ERROR_BY_FINISH_REASON[choice["finish_reason"]]
    elif _was_cut(messages, prompt_tokens):
        error = f"the server cut the request to {prompt_tokens:,} tokens. Give the judge a longer context there"
    else:
        text = _text_of(choice["message"].get("content"))
    return Reply(text, prompt_tokens, completion_tokens, error)


def _text_of(content: str | list[Mapping[str, Any]] | None) -> str:
    """Return a message's text. Some servers answer with a list of chunks, whose reasoning is left out."""
    if isinstance(content, list):
        return "".join(chunk.get("text") or "" for chunk in content if chunk.get("type") in ("text", "output_text"))
    return content or ""


def _was_cut(messages: list[Message], prompt_tokens: int) -> bool:
    """Return whether the server read fewer tokens than any tokenizer would make, or filled a context exactly."""
    if not prompt_tokens:
        return False
    is_context_size = prompt_tokens >= 2048 and prompt_tokens.bit_count() == 1  # It is a large power of two.
    if is_context_size:
        return True
    pieces = sum(len(_PIECE.findall(_text_of(message["content"]))) for message in messages)
    return _MIN_TOKENS_PER_PIECE * pieces - prompt_tokens > _MAX_MISSING_TOKENS
