"""The examples of docs/rewards.md run as printed."""

import re
from pathlib import Path

import pytest

from tests.rewards.samples import sample, totals

MANUAL = Path(__file__).parents[2] / "docs" / "rewards.md"


def example(mentioning):
    (code,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", MANUAL.read_text("utf-8")) if mentioning in code]
    names = {}
    exec(code, names)
    return names


def test_the_list_of_rewards():
    reply = sample("<think>please</think>4", ground_truth="4")
    assert totals(example("def polite")["reward"], [reply]) == pytest.approx([2.2])


def test_the_per_token_reward():
    assert totals(example("def short_words")["short_words"], ["a lengthy one"]) == pytest.approx([0.2])
