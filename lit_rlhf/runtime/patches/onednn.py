"""oneDNN's fp32 matmul on ordinary tensors, which torch offers only as a private operator."""

import torch
from torch import Tensor


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without gradients. `weight` may be a transposed view, and is not copied."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
