"""Writes a replica, whole or its adapter alone, as transformers and peft read them. That changes the replica."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import has_finite_weights
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.adapter import ModuleAdapter


def write_replica(
    replica: nn.Module,
    folder: Path,
    config: PreTrainedConfig | None,
    base: lora.Base | None = None,
    *,
    adapter: bool,
    dtype: str | None,
    with_embeddings: bool = False,
) -> None:
    """Whole weights are merged before they are rounded. `with_embeddings` adds those to an `adapter`."""
    if not adapter:
        merge_any_adapter(replica)
    if dtype:
        _round_weights(replica, dtype)
    if adapter:
        _write_adapter(replica, folder, base, with_embeddings=with_embeddings)
    else:
        _write_whole(replica, folder, config)


def merge_any_adapter(replica: nn.Module) -> None:
    if lora.has_adapter(replica):
        nf4.dequantize(replica)
        lora.merge_adapter(replica)


def _round_weights(replica: nn.Module, dtype: str) -> None:
    """The weights alone: buffers such as rotary frequencies need their precision."""
    for parameter in replica.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)) if parameter.is_floating_point() else parameter.data
    require(has_finite_weights(replica.parameters()), f"Some weights are too large for {dtype}; use bfloat16.")


def _write_whole(replica: nn.Module, folder: Path, config: PreTrainedConfig | None) -> None:
    if len({parameter.dtype for parameter in replica.parameters()}) > 1:
        replica.float()  # rounding merged weights to a bf16 base would lose most of a small update
    if not isinstance(replica, PreTrainedModel):
        own = replica.module if isinstance(replica, ModuleAdapter) else replica
        return torch.save(own.state_dict(), folder / "weights.pt")
    replica.config = copy.deepcopy(config or replica.config)
    for part in filter(None, (getattr(replica.config, name, None) for name in replica.config.sub_configs)):
        part.dtype = replica.dtype  # `save_pretrained` sets only the outer one
    head, embeddings = replica.get_output_embeddings(), replica.get_input_embeddings()
    if getattr(config, "tie_word_embeddings", False) and head is not None:
        # LoRA on either end parts them, and a loader that believed the config would drop the head.
        replica.config.tie_word_embeddings = torch.equal(head.weight, embeddings.get_parameter("weight"))
    with _generation_config_as_it_is(replica, folder):
        replica.save_pretrained(folder)


@contextmanager
def _generation_config_as_it_is(replica: Any, folder: Path) -> Iterator[None]:
    """transformers loads configs that it refuses to save, such as a `temperature` without `do_sample`."""
    own = getattr(replica, "generation_config", None)
    if own is not None:
        replica.generation_config = GenerationConfig()
    yield
    if own is not None:
        own.to_json_file(folder / "generation_config.json")


def _write_adapter(replica: Any, folder: Path, base: lora.Base | None, *, with_embeddings: bool) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    weights = get_peft_model_state_dict(replica, adapter_name=lora.TRAINED, save_embedding_layers=with_embeddings)
    renamed = {f"base_model.model.{name}": value.contiguous().clone() for name, value in weights.items()}
    save_file(renamed, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = lora.portable_config(replica)
    config.base_model_name_or_path, config.inference_mode = replica.name_or_path or None, True
    if base:
        config.revision = base.model_kwargs.get("revision") or config.revision
        if (subfolder := base.model_kwargs.get("subfolder")) and Path(base.source).is_dir():
            config.base_model_name_or_path = str(Path(base.source, subfolder))
    config.task_type = config.task_type or ("CAUSAL_LM" if replica.can_generate() else "SEQ_CLS")
    config.save_pretrained(folder)
