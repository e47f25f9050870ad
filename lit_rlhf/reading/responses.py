"""A turn that the policy sampled, as a message with its reasoning and tool calls apart."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from lit_rlhf.errors import UsageError, require
from lit_rlhf.reading.chat import WITH_TOOLS, ChatTemplate
from lit_rlhf.reading.conversation import Conversation
from lit_rlhf.reading.messages import REASONING
from lit_rlhf.reading.response_templates import ANCHOR, RESPONSE_TEMPLATES, WITHOUT_CALLS
from lit_rlhf.text import encode, is_special, spelling
from lit_rlhf.types import Message, Tokenizer

_FUNCTION = {"name": "look_up", "arguments": {"city": "Oslo", "country": "Norway"}}
_PROPERTIES = {name: {"type": "string", "description": name} for name in _FUNCTION["arguments"]}
_SCHEMA = {"name": "look_up", "description": "Looks up.", "parameters": {"type": "object", "properties": _PROPERTIES}}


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
    def _format(self) -> dict[str, Any] | None:
        tools = [{"type": "function", "function": _SCHEMA}]
        history = Conversation([{"role": "user", "content": "Where?"}], tools)
        turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
        try:
            prompt = self._template.render(history, to_continue=True)
            text = self._template.reply(history, prompt, turn).text
        except UsageError:
            return None
        last = [token for token in encode(self._tokenizer, text)[-1:] if is_special(self._tokenizer, token)]
        stop_token = spelling(self._tokenizer, last[0]) if last else ""
        sampled = Sampled(prompt, text.removesuffix(stop_token), stop_token)
        for candidate in filter(
            None, [getattr(self._tokenizer, "response_template", None), *RESPONSE_TEMPLATES.values()]
        ):
            with suppress(Exception):  # another format's parser may raise anything
                if [call["function"] for call in _parse(sampled, candidate, tools)["tool_calls"]] == [_FUNCTION]:
                    return candidate
        return None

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
            message = _parse(sampled, found, tools)
            if "tool_calls" in message and _is_left_open(sampled, found):
                raise ValueError("it is not closed.")
        except Exception as error:  # whatever the policy writes, the run goes on
            cause = "it has no name." if isinstance(error, KeyError) else str(error.__cause__ or error)
            return Response(_as_text(sampled, found), f"The tool call cannot be read: {cause}")
        return Response(message)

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
    parsed = parse_response(sampled.text, template, prefix=_prefix(sampled, template), tools=list(tools))
    message: Message = {"role": "assistant", "content": str(parsed.get("content") or "").strip()}
    if reasoning := next(filter(None, map(parsed.get, REASONING)), "").strip():
        message["reasoning_content"] = reasoning
    if calls := parsed.get("tool_calls"):
        message["tool_calls"] = [_checked(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _checked(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError("it has no name.")
    if not isinstance(arguments := function.get("arguments", {}), dict):
        raise ValueError("its arguments must be an object with their names as keys.")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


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
    fields = {name: field for name, field in template["fields"].items() if name != "tool_calls"}
    with suppress(Exception):
        if (message := _parse(sampled, template | {"fields": fields}, ()))["content"] or len(message) > 2:
            return message
    return {"role": "assistant", "content": sampled.text}
