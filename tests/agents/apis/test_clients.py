"""The three chat APIs and the token-level route, called by the real clients of OpenAI and Anthropic."""

import base64
import io
import json

import anthropic
import openai
import PIL.Image
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from lit_rlhf.agents.calls import Refusal
from lit_rlhf.chat.conversation import marks_in
from tests.agents.apis.scripted import CALLING, FUNCTION, PARAMETERS, QUESTION, TOOL, Script, said, tool_call


class Chat:
    """An agent's loop in one API. It sends each reply back as the client's own objects."""

    error = openai.APIStatusError

    def __init__(self, script, is_streamed=False):
        self.client = script.openai()
        self.is_streamed = is_streamed
        self.history = [{"role": "system", "content": "Be brief."}, QUESTION]

    def ask(self, **options):
        request = {"model": "tiny:judge", "messages": self.history, "tools": [TOOL], **options}
        if self.is_streamed:
            request["tools"] = [{"type": "function", "function": FUNCTION | {"strict": True}}]
            with self.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                response = stream.get_final_completion()
        else:
            response = self.client.chat.completions.create(**request)
        message = response.choices[0].message
        self.history.append(message)
        for call in message.tool_calls or ():
            self.history.append({"role": "tool", "tool_call_id": call.id, "content": f"{call.id} is warm"})
        self.history.append({"role": "user", "content": "Go on."})
        return response


class Responses:
    error = openai.APIStatusError

    def __init__(self, script, is_streamed=False):
        self.client = script.openai()
        self.is_streamed = is_streamed
        self.request = {"model": "tiny:judge", "instructions": "Be brief.", "input": [QUESTION]}

    def ask(self, **options):
        request = self.request | {"tools": [{"type": "function", "strict": False, **FUNCTION}], **options}
        if self.is_streamed:
            with self.client.responses.stream(**request) as stream:
                response = stream.get_final_response()
        else:
            response = self.client.responses.create(**request)
        self.carry_over(response)
        for item in response.output:
            if item.type == "function_call":
                result = {"type": "function_call_output", "call_id": item.call_id, "output": f"{item.call_id} is warm"}
                self.request["input"].append(result)
        self.request["input"].append({"role": "user", "content": [{"type": "input_text", "text": "Go on."}]})
        return response

    def carry_over(self, response):
        self.request["input"] += response.output


class ResponsesByPreviousId(Responses):
    def carry_over(self, response):
        self.request |= {"previous_response_id": response.id, "input": []}


class ResponsesByReference(Responses):
    def carry_over(self, response):
        self.request["input"] += [{"type": "item_reference", "id": item.id} for item in response.output]


class Messages:
    error = anthropic.APIStatusError

    def __init__(self, script, is_streamed=False):
        self.client = script.anthropic()
        self.is_streamed = is_streamed
        self.history = [QUESTION]

    def ask(self, **options):
        tool = {"name": "weather", "description": FUNCTION["description"], "input_schema": PARAMETERS}
        request = {"model": "tiny:judge", "system": "Be brief.", "messages": self.history, "tools": [tool]}
        request |= {"max_tokens": 99, "thinking": {"type": "adaptive"}, **options}
        if self.is_streamed:
            with self.client.messages.stream(**request) as stream:
                response = stream.get_final_message()
        else:
            response = self.client.messages.create(**request)
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": f"{block.id} is warm"}
            for block in response.content
            if block.type == "tool_use"
        ]
        self.history.append({"role": "assistant", "content": response.content})
        self.history.append({"role": "user", "content": [*results, {"type": "text", "text": "Go on."}]})
        return response


REPLIES = [
    CALLING,
    said("", tool_calls=[tool_call("call_c")]),
    said("", reasoning_content="Only a thought."),
    said("", reasoning_content="Hm.", tool_calls=[tool_call("call_d", deep={"a": [1, 2.5, None, True]}, big=10**20)]),
    said(""),
    said("data: [DONE]\n\n <|im_end|> \u2028 😀\\u0041 "),
]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", [Chat, Responses, ResponsesByPreviousId, ResponsesByReference, Messages])
def test_a_reply_that_is_sent_back_is_read_as_the_message_that_was_given(server, api, is_streamed):
    with Script(server, *REPLIES) as script:
        agent = api(script, is_streamed)
        for _ in range(len(REPLIES) + 1):
            agent.ask()
    expected = [{"role": "system", "content": "Be brief."}, QUESTION]
    for reply in REPLIES:
        expected.append(reply)
        for call in reply.get("tool_calls", ()):
            result = {"role": "tool", "content": f"{call['id']} is warm", "tool_call_id": call["id"], "name": "weather"}
            expected.append(result)
        expected.append({"role": "user", "content": "Go on."})
    last = script.calls[-1]
    assert last.conversation == expected
    assert last.conversation.tools == [TOOL]
    assert last.model == "tiny:judge"
    assert script.refusals == []


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_api_counts_tokens_in_its_own_way(server, is_streamed):
    with Script(server) as script:
        chat, responses, messages = (api(script, is_streamed).ask().usage for api in (Chat, Responses, Messages))
    assert (chat.prompt_tokens, chat.completion_tokens, chat.total_tokens) == (20, 3, 23)
    assert (chat.prompt_tokens_details.cached_tokens, chat.completion_tokens_details.reasoning_tokens) == (8, 2)
    assert (responses.input_tokens, responses.output_tokens, responses.total_tokens) == (20, 3, 23)
    assert (responses.input_tokens_details.cached_tokens, responses.output_tokens_details.reasoning_tokens) == (8, 2)
    assert (messages.input_tokens, messages.cache_read_input_tokens, messages.output_tokens) == (12, 8, 3)


BODIES = {
    "chat/completions": {"model": "tiny", "messages": [QUESTION]},
    "responses": {"model": "tiny", "input": "How warm is it?"},
    "messages": {"model": "tiny", "messages": [QUESTION], "max_tokens": 9},
    "inference/v1/generate": {"model": "tiny", "token_ids": [1, 2], "sampling_params": {"logprobs": 1}},
}
THINKING = {"thinking": {"type": "adaptive"}}


@pytest.mark.parametrize(
    ("route", "options", "whole", "event"),
    [
        ("chat/completions", {"stream_options": {"include_usage": True}}, ChatCompletion, ChatCompletionChunk),
        ("responses", {}, Response, ResponseStreamEvent),
        ("messages", THINKING, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ],
)
@pytest.mark.parametrize("finish", ["tool_calls", "length"])
def test_responses_and_events_are_valid_by_the_clients_own_types(server, route, options, whole, event, finish):
    """The Python clients build their objects without validation, but clients in other languages do validate."""
    with Script(server, CALLING, finish=finish) as script:
        body = script.http.post(route, json=BODIES[route] | options).json()
        stream = script.http.post(route, json=BODIES[route] | options | {"stream": True})
    assert whole.model_validate(body).id.endswith("r0")
    assert stream.headers["content-type"].startswith("text/event-stream")
    events = [json.loads(line[6:]) for line in stream.text.split("\n") if line.startswith("data: {")]
    assert len(TypeAdapter(list[event]).validate_python(events)) >= 7


def test_the_deltas_of_a_streamed_response_add_up_to_its_items(server):
    with Script(server, CALLING) as script:
        events = list(script.openai().responses.create(model="tiny", input="Hi", stream=True))
    deltas = [(event.type, event.output_index, event.delta) for event in events if event.type.endswith(".delta")]
    assert deltas == [
        ("response.reasoning_text.delta", 0, "Two cities."),
        ("response.output_text.delta", 1, "I will look."),
        ("response.function_call_arguments.delta", 2, '{"city": "Oslo"}'),
        ("response.function_call_arguments.delta", 3, '{"city": "Zürich \\"☃\\"\\n"}'),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))


@pytest.mark.parametrize("route", BODIES)
def test_a_response_follows_from_the_reply_alone(server, route):
    texts = []
    for _ in range(2):
        with Script(server, CALLING) as script:
            texts.append(script.http.post(route, json=BODIES[route] | {"stream": True}).text)
    assert texts[0] == texts[1]
    assert "r0" in texts[0]


@pytest.mark.parametrize(
    ("finish", "stop_string", "expected"),
    [
        ("stop", None, ("stop", "completed", "end_turn")),
        ("stop_string", "END", ("stop", "completed", "stop_sequence")),
        ("tool_calls", None, ("tool_calls", "completed", "tool_use")),
        ("length", None, ("length", "incomplete", "max_tokens")),
    ],
)
def test_each_api_says_why_the_reply_ended(server, finish, stop_string, expected):
    with Script(server, finish=finish, stop_string=stop_string) as script:
        chat, response, message = Chat(script).ask(), Responses(script).ask(), Messages(script, True).ask()
    assert (chat.choices[0].finish_reason, response.status, message.stop_reason) == expected
    assert message.stop_sequence == stop_string


def test_limits_and_the_choice_of_tools_reach_the_call_and_sampling_settings_are_accepted(server):
    no_calls = {"tool_choice": "none", "parallel_tool_calls": False, "temperature": 0, "top_p": 0.5}
    with Script(server) as script:
        Chat(script).ask()
        Chat(script).ask(max_tokens=9, max_completion_tokens=7, stop="END", seed=1, n=1, **no_calls)
        Responses(script).ask(max_output_tokens=7, reasoning={"effort": "low"}, **no_calls)
        Messages(script).ask(max_tokens=7, stop_sequences=["END", "X"], tool_choice={"type": "none"})
        Messages(script).ask(tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [(call.max_tokens, call.stop, call.may_call_tools, call.may_call_several) for call in script.calls] == [
        (None, (), True, True),
        (7, ("END",), False, False),
        (7, (), False, False),
        (7, ("END", "X"), False, True),
        (99, (), True, False),
    ]


def test_anthropics_reply_starts_with_its_text_unless_thinking_is_enabled(server):
    with Script(server, CALLING) as script:
        assert Messages(script).ask(thinking=anthropic.omit).content[0].text == "I will look."


def test_anthropics_adjacent_messages_are_one_turn_and_a_failed_tool_says_so(server):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "No"}]}
    messages = [QUESTION, QUESTION, said("Wait."), said([use]), {"role": "user", "content": [result]}]
    with Script(server) as script:
        script.http.post("messages", json=BODIES["messages"] | {"messages": messages})
    assert script.calls[0].conversation == [
        {"role": "user", "content": "How warm is it?\nHow warm is it?"},
        said("Wait.", tool_calls=[tool_call("a")]),
        {"role": "tool", "content": "Error: No", "tool_call_id": "a", "name": "weather"},
    ]


def test_anthropics_prefill_and_its_reply_come_back_as_the_text_that_was_written(server):
    messages = [QUESTION, said('{"degr'), said([{"type": "text", "text": 'ees": 3}'}]), QUESTION]
    with Script(server) as script:
        script.http.post("messages", json={"messages": messages})
    assert script.calls[0].conversation == [QUESTION, said('{"degrees": 3}'), QUESTION]


def test_a_last_message_of_the_assistant_is_continued_where_the_api_says_so(server):
    messages = [QUESTION, said("It is")]
    with Script(server) as script:
        script.http.post("messages", json={"messages": messages})
        script.http.post("chat/completions", json={"messages": messages, "continue_final_message": True})
        script.http.post("chat/completions", json={"messages": [QUESTION, said("It is", prefix=True)]})
        script.http.post("chat/completions", json={"messages": messages})
        script.http.post("responses", json={"input": messages})
    assert [call.continues for call in script.calls] == [True, True, True, False, False]
    assert all(call.conversation == messages for call in script.calls)


def test_reasoning_that_comes_back_as_an_id_alone_is_restored(server):
    with Script(server, said("Warm.", reasoning_content="Sun.")) as script:
        reasoning, message = script.http.post("responses", json=BODIES["responses"]).json()["output"]
        items = [QUESTION, {"type": "reasoning", "id": reasoning["id"], "summary": []}, message, QUESTION]
        script.http.post("responses", json={"input": items})
    assert script.calls[1].conversation[1] == said("Warm.", reasoning_content="Sun.")


def test_only_the_episodes_own_stored_responses_can_be_referred_to(server):
    with Script(server) as first, Script(server) as second:
        stored = first.openai().responses.create(model="tiny", input="Hi", instructions="Be brief.")
        unstored = first.openai().responses.create(model="tiny", input="Hi", store=False)
        for script, response_id in [(second, stored.id), (first, unstored.id)]:
            with pytest.raises(openai.BadRequestError, match="no stored response of this episode"):
                script.openai().responses.create(model="tiny", input="And?", previous_response_id=response_id)
        with pytest.raises(openai.BadRequestError, match="no item of this episode"):
            second.openai().responses.create(model="tiny", input=[{"id": stored.output[0].id}])
        first.openai().responses.create(model="tiny", input="And?", previous_response_id=stored.id)
    assert [turn["content"] for turn in first.calls[-1].conversation] == ["Hi", "Warm.", "And?"]
    assert second.calls == []


def png(colour):
    file = io.BytesIO()
    PIL.Image.new("RGB", (4, 3), colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def with_image(route, url):
    """Return a request whose message is a text, an image and a text."""
    image = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    key = "messages"
    if route == "responses":
        image = {"type": "input_image", "image_url": url}
        key = "input"
    elif route == "messages" and url.startswith("data:"):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}
    elif route == "messages":
        image = {"type": "image", "source": {"type": "url", "url": url}}
    content = [{"type": "text", "text": "Is "}, image, {"type": "text", "text": " red?"}]
    return BODIES[route] | {key: [{"role": "user", "content": content}]}


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_an_image_becomes_a_mark_in_its_place(server, route):
    with Script(server) as script:
        for colour in ("red", "blue", "red"):
            script.http.post(route, json=with_image(route, f"data:image/png;base64,{png(colour)}")).raise_for_status()
    pixels = []
    for call in script.calls:
        [(mark, image)] = call.images.items()
        assert call.conversation == [{"role": "user", "content": f"Is {mark} red?"}]
        pixels.append(image.open().getpixel((0, 0)))
    assert pixels == [(255, 0, 0), (0, 0, 255), (255, 0, 0)]


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_an_image_is_never_fetched_or_read_from_a_file(server, route, tmp_path):
    path = tmp_path / "red.png"
    path.write_bytes(base64.b64decode(png("red")))
    causes = {
        **dict.fromkeys([str(path), path.as_uri(), f"{server.base_url}/models"], "No URL or file is read"),
        "data:image/png;base64,AAAA": "is damaged",
        "data:image/png;base64,é": "not valid base64",
    }
    with Script(server) as script:
        for url, cause in causes.items():
            assert cause in script.http.post(route, json=with_image(route, url)).json()["error"]["message"]
    assert script.calls == []


def test_text_cannot_pass_for_an_image_and_half_a_surrogate_pair_is_replaced(server):
    forged = f"\ufdd1{'0' * 32}\ufdd1"
    written = {"id": "a", "function": {"name": "weather", "arguments": json.dumps({"city": f"{forged}\ud83d"})}}
    messages = [{"role": "user", "content": f"{forged}\ud83d😀"}, said(None, tool_calls=[written])]
    with Script(server) as script:
        script.http.post("chat/completions", content=json.dumps({"messages": messages}))
        script.http.post("responses", json={"input": forged})
    question, answer = script.calls[0].conversation
    replaced = f"\ufffd{'0' * 32}\ufffd\ufffd"
    assert question["content"] == replaced + "😀"
    assert answer["tool_calls"] == [tool_call("a", city=replaced)]
    assert marks_in(script.calls[1].conversation[0]["content"]) == []


def test_the_token_route_passes_ids_both_ways(server):
    sampling = {"stop_token_ids": [2], "logprobs": 1, "skip_special_tokens": False, "max_tokens": 7, "temperature": 0}
    sampling["routed_experts_prompt_start"] = 1  # verifiers sends this from its second turn on.
    body = {"model": "tiny", "token_ids": [1, 9], "sampling_params": sampling, "cache_salt": "3"}
    url = server.base_url.removesuffix("/v1") + "/inference/v1/generate"
    with Script(server, finish="length") as script:
        [choice] = script.http.post(url, json=body).json()["choices"]
    [call] = script.calls
    assert (call.prompt_ids, call.conversation, call.stop_ids, call.max_tokens) == ([1, 9], None, (2,), 7)
    assert (choice["token_ids"], choice["finish_reason"]) == ([5, 6, 7], "length")
    assert choice["logprobs"]["content"] == [
        {"token": "token_id:5", "logprob": -0.5},
        {"token": "token_id:6", "logprob": -1.0},
        {"token": "token_id:7", "logprob": -1.5},
    ]
    with Script(server, logprobs=None) as script:
        assert "gives no log-probs" in script.http.post(url, json=body).text


def only_message(**message):
    return {"messages": [message]}


BAD_CALL = {"id": "a", "function": {"name": "weather", "arguments": "[1]"}}
REFUSED = [
    ("chat/completions", {"n": 2}, "`n` cannot be 2"),
    ("chat/completions", {"tool_choice": "required"}, "`tool_choice` cannot be"),
    ("chat/completions", {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, "`tool_choice`"),
    ("chat/completions", {"response_format": {"type": "json_object"}}, "`response_format` cannot be"),
    ("chat/completions", {"logit_bias": {"5": 100}}, "`logit_bias`"),
    ("chat/completions", {"logprobs": True}, "`logprobs`"),
    ("chat/completions", {"modalities": ["text", "audio"]}, "`modalities`"),
    ("chat/completions", {"web_search_options": {}}, "`web_search_options`"),
    ("chat/completions", {"functions": [FUNCTION]}, "`functions` is not supported"),
    ("chat/completions", {"guided_regex": "a+"}, "`guided_regex` is not supported"),
    ("chat/completions", {"chat_template_kwargs": {"enable_thinking": False}}, "data module"),
    ("chat/completions", {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "`tools[0].type`"),
    ("chat/completions", {"tools": [{"type": "function"}]}, "`tools[0].function.name` is missing"),
    ("chat/completions", {"continue_final_message": True}, "must be the assistant's"),
    ("chat/completions", {"add_generation_prompt": False}, "`add_generation_prompt`"),
    ("chat/completions", {"max_tokens": 0}, "at least 1"),
    ("chat/completions", {"max_tokens": True}, "must be an integer"),
    ("chat/completions", {"stop": [1]}, "`stop` must be"),
    ("chat/completions", {"messages": []}, "no messages"),
    ("chat/completions", {"messages": ["Hi"]}, "`messages[0]` must be an object"),
    ("chat/completions", only_message(role="robot", content="Hi"), "the role 'robot'"),
    ("chat/completions", only_message(role="user", content=[{"type": "input_audio"}]), "only text and images"),
    ("chat/completions", only_message(role="assistant", tool_calls=[BAD_CALL]), "must be a JSON object"),
    ("responses", {"tool_choice": "required"}, "`tool_choice`"),
    ("responses", {"text": {"format": {"type": "json_schema"}}}, "`text.format`"),
    ("responses", {"tools": [{"type": "web_search"}]}, "`tools[0].type`"),
    ("responses", {"truncation": "auto"}, "`truncation`"),
    ("responses", {"background": True}, "`background`"),
    ("responses", {"conversation": "conv_1"}, "`conversation`"),
    ("responses", {"prompt": {"id": "pmpt_1"}}, "`prompt` is not supported"),
    ("responses", {"include": ["message.output_text.logprobs"]}, "`include`"),
    ("responses", {"input": [{"type": "computer_call"}]}, "'computer_call'"),
    ("responses", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "no item of this episode"),
    ("messages", {"tool_choice": {"type": "any"}}, "`tool_choice.type`"),
    ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "`output_config.format`"),
    ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "`tools[0].type`"),
    ("messages", {"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
    ("messages", {"messages": [QUESTION, said([{"type": "thinking", "thinking": "Hm"}])]}, "must hold only text"),
    ("messages", only_message(role="user", content=[{"type": "document"}]), "only text and images"),
    ("inference/v1/generate", {"token_ids": []}, "at least one token"),
    ("inference/v1/generate", {"token_ids": [1, -1]}, "whole numbers"),
    ("inference/v1/generate", {"features": {"mm_hashes": {}}}, "no images"),
    ("inference/v1/generate", {"sampling_params": {"n": 2}}, "`sampling_params.n`"),
    ("inference/v1/generate", {"sampling_params": {"bad_words": ["a"]}}, "`sampling_params.bad_words`"),
]


@pytest.mark.parametrize(("route", "changes", "cause"), REFUSED)
def test_what_cannot_be_honoured_gets_the_apis_own_error_and_is_reported(server, route, changes, cause):
    with Script(server) as script:
        response = script.http.post(route, json=BODIES[route] | changes)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert ("type" in response.json()) == (route == "messages")
    assert cause in error["message"]
    assert script.refusals == [error["message"]]
    assert script.calls == []


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", [Chat, Responses, Messages])
@pytest.mark.parametrize(
    ("error", "name"),
    [
        (Refusal("context_length", "It has 600 tokens."), "BadRequestError"),
        (Refusal("episode_limit", "It has made 9 calls."), "PermissionDeniedError"),
        (KeyError("a fault of ours"), "InternalServerError"),
    ],
)
def test_a_call_that_fails_raises_the_clients_own_error_and_is_not_retried(server, api, is_streamed, error, name):
    with Script(server, error) as script, pytest.raises(api.error, match=error.args[0]) as raised:
        api(script, is_streamed).ask()
    assert type(raised.value).__name__ == name
    assert len(script.calls) == 1
    assert ["Traceback" in refusal for refusal in script.refusals] == [True] * isinstance(error, KeyError)


def test_an_overlong_prompt_has_the_code_and_the_words_that_agents_look_for(server):
    with Script(server, Refusal("context_length", "It has 600 tokens.")) as script:
        for api in (Chat, Responses):
            with pytest.raises(openai.BadRequestError, match="context_length_exceeded: It has") as raised:
                api(script).ask()
            assert raised.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            Messages(script).ask()


def test_both_clients_can_list_the_model(server):
    with Script(server) as script:
        [listed] = script.openai().models.list()
        [also_listed] = script.anthropic().models.list()
        assert script.openai().models.retrieve("tiny:judge").id == "tiny:judge"
    assert (listed.id, listed.max_model_len, also_listed.id, also_listed.max_input_tokens) == ("tiny", 512, "tiny", 512)
