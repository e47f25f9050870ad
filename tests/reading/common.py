"""Short ways to write a file and read it back as prompts."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from lit_rlhf import ExperienceDataModule
from tests.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=[*HealthCheck])


class Bytes:
    """A user's own tokenizer, which counts its calls."""

    eos_token_id = 0
    calls = 0

    def encode(self, text):
        self.calls += 1
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def opened(prompts=None, *, tokenizer=TOKENIZER, room=None, **options):
    """Return a data module that has read these prompts."""
    data = ExperienceDataModule(prompts, **options)
    data.open(tokenizer, room=room)
    return data


def read(prompts, **options):
    """Return all the prompts, in the order of the data."""
    return opened(prompts, **options).held_out("predict")


def dropped(summary):
    """Return the number of rows that a source's line in the log counts as dropped."""
    return sum(int(count) for count in re.findall(r"; (\d+) [^;(]*dropped", summary))


def contents(prompts):
    return [prompt.content for prompt in prompts]


def answered(prompts):
    """Return each prompt's content with its ground truth."""
    return [(prompt.content, prompt.columns.get("ground_truth")) for prompt in prompts]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def turns(*texts):
    """Return a dialogue that the user opens."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


HISTORY = turns("hi", "hello", "why?")
TRANSCRIPT = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: why?\n\nAssistant: "  # This is HISTORY in hh-rlhf's form.


def message(name, parent, role, **fields):
    """Return a row of OpenAssistant's flat messages, whose text is its id."""
    return {"message_id": name, "parent_id": parent, "role": role, "text": name, **fields}


def real(name):
    """Return the path of a file of real data, or skip the test if there is none."""
    folder = os.environ.get("LIT_RLHF_TEST_DATA")
    if not folder:
        pytest.skip("LIT_RLHF_TEST_DATA does not name a folder of real data")
    return Path(folder, name)


class Squares(torch.utils.data.Dataset):
    """A dataset that never raises IndexError, so it must not be iterated."""

    def __init__(self, size: int = 3):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"prompt": f"{index}^2=", "answer": index**2, "check": lambda text: text == str(index**2)}


def ground_truths(solutions):
    """Return the ground truth that is read from each worked solution in an `answer` column."""
    rows = [{"question": "q", "answer": solution} for solution in solutions]
    return [prompt.columns["ground_truth"] for prompt in read(rows)]
