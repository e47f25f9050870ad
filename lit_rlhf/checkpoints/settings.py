"""Turns a module's arguments into values that a checkpoint can store, and lists how they differ between two runs."""

import dataclasses
import inspect
import os
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from lit_rlhf.checkpoints.format import saved_defaults
from lit_rlhf.checkpoints.import_paths import public_path, with_public_paths
from lit_rlhf.core.defaults import DEFAULT_BETA, GRPO_KL_COEF
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.redaction import SECRET, settings_with, without_secrets

# This text, followed by the name of a type, takes the place of an object that cannot be stored.
UNSTORED = "<not stored> "
_STORED_DATACLASSES = ("Sampling", "SamplingChanges", "LoRA", "Vision")


def storable(settings: object) -> Any:
    """Return settings as they are stored: as plain values, with public import paths, and without their secrets."""
    return without_secrets(with_public_paths(plain(settings)))


def plain(value: object) -> Any:
    """Return a value in a form that `torch.load(weights_only=True)` accepts.

    A function or a class becomes its import path. Any other object, and a function that has no such path, becomes an
    `UNSTORED` marker.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, set):
        return [plain(item) for item in sorted(value)]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    for scalar_type in (float, int, str):  # NumPy's scalars and some enums are subclasses of these.
        if isinstance(value, scalar_type):
            return scalar_type(value)
    if type(value).__name__ in _STORED_DATACLASSES and dataclasses.is_dataclass(value):
        return plain(vars(value))
    return _import_path(value) or UNSTORED + type(value).__name__


def _import_path(value: object) -> str | None:
    """Return the path that imports this very function or class, or None if there is no such path."""
    if not (inspect.isfunction(value) or inspect.isclass(value)) or value.__module__ == "__main__":
        return None
    path = public_path(f"{value.__module__}.{value.__qualname__}")
    try:
        imported = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError):
        return None
    return path if imported is value else None


def require_stored(saved: Mapping[str, Any], class_name: str) -> None:
    """Refuse saved arguments that lack an object or a secret, and say which arguments to pass again."""
    for marker in (UNSTORED, SECRET):
        places = list(settings_with(marker, saved))
        if not places:
            continue
        arguments = list(dict.fromkeys(place.partition(".")[0] for place in places))
        if marker == SECRET:
            missing = f"the secrets in {_quoted(places)}"
        else:
            missing = f"the Python objects given as {_quoted(arguments)}"
        keywords = ", ".join(f"{name}=..." for name in arguments)
        raise UsageError(
            f"A checkpoint cannot store {missing}. Pass them again: "
            f"{class_name}.load_from_checkpoint(path, {keywords})."
        )


def _quoted(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def changed_settings(checkpoint: Mapping[str, Any], module: Any) -> list[str]:
    """Return how a module's settings differ from a checkpoint's. Spelling out a default of the run is no change."""
    defaults = saved_defaults(checkpoint)
    saved = _with_defaults(storable(checkpoint.get("hyper_parameters", {})), defaults, module.default_lr)
    current = _with_defaults(storable(module.hparams), defaults, module.default_lr)
    return differences(saved, current)


def _with_defaults(settings: Mapping[str, Any], defaults: Mapping[str, Any], default_lr: float) -> dict[str, Any]:
    """Return the settings with each None replaced, if it stands for one fixed number in the checkpoint's run."""
    fixed_defaults = {"max_new_tokens": defaults["max_new_tokens"]}
    if defaults["adapter_lr_factor"] == 1:
        fixed_defaults["lr"] = default_lr
    if defaults["simpo_beta"] == DEFAULT_BETA:
        fixed_defaults["beta"] = DEFAULT_BETA
    if defaults["rule_based_kl_coef"] == GRPO_KL_COEF:
        fixed_defaults["kl_coef"] = GRPO_KL_COEF
    filled = {}
    for key, value in settings.items():
        if value is None:
            value = fixed_defaults.get(key)
        elif key.endswith("sampling") and isinstance(value, Mapping):
            value = _with_defaults(value, defaults, default_lr)
        filled[key] = value
    return filled


def differences(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return a text such as `sampling.top_k 0 -> 5` for each setting that both have, with different values."""
    changes = []
    for key, now in current.items():
        if key not in saved or key.startswith("_"):
            continue
        before = saved[key]
        if _are_lists_of_settings(before, now):
            before = {str(index): item for index, item in enumerate(before)}
            now = {str(index): item for index, item in enumerate(now)}
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            changes += differences(before, now, f"{prefix}{key}.")
        elif before != now:
            changes.append(f"{prefix}{key} {before!r} -> {now!r}")
    return changes


def _are_lists_of_settings(before: object, now: object) -> bool:
    """Return whether two values are lists that are best compared item by item, as lists of rewards are."""
    if not isinstance(before, list) or not isinstance(now, list):
        return False
    return len(before) == len(now) and any(isinstance(item, Mapping) for item in now)
