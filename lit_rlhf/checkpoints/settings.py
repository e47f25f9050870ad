"""A module's arguments as plain values, and how they differ between two runs."""

import dataclasses
import inspect
import os
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from lit_rlhf.checkpoints.format import saved_defaults
from lit_rlhf.core.defaults import DEFAULT_BETA
from lit_rlhf.core.errors import require
from lit_rlhf.core.redaction import SECRET, settings_with, without_secrets

UNSTORED = "<not stored> "  # followed by the object's type


def plain(value: object) -> Any:
    """What `torch.load(weights_only=True)` accepts. A function becomes its import path, if it has one."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    for kind in (float, int, str):  # NumPy's scalars, and enums
        if isinstance(value, kind):
            return kind(value)
    if type(value).__name__ in ("Sampling", "SamplingChanges", "LoRA", "Vision") and dataclasses.is_dataclass(value):
        return plain(vars(value))
    return _import_path(value) or UNSTORED + type(value).__name__


def _import_path(value: object) -> str | None:
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value.__module__ == "__main__":
        return None
    path = f"{value.__module__}.{value.__qualname__}"
    try:
        return path if pkgutil.resolve_name(path) is value else None
    except (ImportError, AttributeError, ValueError):
        return None


def storable(settings: object) -> Any:
    """Return settings as plain values, without their secrets."""
    return without_secrets(plain(settings))


def require_stored(saved: Mapping[str, Any], class_name: str) -> None:
    for mark, kind in ((UNSTORED, "the Python objects given as"), (SECRET, "the secrets in")):
        places = list(settings_with(mark, saved))
        names = dict.fromkeys(place.partition(".")[0] for place in places)
        listed = ", ".join(f"`{each}`" for each in (places if mark == SECRET else names))
        require(
            not places,
            f"A checkpoint cannot store {kind} {listed}. Pass them again: "
            f"{class_name}.load_from_checkpoint(path, {', '.join(f'{name}=...' for name in names)}).",
        )


def changed_settings(checkpoint: Mapping[str, Any], module: Any) -> list[str]:
    """Return how a module's settings differ from a checkpoint's. A default of its run equals that value spelt out."""
    defaults = saved_defaults(checkpoint)
    then = _with_defaults(storable(checkpoint.get("hyper_parameters", {})), defaults, module.default_lr)
    now = _with_defaults(storable(module.hparams), defaults, module.default_lr)
    return differences(then, now)


def _with_defaults(settings: Mapping[str, Any], defaults: Mapping[str, Any], default_lr: float) -> dict[str, Any]:
    """Replace each None that stands for one fixed number in the checkpoint's run."""
    fixed = {"max_new_tokens": defaults["max_new_tokens"]}
    if defaults["adapter_lr_factor"] == 1:
        fixed["lr"] = default_lr
    if defaults["simpo_beta"] == DEFAULT_BETA:
        fixed["beta"] = DEFAULT_BETA
    filled = {}
    for key, value in settings.items():
        if key.endswith("sampling") and isinstance(value, Mapping):
            value = _with_defaults(value, defaults, default_lr)
        filled[key] = fixed.get(key) if value is None else value
    return filled


def differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    found = []
    for key in [key for key in current if key in saved and not key.startswith("_")]:
        before, now = saved[key], current[key]
        if _are_lists_of_settings(before, now):
            before = {str(place): item for place, item in enumerate(before)}
            now = {str(place): item for place, item in enumerate(now)}
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            found += differences(before, now, f"{prefix}{key}.")
        elif before != now:
            found.append(f"{prefix}{key} {before!r} -> {now!r}")
    return found


def _are_lists_of_settings(before: object, now: object) -> bool:
    if not isinstance(before, list) or not isinstance(now, list):
        return False
    return len(before) == len(now) and any(isinstance(item, Mapping) for item in now)
