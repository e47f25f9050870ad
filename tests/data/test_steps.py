"""How a step's completions are cut into micro-batches."""

import pytest
import torch

from lit_rlhf import Experience
from lit_rlhf.data.steps import micro_batches
from lit_rlhf.strategies.ranks import Ranks


@pytest.mark.parametrize(
    ("prompts", "slots", "expected"),
    [
        ((5, 9), 4, ["0000", "0000", "1111", "1111"]),
        ((500, 800), 2, ["00000000", "11111111"]),
        ((800, 500), 2, ["00000000", "11111111"]),
        ((500, 800), 4, ["0000", "0000", "1111", "1111"]),
        ((800,), 4, ["00", "00", "00", "00"]),
    ],
    ids=str,
)
def test_a_long_prompt_is_not_repeated_for_a_few_rows_and_no_slot_is_emptied(prompts, slots, expected):
    step = Experience.from_ids([[3] * length for length in prompts], [[[4] * 64] * 8] * len(prompts))
    batches = micro_batches(step, torch.ones(len(step.ids)), torch.arange(len(step)), Ranks(), slots)
    found = ["".join(str(prompts.index(len(b.prompts[group]))) for group in b.groups) for b in batches]
    assert found == expected
