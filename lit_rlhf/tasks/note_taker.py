"""A LangGraph agent that replaces its history by a short note, and then answers a question from that note alone.

It is an ordinary client of an OpenAI-compatible server, and imports nothing from lit_rlhf.
"""

from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, RemoveMessage, SystemMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.runtime import Runtime
from pydantic import SecretStr

NOTE_TOKENS = 8
ANSWER_TOKENS = 10
HOW_TO_TAKE_NOTES = [
    SystemMessage("Shorten each message to a note."),
    HumanMessage("Hello! Lunch is at noon. I like your hat."),
    AIMessage("Lunch is at noon."),
]


class State(MessagesState):
    question: str
    note: str


@dataclass
class Context:
    llm: ChatOpenAI


def new_history(note: str, question: str) -> list[AnyMessage]:
    """Return all that the model reads when it answers."""
    return [SystemMessage("Answer briefly."), HumanMessage(f"{note}\n\nQuestion: {question}")]


async def take_note(state: State, runtime: Runtime[Context]) -> dict[str, Any]:
    """Replace the history by the model's note of it. The model has not seen the question yet."""
    note = await runtime.context.llm.ainvoke([*HOW_TO_TAKE_NOTES, *state["messages"]], max_tokens=NOTE_TOKENS)
    history = new_history(note.text, state["question"])
    return {"note": note.text, "messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *history]}


async def reply(state: State, runtime: Runtime[Context]) -> dict[str, Any]:
    """Answer from the new history."""
    return {"messages": [await runtime.context.llm.ainvoke(state["messages"], max_tokens=ANSWER_TOKENS)]}


GRAPH = StateGraph(State, Context).add_sequence([take_note, reply]).add_edge(START, "take_note").compile()


async def answer_from_note(base_url: str, api_key: str, model: str, message: str, question: str) -> dict[str, str]:
    """Read a message, keep only a note of it, and answer a question. Return the note and the answer."""
    llm = ChatOpenAI(base_url=base_url, api_key=SecretStr(api_key), model=model)
    start = State(messages=[HumanMessage(message)], question=question, note="")
    end = await GRAPH.ainvoke(start, context=Context(llm))
    return {"note": end["note"], "answer": end["messages"][-1].text}
