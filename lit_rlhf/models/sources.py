"""From what the user gave as a model to a module that is ready to be wrapped."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import full_tensor
from lit_rlhf.models import lora
from lit_rlhf.models.loading import ModelSource, load_model, load_outline
from lit_rlhf.models.parts import indexers, towers

_VALUES_PER_TENSOR = 32


def open_model(
    source: ModelSource,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type | None = None,
    frozen: bool = False,
    new_head: bool = False,
) -> Any:
    """A module as it is; a hub id or folder loaded; an adapter's folder loaded over the base that it names."""
    if isinstance(source, nn.Module):
        given = lora.unwrap(source)
        vars(given).pop("starts_as_base", None)  # an earlier run may have trained the adapter since
        return given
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


def base_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    """The trunk's own weights: no adapter's, and no new head's, which a load would draw at random."""
    trunk = model.base_model if isinstance(model, transformers.PreTrainedModel) else model
    return (p for name, p in trunk.named_parameters() if "lora_" not in name and "modules_to_save" not in name)


def fingerprint(parameters: Iterable[Tensor]) -> Tensor:
    """A few values from every tensor. Unlike a hash, they can be compared with weights loaded in another precision."""
    values = [torch.zeros(0)]
    for parameter in (each for each in parameters if not each.is_meta):  # an outline has no weights
        flat = full_tensor(parameter).flatten()
        values.append(flat[:: max(1, len(flat) // _VALUES_PER_TENSOR) | 1][:_VALUES_PER_TENSOR].float().cpu())
    return torch.cat(values)


def freeze_unreached(model: nn.Module, *, besides: Collection[nn.Module] = ()) -> None:
    """What text gives no gradient. DDP would wait for one, and ZeRO would decay the weights."""
    found = towers(model)
    for part in (part for part in [*found.values(), *indexers(model)] if part not in besides):
        part.requires_grad_(False)
    for holder in {name.rpartition(".")[0] for name in found}:
        for parameter in model.get_submodule(holder).parameters(recurse=False):  # as LLaVA's `image_newline`
            parameter.requires_grad_(False)


def widen(model: nn.Module, *, frozen_too: bool) -> None:
    """To fp32, because bf16 rounds a small update away."""
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16) and (parameter.requires_grad or frozen_too):
            parameter.data = parameter.data.float()


def vocabulary_size(model: nn.Module) -> int | None:
    return model.config.get_text_config().vocab_size if isinstance(model, transformers.PreTrainedModel) else None
