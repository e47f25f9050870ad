"""A turn that the policy sampled, as a message with its reasoning and tool calls apart."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from lit_rlhf.errors import UsageError, require
from lit_rlhf.reading.calls import CALL_READERS, CallReader, function_of, schemas_of, split_calls
from lit_rlhf.reading.chat import WITH_TOOLS, ChatTemplate
from lit_rlhf.reading.conversation import Conversation
from lit_rlhf.reading.jsonfile import decode_json
from lit_rlhf.reading.messages import REASONING
from lit_rlhf.reading.response_templates import ANCHOR, RESPONSE_TEMPLATES, WITHOUT_CALLS
from lit_rlhf.text import encode, is_special, spelling
from lit_rlhf.types import Message, Tokenizer

_FUNCTION = {"name": "look_up", "arguments": {"city": "Oslo", "country": "Norway"}}
_PROPERTIES = {name: {"type": "string", "description": name} for name in _FUNCTION["arguments"]}
_SCHEMA = {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": _PROPERTIES}}
_TOOLS = [{"type": "function", "function": _SCHEMA}]


class Sampled(NamedTuple):
    """A turn as text, with the special tokens spelled out."""

    before: str  # the prompt or the reply that it follows, which ends with the generation prompt
    text: str  # with any prefill, and without the stop token
    stop_token: str = ""


class Response(NamedTuple):
    message: Message
    mistake: str = ""  # why its calls cannot be read. The message then holds them as text


class ResponseReader:
    """Uses the tokenizer's response template, or else the one of ours that reads what the chat template writes."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template

    @cached_property
    def _probe(self) -> Sampled | None:
        """A turn with one call, as the chat template writes it."""
        history = Conversation([{"role": "user", "content": "Where?"}], _TOOLS)
        turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
        try:
            prompt = self._template.render(history, to_continue=True)
            text = self._template.reply(history, prompt, turn).text
        except UsageError:
            return None
        last = [token for token in encode(self._tokenizer, text)[-1:] if is_special(self._tokenizer, token)]
        stop_token = spelling(self._tokenizer, last[0]) if last else ""
        return Sampled(prompt, text.removesuffix(stop_token), stop_token)

    @cached_property
    def _format(self) -> dict[str, Any] | None:
        candidates = [getattr(self._tokenizer, "response_template", None), *RESPONSE_TEMPLATES.values()]
        return next((each for each in candidates if each and self._reads_the_probe(each)), None)

    @cached_property
    def _call_reader(self) -> CallReader | None:
        """Our own, where calls stand in `<tool_call>` tags."""
        for reader in CALL_READERS.values() if self._probe else ():
            with suppress(ValueError):
                if split_calls(self._probe.text, reader, schemas_of(_TOOLS))[1] == [_FUNCTION]:  # type: ignore[union-attr]
                    return reader
        return None

    def _reads_the_probe(self, template: dict[str, Any]) -> bool:
        with suppress(Exception):  # another format's parser may raise anything
            calls = _parse(self._probe, template, _TOOLS)["tool_calls"] if self._probe else []
            return [call["function"] for call in calls] == [_FUNCTION]
        return False

    def exported_template(self) -> dict[str, Any] | None:
        """Return a response template with which the tokenizer's own `parse_response` reads what the policy writes."""
        if self._format is None or self._format.get("start_anchor") != ANCHOR:
            return self._format
        history = Conversation([{"role": "user", "content": "Where?"}])
        header = self._template.render(history, to_continue=True).rpartition("Where?")[2]
        header = header.partition("<think>")[0].removeprefix(self._template.closing[0]).strip()
        stop_tokens = sorted(spelling(self._tokenizer, token) for token in self._template.stop_ids())
        fields = copy.deepcopy(self._format["fields"])
        for field in fields.values():
            if stop_tokens and "close" not in field:
                field["close"] = stop_tokens
        if "content_args" in fields["content"]:
            del fields["content"]["content_args"]  # it is stripped
        return {"defaults": {"role": "assistant"}, "start_anchor": header, "fields": fields}

    def require_calls(self) -> None:
        require(
            self._format,
            "tool calls cannot be read in this chat template: it writes none, or in another format than those of "
            f"{', '.join(RESPONSE_TEMPLATES)}. Give the tokenizer a `response_template`, or set `chat_template` to "
            f"{WITH_TOOLS}.",
        )

    def read(self, sampled: Sampled, tools: Sequence[dict]) -> Response:
        """Without `tools`, what looks like a call is text."""
        found = self._format or WITHOUT_CALLS
        if not tools:
            return Response(_as_text(sampled, found))
        try:
            message = self._with_calls(sampled, found, tools)
        except Exception as error:  # whatever the policy writes, the run goes on
            cause = "it has no name." if isinstance(error, KeyError) else str(error.__cause__ or error)
            return Response(_as_text(sampled, found), f"The tool call cannot be read: {cause}")
        return Response(message)

    def _with_calls(self, sampled: Sampled, template: dict[str, Any], tools: Sequence[dict]) -> Message:
        if self._call_reader is None:
            message = _parse(sampled, template, tools)
            if "tool_calls" in message and _is_left_open(sampled, template):
                raise ValueError("it is not closed.")
            _require_strict_json(sampled, template)
            return message
        opening = "<think>" * sampled.before.rstrip().endswith("<think>")
        text, functions = split_calls(opening + sampled.text, self._call_reader, schemas_of(tools))
        if not functions:
            return _as_text(sampled, template)
        message = _parse(sampled._replace(text=text.removeprefix(opening)), _without_calls(template), ())
        return message | {"tool_calls": [{"type": "function", "function": function} for function in functions]}

    def opens_call(self, sampled: Sampled) -> bool:
        """Whether the turn has a call, even one that is cut or cannot be read."""
        assert self._format is not None
        try:
            return "region_open" in _call_events(sampled, self._format)
        except Exception:  # of the call's own parser
            return True


def _prefix(sampled: Sampled, template: dict[str, Any]) -> str:
    if template.get("start_anchor") != ANCHOR:
        return sampled.before
    return ANCHOR + "<think>" * sampled.before.rstrip().endswith("<think>")


def _parse(sampled: Sampled, template: dict[str, Any], tools: Sequence[dict]) -> Message:
    has_types = template["fields"].get("tool_calls", {}).get("content") == "json"  # transformers 5.17 would recast
    parsed = parse_response(
        sampled.text, template, prefix=_prefix(sampled, template), tools=[] if has_types else [*tools]
    )
    message: Message = {"role": "assistant", "content": str(parsed.get("content") or "").strip()}
    if reasoning := next(filter(None, map(parsed.get, REASONING)), "").strip():
        message["reasoning_content"] = reasoning
    if calls := parsed.get("tool_calls"):
        calls = calls if isinstance(calls, list) else [calls]
        functions = (function_of(call.get("function", call), schemas_of(tools)) for call in calls)
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return message


def _require_strict_json(sampled: Sampled, template: dict[str, Any]) -> None:
    """Raise for a call in JSON of which `parse_response` would drop a part: a repeated key, or an unknown one."""
    field = template["fields"].get("tool_calls", {})
    if field.get("content") != "json" or field.get("content_args"):
        return
    as_text = field | {"content": "text", "repeats": True, "transform": "{content}", "transform_each": False}
    raw = template | {"fields": template["fields"] | {"tool_calls": as_text}}
    for body in parse_response(sampled.text, raw, prefix=_prefix(sampled, template)).get("tool_calls", ()):
        call, _ = decode_json(body)
        if "{content.name}" in str(field.get("transform")):
            function_of(call, {})


def _without_calls(template: dict[str, Any]) -> dict[str, Any]:
    return template | {"fields": {name: field for name, field in template["fields"].items() if name != "tool_calls"}}


def _is_left_open(sampled: Sampled, template: dict[str, Any]) -> bool:
    """`parse_response` closes at the end of the text whatever is open, and so would accept half a call."""
    if not template["fields"]["tool_calls"].keys() & {"close", "close_pattern"}:
        return False
    kinds = _call_events(sampled, template)
    return kinds.count("region_open") > kinds.count("region_close")


def _call_events(sampled: Sampled, template: dict[str, Any]) -> list[str]:
    parser = ResponseParser(template, prefix=_prefix(sampled, template))
    events = [*parser.initial_events, *parser.feed(f"{sampled.text}{sampled.stop_token}\0")]
    return [event["type"] for event in events if event["field"] == "tool_calls"]


def _as_text(sampled: Sampled, template: dict[str, Any]) -> Message:
    with suppress(Exception):
        if (message := _parse(sampled, _without_calls(template), ()))["content"] or len(message) > 2:
            return message
    return {"role": "assistant", "content": sampled.text}
