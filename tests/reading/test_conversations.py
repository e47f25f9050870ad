"""Tool calls, reasoning and masked turns are read as they were written, in whichever schema."""

import json
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lit_rlhf import UsageError
from tests.reading.common import opened, read, turns
from tests.reading.tool_calls import CALL, CALLS, EPISODE, SCHEMA, TOKENIZER, TOOLS, WRITTEN, reader, trained


def parts(role, *content):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in content]}


WAYS = {
    "trl": {"messages": [EPISODE[0], CALLS | {"thinking": "Hm."}, *EPISODE[2:]], "tools": TOOLS},
    "trl, in two columns": {
        "prompt": EPISODE[:1],
        "completion": [CALLS | {"thinking": "Hm."}, *EPISODE[2:]],
        "tools": json.dumps(TOOLS),
    },
    "openai": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "q"}]},
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "c1", "type": "function", "function": CALL | {"arguments": '{"a":1}'}}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": "2"},
            EPISODE[3] | {"weight": 1},
        ],
        "tools": TOOLS,
    },
    "older openai": {
        "messages": [
            EPISODE[0],
            {"role": "assistant", "content": "<think>Hm.</think>", "function_call": CALL},
            {"role": "function", "name": "add", "content": "2"},
            EPISODE[3],
        ],
        "functions": [SCHEMA],
    },
    "sharegpt": {
        "conversations": [
            {"from": name, "value": value}
            for name, value in [
                ("human", "q"),
                ("function_call", "<think>Hm.</think>" + json.dumps(CALL)),
                ("observation", "2"),
                ("gpt", "Two."),
            ]
        ],
        "tools": json.dumps([SCHEMA]),
    },
    "llama-factory": {
        "messages": [
            parts("user", ("text", "q")) | {"loss_weight": 0.0},
            parts("assistant", ("reasoning", "Hm."), ("tool_call", json.dumps(CALL))) | {"loss_weight": 1.0},
            parts("tool", ("text", "2")) | {"loss_weight": 0.0},
            parts("assistant", ("text", "Two.")),
        ],
        "tools": json.dumps(TOOLS),
    },
    "anthropic": {
        "messages": [
            EPISODE[0],
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2"}]},
            EPISODE[3],
        ],
        "tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA["parameters"]}],
    },
    "beside its prompt": {
        "prompt": "q",
        "messages": [EPISODE[0], CALLS | {"reasoning": "Hm."}, *EPISODE[2:]],
        "tools": TOOLS,
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_writing_a_conversation_gives_the_same_ids_and_mask(way):
    examples, said = reader()
    (found,) = examples.demonstrations([WAYS[way]])
    assert TOKENIZER.decode(found.ids) == (
        f"<|im_start|>system\nYou can call these tools:\n<tools>\n{json.dumps(TOOLS[0])}\n</tools>\n"
        "To call one, write:\n"
        '<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call><|im_end|>\n<|im_start|>user\nq<|im_end|>\n'
        f"<|im_start|>assistant\n<think>\nHm.\n</think>\n\n{WRITTEN}<|im_end|>\n"
        "<|im_start|>user\n<tool_response>\n2\n</tool_response><|im_end|>\n<|im_start|>assistant\nTwo.<|im_end|>"
    )
    assert trained(found.ids, found.mask) == f"<think>\nHm.\n</think>\n\n{WRITTEN}<|im_end|>Two.<|im_end|>"
    assert ";" not in said[0]


@pytest.mark.parametrize("key", ["weight", "loss_weight"])
@pytest.mark.parametrize(("masked", "expected"), [(1, "d<|im_end|>"), (3, "b<|im_end|>")])
def test_a_turn_of_weight_0_is_only_read(key, masked, expected):
    dialogue = turns(*"abcd")
    dialogue[masked][key] = 0
    (found,) = reader()[0].demonstrations([dialogue])
    assert trained(found.ids, found.mask) == expected and "assistant\nb" in TOKENIZER.decode(found.ids)


def test_a_completion_of_several_turns_is_read_whole():
    (found,) = reader()[0].demonstrations([{"prompt": turns(*"abc"), "completion": turns(*"cdef")[1:]}])
    assert trained(found.ids, found.mask) == "d<|im_end|>f<|im_end|>" and "user\ne" in TOKENIZER.decode(found.ids)


def test_a_pair_may_be_a_call_or_a_whole_episode():
    rows = [
        {"prompt": turns("q"), "chosen": [CALLS], "rejected": EPISODE[3:]},
        {"chosen": EPISODE, "rejected": turns("q", "No.")},
    ]
    call, episode = reader()[0].pairs(rows)
    assert TOKENIZER.decode(call.chosen_ids) == f"{WRITTEN}<|im_end|>" and call.masks is None
    assert episode.prompt_ids == call.prompt_ids and "<tool_response>" in TOKENIZER.decode(episode.chosen_ids)
    assert trained(episode.chosen_ids, episode.masks[0]) == f"{WRITTEN}<|im_end|>Two.<|im_end|>"


def test_whole_dialogues_beside_a_prompt_bring_their_shared_start():
    row = {"prompt": "c", "chosen": turns(*"abcd"), "rejected": turns(*"abce")}
    (pair,) = reader(chat_template="")[0].pairs([row])
    assert TOKENIZER.decode(pair.prompt_ids) == "<s><user>a</s><assistant>b</s><user>c</s><assistant>"
    assert (pair.chosen, pair.rejected, read([row])[0].ids) == ("d", "e", pair.prompt_ids)


def test_a_prompt_has_its_tools_and_earlier_calls():
    options = {"tokenizer": TOKENIZER, "chat_template": "chatml_tools"}
    asked, midway = read([{"prompt": "q", "tools": TOOLS}, {"messages": EPISODE, "tools": TOOLS}], **options)
    assert json.dumps(TOOLS[0]) in asked.text and asked.content == "q"
    assert midway.text.startswith(asked.text + WRITTEN) and midway.content.tools == TOOLS


@pytest.mark.parametrize("kind", ["parquet", "dataset", "frame"])
def test_arrows_padding_does_not_reach_a_call_or_the_ground_truth(tmp_path, kind):
    def row(arguments):
        call = CALLS | {"tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
        return {"messages": [EPISODE[0], call], "ground_truth": arguments, "note": None}

    rows = [row({"a": "1"}), row({"b": "x"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    data = tmp_path / "a.parquet"
    if kind == "dataset":
        data = datasets.Dataset(pyarrow.Table.from_pylist(rows))
    elif kind == "frame":
        data = pyarrow.parquet.read_table(data).to_pandas()
    assert reader()[0].demonstrations(data) == reader()[0].demonstrations(rows)
    assert [(each.columns["ground_truth"], each.columns["note"]) for each in read(data)] == [
        ({"a": "1"}, None),
        ({"b": "x"}, None),
    ]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": "q", "answer": "a", "topic": "b"}, "topic"),
        ({"messages": [{"role": "user", "content": "q", "name": "Al"}, *turns("q", "a")[1:]]}, "name"),
    ],
)
def test_bookkeeping_that_the_model_does_not_see_is_named_once_unless_it_is_ignored(row, name, logged):
    for ignore in ([], [name]):
        examples, said = reader(chat_template="", ignore=ignore)
        examples.demonstrations([row] * 3)
        opened([row] * 3, ignore=ignore)
        for line in (said[0], logged[-1]):
            assert len(re.findall(f"['`]{name}['`]", line)) == (not ignore)


def test_a_call_without_a_place_and_an_image_are_refused_unless_they_are_ignored():
    image = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "q"}]}, EPISODE[3]]
    for dialogue, name, message in (
        (EPISODE, "tool_calls", "Set `chat_template` to chatml_tools"),
        (image, "image", "type 'image'"),
    ):
        with pytest.raises(UsageError, match=f"{message}.*`ignore`"):
            reader(chat_template="")[0].demonstrations([dialogue])
        (found,) = reader(chat_template="", ignore=[name])[0].demonstrations([dialogue])
        assert trained(found.ids, found.mask) == "Two.</s>"


@pytest.mark.parametrize(
    "choices", [["x", "y"], ["A. x", "B. y"], {"text": ["x", "y"], "label": ["A", "B"]}, {"A": "x", "B": "y"}]
)
def test_a_template_shows_choices_as_lettered_lines(choices):
    assert (
        read([{"question": "q", "choices": choices}], template="{prompt}\n{choices}", chat=False)[0].text
        == "q\nA. x\nB. y"
    )


def test_an_earlier_turn_that_is_too_long_with_its_reasoning_is_not_let_through():
    last_only = (
        "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content if loop.last }}{{ m.content }}</s>{% endfor %}"
    )
    template = last_only + "{{ '<assistant>' if add_generation_prompt }}"
    dialogue = turns(*"abcd")
    dialogue[1]["reasoning_content"] = "long " * 30
    with pytest.raises(UsageError, match="`max_tokens` allows 60"):
        reader(chat_template=template, max_tokens=60)[0].demonstrations([dialogue])


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"prompt": turns(*"hiq")}, "<user>h</s><assistant>i</s><user>q</s>"),
        ({"instruction": "q", "input": "IN"}, "<user>q\n\nIN</s>"),
        ({"prompt": "q"}, "<user>q</s>"),
    ],
)
@pytest.mark.parametrize("written", [list, json.dumps])
def test_dialogues_do_not_replace_a_prompt_that_says_more(row, asked, written):
    (pair,) = reader(chat_template="")[0].pairs(
        [row | {"chosen": written(turns(*"qa")), "rejected": written(turns(*"qb"))}]
    )
    assert (TOKENIZER.decode(pair.prompt_ids), pair.chosen, pair.rejected) == (f"<s>{asked}<assistant>", "a", "b")


def test_dialogues_that_differ_before_their_replies_are_a_pair_for_the_prompt_beside_them():
    (pair,) = reader()[0].pairs([{"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q ", "b")}])
    assert (pair.prompt, pair.chosen, pair.rejected) == ("q", "a", "b")


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}])
def test_a_masked_turn_is_not_joined_to_a_trained_one(flag):
    dialogue = [*turns("q"), {"role": "assistant", "content": "BAD", **flag}, CALLS, *EPISODE[2:]]
    (found,) = reader()[0].demonstrations([dialogue])
    assert trained(found.ids, found.mask) == f"{WRITTEN}<|im_end|>Two.<|im_end|>"


def test_results_are_put_in_the_order_of_their_calls_and_objects_stay_whole():
    calls = [{"id": name, "name": "add", "args": {"a": name}} for name in "xy"]
    results = [{"role": "tool", "tool_call_id": name, "content": [{"text": name, "likes": 5}]} for name in "yx"]
    (prompt,) = read([[*turns("q"), CALLS | {"tool_calls": calls}, *results]], chat_template="chatml_tools")
    assert [call["function"]["arguments"] for call in prompt.content[1]["tool_calls"]] == [{"a": "x"}, {"a": "y"}]
    assert [json.loads(turn["content"]) for turn in prompt.content[2:]] == [
        [{"text": name, "likes": 5}] for name in "xy"
    ]


def test_calls_and_results_may_be_roles_of_their_own():
    dialogue = [
        *turns("q"),
        {"role": "tool_call", "content": json.dumps(CALL)},
        {"role": "tool_response", "content": "2"},
    ]
    assert reader()[0].demonstrations([[*dialogue, EPISODE[3]]]) == reader()[0].demonstrations([EPISODE])


def test_a_dialogue_that_ends_with_a_result_teaches_its_call():
    (found,) = reader()[0].demonstrations([EPISODE[:3]])
    assert trained(found.ids, found.mask) == f"{WRITTEN}<|im_end|>"


def test_a_cut_shortens_a_long_result_and_keeps_the_question_and_the_call():
    dialogue = [*turns("What is it?"), CALLS, {"role": "tool", "content": "x" * 900 + "END"}, EPISODE[3]]
    (found,) = reader(max_tokens=250, overlong="cut")[0].demonstrations([dialogue])
    assert len(found.ids) == 250 and trained(found.ids, found.mask) == f"{WRITTEN}<|im_end|>Two.<|im_end|>"
    (prompt,) = read(
        [dialogue], tokenizer=TOKENIZER, chat_template="chatml_tools", max_prompt_tokens=250, overlong="cut"
    )
    for text in (TOKENIZER.decode(found.ids), prompt.text):
        assert "What is it?" in text and WRITTEN in text and "xEND" in text


@pytest.mark.parametrize("overlong", ["cut", "error"])
def test_masked_turns_after_the_last_trained_one_take_no_room(overlong):
    dialogue = turns("q", "a", "long " * 30, "BAD")
    dialogue[3]["weight"] = 0
    assert reader(max_tokens=60, overlong=overlong)[0].demonstrations([dialogue]) == reader()[0].demonstrations(
        [dialogue[:2]]
    )


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.mark.parametrize(
    ("dialogue", "expected"),
    [
        ([*turns("q", "a"), said("b"), *turns("r", "c")], "a<|im_end|>b<|im_end|>c<|im_end|>"),
        ([*turns("q"), CALLS, said("b")], f"{WRITTEN}<|im_end|>b<|im_end|>"),
        (turns("q", "Close it with </think> and go on."), "Close it with </think> and go on.<|im_end|>"),
        (turns("q", [{"text": "hm", "thought": True}, {"text": "a"}]), "<think>\nhm\n</think>\n\na<|im_end|>"),
        (turns("q", [{"text": "BAD", "weight": 0}], "r", "a"), "a<|im_end|>"),
        *(
            ([*turns("q"), said("BAD", **flag), *turns("r", "a")], "a<|im_end|>")
            for flag in ({"train": 0}, {"loss_mask": 0}, {"masked": True})
        ),
    ],
)
def test_the_assistants_turns_are_trained_as_they_stand(dialogue, expected):
    (found,) = reader()[0].demonstrations([dialogue])
    assert trained(found.ids, found.mask) == expected


def test_a_turn_that_is_masked_in_part_is_refused():
    with pytest.raises(UsageError, match="message 2 has parts of different weights"):
        reader()[0].demonstrations([turns("q", [{"text": "BAD", "weight": 0}, {"text": "a"}])])


def test_a_greeting_before_any_question_is_read_and_not_trained():
    row = {"messages": [said("Hello."), *turns("q", "a")]}
    examples, lines = reader()
    (found,) = examples.demonstrations([row])
    assert "before any question" in lines[0] and trained(found.ids, found.mask) == "a<|im_end|>"


def test_hermes_tags_and_tool_lists_are_not_doubled_and_xlams_answers_are_calls():
    system = {"role": "system", "content": f"<tools>{TOOLS}</tools>"}
    result = "<tool_response>\n2\n</tool_response>\n"
    hermes = {"messages": [system, *EPISODE[:2], {"role": "tool", "content": result}, EPISODE[3]], "tools": TOOLS}
    assert reader()[0].demonstrations([hermes]) == reader()[0].demonstrations([[system, *EPISODE]])
    xlam = {"query": "q", "answers": json.dumps([CALL]), "tools": json.dumps([SCHEMA])}
    assert reader()[0].demonstrations([xlam]) == reader()[0].demonstrations([{"messages": EPISODE[:2], "tools": TOOLS}])
