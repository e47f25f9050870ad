"""Draws tokens on a GPU in one launch, with top-k, top-p and min-p, and without sorting the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_rlhf.types import Sampling

_BLOCK = 2048  # A program reads the logits of this many tokens at once.


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return one token for each row, and its log-prob, (R,) each. The temperature must be above 0.

    The log-probs reflect the temperature, but not top-k, top-p or min-p.
    """
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.long)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    top_k = min(sampling.top_k or 0, vocabulary)
    with torch.cuda.device_of(logits):
        _draw[(rows,)](
            logits.contiguous(),
            uniforms.contiguous(),
            tokens,
            logprobs,
            1 / sampling.temperature,
            float(top_k),
            float(sampling.top_p),
            float(sampling.min_p),
            HAS_TOP_K=top_k > 0,
            HAS_TOP_P=sampling.top_p < 1,
            V=vocabulary,
            BLOCK=min(_BLOCK, triton.next_power_of_2(vocabulary)),
            num_warps=8,
        )
    return tokens, logprobs


@triton.jit
def _weights(logits: tl.tensor, ids: tl.tensor, top: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the weights of these tokens, which are their probabilities divided by the largest one."""
    return tl.exp((tl.load(logits + ids, ids < V, float("-inf")).to(tl.float32) - top) * scale)


@triton.jit
def _kept(
    logits: tl.tensor, top: tl.tensor, scale: tl.tensor, lowest: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum and the count of the weights that are at least `lowest`."""
    mass, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        weights = _weights(logits, start + tl.arange(0, BLOCK), top, scale, V)
        mass += tl.where(weights < lowest, 0.0, weights)  # A NaN is kept, so that it shows.
        count += tl.where(weights >= lowest, 1.0, 0.0)
    return tl.sum(mass), tl.sum(count)


@triton.jit
def _threshold(
    logits: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    needed: tl.tensor,
    BY_COUNT: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest weight such that those at or above it come to `needed`, by count or by sum.

    Floats from 0 to 1 are ordered as their low 30 bits are. Each pass over the row settles three of those bits.
    """
    digits, bits = tl.arange(0, 8), tl.zeros([], tl.int32)
    for done in range(10):
        candidates = bits | (digits << (27 - 3 * done))
        bounds = candidates.to(tl.float32, bitcast=True)
        reached = tl.zeros([8, BLOCK], tl.float32)
        for start in range(0, V, BLOCK):
            weights = _weights(logits, start + tl.arange(0, BLOCK), top, scale, V)[None, :]
            reached += tl.where(weights >= bounds[:, None], tl.zeros_like(weights) + 1 if BY_COUNT else weights, 0.0)
        bits = tl.max(tl.where(tl.sum(reached, 1) >= needed, candidates, bits))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    logits: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    scale: tl.float32,
    top_k: tl.float32,
    top_p: tl.float32,
    min_p: tl.float32,
    HAS_TOP_K: tl.constexpr,
    HAS_TOP_P: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Draw the token of one row."""
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * V
    tops = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, V, BLOCK):
        tops = tl.maximum(tops, tl.load(logits + start + lanes, start + lanes < V, float("-inf")).to(tl.float32))
    top = tl.max(tops)
    total, _ = _kept(logits, top, scale, 0.0, V, BLOCK)

    lowest, mass = min_p, total
    if HAS_TOP_K:
        last = _threshold(logits, top, scale, top_k, True, V, BLOCK)
        mass, count = _kept(logits, top, scale, last, V, BLOCK)
        # Top-p counts within exactly k tokens, even if more of them tie for the last place.
        lowest, mass = tl.maximum(lowest, last), mass - (count - top_k) * last
    if HAS_TOP_P:
        lowest = tl.maximum(lowest, _threshold(logits, top, scale, top_p * mass, False, V, BLOCK))
    mass = total
    if lowest > 0:
        mass, _ = _kept(logits, top, scale, lowest, V, BLOCK)

    # Find the last block that begins at or before the target, and then the last such token. Skip any of weight 0.
    target, passed, before, block_start = tl.load(uniforms + row) * mass, 0.0, 0.0, 0
    for start in range(0, V, BLOCK):
        weights = _weights(logits, start + lanes, top, scale, V)
        added = tl.sum(tl.where(weights >= lowest, weights, 0.0))
        is_reached = (added > 0) & (passed <= target)
        before, block_start = tl.where(is_reached, passed, before), tl.where(is_reached, start, block_start)
        passed += added
    weights = _weights(logits, block_start + lanes, top, scale, V)
    weights = tl.where(weights >= lowest, weights, 0.0)
    begins = before + (tl.cumsum(weights, 0) - weights)
    token = block_start + tl.max(tl.where((weights > 0) & (begins <= target), lanes, 0))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token).to(tl.float32) - top) * scale - tl.log(total))
