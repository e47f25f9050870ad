"""Restores, in an export, the parts of the base model's config and weights that training did not change.

transformers rewrites a config as it loads it, and an older version or another program may misread the result. So an
export's config.json is the base's own, with the changes of the run. The export also takes two kinds of weights from
the base: those that were never loaded, and the exact values of those that the run cast to 16 bits.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from lit_rlhf.models.loading import DTYPE_OPTIONS, find_file, load_model
from lit_rlhf.models.lora import Base

_DTYPE_KEYS = ("dtype", "torch_dtype")
_UNCOMPARED_KEYS = (*_DTYPE_KEYS, "transformers_version", "_name_or_path")
# These keys count the layers of multi-token prediction, which transformers does not load.
_EXTRA_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# Older versions of transformers saved these buffers with the weights.
_OBSOLETE_BUFFER = re.compile(r"(inv_freq|masked_bias|(attn|attention)\.bias|position_ids)$")

Config = dict[str, Any]


def read_json(path: Path | None) -> Config:
    """Return a JSON file's content, or an empty dict if there is no such file."""
    if path is None or not path.exists():
        return {}
    return json.loads(path.read_text("utf-8"))


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


# The config


def parse_config(text: str) -> Config:
    """Parse a config. JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`, as for Mamba."""

    def decode_float(entry: Config) -> Config | float:
        if "__float__" in entry:
            return float(entry["__float__"])
        return entry

    return json.loads(text, object_hook=decode_float)


def base_config(base: Base | None) -> Config:
    """Return the base's config.json as it is written. It is empty if there is no base, or the base has moved."""
    if base is None:
        return {}
    return read_json(find_file(base.source, "config.json", base.model_kwargs))


def restore_config(folder: Path, config_class: type[PreTrainedConfig], original: Config) -> None:
    """Rewrite the folder's config from the base's `original`, if transformers reads the same model from the result."""
    path = folder / "config.json"
    saved = read_json(path)
    if original.get("model_type") != saved.get("model_type"):
        return

    def as_loaded(config: Config) -> Config:
        loaded = config_class.from_dict(parse_config(json.dumps(config)))
        return json.loads(loaded.to_json_string(use_diff=False))

    trained = as_loaded(saved)
    restored = _with_changes(original, as_loaded(original), trained)
    if _comparable(as_loaded(restored)) == _comparable(trained):
        dtype_key = "torch_dtype" if "torch_dtype" in original else "dtype"
        restored.setdefault(dtype_key, None)
        write_json(path, _with_dtype(restored, saved["dtype"]))


def _with_changes(written: Config, before: Config, after: Config) -> Config:
    """Return the `written` config, with the settings in which the loaded configs `before` and `after` differ."""
    changed = dict(written)
    for key in before | after:
        if key in _UNCOMPARED_KEYS or _comparable(before.get(key)) == _comparable(after.get(key)):
            continue
        is_nested = all(isinstance(config.get(key), dict) for config in (written, before, after))
        if key not in after:
            changed.pop(key, None)
        elif key.endswith("_config") and is_nested:
            changed[key] = _with_changes(written[key], before[key], after[key])
        elif key == "rope_parameters" and key not in written and "rope_theta" in after[key]:
            changed |= _rope_for_transformers_4(after[key])
        else:
            changed[key] = after[key]
    return changed


def _rope_for_transformers_4(rope_parameters: Config) -> Config:
    """Return the two settings in which transformers 4 keeps what is now `rope_parameters`."""
    scaling = dict(rope_parameters)
    theta = scaling.pop("rope_theta")
    if scaling.get("rope_type") == "default":
        return {"rope_theta": theta, "rope_scaling": None}
    return {"rope_theta": theta, "rope_scaling": scaling}


def _comparable(value: Any) -> Any:
    """Return a config, or a value in one, without the keys that may differ between two saves of the same model."""
    if not isinstance(value, dict):
        return value
    return {key: _comparable(item) for key, item in value.items() if key not in _UNCOMPARED_KEYS}


def _with_dtype(config: Config, dtype: str) -> Config:
    """Return a copy of a config with this dtype wherever it, or a config nested in it, names one."""
    changed = dict(config)
    for key, value in config.items():
        if key in _DTYPE_KEYS:
            changed[key] = dtype
        elif isinstance(value, dict):
            changed[key] = _with_dtype(value, dtype)
    return changed


def undeclare_extra_layers(folder: Path) -> None:
    """Take multi-token prediction out of the config of a folder that lacks its weights, or llama.cpp would fail."""
    config = read_json(folder / "config.json")
    if _declares_extra_layers(config):
        for text_config in _text_configs(config):
            text_config.update({key: 0 for key in _EXTRA_LAYER_KEYS if key in text_config})
        write_json(folder / "config.json", config)


def _declares_extra_layers(config: Config) -> bool:
    """Return whether a config has layers for multi-token prediction."""
    for text_config in _text_configs(config):
        for key in _EXTRA_LAYER_KEYS:
            if text_config.get(key):
                return True
    return False


def _text_configs(config: Config) -> list[Config]:
    """Return both places for a text model's settings: the top level, and a multimodal model's `text_config`."""
    return [config, config.get("text_config") or {}]


# The weights


def restore_precision(replica: Any, base: Base, original: Config) -> None:
    """Replace the frozen weights that a LoRA run cast to 16 bits by the base's own.

    Otherwise the merged model would differ from the base by their rounding, which can be larger than the update.
    """
    base_dtype = original.get("dtype") or original.get("torch_dtype")
    rounded = {}
    for name, weight in replica.named_parameters():
        if weight.dtype in (torch.bfloat16, torch.float16) and str(weight.dtype) != f"torch.{base_dtype}":
            rounded[name.replace(".base_layer", "")] = weight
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
    in_base = _files_by_tensor(base)
    in_export = _files_by_tensor(Base(str(folder), {}))
    # Either model may leave out a head that is tied to its embeddings.
    heads = {name for name in (*in_base, *in_export) if name.endswith("lm_head.weight")}
    if not in_base or not (in_export.keys() - heads).issubset(in_base):
        return False  # The names differ, so a tensor that seems to be missing may be a stale copy of a trained one.

    accounted_for = {*in_export, *replica.state_dict(), *heads}
    missing = {}
    for name, file_name in in_base.items():
        if name in accounted_for or _OBSOLETE_BUFFER.search(name):
            continue
        path = find_file(base.source, file_name, base.model_kwargs)
        if path is None:
            return False
        with safe_open(path, "pt") as file:
            tensor = file.get_tensor(name)
        if dtype and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, dtype))
        missing[name] = tensor
    if missing:
        _append_to_shard(missing, folder, max(in_export.values()))
    return True


def _files_by_tensor(model: Base) -> dict[str, str]:
    """Return the name of the file that holds each of a stored model's tensors.

    A model in a single file is downloaded only if its config says that it has weights which were never loaded.
    """
    options = dict(model.model_kwargs)
    if not _declares_extra_layers(base_config(model)):
        options["local_files_only"] = True
    single_file = find_file(model.source, _WEIGHTS_FILE, options)
    if single_file:
        with safe_open(single_file, "pt") as file:
            return dict.fromkeys(file.keys(), _WEIGHTS_FILE)
    index = read_json(find_file(model.source, _INDEX_FILE, model.model_kwargs))
    return index.get("weight_map", {})


def _append_to_shard(tensors: dict[str, Tensor], folder: Path, shard: str) -> None:
    """Add tensors to one of a folder's safetensors files, and to the folder's index if it has one."""
    longer_shard = folder / f"{shard}.longer"
    save_file(load_file(folder / shard) | tensors, longer_shard, metadata={"format": "pt"})
    os.replace(longer_shard, folder / shard)
    index = read_json(folder / _INDEX_FILE)
    if index:
        index["weight_map"] |= dict.fromkeys(tensors, shard)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / _INDEX_FILE, index)
