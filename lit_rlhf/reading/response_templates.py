"""Response templates for transformers' `parse_response`, for the tokenizers that bring none."""

from typing import Any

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
