"""Asks a judge's server, through the `openai` client, which retries and honours `Retry-After`."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lit_rlhf.core.errors import extra
from lit_rlhf.rewards.calling import Unusable
from lit_rlhf.types import Message

_OPENAI_KEY_ENV = "OPENAI_API_KEY"
_DEFAULT_FIELDS = {"temperature": 0, "response_format": {"type": "json_object"}}
_SETTING_BY_STATUS = {401: "`api_key_env`", 403: "`api_key_env`", 404: "`model` and `base_url`"}
_HARMLESS: list[Message] = [{"role": "user", "content": 'Answer with the JSON object {"score": 0}.'}]
_UNFINISHED = {
    "length": "the judge ran out of tokens (finish_reason: length). Raise `max_tokens` in `request_options`",
    "content_filter": "the server withheld the judge's answer (finish_reason: content_filter)",
}
_PIECE = re.compile(r"[^\W\d]+|\d{1,3}|[^\w\s]+")  # tokenizers split a text at least this finely
_TOKENS_PER_PIECE = 0.8  # at the least, as a few tokens span two pieces
_LEAST_MISSING_TOKENS = 200


class Reply(NamedTuple):
    text: str = ""
    tokens: tuple[int, int] = (0, 0)  # read, and written
    error: str = ""  # why there is no text
    is_silent: bool = False  # no try got any answer


class _NoCompletion(Exception):
    """The status is 200, but the body is not a chat completion. Gateways report a provider's error in this way."""


@dataclass
class JudgeClient:
    """The key is read when it is needed, so that no object holds it.

    Attributes:
        fields: The user's own, for the body of each request. None leaves out one of our defaults.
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

    def key(self) -> str:
        if self.api_key_env is not None:
            key = os.environ.get(self.api_key_env, "").strip()
            if key or self.api_key_env == _OPENAI_KEY_ENV:  # a config that a release saved has that name filled in
                return key
            raise Unusable("The environment variable that the judge's `api_key_env` names is not set.")
        if not self._asks_the_default_server:
            return ""
        key = os.environ.get(_OPENAI_KEY_ENV, "").strip()
        if not (key or self.base_url or os.environ.get("OPENAI_BASE_URL")):
            raise Unusable("The judge needs the `base_url` of a server, or a key in OPENAI_API_KEY.")
        return key

    @property
    def _asks_the_default_server(self) -> bool:
        default = os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
        return self.base_url is None or self.base_url.rstrip("/") == default.rstrip("/")

    async def ask(self, requests: Sequence[list[Message]]) -> list[Reply]:
        slots = asyncio.Semaphore(self.max_concurrency)
        finished: list[Reply] = []

        async def ask_one(messages: list[Message]) -> Reply:
            async with slots:
                is_down = len(finished) >= self.max_concurrency and all(each.is_silent for each in finished)
                reply = finished[0] if is_down else await self._reply(client, messages)
                finished.append(reply)
                return reply

        openai = extra("openai", "judge")
        options: dict[str, Any] = {"base_url": self.base_url, "max_retries": self.retries, "timeout": self.timeout}
        if not self._asks_the_default_server:  # the client would fill these in from the environment
            options["default_headers"] = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        async with openai.AsyncOpenAI(api_key=self.key() or "none", **options) as client:
            tasks = [asyncio.create_task(ask_one(messages)) for messages in requests]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def _reply(self, client: Any, messages: list[Message]) -> Reply:
        try:
            reply = _read(await self._complete_with_accepted_defaults(client, messages), messages)
        except Exception as error:  # the client does not check the shape of a body
            cause = self._without_key(f"{type(error).__name__} from {client.base_url}: {error}")[:500].rstrip(".")
            status = getattr(error, "status_code", 0)
            is_this_input_refused = status == 403 and await self._accepts_key(client)
            if status in _SETTING_BY_STATUS and not is_this_input_refused:
                raise Unusable(f"The judge refused the request; check {_SETTING_BY_STATUS[status]}. {cause}") from None
            return Reply(error=cause, is_silent=isinstance(error, extra("openai", "judge").APIConnectionError))
        self._is_key_accepted = True
        return reply._replace(text=self._without_key(reply.text), error=self._without_key(reply.error))

    async def _accepts_key(self, client: Any) -> bool:
        """A moderation filter and a bad key both give 403. A harmless request tells them apart."""
        if not self._is_key_accepted:
            try:
                await self._complete_with_accepted_defaults(client, _HARMLESS)
            except Exception as error:
                return getattr(error, "status_code", 0) not in _SETTING_BY_STATUS
            self._is_key_accepted = True
        return True

    async def _complete_with_accepted_defaults(self, client: Any, messages: list[Message]) -> Mapping[str, Any]:
        """Leave out a default field that the server refuses: the one that its error names, or else each in turn."""
        left_out = set(self._refused_defaults)
        while True:
            defaults = {key: value for key, value in _DEFAULT_FIELDS.items() if key not in (*left_out, *self.fields)}
            try:
                body = await self._complete(client, messages, defaults | self.fields)
            except Exception as error:
                if getattr(error, "status_code", 0) not in (400, 422) or not defaults:
                    raise
                left_out.add(next((key for key in defaults if key in str(error)), list(defaults)[-1]))
            else:
                self._refused_defaults |= left_out
                return body

    async def _complete(self, client: Any, messages: list[Message], fields: dict[str, Any]) -> Mapping[str, Any]:
        import tenacity

        async def request() -> Mapping[str, Any]:
            extra_body = {key: value for key, value in fields.items() if value is not None}
            create = client.chat.completions.with_raw_response.create
            response = (await create(model=self.model, messages=messages, extra_body=extra_body)).http_response
            body = response.json()
            choice = (body.get("choices") or [{}])[0]
            if body.get("error") or choice.get("error") or choice.get("finish_reason") == "error" or not choice:
                raise _NoCompletion(response.text[:400])
            return body

        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=tenacity.wait_exponential(0.5, max=8),
            retry=tenacity.retry_if_exception_type(_NoCompletion),
            reraise=True,
        )
        return await retrying(request)

    def _without_key(self, text: str) -> str:
        """A server may quote the key."""
        key = self.key()
        return text.replace(key, "<key>") if len(key) >= 8 else text


def _read(body: Mapping[str, Any], messages: list[Message]) -> Reply:
    usage = body.get("usage") or {}
    tokens = (usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0)
    choice = body["choices"][0]
    if refusal := choice["message"].get("refusal"):
        return Reply(tokens=tokens, error=f"the judge answered with a refusal: {refusal!r:.200}")
    if choice.get("finish_reason") in _UNFINISHED:  # a score in such a text may be a draft or a quotation
        return Reply(tokens=tokens, error=_UNFINISHED[choice["finish_reason"]])
    if _was_cut(messages, tokens[0]):
        cause = f"the server cut the request to {tokens[0]:,} tokens. Give the judge a longer context there"
        return Reply(tokens=tokens, error=cause)
    return Reply(_text_of(choice["message"].get("content")), tokens)


def _text_of(content: str | list[Mapping[str, Any]] | None) -> str:
    """Some servers answer with a list of chunks, among which is the reasoning."""
    if isinstance(content, list):
        return "".join(chunk.get("text") or "" for chunk in content if chunk.get("type") in ("text", "output_text"))
    return content or ""


def _was_cut(messages: list[Message], tokens_read: int) -> bool:
    """Return whether the server read fewer tokens than any tokenizer would make, or filled a context exactly."""
    pieces = sum(len(_PIECE.findall(_text_of(message["content"]))) for message in messages)
    is_context_size = tokens_read >= 2048 and tokens_read.bit_count() == 1
    return bool(tokens_read) and (is_context_size or _TOKENS_PER_PIECE * pieces - tokens_read > _LEAST_MISSING_TOKENS)
