"""A dialogue with a tool call, and a tokenizer and a reader for it."""

from lit_rlhf.data.examples import ExampleReader
from tests.reading.common import turns
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
TOKENIZER.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
SCHEMA = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "add", "arguments": {"a": 1}}
WRITTEN = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
CALLS = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]}
EPISODE = [*turns("q"), CALLS, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}]


def reader(**options):
    """Return a reader with our chat template for tools, and the list that gets its summaries."""
    said = []
    return ExampleReader(TOKENIZER, **{"chat_template": "chatml_tools", "report": said.append, **options}), said


def trained(ids, mask):
    """Return the text of the tokens that the mask trains."""
    return TOKENIZER.decode([token for token, flag in zip(ids, mask, strict=True) if flag])
