"""An export's config.json, as its base's own with the changes of the run.

transformers rewrites a config as it loads it. An older version, or another program, may misread the result.
"""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from lit_rlhf.models.loading import find_file
from lit_rlhf.models.lora import Base

_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_COMPARED = (*_DTYPE_KEYS, "transformers_version", "_name_or_path")
_EXTRA_LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")  # of multi-token prediction

Config = dict[str, Any]


def read_json(path: Path | None) -> Config:
    return json.loads(path.read_text("utf-8")) if path and path.exists() else {}


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def parse_config(text: str) -> Config:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`, as in Mamba's configs."""
    return json.loads(text, object_hook=lambda entry: float(entry["__float__"]) if "__float__" in entry else entry)


def base_config(base: Base | None) -> Config:
    """Return the base's config.json as it is written. It is empty if the base has moved."""
    return read_json(find_file(base.source, "config.json", base.model_kwargs)) if base else {}


def restore_config(folder: Path, kind: type[PreTrainedConfig], original: Config) -> None:
    """Rewrite the folder's config from the `original`, provided that transformers reads the same model from it."""
    path = folder / "config.json"
    saved = read_json(path)
    if original.get("model_type") != saved.get("model_type"):
        return

    def as_loaded(config: Config) -> Config:
        return json.loads(kind.from_dict(parse_config(json.dumps(config))).to_json_string(use_diff=False))

    trained = as_loaded(saved)
    restored = _with_changes(original, as_loaded(original), trained)
    if _comparable(as_loaded(restored)) == _comparable(trained):
        restored.setdefault("torch_dtype" if "torch_dtype" in original else "dtype", None)
        write_json(path, _with_dtype(restored, saved["dtype"]))


def _with_changes(written: Config, before: Config, after: Config) -> Config:
    """Return what is `written`, with the settings in which the loaded configs `before` and `after` differ."""
    changed = dict(written)
    for key in [key for key in before | after if key not in _NOT_COMPARED]:
        if _comparable(before.get(key)) == _comparable(after.get(key)):
            continue
        if key not in after:
            changed.pop(key, None)
        elif key.endswith("_config") and all(isinstance(each.get(key), dict) for each in (written, before, after)):
            changed[key] = _with_changes(written[key], before[key], after[key])
        elif key == "rope_parameters" and key not in written and "rope_theta" in after[key]:  # transformers 4's form
            scaling = dict(after[key])
            changed["rope_theta"] = scaling.pop("rope_theta")
            changed["rope_scaling"] = None if scaling.get("rope_type") == "default" else scaling
        else:
            changed[key] = after[key]
    return changed


def _comparable(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _comparable(each) for key, each in value.items() if key not in _NOT_COMPARED}


def _with_dtype(value: Any, dtype: str) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: dtype if key in _DTYPE_KEYS else _with_dtype(each, dtype) for key, each in value.items()}


def declares_extra_layers(config: Config) -> bool:
    return any(part.get(key) for part in _text_parts(config) for key in _EXTRA_LAYER_COUNTS)


def undeclare_extra_layers(folder: Path) -> None:
    """Take multi-token prediction out of the config of a folder that lacks its weights, or llama.cpp would fail."""
    config = read_json(folder / "config.json")
    if declares_extra_layers(config):
        for part in _text_parts(config):
            part.update({key: 0 for key in _EXTRA_LAYER_COUNTS if key in part})
        write_json(folder / "config.json", config)


def _text_parts(config: Config) -> list[Config]:
    return [config, config.get("text_config") or {}]
