"""Log-probs, entropy and their gradient on a GPU, straight from the output of the head's matmul.

Forward reads each logit once, and backward overwrites it with its gradient. Both compute in fp32, and store no fp32
copy of 16-bit logits.

Liger's kernels do not fit. Its Triton ones give no entropy. Its scaled cross entropy does, but has no bias or soft cap,
and needs CuTe or cuTile and a recent card.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # A program reads this many logits at once.
_WARPS = 8

# Where these arguments start in memory varies between chunks, and must not cost a compilation.
_PER_ROW = ("targets", "logprobs", "entropy", "tops", "log_totals")

# The scale, the soft cap and the temperature. The scale and the temperature are above 0.
Rule = tuple[float, float | None, float]


class Softmax(NamedTuple):
    """What forward writes about each row, and backward reads. Each is a contiguous fp32 tensor of shape (rows,)."""

    logprobs: Tensor  # of the targets
    entropy: Tensor
    tops: Tensor  # the largest of the row's `_values`
    log_totals: Tensor  # the log of the softmax's denominator, if its largest term is 1


def statistics(logits: Tensor, targets: Tensor, rule: Rule, out: Softmax) -> None:
    """Fill `out` from contiguous (rows, V) logits, to which the rule has not been applied.

    A target outside the vocabulary gets a log-prob of NaN.
    """
    rows, columns = logits.shape
    with torch.cuda.device_of(logits):
        _statistics[(rows,)](
            logits, targets.contiguous(), *out, columns, **_constants(rule), BLOCK=_BLOCK, num_warps=_WARPS
        )


def to_gradient_(
    logits: Tensor,
    first_token: int,
    targets: Tensor,
    rule: Rule,
    softmax: Softmax,
    d_logprobs: Tensor,
    d_entropy: Tensor,
) -> None:
    """Overwrite contiguous logits with their gradient. They may be a slab of the vocabulary, from `first_token` on.

    `d_logprobs` and `d_entropy` must already be multiplied by the rule's scale over its temperature.
    """
    rows, columns = logits.shape
    with torch.cuda.device_of(logits):
        _to_gradient[rows, triton.cdiv(columns, _BLOCK)](
            logits,
            targets.contiguous(),
            *softmax,
            d_logprobs.contiguous(),
            d_entropy.contiguous(),
            columns,
            first_token,
            **_constants(rule),
            BLOCK=_BLOCK,
            num_warps=_WARPS,
        )


def _constants(rule: Rule) -> dict[str, float]:
    """Write the rule as `factor * tanh(TANH_SCALE * logits)`, or as `factor * logits` with a TANH_SCALE of 0."""
    scale, soft_cap, temperature = rule
    if soft_cap:
        return {"factor": soft_cap / temperature, "TANH_SCALE": scale / soft_cap}
    return {"factor": scale / temperature, "TANH_SCALE": 0}


@triton.jit
def _values(logits: tl.tensor, TANH_SCALE: tl.constexpr) -> tl.tensor:
    """Return in fp32 what the rule makes of the logits, before it multiplies them by `factor`."""
    values = logits.to(tl.float32)
    if TANH_SCALE != 0:
        values = 2 * tl.sigmoid(values * (2 * TANH_SCALE)) - 1  # This is tanh.
    return values


@triton.jit
def _bounded(exponents: tl.tensor) -> tl.tensor:
    """Raise minus infinity to a number whose exp is 0 too, so that x exp(x) is 0. Unlike `tl.maximum`, it keeps NaN."""
    return tl.where(exponents < -1e4, -1e4, exponents)


@triton.jit(do_not_specialize=_PER_ROW)
def _statistics(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    columns: tl.int32,
    factor: tl.float32,
    TANH_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the `Softmax` of one row, in one pass."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * columns

    # With x = factor * (value - top), these sum exp(x) and x exp(x). They are corrected whenever `top` rises.
    top = tl.full([], -3e38, tl.float32)
    masses = tl.zeros([BLOCK], tl.float32)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = _values(tl.load(logits + tokens, tokens < columns, 0.0), TANH_SCALE)
        values = tl.where(tokens < columns, values, float("-inf"))
        higher = tl.maximum(top, tl.max(values))
        shift = _bounded((top - higher) * factor)
        shrink = tl.exp(shift)
        exponents = _bounded((values - higher) * factor)
        weights = tl.exp(exponents)
        products = (products + shift * masses) * shrink + exponents * weights
        masses = masses * shrink + weights
        top = higher
    total = tl.sum(masses)
    log_total = tl.log(total)

    target = tl.load(targets + row)
    is_known = (target >= 0) & (target < columns)
    target_value = _values(tl.load(logits + target, is_known, 0.0), TANH_SCALE)
    tl.store(logprobs + row, tl.where(is_known, (target_value - top) * factor - log_total, float("nan")))
    tl.store(entropy + row, log_total - tl.sum(products) / total)
    tl.store(tops + row, top)
    tl.store(log_totals + row, log_total)


@triton.jit(do_not_specialize=(*_PER_ROW, "d_logprobs", "d_entropy", "first_token"))
def _to_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    tops: tl.tensor,
    log_totals: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropy: tl.tensor,
    columns: tl.int32,
    first_token: tl.int32,
    factor: tl.float32,
    TANH_SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite one block of a row with d_logprob * (onehot - p) - d_entropy * p * (log p + entropy)."""
    row = tl.program_id(0)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * columns
    values = _values(tl.load(logits + places, places < columns, 0.0), TANH_SCALE)
    log_p = (values - tl.load(tops + row)) * factor - tl.load(log_totals + row)

    # The target takes its log-prob from forward. A slab's matmul may round a logit the other way than a chunk's did,
    # and that matters most for the target.
    is_target = places == (tl.load(targets + row) - first_token).to(tl.int32)
    log_p = _bounded(tl.where(is_target, tl.load(logprobs + row), log_p))
    p = tl.exp(log_p)

    gradient = tl.load(d_logprobs + row) * (is_target.to(tl.float32) - p)
    gradient -= tl.load(d_entropy + row) * p * (log_p + tl.load(entropy + row))
    if TANH_SCALE != 0:
        gradient *= 1 - values * values
    # This is the only rounding, so a loss scale protects small gradients. An overflow gives infinity, as it must.
    tl.store(logits + places, gradient.to(logits.dtype.element_ty), places < columns)
