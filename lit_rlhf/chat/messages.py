"""Reads one message, as OpenAI, Anthropic, ShareGPT, TRL or LLaMA-Factory write it, as turns of a `Conversation`.

The errors about a message leave out their subject. The caller supplies it, as in "message 3 has the role ...".
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.rows import is_response_item, listing
from lit_rlhf.types import Message

_CALL_ROLES = ("function_call", "tool_call")  # The content of a message with such a role is a tool call.
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
REASONING = ("reasoning_content", "reasoning", "thinking")  # Reasoning goes by these names.

_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input")
_CALL_KEYS = (*_ARGUMENT_KEYS, "name", "id", "type", "index")
_WEIGHT_SYNONYMS = ("loss_weight", "loss_scale")
_WEIGHT_FLAGS = ("loss", "loss_mask", "train", "training", "masked")  # These are weights only if they are 0 or 1.
_WEIGHT_KEYS = ("weight", *_WEIGHT_SYNONYMS, *_WEIGHT_FLAGS)

_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_CALL_PART_TYPES = ("tool_call", "tool_use", "function_call")
_RESULT_PART_TYPES = (*_TEXT_PART_TYPES, "image", "image_url")  # A tool's result may consist of these.
_PART_CONTENT_KEYS = {"type", "text", "value", "thought", "content", "tool_use_id", *REASONING}
_UNTYPED_PART_KEYS = {"text", "thought", "cache_control", "image", "image_url", "video", "audio", *_WEIGHT_KEYS}

_TAGGED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)

_Part = tuple[object, Mapping]  # It holds the type of a part of a message's content, and the part.


def parse_message(message: object, ignore: Collection[str] = ()) -> list[Message]:
    """Return a message as turns. There is one, unless the message holds tool results, which each become a turn.

    `ignore` names the fields and the types of parts to leave out.
    """
    if not isinstance(message, Mapping):
        raise UsageError(f"is {str(message)[:40]!r}, not an object with `role` and `content`.")
    if is_response_item(message):
        message = _from_response_item(message)
    role_key = "role"
    content_key = "content"
    if "role" not in message:  # ShareGPT has other names for them.
        role_key = "from"
        content_key = "value"
    speaker = str(message.get(role_key)).strip().lower()
    role = ROLES.get(speaker)
    content = message.get(content_key)

    if role == "assistant" and isinstance(content, str) and "reasoning" in ignore:
        content = re.sub(r"(?s)\A\s*<think>.*?</think>\s*", "", content)
    if role == "tool" and isinstance(content, str):
        turns = []
        for result in _tagged_results(content):
            turns += parse_message({**message, content_key: result}, ignore)
        if turns:
            return turns
    if role and len(message) == 2 and type(content) is str and speaker not in _CALL_ROLES:
        return [{"role": role, "content": content}]  # Nearly all messages take this shortcut.

    fields = {key: value for key, value in message.items() if _is_given(value) and key not in (role_key, content_key)}
    if content is None and isinstance(fields.get("refusal"), str):
        content = fields.pop("refusal")
    is_empty = content is None and not any(map(fields.get, ("tool_calls", "function_call", *REASONING)))
    if role_key not in message or is_empty:
        given_keys = listing(key for key in message if message[key] is not None)
        raise UsageError(f"needs `role` and `content`, or `from` and `value`; it has only {given_keys}.")
    if role is None:
        raise UsageError(f"has the role {message[role_key]!r}; use system, user, assistant or tool.")
    builder = _TurnBuilder(role, fields, ignore)
    builder.add_parts(_parts_of(content, speaker))
    return builder.turns()


def is_message(value: object) -> bool:
    """Return whether this is a message in any of the forms that `parse_message` reads."""
    return isinstance(value, Mapping) and ("role" in value or "from" in value or is_response_item(value))


class _TurnBuilder:
    """Collects the text, reasoning, tool calls and tool results of one message.

    Args:
        role: The message's role.
        fields: The message's fields other than its role and content. The builder changes this dict.
        ignore: The fields and the types of parts to leave out.
    """

    def __init__(self, role: str, fields: dict[str, Any], ignore: Collection[str]) -> None:
        self._role = role
        self._fields = fields
        self._ignore = ignore
        self._texts: list[str] = []
        self._results: list[Message] = []
        self._reasoning: list[str] = []
        for key in REASONING:
            if isinstance(fields.get(key), str):
                reasoning = fields.pop(key)
                if reasoning not in self._reasoning:  # A message may give the same text under several names.
                    self._reasoning.append(reasoning)
        self._calls = _parse_calls(fields.pop("tool_calls", ())) + _parse_calls(fields.pop("function_call", ()))

    def add_parts(self, parts: list[_Part]) -> None:
        """Add the parts of the message's content."""
        for part_type, part in parts:
            if part_type in _TEXT_PART_TYPES or part_type in REASONING:
                if part_type in REASONING or part.get("thought"):
                    self._reasoning.append(_text_of_part(part))
                else:
                    self._texts.append(_text_of_part(part))
                self._adopt_fields_of(part, parts)
            elif part_type in _CALL_PART_TYPES:
                self._calls += _parse_calls(part.get("value", part))
            elif part_type == "tool_result":
                result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
                result |= {key: value for key, value in self._extra_fields(part).items() if value}
                self._results += parse_message(result, self._ignore)
            elif part_type not in self._ignore:
                raise UsageError(
                    f"holds a part of type {part_type!r}, which is not text. To leave it out, add it to `ignore`."
                )

    def turns(self) -> list[Message]:
        """Return a turn for each tool result, followed by the message's own turn unless it only held results."""
        self._rename_weights()
        turn: Message = {"role": self._role, "content": "".join(self._texts)}
        turn |= {key: value for key, value in self._fields.items() if key not in self._ignore}
        if "weight" in turn:
            turn["weight"] = _parse_weight(turn["weight"])
        if "".join(self._reasoning).strip() and not any(key in self._ignore for key in REASONING):
            turn["reasoning_content"] = "\n".join(self._reasoning)
        if self._calls and "tool_calls" not in self._ignore:
            turn["tool_calls"] = self._calls
        if self._results and not self._texts:
            return self._results
        return [*self._results, turn]

    def _extra_fields(self, part: Mapping) -> dict[str, Any]:
        return {key: value for key, value in part.items() if key not in _PART_CONTENT_KEYS and key not in self._ignore}

    def _adopt_fields_of(self, part: Mapping, all_parts: list[_Part]) -> None:
        """Give the turn the further fields of one of its parts. All parts must agree on a weight."""
        for key, value in self._extra_fields(part).items():
            if key in _WEIGHT_KEYS:
                require(
                    all(other.get(key) == value for _, other in all_parts),
                    "has parts of different weights. A turn is trained whole or not at all: split it.",
                )
            if key in _WEIGHT_KEYS or value:
                self._fields[key] = value

    def _rename_weights(self) -> None:
        """Store the turn's weight under `weight`, whichever name the data set gives it."""
        for key in (*_WEIGHT_SYNONYMS, *_WEIGHT_FLAGS):
            if key not in self._fields or key in self._ignore:
                continue
            if key in _WEIGHT_FLAGS and self._fields[key] not in (0, 1):
                continue
            weight = self._fields.pop(key)
            if key == "masked":
                weight = not weight
            self._fields["weight"] = weight


def _from_response_item(item: Mapping) -> Message:
    """Return a call, a result or reasoning from OpenAI's Responses API as a message with a role."""
    if item["type"] == "function_call":
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if item["type"] == "function_call_output":
        return {"role": "tool", "content": item.get("output") or "", "tool_call_id": item.get("call_id")}
    parts = item.get("content") or item.get("summary") or ()
    return {"role": "assistant", "content": "", "reasoning_content": "\n".join(map(_text_of_part, parts))}


def _is_given(value: object) -> bool:
    """Return whether a field has a value. Logs of API calls carry many fields that are null or empty."""
    if isinstance(value, str | list | dict):
        return bool(value)
    return value is not None


def _tagged_results(content: str) -> list[str]:
    """Return the results in a text that consists only of `<tool_response>` blocks, and otherwise an empty list.

    Hermes's data has these tags, which a chat template would add again.
    """
    if not content.rstrip().endswith("</tool_response>"):
        return []
    pieces = _TAGGED_RESULT.split(content)
    has_text_outside_tags = any(pieces[::2])
    if has_text_outside_tags:
        return []
    return pieces[1::2]


def _parts_of(content: object, speaker: str) -> list[_Part]:
    """Return a message's content as a list of parts. `speaker` is the role as the data set names it."""
    if speaker in _CALL_ROLES:
        return _parts_of_call(content)
    if content is None:
        return []
    is_structured_result = ROLES[speaker] == "tool" and not isinstance(content, str) and not _are_result_parts(content)
    if is_structured_result or _is_data(content):
        content = as_json(content)
    if isinstance(content, str | int | float):
        return [("text", {"text": str(content)})]
    if isinstance(content, Mapping):
        content = [content]
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise UsageError("holds something other than text.")
    parts: list[_Part] = []
    for part in content:
        given_fields = {key: value for key, value in part.items() if value is not None}
        parts.append((part.get("type") or "text", given_fields))
    return parts


def _parts_of_call(content: object) -> list[_Part]:
    """Return the parts of a message that is a tool call. LLaMA-Factory lets reasoning stand before the call's JSON."""
    if isinstance(content, str):
        reasoning = _LEADING_REASONING.match(content)
        if reasoning:
            call = content[reasoning.end() :]
            return [("reasoning", {"text": reasoning[1].strip()}), ("tool_call", {"value": call})]
    return [("tool_call", {"value": content})]


def _are_result_parts(content: object) -> bool:
    """Return whether a tool's result is a list of text and image parts, as opposed to structured data."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in _RESULT_PART_TYPES for part in content)


def _is_data(content: object) -> bool:
    """Return whether the content is data, such as extracted entities, as opposed to the parts of a message."""
    objects: Any = content
    if not isinstance(content, list | tuple):
        objects = [content]
    if not all(isinstance(item, Mapping) and item.get("type") is None for item in objects):
        return False
    given_keys = set()
    for item in objects:
        given_keys |= {key for key, value in item.items() if value is not None}
    return not given_keys <= _UNTYPED_PART_KEYS


def as_json(value: object) -> str:
    """Return a value as JSON for a model to read. Anything that JSON lacks is written as its `str`."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _text_of_part(part: Mapping) -> str:
    text = next((part[key] for key in ("text", "value", *REASONING) if key in part), None)
    require(isinstance(text, str), "holds something other than text.")
    return str(text)


def _parse_weight(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(f"has the `weight` {value!r}; use 0 for a turn that is not trained, or else 1.") from None


def as_calls(value: object) -> list[dict]:
    """Return the tool calls in a column that is a list of them, perhaps as JSON text, and otherwise an empty list."""
    with suppress(UsageError):
        calls = _decoded(value)
        if isinstance(calls, list) and all(isinstance(call, Mapping) and "arguments" in call for call in calls):
            return _parse_calls(calls)
    return []


def _parse_calls(calls: object) -> list[dict]:
    """Return one tool call or several, perhaps given as JSON text, as a list in OpenAI's form."""
    return [_parse_call(call) for call in _as_list(calls, subject="has a tool call that")]


def _parse_call(call: Any) -> dict:
    function = _function_of(call)
    if not isinstance(function.get("name"), str):
        raise UsageError(f"has a tool call without a `name`: {str(call)[:60]}.")
    name = function["name"]
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    unknown_keys = [key for key, value in function.items() if value and key not in _CALL_KEYS]
    if unknown_keys and not arguments:
        raise UsageError(f"has a tool call with {listing(unknown_keys)}, and no `arguments`.")
    arguments = _decoded(arguments, subject=f"calls {name!r} with `arguments` that")
    require(isinstance(arguments, Mapping), f"calls {name!r} with `arguments` that are no object.")
    parsed = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call.get("id"):
        return {"id": call["id"], **parsed}
    return parsed


def _function_of(entry: object) -> Mapping:
    """Return the fields of a call or a tool's schema, which may be nested under `function`. Other values have none."""
    if not isinstance(entry, Mapping):
        return {}
    function = entry.get("function") or entry
    if not isinstance(function, Mapping):
        return {}
    return function


def parse_tools(given: object) -> list[dict] | None:
    """Return the schemas in a `tools` column, or None if it holds something else and is a column like any other."""
    try:
        functions = [_function_of(_decoded(tool)) for tool in _as_list(given)]
    except UsageError:
        return None
    if not all("name" in function for function in functions):
        return None
    return [{"type": "function", "function": _in_openai_form(function)} for function in functions]


def _in_openai_form(schema: Mapping) -> dict:
    """Return a tool's schema without its `type`, and with Anthropic's `input_schema` renamed to `parameters`."""
    renamed = {}
    for key, value in schema.items():
        if key == "input_schema":
            renamed["parameters"] = value
        elif key != "type":
            renamed[key] = value
    return renamed


def restore_integers(turns: list[Message], tools: list[dict]) -> None:
    """Convert the arguments that a tool declares as integers back to `int`, in place.

    Arrow stores 3 as 3.0 if another row has 0.5 in the same place.
    """
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            function = call["function"]
            for name, value in function["arguments"].items():
                is_integral = isinstance(value, float) and value.is_integer()
                if is_integral and _declared_type(tools, function["name"], name) == "integer":
                    function["arguments"] = {**function["arguments"], name: int(value)}


def _declared_type(tools: list[dict], tool_name: str, parameter: str) -> object:
    """Return the JSON type that a tool's schema gives a parameter, or None."""
    schema: Mapping = next((tool["function"] for tool in tools if tool["function"]["name"] == tool_name), {})
    with suppress(LookupError, TypeError):
        return schema["parameters"]["properties"][parameter]["type"]
    return None


def _as_list(value: object, subject: str = "") -> list:
    """Return a list, a single item or nothing, any of which may be JSON text, as a list."""
    if isinstance(value, str) and not value.strip():
        return []
    value = _decoded(value, subject)
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _decoded(value: object, subject: str = "") -> Any:
    """Return the value of JSON text, an array as a list, and anything else as it is. `subject` starts the error."""
    if isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise UsageError(f"{subject} cannot be read as JSON: {value[:60]!r}.") from None
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
