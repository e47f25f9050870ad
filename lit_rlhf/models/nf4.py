"""QLoRA (Dettmers et al. 2023): a frozen base in bitsandbytes' 4-bit NormalFloat, with its scales quantised too.

A quantised layer has two more attributes. `unpack` maps the name of each packed weight to its `_Unpacker`, and
`stock_class` is the class that the layer had before.
"""

from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.parts import plain_linears, stacked_experts

Quantization = Literal["nf4"]


class _Unpacker(NamedTuple):
    """Turns a packed weight into its fp32 values."""

    scales: Any  # bitsandbytes' `QuantState`

    def __call__(self, packed: Tensor) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed, self.scales_for(packed))

    def scales_for(self, packed: Tensor) -> Any:
        """Return the scales on the weight's device.

        They do not move with the model. We do not make them buffers, because a precision plugin would round those.
        """
        if self.scales.absmax.device != packed.device:
            self.scales.to(packed.device)
        return self.scales


class NF4Linear(nn.Linear):
    """A linear layer with a 4-bit weight.

    bitsandbytes' own layer repacks its weight in place when a CPU evaluates it, and cannot train after that.
    """

    unpack: dict[str, _Unpacker]
    stock_class: type[nn.Module]

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return matmul_4bit(inputs, self.weight, self.unpack["weight"].scales_for(self.weight), bias=bias)


def require_usable(quantization: Quantization) -> None:
    """Refuse an unknown value of `quantization`, or a missing bitsandbytes."""
    require_choice("quantization", quantization, get_args(Quantization))
    require(find_spec("bitsandbytes"), "`quantization` needs bitsandbytes: pip install 'lit_rlhf[qlora]'.")


def quantize(model: nn.Module, device: torch.device) -> None:
    """Quantise the text model's frozen linear layers and experts in place. One weight at a time visits `device`."""
    layer: Any
    for name, layer in plain_linears(model).items():
        if type(layer) not in (nn.Linear, Conv1D) or layer.weight.requires_grad or "original_module" in name:
            continue
        weight = layer.weight
        if type(layer) is Conv1D:
            weight = weight.T
        layer.out_features, layer.in_features = weight.shape
        _pack(layer, "weight", weight, device)
        layer.stock_class = type(layer)
        layer.__class__ = NF4Linear
    for layer in stacked_experts(model):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.ndim == 3 and not weight.requires_grad:
                _pack(layer, name, weight, device)
                layer.__class__ = casting_class(layer)


def _pack(layer: nn.Module, name: str, weight: Tensor, device: torch.device) -> None:
    """Replace the layer's parameter `name` by the 4-bit form of `weight`."""
    from bitsandbytes.functional import quantize_4bit

    values = weight.detach().to(device, torch.float32).contiguous()
    packed, scales = quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
    vars(layer).setdefault("unpack", {})[name] = _Unpacker(scales)
    setattr(layer, name, nn.Parameter(packed.to(weight.device), requires_grad=False))


def dequantize(replica: nn.Module) -> None:
    """Give a replica its stock layers back, with the fp32 values that the packed weights stand for."""
    layer: Any
    for layer in replica.modules():
        unpackers = vars(layer).pop("unpack", None)
        if not unpackers:
            continue
        for name, unpack in unpackers.items():
            weight = unpack(getattr(layer, name))
            if layer.stock_class is Conv1D:
                weight = weight.T.contiguous()
            setattr(layer, name, nn.Parameter(weight, requires_grad=False))
        layer.__class__ = layer.stock_class


def parameter_shapes(model: nn.Module) -> dict[nn.Parameter, torch.Size]:
    """Return the shape that each packed weight had before it was quantised."""
    shapes = {}
    for layer in model.modules():
        for name, unpacker in vars(layer).get("unpack", {}).items():
            shapes[layer.get_parameter(name)] = unpacker.scales.shape
    return shapes


def stop_repacking(model: nn.Module) -> None:
    """Keep bitsandbytes' own layers from repacking their weights on a CPU. A source that came quantised has those."""
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False
