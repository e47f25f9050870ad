"""A checkpoint is only data. Code that it names runs only if that code is ours, or the caller allows it."""

import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml

from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.core.errors import require

_IMPORT_PATH = re.compile(r"(\w+)[.:][\w.:]*")
_PUBLIC_PACKAGES = ("lit_rlhf", "lit_rlhf.rewards", "lit_rlhf.environments", "lit_rlhf.tasks")
# These options of `from_pretrained` and of a model's config run code, or fetch some.
_CODE_OPTIONS = ("weights_only", "allow_all_kernels", "kernel_config", "custom_generate", "megatron_config")
_CALLED_ONLY_IN_A_RUN = ("reward", "optimizer", "lr_scheduler")
_ALWAYS_CODE = ("class_path", "optimizer", "lr_scheduler", "api_key_env")
_NO_IMPORT_PATHS = (  # their texts name models, layers and columns
    *("policy", "reference", "critic", "teacher", "tokenizer", "model_kwargs", "lora", "vision"),
    *("sampling", "val_sampling", "labels", "template"),
)


def drop_remote_code(checkpoint: dict[str, Any]) -> None:
    """Take from a checkpoint whatever would let transformers or peft run code as they load its models."""
    saved = own_part(checkpoint)
    checkpoint["hyper_parameters"] = _without_remote_code(checkpoint.get("hyper_parameters", {}))
    recipe = saved["state"]["policy"] = _without_remote_code(saved["state"]["policy"])
    for name in ("config", "generation_config"):
        if recipe[name]:
            recipe[name] = json.dumps(_without_remote_code(json.loads(recipe[name])))
    saved["tokenizer"] = {name: data for name, data in saved["tokenizer"].items() if not name.endswith(".py")}


def _without_remote_code(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_remote_code(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for name, item in value.items():
        names_a_hub_kernel = "implementation" in str(name) and "/" in str(item)
        if name == "trust_remote_code":
            kept[name] = False
        elif name not in _CODE_OPTIONS and not names_a_hub_kernel:
            kept[name] = _without_remote_code(item)
    return kept


def require_allowed(settings: Mapping[str, Any], allow: Collection[str], class_name: str) -> None:
    """Refuse saved arguments that would import or build anything but our own classes and those in `allow`."""
    for setting, value in settings.items():
        if setting in ("_instantiator", "_class_path"):  # Lightning checks these
            continue
        for name in _named_code(value, setting, takes_paths=setting not in _NO_IMPORT_PATHS):
            is_allowed = any(name == each or name.startswith((f"{each}.", f"{each}:")) for each in allow)
            is_own_function = setting in _CALLED_ONLY_IN_A_RUN and _is_imported_function_of_the_caller(name)
            require(
                is_allowed or is_own_function or _is_safe(name),
                f"The checkpoint's `{setting}` names {name!r}, and a file does not decide which code runs or which "
                f"key is read. If you trust it, call {class_name}.load_from_checkpoint(path, allow=[{name!r}]). Or "
                f"pass your own `{setting}`.",
            )


def _named_code(value: object, key: object, *, takes_paths: bool) -> Iterator[str]:
    """Yield each text that could be imported, and the environment variable whose key a judge would send."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _named_code(item, name, takes_paths=takes_paths)
    elif isinstance(value, list):
        for item in value:
            yield from _named_code(item, key, takes_paths=takes_paths)
    elif isinstance(value, str):
        text = value.strip()
        if key in _ALWAYS_CODE or (takes_paths and (".py:" in text or _can_be_imported(text))):
            yield text
            return
        with suppress(yaml.YAMLError, ValueError):  # jsonargparse reads a text as YAML where it expects a class
            parsed = yaml.safe_load(text)
            if parsed != text:
                yield from _named_code(parsed, key, takes_paths=takes_paths)


def _can_be_imported(text: str) -> bool:
    path = _IMPORT_PATH.fullmatch(text)
    if path is None:
        return False
    package = path[1]
    is_in_working_folder = Path(f"{package}.py").exists() or Path(package).is_dir()
    return is_in_working_folder or package in sys.modules or importlib.util.find_spec(package) is not None


def _is_imported_function_of_the_caller(path: str) -> bool:
    """Naming such a function imports and builds nothing. The functions of Python and of libraries do not count."""
    module, _, name = path.replace(":", ".").rpartition(".")
    function = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not inspect.isfunction(function) or function.__module__.partition(".")[0] == "lit_rlhf":
        return False
    file = function.__code__.co_filename
    is_installed = "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return not is_installed


def _is_safe(path: str) -> bool:
    if path.endswith("VLLMSampler") and os.environ.get("VLLM_API_KEY"):  # the file would choose who gets that key
        return False
    return path.replace(":", ".") in _safe_names()


@cache
def _safe_names() -> frozenset[str]:
    """Return the import paths of our public classes and functions, and of torch's optimizers and schedules."""
    public = {
        f"{package}.{name}": getattr(module, name)
        for package, module in zip(_PUBLIC_PACKAGES, map(importlib.import_module, _PUBLIC_PACKAGES), strict=True)
        for name in module.__all__
        if name != "new_model"  # it writes files
    }
    for module in (torch.optim, torch.optim.lr_scheduler):
        for name, member in vars(module).items():
            if inspect.isclass(member) and member.__module__.startswith("torch.optim"):
                public[f"{module.__name__}.{name}"] = member
    return frozenset([*public, *(f"{each.__module__}.{each.__name__}" for each in public.values())])
