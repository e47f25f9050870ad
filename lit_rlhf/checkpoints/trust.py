"""Treats a checkpoint as data. Code that it names runs only if that code is ours, or if the caller allows it."""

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

from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.checkpoints.import_paths import public_path
from lit_rlhf.core.errors import UsageError
from lit_rlhf.environments.command import AgentCommand

_IMPORT_PATH = re.compile(r"(\w+)[.:][\w.:]*")
# A checkpoint may name what these modules export.
_SAFE_MODULES = ("lit_rlhf", "lit_rlhf.rewards", "lit_rlhf.environments", "lit_rlhf.tasks")
# The shipped agent is named by its path, because importing it needs LangGraph.
_SAFE_AGENTS = ("lit_rlhf.tasks.note_taker.answer_from_note",)
# These options of `from_pretrained` and of a model's config run code, or fetch some.
_CODE_OPTIONS = ("weights_only", "allow_all_kernels", "kernel_config", "custom_generate", "megatron_config")
# Loading a module does not call the functions that these settings name. Only a run does.
_CALLED_ONLY_IN_A_RUN = ("reward", "optimizer", "lr_scheduler")
# A string under one of these keys always names code, a secret or files for a sandbox, whatever it looks like.
_KEYS_THAT_NAME_CODE = ("class_path", "optimizer", "lr_scheduler", "api_key_env", "read_only")
# The strings in these settings name models, layers and columns, even if they look like import paths.
_SETTINGS_WITHOUT_IMPORT_PATHS = (
    "policy",
    "reference",
    "critic",
    "teacher",
    "tokenizer",
    "model_kwargs",
    "lora",
    "vision",
    "sampling",
    "val_sampling",
    "labels",
    "template",
)


def drop_remote_code(checkpoint: dict[str, Any]) -> None:
    """Remove from a checkpoint whatever would let transformers or peft run code as they load its models."""
    saved = lit_rlhf_part(checkpoint)
    checkpoint["hyper_parameters"] = without_remote_code(checkpoint.get("hyper_parameters", {}))
    recipe = without_remote_code(saved["state"]["policy"])
    for name in ("config", "generation_config"):
        if recipe[name]:
            recipe[name] = json.dumps(without_remote_code(json.loads(recipe[name])))
    saved["state"]["policy"] = recipe
    saved["tokenizer"] = {name: data for name, data in saved["tokenizer"].items() if not name.endswith(".py")}


def without_remote_code(value: Any) -> Any:
    """Return a copy of nested settings with `trust_remote_code` turned off, and without other options that run code."""
    if isinstance(value, list):
        return [without_remote_code(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for name, item in value.items():
        names_a_hub_kernel = "implementation" in str(name) and "/" in str(item)
        if name == "trust_remote_code":
            kept[name] = False
        elif name not in _CODE_OPTIONS and not names_a_hub_kernel:
            kept[name] = without_remote_code(item)
    return kept


def require_allowed(settings: Mapping[str, Any], allow: Collection[str], class_name: str) -> None:
    """Refuse saved arguments that would import or build anything but our own classes and those in `allow`."""
    for setting, name in refused_code(settings, allow):
        raise UsageError(
            f"The checkpoint's `{setting}` names {name!r}, and a file does not decide which code runs or which "
            f"key or file is read. If you trust it, call "
            f"{class_name}.load_from_checkpoint(path, allow=[{name!r}]). Or pass your own `{setting}`."
        )


def refused_code(settings: Mapping[str, Any], allow: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each saved argument that names code which is neither ours nor in `allow`, with that code's name."""
    for setting, value in settings.items():
        if setting in ("_instantiator", "_class_path"):  # Lightning checks these.
            continue
        takes_paths = setting not in _SETTINGS_WITHOUT_IMPORT_PATHS
        for name in _named_code(value, setting, takes_paths=takes_paths):
            is_callers_function = setting in _CALLED_ONLY_IN_A_RUN and _is_imported_function_of_the_caller(name)
            if not (_is_allowed(name, allow) or is_callers_function or _is_safe(name)):
                yield setting, name


def _named_code(value: object, key: object, *, takes_paths: bool) -> Iterator[str]:
    """Yield each string in a setting that could be imported, and each environment variable that a judge would send.

    Args:
        value: The setting, or a part of it.
        key: The key under which `value` stands.
        takes_paths: Whether the setting may hold bare import paths.
    """
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _named_code(item, name, takes_paths=takes_paths)
    elif isinstance(value, list):
        for item in value:
            yield from _named_code(item, key, takes_paths=takes_paths)
    elif isinstance(value, str):
        text = value.strip()
        if key in _KEYS_THAT_NAME_CODE or (takes_paths and _can_be_imported(text)):
            yield text
            return
        with suppress(yaml.YAMLError, ValueError):  # jsonargparse reads a string as YAML where it expects a class.
            parsed = yaml.safe_load(text)
            if parsed != text:
                yield from _named_code(parsed, key, takes_paths=takes_paths)


def _can_be_imported(text: str) -> bool:
    """Return whether a string names something in a Python file or in a package that exists. Nothing is imported."""
    if ".py:" in text:
        return True
    match = _IMPORT_PATH.fullmatch(text)
    if match is None:
        return False
    package = match[1]
    is_in_working_folder = Path(f"{package}.py").exists() or Path(package).is_dir()
    return is_in_working_folder or package in sys.modules or importlib.util.find_spec(package) is not None


def _is_allowed(path: str, allow: Collection[str]) -> bool:
    """Return whether the caller allows a path, or a package or file that holds it."""
    for allowed in allow:
        if public_path(path) == public_path(allowed) or path.startswith((f"{allowed}.", f"{allowed}:")):
            return True
    return False


def _is_imported_function_of_the_caller(path: str) -> bool:
    """Return whether a path names a function in the caller's own code, in a module that is imported already.

    Naming such a function imports and builds nothing. The functions of Python and of libraries do not count.
    """
    module, _, name = path.replace(":", ".").rpartition(".")
    if module not in sys.modules:
        return False
    function = vars(sys.modules[module]).get(name)
    if not inspect.isfunction(function) or function.__module__.partition(".")[0] == "lit_rlhf":
        return False
    file = function.__code__.co_filename
    is_installed = "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return not is_installed


def _is_safe(path: str) -> bool:
    """Return whether any checkpoint may name this path."""
    if path.endswith("VLLMSampler") and os.environ.get("VLLM_API_KEY"):  # The file would choose who gets that key.
        return False
    return path.replace(":", ".") in _safe_paths()


@cache
def _safe_paths() -> frozenset[str]:
    """Return the import paths of our public classes and functions, and of torch's optimizers and schedules."""
    safe = {}
    for module_name in _SAFE_MODULES:
        module = importlib.import_module(module_name)
        for name in module.__all__:
            member = getattr(module, name)
            runs_a_program = inspect.isclass(member) and issubclass(member, AgentCommand)
            if name not in ("new_model", "rewind") and not runs_a_program:  # Those two write files.
                safe[f"{module_name}.{name}"] = member
    for module in (torch.optim, torch.optim.lr_scheduler):
        for name, member in vars(module).items():
            if inspect.isclass(member) and member.__module__.startswith("torch.optim"):
                safe[f"{module.__name__}.{name}"] = member
    defining_paths = [f"{member.__module__}.{member.__name__}" for member in safe.values()]
    return frozenset([*safe, *defining_paths, *_SAFE_AGENTS])
