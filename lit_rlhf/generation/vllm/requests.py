"""Translates our sampling settings into vLLM's, and applies our stop rule to its completions."""

from typing import Any

from lit_rlhf.core.errors import require
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.sequence import stop_strings
from lit_rlhf.generation.vllm.server import ServerSetup
from lit_rlhf.types import Sampling

_MAX_STOP_STRINGS = 4  # A server takes no more. `stop_length` finds the others.
_MIN_TEMPERATURE = 0.01  # vLLM rounds a lower temperature up to this.
_MAX_TEMPERATURE = 2  # vLLM refuses a higher one.


def require_supported(sampling: Sampling) -> None:
    """Refuse the settings with which vLLM would sample differently from the built-in engine."""
    require(
        not (sampling.min_p and sampling.top_p < 1),
        "With `VLLMSampler`, set `min_p` or `top_p`, not both: vLLM counts `top_p` within what `min_p` has left.",
    )
    require(
        not sampling.temperature or _MIN_TEMPERATURE <= sampling.temperature <= _MAX_TEMPERATURE,
        f"vLLM takes a `temperature` of 0, or from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}.",
    )


def settings_of(sampling: Sampling) -> dict[str, Any]:
    """Return a request's sampling fields. The server would fill any gap from the model's generation config."""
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
        "ignore_eos": True,  # The policy's stop ids are sent instead, and may not include the server's EOS.
        "stop": sampling.stop[:_MAX_STOP_STRINGS],
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }


def gives_logprobs(setup: ServerSetup, sampling: Sampling) -> bool:
    """Return whether the server's log-probs are those of softmax(logits / temperature).

    vLLM computes raw log-probs before it applies the temperature, and processed ones after top-k, top-p and min-p.
    """
    if setup.logprobs_mode == "raw_logprobs":
        return sampling.temperature in (0, 1)
    return setup.logprobs_mode == "processed_logprobs" and not sampling.excludes_tokens


def stop_length(ids: list[int], policy: PolicyView, sampling: Sampling) -> int | None:
    """Return the length at which the built-in engine would have ended this turn, or None if it would go on."""
    strings = None
    if sampling.stop:
        strings = stop_strings(policy.tokenizer, sampling.stop)
    for length, token in enumerate(ids, 1):
        if token in policy.stop_ids:
            return length
        if strings and strings.may_end[token] and strings.found_at_end(ids[:length], 0):
            return length
    return None
