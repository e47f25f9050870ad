"""Anthropic's Messages API. A message is a list of *blocks*, and tools' results are blocks of a user's message."""

from collections.abc import Iterator
from itertools import groupby

from lit_rlhf.agents.apis.exchange import (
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

_WITHOUT_EFFECT = (*SAMPLING_OPTIONS, *SERVICE_OPTIONS, "cache_control", "diagnostics", "inference_geo", "speed")
_STOP_REASONS = {"stop": "end_turn", "stop_string": "stop_sequence", "tool_calls": "tool_use", "length": "max_tokens"}
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}  # This edit changes nothing.


class AnthropicMessage(Exchange):
    """A request to `/v1/messages`. As at Anthropic, a response shows reasoning only if the request enables thinking."""

    def _read_call(self) -> Call:
        request = self._request
        tool_choice = request.child("tool_choice")
        tool_choice.allow_only("type", ["auto", "none"], UNCONSTRAINED)
        request.child("output_config").allow_only("format", [], UNCONSTRAINED)
        request.allow_only("context_management", [_KEEP_ALL_THINKING], "The agent has to shorten its history itself.")
        self._shows_thinking = request.child("thinking").get("type", str, "disabled") != "disabled"
        tools = []
        for tool in request.children("tools"):
            require_function(tool, "custom")
            tools.append(read_tool(tool, "input_schema"))

        turns = self._read_turns(request.children("messages"))
        system = self._text_of(request.parts("system"))
        if turns and system:
            turns.insert(0, {"role": "system", "content": system})
        call = self._chat_call(
            turns,
            tools,
            continues=bool(turns) and turns[-1]["role"] == "assistant",
            may_call_tools=tool_choice.get("type", str, "auto") == "auto",
            may_call_several=not tool_choice.get("disable_parallel_tool_use", bool, False),
            max_tokens=request.limit("max_tokens"),
            stop=request.stop_strings("stop_sequences"),
        )
        request.refuse_the_rest(without_effect=_WITHOUT_EFFECT)
        return call

    def _read_turns(self, messages: list[Fields]) -> list[Message]:
        """Return the messages as turns. In this API, adjacent messages of one role count as one."""
        turns: list[Message] = []
        for role, adjacent in groupby(messages, key=lambda message: message.get("role", str)):
            blocks = [block for message in adjacent for block in message.parts("content")]
            if role == "assistant":
                turns.append(self._read_assistant_turn(blocks))
            elif role == "user":
                turns += self._read_user_turns(blocks)
            elif role == "system":
                turns.append({"role": "system", "content": self._text_of(blocks)})
            else:
                refuse(f"A message has the role {role!r:.40}. Use user or assistant.")
        return turns

    def _read_assistant_turn(self, blocks: list[Fields]) -> Message:
        texts = []
        thoughts = []
        tool_calls = []
        for block in blocks:
            kind = block.get("type", str)
            if kind == "thinking":
                thoughts.append(block.get("thinking", str))
            elif kind == "tool_use":
                tool_calls.append(read_tool_call(block.get("id", str), block, "input"))
            else:
                texts.append(block)
        # A prefill and its reply come back as two blocks, which may meet in the middle of a word.
        return assistant_turn(self._text_of(texts, separator=""), "\n".join(thoughts), tool_calls)

    def _read_user_turns(self, blocks: list[Fields]) -> list[Message]:
        """Return a turn for each result of a tool, and then a user's turn with the other blocks."""
        turns = []
        others = []
        for block in blocks:
            if block.get("type", str) == "tool_result":
                turns.append(self._read_result(block))
            else:
                others.append(block)
        if others or not turns:
            turns.append({"role": "user", "content": self._text_of(others)})
        return turns

    def _read_result(self, block: Fields) -> Message:
        content = self._text_of(block.parts("content"))
        if block.get("is_error", bool, False) and not content.lower().startswith("error"):
            content = f"Error: {content}"  # Chat templates have no flag for this.
        return {"role": "tool", "content": content, "tool_call_id": block.get("tool_use_id", str)}

    def response(self, reply: Reply) -> Json:
        message = reply.message
        tool_calls = message.get("tool_calls", ())
        blocks = []
        if self._shows_thinking and message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": message["reasoning_content"], "signature": reply.id})
        if message["content"] or not tool_calls:
            blocks.append({"type": "text", "text": message["content"]})
        for call in tool_calls:
            function = call["function"]
            blocks.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        usage = {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,  # In this API, the counts of input add up.
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.ids),
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self.call.model,
            "content": blocks,
            "stop_reason": _STOP_REASONS[reply.finish],
            "stop_sequence": reply.stop_string,
            "usage": usage,
        }

    def events(self, response: Json) -> Iterator[str]:
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        usage_so_far = response["usage"] | {"output_tokens": 0, "output_tokens_details": None}
        opening: Json = response | dict.fromkeys(ending) | {"content": [], "usage": usage_so_far}
        yield named_event("message_start", message=opening)
        for index, block in enumerate(response["content"]):
            empty_block, deltas = _as_deltas(block)
            yield named_event("content_block_start", index=index, content_block=empty_block)
            for delta in deltas:
                yield named_event("content_block_delta", index=index, delta=delta)
            yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=ending, usage=response["usage"])
        yield named_event("message_stop")


def _as_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Return a block without its content, and the deltas that fill it."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments_text(block["input"])}]
    keys = [key for key in block if key != "type"]
    return block | dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
