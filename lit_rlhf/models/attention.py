"""Routes a stock model's attention to a layout of ours, through transformers' `AttentionInterface`."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lit_rlhf.errors import require
from lit_rlhf.models.fusion import fused_class
from lit_rlhf.runtime.patches.modules import SKIP, Module, view
from lit_rlhf.runtime.patches.transformers import attention_name, checkpoint_layers_with, with_attention

_NAME = "lit_rlhf"  # no mask function goes by this name, so transformers builds no mask


class LayerSettings(NamedTuple):
    scale: float
    window: int | None  # a token sees itself and the window - 1 before it
    soft_cap: float | None


class Layout(Protocol):
    """Knows which tokens may see which."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """(B, heads, S, D) each, to (B, S, heads, D)."""
        ...


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lit_rlhf_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    if attention_mask is not None or others.get("dropout") or others.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask, dropout or sinks of its own")
    layer = LayerSettings(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    # Under autocast, rotary embeddings hand back fp32 queries and keys beside bf16 values.
    return lit_rlhf_layout.attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


@torch.compiler.disable  # torch 2.11 would lose the attributes of the copied config
def fast_view(model: Module) -> Module:
    """A view of a transformers model with our attention and fused modules, for `run_trunk`."""
    stock = vars(model)["config"]
    if attention_name(stock) == _NAME:
        return model
    routed = {"config": with_attention(stock, _NAME, _attention)}

    def changes(module: nn.Module) -> Mapping[str, object] | None:
        attributes = vars(module)
        if attributes.get("config") is stock:
            return routed
        if "lora_alpha" in attributes:  # most of an adapted model's modules lie inside its LoRA layers
            return SKIP
        kind: type = type(module)
        fused = fused_class(kind)
        return None if fused is None else {"__class__": fused}

    return view(model, changes)


def run_trunk(model: nn.Module, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """The last hidden states (B, S, H). A caller with many small passes gives a `fast_view` that it has kept."""
    trunk = fast_view(model).base_model
    assert isinstance(trunk, nn.Module)
    return trunk(input_ids=ids, position_ids=positions, use_cache=False, lit_rlhf_layout=layout).last_hidden_state


def is_checkpointing(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def set_checkpointing(model: nn.Module, *, enable: bool) -> None:
    """Also takes over checkpointing that the user has switched on. Backward replays a layer of the pass's own view."""
    if not (isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing):
        require(not enable, f"`gradient_checkpointing` is not supported by {type(model).__name__}.")
    elif enable or is_checkpointing(model):
        # ZeRO-3 empties frozen weights after use, which the determinism check would take for a changed shape.
        checkpoint_layers_with(model, partial(checkpoint, use_reentrant=False, determinism_check="none"))
