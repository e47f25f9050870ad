"""OpenAI's Chat Completions API. Reasoning travels in `reasoning_content`, as it does in vLLM and SGLang."""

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
    data_event,
    read_tool,
    read_tool_call,
    refuse,
    require_function,
)
from lit_rlhf.agents.calls import Call, Reply
from lit_rlhf.chat.messages import REASONING
from lit_rlhf.types import Message

END_OF_STREAM = "data: [DONE]\n\n"
ONE_CHOICE = "Send one request for each reply that you need."

_WITHOUT_EFFECT = (*SAMPLING_OPTIONS, *SERVICE_OPTIONS, "store", "prediction", "reasoning_effort", "verbosity")
_FINISH_REASONS = {"stop": "stop", "stop_string": "stop", "tool_calls": "tool_calls", "length": "length"}


class ChatCompletion(Exchange):
    """A request to `/v1/chat/completions`."""

    def _read_call(self) -> Call:
        request = self._request
        request.allow_only("n", [1], ONE_CHOICE)
        request.allow_only("tool_choice", ["auto", "none"], UNCONSTRAINED)
        request.allow_only("response_format", [{"type": "text"}], UNCONSTRAINED)
        request.allow_only("logit_bias", [{}], UNCONSTRAINED)
        request.allow_only("modalities", [["text"]], "The policy writes only text.")
        request.allow_only("logprobs", [False], "Only /inference/v1/generate returns log-probs.")
        request.allow_only("top_logprobs", [0], "Only /inference/v1/generate returns log-probs.")
        request.allow_only("web_search_options", [], "Only functions that the agent runs itself can be tools.")
        request.allow_only("chat_template_kwargs", [{}], "Set it in the data module.")
        self._streams_usage = request.child("stream_options").get("include_usage", bool, False)
        tools = []
        for tool in request.children("tools"):
            require_function(tool)
            tools.append(read_tool(tool.child("function")))
        messages = request.children("messages")
        call = self._chat_call(
            [self._read_turn(message) for message in messages],
            tools,
            continues=self._asks_to_continue(messages),
            may_call_tools=request.get("tool_choice", str, "auto") == "auto",
            may_call_several=request.get("parallel_tool_calls", bool, True),
            max_tokens=request.limit("max_tokens", "max_completion_tokens"),
            stop=request.stop_strings("stop"),
        )
        request.refuse_the_rest(without_effect=_WITHOUT_EFFECT)
        return call

    def _asks_to_continue(self, messages: list[Fields]) -> bool:
        """Return whether the last message is a prefill. vLLM has an option for that, and LiteLLM marks the message."""
        continues = self._request.get("continue_final_message", bool, False)
        if messages and not continues:
            continues = messages[-1].get("prefix", bool, False)
        self._request.allow_only("add_generation_prompt", [not continues], "See `continue_final_message`.")
        return continues

    def _read_turn(self, message: Fields) -> Message:
        role = message.get("role", str)
        content = self._text_of(message.parts("content"))
        if role == "tool":
            return {"role": "tool", "content": content, "tool_call_id": message.get("tool_call_id", str, "")}
        if role in ("system", "developer", "user"):
            turn = {"role": role, "content": content}
        elif role == "assistant":
            turn = _read_assistant_turn(message, content)
        else:
            refuse(f"`{message.path}` has the role {role!r:.40}. Use system, developer, user, assistant or tool.")
        if message.get("name", str, ""):
            turn["name"] = message.get("name", str)
        return turn

    def response(self, reply: Reply) -> Json:
        message = {"role": "assistant", "content": reply.message["content"], "refusal": None}
        if reply.message.get("reasoning_content"):
            message["reasoning_content"] = reply.message["reasoning_content"]
        if reply.message.get("tool_calls"):
            message["content"] = message["content"] or None
            message["tool_calls"] = [_written_call(tool_call) for tool_call in reply.message["tool_calls"]]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _FINISH_REASONS[reply.finish]}
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion",
            "created": CREATED,
            "model": self.call.model,
            "choices": [choice],
            "usage": usage_of(reply),
        }

    def events(self, response: Json) -> Iterator[str]:
        [choice] = response["choices"]
        message = choice["message"]
        deltas: list[Json] = [{"role": "assistant"}]
        for key in ("reasoning_content", "content"):
            if message.get(key) is not None:
                deltas.append({key: message[key]})
        for index, tool_call in enumerate(message.get("tool_calls", ())):
            deltas.append({"tool_calls": [{"index": index, **tool_call}]})

        chunk = response | {"object": "chat.completion.chunk", "usage": None}
        for delta in deltas:
            yield data_event(chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
        yield data_event(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
        if self._streams_usage:
            yield data_event(chunk | {"choices": [], "usage": response["usage"]})
        yield END_OF_STREAM


def _read_assistant_turn(message: Fields, content: str) -> Message:
    message.allow_only("function_call", [], "Use `tool_calls`.")
    message.allow_only("audio", [], "The policy reads only text and images.")
    tool_calls = []
    for tool_call in message.children("tool_calls"):
        require_function(tool_call)
        tool_calls.append(read_tool_call(tool_call.get("id", str, ""), tool_call.child("function")))
    reasoning = next(filter(None, (message.get(key, str, "") for key in REASONING)), "")
    return assistant_turn(content or message.get("refusal", str, ""), reasoning, tool_calls)


def _written_call(tool_call: Json) -> Json:
    function = tool_call["function"]
    written = {"name": function["name"], "arguments": arguments_text(function["arguments"])}
    return {"id": tool_call["id"], "type": "function", "function": written}


def usage_of(reply: Reply) -> Json:
    """Return the counts of tokens as Chat Completions gives them."""
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.ids),
        "total_tokens": reply.prompt_tokens + len(reply.ids),
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
