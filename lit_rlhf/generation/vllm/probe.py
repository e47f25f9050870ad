"""Verifies that a server gives the learner's distribution, by comparing their log-probs of some fixed tokens."""

import statistics
from dataclasses import dataclass
from typing import Self

import torch

from lit_rlhf.core.errors import require
from lit_rlhf.core.text import encode, encode_start
from lit_rlhf.distributed.strategy import full_shape
from lit_rlhf.generation.vllm.requests import gives_logprobs, settings_of
from lit_rlhf.generation.vllm.server import LoadedWeights, Server, ServerSetup
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models.layers import working_dtypes
from lit_rlhf.types import Sampling

# This is ordinary prose, because 16 bits round the log-probs of unlikely tokens far worse than those of likely ones.
_PROMPT_TEXT = "The ferry left at seven, and by noon we could see the island. Lunch was bread, olives and cold tea. "
_SCORED_TEXT = "Nobody had thought to bring a map, so we asked an old man on the pier for the way to the village."
_SCORED_TOKENS = 16
# These are the default limits on the mean gap between the two sets of log-probs, in nats per token.
_MAX_GAP_IN_FP32 = 0.005
_MAX_GAP_IN_16_BITS = 0.25
# Once the learner's log-probs have moved by this fraction of the limit, the server's must have changed too.
_MOVE_THAT_MUST_SHOW = 0.2


@dataclass(frozen=True, kw_only=True)
class Probe:
    """The check that a server must pass after each weight sync.

    The prompt is always the same and fills two cache blocks, so the probe also finds a prefix cache that was computed
    with old weights.

    Attributes:
        prompt_ids: The fixed prompt.
        scored_ids: The tokens that follow the prompt, whose log-probs are compared.
        learner_logprobs: The learner's log-probs of `scored_ids`.
        needs_logprobs: Whether training uses the log-probs that the server returns with its samples.
        embeddings: The shape of the policy's input embeddings.
        in_fp32: Whether the learner computes in fp32.
        max_gap: The user's limit on the gap, or None for the default.
    """

    prompt_ids: list[int]
    scored_ids: list[int]
    learner_logprobs: list[float]
    sampling: Sampling
    needs_logprobs: bool
    embeddings: tuple[int, ...]
    in_fp32: bool
    max_gap: float | None

    @classmethod
    def of(cls, weights: Weights, setup: ServerSetup, max_gap: float | None) -> Self:
        """Build the probe for the learner's present weights. Every rank must call this, as it runs a forward pass."""
        networks = weights.networks
        scored_ids = encode(networks.tokenizer, _SCORED_TEXT)[:_SCORED_TOKENS]
        context = min(setup.context, networks.context_length or setup.context)
        prompt_length = min(2 * setup.block_tokens, context - _SCORED_TOKENS)
        repeats = prompt_length // 16 + 1  # The text has at least 16 tokens in any vocabulary.
        prompt_ids = encode_start(networks.tokenizer, _PROMPT_TEXT * repeats)[:prompt_length]
        return cls(
            prompt_ids=prompt_ids,
            scored_ids=scored_ids,
            learner_logprobs=weights.logprobs(prompt_ids, scored_ids),
            sampling=weights.sampling,
            needs_logprobs=weights.needs_logprobs,
            embeddings=tuple(full_shape(networks.policy.model.get_input_embeddings().weight)),
            in_fp32=_computes_in_fp32(weights),
            max_gap=max_gap,
        )

    def check_setup(self, url: str, setup: ServerSetup) -> None:
        """Refuse a server with another model or the wrong log-prob mode. Call this before replacing its weights."""
        require(
            setup.embeddings in (None, self.embeddings),
            f"The vLLM server at {url} serves another model than the policy: the embeddings of {setup.source!r} have "
            f"the shape {setup.embeddings}, and the policy's {self.embeddings}.",
        )
        has_mode = f"The vLLM server at {url} has --logprobs-mode {setup.logprobs_mode}"
        require(
            gives_logprobs(setup, Sampling(temperature=self.sampling.temperature)),
            f"{has_mode}, which leaves out the temperature. Start it with --logprobs-mode processed_logprobs.",
        )
        require(
            gives_logprobs(setup, self.sampling) or not self.needs_logprobs,
            f"{has_mode}, so its log-probs count only what `top_k`, `top_p` and `min_p` keep, while `rounds_ahead` and "
            "`importance_cap` need those of the whole vocabulary. Leave the three unset, or use a `temperature` of 1 "
            "and --logprobs-mode raw_logprobs.",
        )

    async def gap(self, server: Server, ready: LoadedWeights) -> float:
        """Return the mean gap from the learner's log-probs, in nats per token. Raise if rounding cannot explain it."""
        server_logprobs = await self._server_logprobs(server, ready)
        limit = self._gap_limit(ready.setup)

        # A server whose log-probs stay exactly the same is found out long before its gap reaches the limit.
        if server.last_probe is None or server.last_probe[0] != server_logprobs:
            server.last_probe = (server_logprobs, self.learner_logprobs)
        _, earlier_learner_logprobs = server.last_probe
        moved = _mean_gap(earlier_learner_logprobs, self.learner_logprobs)
        require(
            moved <= limit * _MOVE_THAT_MUST_SHOW,
            f"The vLLM server at {server.url} is stale: the learner's log-probs have moved by {moved:.3g} nats per "
            "token, and its own not at all. It has not loaded the new weights.",
        )

        gap = _mean_gap(server_logprobs, self.learner_logprobs)
        require(
            gap <= limit,
            f"The log-probs of the vLLM server at {server.url} are {gap:.3g} nats per token from the learner's, and "
            f"`max_gap` is {limit:.3g}. {_likely_cause(ready)}",
        )
        return gap

    async def _server_logprobs(self, server: Server, ready: LoadedWeights) -> list[float]:
        """Return the server's log-probs of the scored tokens.

        Each token has its own request, because asking for a prompt's log-probs would bypass the prefix cache. The
        requests are sent one at a time, so that they round in the same way in every probe.
        """
        settings = settings_of(Sampling(max_new_tokens=1, temperature=self.sampling.temperature))
        settings |= {"seed": 0, "return_tokens_as_token_ids": True}
        logprobs = []
        for position, token in enumerate(self.scored_ids):
            prompt = self.prompt_ids + self.scored_ids[:position]
            choice = await server.complete(ready, prompt=prompt, logprob_token_ids=[token], **settings)
            logprobs.append(choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"])
        return logprobs

    def _gap_limit(self, setup: ServerSetup) -> float:
        if self.max_gap:
            return self.max_gap
        both_in_fp32 = self.in_fp32 and setup.dtype == "float32" and not setup.is_quantized
        limit = _MAX_GAP_IN_FP32 if both_in_fp32 else _MAX_GAP_IN_16_BITS
        return limit / min(self.sampling.temperature, 1)  # A temperature below 1 magnifies rounding errors.


def _computes_in_fp32(weights: Weights) -> bool:
    device = torch.device(weights.heartbeat.ranks.device)
    if torch.is_autocast_enabled(device.type):
        return False
    dtypes = working_dtypes(weights.networks.policy.model)
    return all(dtype.itemsize == 4 for dtype in dtypes if dtype.is_floating_point)


def _mean_gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(first, second, strict=True))


def _likely_cause(ready: LoadedWeights) -> str:
    """Return a sentence on why this server's log-probs may be far from the learner's."""
    if ready.setup.is_quantized:
        return "It is quantised. If that is meant, raise `max_gap` and set `importance_cap`."
    if ready.is_adapter:
        return f"Its {ready.setup.source!r} is not the policy's base, or it ignores a part of the adapter."
    return f"Its {ready.setup.source!r} is another model than the policy, or it kept old weights or their prefix cache."
