"""The sampler's own view of the model, made once per round for many matmuls with few rows."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.kernels import matmul, ops
from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.lora import mergeable_layers
from lit_rlhf.models.narrow import NarrowLinear, like_activations
from lit_rlhf.models.parts import stacked_experts
from lit_rlhf.strategies.hardware import total_bytes
from lit_rlhf.strategies.sharding import replicate

_MOST_ROWS = 128  # with more, torch's matmul is as fast as the kernel
MOST_MERGED = 0.25  # of the device's memory. Not of what is free: the samples' rounding must not depend on that
_LARGE_BIAS = 2
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32


@torch.no_grad()
def for_decoding(model: nn.Module, *, batch_invariant: bool = False) -> nn.Module:
    """Autocast would cast every weight again for each token, and a CPU would rearrange it for each matmul.

    `batch_invariant` uses the CPU kernel for any number of rows, because it rounds a row the same in every batch.
    """
    replica = replicate(model)
    device = next(replica.parameters()).device
    narrow = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    with torch.autocast(device.type, enabled=False):
        _merge_adapter(replica, device, narrow)
    for experts in stacked_experts(replica) if narrow else ():
        experts.__class__ = casting_class(experts)
        _cast(experts, narrow)
    if not narrow and isinstance(head := replica.get_output_embeddings(), NarrowLinear):  # type: ignore[operator]
        _cast(head, like_activations(replica).dtype)
    for layer in replica.modules():
        if not _is_plain(layer):
            continue
        weight: Any = layer.weight
        bias: Any = layer.bias
        if narrow:
            _cast(layer, narrow)
        elif ops.available(weight) and min(weight.shape) >= ops.FEWEST_OUTPUTS:
            by_output = ops.transpose(weight) if type(layer) is Conv1D else weight.contiguous()
            layer.forward = partial(_linear, by_output, bias, math.inf if batch_invariant else _MOST_ROWS)
    return fast_view(replica)


def _cast(layer: nn.Module, dtype: torch.dtype | None) -> None:
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if parameter.is_floating_point():
            setattr(layer, name, nn.Parameter(parameter.to(dtype), requires_grad=False))


def _is_plain(layer: nn.Module) -> bool:
    """Not a subclass of someone else's, such as a quantised layer."""
    return type(layer) in (nn.Linear, Conv1D) or isinstance(layer, NarrowLinear)


def _merge_adapter(replica: nn.Module, device: torch.device, narrow: torch.dtype | None) -> None:
    """Into copies of the base's weights, if there is room for those. An adapter triples a layer's matmuls."""
    activations = like_activations(replica).dtype
    layers = []
    for layer, adapter in mergeable_layers(replica):
        base = layer.get_base_layer()
        dtype = narrow or (activations if isinstance(base, NarrowLinear) else base.weight.dtype)
        if _is_plain(base) and _merges_well(base, dtype):
            layers.append((layer, base, adapter, dtype))
    needed = sum(base.weight.numel() * dtype.itemsize for _, base, adapter, dtype in layers if adapter)
    if not layers or needed > MOST_MERGED * total_bytes(device):
        return
    for layer, base, adapter, dtype in layers:
        if adapter:
            seen = base.weight.to(dtype)  # by the learner
            merged = _rounded_without_bias(layer.get_delta_weight(adapter).float().add(seen), dtype)
            base.weight = nn.Parameter(merged, requires_grad=False)
        layer.forward = base.__call__


def _merges_well(base: nn.Module, dtype: torch.dtype) -> bool:
    """A large bias, as on Qwen2's queries and keys, leaves few of 16 bits for the rest of the output.

    The sampler must then round as the learner does: before the adapter's part is added, and again after.
    """
    bias = base.bias
    return dtype not in _DROPPED_BITS or not isinstance(bias, Tensor) or bool(bias.abs().max() <= _LARGE_BIAS)


def _rounded_without_bias(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest 16-bit float to a weight plus a small update is the weight, so the sampler would lag the learner.

    A fixed dither rounds up as often as the update calls for, and leaves a weight without an update as it is.
    """
    if dtype not in _DROPPED_BITS:
        return matrix.to(dtype)
    size, generator = 1 << _DROPPED_BITS[dtype], torch.Generator().manual_seed(0)
    dither = torch.randint(size, (sum(matrix.shape),), generator=generator, dtype=torch.int32).to(matrix.device)
    bits = (dither[: len(matrix), None] ^ dither[len(matrix) :]).add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-size).view(torch.float32).to(dtype)


def _linear(weight: Tensor, bias: Tensor | None, most_rows: float, inputs: Tensor) -> Tensor:
    few = inputs.numel() <= most_rows * weight.shape[1]
    return ops.linear(inputs, weight, bias) if few else matmul.linear(inputs, weight, bias)
