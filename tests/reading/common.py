"""Short ways to write a file and read it back as prompts."""

import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lit_rlhf.data.prompts import PromptDataModule
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=[*HealthCheck])


def opened(prompts=None, *, tokenizer=TOKENIZER, room=None, **options):
    data = PromptDataModule(prompts, **options)
    data.open(tokenizer, room=room)
    return data


def read(prompts, **options):
    return opened(prompts, **options).held_out("predict")


def dropped(summary):
    """The number of rows that a source's line in the log counts as dropped."""
    return sum(int(count) for count in re.findall(r"; (\d+) [^;(]*dropped", summary))


def contents(prompts):
    return [prompt.content for prompt in prompts]


def answered(prompts):
    return [(prompt.content, prompt.columns.get("ground_truth")) for prompt in prompts]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def turns(*texts):
    """A dialogue that the user opens."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def real(name):
    folder = os.environ.get("LIT_RLHF_TEST_DATA")
    if not folder:
        pytest.skip("LIT_RLHF_TEST_DATA does not name a folder of real data")
    return Path(folder, name)
