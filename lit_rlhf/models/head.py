"""Computes log-probs, entropy and KL from hidden states, without holding all the logits at once.

T is the number of completion tokens, H the hidden size, and V the size of the vocabulary. The (T, V) logits are cut in
three ways:

- A chunk is a range of rows. Forward makes the logits one chunk at a time, and so does backward as a rule.
- A slab is a range of columns. Backward goes by slabs when the head's weight trains in 16 bits.
- A strip is a few rows of a chunk, which fit a CPU's cache.

On a GPU, `fused_head.py` takes the place of `_ChunkedHead`, unless the KL over the whole vocabulary is needed.

A name such as `d_inputs` is the gradient of the loss with respect to `inputs`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lit_rlhf._patches.torch import view
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import Context

# Half of the byte budget keeps chunks of logits for backward. The other half is working space for the current chunk.
_CHUNKS_IN_BUDGET = 8
_FUSED_CHUNKS_IN_BUDGET = 2  # the kernels work in place, so one chunk may fill the working space

# The start-up check enters the fused head here, for each device and dtype in which it has passed.
Fused = Callable[..., tuple[Tensor, Tensor, Tensor]]
FUSED: dict[tuple[torch.device, torch.dtype], Fused] = {}

_CPU_CACHE_BYTES = 2**21
_FP32_BYTES = 4
_ALL_ROWS = slice(None)
_LOGIT_SCALE_NAMES = ("logit_scale", "lm_head_multiplier", "output_multiplier")  # in the configs of different families


class LogitRule(NamedTuple):
    """What a model does to the output of its head, followed by the sampling temperature."""

    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float = 1.0) -> Self:
        """Read the rule from a model's config."""
        config = config.get_text_config()
        factors = [getattr(config, name, None) for name in _LOGIT_SCALE_NAMES]
        scale = next(filter(None, factors), 1.0)
        scale /= getattr(config, "logits_scaling", None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None), temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        """Apply the rule to the head's output, in place."""
        if self.soft_cap:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap / self.temperature)
        if self.scale == self.temperature:
            return logits
        return logits.mul_(self.scale / self.temperature)


class Distribution(NamedTuple):
    """The next-token distribution at T positions, kept as the head's inputs and weights.

    Without a `weight`, `inputs` are the (T, V) logits themselves.
    """

    inputs: Tensor  # (T, H)
    weight: Tensor | None  # (V, H)
    bias: Tensor | None
    rule: LogitRule

    def head_output(self, rows: slice) -> Tensor:
        """Return the logits of these positions as the matmul leaves them: in its dtype, and without the rule."""
        assert self.weight is not None
        return ops.large_linear(self.inputs[rows], self.weight, self.bias)

    def logits(self, rows: slice) -> Tensor:
        """Return the fp32 logits of these positions, in a new tensor."""
        if self.weight is None:
            return self.rule.apply_(self.inputs[rows].to(torch.float32, copy=True))
        return self.rule.apply_(self.head_output(rows).float())

    def logprobs(self, rows: slice) -> Tensor:
        return self.logits(rows).log_softmax(-1)

    def of_tokens(self, tokens: slice) -> Self:
        """Return the distribution that has only the logits of this part of the vocabulary."""
        if self.weight is None:
            return self._replace(inputs=self.inputs[:, tokens])
        bias = None if self.bias is None else self.bias[tokens]
        return self._replace(weight=self.weight[tokens], bias=bias)


class Target(NamedTuple):
    """A distribution to compare the policy with, and the `beta` that selects the `divergence` from it."""

    distribution: Distribution | None
    beta: float = 1.0


Compared = Distribution | Target | None  # a bare distribution stands for the KL to it, which has a `beta` of 1


def chunked_statistics(
    distribution: Distribution, targets: Tensor, compared: Compared, budget: int, *, fused: Fused | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the targets' log-probs, the entropy and the divergence from `compared`, each (T,).

    The logits take at most `budget` bytes, in forward and in backward. Only the start-up check passes `fused`.
    """
    other, beta = as_target(compared)
    inputs, weight, bias, rule = in_working_dtype(distribution)
    assert weight is not None
    is_16_bit = weight.itemsize < _FP32_BYTES
    if fused is None and other is None and not torch.compiler.is_compiling():
        fused = FUSED.get((weight.device, weight.dtype))
    if fused:
        chunks_in_budget = _FUSED_CHUNKS_IN_BUDGET
        logits_per_chunk = budget // (chunks_in_budget * weight.itemsize)
    else:
        chunks_in_budget = _CHUNKS_IN_BUDGET
        logits_per_chunk = budget // (chunks_in_budget * _FP32_BYTES)
    chunks = _even_slices(len(targets), max(1, logits_per_chunk // len(weight)), aligned=is_16_bit)

    # By chunks, each chunk would rewrite the weight's whole fp32 gradient, which takes longer than a 16-bit matmul.
    slabs = None
    other_has_weight = other is None or other.weight is not None
    if weight.requires_grad and is_16_bit and len(chunks) > 1 and other_has_weight:
        slabs = _even_slices(len(weight), max(1, logits_per_chunk // len(targets)), aligned=True)

    chunks_to_keep = 0
    if torch.is_grad_enabled() and not slabs:
        chunks_to_keep = chunks_in_budget // 2
    if fused:
        return fused(inputs, weight, bias, rule, targets, chunks, slabs, chunks_to_keep)
    return _ChunkedHead.apply(inputs, weight, bias, rule, targets, other, beta, chunks, slabs, chunks_to_keep)


def dense_statistics(logits: Tensor, targets: Tensor, compared: Compared) -> tuple[Tensor, Tensor, Tensor]:
    """Return the results of `chunked_statistics` from all the (T, V) logits, with plain autograd."""
    other, beta = as_target(compared)
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)
    if other is None:
        kl = torch.zeros_like(entropy)
    else:
        kl, _ = divergence(logprobs, other.logprobs(_ALL_ROWS), beta)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy, kl


def through_head(head: nn.Module, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    """Call `head` once with `compute` as its forward, so that ZeRO-3 gathers its weight once for all chunks."""
    return view(head, {head: {"forward": compute}}.get)(hidden)


def in_working_dtype(distribution: Distribution) -> Distribution:
    """Cast a distribution's tensors once for all chunks. Autocast would cast them again for each."""
    inputs, weight, bias, rule = distribution
    assert weight is not None
    if torch.is_autocast_enabled(inputs.device.type):
        dtype = torch.get_autocast_dtype(inputs.device.type)
    else:
        dtype = torch.promote_types(inputs.dtype, weight.dtype)
    return Distribution(inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), rule)


def divergence(logprobs: Tensor, other: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return the (T,) divergence between two distributions p and q, which are given as (T, V) log-probs.

    It is KL(p || q) at a `beta` of 1, and KL(q || p) at 0. In between, it is beta KL(q || m) + (1 - beta) KL(p || m),
    with the mixture m = beta q + (1 - beta) p (Agarwal et al. 2024).

    The second result is the part of the divergence that is an expectation under p. Backward needs it.
    """
    if beta == 1:
        kl = _kl(logprobs, other)
        return kl, kl
    if beta == 0:
        kl = _kl(other, logprobs)
        return kl, torch.zeros_like(kl)
    mixture = _log_mixture(logprobs, other, beta)
    kl_under_p = (1 - beta) * _kl(logprobs, mixture)
    return kl_under_p + beta * _kl(other, mixture), kl_under_p


def _kl(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other)).sum(-1)


def _log_mixture(logprobs: Tensor, other: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(other + math.log(beta), logprobs + math.log1p(-beta))


def as_target(compared: Compared) -> Target:
    if isinstance(compared, Target):
        return compared
    return Target(compared)


def _even_slices(total: int, max_size: int, *, aligned: bool) -> list[slice]:
    """Cut `range(total)` into the fewest slices of nearly equal size, because a short last one makes a slow matmul.

    With `aligned`, the size is a multiple of 64 or 8 where possible, which fills the tiles of tensor cores.
    """
    unit = 1
    if aligned:
        unit = next(multiple for multiple in (64, 8, 1) if multiple <= max_size)
    count = math.ceil(total / (max_size - max_size % unit))
    size = unit * math.ceil(total / count / unit)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


def _strips(logits: Tensor) -> list[slice]:
    """Cut the rows into strips. A CPU makes several passes over a strip quickly, because it stays in the cache."""
    size = len(logits)
    if logits.is_cpu:
        size = max(1, _CPU_CACHE_BYTES // (_FP32_BYTES * logits.shape[1]))
    return [slice(start, start + size) for start in range(0, len(logits), size)]


class _Gradients(NamedTuple):
    """The loss's gradient with respect to each (T,) statistic, or None for one that the loss does not use."""

    logprobs: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    beta: float  # which divergence `kl` belongs to
    soft_cap: float | None  # if set, the logits are soft_cap * tanh(x / soft_cap), and backward goes on to x

    def of_rows(self, rows: slice) -> "_Gradients":
        return _Gradients._make(field[rows] if isinstance(field, Tensor) else field for field in self)


class HeadContext(Context, Protocol):
    """What a head keeps for backward, besides its saved tensors. The fused head sets only the first four."""

    kept: dict[int, Tensor]  # the logits that need not be recomputed, by the index of their chunk
    rule: LogitRule
    chunks: list[slice]
    slabs: list[slice] | None  # None if backward goes by chunks
    other: Distribution | None
    beta: float
    log_normalizers: Tensor  # (2, T) the logsumexp of the logits and of the other logits; only set with `slabs`


class _ChunkedHead(torch.autograd.Function):
    """The output head and the statistics as one operation, whose backward recomputes most of the logits."""

    @staticmethod
    def forward(
        ctx: HeadContext,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        targets: Tensor,
        other: Distribution | None,
        beta: float,
        chunks: list[slice],
        slabs: list[slice] | None,
        chunks_to_keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        distribution = Distribution(inputs, weight, bias, rule)
        statistics = inputs.new_empty(4, len(targets), dtype=torch.float32)
        ctx.kept = {}
        ctx.log_normalizers = torch.empty_like(statistics[:2])
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(chunks):
                logits = distribution.logits(rows)
                other_logits = None if other is None else other.logits(rows)
                statistics[:, rows] = _statistics(logits, targets[rows], other_logits, beta)
                if slabs:
                    ctx.log_normalizers[0, rows] = logits.gather(1, targets[rows, None])[:, 0] - statistics[0, rows]
                    if other_logits is not None:
                        ctx.log_normalizers[1, rows] = other_logits.logsumexp(-1)
                if index < chunks_to_keep:
                    ctx.kept[index] = logits
                del logits, other_logits  # free them before the next chunk is made
        ctx.save_for_backward(inputs, weight, bias, targets, statistics)
        ctx.rule = rule
        ctx.other = other
        ctx.beta = beta
        ctx.chunks = chunks
        ctx.slabs = slabs
        ctx.set_materialize_grads(False)
        return statistics[0].clone(), statistics[1].clone(), statistics[2].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: HeadContext, d_logprobs: Tensor | None, d_entropy: Tensor | None, d_kl: Tensor | None) -> Any:
        rule = ctx.rule
        inputs, weight, bias, targets, statistics = ctx.saved_tensors
        distribution = Distribution(inputs, weight, bias, rule)
        if d_logprobs is None:
            d_logprobs = torch.zeros_like(statistics[0])

        # Applying the rule's factor to these (T,) gradients saves a pass over the logits.
        factor = rule.scale / rule.temperature
        if d_entropy is not None:
            d_entropy = d_entropy * factor
        if d_kl is not None:
            d_kl = d_kl * factor
        soft_cap = None
        if rule.soft_cap:
            soft_cap = rule.soft_cap / rule.temperature
        gradients = _Gradients(d_logprobs * factor, d_entropy, d_kl, ctx.beta, soft_cap)
        other = None if d_kl is None else ctx.other

        def of_chunk(rows: slice, logits: Tensor | None) -> Tensor:
            if logits is None:
                logits = distribution.logits(rows)
            other_logits = None if other is None else other.logits(rows)
            _chunk_to_gradient_(logits, targets[rows], other_logits, statistics[:, rows], gradients.of_rows(rows))
            return logits

        def of_slab(tokens: slice) -> Tensor:
            logits = distribution.of_tokens(tokens).logits(_ALL_ROWS)
            other_logits = None if other is None else other.of_tokens(tokens).logits(_ALL_ROWS)
            _slab_to_gradient_(logits, targets - tokens.start, other_logits, ctx.log_normalizers, statistics, gradients)
            return logits

        d_inputs, d_weight, d_bias = head_gradients(ctx, distribution, of_chunk, of_slab)
        return d_inputs, d_weight, d_bias, None, None, None, None, None, None, None


def _statistics(logits: Tensor, targets: Tensor, other_logits: Tensor | None, beta: float) -> Tensor:
    """Return (4, rows): the targets' log-probs, the entropy, and both results of `divergence`.

    The last two are 0 without `other_logits`.
    """
    statistics = logits.new_zeros(4, len(logits))
    target_logprobs, entropy, kl, kl_under_p = statistics
    if other_logits is None and ops.available(logits):
        ops.statistics(logits, targets, target_logprobs, entropy)
        return statistics
    for strip in _strips(logits):
        logprobs = logits[strip].log_softmax(-1)
        target_logprobs[strip] = logprobs.gather(1, targets[strip, None])[:, 0]
        if other_logits is not None:
            kl[strip], kl_under_p[strip] = divergence(logprobs, other_logits[strip].log_softmax(-1), beta)
        entropy[strip] = logprobs.exp().mul_(logprobs).sum(-1).neg_()
    return statistics


def head_gradients(
    ctx: HeadContext,
    distribution: Distribution,
    of_chunk: Callable[[slice, Tensor | None], Tensor],
    of_slab: Callable[[slice], Tensor],
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the inputs, the weight and the bias.

    `of_chunk` and `of_slab` return the gradient of a part of the logits. `of_chunk` also gets them, if they were kept.
    """
    with torch.autocast(distribution.inputs.device.type, enabled=False):
        if ctx.slabs:
            return _backward_by_slabs(ctx, distribution, of_slab)
        return _backward_by_chunks(ctx, distribution, of_chunk)


def _backward_by_chunks(
    ctx: HeadContext, distribution: Distribution, of_chunk: Callable[[slice, Tensor | None], Tensor]
) -> tuple[Tensor | None, ...]:
    """Write each row of the inputs' gradient once, and sum those of the weight and the bias over the chunks."""
    inputs, weight, _, _ = distribution
    assert weight is not None
    d_inputs = torch.empty_like(inputs)
    d_weight = None
    d_bias = None
    for index, rows in enumerate(ctx.chunks):
        chunk = of_chunk(rows, ctx.kept.pop(index, None)).to(weight.dtype)
        if ops.is_onednn_faster(chunk, weight):
            d_inputs[rows] = ops.large_linear(chunk, weight, transposed=True)
        else:
            torch.mm(chunk, weight, out=d_inputs[rows])
        if ctx.needs_input_grad[1]:
            d_weight = _add_matmul(d_weight, chunk.T, inputs[rows])
        if ctx.needs_input_grad[2]:
            if d_bias is None:
                d_bias = chunk.new_zeros(len(weight), dtype=torch.float32)
            d_bias += chunk.sum(0, dtype=torch.float32)
        del chunk  # free it before the next chunk is made
    return d_inputs, d_weight, d_bias


def _backward_by_slabs(
    ctx: HeadContext, distribution: Distribution, of_slab: Callable[[slice], Tensor]
) -> tuple[Tensor | None, ...]:
    """Write each row of the weight's gradient once, and sum only the inputs' gradient (T, H) over the slabs."""
    inputs, weight, _, _ = distribution
    assert weight is not None
    d_inputs = None
    d_weight = torch.empty_like(weight)
    d_bias_parts = []
    for tokens in ctx.slabs or ():
        slab = of_slab(tokens).to(weight.dtype)
        torch.mm(slab.T, inputs, out=d_weight[tokens])
        d_inputs = _add_matmul(d_inputs, slab, weight[tokens])
        if ctx.needs_input_grad[2]:
            d_bias_parts.append(slab.sum(0, dtype=torch.float32))
        del slab  # free it before the next slab is made
    if not d_bias_parts:
        return d_inputs, d_weight, None
    return d_inputs, d_weight, torch.cat(d_bias_parts)


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to a total, in fp32. None starts a new total, which is cast only if a second term comes."""
    if total is None:
        return left @ right
    total = total.float()
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return total.add_(left @ right)


def _chunk_to_gradient_(
    logits: Tensor, targets: Tensor, other_logits: Tensor | None, statistics: Tensor, gradients: _Gradients
) -> None:
    """Overwrite a chunk of logits with their gradient."""
    if other_logits is None and not gradients.soft_cap and ops.available(logits):
        d_entropy = gradients.entropy
        if d_entropy is None:
            d_entropy = torch.zeros_like(gradients.logprobs)
        ops.statistics_backward_(logits, targets, gradients.logprobs, d_entropy)
        return
    for strip in _strips(logits):
        _write_gradient_(
            logits[strip],
            logprobs=logits[strip].log_softmax(-1),
            other_logprobs=None if other_logits is None else other_logits[strip].log_softmax(-1),
            target_columns=targets[strip, None],
            target_terms=gradients.logprobs[strip, None],
            statistics=statistics[:, strip],
            gradients=gradients.of_rows(strip),
        )


def _slab_to_gradient_(
    logits: Tensor,
    targets: Tensor,
    other_logits: Tensor | None,
    log_normalizers: Tensor,
    statistics: Tensor,
    gradients: _Gradients,
) -> None:
    """Overwrite a slab of logits with their gradient. `targets` count from its first column, and may lie outside it."""
    is_inside = ((targets >= 0) & (targets < logits.shape[1]))[:, None]
    target_columns = targets[:, None].where(is_inside, 0)
    logprobs = logits - log_normalizers[0, :, None]
    # The targets take their log-probs from forward. A matmul of another shape may round a logit the other way, and
    # that matters most for them.
    logprobs.scatter_(1, target_columns, statistics[0, :, None].where(is_inside, logprobs[:, :1]))
    other_logprobs = None
    if other_logits is not None:
        other_logprobs = other_logits.sub_(log_normalizers[1, :, None])
    target_terms = gradients.logprobs[:, None] * is_inside
    _write_gradient_(logits, logprobs, other_logprobs, target_columns, target_terms, statistics, gradients)


def _write_gradient_(
    logits: Tensor,
    logprobs: Tensor,
    other_logprobs: Tensor | None,
    target_columns: Tensor,
    target_terms: Tensor,
    statistics: Tensor,
    gradients: _Gradients,
) -> None:
    """Overwrite the logits with their gradient. Both tensors of log-probs are overwritten too.

    The gradient is the softmax p times `factor`, plus `target_terms` in `target_columns`, which are (rows, 1) each.
    The gradient of KL(q || p) is p - q, so it alone has a further term, which is not a multiple of p.
    """
    _, entropy, _, kl_under_p = statistics[:, :, None]
    factor = -gradients.logprobs[:, None]
    if gradients.entropy is not None:
        factor = (logprobs + entropy).mul_(-gradients.entropy[:, None]).add_(factor)

    q_term = None
    if gradients.kl is not None and other_logprobs is not None:
        d_kl = gradients.kl[:, None]
        if gradients.beta == 0:
            factor = factor + d_kl
            q_term = other_logprobs.exp_().mul_(d_kl)
        else:
            log_ratios = _weighted_log_ratios_(logprobs, other_logprobs, gradients.beta)
            factor = log_ratios.add_(kl_under_p).mul_(-d_kl).add_(factor)

    tanh_slope = None
    if gradients.soft_cap:
        tanh_slope = logits.div(gradients.soft_cap).square_().neg_().add_(1)
    torch.mul(logprobs.exp_(), factor, out=logits).scatter_add_(1, target_columns, target_terms)
    if q_term is not None:
        logits.sub_(q_term)
    if tanh_slope is not None:
        logits.mul_(tanh_slope)


def _weighted_log_ratios_(logprobs: Tensor, other_logprobs: Tensor, beta: float) -> Tensor:
    """Return log(q / p) at a `beta` of 1, and otherwise (1 - beta) log(m / p). This may overwrite `other_logprobs`."""
    if beta == 1:
        return other_logprobs.sub_(logprobs)
    return _log_mixture(logprobs, other_logprobs, beta).sub_(logprobs).mul_(1 - beta)
