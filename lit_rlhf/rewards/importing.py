"""Turns the plain values of a config or a checkpoint into the callables that they name.

In every function here, `what` is the word that error messages use for the callable, such as "reward" or "tool".
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from lit_rlhf._patches.imports import import_file, keep_importable
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.seeds import derive_seed

# jsonargparse tries these in order, and garbles a string or list that it serialises as a `Callable`. It cannot import
# from the working folder, so such a class comes through as a plain dict.
CallableSpec: TypeAlias = str | Callable | dict[str, Any]

_IMPORT_PATH = re.compile(r"\w+(\.\w+)*[.:]\w+(\.\w+)*")
_CLASS_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs")


def resolve(spec: object, what: str = "reward") -> Callable:
    """Return the callable that `spec` is, or names by an import path or a `class_path` dict.

    A class is instantiated.
    """
    target, class_spec = _find_target(spec, what)
    if inspect.isclass(target):
        build = _bind_arguments(target, class_spec, what)
        target = build()
    require(callable(target), f"A {what} is a callable, an import path or a `class_path` dict, not {spec!r}.")
    return target


def resolve_factory(spec: object, what: str) -> Callable:
    """Return the callable that `spec` names, as `resolve` does. A class only has its arguments bound."""
    target, class_spec = _find_target(spec, what)
    require(callable(target), f"An {what} is given as a class, a function that makes one, or an import path: {spec!r}.")
    if class_spec:
        return _bind_arguments(target, class_spec, what)
    return target


def _find_target(spec: object, what: str) -> tuple[Any, Mapping[str, Any]]:
    """Return the object that `spec` names, and its `class_path` dict. That is empty if `spec` is no dict."""
    if type(spec).__module__.startswith("jsonargparse.") and hasattr(spec, "as_dict"):  # It is a Namespace.
        spec = spec.as_dict()
    if isinstance(spec, str):
        return _import(spec, what), {}
    if not isinstance(spec, Mapping):
        return spec, {}

    unknown = [key for key in spec if key not in _CLASS_SPEC_KEYS]
    require(not unknown, f"The {what} has no setting {unknown}. As a dict, it takes `class_path` and `init_args`.")
    path = spec.get("class_path")
    require(isinstance(path, str), f"The {what} {dict(spec)} needs a `class_path`.")
    target = _import(str(path), what)
    require(inspect.isclass(target), f"`class_path` {path} is no class. Give a function by its import path alone.")
    return target, spec


def _import(path: str, what: str) -> Any:
    """Import `module.name` or `folder/code.py:name`. A module may be in the working folder."""
    file, _, name = path.rpartition(":")
    is_file = file.endswith(".py")
    if not is_file and not _IMPORT_PATH.fullmatch(path):
        example = f"my_{what.split()[-1]}s.name"
        message = f"The {what} {path!r} is not an import path such as `{example}` or `folder/code.py:name`."
        if what == "reward":
            message += " For a model, use lit_rlhf.rewards.RewardModel or ClassifierReward."
        raise UsageError(message)

    if not path.startswith("lit_rlhf."):
        folder = Path(file).resolve().parent if is_file else Path.cwd()
        keep_importable(folder)
    try:
        if is_file:
            module_name = f"_reward_file_{derive_seed(str(Path(file).resolve()))}"
            return getattr(import_file(Path(file), module_name), name)
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, FileNotFoundError, ValueError) as error:
        raise UsageError(f"Cannot import the {what} {path!r} (working folder {Path.cwd()}): {error}") from error


def _bind_arguments(cls: type, class_spec: Mapping[str, Any], what: str) -> Callable:
    """Return a function that builds the class. As in LightningCLI, the annotations check and convert its arguments."""
    # These imports are late, because training from Python does not otherwise need jsonargparse.
    from jsonargparse import ArgumentError

    from lit_rlhf._patches.verbatim import VerbatimParser

    parser = VerbatimParser(exit_on_error=False)
    parser.add_class_arguments(cls, "init_args", fail_untyped=False, instantiate=False)
    try:
        config = parser.parse_object({"init_args": dict(class_spec.get("init_args") or {})})
        parsed = parser.instantiate(config)
    except ArgumentError as error:
        raise UsageError(f"Cannot build the {what} {cls.__name__}: {error}") from error
    init_args = {}
    if "init_args" in parsed:
        init_args = vars(parsed["init_args"])
    dict_kwargs = class_spec.get("dict_kwargs") or {}
    return partial(cls, **init_args, **dict_kwargs)
