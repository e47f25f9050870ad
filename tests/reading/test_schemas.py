"""The columns of common data sets are recognised by their names."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rlhf import UsageError
from lit_rlhf.chat.dialogues import parse_messages, parse_transcript
from tests.reading.common import (
    HISTORY,
    TRANSCRIPT,
    answered,
    contents,
    dropped,
    ground_truths,
    message,
    opened,
    read,
    seeded,
    turns,
)


def sharegpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


SCHEMAS = [
    ("prompt", {"prompt": "2+2=", "id": 1}, "2+2=", None),
    ("prompt", {"prompt": HISTORY}, HISTORY, None),
    ("question/answer", {"question": "Sum?", "answer": "SECRET\n#### 1,000"}, "Sum?", "1000"),
    ("problem/answer", {"problem": "Half?", "solution": "SECRET", "answer": r"\frac12"}, "Half?", r"\frac12"),
    ("problem/solution", {"problem": "Half?", "solution": r"SECRET \boxed{\frac{1}{2}}."}, "Half?", r"\frac{1}{2}"),
    ("verl", {"prompt": HISTORY, "reward_model": {"ground_truth": "SECRET"}}, HISTORY, "SECRET"),
    ("OpenAI messages", {"messages": turns("hi", "hello", "why?", "SECRET")}, HISTORY, None),
    ("ShareGPT", {"conversations": sharegpt(turns("hi", "hello", "why?", "SECRET"))}, HISTORY, None),
    ("Alpaca", {"instruction": "Add", "input": "1, 2", "output": "SECRET"}, "Add\n\n1, 2", "SECRET"),
    ("Alpaca", {"instruction": "why?", "input": "", "history": [["hi", "hello"]]}, HISTORY, None),
    ("hh-rlhf", {"chosen": TRANSCRIPT + "SECRET", "rejected": TRANSCRIPT + "SECRET too"}, HISTORY, None),
]


@pytest.mark.parametrize(("schema", "row", "content", "truth"), SCHEMAS)
def test_schemas_are_recognised_and_keep_the_answer_out_of_the_prompt(logged, schema, row, content, truth):
    (prompt,) = read([row], ignore=["id"])
    assert prompt.content == content
    assert prompt.columns == (row if truth is None else {**row, "ground_truth": truth})
    assert "SECRET" not in prompt.text
    assert logged == [f"1 prompts to train on from the list, schema {schema}. The first reads {prompt.text!r}"]


def test_flat_messages_without_a_live_parent_are_counted(logged):
    rows = [
        message("why?", "hello", "prompter", lang="en"),
        message("hi", None, "prompter"),
        message("hello", "hi", "assistant"),
        message("spam", "hi", "assistant", deleted=True),
        message("what?", "spam", "prompter"),
        message("orphan", "gone", "prompter"),
    ]
    data = opened(rows)
    prompts = data.held_out("predict")
    assert contents(prompts) == [turns("hi"), HISTORY]
    assert prompts[1].columns["lang"] == "en"
    assert dropped(logged[0]) == 3


@seeded
@given(choices=st.lists(st.integers(0, 50), max_size=12), random=st.randoms())
def test_a_tree_and_its_shuffled_messages_give_every_prompter_turn_with_its_history(choices, random):
    nodes = [message("0", None, "prompter", replies=[])]
    paths = [["0"]]
    for choice in choices:
        parent = choice % len(nodes)
        paths.append([*paths[parent], str(len(nodes))])
        nodes.append(message(str(len(nodes)), str(parent), ("assistant", "prompter")[len(paths[-1]) % 2], replies=[]))
        nodes[parent]["replies"].append(nodes[-1])
    flat = [{name: value for name, value in node.items() if name != "replies"} for node in nodes]
    random.shuffle(flat)
    expected = sorted((turns(*path) for path in paths if len(path) % 2), key=str)
    for rows in (flat, [{"message_tree_id": "0", "prompt": nodes[0]}]):
        assert sorted(contents(read(rows)), key=str) == expected


utterances = st.lists(st.sampled_from(["a", "é", " ", "\n", ":", "{", " Human: ", "Assistant"]), max_size=8)
dialogues = st.lists(utterances.map(lambda parts: "".join(parts).strip()), min_size=1, max_size=6)


@seeded
@given(dialogues.filter(lambda texts: not any("\n\nAssistant:" in text for text in texts)))
def test_every_dialogue_form_parses_to_the_same_turns(texts):
    expected = turns(*texts)
    transcript = "".join(f"\n\n{('Human', 'Assistant')[index % 2]}: {text}" for index, text in enumerate(texts))
    parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}], "name": None} for turn in expected]
    assert parse_transcript(transcript) == expected
    for form in (expected, sharegpt(expected), json.dumps(expected), parts):
        assert parse_messages(form) == expected


def test_a_reply_that_quotes_its_own_marker_is_one_turn():
    assert parse_transcript("Human: a\n\nAssistant: b\n\nAssistant: c") == turns("a", "b\n\nAssistant: c")


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        ("so 3\n#### -3\n", "-3"),
        ("#### 1,2", "1,2"),
        ("9 * 2 = 18\nA: 18", "18"),
        (r"\boxed{1} no, \boxed{\{2\}}", r"\{2\}"),
        (r"\boxed{1", r"\boxed{1"),
        ("#### Heading\nand prose", "#### Heading\nand prose"),
        *[(text, text) for text in ("007", "1/2", "1,000", "NA")],
    ],
)
def test_the_final_answer_is_what_the_solution_marks(solution, answer):
    assert ground_truths([solution]) == [answer]


def test_other_columns_are_named_or_joined_by_a_template():
    rows = [{"Task Text": "2+2", "hint": "{even}", "Gold": "4"}]
    assert answered(read(rows, prompt_column="task_text", answer_column="gold")) == [("2+2", "4")]
    assert contents(read(rows, template="{Task Text}, which is {hint}")) == ["2+2, which is {even}"]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"task": "a"}, {}, "no column of 'task'.*`prompt_column`"),
        ({"task": "a"}, {"prompt_column": "tusk"}, "`prompt_column` is 'tusk', but the columns are 'task'"),
        ({"task": "a"}, {"template": "{tusk}"}, r"names \{tusk\}, but the columns are 'task'.*\{\{tusk\}\}"),
        ({"question": "a", "answer": "b"}, {"template": r"{question} \boxed{answer}"}, "would put the answer"),
        ({"task": "a"}, {"prompt_column": 0, "answer_column": "task"}, "both the prompt and the answer"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, {}, "message 1 has the role 'narrator'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            {},
            "a part of type 'image', which is not text",
        ),
        ({"chosen": "yes", "rejected": "no"}, {}, "must be whole dialogues"),
        ({"path": "a.jsonl", "wieght": 1}, {}, "meant as a `Source`"),
    ],
)
def test_rows_that_fit_no_schema_are_refused_with_the_way_out(row, options, cause):
    with pytest.raises(UsageError, match=f"the list, index 0: .*{cause}"):
        read([row], **options)
