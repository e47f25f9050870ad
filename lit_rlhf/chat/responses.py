"""Reads a turn that the policy sampled as a message, with its reasoning and its tool calls apart.

A *response template* tells transformers' `parse_response` how a model writes its turns. The reader uses the
tokenizer's own, or else the one of ours that can read what the chat template writes.

transformers' parsers skip what they cannot match, and they end a call at the first closing tag, even inside an
argument. So calls in `<tool_call>` tags are read by the stricter *call readers* in the second half of this file. They
raise a `ValueError` whose message is shown to the policy.
"""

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
from lit_rlhf.chat.template import WITH_TOOLS, ChatTemplate, opens_reasoning
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import decode_json, depth_of, encode, is_special, spelling
from lit_rlhf.types import Message, Tokenizer

_ResponseTemplate = dict[str, Any]
_Function = dict[str, Any]  # It has the `name` of a tool, and the `arguments` of a call.
_Schemas = Mapping[str, Mapping[str, Any]]  # It maps a tool's name to the schema of each of its parameters.
# A call reader gets a text and the position after `<tool_call>`. It returns the call and the position after its end.
_CallReader = Callable[[str, int, _Schemas], tuple[_Function, int]]

_MAX_ARGUMENT_DEPTH = 64
_REASONING_OR_CALL = re.compile(r"<think>.*?(?:</think>|\Z)|(?P<call><tool_call>\s*)", re.DOTALL)
_END_OF_CALL = re.compile(r"\s*</tool_call>")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}

# The chat template writes this call, and a format is chosen only if it reads the same call back.
_PROBE_QUESTION = "Where?"
_PROBE_CALL = {"name": "look_up", "arguments": {"city": "Oslo", "country": "Norway"}}
_PROBE_SCHEMA = {
    "name": "look_up",
    "description": "Looks up.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": "string", "description": name} for name in _PROBE_CALL["arguments"]},
    },
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_SCHEMA}]

# Our response templates serve models with different headers, so they take this character for the start of a turn.
_ANCHOR = "\0"
_THINK_FIELDS = {
    "reasoning_content": {"open": "<think>", "close": "</think>", "repeats": True, "join": "\n\n"},
    "content": {"repeats": True, "join": "", "content_args": {"strip": False}},
}
_CHANNEL_FIELDS = {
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
_NAME_AND_ARGUMENTS = {"name": "{name}", "arguments": "{content}"}


def _new_template(text_fields: dict[str, Any], function: object, **call_field: object) -> _ResponseTemplate:
    """Return a response template. `call_field` says how to find a call, and `function` how to build its dict."""
    call_field |= {"repeats": True, "transform": {"type": "function", "function": function}}
    return {"start_anchor": _ANCHOR, "fields": {**text_fields, "tool_calls": call_field}}


_TEXT_ONLY_TEMPLATE = {"start_anchor": _ANCHOR, "fields": _THINK_FIELDS}
_RESPONSE_TEMPLATES = {
    "Hermes and Qwen": _new_template(
        _THINK_FIELDS, "{content}", open="<tool_call>", close="</tool_call>", content="json"
    ),
    "Qwen's XML": _new_template(
        _THINK_FIELDS,
        _NAME_AND_ARGUMENTS,
        open_pattern=r"<tool_call>(?:\s*<function=(?P<name>[^>\n]*)>)?",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    ),
    "GLM": _new_template(
        _THINK_FIELDS,
        _NAME_AND_ARGUMENTS,
        open_pattern=r"<tool_call>\s*(?P<name>[^<\s]*)",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
    ),
    "Llama 3": _new_template(
        _THINK_FIELDS,
        {"name": "{content.name}", "arguments": "{content.parameters}"},
        open_pattern=r'^\s*(?:<\|python_tag\|>|(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"parameters))',
        content="json",
    ),
    "gpt-oss": _new_template(
        _CHANNEL_FIELDS,
        _NAME_AND_ARGUMENTS,
        open_pattern=r"to=(?:functions\.)?(?P<name>[^\s<]+)(?:[^{]*?<\|message\|>)?",
        content="json",
    ),
}


class SampledTurn(NamedTuple):
    """A turn of the policy as text, with the special tokens spelled out.

    Attributes:
        before: The prompt or the observation that the turn follows. It ends with the generation prompt.
        text: The turn's text, with any prefill and without the stop token.
        stop_token: The token that ended the turn. It is empty if a stop string or the length limit did.
    """

    before: str
    text: str
    stop_token: str = ""


class Response(NamedTuple):
    """A turn of the policy as a message.

    Attributes:
        message: The turn, with its `content`, and any `reasoning_content` and `tool_calls`.
        mistake: Why its tool calls cannot be read, if they cannot. The message then holds them as text.
    """

    message: Message
    mistake: str = ""


class ResponseReader:
    """Reads the policy's turns in the format that its chat template writes."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._chat_template = template

    def read(self, sampled: SampledTurn, tools: Sequence[dict]) -> Response:
        """Return a sampled turn as a message. Without `tools`, what looks like a call is text."""
        template = self._response_template or _TEXT_ONLY_TEMPLATE
        if not tools:
            return Response(_parse_as_text(sampled, template))
        try:
            return Response(self._parse_with_calls(sampled, template, tools))
        except KeyError:
            cause = "it has no name."
        except Exception as error:  # Whatever the policy writes, the run goes on.
            cause = str(error.__cause__ or error)
        return Response(_parse_as_text(sampled, template), f"The tool call cannot be read: {cause}")

    def opens_call(self, sampled: SampledTurn) -> bool:
        """Return whether the turn has a tool call, even one that is cut off or cannot be read."""
        assert self._response_template is not None
        try:
            return "region_open" in _call_events(sampled, self._response_template)
        except Exception:  # Only the parser of a call's body raises, so there is a call.
            return True

    def require_calls(self) -> None:
        """Refuse a chat template whose tool calls cannot be read."""
        require(
            self._response_template,
            "tool calls cannot be read in this chat template: it writes none, or in another format than those of "
            f"{', '.join(_RESPONSE_TEMPLATES)}. Give the tokenizer a `response_template`, or set `chat_template` to "
            f"{WITH_TOOLS}.",
        )

    def exported_template(self) -> dict[str, Any] | None:
        """Return a response template with which the tokenizer's own `parse_response` reads what the policy writes."""
        template = self._response_template
        if template is None or template.get("start_anchor") != _ANCHOR:
            return template
        stop_tokens = sorted(spelling(self._tokenizer, token) for token in self._chat_template.stop_ids())
        fields = copy.deepcopy(template["fields"])
        for field in fields.values():
            if stop_tokens and "close" not in field:
                field["close"] = stop_tokens
        fields["content"].pop("content_args", None)  # The parser then strips the text, as `_parse` does for us.
        return {"defaults": {"role": "assistant"}, "start_anchor": self._assistant_header(), "fields": fields}

    def _assistant_header(self) -> str:
        """Return the text with which the chat template opens the assistant's turn."""
        history = Conversation([{"role": "user", "content": _PROBE_QUESTION}])
        prompt = self._chat_template.render(history, to_continue=True)
        after_question = prompt.rpartition(_PROBE_QUESTION)[2]
        before_reasoning = after_question.partition("<think>")[0]
        return before_reasoning.removeprefix(self._chat_template.closing.end_of_turn).strip()

    def _parse_with_calls(self, sampled: SampledTurn, template: _ResponseTemplate, tools: Sequence[dict]) -> Message:
        """Return the turn as a message with its tool calls, and raise if one cannot be read."""
        if self._call_reader is None:
            message = _parse(sampled, template, tools)
            if "tool_calls" in message and _is_call_left_open(sampled, template):
                raise ValueError("it is not closed.")
            _require_strict_json(sampled, template)
            return message
        open_tag = _open_reasoning_tag(sampled)
        text, functions = _split_calls(open_tag + sampled.text, self._call_reader, _schemas_of(tools))
        if not functions:
            return _parse_as_text(sampled, template)
        without_calls = SampledTurn(sampled.before, text.removeprefix(open_tag), sampled.stop_token)
        message = _parse(without_calls, _without_call_field(template), ())
        return message | {"tool_calls": _as_tool_calls(functions)}

    @cached_property
    def _probe(self) -> SampledTurn | None:
        """A turn with one call as the chat template writes it, or None if the template refuses it."""
        history = Conversation([{"role": "user", "content": _PROBE_QUESTION}], _PROBE_TOOLS)
        turn = {"role": "assistant", "content": "", "tool_calls": _as_tool_calls([_PROBE_CALL])}
        try:
            prompt = self._chat_template.render(history, to_continue=True)
            text = self._chat_template.reply(history, prompt, turn).text
        except UsageError:
            return None
        ids = encode(self._tokenizer, text)
        stop_token = ""
        if ids and is_special(self._tokenizer, ids[-1]):
            stop_token = spelling(self._tokenizer, ids[-1])
        return SampledTurn(prompt, text.removesuffix(stop_token), stop_token)

    @cached_property
    def _response_template(self) -> _ResponseTemplate | None:
        """The first response template that reads the probe's call, starting with the tokenizer's own."""
        for template in (getattr(self._tokenizer, "response_template", None), *_RESPONSE_TEMPLATES.values()):
            if template and self._reads_the_probe(template):
                return template
        return None

    def _reads_the_probe(self, template: _ResponseTemplate) -> bool:
        with suppress(Exception):  # The parser of another format may raise anything.
            if self._probe is not None:
                calls = _parse(self._probe, template, _PROBE_TOOLS)["tool_calls"]
                return [call["function"] for call in calls] == [_PROBE_CALL]
        return False

    @cached_property
    def _call_reader(self) -> _CallReader | None:
        """Our own reader for the chat template's calls, if they stand in `<tool_call>` tags."""
        if self._probe is None:
            return None
        for reader in _CALL_READERS.values():
            with suppress(ValueError):
                _, functions = _split_calls(self._probe.text, reader, _schemas_of(_PROBE_TOOLS))
                if functions == [_PROBE_CALL]:
                    return reader
        return None


# Reading with transformers' parser


def _parse(sampled: SampledTurn, template: _ResponseTemplate, tools: Sequence[dict]) -> Message:
    """Return the message that `parse_response` reads from the turn."""
    tools_for_casting: list[Any] = list(tools)
    if template["fields"].get("tool_calls", {}).get("content") == "json":
        tools_for_casting = []  # JSON has types of its own, and transformers 5.17 would cast them again.
    parsed = parse_response(sampled.text, template, prefix=_prefix(sampled, template), tools=tools_for_casting)

    message: Message = {"role": "assistant", "content": str(parsed.get("content") or "").strip()}
    reasoning = next((parsed[key] for key in REASONING if parsed.get(key)), "").strip()
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = parsed.get("tool_calls")
    if calls:
        if not isinstance(calls, list):
            calls = [calls]
        schemas = _schemas_of(tools)
        message["tool_calls"] = _as_tool_calls([_function_of(call.get("function", call), schemas) for call in calls])
    return message


def _parse_as_text(sampled: SampledTurn, template: _ResponseTemplate) -> Message:
    """Return the turn as a message in which any tool calls are text. It never raises."""
    with suppress(Exception):
        message = _parse(sampled, _without_call_field(template), ())
        if message["content"] or "reasoning_content" in message:
            return message
    return {"role": "assistant", "content": sampled.text}


def _prefix(sampled: SampledTurn, template: _ResponseTemplate) -> str:
    """Return the text before the turn, from which the parser learns where the turn starts and what is open."""
    if template.get("start_anchor") != _ANCHOR:
        return sampled.before
    return _ANCHOR + _open_reasoning_tag(sampled)


def _open_reasoning_tag(sampled: SampledTurn) -> str:
    """Return `<think>` if the generation prompt has opened a block of reasoning, and otherwise an empty text."""
    if opens_reasoning(sampled.before):
        return "<think>"
    return ""


def _without_call_field(template: _ResponseTemplate) -> _ResponseTemplate:
    return template | {"fields": {name: field for name, field in template["fields"].items() if name != "tool_calls"}}


def _as_tool_calls(functions: list[_Function]) -> list[dict]:
    return [{"type": "function", "function": function} for function in functions]


def _require_strict_json(sampled: SampledTurn, template: _ResponseTemplate) -> None:
    """Raise for a call in JSON of which `parse_response` would drop a part: a repeated key, or an unknown one."""
    field = template["fields"].get("tool_calls", {})
    if field.get("content") != "json" or field.get("content_args"):
        return
    text_field = field | {"content": "text", "repeats": True, "transform": "{content}", "transform_each": False}
    text_template = template | {"fields": template["fields"] | {"tool_calls": text_field}}
    parsed = parse_response(sampled.text, text_template, prefix=_prefix(sampled, template))
    is_name_in_json = "{content.name}" in str(field.get("transform"))
    for body in parsed.get("tool_calls", ()):
        call, _ = decode_json(body)  # It raises for a repeated key.
        if is_name_in_json:
            _function_of(call, {})  # It raises for an unknown key.


def _is_call_left_open(sampled: SampledTurn, template: _ResponseTemplate) -> bool:
    """Return whether a call lacks its end. `parse_response` closes whatever is open, and would accept half a call."""
    field = template["fields"]["tool_calls"]
    if "close" not in field and "close_pattern" not in field:
        return False
    events = _call_events(sampled, template)
    return events.count("region_open") > events.count("region_close")


def _call_events(sampled: SampledTurn, template: _ResponseTemplate) -> list[str]:
    """Return the types of the events that transformers' streaming parser reports for the turn's tool calls."""
    parser = ResponseParser(template, prefix=_prefix(sampled, template))
    events = [*parser.initial_events, *parser.feed(f"{sampled.text}{sampled.stop_token}\0")]
    return [event["type"] for event in events if event["field"] == "tool_calls"]


# Reading calls in <tool_call> tags


def _split_calls(text: str, read_call: _CallReader, schemas: _Schemas) -> tuple[str, list[_Function]]:
    """Return a turn's text without its `<tool_call>` blocks, and their calls. A block inside reasoning is no call."""
    kept_text = ""
    functions = []
    position = 0
    while block := _REASONING_OR_CALL.search(text, position):
        if block["call"]:
            kept_text += text[position : block.start()]
            function, position = read_call(text, block.end(), schemas)
            functions.append(function)
        else:
            kept_text += text[position : block.end()]
            position = block.end()
    return kept_text + text[position:], functions


def _read_json_call(text: str, start: int, schemas: _Schemas) -> tuple[_Function, int]:
    """Read a call that is written as a JSON object."""
    call, end = decode_json(text, start)
    function = _function_of(call, schemas)
    closing = _END_OF_CALL.match(text, end)
    if closing is None:
        raise ValueError("it is not closed. </tool_call> must follow its JSON object.")
    return function, closing.end()


@dataclass(frozen=True)
class _TaggedCallReader:
    """Reads a call that has each argument between tags, without quotes. The attributes are regular expressions.

    A value ends at the first closing tag after which the call can go on, so it may hold that tag elsewhere.

    Attributes:
        name: The start of the call, with the tool's name as its group.
        key: The start of an argument, with the argument's name as its group.
        end_of_value: The end of an argument.
        end_of_call: The end of the call.
        next_call: The end of one call and the start of the next, which no value may hold.
    """

    name: str
    key: str
    end_of_value: str
    end_of_call: str
    next_call: str

    def __call__(self, text: str, start: int, schemas: _Schemas) -> tuple[_Function, int]:
        opening = re.compile(self.name).match(text, start)
        if opening is None:
            raise ValueError("it has no name.")
        name = opening[1]
        arguments, position = self._read_arguments(text, opening.end())
        self._require_no_argument_in_a_value(arguments, schemas.get(name, {}))
        closing = re.compile(rf"\s*{self.end_of_call}").match(text, position)
        if closing is None:
            raise ValueError(f"it is not closed after its arguments, near {text[position : position + 40]!r}.")
        return _typed_function(name, arguments, schemas, are_strings_quoted=False), closing.end()

    def _read_arguments(self, text: str, position: int) -> tuple[dict[str, str], int]:
        """Return the arguments that start at this position, and the position after the last one."""
        start_of_argument = re.compile(rf"\s*{self.key}")
        end_of_argument = re.compile(self.end_of_value)
        arguments: dict[str, str] = {}
        while opening := start_of_argument.match(text, position):
            key = opening[1]
            closing = end_of_argument.search(text, opening.end())
            if closing is None or re.search(self.next_call, text[opening.end() : closing.start()]):
                raise ValueError(f"the argument {key!r} is not closed.")
            if key in arguments:
                raise ValueError(f"it gives the argument {key!r} twice.")
            arguments[key] = text[opening.end() : closing.start()]
            position = closing.end()
        return arguments, position

    def _require_no_argument_in_a_value(self, arguments: Mapping[str, str], parameters: Mapping[str, Any]) -> None:
        """Raise for a value whose closing tag is missing, so that it runs on through the next argument."""
        for key, value in arguments.items():
            for inner_key in re.finditer(self.key, value):
                starts_a_line = value[: inner_key.start()].endswith("\n")
                names_a_missing_argument = inner_key[1] in parameters and inner_key[1] not in arguments
                if starts_a_line or names_a_missing_argument:
                    raise ValueError(f"the argument {key!r} is not closed.")


_CALL_READERS: dict[str, _CallReader] = {
    "Hermes and Qwen": _read_json_call,
    "Qwen's XML": _TaggedCallReader(
        name=r"<function=([^>\n]+)>",
        key=r"<parameter=([^>\n]+)>\n?",
        end_of_value=r"\n?</parameter>(?=\s*(?:<parameter=|</function>))",
        end_of_call=r"</function>\s*</tool_call>",
        next_call=r"</function>\s*(?:</tool_call>\s*<tool_call>\s*)?<function=",
    ),
    "GLM": _TaggedCallReader(
        name=r"([^<\s]+)",
        key=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
        end_of_value=r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
        end_of_call=r"</tool_call>",
        next_call=r"</tool_call>\s*<tool_call>",
    ),
}


# Giving arguments the types that their tool declares


def _schemas_of(tools: Sequence[dict]) -> _Schemas:
    schemas = {}
    for tool in tools:
        function = tool["function"]
        parameters = function.get("parameters") or {}
        schemas[function["name"]] = parameters.get("properties") or {}
    return schemas


def _function_of(call: object, schemas: _Schemas) -> _Function:
    """Return the name and the typed arguments of a call that was written as an object."""
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
        raise ValueError("it has no name.")
    other_keys = [key for key in call if key not in ("name", "type", "id")]
    if other_keys not in ([], ["arguments"], ["parameters"]):
        raise ValueError(f'beside "name", it takes "arguments" alone, not {", ".join(map(json.dumps, other_keys))}.')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object with their names as keys.")
    return _typed_function(call["name"], arguments, schemas, are_strings_quoted=True)


def _typed_function(
    name: str, arguments: Mapping[str, Any], schemas: _Schemas, *, are_strings_quoted: bool
) -> _Function:
    """Return the call, with each text that spells a value of its parameter's type converted to that value.

    Where the format quotes strings, a text stays text for any parameter that accepts a string.
    """
    typed = dict(arguments)
    for key, value in arguments.items():
        types = _json_types_of(schemas.get(name, {}).get(key))
        is_meant_as_string = are_strings_quoted and "string" in types
        if isinstance(value, str) and not is_meant_as_string:
            typed[key] = _converted(value, types)
    if depth_of(typed) > _MAX_ARGUMENT_DEPTH:
        raise ValueError(f"its arguments are nested over {_MAX_ARGUMENT_DEPTH} levels deep.")
    return {"name": name, "arguments": typed}


def _json_types_of(schema: object) -> set[str]:
    """Return the names of the JSON types that a parameter's schema allows."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type", [])
    if isinstance(declared, str):
        declared = [declared]
    types = set(declared)
    for choice in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        types |= _json_types_of(choice)
    if schema.get("nullable"):
        types.add("null")
    return types


def _converted(text: str, types: set[str]) -> object:
    """Return the value that a text spells if that has one of these JSON types, and otherwise the text."""
    literal = text
    if "string" not in types:
        literal = text.strip()
    literal = _PYTHON_CONSTANTS.get(literal, literal)
    try:
        value, end = decode_json(literal)
    except (ValueError, RecursionError):
        return text
    if end < len(literal) or (isinstance(value, float) and not math.isfinite(value)):
        return text
    json_type = _JSON_TYPES.get(type(value))
    if json_type in types or (json_type == "integer" and "number" in types):
        return value
    is_integral_float = json_type == "number" and value.is_integer()
    if is_integral_float and "integer" in types and "string" not in types:
        return int(value)
    return text
