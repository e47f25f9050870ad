"""The sampler's own view of the model, made once per round for many matmuls with few rows."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.kernels import ops
from lit_rlhf.models.attention import fast_view
from lit_rlhf.strategies.sharding import replicate

_MOST_ROWS = 128  # with more, torch's matmul is as fast as the kernel


def for_decoding(model: nn.Module) -> nn.Module:
    """Autocast would cast every weight again for each token, and a CPU would rearrange it for each matmul."""
    replica = replicate(model)
    for layer in replica.modules():
        if type(layer) not in (nn.Linear, Conv1D):
            continue
        weight: Any = layer.weight
        bias: Any = layer.bias
        device = weight.device.type
        if torch.is_autocast_enabled(device):
            for name, parameter in list(layer.named_parameters()):
                setattr(layer, name, nn.Parameter(parameter.to(torch.get_autocast_dtype(device)), requires_grad=False))
        elif ops.available(weight) and min(weight.shape) >= ops.FEWEST_OUTPUTS:
            by_output = ops.transpose(weight) if type(layer) is Conv1D else weight.contiguous()
            layer.forward = partial(_linear, by_output, bias)
    return fast_view(replica)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    few = inputs.numel() <= _MOST_ROWS * weight.shape[1]
    return ops.linear(inputs, weight, bias) if few else F.linear(inputs, weight, bias)
