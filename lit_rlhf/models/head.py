"""From hidden states to log-probs, entropy and KL, without holding all the logits at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lit_rlhf._patches.torch import view
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import Context

_CPU_CACHE_BYTES = 2**21


class Gradients(NamedTuple):
    """Of the loss, with respect to each (T,) statistic. None for one that the loss does not use."""

    chosen: Tensor
    entropy: Tensor | None
    kl: Tensor | None
    beta: float = 1.0  # which divergence `kl` is

    def at(self, rows: slice) -> "Gradients":
        return Gradients._make(each[rows] if isinstance(each, Tensor) else each for each in self)


def divergence(logprobs: Tensor, other: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Of two (T, V) log-probs, p and q: KL(p || q) at a `beta` of 1, and KL(q || p) at 0.

    Between, it is beta KL(q || m) + (1 - beta) KL(p || m), for m = beta q + (1 - beta) p (Agarwal et al. 2024).
    The second result is the part of the first that is a mean under p.
    """
    if beta == 1:
        kl = _kl(logprobs, other)
        return kl, kl
    if beta == 0:
        kl = _kl(other, logprobs)
        return kl, torch.zeros_like(kl)
    mixture = _log_mixture(logprobs, other, beta)
    own = (1 - beta) * _kl(logprobs, mixture)
    return own + beta * _kl(other, mixture), own


def _kl(logprobs: Tensor, other: Tensor) -> Tensor:
    return (logprobs.exp() * (logprobs - other)).sum(-1)


def _log_mixture(logprobs: Tensor, other: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(other + math.log(beta), logprobs + math.log1p(-beta))


def statistics(logits: Tensor, targets: Tensor, other_logits: Tensor | None, beta: float = 1.0) -> Tensor:
    """(4, T): the targets' log-probs, the entropy, and both results of `divergence`, or 0 without other logits."""
    found = logits.new_zeros(4, len(logits))
    chosen, entropy, kl, own_kl = found
    if other_logits is None and ops.available(logits):
        ops.statistics(logits, targets, chosen, entropy)
        return found
    for strip in _strips(logits):
        logprobs = logits[strip].log_softmax(-1)
        chosen[strip] = logprobs.gather(1, targets[strip, None])[:, 0]
        if other_logits is not None:
            kl[strip], own_kl[strip] = divergence(logprobs, other_logits[strip].log_softmax(-1), beta)
        entropy[strip] = logprobs.exp().mul_(logprobs).sum(-1).neg_()
    return found


def to_gradient_(
    logits: Tensor, targets: Tensor, other_logits: Tensor | None, found: Tensor, given: Gradients, cap: float | None
) -> None:
    """Overwrites the logits with their gradient; for logits that are `cap * tanh(x / cap)`, with the gradient of x."""
    if other_logits is None and not cap and ops.available(logits):
        d_entropy = torch.zeros_like(given.chosen) if given.entropy is None else given.entropy
        ops.statistics_backward_(logits, targets, given.chosen, d_entropy)
        return
    for strip in _strips(logits):
        other = None if other_logits is None else other_logits[strip].log_softmax(-1)
        chosen = targets[strip, None], given.chosen[strip, None]
        _overwrite(logits[strip], logits[strip].log_softmax(-1), other, chosen, found[:, strip], given.at(strip), cap)


def slab_to_gradient_(
    logits: Tensor,
    targets: Tensor,
    other_logits: Tensor | None,
    log_totals: Tensor,
    found: Tensor,
    given: Gradients,
    cap: float | None,
) -> None:
    """`to_gradient_` for some columns of the logits, from whose first `targets` count. They may lie outside."""
    is_inside = ((targets >= 0) & (targets < logits.shape[1]))[:, None]
    columns, logprobs = targets[:, None].where(is_inside, 0), logits - log_totals[0, :, None]
    # As forward had them: a matmul of another shape may round a logit the other way, which counts most for these.
    logprobs.scatter_(1, columns, found[0, :, None].where(is_inside, logprobs[:, :1]))
    other = None if other_logits is None else other_logits.sub_(log_totals[1, :, None])
    _overwrite(logits, logprobs, other, (columns, given.chosen[:, None] * is_inside), found, given, cap)


def _overwrite(
    logits: Tensor,
    logprobs: Tensor,
    other_logprobs: Tensor | None,
    chosen: tuple[Tensor, Tensor],
    found: Tensor,
    given: Gradients,
    cap: float | None,
) -> None:
    """`chosen` are the targets' columns and their own terms, (T, 1) each. Both log-probs are overwritten too."""
    _, entropy, _, own_kl = found[:, :, None]
    factor = -given.chosen[:, None]  # of the softmax, in the gradient
    if given.entropy is not None:
        factor = (logprobs + entropy).mul_(-given.entropy[:, None]).add_(factor)
    pull = None  # forward KL's gradient is p - q, whose second term is no multiple of the softmax
    if given.kl is not None and other_logprobs is not None:
        d_kl, beta = given.kl[:, None], given.beta
        if beta == 0:
            factor, pull = factor + d_kl, other_logprobs.exp_().mul_(d_kl)
        else:
            is_reverse = beta == 1
            gaps = (other_logprobs if is_reverse else _log_mixture(logprobs, other_logprobs, beta)).sub_(logprobs)
            factor = (gaps if is_reverse else gaps.mul_(1 - beta)).add_(own_kl).mul_(-d_kl).add_(factor)
    slope = logits.div(cap).square_().neg_().add_(1) if cap else None
    torch.mul(logprobs.exp_(), factor, out=logits).scatter_add_(1, *chosen)
    if pull is not None:
        logits.sub_(pull)
    if slope is not None:
        logits.mul_(slope)


def _strips(logits: Tensor) -> list[slice]:
    """A CPU makes several passes over a few rows faster than over all, because they stay in its cache."""
    size = max(1, _CPU_CACHE_BYTES // (4 * logits.shape[1])) if logits.is_cpu else len(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


# Half of the byte budget keeps softmaxes for backward; the other half is working space for the chunk in hand.
_CHUNKS_IN_BUDGET = 8
_CHUNKS_KEPT = 4


class LogitRule(NamedTuple):
    """What a model does to the output of its head, followed by our temperature."""

    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: PreTrainedConfig, temperature: float = 1.0) -> Self:
        config = config.get_text_config()
        factors = (getattr(config, name, None) for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"))
        scale = next(filter(None, factors), 1.0)
        scale /= getattr(config, "logits_scaling", None) or 1.0
        return cls(scale, getattr(config, "final_logit_softcapping", None), temperature)

    def apply_(self, logits: Tensor) -> Tensor:
        if self.soft_cap:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap / self.temperature)
        return logits if self.scale == self.temperature else logits.mul_(self.scale / self.temperature)


class Distribution(NamedTuple):
    """The next-token distribution at T positions, kept in factors. Without a `weight`, `inputs` are the logits."""

    inputs: Tensor  # (T, H)
    weight: Tensor | None  # (V, H)
    bias: Tensor | None
    rule: LogitRule

    def logits(self, rows: slice) -> Tensor:
        if self.weight is None:
            return self.rule.apply_(self.inputs[rows].to(torch.float32, copy=True))
        return self.rule.apply_(ops.large_linear(self.inputs[rows], self.weight, self.bias).float())

    def of_tokens(self, tokens: slice) -> Self:
        """Its logits for this part of the vocabulary."""
        if self.weight is None:
            return self._replace(inputs=self.inputs[:, tokens])
        return self._replace(weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])

    def logprobs(self, rows: slice) -> Tensor:
        return self.logits(rows).log_softmax(-1)


class Target(NamedTuple):
    """A distribution, with the `beta` of the `softmax.divergence` from it. By itself, one stands for the KL to it."""

    distribution: Distribution | None
    beta: float = 1.0


Compared = Distribution | Target | None


def through_head(head: nn.Module, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    """Call `head` once with `compute` as its forward, so that ZeRO-3 gathers its weight once, whatever the chunks."""
    return view(head, {head: {"forward": compute}}.get)(hidden)


def in_working_dtype(distribution: Distribution) -> Distribution:
    """Cast once for all chunks, as autocast would for each."""
    inputs, weight, bias, rule = distribution
    assert weight is not None
    device = inputs.device.type
    own = torch.promote_types(inputs.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else own
    return Distribution(inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), rule)


def dense_statistics(logits: Tensor, targets: Tensor, compared: Compared) -> tuple[Tensor, Tensor, Tensor]:
    """What `chunked_statistics` gives, by autograd from (T, V) logits."""
    other, beta = compared if isinstance(compared, Target) else Target(compared)
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)
    kl = torch.zeros_like(entropy) if other is None else divergence(logprobs, other.logprobs(slice(None)), beta)[0]
    return logprobs.gather(1, targets[:, None])[:, 0], entropy, kl


def chunked_statistics(
    distribution: Distribution, targets: Tensor, compared: Compared, budget: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, the entropy and the divergence from `compared`, each (T,), within `budget` bytes."""
    other, beta = compared if isinstance(compared, Target) else Target(compared)
    inputs, weight, bias, rule = in_working_dtype(distribution)
    assert weight is not None
    max_rows = max(1, budget // (_CHUNKS_IN_BUDGET * 4 * len(weight)))
    chunks, slabs = _even_slices(len(targets), max_rows, aligned=weight.itemsize < 4), None
    # A 16-bit matmul cannot add to an fp32 gradient in place, so each chunk would rewrite all of it.
    if weight.requires_grad and weight.itemsize < 4 and len(chunks) > 1 and (other is None or other.weight is not None):
        slabs = _even_slices(len(weight), max(1, budget // (_CHUNKS_IN_BUDGET * 4 * len(targets))), aligned=True)
    keep = _CHUNKS_KEPT if torch.is_grad_enabled() and not slabs else 0
    return _ChunkedHead.apply(inputs, weight, bias, rule, targets, other, beta, chunks, slabs, keep)


def _even_slices(total: int, most: int, *, aligned: bool) -> list[slice]:
    """A short last one would make a slow matmul, and so would a size that does not fill tensor cores' tiles."""
    unit = next(unit for unit in (64, 8, 1) if unit <= most) if aligned else 1
    size = unit * math.ceil(total / math.ceil(total / (most - most % unit)) / unit)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class _HeadContext(Context, Protocol):
    kept: dict[int, Tensor]  # logits, by chunk
    rule: LogitRule
    other: Distribution | None
    beta: float
    chunks: list[slice]  # of the rows
    slabs: list[slice] | None  # of the vocabulary, if backward goes by those
    log_totals: Tensor  # (2, T) of the softmax's denominator, and of the other's; with `slabs` only


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _HeadContext,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        targets: Tensor,
        other: Distribution | None,
        beta: float,
        chunks: list[slice],
        slabs: list[slice] | None,
        keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        found = inputs.new_empty(4, len(targets), dtype=torch.float32)
        ctx.kept, ctx.log_totals = {}, torch.empty_like(found[:2])
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(chunks):
                logits = Distribution(inputs, weight, bias, rule).logits(rows)  # (chunk, V)
                other_logits = None if other is None else other.logits(rows)
                found[:, rows] = statistics(logits, targets[rows], other_logits, beta)
                if slabs:
                    ctx.log_totals[0, rows] = logits.gather(1, targets[rows, None])[:, 0] - found[0, rows]
                    ctx.log_totals[1, rows] = 0 if other_logits is None else other_logits.logsumexp(-1)
                if index < keep:
                    ctx.kept[index] = logits
                del logits, other_logits
        ctx.save_for_backward(inputs, weight, bias, targets, found)
        ctx.rule, ctx.other, ctx.beta, ctx.chunks, ctx.slabs = rule, other, beta, chunks, slabs
        ctx.set_materialize_grads(False)
        return found[0].clone(), found[1].clone(), found[2].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _HeadContext, d_chosen: Tensor | None, d_entropy: Tensor | None, d_kl: Tensor | None) -> Any:
        rule, found = ctx.rule, ctx.saved_tensors[-1]
        # The rule's factor goes on these, which spares a pass over the logits.
        outer = (torch.zeros_like(found[0]) if d_chosen is None else d_chosen, d_entropy, d_kl)
        scaled: list[Any] = [None if each is None else each * (rule.scale / rule.temperature) for each in outer]
        given = Gradients._make([*scaled, ctx.beta])
        cap = rule.soft_cap and rule.soft_cap / rule.temperature
        with torch.autocast(found.device.type, enabled=False):
            return *(_backward_by_slabs if ctx.slabs else _backward_by_chunks)(ctx, given, cap), *[None] * 7


def _backward_by_chunks(ctx: _HeadContext, given: Gradients, cap: float | None) -> tuple[Tensor | None, ...]:
    inputs, weight, bias, targets, found = ctx.saved_tensors
    d_inputs, d_weight, d_bias = torch.empty_like(inputs), None, None
    for index, rows in enumerate(ctx.chunks):
        chunk = ctx.kept.pop(index) if index in ctx.kept else Distribution(inputs, weight, bias, ctx.rule).logits(rows)
        other_logits = None if given.kl is None or ctx.other is None else ctx.other.logits(rows)
        to_gradient_(chunk, targets[rows], other_logits, found[:, rows], given.at(rows), cap)
        chunk = chunk.to(weight.dtype)
        if ops.is_onednn_faster(chunk, weight):
            d_inputs[rows] = ops.large_linear(chunk, weight, transposed=True)
        else:
            torch.mm(chunk, weight, out=d_inputs[rows])
        if ctx.needs_input_grad[1]:
            d_weight = _add_matmul(d_weight, chunk.T, inputs[rows])
        if ctx.needs_input_grad[2]:
            d_bias = chunk.sum(0, dtype=torch.float32) + (0 if d_bias is None else d_bias)
        del chunk, other_logits
    return d_inputs, d_weight, d_bias


def _backward_by_slabs(ctx: _HeadContext, given: Gradients, cap: float | None) -> tuple[Tensor | None, ...]:
    """Each row of the weight's gradient is written once. What is summed over slabs is the inputs' gradient, (T, H)."""
    inputs, weight, bias, targets, found = ctx.saved_tensors
    d_inputs, d_weight, d_bias, every_row = None, torch.empty_like(weight), [], slice(None)
    for tokens in ctx.slabs or ():
        slab = Distribution(inputs, weight, bias, ctx.rule).of_tokens(tokens).logits(every_row)  # (T, slab)
        other = None if given.kl is None or ctx.other is None else ctx.other.of_tokens(tokens).logits(every_row)
        slab_to_gradient_(slab, targets - tokens.start, other, ctx.log_totals, found, given, cap)
        slab = slab.to(weight.dtype)
        torch.mm(slab.T, inputs, out=d_weight[tokens])
        d_inputs = _add_matmul(d_inputs, slab, weight[tokens])
        if ctx.needs_input_grad[2]:
            d_bias.append(slab.sum(0, dtype=torch.float32))
        del slab, other
    return d_inputs, d_weight, torch.cat(d_bias) if d_bias else None


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in fp32, whatever the factors are."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
