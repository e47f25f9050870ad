"""Our sampling settings in vLLM's terms, and its completions in ours."""

from typing import Any

from lit_rlhf.core.errors import require
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.sequence import stop_strings
from lit_rlhf.generation.vllm.server import Setup
from lit_rlhf.types import Sampling

_MOST_STOP_STRINGS = 4  # that a server takes. `stop_in` finds the others
_TEMPERATURES = 0.01, 2  # vLLM raises a lower one, and refuses a higher


def require_supported(sampling: Sampling) -> None:
    require(
        not (sampling.min_p and sampling.top_p < 1),
        "With `VLLMSampler`, set `min_p` or `top_p`, not both: vLLM counts `top_p` within what `min_p` has left.",
    )
    require(
        not sampling.temperature or _TEMPERATURES[0] <= sampling.temperature <= _TEMPERATURES[1],
        f"vLLM takes a `temperature` of 0, or from {_TEMPERATURES[0]} to {_TEMPERATURES[1]}.",
    )


def settings_of(sampling: Sampling) -> dict[str, Any]:
    """Every one is given, or the server would take it from the model's generation config."""
    return {
        "max_tokens": sampling.token_limit,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
        "logprobs": 0,
        "ignore_eos": True,  # the policy's stop ids are sent, and may lack the server's
        "stop": sampling.stop[:_MOST_STOP_STRINGS],
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


def gives_logprobs(setup: Setup, sampling: Sampling) -> bool:
    """Those of softmax(logits / temperature). Raw ones come before the temperature, and processed ones after top-p."""
    if setup.logprobs_mode == "raw_logprobs":
        return sampling.temperature in (0, 1)
    return setup.logprobs_mode == "processed_logprobs" and not sampling.narrows


def stop_in(ids: list[int], policy: PolicyView, sampling: Sampling) -> int | None:
    """The length at which our engine would have ended this turn, if any."""
    strings = stop_strings(policy.tokenizer, sampling.stop) if sampling.stop else None
    for length, token in enumerate(ids, 1):
        if token in policy.stop_ids or (strings and strings.may_end[token] and strings.found_at_end(ids[:length], 0)):
            return length
    return None
