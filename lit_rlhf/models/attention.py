"""Routes a stock model's attention and recurrent layers to a layout of ours, which knows the sequences in a row."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lit_rlhf._patches.torch import SKIP, Module, view
from lit_rlhf._patches.transformers import checkpoint_layers_with, with_attention
from lit_rlhf.core.errors import require
from lit_rlhf.kernels import ops
from lit_rlhf.models.layers import fused_class, with_faster_matmul
from lit_rlhf.models.parts import Mixer, is_mixer, mixing_class, trunk_of

_NAME = "lit_rlhf"  # no mask function goes by this name, so transformers builds no mask


class LayerSettings(NamedTuple):
    scale: float
    window: int | None  # a token sees itself and the window - 1 before it
    soft_cap: float | None
    chunked: bool = False  # windows do not slide, but start at each multiple of their size
    sinks: Tensor | None = None  # (heads,) in fp32: for each, the score of one more key, whose value is 0

    def hides(self, behind: Tensor, positions: Tensor) -> Tensor:
        """Whether the queries at `positions` cannot see the keys that lie so far `behind` them."""
        if not self.window:
            return behind < 0
        return (behind < 0) | (behind > (positions % self.window if self.chunked else self.window - 1))


class Layout(Protocol):
    """Knows which tokens may see which."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """(B, heads, S, D) each, to (B, S, heads, D)."""
        ...

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """(B, S, H) through a recurrent layer, each sequence with its own state."""
        ...


class Images(Protocol):
    """Those of one pass."""

    def into(self, model: Module) -> Module: ...

    def positions(self, places: Tensor) -> Tensor: ...


class _Route:
    """Holds the layout of a view's current pass, since not every model hands keywords on to its recurrent layers."""

    layout: Layout

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self.layout.mix(mixer, hidden)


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
    **others: object,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("dropout"):
        raise NotImplementedError("its attention has a mask or dropout of its own")
    if vars(module).get("scales_by_position"):
        steps = (lit_rlhf_positions[:, None, :, None] + 1) // module.floor_scale
        query = query * (steps.float().log1p() * module.attn_scale + 1)
    chunk, sinks = vars(module).get("chunk_size_of_attention"), None if s_aux is None else s_aux.float()
    layer = LayerSettings(scaling or query.shape[-1] ** -0.5, chunk or sliding_window, softcap, bool(chunk), sinks)
    # Under autocast, rotary embeddings hand back fp32 queries and keys beside bf16 values.
    return lit_rlhf_layout.attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


@torch.compiler.disable  # torch 2.11 would lose the attributes of the copied config
def fast_view(model: Module) -> Module:
    """A view of a transformers model with our attention, recurrent layers and fused modules, for `run_trunk`."""
    if "lit_rlhf_route" in vars(model):
        return model
    stock, route = vars(model)["config"], _Route()
    text = stock.get_text_config()
    routed = {id(config): with_attention(config, _NAME, _attention) for config in (stock, text)}
    vars(routed[id(stock)]).update({name: routed[id(text)] for name, part in vars(stock).items() if part is text})

    onednn = not torch.compiler.is_compiling() and ops.prefers_onednn() and next(model.parameters()).is_cpu

    def changes(module: nn.Module) -> Mapping[str, object] | None:
        attributes = vars(module)
        kind: type = module.__class__
        if "lora_alpha" in attributes and not onednn:  # most of an adapted model's modules lie inside its LoRA layers
            return SKIP
        if is_mixer(module):
            return {"__class__": mixing_class(kind), "lit_rlhf_mix": route}
        if config := routed.get(id(attributes.get("config"))):
            return {"config": config, **({"lit_rlhf_route": route} if module is model else _by_position(module))}
        fused = fused_class(kind) or (with_faster_matmul(module) if onednn else None)
        return None if fused is None else {"__class__": fused}

    return view(model, changes)


def _by_position(module: Any) -> dict[str, object]:
    """What Llama 4 does through its mask and through a token's place in the row, which is not its position here."""
    attributes, changes = vars(module), dict[str, object]()
    if (chunk := getattr(module.config, "attention_chunk_size", None)) and "layer_idx" in attributes:
        is_chunked = module.config.layer_types[module.layer_idx] == "chunked_attention"
        changes["chunk_size_of_attention"] = chunk if is_chunked else None
    if attributes.get("attn_temperature_tuning") and not module.use_rope:
        changes |= {"attn_temperature_tuning": False, "scales_by_position": True}
    return changes


def run_trunk(model: nn.Module, ids: Tensor, positions: Tensor, layout: Layout, images: Images | None = None) -> Tensor:
    """The last hidden states (B, S, H). A caller with many small passes gives a `fast_view` that it has kept."""
    model = fast_view(model)
    vars(model)["lit_rlhf_route"].layout = layout
    ours = {"lit_rlhf_layout": layout, "lit_rlhf_positions": positions}
    if images:
        model, positions = images.into(model), images.positions(positions)
    return trunk_of(model)(input_ids=ids, position_ids=positions, use_cache=False, **ours).last_hidden_state


def is_checkpointing(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def supports_checkpointing(model: nn.Module) -> TypeGuard[PreTrainedModel]:
    return isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing


def set_checkpointing(model: nn.Module, *, enable: bool) -> None:
    """Also takes over checkpointing that the user has switched on. Backward replays a layer of the pass's own view."""
    if not supports_checkpointing(model):
        require(not enable, f"`gradient_checkpointing` is not supported by {type(model).__name__}.")
    elif enable or is_checkpointing(model):
        # ZeRO-3 empties frozen weights after use, which the determinism check would take for a changed shape.
        checkpoint_layers_with(model, partial(checkpoint, use_reentrant=False, determinism_check="none"))
