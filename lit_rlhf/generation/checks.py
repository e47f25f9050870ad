"""The start-up checks of a sampler.

They compare its log-probs with the model's own, and test its arithmetic on inputs that a few sampled tokens would never
produce. Each `*_mismatch` function returns the reason for a failure, or None if the check passes.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from lit_rlhf.core.errors import UsageError
from lit_rlhf.experience import Experience
from lit_rlhf.generation.cache import KVCache, States
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.layouts import Decode, DecodeShape, kernel_for
from lit_rlhf.generation.sequence import Sequence, draw, draw_fused
from lit_rlhf.models.checks import mismatch
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.padded import logits_and_hidden, pad
from lit_rlhf.models.parts import LayerSettings
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.routing import find_routers
from lit_rlhf.types import Episode, Prompt, Request, Sample, Sampling

_ATTENTION_TOLERANCE = 0.02  # This is a share of the largest output. bf16 alone rounds each output by up to 0.004.
_GROUPS = ((300, (0, 290, 33)), (5, (64,)))  # Each group has a prompt length, and the cached tokens of each row.
_COMMON_SCORE = 1000  # All attention scores of a row share this large part, as they do in Qwen2's first layer.


def forward_logprobs(
    model: nn.Module,
    requests: list[Request],
    episodes: list[Episode],
    temperature: float = 1.0,
    encode: Encode | None = None,
) -> tuple[Tensor, Tensor]:
    """Return log-probs from the model's standard forward pass.

    The first tensor, (T,) on the host, is for the episodes' tokens. The second, (T, V), is for the whole vocabulary.
    """
    device = next(model.parameters()).device
    prompts = []
    images = []
    for request in requests:
        for _ in request.seeds:
            prompts.append(request.prompt_ids)
            images.append(request.images)
    batch = Experience.from_ids(prompts, [[episode.ids] for episode in episodes], images).to(device)
    rows = pad(batch, device, encode if any(images) else None)
    logprobs = (logits_and_hidden(model, rows)[0] / temperature).log_softmax(-1)
    return logprobs.gather(1, batch.ids[:, None])[:, 0].cpu(), logprobs


def logprob_mismatch(
    model: nn.Module, requests: list[Request], episodes: list[Episode], encode: Encode | None
) -> str | None:
    """Compare the log-probs of the sampled tokens with those of the model's standard forward pass."""
    expected, all_logprobs = forward_logprobs(model, requests, episodes, encode=encode)
    sampled: list[float] = []
    is_action: list[bool] = []
    for episode in episodes:
        sampled += episode.logprobs or ()
        is_action += episode.chosen or [True] * len(episode.ids)
    action_mask = torch.tensor(is_action)
    spread = float(all_logprobs.clamp(min=-100).std())
    return mismatch(torch.tensor(sampled)[action_mask], expected[action_mask], model, spread=spread)


def replay_mismatch(policy: Policy, batch: Experience, sample: Callable[..., list[Episode]] | None) -> str | None:
    """Set `policy.routers`, and check that the policy gives the log-probs of a sampler whose experts it replays.

    Args:
        policy: The policy that trains.
        batch: A few groups of completions.
        sample: Takes requests and sampling settings, and samples with the built-in sampler. Without it, this checks
            only that a pass with replay runs.
    """
    try:
        policy.routers = find_routers(policy, batch)
    except UsageError as error:
        return str(error)
    images = dict(zip(batch.groups.tolist(), map(batch.images_of, range(len(batch))), strict=True))
    requests = [Request(prompt_ids=ids, seeds=[0, 1], images=images[group]) for group, ids in enumerate(batch.prompts)]
    if sample is None:
        episodes = [Episode(ids=batch.prompts[0], experts=policy.routers.empty(0))] * 2 * len(requests)
    else:
        episodes = sample(requests, Sampling(max_new_tokens=6, temperature=policy.temperature))

    groups = []
    for request, pair in zip(requests, zip(episodes[::2], episodes[1::2], strict=True), strict=True):
        prompt = Prompt(ids=request.prompt_ids, text="", content="", images=request.images)
        groups.append([Sample(prompt=prompt, episode=episode, text="") for episode in pair])
    sampled = Experience.from_samples(groups).to(batch.ids.device)
    with torch.no_grad():
        logprobs = policy.probe(sampled)
    if sampled.sampler_logprobs is None:
        return None
    return mismatch(logprobs, sampled.sampler_logprobs, policy, spread=max(1.0, float(logprobs.std())))


def sample_with_replies(engine: Engine, requests: list[Request], reply: list[int]) -> None:
    """Sample the requests, and answer each turn with `reply` for as long as there is room."""
    for request in requests:
        engine.add(request)
    while engine.ready:
        for sequence in engine.step():
            if len(reply) < sequence.room:
                engine.extend(sequence, reply)
            else:
                engine.release(sequence)


def arithmetic_mismatch(engine: Engine) -> str | None:
    """Check each distinct kind of attention layer, and Triton's draw. The engine must have sampled already."""
    distinct_layers = {}
    for (query_heads, layer), (keys, _) in zip(engine.layers, engine.cache.layers, strict=True):
        signature = (query_heads, keys.shape, layer._replace(sinks=None), layer.sinks is None)
        distinct_layers[signature] = (keys, query_heads // len(keys), layer)
    reasons = [attention_mismatch(*arguments, triton=engine.triton) for arguments in distinct_layers.values()]
    if engine.triton:
        reasons.append(draw_mismatch(engine.vocabulary, engine.device))
    return next((reason for reason in reasons if reason), None)


def attention_mismatch(like: Tensor, queries_per_key: int, layer: LayerSettings, *, triton: bool) -> str | None:
    """Compare decode attention over many pages with fp64. `like` is a layer's cached keys, (heads, slots, D)."""
    cache, batch = _paged_batch()
    cache_slots = (cache.pages + 1) * cache.page_tokens
    query, keys, values, sinks = _random_inputs(like, len(batch), queries_per_key, cache_slots, layer)
    if sinks is not None:
        layer = layer._replace(sinks=sinks.to(like.device))

    # The last slot of each row belongs to its new token, which the step itself stores.
    row_slots = [cache.sequence_slots(sequence, sequence.cached + 1).tolist() for sequence in batch]
    new_slots = [slots[-1] for slots in row_slots]
    old_slots = torch.tensor(sorted(set().union(*(slots[:-1] for slots in row_slots))))
    cache.write(0, old_slots.to(like.device), [tensor[:, old_slots].to(like.device) for tensor in (keys, values)])
    key, value = (tensor[:, new_slots].transpose(0, 1)[:, :, None].to(like.device) for tensor in (keys, values))
    layout = Decode(cache, States(), batch, DecodeShape.of(batch), kernel_for(cache, triton=triton), like.device)
    layout.begin()
    output = layout.attend(query.to(like.device), key, value, layer).cpu().double()

    errors = []
    for row, all_slots in enumerate(row_slots):
        visible = _within_window(all_slots, layer)
        expected = _exact_attention(query[row], keys[:, visible], values[:, visible], sinks, layer)
        errors.append((output[row, 0] - expected).abs().max() / expected.abs().max())
    error = float(torch.stack(errors).max())
    if error <= _ATTENTION_TOLERANCE:
        return None
    return f"its decode attention is off by {error:.0%}"


def _paged_batch() -> tuple[KVCache, list[Sequence]]:
    """Return an empty KV cache, and the sequences of `_GROUPS` with their pages in it."""
    cache = KVCache()
    total_pages = 0
    for prompt_length, cached_lengths in _GROUPS:
        total_pages += cache.pages_for(prompt_length)
        total_pages += sum(cache.pages_for(cached + 1) for cached in cached_lengths)
    cache.grow(total_pages)

    batch = []
    for prompt_length, cached_lengths in _GROUPS:
        prompt_pages = cache.take(cache.pages_for(prompt_length))[::-1]
        for cached in cached_lengths:
            pages = cache.take(cache.pages_for(cached + 1))
            batch.append(Sequence([0] * prompt_length, np.empty(0), prompt_pages, pages, cached=cached))
    return cache, batch


def _random_inputs(
    like: Tensor, rows: int, queries_per_key: int, slots: int, layer: LayerSettings
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return queries, keys, values and any sinks on the host, such that every score is near `_COMMON_SCORE`."""
    key_heads, _, width = like.shape
    query_heads = key_heads * queries_per_key
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, first_feature: float = 0) -> Tensor:
        tensor = torch.randn(*shape, width, generator=generator)
        if first_feature:
            tensor[..., 0] = first_feature
        return tensor.to(like.dtype)

    common_feature = 0.0
    if not layer.soft_cap:  # A soft cap would make all large scores equal.
        common_feature = (_COMMON_SCORE / layer.scale) ** 0.5
    sinks = None
    if layer.sinks is not None:
        common_score = float(torch.tensor(common_feature).to(like.dtype)) ** 2 * layer.scale
        sinks = common_score + 3 + torch.randn(query_heads, generator=generator)
    query = noise(rows, query_heads, 1, first_feature=common_feature)
    keys = noise(key_heads, slots, first_feature=common_feature)
    values = noise(key_heads, slots)
    return query, keys, values, sinks


def _within_window(slots: list[int], layer: LayerSettings) -> list[int]:
    """Return the slots that the last token sees through the layer's sliding window, or within its chunk."""
    if not layer.window:
        return slots
    if layer.chunked:
        chunk_start = (len(slots) - 1) // layer.window * layer.window
        return slots[chunk_start:]
    return slots[-layer.window :]


def _exact_attention(query: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, layer: LayerSettings) -> Tensor:
    """Return one token's attention output in fp64, (query heads, D), over keys and values (key heads, tokens, D)."""
    key_heads, tokens, width = keys.shape
    scores = query.double().view(key_heads, -1, width) @ keys.double().mT * layer.scale
    if layer.soft_cap:
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(key_heads, -1, 1)], -1)
    return (scores.softmax(-1)[..., :tokens] @ values.double()).flatten(0, 1)


def draw_mismatch(vocabulary: int, device: torch.device) -> str | None:
    """Compare the tokens that Triton draws with those that torch draws."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8, vocabulary, generator=generator)
    # A few tokens hold all the probability, so that rounding cannot decide between neighbours.
    likely = torch.randint(vocabulary, (8, 12), generator=generator)
    logits.scatter_(1, likely, 25 + torch.randn(8, 12, generator=generator))
    uniforms = (torch.arange(8) + 0.5) / 8
    for top_k, top_p in product((None, 5), (1.0, 0.7)):
        sampling = Sampling(temperature=0.9, top_k=top_k, top_p=top_p)
        tokens, logprobs = draw_fused(logits.to(device), uniforms.to(device), sampling, triton=True)
        expected_tokens, expected_logprobs = draw(logits, uniforms, sampling)
        same_tokens = torch.equal(tokens.cpu(), expected_tokens)
        if not (same_tokens and torch.allclose(logprobs.cpu(), expected_logprobs, atol=1e-4)):
            return "it draws other tokens than torch"
    return None
