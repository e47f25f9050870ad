"""Reads tool calls strictly, so that a tool gets the arguments that the policy wrote or does not run.

transformers' parsers skip what they cannot match, and end a call at the first closing tag, even inside an argument.
Every function here raises a `ValueError` whose message is for the policy.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lit_rlhf.reading.jsonfile import decode_json, depth_of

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
