"""The rewards for a completion's format, length and repetition."""

import pytest

from lit_rlhf import UsageError
from lit_rlhf.rewards import LengthReward, RepetitionReward, ThinkFormatReward
from tests.rewards.samples import sample, totals


@pytest.mark.parametrize(
    ("text", "plain", "tagged"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>\n", 1, 1),
        ("<think>a</think> 4", 1, 0),
        ("<think>a</think><answer>4</answer> more", 1, 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", 1, 0),
        ("<think> </think><answer>4</answer>", 0, 0),
        ("<think>a</think>", 0, 0),
        ("<think>a</think>b</think>4", 0, 0),
        ("so <think>a</think>4", 0, 0),
        ("<think>never closed", 0, 0),
    ],
)
def test_the_format_is_one_think_block_and_then_a_reply(text, plain, tagged):
    assert ThinkFormatReward()(completions=[text]) == [plain]
    assert ThinkFormatReward(answer_tag=True)(completions=[text]) == [tagged]


def test_a_prefilled_think_tag_counts():
    chat = [{"role": "user", "content": "2+2"}]
    assert totals(ThinkFormatReward(), [sample("a</think>4", chat, prefill="<think>")]) == [1]


def test_length_reward_is_dapos_soft_overlong_punishment():
    lengths = [0, 16, 17, 19, 20, 25]  # In DAPO's terms, L_max is 20 and L_cache is 4.
    scores = LengthReward(20, free_tokens=16)(completion_ids=[[5] * length for length in lengths])
    assert scores == [0, 0, -0.25, -0.75, -1, -1]
    with pytest.raises(UsageError, match="free_tokens"):
        LengthReward(20, free_tokens=20)


def test_repetition_is_the_fraction_of_repeated_ngrams():
    assert totals(RepetitionReward(words=2), ["a b c d", "a b A b a", "a", ""]) == [0, -0.5, 0, 0]
