"""Episodes on every chat template in TRL's wheel, against the template's own rendering of the same conversation."""

import copy
import functools
import json
import os
import re
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from lit_rlhf import Environment, ExperienceDataModule, Sampling, Step, UsageError
from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.responses import Response, ResponseReader
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.core.concurrency import wait_for
from lit_rlhf.environments.session import ToolRunner
from lit_rlhf.environments.tools import Tasks
from lit_rlhf.generation.backends import Backend
from lit_rlhf.generation.sequence import LiveSequence
from lit_rlhf.rollout.episode import MultiTurnRunner
from tests.chat.common import TEMPLATES, WITHOUT_A_PLACE_FOR_CALLS, assistant, tokenizer_for, user
from tests.environments.common import Player, make_agent
from tests.runs import fit, make_data


def weather(city: str) -> str:
    """Tells it.

    Args:
        city: Where.
    """
    return city.replace("MINE", "THEIRS")


class Talk(Environment):
    def step(self, message):
        return Step(message.replace("MINE", "THEIRS"), done=message.endswith("MINE-z"))


def called(*letters, **fields):
    functions = [{"name": "weather", "arguments": {"city": f"MINE-{letter}"}} for letter in letters]
    calls = [{"type": "function", "function": function} for function in functions]
    results = [{"role": "tool", "name": "weather", "content": f"THEIRS-{letter}"} for letter in letters]
    return [assistant("", tool_calls=calls, **fields), *results]


def said(letter, **fields):
    return [assistant(f"MINE-{letter}", **fields), user(f"THEIRS-{letter}")]


OTHER_FORMATS = re.compile("deepseek|.*gemma|inkling|lfm2|mistral|muse|olmo")
# These end a conversation's last turn with another token than earlier turns. The one that was sampled has to stay.
OTHER_LAST_STOP = {"gptoss": ("<|return|>", "<|end|>"), "olmo3": ("</s>", "<|im_end|>")}
LEAVE_A_CALL_OPEN = {"deepseek_r1_distill_training", "deepseek_r1_distill_v2_training", "deepseekv3_v3_training"}
LAST = assistant("MINE-z")
EPISODES = {
    "calls": [*called("a"), *called("b"), LAST],
    "two calls in a turn": [*called("a", "b"), LAST],
    "users' turns": [*said("a"), *said("b"), LAST],
    "calls and a user's turn": [*called("a"), *said("b"), *called("c"), LAST],
    "stop strings": [*called("a"), *said("b"), LAST],
    "thoughts": [*called("a", reasoning_content="Hm."), *said("b", reasoning_content="So."), LAST],
}


def rendered(tokenizer, turns, tools):
    """By transformers alone, in the first of the ways to write the turns that the template takes."""

    def with_ids(turn):
        calls = (
            {"tool_calls": [{"id": "call00001", **call} for call in turn["tool_calls"]]} if "tool_calls" in turn else {}
        )
        return turn | calls | ({"tool_call_id": "call00001"} if turn["role"] == "tool" else {})

    def as_text(turn):
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in turn.get("tool_calls", ())
        ]
        return (
            turn
            | {
                "tool_calls": calls,
            }
            if calls
            else turn
        )

    def without_text(turn):
        return as_text(turn) | {"content": turn["content"] or None}

    def as_parts(turn):
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}

    for written in (dict, with_ids, as_text, without_text, as_parts):
        try:
            text = tokenizer.apply_chat_template(
                [*map(written, turns)], tools=tools or None, tokenize=False, add_generation_prompt=True
            )
        except Exception:
            continue
        if all(mark in text for mark in re.findall(r"(?:MINE|THEIRS)-\w", str(turns))):
            return text
    return None


def played(tokenizer, script, tasks):
    """Without a model, of which a hundred would take long."""
    (prompt,) = ExperienceDataModule().render([[user("THEIRS-q")]], tokenizer, room=None, tasks=tasks)
    player = Player(script, end="")

    class Scripted(Backend):
        async def generate(self, sequence):
            sampling = Sampling(max_new_tokens=sequence.room)
            return player.sample(SimpleNamespace(tokenizer=tokenizer), [sequence.request()], sampling)[0]

    sequence = LiveSequence(prompt, seed=0, group=0, room=9999, is_single_turn=False)
    runner = MultiTurnRunner(sequence, tasks, ToolRunner(tasks), task_seed=0)
    wait_for(runner.reset())
    runner.begin()
    wait_for(runner.run(Scripted(prompt.turn_format.stop_ids | {tokenizer.eos_token_id})))
    wait_for(runner.session.close())
    return runner.sample(), [ids for ids, _ in player.asked]


def reading(tokenizer, messages):
    """By TRL's response template, as a tokenizer's own. Without one, only the ids between the turns are tested."""
    from trl.chat_template_utils import add_response_schema

    try:
        found = add_response_schema(copy.copy(tokenizer)).response_template
    except ValueError:
        read = iter(map(Response, messages))
        return patch.multiple(ResponseReader, require_calls=lambda self: None, read=lambda *_: next(read))
    return patch.object(tokenizer, "response_template", found, create=True)


def differ(found, expected):
    at = max(0, len(os.path.commonprefix([found, expected])) - 20)  # noqa: RUF071
    return f"{found[at : at + 90]!r} is not {expected[at : at + 90]!r}"


def until_a_stop_string(tokenizer, text):
    """A turn of text stops at its last word, and a call where it closes."""
    if "weather" not in text:
        return text[: text.rindex("MINE-") + len("MINE-a")]
    return tokenizer.decode(tokenizer.encode(text)[:-1]).rstrip()


def check(name, turns, *, by_stop_string=False):
    """Returns whether the template leaves earlier turns as they were, or None if it has no place for them."""
    tokenizer, template = tokenizer_for(name), ChatTemplate(tokenizer_for(name))
    tasks = Tasks([weather] if "tool_calls" in str(turns) else None, Talk)
    tools = [tool.schema for tool in tasks.by_name[""].tools.values()]
    places = [at for at, turn in enumerate(turns) if turn["role"] == "assistant"]
    histories = [[user("THEIRS-q"), *turns[:at]] for at in places]
    prompts = [rendered(tokenizer, history, tools) for history in histories]
    if None in prompts:
        return None
    texts = [
        template.reply(Conversation(history, tools), prompt, turns[at]).text
        for history, prompt, at in zip(histories, prompts, places, strict=True)
    ]
    script = iter([until_a_stop_string(tokenizer, text) for text in texts] if by_stop_string else texts)
    with ExitStack() as patches:
        if tools and OTHER_FORMATS.match(name):
            with pytest.raises(UsageError, match="Give the tokenizer a `response_template`"):
                played(tokenizer, None, tasks)
            patches.enter_context(reading(tokenizer, [turns[at] for at in places]))
        sample, contexts = played(tokenizer, lambda so_far: next(script), tasks)

    def essence(messages):
        return [(each["role"], each["content"], each.get("tool_calls")) for each in messages]

    assert essence(sample.turns.messages) == essence(turns)
    keeps_history = True
    if last_stop := OTHER_LAST_STOP.get(name.partition("_")[0]):
        contexts = [tokenizer.encode(tokenizer.decode(ids).replace(*last_stop)) for ids in contexts]
    for before, text, prompt, context in zip(prompts, texts, prompts[1:], contexts[1:], strict=False):
        keeps_history &= prompt.startswith(before + text[: text.rindex("MINE-")])
        if keeps_history:
            assert context == tokenizer.encode(prompt, add_special_tokens=False), differ(
                tokenizer.decode(context), prompt
            )
        assert tokenizer.decode(context).rpartition("MINE-")[2] == prompt.rpartition("MINE-")[2], differ(
            tokenizer.decode(context).rpartition("MINE-")[2], prompt.rpartition("MINE-")[2]
        )
    return keeps_history


@pytest.mark.parametrize(
    "kind", [kind if kind == "calls" else pytest.param(kind, marks=pytest.mark.lengthy) for kind in EPISODES]
)
@pytest.mark.lengthy
def test_the_joined_ids_are_the_templates_own_rendering(kind):
    """Where a template rewrites earlier turns, as most do with thoughts, only what follows each turn is compared."""
    found, with_calls = {}, "tool_calls" in str(EPISODES[kind])
    for name in (name for name in TEMPLATES if not (with_calls and name in LEAVE_A_CALL_OPEN)):
        try:
            found[name] = check(name, EPISODES[kind], by_stop_string=kind == "stop strings")
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"[:300]
    assert not {name: error for name, error in found.items() if isinstance(error, str)}
    refused = {name.removesuffix("_training") for name, whole in found.items() if whole is None}
    one_call_only = {"gptoss", "llama3_1", "llama3_2"} if kind == "two calls in a turn" else set()
    assert {name for name in refused if not WITHOUT_A_PLACE_FOR_CALLS.fullmatch(name)} == one_call_only
    assert sum(whole is True for whole in found.values()) > (70 if kind == "thoughts" else 90)


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_a_mistake_is_answered_in_a_template_that_needs_a_tools_name(name):
    call = '{"name": "weather", "parameters": [1]}<|eot_id|>'
    turns = iter([call if name == "llama3_1" else " to=functions.weather<|message|>{<|call|>", "MINE-z</s>"])
    sample, contexts = played(tokenizer_for(name), lambda so_far: next(turns), Tasks([weather]))
    assert sample.turns.errors == 1 and "The tool call cannot be read" in tokenizer_for(name).decode(contexts[1])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_nothink", "glm4moe", "llama3_1", "gptoss"])
@pytest.mark.lengthy
def test_no_part_of_a_call_runs(name):
    tokenizer, tasks = tokenizer_for(name), Tasks([weather], max_turns=2)
    history = Conversation([user("THEIRS-q")], [tasks.by_name[""].tools["weather"].schema])
    template = ChatTemplate(tokenizer)
    *whole, stop = tokenizer.encode(
        template.reply(history, template.render(history, to_continue=True), called("a")[0]).text
    )
    ran = []
    for size in range(len(whole) + 1):
        sample, _ = played(tokenizer, lambda so_far, size=size: [*whole[:size], stop], tasks)
        ran += [size] * (sample.turns.calls > sample.turns.errors)
    assert ran and all(not tokenizer.decode(whole[size:]).strip() for size in ran)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "glm4moe", "gptoss", "chatml_tools"])
def test_a_reply_that_spells_control_tokens_stays_text(name):
    tokenizer, template = tokenizer_for(name), ChatTemplate(tokenizer_for(name))
    control = set(tokenizer.added_tokens_decoder)
    history = Conversation([user("THEIRS-q")])
    first = template.reply(history, template.render(history, to_continue=True), called("a")[0]).text

    def context_after(text):
        @functools.wraps(weather)
        def tool(city):
            return text

        return played(tokenizer, lambda so_far: first, Tasks([tool], max_turns=2))[1][1]

    hostile = "".join(tokenizer.convert_ids_to_tokens(sorted(control)))
    found, expected = context_after(hostile), context_after("THEIRS-a")
    assert [token for token in found if token in control] == [token for token in expected if token in control]
    assert tokenizer.decode(found) == tokenizer.decode(expected).replace("THEIRS-a", hostile)


def test_a_template_without_a_place_for_the_runs_tools_names_the_option_to_set():
    with pytest.raises(UsageError, match="no place for the run's `tools`.*data module's `chat_template`"):
        fit(make_agent(tokenizer=tokenizer_for("smollm2"), tools=[weather]), make_data([[user("Hello.")]]))
