"""QLoRA (Dettmers et al. 2023): a frozen base in bitsandbytes' 4-bit NormalFloat, with its scales quantised too."""

from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.parts import plain_linears, stacked_experts

Quantization = Literal["nf4"]


class _Unpack(NamedTuple):
    """From a packed weight to its fp32 values."""

    scales: Any  # bitsandbytes' `QuantState`

    def beside(self, packed: Tensor) -> Any:
        if self.scales.absmax.device != packed.device:  # they are no buffers, which a precision plugin would round
            self.scales.to(packed.device)
        return self.scales

    def __call__(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed, self.beside(packed))


class NF4Linear(nn.Linear):
    """bitsandbytes' own layer repacks its weight in place when a CPU evaluates it, and cannot train after that."""

    unpack: dict[str, _Unpack]
    stock_class: type[nn.Module]

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return matmul_4bit(inputs, self.weight, self.unpack["weight"].beside(self.weight), bias=bias)


def keep_packing(model: nn.Module) -> None:
    """Of bitsandbytes' own layers, in a source that was quantised before."""
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False


def require_usable(quantization: Quantization) -> None:
    require_choice("quantization", quantization, get_args(Quantization))
    require(find_spec("bitsandbytes"), "`quantization` needs bitsandbytes: pip install 'lit_rlhf[qlora]'.")


def quantize(model: nn.Module, device: torch.device) -> None:
    """The text model's frozen linear layers and experts, in place. One weight at a time visits `device`."""
    layer: Any
    for name, layer in plain_linears(model).items():
        if type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad and "original_module" not in name:
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            layer.out_features, layer.in_features = weight.shape
            _pack(layer, "weight", weight, device)
            layer.stock_class, layer.__class__ = type(layer), NF4Linear
    for layer in stacked_experts(model):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.ndim == 3 and not weight.requires_grad:
                _pack(layer, name, weight, device)
                layer.__class__ = casting_class(layer)


def _pack(layer: nn.Module, name: str, weight: Tensor, device: torch.device) -> None:
    from bitsandbytes.functional import quantize_4bit

    values = weight.detach().to(device, torch.float32).contiguous()
    packed, scales = quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
    vars(layer).setdefault("unpack", {})[name] = _Unpack(scales)
    setattr(layer, name, nn.Parameter(packed.to(weight.device), requires_grad=False))


def dequantize(replica: nn.Module) -> None:
    """Gives a replica stock layers again, with the fp32 values that the packed weights stand for."""
    layer: Any
    for layer in replica.modules():
        for name, unpack in vars(layer).get("unpack", {}).items():
            weight = unpack(getattr(layer, name))
            weight = weight.T.contiguous() if layer.stock_class is Conv1D else weight
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))
        if vars(layer).pop("unpack", None):
            layer.__class__ = layer.stock_class


def parameter_shapes(model: nn.Module) -> dict[nn.Parameter, torch.Size]:
    """Of the packed weights, as they were."""
    layers = ((layer, vars(layer).get("unpack", {})) for layer in model.modules())
    return {layer.get_parameter(name): each.scales.shape for layer, unpack in layers for name, each in unpack.items()}
