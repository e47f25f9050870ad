"""transformers' private attributes, its registry of attention functions, its recurrent cache, and its logging."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, Cache, PreTrainedConfig, PreTrainedModel, logging
from transformers.cache_utils import LinearAttentionLayer

# Give these attributes to the view of a model whose config asks for hidden states. Without them, the view would add
# new hooks to the layers that it shares with the model, in every pass.
NO_OUTPUT_CAPTURE = {"_output_capturing_hooks_installed": True}

_STATE_KINDS = ("conv_states", "recurrent_states")


# Loading and saving


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its report of unused weights. We check for missing weights ourselves."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    earlier_hook = logging.set_tqdm_hook(_hidden_progress_bar)
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier_hook)
        logging.set_verbosity(verbosity)


def _hidden_progress_bar(factory: Callable[..., object], args: tuple, kwargs: dict[str, Any]) -> object:
    return factory(*args, **{**kwargs, "disable": True})


def cast_buffers_to_fp32(model: PreTrainedModel) -> None:
    """Compute buffers such as Gemma's embedding scale again, in fp32.

    Call it right after loading, because it would also initialise any weight that has been added since.
    """
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for buffer in model.buffers():
        if buffer.is_floating_point() and buffer.itemsize == 2:
            buffer.data = buffer.data.float()
    model.initialize_weights()


def keep_used_renamings(model: PreTrainedModel) -> None:
    """Keep only the conversions of weights that loading really made, since saving reverses each one that is listed.

    Under ZeRO-3, transformers also lists those that matched no weight.
    """
    conversions = vars(model).get("_weight_conversions") or ()
    if any(_dequantizes(conversion) for conversion in conversions):
        del vars(model)["_weight_conversions"]  # Otherwise transformers 5.17 would quantise the weights again.
    elif conversions:
        vars(model)["_weight_conversions"] = [conversion for conversion in conversions if conversion.was_used()]


def _dequantizes(conversion: object) -> bool:
    return any("Dequantize" in type(operation).__name__ for operation in getattr(conversion, "operations", ()))


def without_video(kind: Any) -> Any:
    """Return a processor's class without its video processor, which needs torchvision, or None if it has none."""
    if not hasattr(kind, "get_attributes"):
        return None
    attributes = kind.get_attributes()
    if attributes[-1:] != ["video_processor"]:
        return None
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda cls: attributes[:-1])})


def forget_adapters(model: nn.Module) -> None:
    """Make `save_pretrained` write the whole model, and not an adapter."""
    vars(model).pop("peft_config", None)
    vars(model)["_hf_peft_config_loaded"] = False


# Attention


def with_attention(config: PreTrainedConfig, name: str, function: Callable[..., object]) -> PreTrainedConfig:
    """Return a copy of `config` whose model computes attention with `function`.

    transformers finds the function by its name, in a registry for the whole process. The name stays registered, because
    a model with this config may run at any time: in backward, or in `generate` after `fit`. No other model uses it.
    """
    AttentionInterface.register(name, function)
    copy = object.__new__(type(config))  # `copy.copy` takes several times as long, and this runs in every pass.
    vars(copy).update(vars(config), _attn_implementation_internal=name)
    return copy


def attention_name(config: PreTrainedConfig) -> str | None:
    """Return the name of the attention implementation that a config selects."""
    return vars(config).get("_attn_implementation_internal")


def takes_attention_function(model: PreTrainedModel) -> bool:
    """Return whether the model calls whichever attention function its config names."""
    return model._supports_attention_backend


def keep_soft_cap(model: nn.Module) -> None:
    """Use eager attention where scores have a soft cap. SDPA ignores it, yet transformers 5.17 picks it for Gemma 2."""
    if not isinstance(model, PreTrainedModel):
        return
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None) and attention_name(config) == "sdpa":
        model.set_attn_implementation("eager")


# Experts


def experts_implementation(experts: nn.Module) -> str | None:
    """Return how stacked experts multiply, such as "grouped_mm". It is None for a class that has only its own way."""
    if "has_gate" not in vars(experts):
        return None
    return experts.config._experts_implementation  # type: ignore[return-value, union-attr]


# Recurrent layers


def cache_holding(state: Mapping[str, Tensor], layer_index: int, convolutions: int) -> Cache:
    """Return a cache for one recurrent layer, which updates the tensors of `state` in place.

    `state` is a result of `states_in`, or is empty for a new sequence.
    """
    layer = LinearAttentionLayer(number_of_states=convolutions)
    for key, tensor in state.items():
        kind = key[:-1]
        index = int(key[-1])
        getattr(layer, kind)[index] = tensor
        getattr(layer, f"is_{kind}_initialized")[index] = True
        layer.has_previous_state[index] = True
        if kind == "conv_states":
            layer.conv_kernel_size[index] = tensor.shape[-1]
    return Cache(layers=[layer] * (layer_index + 1))


def states_in(cache: Cache) -> dict[str, Tensor]:
    """Return the tensors of a cache that `cache_holding` made, under names such as `conv_states0`."""
    states = {}
    for kind in _STATE_KINDS:
        for index, tensor in getattr(cache.layers[0], kind).items():
            if tensor is not None:
                states[f"{kind}{index}"] = tensor
    return states


def stop_rescaling(model: nn.Module) -> None:
    """Stop RWKV from dividing its weights in place when it enters eval mode, which corrupts training and saving."""
    rwkv: Any = model
    config = getattr(rwkv, "config", None)
    if not getattr(config, "rescale_every", 0):
        return
    if rwkv.base_model.layers_are_rescaled:
        rwkv.train()  # In train mode, `_rescale_layers` multiplies the weights back.
        with torch.no_grad():
            rwkv.base_model._rescale_layers()
    rwkv.config.rescale_every = 0


# Gradient checkpointing


def checkpoint_layers_with(model: PreTrainedModel, checkpoint: Callable[..., object]) -> None:
    """Run each layer through the function `checkpoint`.

    The public method also hooks the embeddings, which would make a frozen base's activations require gradients.
    """
    model._set_gradient_checkpointing(True, checkpoint)


def stop_checkpointing(model: PreTrainedModel) -> None:
    """Undo `checkpoint_layers_with`. The public method would also remove hooks that it expects on the embeddings."""
    model._set_gradient_checkpointing(False)


# Kernels from the Hub


def use_training_kernels(model: nn.Module) -> None:
    """Choose a model's Hub kernels again, for its device and for training. Those for inference may have no backward."""
    if not isinstance(model, PreTrainedModel) or not vars(model).get("_use_kernels"):
        return
    from kernels import Mode

    if model.device.type != "cpu" or vars(model).get("_kernels_mode") != Mode.TRAINING:
        model.set_use_kernels(True, mode=Mode.TRAINING)


@contextmanager
def keeping_kernels(model: nn.Module) -> Iterator[None]:
    """Keep a change of mode inside from choosing other Hub kernels.

    `eval` would choose those for inference, also for a view's original, and Lightning would not call `train` after it.
    """
    if not vars(model).get("_use_kernels"):
        yield
        return
    vars(model)["_use_kernels"] = False
    try:
        yield
    finally:
        vars(model)["_use_kernels"] = True
