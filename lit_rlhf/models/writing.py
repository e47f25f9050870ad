"""Writes a model, or its adapter alone, in the format that transformers and peft read.

These functions change the model as they write it, so they take a replica: a copy of the one that trains.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import has_finite_weights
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
    """Write a replica's weights and config into a folder.

    Args:
        replica: The model to write.
        folder: Where to write it.
        config: The config to write with a full model, in place of the replica's own.
        base: The base that an adapter's config should name.
        adapter: Write only the adapter. Otherwise any adapter is merged, before the weights are rounded.
        dtype: The dtype to round the weights to. By default they keep theirs.
        with_embeddings: Write the embeddings with an adapter.
    """
    if not adapter:
        merge_any_adapter(replica)
    if dtype:
        _round_weights(replica, dtype)
    if adapter:
        _write_adapter(replica, folder, base, with_embeddings=with_embeddings)
    else:
        _write_full_model(replica, folder, config)


def merge_any_adapter(replica: nn.Module) -> None:
    """Merge the replica's adapter into its weights, if it has one. A 4-bit base is dequantised first."""
    if lora.has_adapter(replica):
        nf4.dequantize(replica)
        lora.merge_adapter(replica)


def _round_weights(replica: nn.Module, dtype: str) -> None:
    """Round the weights, but not the buffers: rotary frequencies, for example, need their precision."""
    for parameter in replica.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, dtype))
    require(has_finite_weights(replica.parameters()), f"Some weights are too large for {dtype}; use bfloat16.")


def _write_full_model(replica: nn.Module, folder: Path, config: PreTrainedConfig | None) -> None:
    if len({parameter.dtype for parameter in replica.parameters()}) > 1:
        replica.float()  # rounding merged weights to a bf16 base's dtype would lose most of a small update
    if not isinstance(replica, PreTrainedModel):
        if isinstance(replica, ModuleAdapter):
            replica = replica.module
        torch.save(replica.state_dict(), folder / "weights.pt")
        return

    replica.config = copy.deepcopy(config or replica.config)
    for name in replica.config.sub_configs:
        sub_config = getattr(replica.config, name, None)
        if sub_config:
            sub_config.dtype = replica.dtype  # `save_pretrained` sets only that of the outer config
    head = replica.get_output_embeddings()
    if getattr(config, "tie_word_embeddings", False) and head is not None:
        # LoRA on the head or the embeddings makes them diverge. A loader that believed the config would drop the head.
        embeddings = replica.get_input_embeddings().get_parameter("weight")
        replica.config.tie_word_embeddings = torch.equal(head.weight, embeddings)
    with _unvalidated_generation_config(replica, folder):
        replica.save_pretrained(folder)


@contextmanager
def _unvalidated_generation_config(replica: Any, folder: Path) -> Iterator[None]:
    """Hide the generation config from `save_pretrained` within the block, and write it as it is afterwards.

    transformers loads configs that it refuses to save, such as one with a `temperature` but without `do_sample`.
    """
    generation_config = getattr(replica, "generation_config", None)
    if generation_config is None:
        yield
        return
    replica.generation_config = GenerationConfig()
    yield
    generation_config.to_json_file(folder / "generation_config.json")


def _write_adapter(replica: Any, folder: Path, base: lora.Base | None, *, with_embeddings: bool) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    weights = get_peft_model_state_dict(replica, adapter_name=lora.TRAINED, save_embedding_layers=with_embeddings)
    renamed = {f"base_model.model.{name}": value.contiguous().clone() for name, value in weights.items()}
    save_file(renamed, folder / "adapter_model.safetensors", metadata={"format": "pt"})

    config = lora.portable_config(replica)
    config.inference_mode = True
    config.base_model_name_or_path = replica.name_or_path or None
    if base is not None:
        config.revision = base.model_kwargs.get("revision") or config.revision
        subfolder = base.model_kwargs.get("subfolder")
        if subfolder and Path(base.source).is_dir():
            config.base_model_name_or_path = str(Path(base.source, subfolder))
    if not config.task_type:
        config.task_type = "CAUSAL_LM" if replica.can_generate() else "SEQ_CLS"
    config.save_pretrained(folder)
