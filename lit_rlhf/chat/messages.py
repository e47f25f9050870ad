"""One message, as OpenAI, Anthropic, ShareGPT, TRL or LLaMA-Factory write it, to the turns of a `Conversation`."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.rows import is_response_item, listing
from lit_rlhf.types import Message

_CALLERS = ("function_call", "tool_call")  # roles whose text is a call
ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}
REASONING = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = ("arguments", "args", "parameters", "input")
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "masked")
_READ_OF_PARTS = {"type", "text", "value", "thought", "content", "tool_use_id", *REASONING}
_UNTYPED_PART_KEYS = {"text", "thought", "cache_control", "image", "image_url", "video", "audio", *_WEIGHTS}
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)
_OPENING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def parse_message(message: object, ignore: Collection[str] = ()) -> list[Message]:
    """One turn, but for a user's message that holds the results of tools. Errors continue "message 3 ..."."""
    if not isinstance(message, Mapping):
        raise UsageError(f"is {str(message)[:40]!r}, not an object with `role` and `content`.")
    message = _from_response_item(message)
    speaker, said = ("role", "content") if "role" in message else ("from", "value")
    name, content = str(message.get(speaker)).strip().lower(), message.get(said)
    if ignore and isinstance(content, str) and ROLES.get(name) == "assistant" and "reasoning" in ignore:
        content = re.sub(r"(?s)\A\s*<think>.*?</think>\s*", "", content)
    if ROLES.get(name) == "tool" and isinstance(content, str) and (found := _wrapped_results(content)):
        return [turn for result in found for turn in parse_message({**message, said: result}, ignore)]
    if len(message) == 2 and type(content) is str and name in ROLES and name not in _CALLERS:
        return [{"role": ROLES[name], "content": content}]
    fields = {key: value for key, value in message.items() if _is_given(value) and key not in (speaker, said)}
    if content is None and isinstance(fields.get("refusal"), str):
        content = fields.pop("refusal")
    if speaker not in message or (
        content is None and not any(map(fields.get, ("tool_calls", "function_call", *REASONING)))
    ):
        given = listing(key for key in message if message[key] is not None)
        raise UsageError(f"needs `role` and `content`, or `from` and `value`; it has only {given}.")
    require(name in ROLES, f"has the role {message[speaker]!r}; use system, user, assistant or tool.")
    thoughts = [
        *filter(None, dict.fromkeys([fields.pop(key) for key in REASONING if isinstance(fields.get(key), str)]))
    ]
    is_result_object = ROLES[name] == "tool" and not isinstance(content, str | None) and not _are_parts(content)
    if is_result_object or (name not in _CALLERS and is_data(content)):
        content = as_json(content)
    calls = [*_calls(fields.pop("tool_calls", ())), *_calls(fields.pop("function_call", ()))]
    texts, results = list[str](), list[Message]()
    parts = _parts(content, is_call=name in _CALLERS)
    for kind, part in parts:
        others = {key: value for key, value in part.items() if key not in _READ_OF_PARTS and key not in ignore}
        if kind in ("text", "input_text", "output_text", *REASONING):
            (thoughts if kind in REASONING or part.get("thought") else texts).append(_text(part))
            is_alike = all(other.get(key) == part[key] for key in others if key in _WEIGHTS for _, other in parts)
            require(is_alike, "has parts of different weights. A turn is trained whole or not at all: split it.")
            fields |= {key: value for key, value in others.items() if value or key in _WEIGHTS}
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _calls(part.get("value", part))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results += parse_message(result | {key: value for key, value in others.items() if value}, ignore)
        else:
            require(
                kind in ignore,
                f"holds a part of type {kind!r}, which is not text. To leave it out, add it to `ignore`.",
            )
    for key in _WEIGHTS[1:]:
        if key in fields and key not in ignore and (key in _WEIGHTS[:3] or fields[key] in (0, 1)):
            fields["weight"] = not fields.pop(key) if key == "masked" else fields.pop(key)
    turn = {"role": ROLES[name], "content": "".join(texts), **{k: v for k, v in fields.items() if k not in ignore}}
    if "weight" in turn:
        turn["weight"] = _weight(turn["weight"])
    if "".join(thoughts).strip() and not any(key in ignore for key in REASONING):
        turn["reasoning_content"] = "\n".join(thoughts)
    if calls and "tool_calls" not in ignore:
        turn["tool_calls"] = calls
    return results if results and not texts else [*results, turn]


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value or is_response_item(value))


def _from_response_item(item: Mapping) -> Mapping:
    if not is_response_item(item):
        return item
    if item["type"] == "function_call":
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if item["type"] == "function_call_output":
        return {"role": "tool", "content": item.get("output") or "", "tool_call_id": item.get("call_id")}
    parts = item.get("content") or item.get("summary") or ()
    return {"role": "assistant", "content": "", "reasoning_content": "\n".join(map(_text, parts))}


def _is_given(value: object) -> bool:
    """Logs of API calls carry many fields that are null or empty."""
    return value is not None and not (isinstance(value, str | list | dict) and not value)


def is_data(content: object) -> bool:
    """Return whether these objects are data, such as extracted entities, as opposed to the parts of a message."""
    objects: Any = content if isinstance(content, list | tuple) else [content]
    if not objects or not all(isinstance(each, Mapping) for each in objects):
        return False
    is_untyped = all(each.get("type") is None for each in objects)
    keys = {key for each in objects for key, value in each.items() if value is not None}
    return is_untyped and not keys <= _UNTYPED_PART_KEYS


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _wrapped_results(content: str) -> list[str]:
    """Hermes's data has the tags that a template would add again."""
    pieces = _WRAPPED_RESULT.split(content) if content.rstrip().endswith("</tool_response>") else [content]
    return [] if any(pieces[::2]) else pieces[1::2]


def _parts(content: object, *, is_call: bool) -> list[tuple[object, Mapping]]:
    if is_call:  # LLaMA-Factory lets reasoning stand before the JSON
        thought = _OPENING_THOUGHT.match(content) if isinstance(content, str) else None
        call = thought.string[thought.end() :] if thought else content
        return [
            *[("reasoning", {"text": each[1].strip()}) for each in [thought] if each],
            ("tool_call", {"value": call}),
        ]
    if content is None or isinstance(content, str | int | float):
        return [] if content is None else [("text", {"text": str(content)})]
    parts: Any = [content] if isinstance(content, Mapping) else content
    is_parts = isinstance(parts, list | tuple) and all(isinstance(part, Mapping) for part in parts)
    require(is_parts, "holds something other than text.")
    return [(part.get("type") or "text", {k: v for k, v in part.items() if v is not None}) for part in parts]


def _are_parts(content: object) -> bool:
    kinds = ("text", "input_text", "output_text", "image", "image_url")
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)
    )


def _text(part: Mapping) -> str:
    text = next((part[key] for key in ("text", "value", *REASONING) if key in part), None)
    require(isinstance(text, str), "holds something other than text.")
    return str(text)


def _weight(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(f"has the `weight` {value!r}; use 0 for a turn that is not trained, or else 1.") from None


def _calls(given: object) -> list[dict]:
    calls = []
    for call in _listed(given, "has a tool call that"):
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UsageError(f"has a tool call without a `name`: {str(call)[:60]}.")
        others = [
            key for key, value in function.items() if value and key not in (*_ARGUMENTS, "name", "id", "type", "index")
        ]
        arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key)), {})
        require(arguments or not others, f"has a tool call with {listing(others)}, and no `arguments`.")
        arguments = _parsed(arguments, f"calls {function['name']!r} with `arguments` that")
        require(isinstance(arguments, Mapping), f"calls {function['name']!r} with `arguments` that are no object.")
        named = {"id": call["id"]} if call.get("id") else {}
        calls.append({**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def as_calls(value: object) -> list[dict]:
    """The calls in a column that is a list of them, perhaps as JSON text. Empty if it is anything else."""
    with suppress(UsageError):
        calls = _parsed(value, "")
        if isinstance(calls, list) and all(isinstance(call, Mapping) and "arguments" in call for call in calls):
            return _calls(calls)
    return []


def parse_tools(given: object) -> list[dict] | None:
    """The schemas in a `tools` column. None if it holds something else, which is then a column like any other."""
    try:
        tools = [_parsed(tool, "") for tool in _listed(given, "")]
    except UsageError:
        return None
    functions = [tool.get("function") or tool if isinstance(tool, Mapping) else {} for tool in tools]
    if not all(isinstance(function, Mapping) and "name" in function for function in functions):
        return None
    renamed = [{"parameters" if k == "input_schema" else k: v for k, v in f.items() if k != "type"} for f in functions]
    return [{"type": "function", "function": function} for function in renamed]


def restore_integers(turns: list[Message], tools: list[dict]) -> None:
    """Make whole numbers of the arguments that a tool declares so. Arrow stores 3 as 3.0 if another row has 0.5."""
    for function in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
        schema: Mapping = next((tool["function"] for tool in tools if tool["function"]["name"] == function["name"]), {})
        for name, value in function["arguments"].items():
            if isinstance(value, float) and value.is_integer() and _declared_type(schema, name) == "integer":
                function["arguments"] = {**function["arguments"], name: int(value)}


def _declared_type(schema: Mapping, parameter: str) -> object:
    with suppress(LookupError, TypeError):
        return schema["parameters"]["properties"][parameter]["type"]
    return None


def _listed(given: object, subject: str) -> list:
    given = _parsed(given, subject) if not isinstance(given, str) or given.strip() else None
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _parsed(value: object, subject: str) -> Any:
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise UsageError(f"{subject} cannot be read as JSON: {value[:60]!r}.") from None
