"""From hidden states to log-probs, entropy and KL, without holding all the logits at once."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Half of the byte budget keeps softmaxes for backward; the other half is working space for the chunk in hand.
_CHUNKS_IN_BUDGET = 8
_CHUNKS_KEPT = 4
_CPU_CACHE_BYTES = 2**21


class LogitRule(NamedTuple):
    """What a model does to the output of its head, followed by our temperature."""

    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0

    @classmethod
    def of(cls, config: Any, temperature: float = 1.0) -> Self:
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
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
        return self.rule.apply_(F.linear(self.inputs[rows], self.weight, self.bias).float())

    def logprobs(self, rows: slice) -> Tensor:
        return self.logits(rows).log_softmax(-1)


def through_head(head: nn.Module, hidden: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    """Call `head` once with `compute` as its forward, so that ZeRO-3 gathers its weight once, whatever the chunks."""
    head.forward = compute
    try:
        return head(hidden)
    finally:
        del head.forward


def in_working_dtype(distribution: Distribution) -> Distribution:
    """Cast once for all chunks, as autocast would for each."""
    inputs, weight, bias, rule = distribution
    assert weight is not None
    device = inputs.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return Distribution(inputs.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), rule)


def dense_statistics(logits: Tensor, targets: Tensor, other: Distribution | None) -> tuple[Tensor, Tensor, Tensor]:
    """What `chunked_statistics` gives, by autograd from (T, V) logits."""
    logprobs = logits.log_softmax(-1)
    probs = logprobs.exp()
    entropy = -(probs * logprobs).sum(-1)
    kl = torch.zeros_like(entropy) if other is None else (probs * (logprobs - other.logprobs(slice(None)))).sum(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], entropy, kl


def chunked_statistics(
    distribution: Distribution, targets: Tensor, other: Distribution | None, budget: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The targets' log-probs, the entropy and KL(distribution || other), each (T,), within `budget` bytes."""
    inputs, weight, bias, rule = in_working_dtype(distribution)
    assert weight is not None
    size = max(1, budget // (_CHUNKS_IN_BUDGET * 4 * len(weight)))
    chunks = [slice(start, start + size) for start in range(0, len(targets), size)]
    keep = _CHUNKS_KEPT if torch.is_grad_enabled() else 0
    return _ChunkedHead.apply(inputs, weight, bias, rule, targets, other, chunks, keep)


def _strips(logits: Tensor) -> list[slice]:
    """A CPU makes several passes over a few rows faster than over all, because they stay in its cache."""
    size = max(1, _CPU_CACHE_BYTES // (4 * logits.shape[1])) if logits.is_cpu else len(logits)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        targets: Tensor,
        other: Distribution | None,
        chunks: list[slice],
        keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        chosen, entropy, kl = (inputs.new_zeros(len(targets), dtype=torch.float32) for _ in range(3))
        ctx.kept = {}
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(chunks):
                logits = Distribution(inputs, weight, bias, rule).logits(rows)  # (chunk, V)
                other_logits = None if other is None else other.logits(rows)
                for strip in _strips(logits):
                    logprobs = logits[strip].log_softmax(-1)
                    probs = logprobs.exp()
                    chosen[rows][strip] = logprobs.gather(1, targets[rows][strip, None])[:, 0]
                    if other_logits is not None:
                        kl[rows][strip] = other_logits[strip].log_softmax(-1).sub_(logprobs).mul_(probs).sum(-1).neg_()
                    entropy[rows][strip] = probs.mul_(logprobs).sum(-1).neg_()
                if index < keep:
                    ctx.kept[index] = logits
                del logits, other_logits, logprobs, probs
        ctx.save_for_backward(inputs, weight, bias, targets, entropy, kl)
        ctx.rule, ctx.other, ctx.chunks = rule, other, chunks
        ctx.set_materialize_grads(False)
        return chosen, entropy, kl

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None, d_kl: Tensor | None) -> Any:
        inputs, weight, bias, targets, entropy, kl = ctx.saved_tensors
        rule: LogitRule = ctx.rule
        d_chosen = torch.zeros_like(entropy) if d_chosen is None else d_chosen
        d_inputs, d_weight, d_bias = torch.empty_like(inputs), None, None
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(ctx.chunks):
                # The chunk's logits turn into their own gradient, a strip at a time.
                chunk = (
                    ctx.kept.pop(index) if index in ctx.kept else Distribution(inputs, weight, bias, rule).logits(rows)
                )
                other_logits = None if d_kl is None or ctx.other is None else ctx.other.logits(rows)
                for strip in _strips(chunk):
                    logprobs = chunk[strip].log_softmax(-1)
                    factor = -d_chosen[rows][strip, None]  # of the softmax, in the gradient
                    if d_entropy is not None:
                        factor = (
                            (logprobs + entropy[rows][strip, None]).mul_(-d_entropy[rows][strip, None]).add_(factor)
                        )
                    if d_kl is not None and other_logits is not None:
                        excess = other_logits[strip].log_softmax(-1).sub_(logprobs).add_(kl[rows][strip, None])
                        factor = excess.mul_(-d_kl[rows][strip, None]).add_(factor)
                    gradient = logprobs.exp_().mul_(factor)
                    gradient.scatter_add_(1, targets[rows][strip, None], d_chosen[rows][strip, None])
                    if rule.soft_cap:
                        gradient.mul_(chunk[strip].mul_(rule.temperature / rule.soft_cap).square_().neg_().add_(1))
                    torch.mul(gradient, rule.scale / rule.temperature, out=chunk[strip])
                chunk = chunk.to(weight.dtype)
                torch.mm(chunk, weight, out=d_inputs[rows])
                if ctx.needs_input_grad[1]:
                    d_weight = _add_product(d_weight, chunk.T, inputs[rows])
                if ctx.needs_input_grad[2]:
                    d_bias = chunk.sum(0, dtype=torch.float32) + (0 if d_bias is None else d_bias)
                del chunk, other_logits, logprobs, factor, gradient
        return d_inputs, d_weight, d_bias, None, None, None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in fp32, whatever the factors are."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
