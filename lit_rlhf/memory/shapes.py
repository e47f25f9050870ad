"""The sizes of a model that decide its memory. They are read from its modules and config, never from its weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf._patches.transformers import attention_name
from lit_rlhf.distributed.placement import planned_dtype
from lit_rlhf.distributed.strategy import full_shape
from lit_rlhf.models.attention import may_fuse_layers
from lit_rlhf.models.fused_layers import is_wholly_fused
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.nf4 import parameter_shapes
from lit_rlhf.models.parts import has_adapter, is_recurrent_layer, linears, stacked_experts, towers
from lit_rlhf.models.tiles import tileable_mlps

_NF4_BYTES = 0.53  # Each weight takes this much, with its share of the scales.
_RECURRENT_FACTOR = 5  # A scan in plain torch keeps this many times what its layer's projections keep, in fp32.
_SCORE_BYTES = 3 * 4  # Attention without a fused kernel keeps three fp32 numbers for each head, query and key.
_MASK_BYTES = 4
_MOST_KEPT_KEYS = 4096  # On the fast path, longer sequences attend in tiles, whose scores backward computes again.


@dataclass(frozen=True)
class ModelShape:
    """The sizes of one model.

    Every count is summed over all layers. A count of features is the number of values that one token leaves behind.

    Attributes:
        parameters: The number of all parameters, frozen or not.
        trained: The parameters that get a gradient.
        frozen_bytes: The memory of the other parameters.
        linear_parameters: The parameters of the text model's linear layers and experts, which 16 or 4 bits can hold.
        adapter_parameters: What the default `LoRA()` would add.
        linear_features: The inputs and outputs of the linear layers and of the experts that a token visits.
        norm_features: The inputs of the norm layers.
        recurrent_features: What recurrent layers keep for backward, beside their `linear_features`.
        cached_features: The keys and values in the KV cache.
        tiled_parameters: The parameters of the MLPs and experts that can work in tiles.
        tiled_features: Their part of `linear_features`.
        soft_capped_heads: The attention heads whose scores have a soft cap, which no fused kernel applies.
        fallback_pair_bytes: What the standard forward pass keeps for each query and key: scores, or a window's mask.
        fused_savings: The bytes of a token's 16-bit activations that a GPU's fused layers do not keep.
        most_positions: The longest text that the model can read as a reward model.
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
    tiled_parameters: int
    tiled_features: int
    soft_capped_heads: int
    fallback_pair_bytes: int
    layers: int
    hidden_size: int
    vocabulary: int
    has_adapter: bool
    is_quantized: bool = False
    fused_savings: int = 0
    most_positions: float = math.inf

    @classmethod
    def of(cls, model: nn.Module, *, quantized: bool = False) -> Self:
        """Measure a model, whose weights may be sharded, or absent as on the meta device."""
        counts = _parameter_counts(model)
        frozen = [weight for weight in counts if not weight.requires_grad]
        in_towers = _submodules(towers(model).values())
        in_mixers = _submodules(filter(is_recurrent_layer, model.modules()))
        widths = _linear_widths(model, excluded=in_towers)
        features = sum(map(sum, widths.values()))
        expert_weights = _expert_weights(model)
        expert_parameters = sum(counts[weight] for weight in expert_weights)
        mlps = tileable_mlps(model)
        tiled_widths = [widths[layer] for layer in _submodules(mlps) & widths.keys()]
        tiled_experts = {weight for mlp in mlps for weight in mlp.parameters()}.intersection(expert_weights)

        config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        # A user's own module has no config, so its widest layer stands in for the sizes that are missing.
        widest = max((outputs for _, outputs in widths.values()), default=1)
        layers = _size(config, "num_hidden_layers") or 1
        shape = cls(
            parameters=sum(counts.values()),
            trained=sum(count for weight, count in counts.items() if weight.requires_grad),
            frozen_bytes=sum(counts[weight] * planned_dtype(weight).itemsize for weight in frozen),
            linear_parameters=sum(map(math.prod, widths.values())) + expert_parameters,
            adapter_parameters=LoRA().r * features,
            linear_features=features + _expert_features(model, config, expert_weights),
            norm_features=_norm_features(model, config, excluded=in_towers),
            recurrent_features=_RECURRENT_FACTOR * sum(sum(widths[layer]) for layer in in_mixers & widths.keys()),
            cached_features=_cached_features(model, config),
            tiled_parameters=sum(map(math.prod, tiled_widths)) + sum(counts[weight] for weight in tiled_experts),
            tiled_features=sum(map(sum, tiled_widths)) + _expert_features(model, config, tiled_experts),
            soft_capped_heads=layers * _soft_capped_heads(config),
            fallback_pair_bytes=layers * _fallback_pair_bytes(config),
            layers=layers,
            hidden_size=_size(config, "hidden_size") or widest,
            vocabulary=_size(config, "vocab_size") or widest,
            has_adapter=has_adapter(model),
            fused_savings=_fused_savings(model, config, excluded=in_towers),
            most_positions=_most_positions(config),
        )
        if quantized or _has_quantized_weights(model):
            return shape.in_four_bits()
        return shape

    @property
    def weight_bytes(self) -> float:
        """The memory of all the weights. Those that train are fp32."""
        return self.frozen_bytes + 4 * self.trained

    def frozen(self, *, mixed_precision: bool) -> Self:
        """Return the shape with no weight training. In mixed precision, its linear layers are cast to 16 bits."""
        if not self.trained or self.has_adapter:
            return replace(self, trained=0, frozen_bytes=self.weight_bytes)
        frozen_bytes = 4 * self.parameters
        if mixed_precision:
            frozen_bytes -= 2 * self.linear_parameters
        return replace(self, trained=0, frozen_bytes=frozen_bytes)

    def with_lora(self, *, mixed_precision: bool) -> Self:
        """Return the shape that the default `LoRA()` would give a model that is fully fine-tuned."""
        if not self.trained or self.has_adapter:
            return self
        base = self.frozen(mixed_precision=mixed_precision)
        added = self.adapter_parameters
        return replace(base, parameters=self.parameters + added, trained=added, has_adapter=True)

    def in_four_bits(self) -> Self:
        """Return the shape with its frozen linear layers in NF4, and its other frozen weights in 16 bits."""
        others = max(0, self.parameters - self.trained - self.linear_parameters)
        frozen_bytes = _NF4_BYTES * self.linear_parameters + 2 * others
        return replace(self, frozen_bytes=frozen_bytes, is_quantized=True, fused_savings=0)

    def activation_bytes(
        self, *, half_precision: bool, context: int, fused: bool = False, fallback: bool = False
    ) -> float:
        """Return what backward needs from the forward pass of one token that attends to `context` tokens."""
        scores = _SCORE_BYTES * self.soft_capped_heads * min(context, _MOST_KEPT_KEYS)
        if fallback:
            scores = self.fallback_pair_bytes * context
        recurrent = 4 * self.recurrent_features
        if half_precision:  # The norms still work in fp32, and keep their input and its normalised copy.
            savings = self.fused_savings if fused else 0
            return 2 * self.linear_features + 8 * self.norm_features - savings + recurrent + scores
        return 4 * self.linear_features + 4 * self.norm_features + recurrent + scores


def _parameter_counts(model: nn.Module) -> dict[nn.Parameter, int]:
    """Return the size that each parameter has when it is neither sharded nor quantised."""
    unpacked = parameter_shapes(model)
    return {weight: math.prod(unpacked.get(weight) or full_shape(weight)) for weight in model.parameters()}


def _has_quantized_weights(model: nn.Module) -> bool:
    if vars(model).get("stays_quantized"):
        return True
    return any(not weight.is_floating_point() for weight in model.parameters())


def _submodules(roots: Iterable[nn.Module]) -> set[nn.Module]:
    return set(chain.from_iterable(root.modules() for root in roots))


def _linear_widths(model: nn.Module, excluded: set[nn.Module]) -> dict[nn.Module, tuple[int, int]]:
    """Return the number of inputs and of outputs of each linear layer that is not part of an adapter."""
    named_layers: dict[str, Any] = linears(model)
    widths: dict[nn.Module, tuple[int, int]] = {}
    for name, layer in named_layers.items():
        if layer in excluded or "lora_" in name:
            continue
        if isinstance(layer, Conv1D):
            widths[layer] = (layer.nx, layer.nf)
        else:
            widths[layer] = (layer.in_features, layer.out_features)
    return widths


def _expert_weights(model: nn.Module) -> list[nn.Parameter]:
    weights: list[nn.Parameter] = []
    for experts in stacked_experts(model):
        weights += experts.parameters(recurse=False)
    return weights


def _expert_features(model: nn.Module, config: object, weights: Iterable[nn.Parameter]) -> int:
    """Return the size of the inputs and outputs of the experts that one token visits."""
    unpacked = parameter_shapes(model)
    visited = _size(config, "num_experts_per_tok", "top_k_experts") or 2
    total = 0.0
    for weight in weights:
        shape = unpacked.get(weight) or full_shape(weight)
        copies = 1.5 if weight.requires_grad else 1  # The weight's gradient needs each expert's gathered input.
        if len(shape) == 3:
            total += copies * visited * (shape[1] + shape[2])
    return int(total)


def _most_positions(config: Any) -> float:
    """Return a model's number of positions. DeBERTa has relative ones, and can read past its nominal limit."""
    positions = _size(config, "max_position_embeddings")
    has_relative_positions = getattr(config, "position_biased_input", True) is False
    if positions <= 0 or has_relative_positions:
        return math.inf
    return positions


def _size(config: Any, *names: str) -> int:
    """Return the first of these settings that a config has, or 0. If layers differ in it, return the largest."""
    layer_configs = [config]
    if getattr(config, "is_heterogeneous", False):
        layer_configs = config.per_layer_config
    for name in names:
        values = [getattr(layer_config, name, None) for layer_config in layer_configs]
        largest = max((np.max(value) for value in values if value), default=0)
        if largest:
            return math.ceil(largest)
    return 0


def _heads(config: object) -> int:
    return _size(config, "num_attention_heads")


def _soft_capped_heads(config: object) -> int:
    if _size(config, "attn_logit_softcapping"):
        return _heads(config)
    return 0


def _fallback_pair_bytes(config: PreTrainedConfig | None) -> int:
    """Return what one layer of the standard forward pass keeps for each query and key."""
    if config is None:
        return 0
    if attention_name(config) == "eager" or _soft_capped_heads(config):
        return _SCORE_BYTES * _heads(config)
    if _size(config, "sliding_window", "attention_chunk_size"):
        return _MASK_BYTES
    return 0


def _key_heads(config: object) -> int:
    return _size(config, "num_key_value_heads", "num_attention_heads")


def _norm_features(model: nn.Module, config: object, excluded: set[nn.Module]) -> int:
    """Return the size of the inputs of all norm layers, for one token."""
    total = 0
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if "Norm" not in type(layer).__name__ or weight is None or layer in excluded:
            continue
        width = math.prod(full_shape(weight))
        is_per_head = width <= _size(config, "head_dim")
        if is_per_head and name.endswith("q_norm"):
            width *= _heads(config)
        elif is_per_head and name.endswith("k_norm"):
            width *= _key_heads(config)
        total += width
    return total


def _fused_savings(model: nn.Module, config: object, excluded: set[nn.Module]) -> int:
    """Return how much less fused layers keep than `activation_bytes` counts. It is 0 if their start-up check failed."""
    if not may_fuse_layers(model):
        return 0
    hidden = _size(config, "hidden_size")
    total = 0
    layer: Any
    for layer in set(model.modules()) - excluded:
        if not (hasattr(layer, "input_layernorm") and is_wholly_fused(layer)):
            continue
        total += 2 * 4 * hidden  # The two norms keep no normalised copy.
        total += 3 * 2 * hidden  # Five projections share two inputs.
        total += 2 * 2 * hidden  # The outputs that join the residual stream are not kept.
        if hasattr(layer.self_attn, "q_norm"):  # The norms of queries and keys keep only their 16-bit inputs.
            total += 6 * layer.self_attn.head_dim * (_heads(config) + _key_heads(config))
    return total


def _cached_features(model: nn.Module, config: object) -> int:
    """Return the size of the keys and values of all attention layers, for one token."""
    if not _heads(config):
        return 0
    head_size = _size(config, "qk_head_dim", "head_dim") or _size(config, "hidden_size") // _heads(config)
    layers = _size(config, "num_hidden_layers")
    attention_layers = layers - sum(map(is_recurrent_layer, model.modules()))
    if attention_layers <= 0:  # Each layer has attention and a recurrent part side by side.
        attention_layers = layers
    return 2 * attention_layers * _key_heads(config) * head_size
