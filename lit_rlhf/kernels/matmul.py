"""Large fp32 matmuls on AMD's processors with AVX-512, where oneDNN is twice as fast as torch's default, MKL."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lit_rlhf.kernels import ops
from lit_rlhf.kernels.differentiable import Context
from lit_rlhf.runtime.patches import onednn

FEWEST_WEIGHTS = 2**16
_FEWEST_ROWS = 16


@functools.cache
def prefers_onednn() -> bool:
    """By the processor and not by a timing, so that a machine always rounds the same way."""
    name = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    return (
        "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    )


def is_faster(inputs: Tensor, weight: Tensor) -> bool:
    if not (ops.available(inputs) and ops.available(weight) and prefers_onednn()) or torch.is_autocast_enabled("cpu"):
        return False
    return weight.numel() >= FEWEST_WEIGHTS and inputs.numel() >= _FEWEST_ROWS * inputs.shape[-1]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: bool = False) -> Tensor:
    """`F.linear`. A `transposed` weight is (inputs, outputs), as GPT-2 keeps it."""
    if is_faster(inputs, weight):
        return _Linear.apply(inputs, weight, bias, transposed)
    return F.linear(inputs, weight.T if transposed else weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        # The parameter itself and not a view, which ZeRO-3 would not fill again. A frozen one needs no inputs.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.numbers = (transposed,)
        return onednn.linear(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_output: Tensor) -> Any:
        (inputs, weight), (transposed,) = ctx.saved_tensors, ctx.numbers
        d_inputs = d_weight = None
        d_rows = d_output.reshape(-1, d_output.shape[-1]).contiguous()
        if ctx.needs_input_grad[0]:
            d_inputs = onednn.linear(d_rows, weight if transposed else weight.T, None).view(*d_output.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            rows = inputs.reshape(len(d_rows), -1).contiguous()
            d_weight = onednn.linear(rows.T, d_rows.T, None) if transposed else onednn.linear(d_rows.T, rows.T, None)
        return d_inputs, d_weight, d_rows.sum(0) if ctx.needs_input_grad[2] else None, None
