"""Turns what the user gave as a model into a module for a `Network`: a hub id, a folder, an adapter or a module."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import full_tensor
from lit_rlhf.models import lora
from lit_rlhf.models.loading import ModelSource, load_model, load_outline
from lit_rlhf.models.network import eos_ids
from lit_rlhf.models.parts import indexers, towers

_FINGERPRINT_VALUES_PER_TENSOR = 32


def open_model(
    source: ModelSource,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type | None = None,
    frozen: bool = False,
    new_head: bool = False,
) -> Any:
    """Return the model that `source` stands for. The other arguments are those of `load_model`.

    A module is returned as it is. An adapter is loaded over the base that it names.
    """
    if isinstance(source, nn.Module):
        module = lora.unwrap(source)
        vars(module).pop("starts_as_base", None)  # an earlier run may have trained the adapter since it was added
        return module
    require(isinstance(source, str | os.PathLike), f"`{setting}` takes a hub id, a folder or a module, not {source!r}.")
    source = os.fspath(source)
    base = lora.base_of(source, model_kwargs)
    frozen = frozen or base.is_adapted
    model = load_model(base.source, setting, base.model_kwargs, kind=kind, frozen=frozen, new_head=new_head)
    if base.is_adapted:
        lora.load_adapter(model, source, setting, model_kwargs)
    return model


def open_outline(
    source: str, setting: str, model_kwargs: Mapping[str, Any], *, kind: type | None = None, frozen: bool = False
) -> Any:
    """Return the modules that `open_model` would load, on the meta device. Only config files are read."""
    base = lora.base_of(source, model_kwargs)
    model = load_outline(base.source, setting, base.model_kwargs, kind=kind, frozen=frozen or base.is_adapted)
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
        flat = full_tensor(parameter).flatten()
        odd_stride = max(1, len(flat) // _FINGERPRINT_VALUES_PER_TENSOR) | 1
        values.append(flat[::odd_stride][:_FINGERPRINT_VALUES_PER_TENSOR].float().cpu())
    return torch.cat(values)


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
        if parameter.dtype in (torch.bfloat16, torch.float16) and (parameter.requires_grad or frozen_too):
            parameter.data = parameter.data.float()
