"""The chat templates in TRL's wheel, a tokenizer for each, and short ways to write a message."""

import re
import string
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from lit_rlhf.chat.template import template_text
from tests.tiny import make_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES["chatml_tools"] = template_text("chatml_tools")
SPECIAL = re.compile(r"<[|｜][^<>'\"{}~ ]+>|<\w+\|>|</?(?:\w+_of_\w+|assistant)>|\[/?[A-Z_]{4,}\]")
# docs/data.md names these templates. TRL's own rewrite of a template ends in `_training`.
WITHOUT_A_PLACE_FOR_CALLS = re.compile(
    r"(cohere2?|deepseek_r1_distill(_v2)?|deepseekv3_v3|gemma3?|idefics[23]|lfm2(_v3)?|llama3(_1_v2)?|llava_next"
    r"|mistral(_v[23])?|olmo3_think\w*|phi\w+|qwen2(_5_vl|_base)?|smol\w+)"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@cache
def tokenizer_for(name):
    """Return a tokenizer of single characters that has this chat template, and the template's special tokens."""
    tokenizer = make_tokenizer(string.printable + "｜")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(TEMPLATES[name]))), special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer
