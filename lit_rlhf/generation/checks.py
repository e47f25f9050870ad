"""Checks of a sampler: its log-probs, and its arithmetic on inputs that a few tokens would never give it."""

from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from lit_rlhf.experience import Experience
from lit_rlhf.generation.cache import KVCache, States
from lit_rlhf.generation.engine import Engine
from lit_rlhf.generation.layouts import Decode, DecodeShape, kernel_for
from lit_rlhf.generation.sequence import Sequence, draw, draw_fused
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.checks import mismatch
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.padded import logits_and_hidden, pad
from lit_rlhf.types import Episode, Request, Sampling

_ATTENTION_TOLERANCE = 0.02  # of the largest output; bf16 rounds to 0.004 of each
_GROUPS = ((300, (0, 290, 33)), (5, (64,)))  # a prompt's length, and each of its rows' cached tokens
_SCORE = 1000  # what all of a row's scores have in common, as in Qwen2's first layer


def forward_logprobs(
    model: nn.Module,
    requests: list[Request],
    episodes: list[Episode],
    temperature: float = 1.0,
    encode: Encode | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """By the model's own forward: (T,) of the episodes' tokens, on the host, and (T, V) of every token."""
    device = next(model.parameters()).device
    asked = [each for each in requests for _ in each.seeds]
    prompts, images = [each.prompt_ids for each in asked], [each.images for each in asked]
    drawn = Experience.from_ids(prompts, [[episode.ids] for episode in episodes], images).to(device)
    rows = pad(drawn, device, encode if any(images) else None)
    logprobs = (logits_and_hidden(model, rows)[0] / temperature).log_softmax(-1)
    return logprobs.gather(1, drawn.ids[:, None])[:, 0].cpu(), logprobs


def logprob_mismatch(
    model: nn.Module, requests: list[Request], episodes: list[Episode], encode: Encode | None
) -> str | None:
    """Against the model's own forward."""
    expected, logprobs = forward_logprobs(model, requests, episodes, encode=encode)
    found = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs or ()])
    chosen = torch.tensor([flag for episode in episodes for flag in episode.chosen or [True] * len(episode.ids)])
    return mismatch(found[chosen], expected[chosen], model, spread=float(logprobs.clamp(min=-100).std()))


def converse(engine: Engine, requests: list[Request], reply: list[int]) -> None:
    """Answers each turn with `reply`, while there is room."""
    for request in requests:
        engine.add(request)
    while engine.ready:
        for sequence in engine.step():
            engine.extend(sequence, reply) if len(reply) < sequence.room else engine.release(sequence)


def arithmetic_mismatch(engine: Engine) -> str | None:
    """For an engine that has sampled, and so knows its model's kinds of attention."""
    cached = (keys for keys, _ in engine.cache.layers)
    kinds = {
        (heads, keys.shape, layer._replace(sinks=None), layer.sinks is None): (keys, heads // len(keys), layer)
        for (heads, layer), keys in zip(engine.layers, cached, strict=True)
    }
    reasons = [attention_mismatch(*kind, triton=engine.triton) for kind in kinds.values()]
    if engine.triton:
        reasons.append(draw_mismatch(engine.vocabulary, engine.device))
    return next(filter(None, reasons), None)


def attention_mismatch(like: Tensor, sharing: int, layer: LayerSettings, *, triton: bool) -> str | None:
    """Decode attention against fp64, over many pages. `like` is a layer's cached keys, (heads, slots, D)."""
    heads, _, width = like.shape
    generator, cache, batch = torch.Generator().manual_seed(0), KVCache(), []
    cache.grow(sum(cache.pages_for(prompt) + sum(cache.pages_for(n + 1) for n in own) for prompt, own in _GROUPS))
    for prompt, own in _GROUPS:
        shared = cache.take(cache.pages_for(prompt))[::-1]
        batch += [
            Sequence([0] * prompt, np.empty(0), shared, cache.take(cache.pages_for(n + 1)), cached=n) for n in own
        ]

    def noise(*shape: int, offset: float = 0) -> Tensor:
        drawn = torch.randn(*shape, width, generator=generator)
        if offset:
            drawn[..., 0] = offset
        return drawn.to(like.dtype)

    offset = 0 if layer.soft_cap else (_SCORE / layer.scale) ** 0.5  # a cap would make all such scores equal
    common = float(torch.tensor(offset).to(like.dtype)) ** 2 * layer.scale
    sinks = None if layer.sinks is None else common + 3 + torch.randn(heads * sharing, generator=generator)
    layer = layer._replace(sinks=None if sinks is None else sinks.to(like.device))
    slots = (cache.pages + 1) * cache.page_tokens
    query = noise(len(batch), heads * sharing, 1, offset=offset)
    keys, values = noise(heads, slots, offset=offset), noise(heads, slots)
    seen = [cache.slots(s.prompt_pages, 0, len(s.prompt)) + cache.slots(s.pages, 0, s.cached + 1) for s in batch]
    new, old = [row[-1] for row in seen], torch.tensor(sorted({slot for row in seen for slot in row[:-1]}))
    cache.write(0, old.to(like.device), [each[:, old].to(like.device) for each in (keys, values)])
    layout = Decode(cache, States(), batch, DecodeShape.of(batch), kernel_for(cache, triton=triton), like.device)
    layout.begin()
    key, value = (each[:, new].transpose(0, 1)[:, :, None].to(like.device) for each in (keys, values))
    found = layout.attend(query.to(like.device), key, value, layer).cpu().double()

    errors = []
    for row, visible in enumerate(seen):
        if layer.window:
            visible = visible[-((len(visible) - 1) % layer.window + 1 if layer.chunked else layer.window) :]
        scores = query[row].double().view(heads, sharing, width) @ keys[:, visible].double().mT * layer.scale
        scores = (scores / layer.soft_cap).tanh() * layer.soft_cap if layer.soft_cap else scores
        scores = scores if sinks is None else torch.cat([scores, sinks.view(heads, sharing, 1)], -1)
        expected = (scores.softmax(-1)[..., : len(visible)] @ values[:, visible].double()).flatten(0, 1)
        errors.append((found[row, 0] - expected).abs().max() / expected.abs().max())
    error = float(torch.stack(errors).max())
    return None if error <= _ATTENTION_TOLERANCE else f"its decode attention is off by {error:.0%}"


def draw_mismatch(vocabulary: int, device: torch.device) -> str | None:
    """Triton's draw against torch's. A few tokens hold the mass, so that rounding cannot decide between neighbours."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(8, vocabulary, generator=generator)
    likely = torch.randint(vocabulary, (8, 12), generator=generator)
    logits.scatter_(1, likely, 25 + torch.randn(8, 12, generator=generator))
    uniforms = (torch.arange(8) + 0.5) / 8
    for top_k, top_p in product((None, 5), (1.0, 0.7)):
        sampling = Sampling(temperature=0.9, top_k=top_k, top_p=top_p)
        tokens, logprobs = draw_fused(logits.to(device), uniforms.to(device), sampling, triton=True)
        expected = draw(logits, uniforms, sampling)
        if not (torch.equal(tokens.cpu(), expected[0]) and torch.allclose(logprobs.cpu(), expected[1], atol=1e-4)):
            return "it draws other tokens than torch"
    return None
