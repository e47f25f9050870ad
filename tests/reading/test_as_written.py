"""A row reaches the model as its writer meant it, or the run is refused with the way out."""

import json

import datasets
import pytest

from lit_rlhf import Source, UsageError
from lit_rlhf.data.examples import ExampleReader
from lit_rlhf.rewards import JudgeReward
from tests.chat.common import tokenizer_for
from tests.reading.common import opened, read, turns
from tests.reading.tool_calls import CALLS, EPISODE, TOKENIZER, TOOLS, reader, trained
from tests.runs import fit, make_data, make_module


def examples(row, kind="demonstrations", **options):
    return getattr(reader(**options)[0], kind)([row])


def learnt(row, **options):
    """Return the text that SFT would train on, with | for the end of a turn."""
    return "".join(trained(each.ids, each.mask) for each in examples(row, **options)).replace("<|im_end|>", "|")


QA = {"question": "q", "answer": "a"}
FOR_THE_MODEL = {
    "context": "A passage.",
    "Retrieved Passages": ["One.", "Two."],
    "choices": {"label": ["A", "B"], "text": ["this", "that"]},
    "option_a": "this",
    "input": "1 2 3",
    "Body": "There are two.",
    "text": "A story.",
    "history": "Earlier.",
    "tools": "[{'name': 'not JSON'}]",
    "enable_thinking": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "videos": ["a.mp4"],
    "image": {"bytes": b"PNG", "path": None},
}


@pytest.mark.parametrize("column", FOR_THE_MODEL)
def test_a_column_for_the_model_is_refused_until_it_is_ignored(column):
    rows = [QA | {column: None}, QA | {column: FOR_THE_MODEL[column]}]
    for load in (opened, lambda rows, **options: reader(**options)[0].demonstrations(rows)):
        with pytest.raises(UsageError, match=f"index 1: .* column '{column}'.*add '{column}' to `ignore`"):
            load(rows)
        assert load(rows, ignore=[column])


@pytest.mark.parametrize(
    "others",
    [
        {"id": "x1", "level": "Level 5", "subject": "Algebra", "context_id": "c7", "num_choices": 4},
        {"context": "", "choices": [], "images": None, "weight": 1, "label": 0},
        {"context": "q", "text": "### Question: q ### Answer: a"},
        {"test_inputs": ["1 2"], "label_text": "fine", "original_question": "Another."},
    ],
)
def test_bookkeeping_and_what_the_prompt_already_says_are_no_obstacle(others):
    assert read([QA | others])[0].text == read([QA])[0].text and learnt(QA | others) == "a|"


def test_a_template_or_a_reward_may_name_the_column():
    def grounded(completions, context):
        return [float(len(each)) for each in context]

    rows = [{"prompt": "ab", "context": "cde"}]
    assert read(rows, template="{context} {prompt}")[0].text == "cde ab"
    assert fit(make_module(reward=grounded), make_data(rows)).metrics[0]["reward/mean"] == 3
    judge = JudgeReward("judge", rubric="Is it grounded?", base_url="http://127.0.0.1:9/v1", columns=["context"])
    assert "context" in make_module(reward=judge).scorer.columns
    with pytest.raises(UsageError, match="name it as an argument"):
        fit(make_module(reward=lambda completions, **columns: [0.0] * len(completions)), make_data(rows))


def reply(**fields):
    return [*turns("q"), {"role": "assistant", "content": "a", **fields}]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        (QA | {"reasoning": "Because."}, "reasoning"),
        (QA | {"weight": 0.2}, "weight"),
        ({"prompt": "q", "completion": "a", "label": False}, "label"),
        ({"prompt": "other", "messages": reply()}, "prompt"),
        ({"response": "other", "messages": reply()}, "response"),
        ({"prompt": "q", "completion": "a", "messages": turns("q", "other")}, "messages"),
        ({"system": "other", "messages": [{"role": "system", "content": "s"}, *reply()]}, "system"),
        ({"messages": turns("Find <ref-object>.", "a"), "objects": {"ref": ["cat"]}}, "objects"),
        ({"messages": reply(), "tools": TOOLS}, "tools"),
        ({"messages": reply(reasoning_content="Hm.")}, "reasoning"),
        ({"messages": reply(weight=0.5)}, "weight"),
        ({"messages": reply(unheard_of="x")}, "unheard_of"),
    ],
)
def test_what_would_be_left_out_of_a_demonstration_is_refused_until_it_is_ignored(row, name):
    with pytest.raises(UsageError, match=f"index 0: .*'{name}' to `ignore`"):
        learnt(row, chat_template="")
    assert learnt(row, chat_template="", ignore=[name]) == "a</s>"


@pytest.mark.parametrize("truth", ["Pick one.\nA: Paris", "def f(): ...\n#### helper", r" \boxed{4} or so\n"])
def test_a_ground_truth_column_is_passed_as_written(truth):
    assert read([{"prompt": "q", "ground_truth": truth}])[0].columns["ground_truth"] == truth


def with_classes(rows, column, names):
    dataset = datasets.Dataset.from_list(rows)
    return dataset.cast_column(column, datasets.ClassLabel(names=names))


@pytest.fixture(params=["a data set", "a stream", "Parquet", "streamed Parquet"])
def given_as(request, tmp_path):
    def convert(dataset):
        dataset.to_parquet(tmp_path / "a.parquet")
        return {
            "a data set": dataset,
            "a stream": dataset.to_iterable_dataset(),
            "Parquet": tmp_path / "a.parquet",
            "streamed Parquet": Source(tmp_path / "a.parquet", streaming=True),
        }[request.param]

    return convert


def test_the_answer_of_a_class_label_is_its_name(given_as):
    dataset = with_classes([{"question": "q", "answer": index} for index in (0, 3, -1)], "answer", list("ABCD"))
    prompts = opened(given_as(dataset), shuffle=False).training_prompts(0, 3, seed=0)
    found = [[prompt.columns[name] for name in ("ground_truth", "answer_name", "answer")] for prompt in prompts]
    assert found == [["A", "A", 0], ["D", "D", 3], [None, None, -1]]


def test_a_class_label_of_kto_counts_by_its_name(given_as):
    rows = [{"prompt": "q", "completion": "a", "label": index} for index in (0, 1)]
    rated = reader()[0].rated(given_as(with_classes(rows, "label", ["desirable", "undesirable"])), "validate")
    assert [each.desirable for each in rated] == [True, False]
    with pytest.raises(UsageError, match="not 'blue'"):
        reader()[0].rated(with_classes(rows, "label", ["blue", "red"]))


@pytest.mark.parametrize("unfinished", [{"truncated": True}, {"truncated": "True"}, {"finish_reason": "length"}])
def test_an_unfinished_reply_is_dropped_and_counted(unfinished):
    examples, said = reader()
    assert len(examples.demonstrations([QA | unfinished, QA | {"truncated": False}])) == 1
    assert "1 dropped because" in said[0] and "unfinished" in said[0]


def test_a_system_column_of_parts_is_the_system_turn():
    row = {"system": [{"type": "text", "text": "Answer in Dutch."}], "messages": turns("q")}
    assert read([row])[0].content[0] == {"role": "system", "content": "Answer in Dutch."}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "smollm2", "gptoss"])
def test_a_developer_turn_is_the_system_turn(template):
    def text(*opening):
        dialogue = [{"role": role, "content": content} for role, content in opening] + turns("q")
        return read([dialogue], tokenizer=tokenizer_for(template))[0].text

    assert text(("developer", "Be brief.")) == text(("system", "Be brief."))
    assert text(("system", "Be kind."), ("developer", "Be brief.")) == text(("system", "Be kind.\n\nBe brief."))


@pytest.mark.parametrize("column", ["messages", "log", "prompt"])
def test_a_dialogue_that_does_not_end_with_a_reply_trains_the_replies_that_it_has(column):
    assert learnt({column: turns("q", "a", "r", "b", "Thanks, bye.")}, prompt_column=column) == "a|b|"
    assert learnt({column: EPISODE[:3]}, prompt_column=column) == learnt([EPISODE[0], CALLS])


@pytest.mark.parametrize("history", [[["q", "a"]], turns("q", "a"), '[["q", "a"]]'])
def test_a_history_precedes_any_question(history):
    assert read([{"query": "r", "history": history}])[0].content == turns("q", "a", "r")


def test_a_loss_scale_of_zero_is_a_turn_that_is_only_read():
    assert learnt([*reply(loss_scale=0), *turns("r", "b")]) == "b|"


@pytest.mark.parametrize("data", [[{"text": "Oslo", "label": "city"}, {"text": "é", "label": "x"}], {"city": "Oslo"}])
def test_a_reply_of_objects_is_trained_as_their_json(data):
    expected = learnt(turns("q", json.dumps(data, ensure_ascii=False)))
    assert learnt(turns("q", data)) == learnt({"question": "q", "output": data}) == expected


GOOD = turns("q", "good")
BAD = turns("q", "bad")


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": GOOD[:1]}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]},
        {"messages": GOOD, "rejected_response": "bad"},
        {"messages": GOOD, "rejected_messages": BAD},
        {"query": "q", "response": "good", "rejected_response": "bad"},
        {"chosen_messages": GOOD, "rejected_messages": BAD},
        {"prompt": "q", "chosen_response": "good", "rejected_response": "bad"},
    ],
)
def test_other_tools_preference_rows_give_one_pair(row):
    (pair,) = examples(row, "pairs")
    (expected,) = examples({"chosen": GOOD, "rejected": BAD}, "pairs")
    for name in ("prompt_ids", "chosen_ids", "rejected_ids"):
        assert getattr(pair, name) == getattr(expected, name)


def test_replies_to_different_questions_are_no_pair():
    with pytest.raises(UsageError, match="1 dropped for lack of differing"):
        examples({"prompt": "q", "chosen": turns("r", "good"), "rejected": turns("s", "bad")}, "pairs")


ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "q"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "call_id": "c1", "name": "add", "arguments": '{"a": 1}', "status": "completed"},
    {"type": "function_call_output", "call_id": "c1", "output": "2"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Two.", "annotations": []}]},
]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]


@pytest.mark.parametrize(
    "row",
    [
        {"input": ITEMS, "tools": FLAT_TOOLS},
        {"input": ITEMS[:1], "output": ITEMS[1:], "tools": FLAT_TOOLS},
        {"responses_create_params": {"input": ITEMS, "tools": FLAT_TOOLS}},
        {"prompt": {"input": ITEMS, "tools": FLAT_TOOLS}},
        {"custom_id": "1", "body": {"model": "m", "messages": ITEMS, "tools": FLAT_TOOLS}},
    ],
)
def test_items_and_requests_of_the_responses_api(row):
    expected = {"messages": [EPISODE[0], CALLS | {"reasoning_content": "Hm."}, *EPISODE[2:]], "tools": TOOLS}
    assert examples(row) == examples(expected)


def test_a_requests_instructions_are_its_system_turn():
    (prompt,) = read([{"request": {"instructions": "S", "input": "q"}, "answer": "4"}], tokenizer=TOKENIZER)
    assert prompt.content == [{"role": "system", "content": "S"}, *turns("q")] and prompt.columns["ground_truth"] == "4"


def test_text_that_a_template_would_cut_between_think_tags_is_refused():
    with pytest.raises(UsageError, match="not one block"):
        ExampleReader(tokenizer_for("qwen3")).demonstrations(
            [[*turns("q"), {"role": "assistant", "content": "One.<think>two</think>Three."}]]
        )


def test_an_integer_argument_that_arrow_stored_as_a_float_is_trained_as_written():
    def row(number):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add", "arguments": {"a": number}}]}
        return {"messages": [*turns("q"), call], "tools": TOOLS}

    first, second = reader()[0].demonstrations(datasets.Dataset.from_list([row(3), row(0.5)]))
    assert '{"a": 3}' in trained(first.ids, first.mask) and '{"a": 0.5}' in trained(second.ids, second.mask)


MMLU = {"question": "q", "choices": ["10", "20", "1"], "answer": 1}
LETTERED = "{prompt}\n{choices}"


def test_an_index_among_lettered_choices_is_its_letter():
    rows = [MMLU, MMLU | {"answer": "0"}, MMLU | {"answer": "20"}, MMLU | {"answer": "C"}]
    prompts = opened(rows, template=LETTERED).first_prompts(4)
    assert [prompt.columns["ground_truth"] for prompt in prompts] == ["B", "A", "20", "C"]
    assert learnt(MMLU, template=LETTERED) == "B|"
    with pytest.raises(UsageError, match="index 1: the answer 3 is no index, counted from 0"):
        opened([MMLU, MMLU | {"answer": 3}], template=LETTERED)


def test_a_logged_reply_does_not_become_the_ground_truth_beside_the_real_answer():
    rows = [{"problem": "q", "expected_answer": "4", "response": "I think \\boxed{5}"}]
    with pytest.raises(UsageError, match="both 'response' and 'expected_answer' could be the answer"):
        opened(rows)
    assert opened(rows, answer_column="expected_answer").first_prompts(1)[0].columns["ground_truth"] == "4"


def test_messages_in_a_cell_are_read_as_json_or_refused():
    row = {"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": "a"}]}
    assert examples({name: json.dumps(turns) for name, turns in row.items()}) == examples(row)
    for name in row:
        with pytest.raises(UsageError, match="list of messages that is not valid JSON"):
            examples(row | {name: repr(row[name])})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "An article.", "summary": "Short."}, "'summary'.*`answer_column`"),
        (QA | {"generated_solution": "At length."}, "'generated_solution'"),
        (QA | {"is_correct": False}, "marked as bad"),
        (QA | {"done_reason": "length"}, "unfinished"),
        ({"messages": [*turns("q"), {"role": "assistant", "content": "a", "finish_reason": "length"}]}, "unfinished"),
        (QA | dict(zip("ABCD", "wxyz", strict=True)), r"\{A\}\\n\{B\}\\n\{C\}\\n\{D\}"),
    ],
)
def test_a_row_that_would_teach_the_wrong_reply_is_not_trained(row, message):
    with pytest.raises(UsageError, match=message):
        examples(row)


def test_a_target_that_is_part_of_the_question_can_be_put_in_the_prompt():
    rows = [{"nums": [1, 2], "target": 3}]
    template = "Use {nums} to make {target}."
    with pytest.raises(UsageError, match="add 'target' to `ignore`"):
        opened(rows, template=template)
    assert "Use [1, 2] to make 3." in opened(rows, template=template, ignore=["target"]).first_prompts(1)[0].text
