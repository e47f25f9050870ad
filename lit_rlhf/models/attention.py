"""Runs a stock model on a row that holds several sequences.

Only attention layers and recurrent layers pass information between tokens. So a view of the model sends those layers
to a `Layout`, which knows the sequences in the row, and everything else runs unchanged. This module also switches
gradient checkpointing on, because backward must recompute a layer through the same view.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeGuard
from weakref import finalize

import torch
from torch import Tensor, nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf._patches.torch import SKIP, Module, subclass, view
from lit_rlhf._patches.transformers import checkpoint_layers_with, with_attention
from lit_rlhf.core.errors import require
from lit_rlhf.kernels import ops
from lit_rlhf.models.fused_layers import fused_forward
from lit_rlhf.models.layers import fused_class, onednn_class
from lit_rlhf.models.parts import LayerSettings, RecurrentForward, is_recurrent_layer, redirected_class, trunk_of
from lit_rlhf.models.splicing import Splice

# The name of our attention function. No mask function has this name, so transformers builds no mask.
_ATTENTION_NAME = "lit_rlhf"
_LAYOUT_HOLDER = "lit_rlhf_layout_holder"  # the attribute in which a fast view keeps its `_LayoutHolder`

# The device on which the start-up check has verified a model's fused layers, by the id of its config. A config
# identifies a model here, because the model's views and the sampler's replicas all share it.
_FUSED_ON: dict[int, torch.device | None] = {}

# ZeRO-3 empties frozen weights after use, and the determinism check would take that for a changed shape.
_checkpoint = partial(checkpoint, use_reentrant=False, determinism_check="none")


class Layout(Protocol):
    """Knows which tokens of a pass may see which.

    Training uses `Packing`. The sampling engine has layouts of its own, which read and write its KV cache.
    """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the attention output (B, S, heads, D) for inputs of shape (B, heads, S, D)."""
        ...

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor, /) -> Tensor:
        """Run (B, S, H) hidden states through a recurrent layer, with a separate state for each sequence."""
        ...


def run_trunk(model: nn.Module, ids: Tensor, positions: Tensor, layout: Layout, images: Splice | None = None) -> Tensor:
    """Return the last hidden states (B, S, H) of a pass with this layout.

    A caller that makes many small passes should keep a `fast_view`, and pass that as `model`.
    """
    model = fast_view(model)
    vars(model)[_LAYOUT_HOLDER].layout = layout
    for_attention = {"lit_rlhf_layout": layout, "lit_rlhf_positions": positions}
    if images is not None:
        model = images.into(model)
        positions = images.positions(positions)
    return trunk_of(model)(input_ids=ids, position_ids=positions, use_cache=False, **for_attention).last_hidden_state


@torch.compiler.disable  # torch 2.11 would lose the attributes of the copied config
def fast_view(model: Module) -> Module:
    """Return a view of a transformers model for `run_trunk`, with our attention, recurrent layers and fused modules."""
    if _LAYOUT_HOLDER in vars(model):
        return model
    holder = _LayoutHolder()
    new_configs = _configs_with_our_attention(vars(model)["config"])
    uses_onednn = not torch.compiler.is_compiling() and ops.prefers_onednn() and next(model.parameters()).is_cpu
    fuses_layers = has_fused_layers(model)

    def changes(module: nn.Module) -> Mapping[str, object] | None:
        attributes = vars(module)
        module_class: type = module.__class__
        if "lora_alpha" in attributes and not uses_onednn:
            return SKIP  # this saves time: most of an adapted model's modules lie inside its LoRA layers
        if is_recurrent_layer(module):
            return {"__class__": redirected_class(module_class), "lit_rlhf_redirect": holder}

        config = new_configs.get(id(attributes.get("config")))
        belongs_to_text_model = config is not None or "config" not in attributes
        stand_in: dict[str, object] = {}
        if fuses_layers and belongs_to_text_model and fused_forward(module):
            stand_in["__class__"] = subclass(module, forward=fused_forward(module))
        if config is not None:
            if module is model:
                return {"config": config, _LAYOUT_HOLDER: holder}
            return {"config": config, **_llama4_changes(module), **stand_in}
        if stand_in:
            return stand_in

        faster_class = fused_class(module_class)
        if faster_class is None and uses_onednn:
            faster_class = onednn_class(module)
        if faster_class is None:
            return None
        return {"__class__": faster_class}

    return view(model, changes)


def fuse_layers_on(device: torch.device | None, model: nn.Module) -> None:
    """Give the model's fast views the stand-ins of `fused_layers.py` while it is on `device`. None rules them out."""
    config = vars(model)["config"]
    if id(config) not in _FUSED_ON:
        finalize(config, _FUSED_ON.pop, id(config))  # another config may get the same id
    _FUSED_ON[id(config)] = device


def has_fused_layers(model: nn.Module) -> bool:
    """Return whether a fast view of the model would have fused layers now."""
    device = _FUSED_ON.get(id(vars(model).get("config")))
    return device is not None and device == next(model.parameters()).device


def may_fuse_layers(model: nn.Module) -> bool:
    """Return whether no start-up check has ruled fused layers out. Before the checks, this is true."""
    key = id(vars(model).get("config"))
    return key not in _FUSED_ON or _FUSED_ON[key] is not None


class _LayoutHolder:
    """Holds the layout of a view's current pass, because not every model passes keywords to its recurrent layers."""

    layout: Layout

    def __call__(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        return self.layout.run_recurrent(recurrent_layer, hidden)


def _configs_with_our_attention(config: PreTrainedConfig) -> dict[int, PreTrainedConfig]:
    """Return copies of a config and of its text config that select `_attention`, by the `id` of each original."""
    text_config = config.get_text_config()
    copies = {id(original): with_attention(original, _ATTENTION_NAME, _attention) for original in (config, text_config)}
    for name, value in vars(config).items():
        if value is text_config:
            vars(copies[id(config)])[name] = copies[id(text_config)]
    return copies


def _llama4_changes(module: Any) -> dict[str, object]:
    """Return the attributes that make `_attention` take over two things that Llama 4 does outside it.

    Llama 4 applies chunked attention through its mask, and we build no mask. It also scales queries by a token's index
    in the row, and in a packed row that index is not the token's position.
    """
    attributes = vars(module)
    changes: dict[str, object] = {}
    chunk_size = getattr(module.config, "attention_chunk_size", None)
    if chunk_size and "layer_idx" in attributes and module.config.layer_types[module.layer_idx] == "chunked_attention":
        changes["chunk_size_of_attention"] = chunk_size
    if attributes.get("attn_temperature_tuning") and not module.use_rope:
        changes["attn_temperature_tuning"] = False
        changes["scales_by_position"] = True
    return changes


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lit_rlhf_layout: Layout,
    lit_rlhf_positions: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other_options: object,
) -> tuple[Tensor, None]:
    """Pass one layer's attention on to the layout. transformers calls this function in place of its own."""
    if attention_mask is not None or other_options.get("dropout"):
        raise NotImplementedError("its attention has a mask or dropout of its own")
    if vars(module).get("scales_by_position"):
        steps = (lit_rlhf_positions[:, None, :, None] + 1) // module.floor_scale
        query = query * (steps.float().log1p() * module.attn_scale + 1)
    chunk_size = vars(module).get("chunk_size_of_attention")
    layer = LayerSettings(
        scale=scaling or query.shape[-1] ** -0.5,
        window=chunk_size or sliding_window,
        soft_cap=softcap,
        chunked=bool(chunk_size),
        sinks=None if s_aux is None else s_aux.float(),
    )
    # Under autocast, rotary embeddings return fp32 queries and keys beside bf16 values.
    return lit_rlhf_layout.attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


def is_checkpointing(model: nn.Module) -> bool:
    """Return whether gradient checkpointing is on for any part of the model."""
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def supports_checkpointing(model: nn.Module) -> TypeGuard[PreTrainedModel]:
    return isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing


def set_checkpointing(model: nn.Module, *, enable: bool, offloading_above: float = math.inf) -> None:
    """Switch gradient checkpointing on if `enable` is set, or take it over if the user has switched it on.

    Backward then recomputes each layer through the view that the forward pass used. In a pass of more than
    `offloading_above` tokens, the layers' inputs wait for that on the host.
    """
    if not supports_checkpointing(model):
        require(not enable, f"`gradient_checkpointing` is not supported by {type(model).__name__}.")
    elif enable or is_checkpointing(model):
        checkpoint_layer = _checkpoint
        if offloading_above < math.inf:
            checkpoint_layer = partial(_checkpoint_on_host, offloading_above)
        checkpoint_layers_with(model, checkpoint_layer)


def _checkpoint_on_host(offloading_above: float, layer: Callable[..., object], *inputs: Any) -> object:
    """Checkpoint a layer, and move its hidden states to the host if they hold more than so many tokens."""
    hidden = inputs[0] if inputs else None
    if not isinstance(hidden, Tensor) or math.prod(hidden.shape[:-1]) <= offloading_above:
        return _checkpoint(layer, *inputs)
    shared = inputs[1:]  # All layers get the same mask and positions, so these stay on the device.
    with save_on_cpu(pin_memory=True):
        return _checkpoint(lambda hidden: layer(hidden, *shared), hidden)
