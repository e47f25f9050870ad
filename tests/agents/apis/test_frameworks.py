"""The OpenAI Agents SDK and LangGraph, unchanged, against scripted replies."""

import asyncio

import agents
import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from lit_rlhf.agents.calls import Refusal
from tests.agents.apis.scripted import CALLING, QUESTION, Script, said


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    agents.set_tracing_disabled(True)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def weather(city: str) -> str:
    """Looks up the weather."""
    return f"{len(city)} degrees"


async def agents_sdk(base_url, api_key, *, api, is_streamed, **options):
    http_client = openai.DefaultAsyncHttpxClient(verify=False)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client) as client:
        model_class = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}[api]
        tools = [agents.function_tool(weather)]
        agent = agents.Agent("Forecaster", instructions="Be brief.", tools=tools, model=model_class("policy", client))
        if not is_streamed:
            return (await agents.Runner.run(agent, QUESTION["content"], **options)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION["content"], **options)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def langgraph(base_url, api_key, *, api, is_streamed, **options):
    options |= {"use_responses_api": api == "responses", "streaming": is_streamed}
    async with openai.DefaultAsyncHttpxClient(verify=False) as http_client:
        model = ChatOpenAI(model="policy", base_url=base_url, api_key=api_key, http_async_client=http_client, **options)

        async def ask(state):
            return {"messages": [await model.bind_tools([weather]).ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode([weather]))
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
