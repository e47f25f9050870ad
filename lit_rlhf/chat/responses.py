"""A turn that the policy sampled, as a message with its reasoning and tool calls apart."""

import copy
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response

from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.messages import REASONING
from lit_rlhf.chat.template import WITH_TOOLS, ChatTemplate
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import encode, is_special, spelling
from lit_rlhf.formats.jsonfile import decode_json, depth_of
from lit_rlhf.types import Message, Tokenizer

ANCHOR = "\0"  # where a turn starts. The formats are shared by models whose headers differ

_THINKING = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "repeats": True, "join": "\n\n"},
    "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
}
_CHANNELS = {
    "reasoning_content": {
        "open": "<|channel|>analysis<|message|>",
        "close": "<|end|>",
        "repeats": True,
        "join": "\n\n",
    },
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>",
        "close": "<|end|>",
        "repeats": True,
        "join": "\n\n",
    },
}


def _template(text_fields: dict[str, Any], function: object, **calls: object) -> dict[str, Any]:
    calls |= {"repeats": True, "transform": {"type": "function", "function": function}}
    return {"start_anchor": ANCHOR, "fields": {**text_fields, "tool_calls": calls}}


_NAMED = {"name": "{name}", "arguments": "{content}"}
WITHOUT_CALLS = {"start_anchor": ANCHOR, "fields": _THINKING}
RESPONSE_TEMPLATES = {
    "Hermes and Qwen": _template(_THINKING, "{content}", open="<tool_call>", close="</tool_call>", content="json"),
    "Qwen's XML": _template(
        _THINKING,
        _NAMED,
        open_pattern=r"<tool_call>(?:\s*<function=(?P<name>[^>\n]*)>)?",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    "GLM": _template(
        _THINKING,
        _NAMED,
        open_pattern=r"<tool_call>\s*(?P<name>[^<\s]*)",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
    ),
    "Llama 3": _template(
        _THINKING,
        {"name": "{content.name}", "arguments": "{content.parameters}"},
        open_pattern=r'^\s*(?:<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters))',
        content="json",
    ),
    "gpt-oss": _template(
        _CHANNELS,
        _NAMED,
        open_pattern=r"to=(?:functions\.)?(?P<name>[^\s<]+)(?:[^{]*?<\|message\|>)?",
        content="json",
    ),
}


# transformers' parsers skip what they cannot match, and end a call at the first closing tag, even inside an argument.
# Every function here raises a `ValueError` whose message is for the policy.

MAX_DEPTH = 64  # of lists and objects in a call's arguments
_BLOCK = re.compile(r"<think>.*?(?:</think>|\Z)|(?P<call><tool_call>\s*)", re.DOTALL)
_END_OF_CALL = re.compile(r"\s*</tool_call>")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}

Function = dict[str, Any]  # a `name` and its `arguments`
Schemas = Mapping[str, Mapping[str, Any]]  # by the name of a tool, the schema of each of its parameters
CallReader = Callable[[str, int, Schemas], tuple[Function, int]]  # from where a call's body starts to where it ends


def schemas_of(tools: Sequence[dict]) -> Schemas:
    functions = (tool["function"] for tool in tools)
    return {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}


def split_calls(text: str, read: CallReader, schemas: Schemas) -> tuple[str, list[Function]]:
    """Return a turn's text without its `<tool_call>` blocks, and their calls. One inside reasoning is no call."""
    kept = ""
    calls = []
    position = 0
    while block := _BLOCK.search(text, position):
        if block["call"]:
            kept += text[position : block.start()]
            function, position = read(text, block.end(), schemas)
            calls.append(function)
        else:
            kept += text[position : block.end()]
            position = block.end()
    return kept + text[position:], calls


def function_of(call: object, schemas: Schemas) -> Function:
    """Return the name and the arguments of a call that was written as an object."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("it has no name.")
    others = [key for key in call if key not in ("name", "type", "id")]
    if others not in ([], ["arguments"], ["parameters"]):
        raise ValueError(f'beside "name", it takes "arguments" alone, not {", ".join(map(json.dumps, others))}.')
    arguments = call[others[0]] if others else {}
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object with their names as keys.")
    return _typed(call["name"], arguments, schemas, are_texts_quoted=True)


def _read_json(text: str, start: int, schemas: Schemas) -> tuple[Function, int]:
    call, end = decode_json(text, start)
    function = function_of(call, schemas)
    if not (closing := _END_OF_CALL.match(text, end)):
        raise ValueError("it is not closed. </tool_call> must follow its JSON object.")
    return function, closing.end()


@dataclass(frozen=True)
class _TagFormat:
    """A format that writes each argument between tags, without quotes. The fields are regular expressions.

    A value ends at the first closing tag after which the call can go on, so it may hold that tag elsewhere.
    """

    name: str
    key: str
    end_of_value: str
    end_of_call: str
    next_call: str

    def __call__(self, text: str, start: int, schemas: Schemas) -> tuple[Function, int]:
        name = re.compile(self.name).match(text, start)
        if name is None:
            raise ValueError("it has no name.")
        arguments: dict[str, str] = {}
        position = name.end()
        while key := re.compile(rf"\s*{self.key}").match(text, position):
            end = re.compile(self.end_of_value).search(text, key.end())
            if end is None or re.search(self.next_call, text[key.end() : end.start()]):
                raise ValueError(f"the argument {key[1]!r} is not closed.")
            if key[1] in arguments:
                raise ValueError(f"it gives the argument {key[1]!r} twice.")
            arguments[key[1]] = text[key.end() : end.start()]
            position = end.end()
        self._require_none_swallowed(arguments, schemas.get(name[1], {}))
        closing = re.compile(rf"\s*{self.end_of_call}").match(text, position)
        if closing is None:
            raise ValueError(f"it is not closed after its arguments, near {text[position : position + 40]!r}.")
        return _typed(name[1], arguments, schemas, are_texts_quoted=False), closing.end()

    def _require_none_swallowed(self, arguments: Mapping[str, str], parameters: Mapping[str, Any]) -> None:
        """A value whose closing tag is missing runs on through the next argument."""
        for key, value in arguments.items():
            for inner in re.finditer(self.key, value):
                starts_a_line = value[: inner.start()].endswith("\n")
                is_left_out = inner[1] in parameters and inner[1] not in arguments
                if is_left_out or starts_a_line:
                    raise ValueError(f"the argument {key!r} is not closed.")


CALL_READERS: dict[str, CallReader] = {
    "Hermes and Qwen": _read_json,
    "Qwen's XML": _TagFormat(
        name=r"<function=([^>\n]+)>",
        key=r"<parameter=([^>\n]+)>\n?",
        end_of_value=r"\n?</parameter>(?=\s*(?:<parameter=|</function>))",
        end_of_call=r"</function>\s*</tool_call>",
        next_call=r"</function>\s*(?:</tool_call>\s*<tool_call>\s*)?<function=",
    ),
    "GLM": _TagFormat(
        name=r"([^<\s]+)",
        key=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
        end_of_value=r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
        end_of_call=r"</tool_call>",
        next_call=r"</tool_call>\s*<tool_call>",
    ),
}


def _typed(name: str, arguments: Mapping[str, Any], schemas: Schemas, *, are_texts_quoted: bool) -> Function:
    """Return the call, with each text that spells a value of its parameter's type as that value."""
    typed = dict(arguments)
    for key, value in arguments.items():
        types = _types_of(schemas.get(name, {}).get(key))
        if isinstance(value, str) and not (are_texts_quoted and "string" in types):
            typed[key] = _as_one_of(value, types)
    if depth_of(typed) > MAX_DEPTH:
        raise ValueError(f"its arguments are nested over {MAX_DEPTH} levels deep.")
    return {"name": name, "arguments": typed}


def _types_of(schema: object) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        types |= _types_of(choice)
    return types | {"null"} if schema.get("nullable") else types


def _as_one_of(text: str, types: set[str]) -> object:
    spelled = text if "string" in types else text.strip()
    spelled = _PYTHON_CONSTANTS.get(spelled, spelled)
    try:
        value, end = decode_json(spelled)
    except (ValueError, RecursionError):
        return text
    if end < len(spelled) or (isinstance(value, float) and not math.isfinite(value)):
        return text
    kind = _JSON_TYPES.get(type(value))
    if kind in types or (kind == "integer" and "number" in types):
        return value
    is_whole_number = kind == "number" and value.is_integer() and "string" not in types
    return int(value) if is_whole_number and "integer" in types else text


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
