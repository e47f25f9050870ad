"""The kernels that training passes through, with their gradients."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rlhf.kernels.ops import call

_MAX_BLOCK_WIDTH = 32  # floats that a kernel adds to a gradient at once
_MAX_COPIES = 8  # of the keys' gradient, one for each thread that works on a head
_NORM_PARTS = 32


class Context(Protocol):
    """autograd's `ctx`, whose own class declares few of its attributes."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    numbers: tuple[float, ...]  # ours: what the backward kernel takes after its tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        output = inputs.new_empty(inputs.shape)
        call("gelu", (inputs.contiguous(), output), inputs.numel())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Tensor:
        (inputs,) = ctx.saved_tensors
        d_inputs = inputs.new_empty(inputs.shape)
        call("gelu_backward", (inputs.contiguous(), d_output.contiguous(), d_inputs), inputs.numel())
        return d_inputs


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.numbers = (epsilon,)
        return rms_norm(inputs, weight, epsilon)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        width = inputs.shape[-1]
        d_inputs, d_weight = inputs.new_empty(inputs.shape), inputs.new_zeros(_NORM_PARTS, width)
        if weight.shape != (width,):
            raise RuntimeError("A norm's weight was not gathered for the backward pass.")
        tensors = (inputs.contiguous(), weight.contiguous(), d_output.contiguous(), d_inputs, d_weight)
        call("rms_norm_backward", tensors, inputs.numel() // width, width, _NORM_PARTS, *ctx.numbers)
        return d_inputs, d_weight.sum(0), None


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Without gradients. `weight` has the size of the last dimension."""
    output, width = inputs.new_empty(inputs.shape), inputs.shape[-1]
    call("rms_norm", (inputs.contiguous(), weight.contiguous(), output), inputs.numel() // width, width, epsilon)
    return output


class PackedAttention(torch.autograd.Function):
    """Takes contiguous queries (S, heads, D), keys and values (key heads, S, D), and (runs, 4) bounds: each run's start
    and stop, and its prefix's. The runs cover the row. `sinks` are (heads,). Returns (S, heads, D).
    """

    @staticmethod
    def forward(
        ctx: Context,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        runs: Tensor,
        window: int,
        scale: float,
        sinks: Tensor | None,
    ) -> Tensor:
        (tokens, queries, width), heads = query.shape, len(key)
        output, log_totals = torch.empty_like(query), query.new_empty(tokens, queries)
        ctx.numbers = (len(runs), tokens, heads, queries // heads, width, window, scale)
        call("attend_packed", (query, key, value, runs, output, log_totals), *ctx.numbers)
        sunk = None  # (S, heads) the weight that the sink takes
        if sinks is not None:  # with the whole softmax's output and denominator, the backward kernel holds as it is
            output *= (log_totals - sinks).sigmoid()[..., None]
            sunk, log_totals = (sinks - log_totals).sigmoid(), log_totals.logaddexp(sinks)
        ctx.save_for_backward(query, key, value, runs, output, log_totals, sunk)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        *saved, sunk = (tensor if tensor is None else tensor.contiguous() for tensor in ctx.saved_tensors)
        (heads, tokens, width), threads = saved[1].shape, torch.get_num_threads()
        parts = min(threads // math.gcd(threads, heads), _MAX_COPIES)
        padded = math.ceil(width / _MAX_BLOCK_WIDTH) * _MAX_BLOCK_WIDTH
        d_query, d_pair = torch.empty_like(saved[0]), d_output.new_zeros(2, parts, heads, tokens, padded)
        tensors = (*saved, d_output.contiguous(), d_query, *d_pair)
        *sizes, scale = ctx.numbers
        call("attend_packed_backward", tensors, *sizes, parts, padded, scale)
        d_key, d_value = (d_pair.sum(1) if parts > 1 else d_pair[:, 0])[..., :width]
        d_sinks = None if sunk is None else -(sunk * (saved[4] * d_output).sum(-1)).sum(0)
        return d_query, d_key, d_value, None, None, None, d_sinks
