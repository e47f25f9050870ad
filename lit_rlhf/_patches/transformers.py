"""transformers' private attributes, its registry of attention functions, its recurrent cache, and its logging."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PreTrainedConfig, PreTrainedModel, logging
from transformers.cache_utils import LinearAttentionLayer

# For the view of a model whose config asks for hidden states. It would hook the shared layers anew in every pass.
NO_OUTPUT_CAPTURE = {"_output_capturing_hooks_installed": True}


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and its report of unused weights; we check for missing ones ourselves."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(
        lambda factory, arguments, options: factory(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
        logging.set_verbosity(verbosity)


def with_attention(config: PreTrainedConfig, name: str, function: Callable[..., object]) -> PreTrainedConfig:
    """A copy of `config` whose model attends with `function`. Registering the name changes no other model."""
    AttentionInterface.register(name, function)
    copy = object.__new__(type(config))  # `copy.copy` takes several times as long, and this runs in every pass
    vars(copy).update(vars(config), _attn_implementation_internal=name)
    return copy


def attention_name(config: PreTrainedConfig) -> str | None:
    return vars(config).get("_attn_implementation_internal")


def takes_attention_function(model: PreTrainedModel) -> bool:
    return model._supports_attention_backend


def cache_holding(state: Mapping[str, Tensor], layer_index: int, convolutions: int) -> Cache:
    """A cache for one recurrent layer, which updates the very tensors that `states_in` gave. Empty for a new one."""
    layer = LinearAttentionLayer(number_of_states=convolutions)
    for key, tensor in state.items():
        kind, index = key[:-1], int(key[-1])
        getattr(layer, kind)[index], getattr(layer, f"is_{kind}_initialized")[index] = tensor, True
        layer.has_previous_state[index] = True
        if kind == "conv_states":
            layer.conv_kernel_size[index] = tensor.shape[-1]
    return Cache(layers=[layer] * (layer_index + 1))


def states_in(cache: Cache) -> dict[str, Tensor]:
    held = {kind: getattr(cache.layers[0], kind) for kind in ("conv_states", "recurrent_states")}
    return {f"{kind}{index}": tensor for kind in held for index, tensor in held[kind].items() if tensor is not None}


def checkpoint_layers_with(model: PreTrainedModel, checkpoint: Callable[..., object]) -> None:
    """The public method also hooks the embeddings, and would make a frozen base's activations require gradients."""
    model._set_gradient_checkpointing(True, checkpoint)


def stop_checkpointing(model: PreTrainedModel) -> None:
    """Undo `checkpoint_layers_with`. The public method would also remove hooks that it expects on the embeddings."""
    model._set_gradient_checkpointing(False)


def stop_rescaling(model: nn.Module) -> None:
    """RWKV divides its weights in place whenever it enters eval mode, which would corrupt training and saving."""
    rwkv: Any = model
    if getattr(getattr(rwkv, "config", None), "rescale_every", 0):
        if rwkv.base_model.layers_are_rescaled:
            rwkv.train()
            with torch.no_grad():
                rwkv.base_model._rescale_layers()
        rwkv.config.rescale_every = 0


def keep_soft_cap(model: nn.Module) -> None:
    """SDPA ignores a soft cap on attention scores, and transformers 5.17 still chooses it for Gemma 2."""
    if not isinstance(model, PreTrainedModel):
        return
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and attention_name(config) == "sdpa":
        model.set_attn_implementation("eager")


def use_training_kernels(model: nn.Module) -> None:
    """Hub kernels are chosen for a device and a mode. Those for inference, as loaded, may have no backward."""
    if isinstance(model, PreTrainedModel) and vars(model).get("_use_kernels"):
        from kernels import Mode

        if model.device.type != "cpu" or vars(model).get("_kernels_mode") != Mode.TRAINING:
            model.set_use_kernels(True, mode=Mode.TRAINING)


@contextmanager
def keeping_kernels(model: nn.Module) -> Iterator[None]:
    """`eval` would choose inference kernels, also for a view's original, and Lightning would not call `train` after."""
    if not vars(model).get("_use_kernels"):
        yield
        return
    vars(model)["_use_kernels"] = False
    try:
        yield
    finally:
        vars(model)["_use_kernels"] = True


def widen_buffers(model: PreTrainedModel) -> None:
    """Computes buffers such as Gemma's embedding scale again, in fp32. It would draw any weight added since loading."""
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for buffer in (each for each in model.buffers() if each.is_floating_point() and each.itemsize == 2):
        buffer.data = buffer.data.float()
    model.initialize_weights()


def keep_used_renamings(model: PreTrainedModel) -> None:
    """Saving undoes each renaming of loading. Under ZeRO-3, transformers also lists those that matched no weight."""
    conversions = vars(model).get("_weight_conversions") or ()
    if any("Dequantize" in type(step).__name__ for each in conversions for step in getattr(each, "operations", ())):
        del vars(model)["_weight_conversions"]  # or transformers 5.17 would quantise the weights again
    elif conversions:
        vars(model)["_weight_conversions"] = [each for each in conversions if each.was_used()]


def without_video(kind: Any) -> Any:
    """A processor's class without its part for video, which needs torchvision. None if it has no such part."""
    parts = kind.get_attributes() if hasattr(kind, "get_attributes") else []
    if parts[-1:] != ["video_processor"]:
        return None
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda cls: parts[:-1])})


def forget_adapters(model: nn.Module) -> None:
    """After this, `save_pretrained` writes the whole model and not an adapter."""
    vars(model).pop("peft_config", None)
    vars(model)["_hf_peft_config_loaded"] = False
