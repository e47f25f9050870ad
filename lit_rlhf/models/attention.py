"""Routes a stock model's attention to a layout of ours, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel

from lit_rlhf.errors import require
from lit_rlhf.models.fusion import Fusions, fused, fusions

_NAME = "lit_rlhf"  # no mask function goes by this name, so transformers builds no mask
_FUSIONS: ContextVar[Fusions] = ContextVar("fusions")  # of the pass under way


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
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("dropout") or options.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask, dropout or sinks of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    layer = LayerSettings(scale, options.get("sliding_window"), options.get("softcap"))
    # Under autocast, rotary embeddings hand back fp32 queries and keys beside bf16 values.
    return options["lit_rlhf_layout"].attend(query.to(value.dtype), key.to(value.dtype), value, layer), None


@contextmanager
def _implementation(config: Any, name: str | None, replacements: Fusions) -> Iterator[None]:
    before, token = config._attn_implementation_internal, _FUSIONS.set(replacements)
    config._attn_implementation_internal = name
    try:
        with fused(replacements):
            yield
    finally:
        config._attn_implementation_internal = before
        _FUSIONS.reset(token)


def run_trunk(model: Any, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """The last hidden states (B, S, H). Outside this call the model is as stock."""
    AttentionInterface.register(_NAME, _attention)
    with _implementation(model.config, _NAME, fusions(model)):
        output = model.base_model(input_ids=ids, position_ids=positions, use_cache=False, lit_rlhf_layout=layout)
    return output.last_hidden_state


def set_checkpointing(model: Any, *, enable: bool) -> None:
    """Also takes over checkpointing that the user has switched on, whose replay would miss our attention."""
    supported = isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing
    require(supported or not enable, f"`gradient_checkpointing` is not supported by {type(model).__name__}.")
    if supported and (enable or any(getattr(part, "gradient_checkpointing", False) for part in model.modules())):
        model._set_gradient_checkpointing(True, partial(_checkpoint, model.config))


def _checkpoint(config: Any, layer: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    name, replacements = config._attn_implementation_internal, _FUSIONS.get([])

    def replay(*arguments: Any) -> Any:  # runs again during backward, long after `run_trunk` has returned
        with _implementation(config, name, replacements):
            return layer(*arguments, **options)

    # ZeRO-3 empties frozen weights after use, which the check would take for a changed shape.
    return checkpoint(replay, *arguments, use_reentrant=False, determinism_check="none")
