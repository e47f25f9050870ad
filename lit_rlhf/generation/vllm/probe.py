"""Proves that a server gives the learner's distribution, by the log-probs of some fixed tokens."""

import statistics
from dataclasses import dataclass
from typing import Self

import torch

from lit_rlhf.core.errors import require
from lit_rlhf.core.text import encode, encode_start
from lit_rlhf.distributed.sharding import full_shape
from lit_rlhf.generation.sending import Weights
from lit_rlhf.generation.vllm.requests import gives_logprobs, settings_of
from lit_rlhf.generation.vllm.server import Ready, Server, Setup
from lit_rlhf.types import Sampling

# Plain text, because 16 bits round the log-probs of unlikely tokens far worse than those of sampled ones.
_OPENING = "The ferry left at seven, and by noon we could see the island. Lunch was bread, olives and cold tea. "
_SCORED = "Nobody had thought to bring a map, so we asked an old man on the pier for the way to the village."
_TOKENS = 16
_GAP_IN_FP32, _GAP_IN_16_BITS = 0.005, 0.25  # mean nats per token
_MOVE_THAT_MUST_SHOW = 0.2  # as a share of the gap that is allowed


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Its prompt stays the same, and fills two blocks, so a prefix cache that outlived its weights shows."""

    opening: list[int]
    tokens: list[int]  # that follow it
    expected: list[float]
    sampling: Sampling
    needs_logprobs: bool
    embeddings: tuple[int, ...]
    in_fp32: bool
    max_gap: float | None

    @classmethod
    def of(cls, weights: Weights, setup: Setup, max_gap: float | None) -> Self:
        """A collective."""
        networks, model = weights.networks, weights.networks.policy.model
        tokens = encode(networks.tokenizer, _SCORED)[:_TOKENS]
        length = min(2 * setup.block_tokens, min(setup.context, networks.context_length or setup.context) - _TOKENS)
        opening = encode_start(networks.tokenizer, _OPENING * (length // 16 + 1))[:length]
        is_narrow = torch.is_autocast_enabled(torch.device(weights.heartbeat.ranks.device).type)
        return cls(
            opening=opening,
            tokens=tokens,
            expected=weights.logprobs(opening, tokens),
            sampling=weights.sampling,
            needs_logprobs=weights.needs_logprobs,
            embeddings=tuple(full_shape(model.get_input_embeddings().weight)),
            in_fp32=not is_narrow and all(p.itemsize == 4 for p in model.parameters() if p.is_floating_point()),
            max_gap=max_gap,
        )

    def check_setup(self, url: str, setup: Setup) -> None:
        """Before any weights are replaced."""
        require(
            setup.embeddings in (None, self.embeddings),
            f"The vLLM server at {url} serves another model than the policy: the embeddings of {setup.source!r} have "
            f"the shape {setup.embeddings}, and the policy's {self.embeddings}.",
        )
        has = f"The vLLM server at {url} has --logprobs-mode {setup.logprobs_mode}"
        require(
            gives_logprobs(setup, Sampling(temperature=self.sampling.temperature)),
            f"{has}, which leaves out the temperature. Start it with --logprobs-mode processed_logprobs.",
        )
        require(
            gives_logprobs(setup, self.sampling) or not self.needs_logprobs,
            f"{has}, so its log-probs count only what `top_k`, `top_p` and `min_p` keep, while `rounds_ahead` and "
            "`importance_cap` need those of the whole vocabulary. Leave the three unset, or use a `temperature` of 1 "
            "and --logprobs-mode raw_logprobs.",
        )

    async def gap(self, server: Server, ready: Ready) -> float:
        """The mean, in nats per token. It raises if that is more than rounding."""
        settings = settings_of(Sampling(max_new_tokens=1, temperature=self.sampling.temperature))
        settings |= {"seed": 0, "return_tokens_as_token_ids": True}

        async def logprob(place: int, token: int) -> float:  # a prompt's own log-probs would bypass the cache
            prompt = self.opening + self.tokens[:place]
            choice = await server.complete(ready, prompt=prompt, logprob_token_ids=[token], **settings)
            return choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"]

        found = [await logprob(place, token) for place, token in enumerate(self.tokens)]  # in turn, to round alike
        gap = _mean_gap(found, self.expected)
        in_fp32 = self.in_fp32 and ready.setup.dtype == "float32" and not ready.setup.is_quantized
        limit = self.max_gap or (_GAP_IN_FP32 if in_fp32 else _GAP_IN_16_BITS) / min(self.sampling.temperature, 1)
        if server.last_probe is None or server.last_probe[0] != found:
            server.last_probe = found, self.expected
        moved = _mean_gap(server.last_probe[1], self.expected)  # this shows long before the gap does
        require(
            moved <= limit * _MOVE_THAT_MUST_SHOW,
            f"The vLLM server at {server.url} is stale: the learner's log-probs have moved by {moved:.3g} nats per "
            "token, and its own not at all. The new weights did not take.",
        )
        require(
            gap <= limit,
            f"The log-probs of the vLLM server at {server.url} are {gap:.3g} nats per token from the learner's, and "
            f"`max_gap` is {limit:.3g}. {_cause(ready)}",
        )
        return gap


def _mean_gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))


def _cause(ready: Ready) -> str:
    if ready.setup.is_quantized:
        return "It is quantised. If that is meant, raise `max_gap` and set `importance_cap`."
    if ready.is_adapter:
        return f"Its {ready.setup.source!r} is not the policy's base, or it ignores a part of the adapter."
    return f"Its {ready.setup.source!r} is another model than the policy, or it kept old weights or their prefix cache."
