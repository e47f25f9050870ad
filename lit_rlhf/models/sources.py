"""Turns what the user gave as a model into a module for a `Network`: a hub id, a folder, an adapter or a module."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf._patches.weight_files import release_pages
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.placement import (
    SIXTEEN_BITS,
    Pending,
    Placement,
    free_copies_of,
    mark_pending,
    pending,
    planned_dtype,
    set_dtype,
)
from lit_rlhf.distributed.strategy import full_tensor
from lit_rlhf.models import lora
from lit_rlhf.models.loading import ModelSource, load_model, load_outline
from lit_rlhf.models.network import eos_ids
from lit_rlhf.models.parts import indexers, stacked_experts, towers

_FINGERPRINT_VALUES_PER_TENSOR = 32


def open_model(
    source: ModelSource,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type | None = None,
    frozen: bool = False,
    new_head: bool = False,
    placement: Placement | None = None,
) -> Any:
    """Return the model that `source` stands for. The other arguments are those of `load_model`.

    A module is returned as it is. An adapter is loaded over the base that it names. With a `placement`, the
    weights that are read from files are left pending, and the caller must have them placed.
    """
    if isinstance(source, nn.Module):
        module = lora.unwrap(source)
        vars(module).pop("starts_as_base", None)  # an earlier run may have trained the adapter since it was added
        return module
    require(isinstance(source, str | os.PathLike), f"`{setting}` takes a hub id, a folder or a module, not {source!r}.")
    source = os.fspath(source)
    base = lora.base_of(source, model_kwargs)
    frozen = frozen or base.is_adapted
    on_loaded = partial(_leave_pending, placement) if placement else None
    model = load_model(
        base.source, setting, base.model_kwargs, kind=kind, frozen=frozen, new_head=new_head, on_loaded=on_loaded
    )
    if base.is_adapted:
        lora.load_adapter(model, source, setting, model_kwargs)
    return model


def _leave_pending(placement: Placement, model: nn.Module, layer: nn.Module, name: str, dtype: torch.dtype) -> None:
    """Note the fingerprint and the dtype of a weight that has just been loaded."""
    weight = layer.get_parameter(name)
    free_copies_of(weight)
    mark_pending(weight, Pending(dtype, _fingerprint_of(weight).to(dtype).float()))
    release_pages(weight)
    # Most files store each expert by itself. Their stack is then no part of the file, and takes memory at once.
    if weight.ndim == 3 and layer in stacked_experts(model):
        placement.shard_early(layer, name)


def open_outline(
    source: str, setting: str, model_kwargs: Mapping[str, Any], *, kind: type | None = None, frozen: bool = False
) -> Any:
    """Return the modules that `open_model` would load, on the meta device. Only config files are read.

    The weights are pending, in the dtype that the config says they are stored in.
    """
    base = lora.base_of(source, model_kwargs)
    model: Any = load_outline(base.source, setting, base.model_kwargs, kind=kind, frozen=frozen or base.is_adapted)
    is_quantized = vars(model)["stays_quantized"] or vars(model)["is_dequantized"]
    for weight in model.parameters():
        mark_pending(weight, Pending(weight.dtype))
        if model.config.dtype in SIXTEEN_BITS and not is_quantized:
            weight.data = weight.data.to(model.config.dtype)
    if base.is_adapted:
        lora.outline_adapter(model, source, setting, model_kwargs)
    return model


def name_of(source: ModelSource) -> str:
    """Return the hub id or folder of a source, or "" for a module that was not loaded from anywhere."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return getattr(source, "name_or_path", None) or ""


def vocabulary_size(model: nn.Module) -> int | None:
    """Return the number of tokens of a transformers model, or None for a user's own module."""
    if not isinstance(model, transformers.PreTrainedModel):
        return None
    return model.config.get_text_config().vocab_size


def declared_stop_ids(model: nn.Module) -> frozenset[int]:
    """Return the EOS tokens that a model declares. We take nothing else from its generation config."""
    config = getattr(model, "generation_config", None) or getattr(model, "config", None)
    return frozenset(eos_ids(config))


def base_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yield the trunk's own weights. That leaves out an adapter's, and a new head's, which loading draws at random."""
    if isinstance(model, transformers.PreTrainedModel):
        model = model.base_model
    for name, parameter in model.named_parameters():
        if "lora_" not in name and "modules_to_save" not in name:
            yield parameter


def fingerprint(parameters: Iterable[Tensor]) -> Tensor:
    """Return a few values from every tensor. Unlike a hash, they can be compared with weights in another precision."""
    values = [torch.zeros(0)]
    for parameter in parameters:
        if parameter.is_meta:  # an outline has no weights
            continue
        state = pending(parameter)
        if state and state.fingerprint is not None:
            values.append(state.fingerprint)
        else:
            values.append(_fingerprint_of(parameter))
    return torch.cat(values)


def _fingerprint_of(parameter: Tensor) -> Tensor:
    flat = full_tensor(parameter).flatten()
    odd_stride = max(1, len(flat) // _FINGERPRINT_VALUES_PER_TENSOR) | 1
    return flat[::odd_stride][:_FINGERPRINT_VALUES_PER_TENSOR].to("cpu", torch.float32, copy=True)


def freeze_unused_parts(model: nn.Module, *, besides: Collection[nn.Module] = ()) -> None:
    """Freeze the parts that get no gradient from text. DDP would wait for one, and ZeRO would decay their weights."""
    all_towers = towers(model)
    for part in [*all_towers.values(), *indexers(model)]:
        if part not in besides:
            part.requires_grad_(False)
    # Some parameters stand beside the towers, such as LLaVA's `image_newline`.
    for holder_name in {name.rpartition(".")[0] for name in all_towers}:
        for parameter in model.get_submodule(holder_name).parameters(recurse=False):
            parameter.requires_grad_(False)


def cast_to_fp32(model: nn.Module, *, frozen_too: bool) -> None:
    """Cast the 16-bit weights that train to fp32, because bf16 would round a small update away."""
    for parameter in model.parameters():
        if planned_dtype(parameter) in SIXTEEN_BITS and (parameter.requires_grad or frozen_too):
            set_dtype(parameter, torch.float32)
