"""What an export takes from its base's weights: those that were never loaded, and the bits that were rounded off."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from lit_rlhf.checkpoints.base_config import Config, base_config, declares_extra_layers, read_json, write_json
from lit_rlhf.models.loading import DTYPE_OPTIONS, find_file, load_model
from lit_rlhf.models.lora import Base

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OLD_BUFFER = re.compile(r"(inv_freq|masked_bias|(attn|attention)\.bias|position_ids)$")


def restore_precision(replica: Any, base: Base, original: Config) -> None:
    """Replace the frozen weights that a LoRA run kept in 16 bits by the base's own.

    Otherwise the merged model would differ from the base by their rounding, which can be larger than the update.
    """
    stored = str(original.get("dtype") or original.get("torch_dtype"))
    rounded = {
        name.replace(".base_layer", ""): weight
        for name, weight in replica.named_parameters()
        if weight.dtype in (torch.bfloat16, torch.float16) and str(weight.dtype) != f"torch.{stored}"
    }
    if not rounded or not original:
        return
    options = {key: value for key, value in base.model_kwargs.items() if key not in DTYPE_OPTIONS}
    options |= {"config": replica.config, "ignore_mismatched_sizes": True}
    with torch.random.fork_rng(devices=[]):
        source = load_model(base.source, "policy", options, kind=type(replica), new_head=True)
    for name, exact in source.named_parameters():
        weight = rounded.get(name)
        if weight is not None and torch.equal(exact.to(weight.dtype), weight):
            weight.data = exact.data


def copy_unloaded_weights(replica: Any, folder: Path, base: Base, dtype: str | None) -> bool:
    """Add the base's tensors for which the model has no place, such as a multi-token prediction head.

    Return whether the folder now has every tensor of the base.
    """
    theirs = _files_by_tensor(base)
    ours = _files_by_tensor(Base(str(folder), {}))
    loaded = replica.state_dict().keys()
    heads = {name for name in (*theirs, *ours) if name.endswith("lm_head.weight")}  # either may leave out a tied one
    if not theirs or not ours.keys() - heads <= theirs.keys():
        return False  # the names differ, so a tensor that seems to be missing may be a stale copy of a trained one
    missing = [
        name for name in theirs if not (name in ours or name in loaded or name in heads or _OLD_BUFFER.search(name))
    ]
    tensors = {}
    for name in missing:
        path = find_file(base.source, theirs[name], base.model_kwargs)
        if path is None:
            return False
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        tensors[name] = tensor.to(getattr(torch, dtype)) if dtype and tensor.is_floating_point() else tensor
    if tensors:
        _append(tensors, folder, max(ours.values()))
    return True


def _files_by_tensor(source: Base) -> dict[str, str]:
    """A whole model is downloaded only if its config says that it has weights which were never loaded."""
    local_only = {} if declares_extra_layers(base_config(source)) else {"local_files_only": True}
    if whole := find_file(source.source, _WEIGHTS, source.model_kwargs | local_only):
        with safe_open(whole, "pt") as file:
            return dict.fromkeys(file.keys(), _WEIGHTS)
    return read_json(find_file(source.source, _INDEX, source.model_kwargs)).get("weight_map", {})


def _append(tensors: dict[str, Tensor], folder: Path, shard: str) -> None:
    longer = folder / f"{shard}.longer"
    save_file(load_file(folder / shard) | tensors, longer, metadata={"format": "pt"})
    os.replace(longer, folder / shard)
    if index := read_json(folder / _INDEX):
        index["weight_map"] |= dict.fromkeys(tensors, shard)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / _INDEX, index)
