"""vLLM's token-level route, on which the client renders the prompt and reads the reply itself. `verifiers` calls it."""

from collections.abc import Iterator

from lit_rlhf.agents.apis.chat_completions import END_OF_STREAM, ONE_CHOICE, usage_of
from lit_rlhf.agents.apis.exchange import SAMPLING_OPTIONS, SERVICE_OPTIONS, Exchange, Fields, Json, data_event, refuse
from lit_rlhf.agents.calls import Call, Reply

# These options are about a reply's text and its experts, and the response holds neither.
_OUTPUT_OPTIONS = ("skip_special_tokens", "spaces_between_special_tokens", "detokenize", "routed_experts_prompt_start")


class TokenGeneration(Exchange):
    """A request to `/inference/v1/generate`."""

    def _read_call(self) -> Call:
        request = self._request
        for key in ("features", "content_parts"):
            request.allow_only(key, [], "This route takes no images. Send them through one of the chat APIs.")
        sampling = request.child("sampling_params")
        sampling.allow_only("n", [1], ONE_CHOICE)
        sampling.allow_only("min_tokens", [0], "The policy decides when it stops.")
        sampling.allow_only("ignore_eos", [False], "The policy decides when it stops.")
        sampling.allow_only("logprobs", [0, 1], "Only the log-prob of each sampled token is returned.")
        call = Call(
            model=request.get("model", str, ""),
            prompt_ids=_token_ids(request, "token_ids"),
            max_tokens=sampling.limit("max_tokens"),
            stop=sampling.stop_strings("stop"),
            stop_ids=tuple(_token_ids(sampling, "stop_token_ids")),
        )
        if not call.prompt_ids:
            refuse("`token_ids` must hold at least one token.")
        self._wants_logprobs = "logprobs" in sampling.given
        sampling.refuse_the_rest(without_effect=(*SAMPLING_OPTIONS, *_OUTPUT_OPTIONS))
        request.refuse_the_rest(without_effect=(*SERVICE_OPTIONS, "request_id", "stream_options"))
        return call

    def response(self, reply: Reply) -> Json:
        choice: Json = {"index": 0, "token_ids": reply.ids, "logprobs": None, "finish_reason": "stop"}
        if reply.finish == "length":
            choice["finish_reason"] = "length"
        if self._wants_logprobs:
            if reply.logprobs is None:
                refuse("`sampling_params.logprobs` is set, but the run's sampler gives no log-probs.")
            pairs = zip(reply.ids, reply.logprobs, strict=True)
            entries = [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob in pairs]
            choice["logprobs"] = {"content": entries}
        return {"request_id": reply.id, "choices": [choice], "usage": usage_of(reply)}

    def events(self, response: Json) -> Iterator[str]:
        yield data_event(response)
        yield END_OF_STREAM


def _token_ids(fields: Fields, key: str) -> list[int]:
    ids = fields.get(key, list, [])
    if not all(type(token) is int and token >= 0 for token in ids):
        refuse(f"`{fields.path_of(key)}` must hold whole numbers of at least 0.")
    return ids
