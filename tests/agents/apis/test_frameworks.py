"""The OpenAI Agents SDK and LangGraph, unchanged: against scripted replies, and as the agent of a run."""

import asyncio

import agents
import anthropic
import openai
import pytest
import torch
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from lit_rlhf import GRPO, PPO, Sampling
from lit_rlhf.agents.calls import Refusal
from tests.agents.apis.scripted import CALLING, QUESTION, Script, said
from tests.agents.episodes import letters
from tests.environments.common import call as written_call
from tests.environments.common import make_agent, roll_out, save_caller, says
from tests.runs import fit, make_data


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    agents.set_tracing_disabled(True)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def weather(city: str) -> str:
    """Looks up the weather."""
    return f"{len(city)} degrees"


def look_up() -> str:
    """Looks up."""
    return "Nothing."


async def agents_sdk(base_url, api_key, *, api, is_streamed, tool=weather, **options):
    http_client = openai.DefaultAsyncHttpxClient(verify=False)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as client:
        model_class = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}[api]
        tools = [agents.function_tool(tool)]
        agent = agents.Agent("Forecaster", instructions="Be brief.", tools=tools, model=model_class("policy", client))
        if not is_streamed:
            return (await agents.Runner.run(agent, QUESTION["content"], **options)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION["content"], **options)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def langgraph(base_url, api_key, *, api, is_streamed, tool=weather, **options):
    options |= {"use_responses_api": api == "responses", "streaming": is_streamed}
    async with openai.DefaultAsyncHttpxClient(verify=False) as http_client:
        model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key, http_async_client=http_client, **options)

        async def ask(state):
            return {"messages": [await model.bind_tools([tool]).ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode([tool]))
        graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        state = await graph.compile().ainvoke({"messages": [("system", "Be brief."), QUESTION]})
    return state["messages"][-1].text


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("framework", "api", "options"),
    [
        (agents_sdk, "chat", {}),
        (agents_sdk, "responses", {}),
        (agents_sdk, "responses", {"auto_previous_response_id": True}),
        (langgraph, "chat", {}),
        (langgraph, "responses", {}),
        (langgraph, "responses", {"use_previous_response_id": True}),
    ],
)
def test_an_agent_runs_parallel_calls_and_sends_back_the_turn_that_it_was_given(
    server, framework, api, options, is_streamed
):
    with Script(server, CALLING, said("Mild.", reasoning_content="Both are.")) as script:
        answer = asyncio.run(framework(server.base_url, script.key, api=api, is_streamed=is_streamed, **options))
    assert answer == "Mild."
    assert script.refusals == []
    first, second = (call.conversation for call in script.calls)
    assert first == [{"role": "system", "content": "Be brief."}, QUESTION]
    assert [tool["function"]["name"] for tool in first.tools] == ["weather"]
    assert second.tools == first.tools
    turn = dict(CALLING)
    if api == "chat":  # Both frameworks drop reasoning in this API.
        del turn["reasoning_content"]
    assert second == [
        *first,
        turn,
        {"role": "tool", "content": "4 degrees", "tool_call_id": "call_a", "name": "weather"},
        {"role": "tool", "content": "11 degrees", "tool_call_id": "call_b", "name": "weather"},
    ]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("framework", "error"), [(agents_sdk, openai.BadRequestError), (langgraph, ContextOverflowError)]
)
def test_an_overlong_prompt_raises_the_error_on_which_agents_summarise(server, framework, error, api, is_streamed):
    with Script(server, Refusal("context_length", "It has 600 tokens.")) as script, pytest.raises(error) as raised:
        asyncio.run(framework(server.base_url, script.key, api=api, is_streamed=is_streamed))
    assert raised.value.code == "context_length_exceeded"
    assert len(script.calls) == 1


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("policy"))


def train(policy, agent, algorithm=GRPO):
    module = algorithm(policy, letters, agent=agent, group_size=4, seed=0, sampling=Sampling(max_new_tokens=150))
    return fit(module, make_data(["ab"], prompts_per_round=1))


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("framework", "api", "is_streamed", "algorithm"),
    [
        (agents_sdk, "chat", True, GRPO),
        (agents_sdk, "responses", False, PPO),
        (langgraph, "chat", False, PPO),
        (langgraph, "responses", True, GRPO),
    ],
)
def test_a_frameworks_tool_loop_trains_as_one_sequence(policy, framework, api, is_streamed, algorithm):
    async def agent(base_url, api_key):
        return await framework(base_url, api_key, api=api, is_streamed=is_streamed, tool=look_up)

    recorder = train(policy, agent, algorithm)
    [metrics] = recorder.metrics
    assert (metrics["episode/branches"], metrics["ended/fault"]) == (1, 0)
    assert metrics["episode/turns"] > 1
    assert metrics["policy/sampler_gap"] < 1e-5
    assert any(gradient.any() for gradient in recorder.gradients[0].values())


SCHEMA = {"type": "object", "properties": {}}


def by_chat(base_url, api_key, model, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=openai.DefaultHttpxClient(verify=False))
    history = [{"role": "user", "content": prompt}]
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]
    for _ in range(3):
        reply = client.chat.completions.create(model=model, messages=history, tools=tools, max_tokens=6)
        message = reply.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "No."} for call in message.tool_calls or ()]
        history += [message, *(results or [{"role": "user", "content": "Go on."}])]


def by_responses(base_url, api_key, model, prompt):
    client = openai.OpenAI(base_url=base_url, api_key=api_key, http_client=openai.DefaultHttpxClient(verify=False))
    request = {"input": prompt, "tools": [{"type": "function", "name": "look_up", "parameters": SCHEMA}]}
    for _ in range(3):
        reply = client.responses.create(model=model, max_output_tokens=6, **request)
        calls = [item for item in reply.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "No."} for call in calls]
        request |= {"input": results or "Go on.", "previous_response_id": reply.id}


def by_messages(base_url, api_key, model, prompt):
    http_client = anthropic.DefaultHttpxClient(verify=False)
    client = anthropic.Anthropic(base_url=base_url, api_key=api_key, http_client=http_client)
    history = [{"role": "user", "content": prompt}]
    tools = [{"name": "look_up", "input_schema": SCHEMA}]
    for _ in range(3):
        with client.messages.stream(model=model, messages=history, tools=tools, max_tokens=6) as stream:
            blocks = stream.get_final_message().content
        calls = [block for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "No."} for call in calls]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or "Go on."}]


@pytest.mark.lengthy
def test_one_agent_in_three_apis_gives_one_run(policy):
    first, *others = (train(policy, agent) for agent in (by_chat, by_responses, by_messages))
    [metrics] = first.metrics
    assert (metrics["episode/branches"], metrics["ended/fault"]) == (1, 0)
    assert metrics["tools/calls"] > 0
    assert any(gradient.any() for gradient in first.gradients[0].values())
    for other in others:
        assert torch.equal(other.rounds[0].ids, first.rounds[0].ids)
        torch.testing.assert_close(other.gradients, first.gradients)


def test_an_agent_that_summarises_on_langchains_overflow_goes_on_and_is_scored():
    errors = []

    def agent(base_url, api_key, model):
        http_client = openai.DefaultHttpxClient(verify=False)
        chat = ChatOpenAI(model=model, base_url=base_url, api_key=api_key, http_client=http_client)
        try:
            return chat.invoke("long " * 100).text
        except ContextOverflowError as error:
            errors.append(str(error))
            return chat.invoke("short").text

    module = make_agent(says("aa"), letters, agent=agent, context=256, sampling=Sampling(max_new_tokens=50))
    [[sample]] = roll_out(module)
    assert (sample.text, sample.turns.ended, sample.score.total) == ("aa", "answer", pytest.approx(2.2))
    assert "This model's maximum context length is 256" in errors[0]  # LiteLLM looks for these words.


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("framework", [agents_sdk, langgraph])
def test_an_episode_whose_reply_is_cut_by_our_limit_is_scored(framework, api, is_streamed):
    """The Agents SDK raises for a reply that is incomplete, or that has only reasoning."""

    async def agent(base_url, api_key):
        return await framework(base_url, api_key, api=api, is_streamed=is_streamed)

    module = make_agent(says("<think>" + "a" * 99), letters, agent=agent, sampling=Sampling(max_new_tokens=50))
    [[sample]] = roll_out(module)
    assert sample.turns.ended == "max_tokens"
    assert sample.score.total is not None


@pytest.mark.parametrize(("text", "ended"), [("a" * 99, "max_tokens"), (written_call("unknown"), "done")])
def test_the_agents_sdks_error_for_a_cut_reply_or_an_unknown_tool_is_scored(text, ended):
    async def agent(base_url, api_key):
        config = agents.RunConfig(model_settings=agents.ModelSettings(max_tokens=60))
        return await agents_sdk(base_url, api_key, api="responses", is_streamed=False, run_config=config)

    [[sample]] = roll_out(make_agent(says(text), letters, agent=agent))
    assert sample.turns.ended == ended
    assert sample.score.total is not None
