"""The sampler's own copy of the linear layers, made once a round for many products with few rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.strategies.sharding import replicate

_SMALLEST_PACKED = 2**16  # elements; below this the call costs more than it saves


def for_decoding(model: nn.Module) -> nn.Module:
    """Autocast would cast every weight again for each token, and a CPU would rearrange it for each product."""
    replica = replicate(model)
    for layer in replica.modules():
        if type(layer) not in (nn.Linear, Conv1D):
            continue
        weight: Any = layer.weight
        device = weight.device.type
        if torch.is_autocast_enabled(device):
            for name, parameter in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(parameter.to(torch.get_autocast_dtype(device)), requires_grad=False))
        elif _can_pack(weight):
            packed = torch.ops.mkldnn._reorder_linear_weight(
                weight.T.contiguous() if type(layer) is Conv1D else weight, 16
            )
            layer.forward = partial(_packed_linear, packed, layer.bias)
    return replica


def _can_pack(weight: Tensor) -> bool:
    available = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(available) and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST_PACKED


def _packed_linear(packed: Tensor, bias: Any, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
