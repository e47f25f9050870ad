"""Drawing tokens by inverse CDF, from one uniform number each."""

from collections.abc import Callable

import torch
from torch import Tensor

from lit_rlhf.kernels import ops
from lit_rlhf.types import Sampling

Draw = Callable[[Tensor, Tensor, Sampling], tuple[Tensor, Tensor]]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """(R, V) fp32 logits and (R,) uniforms, to tokens and their log-probs under the whole tempered softmax."""
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = logits.log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        probs = logprobs.exp()
        if sampling.narrows:
            probs = probs.masked_fill_(probs < _lowest_kept(probs, sampling), 0)
        # A CPU sums in order. A GPU's parallel sum in fp32 could step up at a token of probability 0.
        cdf = probs.cumsum(-1, dtype=torch.float64) if probs.is_cuda else probs.cumsum_(-1)
        total = cdf[:, -1:]
        target = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def draw_fused(logits: Tensor, uniforms: Tensor, sampling: Sampling, *, triton: bool = False) -> tuple[Tensor, Tensor]:
    """`draw`, in one call where a kernel can do it."""
    if sampling.temperature and triton:
        from lit_rlhf.kernels import triton_draw

        return triton_draw.draw(logits, uniforms, sampling)
    if sampling.temperature and not sampling.narrows and ops.available(logits):
        return ops.draw(logits, uniforms, 1 / sampling.temperature)
    return draw(logits, uniforms, sampling)


def _lowest_kept(probs: Tensor, sampling: Sampling) -> Tensor:
    """(R, 1). As in transformers, top-p counts within what top-k has left."""
    lowest = probs.amax(-1, keepdim=True) * sampling.min_p
    if not sampling.top_k and sampling.top_p == 1:
        return lowest
    vocabulary = probs.shape[1]
    if sampling.top_k:
        best = probs.topk(min(sampling.top_k, vocabulary)).values
        needed = sampling.top_p * best.sum(-1, keepdim=True)
    else:
        needed = probs.new_full((1, 1), sampling.top_p)
        # A few tokens nearly always hold the mass, and a CPU finds them far faster than it sorts.
        best = probs.topk(min(256, vocabulary) if probs.is_cpu else vocabulary).values
        while best.shape[1] < vocabulary and (best.cumsum(-1)[:, -1:] < needed).any():
            best = probs.topk(min(8 * best.shape[1], vocabulary)).values
    if sampling.top_p == 1:
        return torch.maximum(lowest, best[:, -1:])
    last = (best.cumsum(-1) < needed).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1)
    return torch.maximum(lowest, best.gather(1, last))
