"""Reads every chat template from TRL's wheel, and checks what we train on against the template's own rendering."""

import re

import pytest

from lit_rlhf import UsageError
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.data.examples import ExampleReader
from tests.chat.common import TEMPLATES, WITHOUT_A_PLACE_FOR_CALLS, assistant, tokenizer_for, user

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": {"city": "MINE-a"}}}


# The assistant wrote all that starts with MINE, and nothing that starts with THEIRS.
RESULT = {"role": "tool", "tool_call_id": "abc123xyz", "name": "weather", "content": "THEIRS-b"}
CONVERSATIONS = {
    "plain": [user("THEIRS-a"), assistant("MINE-a"), user("THEIRS-b"), assistant("MINE-b")],
    "masked": [user("THEIRS-a"), assistant("THEIRS-b", weight=0), user("THEIRS-c"), assistant("MINE-a")],
    "reasoning": [
        user("THEIRS-a"),
        assistant("MINE-b", reasoning_content="MINE-a"),
        user("THEIRS-b"),
        assistant("MINE-d", reasoning_content="MINE-c"),
    ],
    "inline": [user("THEIRS-a"), assistant("<think>\nMINE-a\n</think>\n\nMINE-b")],
    "agent": [
        user("THEIRS-a"),
        assistant("", tool_calls=[CALL], reasoning_content="MINE-c"),
        RESULT,
        assistant("MINE-b"),
    ],
    "tools": [user("THEIRS-a"), assistant("", tool_calls=[CALL]), RESULT, assistant("MINE-b")],
}


def own_rendering(tokenizer, turns, tools, **options):
    """Return the template's own rendering of the turns, in the first form that it accepts, or None if there is none."""

    def with_parts(turn):
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}

    def with_json_arguments(turn):
        if "tool_calls" not in turn:
            return turn
        call = CALL | {"function": {"name": "weather", "arguments": '{"city": "MINE-a"}'}}
        return turn | {"tool_calls": [call]}

    def with_none_for_no_text(turn):
        return with_json_arguments(turn) | {"content": turn["content"] or None}

    has_calls = any("tool_calls" in turn for turn in turns)
    for form in (dict, with_json_arguments, with_none_for_no_text, with_parts):
        try:
            text = tokenizer.apply_chat_template(list(map(form, turns)), tools=tools, tokenize=False, **options)
        except Exception:
            continue
        if "THEIRS-a" in text and ("MINE-a" in text or not has_calls):
            return text
    return None


def spans(demonstration):
    """Return a pair for each run of trained tokens: the ids that come before the run, and the run's own ids."""
    flags = "".join(str(int(flag)) for flag in demonstration.mask)
    ids = demonstration.ids
    return [(ids[: run.start()], ids[run.start() : run.end()]) for run in re.finditer("1+", flags)]


@pytest.mark.parametrize("conversation", CONVERSATIONS)
@pytest.mark.lengthy
def test_the_assistants_tokens_are_trained_in_the_context_that_they_are_sampled_in(conversation):
    turns = CONVERSATIONS[conversation]
    tools = TOOLS if conversation in ("tools", "agent") else None
    failures = {}
    assert len(TEMPLATES) > 100
    for name in TEMPLATES:
        try:
            check(name, turns, tools)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"[:400]
    assert not failures


@pytest.mark.lengthy
def test_a_prefill_is_not_trained_again():
    row = {"prompt": [user("q"), assistant(" THEIRS")], "completion": [assistant(" MINE")]}
    for name in TEMPLATES:
        tokenizer = tokenizer_for(name)
        (demonstration,) = ExampleReader(tokenizer, report=str).demonstrations([row])
        ((context, ids),) = spans(demonstration)
        assert tokenizer.decode(context).endswith(" THEIRS"), name
        assert tokenizer.decode(ids).startswith(" MINE"), name


def test_a_turn_keeps_its_header_where_the_template_drops_the_reasoning_of_a_call():
    tokenizer = tokenizer_for("gptoss")
    demonstrations = ExampleReader(tokenizer, report=str).demonstrations([CONVERSATIONS["agent"]])
    _, ids = spans(demonstrations[-1])[-1]
    assert tokenizer.decode(ids) == "<|channel|>final<|message|>MINE-b<|return|>"


def test_parallel_calls_are_refused_by_that_name_where_the_template_prints_only_one():
    with pytest.raises(UsageError, match="`parallel calls`.*one call in each turn"):
        ExampleReader(tokenizer_for("gptoss")).demonstrations([[user("q"), assistant("", tool_calls=[CALL, CALL])]])


def test_a_prefill_that_opens_reasoning_does_not_double_the_templates_tag():
    row = {"prompt": [user("q"), assistant("<think>\nTHEIRS")], "completion": [assistant(" MINE\n</think>\n\nYes.")]}
    for name in ("deepseek_r1_distill", "qwen3", "chatml_tools"):
        tokenizer = tokenizer_for(name)
        (demonstration,) = ExampleReader(tokenizer, report=str).demonstrations([row])
        ((context_ids, reply_ids),) = spans(demonstration)
        context = tokenizer.decode(context_ids)
        assert context.count("<think>") == 1, name
        assert context.endswith("<think>\nTHEIRS"), name
        assert tokenizer.decode(reply_ids).startswith(" MINE\n</think>\n\nYes."), name


def check(name, turns, tools):
    """Check that a template either trains on the conversation correctly, or refuses it for a good reason."""
    tokenizer = tokenizer_for(name)
    reader = ExampleReader(tokenizer, report=str)
    rows = [{"messages": turns, "tools": tools}]
    if tools and own_rendering(tokenizer, turns, tools) is None:
        assert WITHOUT_A_PLACE_FOR_CALLS.fullmatch(name.removesuffix("_training")), "the manual does not name it"
        with pytest.raises(UsageError, match="chatml_tools"):
            reader.demonstrations(rows)
        return
    if tools and "_training" not in name:
        assert not WITHOUT_A_PLACE_FOR_CALLS.fullmatch(name), "the manual names it wrongly"
    try:
        demonstrations = reader.demonstrations(rows)
    except UsageError as error:
        check_refusal(error, tokenizer, turns, tools)
        return
    trained_indices = [index for index, turn in enumerate(turns) if "MINE" in str(turn)]
    trained_spans = []
    for demonstration in demonstrations:
        trained_spans += spans(demonstration)
    stop_ids = ChatTemplate(tokenizer).stop_ids() | {tokenizer.eos_token_id}
    for index, (context, ids) in zip(trained_indices, trained_spans, strict=True):
        assert ids[-1] in stop_ids and not stop_ids & set(ids[:-1]), f"it stops elsewhere: {tokenizer.decode(ids)}"
        if name.startswith("glm"):
            assert ids[-1] != tokenizer.eos_token_id, "it does not open the next turn"
        check_last_turn(tokenizer, turns[: index + 1], tools, context, ids)


def check_refusal(error, tokenizer, turns, tools):
    """Check that the template has no place for the reasoning or the tools, and that ignoring them helps."""
    rendered = own_rendering(tokenizer, turns, tools) or ""
    drops_tools = "'tools' to `ignore`" in str(error) and "Tells it" not in rendered
    assert drops_tools or "'reasoning' to `ignore`" in str(error)
    reader = ExampleReader(tokenizer, ignore=["reasoning", "tools"], report=str)
    demonstrations = reader.demonstrations([{"messages": turns, "tools": tools}])
    assert all(any(demonstration.mask) for demonstration in demonstrations)


def check_last_turn(tokenizer, turns, tools, context, ids):
    """Check the trained ids of the last turn, and their context, against the template's own rendering."""
    prompt = own_rendering(tokenizer, turns[:-1], tools, add_generation_prompt=True)
    assert context == tokenizer.encode(prompt, add_special_tokens=False), "another context"

    text = tokenizer.decode(ids)
    marks = re.findall(r"MINE-\w", str(turns[-1]))
    assert sorted(re.findall(r"(?:MINE|THEIRS)-\w", text)) == sorted(marks), text
    opens_reasoning = prompt.rstrip().endswith("<think>")
    assert int(opens_reasoning) + text.count("<think>") == text.count("</think>") <= 1, f"unbalanced: {text}"

    # Where the template's own rendering continues the prompt and loses nothing, the trained text must equal it.
    rendered = own_rendering(tokenizer, turns, tools)
    own_reply = rendered[len(prompt) :]
    is_complete = rendered.startswith(prompt) and all(mark in rendered for mark in marks)
    is_balanced = not opens_reasoning or "</think>" in own_reply
    if is_complete and is_balanced and "<think>" not in turns[-1]["content"]:
        assert own_reply.startswith(tokenizer.decode(ids[:-1])), f"{text!r} is not {own_reply!r}"
