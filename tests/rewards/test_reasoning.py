"""What rewards see of a reasoning model's completions."""

from dataclasses import replace

import pytest

from lit_rlhf import ExperienceDataModule
from lit_rlhf.rewards import MathReward, ThinkFormatReward
from tests.rewards.samples import offsets_of, sample, totals
from tests.tiny import make_tokenizer

OPENED = "Q: 2 + 3?\n<think>\n"


def reasoning_keywords(completion):
    """Return what a reward gets for this sample: its reasoning, its answer, and whether the prompt opened the block."""
    seen = []

    def keep(completion_reasonings, completion_answers, opens_reasoning):
        seen.extend([*completion_reasonings, *completion_answers, *opens_reasoning])
        return [0]

    totals(keep, [completion])
    return tuple(seen)


@pytest.mark.parametrize(
    ("text", "opened", "parts"),
    [
        ("5", False, ("", "5")),
        ("<think>\nHm.\n</think>\n\n5", False, ("Hm.", "5")),
        ("Hm.</think>5", True, ("Hm.", "5")),
        ("Hm.</think>5", False, ("Hm.", "5")),
        ("maybe 5, or", True, ("maybe 5, or", "")),
        ("<think>maybe 5, or", False, ("maybe 5, or", "")),
        ("<think>a</think>4<think>b</think>5", False, ("a\n\nb", "5")),
        ("a</think>5<think>or 6", True, ("a\n\nor 6", "5")),
        ("[THINK]Hm.[/THINK]5", False, ("Hm.", "5")),
        ("<|channel>thought\nHm.\n<channel|>5", False, ("Hm.", "5")),
        ("<|channel|>analysis<|message|>Hm.assistant<|channel|>final<|message|>5", False, ("Hm.", "5")),
    ],
)
def test_a_completion_is_split_into_its_reasoning_and_its_answer(text, opened, parts):
    completion = sample(text, OPENED if opened else "Q:")
    assert reasoning_keywords(completion) == (*parts, opened)


@pytest.mark.parametrize(
    ("ending", "prefill", "opened"),
    [
        ("<think>\n", "", True),
        ("<think>\n", "Well,", True),
        ("<think>\n", "<think>", False),
        ("<think></think>", "", False),
    ],
)
def test_a_template_opens_a_block_unless_the_prefill_shows_the_tag(ending, prefill, opened):
    data = ExperienceDataModule(chat_template="{{ messages[0].content }}" + ending + "{{ '' }}", prefill=prefill)
    (prompt,) = data.render(["Use <think> tags."], make_tokenizer(), room=None)
    _, _, opens_reasoning = reasoning_keywords(replace(sample(prefill=prefill), prompt=prompt))
    assert opens_reasoning == opened


def test_the_format_is_right_when_the_prompt_opened_the_block():
    texts = ["Hm.</think>5", "<think>Hm.</think>5", "Hm. 5"]
    assert totals(ThinkFormatReward(), [sample(text, OPENED) for text in texts]) == [1, 0, 0]
    assert totals(ThinkFormatReward(), texts) == [0, 1, 0]


def test_an_answer_inside_unclosed_reasoning_earns_nothing():
    cases = [(r"maybe \boxed{5}, or", OPENED), (r"<think>\boxed{5}", "Q:"), (r"\boxed{4}?</think>\boxed{5}", OPENED)]
    assert totals(MathReward(), [sample(*case, ground_truth="5") for case in cases]) == [0, 0, 1]


def test_a_function_gets_the_parts_only_by_name():
    seen = {}

    def named(completion_reasonings, completion_answers, opens_reasoning):
        seen["named"] = completion_reasonings, completion_answers, opens_reasoning
        return [0]

    def unnamed(**keywords):
        seen["unnamed"] = keywords.keys() & {"completion_reasonings", "completion_answers", "opens_reasoning"}
        return [0]

    totals([named, unnamed], [sample("Hm.</think> 5", OPENED)])
    assert seen == {"named": (["Hm."], ["5"], [True]), "unnamed": set()}


@pytest.mark.parametrize(
    "tag", ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "<｜tool▁call▁begin｜>", "<channel|>"]
)
def test_a_tag_that_is_a_special_token_is_seen_and_other_special_tokens_are_not(tag):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([tag, "<|im_end|>"], special_tokens=True)
    tagged = sample(f"a{tag} b<|im_end|>", tokenizer=tokenizer)
    assert tagged.text == f"a{tag} b"
    token_texts = [tagged.text[start:end] for start, end in offsets_of(tagged, tokenizer)]
    assert token_texts == ["a", tag, " ", "b", "", ""]
