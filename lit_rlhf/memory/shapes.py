"""The sizes of a model that decide its memory. They are read from its modules and config, never from its weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf.distributed.sharding import full_shape
from lit_rlhf.models.lora import LoRA, has_adapter
from lit_rlhf.models.nf4 import parameter_shapes
from lit_rlhf.models.parts import is_mixer, linears, stacked_experts, towers

_NF4_BYTES = 0.53  # for each weight, with its share of the scales
_RECURRENT_FACTOR = 5  # a scan in plain torch keeps this many times what its layer's projections keep, in fp32


@dataclass(frozen=True)
class ModelShape:
    """The counts are over all layers. A count of features is the number of values that one token leaves behind.

    Attributes:
        parameters: All of them, frozen or not.
        trained: The parameters that get a gradient.
        frozen_bytes: The memory of the others.
        linear_parameters: Those of the text model's linear layers and experts, which 16 or 4 bits can hold.
        adapter_parameters: What the default `LoRA()` would add.
        linear_features: The inputs and outputs of the linear layers and of the experts that a token visits.
        norm_features: The inputs of the norm layers.
        recurrent_features: What recurrent layers keep for backward, beside their `linear_features`.
        cached_features: The keys and values in the KV cache.
        dense_heads: The attention heads that keep their whole matrix of scores, because no fused kernel suits them.
    """

    parameters: int
    trained: int
    frozen_bytes: float
    linear_parameters: int
    adapter_parameters: int
    linear_features: int
    norm_features: int
    recurrent_features: int
    cached_features: int
    dense_heads: int
    layers: int
    hidden_size: int
    vocabulary: int
    has_adapter: bool
    is_quantized: bool = False

    @classmethod
    def of(cls, model: nn.Module, *, quantized: bool = False) -> Self:
        """Measure a model, whose weights may be sharded, or absent as on the meta device."""
        counts = _parameter_counts(model)
        in_towers = {part for tower in towers(model).values() for part in tower.modules()}
        in_mixers = {part for mixer in model.modules() if is_mixer(mixer) for part in mixer.modules()}
        named_layers = linears(model).items()
        widths = {
            layer: _widths(layer) for name, layer in named_layers if layer not in in_towers and "lora_" not in name
        }
        experts = [counts[weight] for stack in stacked_experts(model) for weight in stack.parameters(recurse=False)]
        features = sum(map(sum, widths.values()))

        config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        widest = max((outputs for _, outputs in widths.values()), default=1)  # of a user's own module
        layers = _size(config, "num_hidden_layers") or 1
        shape = cls(
            parameters=sum(counts.values()),
            trained=sum(count for weight, count in counts.items() if weight.requires_grad),
            frozen_bytes=sum(count * weight.itemsize for weight, count in counts.items() if not weight.requires_grad),
            linear_parameters=sum(map(math.prod, widths.values())) + sum(experts),
            adapter_parameters=LoRA().r * features,
            linear_features=features + _expert_features(model, config),
            norm_features=_norm_features(model, config, besides=in_towers),
            recurrent_features=_RECURRENT_FACTOR * sum(sum(widths[layer]) for layer in in_mixers & widths.keys()),
            cached_features=_cached_features(model, config),
            dense_heads=layers * _heads(config) if _size(config, "attn_logit_softcapping") else 0,
            layers=layers,
            hidden_size=_size(config, "hidden_size") or widest,
            vocabulary=_size(config, "vocab_size") or widest,
            has_adapter=has_adapter(model),
        )
        has_packed_weights = vars(model).get("stays_quantized") or any(
            not weight.is_floating_point() for weight in counts
        )
        return shape.in_four_bits() if quantized or has_packed_weights else shape

    @property
    def weight_bytes(self) -> float:
        return self.frozen_bytes + 4 * self.trained

    def frozen(self, *, mixed_precision: bool) -> Self:
        """Return the shape with no weight training. In mixed precision, its linear layers are cast to 16 bits."""
        if not self.trained or self.has_adapter:
            return replace(self, trained=0, frozen_bytes=self.weight_bytes)
        saved_bytes = 2 * self.linear_parameters if mixed_precision else 0
        return replace(self, trained=0, frozen_bytes=4 * self.parameters - saved_bytes)

    def with_lora(self, *, mixed_precision: bool) -> Self:
        """Return the shape that the default `LoRA()` would give a model that trains whole."""
        if not self.trained or self.has_adapter:
            return self
        base = self.frozen(mixed_precision=mixed_precision)
        added = self.adapter_parameters
        return replace(base, parameters=self.parameters + added, trained=added, has_adapter=True)

    def in_four_bits(self) -> Self:
        """Return the shape with its frozen linear layers in NF4, and its other frozen weights in 16 bits."""
        others = max(0, self.parameters - self.trained - self.linear_parameters)
        return replace(self, frozen_bytes=_NF4_BYTES * self.linear_parameters + 2 * others, is_quantized=True)

    def activation_bytes(self, *, half_precision: bool, context: int) -> float:
        """Return what backward needs from the forward pass of one token that attends to `context` tokens."""
        scores = 3 * 4 * self.dense_heads * context
        recurrent = 4 * self.recurrent_features
        if half_precision:  # the norms still work in fp32, and keep their input and its normalised copy
            return 2 * self.linear_features + 8 * self.norm_features + recurrent + scores
        return 4 * self.linear_features + 4 * self.norm_features + recurrent + scores


def _parameter_counts(model: nn.Module) -> dict[nn.Parameter, int]:
    unpacked = parameter_shapes(model)
    return {weight: math.prod(unpacked.get(weight) or full_shape(weight)) for weight in model.parameters()}


def _widths(layer: Any) -> tuple[int, int]:
    """Return the number of inputs and of outputs of a linear layer."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _expert_features(model: nn.Module, config: object) -> int:
    unpacked = parameter_shapes(model)
    visited = _size(config, "num_experts_per_tok", "top_k_experts") or 2
    total = 0.0
    for stack in stacked_experts(model):
        for weight in stack.parameters(recurse=False):
            shape = unpacked.get(weight) or full_shape(weight)
            copies = 1.5 if weight.requires_grad else 1  # the weight's gradient needs each expert's gathered input
            if len(shape) == 3:
                total += copies * visited * (shape[1] + shape[2])
    return int(total)


def _size(config: Any, *names: str) -> int:
    """Return the first of these settings that a config has, or 0. If layers differ in it, return the largest."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    for name in names:
        values = [getattr(layer, name, None) for layer in layers]
        if largest := max((np.max(value) for value in values if value), default=0):
            return math.ceil(largest)
    return 0


def _heads(config: object) -> int:
    return _size(config, "num_attention_heads")


def _key_heads(config: object) -> int:
    return _size(config, "num_key_value_heads", "num_attention_heads")


def _norm_features(model: nn.Module, config: object, besides: set[nn.Module]) -> int:
    total = 0
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if "Norm" not in type(layer).__name__ or weight is None or layer in besides:
            continue
        width = math.prod(full_shape(weight))
        if width <= _size(config, "head_dim") and name.endswith(("q_norm", "k_norm")):  # it works on each head
            width *= _key_heads(config) if name.endswith("k_norm") else _heads(config)
        total += width
    return total


def _cached_features(model: nn.Module, config: object) -> int:
    if not _heads(config):
        return 0
    head_size = _size(config, "qk_head_dim", "head_dim") or _size(config, "hidden_size") // _heads(config)
    layers = _size(config, "num_hidden_layers")
    attention_layers = layers - sum(map(is_mixer, model.modules()))
    if attention_layers <= 0:  # each layer has both kinds side by side
        attention_layers = layers
    return 2 * attention_layers * _key_heads(config) * head_size
