"""OpenAI's Responses API. One turn of the assistant is several *items*: its reasoning, its text and each tool call."""

from collections.abc import Iterator

from lit_rlhf.agents.apis.exchange import (
    CREATED,
    SAMPLING_OPTIONS,
    SERVICE_OPTIONS,
    UNCONSTRAINED,
    Exchange,
    Fields,
    Json,
    arguments_text,
    assistant_turn,
    named_event,
    read_tool,
    read_tool_call,
    refuse,
    require_function,
)
from lit_rlhf.agents.calls import Call, Reply
from lit_rlhf.types import Message

# `max_tool_calls` limits only hosted tools.
_WITHOUT_EFFECT = (*SAMPLING_OPTIONS, *SERVICE_OPTIONS, "reasoning", "stream_options", "max_tool_calls")
# An item joins the assistant's turn if the item before it has one of these types. Otherwise it starts a turn.
_JOINS_AFTER = {
    "reasoning": (),
    "message": ("reasoning", "function_call"),
    "function_call": ("reasoning", "message", "function_call"),
}

_Event = tuple[str, Json]  # It holds an event's name and its data.


class Response(Exchange):
    """A request to `/v1/responses`. It can refer to earlier responses and items of its own episode only."""

    def _read_call(self) -> Call:
        request = self._request
        request.allow_only("tool_choice", ["auto", "none"], UNCONSTRAINED)
        request.child("text").allow_only("format", [{"type": "text"}], UNCONSTRAINED)
        request.allow_only("truncation", ["disabled"], "The agent has to shorten its history itself.")
        request.allow_only("background", [False], "A response is sent when it is complete.")
        request.allow_only("conversation", [], "Use `previous_response_id`, or send the whole history.")
        request.allow_only("top_logprobs", [0], "Only /inference/v1/generate returns log-probs.")
        if "message.output_text.logprobs" in request.get("include", list, []):
            refuse("`include` cannot ask for log-probs. Only /inference/v1/generate returns them.")
        self._is_stored = request.get("store", bool, True)
        tools = []
        for tool in request.children("tools"):
            require_function(tool)
            tools.append(read_tool(tool))

        self._items = self._earlier_items() + self._input_items()
        turns = self._read_turns(self._items)
        instructions = request.get("instructions", str, "")
        if instructions:  # Unlike items, they are not handed on by `previous_response_id`.
            turns.insert(0, {"role": "system", "content": instructions})
        call = self._chat_call(
            turns,
            tools,
            may_call_tools=request.get("tool_choice", str, "auto") == "auto",
            may_call_several=request.get("parallel_tool_calls", bool, True),
            max_tokens=request.limit("max_output_tokens"),
        )
        request.refuse_the_rest(without_effect=_WITHOUT_EFFECT)
        return call

    def _earlier_items(self) -> list[Fields]:
        response_id = self._request.get("previous_response_id", str, "")
        if not response_id:
            return []
        if response_id not in self._memory.histories:
            refuse(f"`previous_response_id` is {response_id!r:.80}, which is no stored response of this episode.")
        return [Fields(item, "previous_response_id") for item in self._memory.histories[response_id]]

    def _input_items(self) -> list[Fields]:
        if isinstance(self._request.given.get("input"), str):
            return [Fields({"role": "user", "content": self._request.get("input", str)}, "input")]
        return [self._resolved(item) for item in self._request.children("input")]

    def _resolved(self, item: Fields) -> Fields:
        """Return the item that a reference stands for. Reasoning that comes back without its text is one too."""
        kind = _type_of(item)
        is_bare_reasoning = kind == "reasoning" and not _reasoning_of(item)
        if kind != "item_reference" and not is_bare_reasoning:
            return item
        item_id = item.get("id", str, "")
        if item_id in self._memory.items:
            return Fields(self._memory.items[item_id], item.path)
        if kind == "item_reference" or item.get("encrypted_content", str, ""):
            refuse(f"`{item.path}` refers to {item_id!r:.80}, which is no item of this episode.")
        return item

    def _read_turns(self, items: list[Fields]) -> list[Message]:
        turns: list[Message] = []
        previous_kind = ""  # It is the type of the previous item, if that is the assistant's.
        for item in items:
            turn = self._read_item(item)
            kind = ""
            if turn["role"] == "assistant":
                kind = _type_of(item)
            if kind and previous_kind in _JOINS_AFTER[kind]:
                turn = _joined(turns.pop(), turn)
            turns.append(turn)
            previous_kind = kind
        return turns

    def _read_item(self, item: Fields) -> Message:
        kind = _type_of(item)
        if kind == "reasoning":
            return assistant_turn("", _reasoning_of(item), [])
        if kind == "function_call":
            return assistant_turn("", "", [read_tool_call(item.get("call_id", str), item)])
        if kind == "function_call_output":
            content = self._text_of(item.parts("output"))
            return {"role": "tool", "content": content, "tool_call_id": item.get("call_id", str)}
        if kind != "message":
            refuse(
                f"`{item.path}` has the type {kind!r:.60}. Use messages, reasoning, and functions' calls and outputs."
            )
        role = item.get("role", str)
        if role not in ("system", "developer", "user", "assistant"):
            refuse(f"`{item.path}` has the role {role!r:.40}. Use system, developer, user or assistant.")
        return {"role": role, "content": self._text_of(item.parts("content"))}

    def response(self, reply: Reply) -> Json:
        response_id = f"resp_{reply.id}"
        status = "completed"
        incomplete_details = None
        if reply.finish == "length":
            status = "incomplete"
            incomplete_details = {"reason": "max_output_tokens"}
        output = _output_items(reply, status)
        self._remember(response_id, output)
        given = self._request.given
        return {
            "id": response_id,
            "object": "response",
            "created_at": CREATED,
            "model": self.call.model,
            "status": status,
            "error": None,
            "incomplete_details": incomplete_details,
            "output": output,
            "usage": _usage_of(reply),
            "instructions": given.get("instructions"),
            "max_output_tokens": self.call.max_tokens,
            "metadata": given.get("metadata", {}),
            "parallel_tool_calls": self.call.may_call_several,
            "previous_response_id": given.get("previous_response_id"),
            "store": self._is_stored,
            "text": {"format": {"type": "text"}},
            "tool_choice": given.get("tool_choice", "auto"),
            "tools": given.get("tools", []),
        }

    def _remember(self, response_id: str, output: list[Json]) -> None:
        self._memory.items |= {item["id"]: item for item in output}
        if not self._is_stored:
            return
        history = [item.given for item in self._items] + output
        # Most agents send their whole history each time. Sharing its items keeps the memory linear in the calls.
        latest_history = next(reversed(self._memory.histories.values()), [])
        for index, item in enumerate(latest_history[: len(history)]):
            if history[index] == item:
                history[index] = item
        self._memory.histories[response_id] = history

    def events(self, response: Json) -> Iterator[str]:
        opening: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events: list[_Event] = [("created", {"response": opening}), ("in_progress", {"response": opening})]
        for index, item in enumerate(response["output"]):
            events += [(name, data | {"output_index": index}) for name, data in _events_of(item)]
        events.append((response["status"], {"response": response}))
        for number, (name, data) in enumerate(events):
            yield named_event(f"response.{name}", sequence_number=number, **data)


def _type_of(item: Fields) -> str:
    """Return an item's type, which a message and a reference may leave out."""
    if item.given.keys() == {"id"}:
        return "item_reference"
    return item.get("type", str, "message")


def _reasoning_of(item: Fields) -> str:
    parts = item.children("content") or item.children("summary")
    return "\n".join(part.get("text", str) for part in parts)


def _joined(first: Message, second: Message) -> Message:
    """Return two pieces of an assistant's turn as one. Only the first may have reasoning."""
    content = "\n".join(filter(None, [first["content"], second["content"]]))
    tool_calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    return assistant_turn(content, first.get("reasoning_content", ""), tool_calls)


def _output_items(reply: Reply, status: str) -> list[Json]:
    message = reply.message
    tool_calls = message.get("tool_calls", ())
    items: list[Json] = []
    if message.get("reasoning_content"):
        reasoning = {"type": "reasoning_text", "text": message["reasoning_content"]}
        items.append({"id": f"rs_{reply.id}", "type": "reasoning", "summary": [], "content": [reasoning]})
    if message["content"] or not tool_calls:
        text = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        item = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "status": status, "content": [text]}
        items.append(item)
    for index, tool_call in enumerate(tool_calls):
        item = {
            "id": f"fc_{reply.id}_{index}",
            "type": "function_call",
            "status": "completed",
            "call_id": tool_call["id"],
            "name": tool_call["function"]["name"],
            "arguments": arguments_text(tool_call["function"]["arguments"]),
        }
        items.append(item)
    return items


def _events_of(item: Json) -> Iterator[_Event]:
    """Yield the events of one output item: it is added empty, filled by one delta, and done."""
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}


def _usage_of(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(reply.ids),
        "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + len(reply.ids),
    }
