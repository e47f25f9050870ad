"""Any arguments, in each call format that can express them, reach the tool unchanged. Otherwise it does not run."""

import dataclasses
import json
import typing

import pydantic
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lit_rlhf.chat.responses import SampledTurn
from lit_rlhf.environments.tools import schema_of
from tests.environments.call_formats import FORMATS, TOOL, format_of, write, written
from tests.environments.common import call, play, replies, says
from tests.reading.common import seeded


def received(name, text):
    """The arguments of each call that would run, and the error reply."""
    _, history, prompt, turn_format = format_of(name)
    message, mistake = turn_format.read(SampledTurn(prompt, text), history.tools)
    return [TOOL.checked(each["function"]["arguments"]) for each in message.get("tool_calls", ())], mistake


INEXPRESSIBLE_IN_GLM = ("</arg_value></tool_call>", "</tool_call><tool_call>")  # they end a call, or start another
markup = st.sampled_from(
    [
        *("</parameter>", "</tool_call>", "<tool_call>", "</arg_value>", "<think>", "</think>", "<|end|>", "to=x"),
        *'\n "\\{}',
        "007",
        "null",
        "True",
    ]
)
texts = st.lists(markup | st.text(max_size=3), max_size=5).map("".join)
numbers = st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    texts | st.integers() | numbers | st.booleans() | st.none(), lambda inner: st.lists(inner, max_size=2)
)
any_arguments = st.fixed_dictionaries(
    {"text": texts},
    optional={
        "count": st.integers(),
        "ratio": numbers,
        "loud": st.booleans(),
        "more": st.dictionaries(texts, values, max_size=2),
    },
)


@pytest.mark.parametrize("name", FORMATS)
@seeded
@given(arguments=any_arguments)
def test_any_arguments_reach_the_tool_unchanged(name, arguments):
    squeezed = "".join(str(arguments).replace("\\n", "").split())
    assume(name != "GLM" or not any(each in squeezed for each in INEXPRESSIBLE_IN_GLM))
    calls, mistake = received(name, written(name, arguments))
    assert (json.dumps(calls, sort_keys=True), mistake) == (json.dumps([arguments], sort_keys=True), "")


def xml(body):
    return f"<tool_call>\n<function=write>\n{body}\n</function>\n</tool_call>"


TEXT, COUNT = "<parameter=text>\nhi\n</parameter>", "<parameter=count>\n3\n</parameter>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("XML", xml(f"{TEXT}\n<parameter=count>\n3")),
        ("XML", xml(f"<parameter=text>\nhi\n{COUNT}")),
        ("XML", xml("<parameter=text>hi<parameter=count>3</parameter>")),
        ("XML", xml(f"{TEXT}\n</function>\n<function=write>\n{COUNT}")),
        ("XML", xml("<parameter=text>\nhi") + "\n" + xml(TEXT)),
        ("XML", xml(f"{TEXT}\n{TEXT}")),
        ("XML", xml(f"{TEXT}\ncount=3")),
        ("XML", xml('{"text": "hi"}')),
        ("GLM", "<tool_call>write\n<arg_key>text</arg_key>\n<arg_value>hi\n</tool_call>"),
        (
            "GLM",
            "<tool_call>write\n<arg_key>text</arg_key><arg_value>hi</arg_value><arg_key>count</arg_key></tool_call>",
        ),
        ("Hermes", '<tool_call>{"name": "write", "args": {"text": "hi"}}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "write", "arguments": {"text": "hi"}, "count": 3}</tool_call>'),
        ("Hermes", '<tool_call>{"name": "write", "arguments": {"text": "hi", "text": "ho"}}</tool_call>'),
        ("Hermes", call("write", text="hi").replace("}}", '}} {"name": "write"}')),
        ("Llama", '{"name": "write", "parameters": {"text": "hi"}, "arguments": {"count": 3}}'),
        ("Llama", '{"name": "write", "parameters": {"text": "hi", "text": "ho"}}'),
    ],
)
def test_a_call_of_which_a_part_would_be_lost_does_not_run(name, text):
    calls, mistake = received(name, text)
    assert not calls and mistake.startswith("The tool call cannot be read")


def test_hermes_json_with_parameters_gives_the_arguments_as_written():
    text = '<tool_call>{"name": "write", "parameters": {"text": "hi", "count": 3}}</tool_call>'
    assert received("Hermes", text) == ([{"text": "hi", "count": 3}], "")


def test_a_call_inside_reasoning_is_no_call():
    thought = f"<think>Perhaps {call('write', text='no')}</think>"
    assert received("Hermes", thought + call("write", text="yes")) == ([{"text": "yes"}], "")


@pytest.mark.parametrize("depth", [100, 500, 5000])
def test_a_deeply_nested_call_gets_an_error_reply(depth):
    text = call("write", text="a", more={"x": None}).replace("null", "[" * depth + "]" * depth)
    options = {"context": 20_000, "sampling": {"max_new_tokens": 15_000}}
    assert replies(play(says(text, "Oh."), tools=[write], **options))[0].startswith(
        "Error: The tool call cannot be read"
    )


class Place(pydantic.BaseModel):
    city: str
    title: str = ""


class Spot(typing.TypedDict):
    city: str
    title: typing.NotRequired[str]


@dataclasses.dataclass
class Site:
    city: str
    title: str = ""


@pytest.mark.parametrize("kind", [Place, Spot, Site])
def test_a_structured_hint_gives_a_schema_and_arrives_in_its_type(kind):
    got = []

    def visit(places: list[kind] | None) -> kind:
        """Visits."""
        got.append(places)

    schema = schema_of(visit)["function"]["parameters"]["properties"]["places"]
    assert schema["anyOf"][0]["items"]["properties"].keys() == {"city", "title"} and "$" not in json.dumps(schema)
    calls = (call("visit", places=[place]) for place in ({"city": "Oslo"}, {"city": "Oslo", "floor": 2}, {}))
    sample = play(says(*calls, "Oh."), tools=[visit])
    assert got == [[kind(city="Oslo")]]
    assert [reply.startswith("Error: the argument 'places'") for reply in replies(sample)] == [False, True, True]
