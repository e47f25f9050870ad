"""One tool, and a call to it in each format that chat templates use."""

from functools import cache

from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.escaping import as_written
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.chat.turns import TurnFormat
from lit_rlhf.environments.tools import Tool
from tests.chat.common import tokenizer_for
from tests.reading.common import turns

FORMATS = {"Hermes": "qwen3", "XML": "qwen3_5_nothink", "GLM": "glm4moe", "Llama": "llama3_1", "gpt-oss": "gptoss"}


def write(text: str, count: int = 1, ratio: float = 0.5, loud: bool = False, more: dict | None = None) -> str:
    """Writes."""


TOOL = Tool.of(write, write)


@cache
def format_of(name):
    tokenizer = tokenizer_for(FORMATS[name])
    template, history = ChatTemplate(tokenizer), Conversation(turns("Go."), [TOOL.schema])
    return template, history, template.render(history, to_continue=True), TurnFormat(tokenizer, template)


def written(name, arguments):
    """Return the call as the chat template writes it, without its stop token."""
    template, history, prompt, turn_format = format_of(name)
    function = {"name": "write", "arguments": arguments}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    text = as_written(template.reply(history, prompt, turn).text)
    stops = [turn_format.tokenizer.decode([token]) for token in turn_format.stop_ids]
    return text.removesuffix(next(stop for stop in stops if text.endswith(stop)))
