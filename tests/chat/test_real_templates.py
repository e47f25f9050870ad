"""Every chat template in TRL's wheel, against its own rendering. They are read from there."""

import re
import string
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

from lit_rlhf import UsageError
from lit_rlhf.chat.template import ChatTemplate, template_text
from lit_rlhf.reading.examples import ExampleReader
from tests.tiny import make_tokenizer

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
TEMPLATES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
TEMPLATES["chatml_tools"] = template_text("chatml_tools")
SPECIAL = re.compile(r"<[|｜][^<>'\"{}~ ]+>|<\w+\|>|</?(?:\w+_of_\w+|assistant)>|\[/?[A-Z_]{4,}\]")
# As docs/data.md names them. TRL's own rewrite of one ends in `_training`.
WITHOUT_A_PLACE_FOR_CALLS = re.compile(
    r"(cohere2?|deepseek_r1_distill(_v2)?|deepseekv3_v3|gemma3?|idefics[23]|lfm2(_v3)?|llama3(_1_v2)?|llava_next"
    r"|mistral(_v[23])?|olmo3_think\w*|phi\w+|qwen2(_5_vl|_base)?|smol\w+)"
)

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": {"city": "MINE-a"}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


# The assistant wrote all that starts with MINE, and nothing that starts with THEIRS.
CONVERSATIONS = {
    "plain": [user("THEIRS-a"), assistant("MINE-a"), user("THEIRS-b"), assistant("MINE-b")],
    "masked": [user("THEIRS-a"), assistant("THEIRS-b", weight=0), user("THEIRS-c"), assistant("MINE-a")],
    "reasoning": [
        *(user("THEIRS-a"), assistant("MINE-b", reasoning_content="MINE-a")),
        *(user("THEIRS-b"), assistant("MINE-d", reasoning_content="MINE-c")),
    ],
    "inline": [user("THEIRS-a"), assistant("<think>\nMINE-a\n</think>\n\nMINE-b")],
    "agent": [
        *(user("THEIRS-a"), assistant("", tool_calls=[CALL], reasoning_content="MINE-c")),
        *({"role": "tool", "tool_call_id": "abc123xyz", "name": "weather", "content": "THEIRS-b"}, assistant("MINE-b")),
    ],
    "tools": [
        *(user("THEIRS-a"), assistant("", tool_calls=[CALL])),
        *({"role": "tool", "tool_call_id": "abc123xyz", "name": "weather", "content": "THEIRS-b"}, assistant("MINE-b")),
    ],
}


@cache
def tokenizer_for(name):
    tokenizer = make_tokenizer(string.printable + "｜")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(TEMPLATES[name]))), special_tokens=True)
    tokenizer.chat_template = TEMPLATES[name]
    return tokenizer


def own_rendering(tokenizer, turns, tools, **options):
    """With the first of the ways to write them that the template takes."""

    def as_parts(turn):
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}

    def as_text(turn):
        call = CALL | {"function": {"name": "weather", "arguments": '{"city": "MINE-a"}'}}
        return turn | {"tool_calls": [call]} if "tool_calls" in turn else turn

    def without_text(turn):
        return as_text(turn) | {"content": turn["content"] or None}

    for written in (dict, as_text, without_text, as_parts):
        try:
            text = tokenizer.apply_chat_template([*map(written, turns)], tools=tools, tokenize=False, **options)
        except Exception:
            continue
        if "THEIRS-a" in text and ("MINE-a" in text or not any("tool_calls" in turn for turn in turns)):
            return text
    return None


def spans(tokenizer, demonstration):
    """Each run of trained tokens, with all that comes before it."""
    flags = "".join("01"[flag] for flag in demonstration.mask)
    ids = demonstration.ids
    return [(ids[: run.start()], ids[run.start() : run.end()]) for run in re.finditer("1+", flags)]


@pytest.mark.parametrize(
    "kind", [kind if kind == "agent" else pytest.param(kind, marks=pytest.mark.lengthy) for kind in CONVERSATIONS]
)
@pytest.mark.lengthy
def test_the_assistants_tokens_are_trained_in_the_context_that_they_are_sampled_in(kind):
    turns, tools, failures = CONVERSATIONS[kind], TOOLS if kind in ("tools", "agent") else None, {}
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
        (found,) = ExampleReader(tokenizer := tokenizer_for(name), report=str).demonstrations([row])
        ((context, ids),) = spans(tokenizer, found)
        assert tokenizer.decode(context).endswith(" THEIRS") and tokenizer.decode(ids).startswith(" MINE"), name


def test_a_turn_keeps_its_header_where_the_template_drops_the_reasoning_of_a_call():
    tokenizer = tokenizer_for("gptoss")
    *_, found = ExampleReader(tokenizer, report=str).demonstrations([CONVERSATIONS["agent"]])
    assert tokenizer.decode(spans(tokenizer, found)[-1][1]) == "<|channel|>final<|message|>MINE-b<|return|>"


def test_parallel_calls_are_refused_by_that_name_where_the_template_prints_only_one():
    with pytest.raises(UsageError, match="`parallel calls`.*one call in each turn"):
        ExampleReader(tokenizer_for("gptoss")).demonstrations([[user("q"), assistant("", tool_calls=[CALL, CALL])]])


def test_a_prefill_that_opens_reasoning_does_not_double_the_templates_tag():
    row = {"prompt": [user("q"), assistant("<think>\nTHEIRS")], "completion": [assistant(" MINE\n</think>\n\nYes.")]}
    for name in ("deepseek_r1_distill", "qwen3", "chatml_tools"):
        (found,) = ExampleReader(tokenizer := tokenizer_for(name), report=str).demonstrations([row])
        context, reply = map(tokenizer.decode, *spans(tokenizer, found))
        assert context.count("<think>") == 1 and context.endswith("<think>\nTHEIRS"), name
        assert reply.startswith(" MINE\n</think>\n\nYes."), name


def check(name, turns, tools):
    tokenizer, said = tokenizer_for(name), []
    reader = ExampleReader(tokenizer, report=said.append)
    if tools and own_rendering(tokenizer, turns, tools) is None:
        assert WITHOUT_A_PLACE_FOR_CALLS.fullmatch(name.removesuffix("_training")), "the manual does not name it"
        with pytest.raises(UsageError, match="chatml_tools"):
            reader.demonstrations([{"messages": turns, "tools": tools}])
        return
    assert not tools or "_training" in name or not WITHOUT_A_PLACE_FOR_CALLS.fullmatch(name), (
        "the manual names it wrongly"
    )
    try:
        found = reader.demonstrations([{"messages": turns, "tools": tools}])
    except UsageError as error:  # the template has no place for them
        shown = own_rendering(tokenizer, turns, tools) or ""
        assert "'reasoning' to `ignore`" in str(error) or (
            "'tools' to `ignore`" in str(error) and "Tells it" not in shown
        )
        ignoring = ExampleReader(tokenizer, ignore=["reasoning", "tools"], report=said.append)
        assert all(any(each.mask) for each in ignoring.demonstrations([{"messages": turns, "tools": tools}]))
        return
    trained = [index for index, turn in enumerate(turns) if "MINE" in str(turn)]
    runs = [span for each in found for span in spans(tokenizer, each)]
    stops = ChatTemplate(tokenizer).stop_ids() | {tokenizer.eos_token_id}
    for index, (context, ids) in zip(trained, runs, strict=True):
        prompt = own_rendering(tokenizer, turns[:index], tools, add_generation_prompt=True)
        text, marks = tokenizer.decode(ids), re.findall(r"MINE-\w", str(turns[index]))
        assert context == tokenizer.encode(prompt, add_special_tokens=False), "another context"
        assert sorted(re.findall(r"(?:MINE|THEIRS)-\w", text)) == sorted(marks), text
        assert ids[-1] in stops and not stops & set(ids[:-1]), f"it stops elsewhere: {text}"
        assert not name.startswith("glm") or ids[-1] != tokenizer.eos_token_id, "it does not open the next turn"
        opened = prompt.rstrip().endswith("<think>")
        assert opened + text.count("<think>") == text.count("</think>") <= 1, f"unbalanced: {text}"
        whole = own_rendering(tokenizer, turns[: index + 1], tools)
        if (
            whole.startswith(prompt)
            and all(mark in whole for mark in marks)
            and "<think>" not in turns[index]["content"]
        ):
            is_balanced = not opened or "</think>" in whole[len(prompt) :]
            without_end = prompt + tokenizer.decode(ids[:-1])
            assert not is_balanced or whole.startswith(without_end), f"{text!r} is not {whole[len(prompt) :]!r}"
