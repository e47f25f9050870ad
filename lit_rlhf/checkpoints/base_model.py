"""Restores, in an export, the parts of the base model's config and weights that training did not change.

transformers rewrites a config as it loads it, and an older version or another program may misread the result. So an
export's config.json is the base's own, with the changes of the run. The export also takes two kinds of weights from
the base: those that were never loaded, and the exact values of those that the run cast to 16 bits.
"""

import json
import re
import tempfile
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lit_rlhf._patches.weight_files import reading_one_by_one
from lit_rlhf.core.errors import UsageError
from lit_rlhf.distributed.placement import Pending, mark_pending
from lit_rlhf.models.loading import DTYPE_OPTIONS, find_file, load_model
from lit_rlhf.models.lora import Base
from lit_rlhf.models.writing import Revision, StoredTensors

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


def is_quantized(config: Config) -> bool:
    return any(part.get("quantization_config") for part in _text_configs(config))


def leaving_in_files(base: Base, scratch: Path | None) -> AbstractContextManager:
    """Return a context in which the base loads without being read into memory, unless it is stored quantised.

    Its matrices keep the dtype of its files, so such a model is for reading weights from, and not for running.
    """
    if is_quantized(base_config(base)) or base.model_kwargs.get("quantization_config"):
        return nullcontext()
    return reading_one_by_one(partial(_leave_in_a_file, scratch), keep_dtype=True)


def _leave_in_a_file(scratch: Path | None, model: nn.Module, layer: nn.Module, name: str, dtype: torch.dtype) -> None:
    """Put off a weight's cast to fp32. If transformers has built it in memory, as it stacks experts, move it out."""
    weight = layer.get_parameter(name)
    if weight.ndim < 2 or dtype != torch.float32:
        weight.data = weight.data.to(dtype)
    mark_pending(weight, Pending(dtype))
    is_allocated = weight.is_cpu and weight.untyped_storage().resizable()  # A mapped file cannot be resized.
    if weight.ndim < 2 or not is_allocated:
        return
    # The mapping outlives the file's name, and its space on the disk is freed with the weight.
    with tempfile.TemporaryDirectory(prefix=".", dir=scratch, ignore_cleanup_errors=True) as folder:
        try:
            save_file({name: weight.data.contiguous()}, Path(folder, name))
        except SafetensorError as error:
            raise UsageError(f"Cannot write a temporary copy of a weight in {Path(folder).parent}: {error}") from error
        weight.data = load_file(Path(folder, name))[name]


def exact_weights(model: Any, kind: type, base: Base, original: Config, scratch: Path | None) -> dict[Tensor, Revision]:
    """Return revisions that replace the frozen weights that a LoRA run cast to 16 bits by the base's own.

    Otherwise the merged model would differ from the base by their rounding, which can be larger than the update.
    """
    base_dtype = original.get("dtype") or original.get("torch_dtype")
    rounded = {}
    for name, weight in model.named_parameters():
        if weight.dtype in (torch.bfloat16, torch.float16) and str(weight.dtype) != f"torch.{base_dtype}":
            rounded[name.replace(".base_layer", "")] = weight
    if not rounded or not original:
        return {}
    options = {key: value for key, value in base.model_kwargs.items() if key not in DTYPE_OPTIONS}
    options |= {"config": model.config, "ignore_mismatched_sizes": True}
    with torch.random.fork_rng(devices=[]), leaving_in_files(base, scratch):
        source = load_model(base.source, "policy", options, kind=kind, new_head=True)
    exact = {name: weight.detach() for name, weight in source.named_parameters()}
    return {weight: partial(_unrounded, exact[name]) for name, weight in rounded.items() if name in exact}


def _unrounded(exact: Tensor, rounded: Tensor) -> Tensor:
    """Return the exact weight, unless the run has changed the rounded one."""
    if torch.equal(exact.to(rounded.dtype), rounded.cpu()):
        return exact
    return rounded


def append_unloaded_weights(tensors: StoredTensors, base: Base, dtype: str | None) -> bool:
    """Add the base's tensors for which the model has no place, such as a multi-token prediction head.

    Return whether the export now has every tensor of the base.
    """
    in_base = _files_by_tensor(base)
    in_export = tensors.layout
    # Either model may leave out a head that is tied to its embeddings.
    heads = {name for name in (*in_base, *in_export) if name.endswith("lm_head.weight")}
    if not in_base or not (in_export.keys() - heads).issubset(in_base):
        return False  # The names differ, so a tensor that seems to be missing may be a stale copy of a trained one.

    accounted_for = {*in_export, *tensors.outline.state_dict(), *heads}
    missing = {}
    for name, file_name in in_base.items():
        if name in accounted_for or _OBSOLETE_BUFFER.search(name):
            continue
        path = find_file(base.source, file_name, base.model_kwargs)
        if path is None:
            return False
        with safe_open(path, "pt") as file:
            missing[name] = file.get_tensor(name)  # This maps the file, and reads nothing yet.
    for name, tensor in missing.items():
        tensors.append(name, tensor, dtype)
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
