"""From hidden states to log-probs, entropy and KL, without holding all the logits at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lit_rlhf.kernels.differentiable import Context
from lit_rlhf.models.softmax import Gradients, statistics, to_gradient_
from lit_rlhf.runtime.patches.modules import view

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
    return view(head, {head: {"forward": compute}}.get)(hidden)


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
    max_rows = max(1, budget // (_CHUNKS_IN_BUDGET * 4 * len(weight)))
    size = math.ceil(len(targets) / math.ceil(len(targets) / max_rows))  # a short last chunk makes a slow matmul
    chunks = [slice(start, start + size) for start in range(0, len(targets), size)]
    keep = _CHUNKS_KEPT if torch.is_grad_enabled() else 0
    return _ChunkedHead.apply(inputs, weight, bias, rule, targets, other, chunks, keep)


class _HeadContext(Context, Protocol):
    kept: dict[int, Tensor]  # logits, by chunk
    rule: LogitRule
    other: Distribution | None
    chunks: list[slice]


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
        chunks: list[slice],
        keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        found = inputs.new_empty(3, len(targets), dtype=torch.float32)
        ctx.kept = {}
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(chunks):
                logits = Distribution(inputs, weight, bias, rule).logits(rows)  # (chunk, V)
                found[:, rows] = statistics(logits, targets[rows], None if other is None else other.logits(rows))
                if index < keep:
                    ctx.kept[index] = logits
                del logits
        ctx.save_for_backward(inputs, weight, bias, targets, found)
        ctx.rule, ctx.other, ctx.chunks = rule, other, chunks
        ctx.set_materialize_grads(False)
        return found[0].clone(), found[1].clone(), found[2].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: _HeadContext, d_chosen: Tensor | None, d_entropy: Tensor | None, d_kl: Tensor | None) -> Any:
        inputs, weight, bias, targets, found = ctx.saved_tensors
        rule = ctx.rule
        # The rule's factor goes on these, which spares a pass over the logits.
        outer = (torch.zeros_like(found[0]) if d_chosen is None else d_chosen, d_entropy, d_kl)
        given = Gradients._make(None if each is None else each * (rule.scale / rule.temperature) for each in outer)
        cap = rule.soft_cap and rule.soft_cap / rule.temperature
        d_inputs, d_weight, d_bias = torch.empty_like(inputs), None, None
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(ctx.chunks):
                chunk = (
                    ctx.kept.pop(index) if index in ctx.kept else Distribution(inputs, weight, bias, rule).logits(rows)
                )
                other_logits = None if d_kl is None or ctx.other is None else ctx.other.logits(rows)
                to_gradient_(chunk, targets[rows], other_logits, found[:, rows], given.at(rows), cap)
                chunk = chunk.to(weight.dtype)
                torch.mm(chunk, weight, out=d_inputs[rows])
                if ctx.needs_input_grad[1]:
                    d_weight = _add_matmul(d_weight, chunk.T, inputs[rows])
                if ctx.needs_input_grad[2]:
                    d_bias = chunk.sum(0, dtype=torch.float32) + (0 if d_bias is None else d_bias)
                del chunk, other_logits
        return d_inputs, d_weight, d_bias, None, None, None, None, None


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in fp32, whatever the factors are."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
