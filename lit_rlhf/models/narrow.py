"""Frozen weights, kept in the 16-bit dtype that autocast would round them to in every pass."""

from collections.abc import Iterator
from fnmatch import fnmatch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.parts import plain_linears, stacked_experts
from lit_rlhf.strategies.sharding import gathered_dtype


class NarrowLinear(nn.Linear):
    """Under autocast, it gives the very results of the fp32 layer. Outside, it still takes fp32 inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight if torch.is_autocast_enabled(inputs.device.type) else self.weight.to(inputs.dtype)
        return F.linear(inputs, weight, self.bias)


def narrow_frozen(model: nn.Module, dtype: torch.dtype) -> None:
    """The linear layers that tensor parallelism could split, which a model only ever calls, and stacked experts.

    It may compute with other weights itself, as with a router's or Mamba's. Those stay, and so do embeddings and norms,
    so a reference still equals the policy that it copies.
    """
    if not isinstance(model, PreTrainedModel):
        return
    plan = model.config.get_text_config().base_model_tp_plan or {}
    split = [f"*{pattern}" for pattern, style in plan.items() if "colwise" in style or "rowwise" in style]
    for name, layer in plain_linears(model).items():
        is_split = any(fnmatch(name.removesuffix(".base_layer"), each) for each in split)
        if type(layer) is nn.Linear and is_split and _is_frozen_fp32(layer.weight):
            layer.weight.data, layer.__class__ = layer.weight.data.to(dtype), NarrowLinear
    for experts in stacked_experts(model):
        for weight in filter(_is_frozen_fp32, experts.parameters(recurse=False)):
            weight.data, experts.__class__ = weight.data.to(dtype), casting_class(experts)


def _is_frozen_fp32(weight: Tensor) -> bool:
    return not weight.requires_grad and weight.dtype == torch.float32


def working_dtypes(model: nn.Module) -> Iterator[torch.dtype]:
    """Those in which a pass would compute now."""
    for module in model.modules():
        if dtype := gathered_dtype(module):
            yield dtype
        if not (isinstance(module, NarrowLinear) or hasattr(module, "stock_class")):  # those follow their input
            yield from (parameter.dtype for parameter in module.parameters(recurse=False))
    if torch.is_autocast_enabled(device := next(model.parameters()).device.type):
        yield torch.get_autocast_dtype(device)
