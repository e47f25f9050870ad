"""From the plain values of a config or checkpoint to the callables that they name."""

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


def resolve(spec: object, what: str = "reward") -> Callable:
    """The callable that `spec` is, or names by an import path or a `class_path` dict. A class is instantiated."""
    found, given = _named(spec, what)
    found = _with_arguments(found, given, what)() if inspect.isclass(found) else found
    require(callable(found), f"A {what} is a callable, an import path or a `class_path` dict, not {spec!r}.")
    return found


def resolve_factory(spec: object, what: str) -> Callable:
    """As `resolve`, but a class stays one, with its arguments bound."""
    found, given = _named(spec, what)
    require(callable(found), f"An {what} is given as a class, a function that makes one, or an import path: {spec!r}.")
    return _with_arguments(found, given, what) if given else found


def _named(spec: object, what: str) -> tuple[Any, Mapping[str, Any]]:
    if type(spec).__module__.startswith("jsonargparse.") and hasattr(spec, "as_dict"):  # its Namespace
        spec = spec.as_dict()
    if not isinstance(spec, Mapping):
        return _import(spec, what) if isinstance(spec, str) else spec, {}
    unknown = [key for key in spec if key not in ("class_path", "init_args", "dict_kwargs")]
    require(not unknown, f"The {what} has no setting {unknown}. As a dict, it takes `class_path` and `init_args`.")
    path = spec.get("class_path")
    require(isinstance(path, str), f"The {what} {dict(spec)} needs a `class_path`.")
    found = _import(str(path), what)
    require(inspect.isclass(found), f"`class_path` {path} is no class. Give a function by its import path alone.")
    return found, spec


def _import(path: str, what: str) -> Any:
    file, _, name = path.rpartition(":")
    require(
        file.endswith(".py") or re.fullmatch(r"\w+(\.\w+)*[.:]\w+(\.\w+)*", path),
        f"The {what} {path!r} is not an import path such as `my_{what.split()[-1]}s.name` or `folder/code.py:name`."
        + " For a model, use lit_rlhf.rewards.RewardModel or ClassifierReward." * (what == "reward"),
    )
    if not path.startswith("lit_rlhf."):
        keep_importable(Path(file).resolve().parent if file.endswith(".py") else Path.cwd())
    try:
        if file.endswith(".py"):
            return getattr(import_file(Path(file), f"_reward_file_{derive_seed(str(Path(file).resolve()))}"), name)
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, FileNotFoundError, ValueError) as error:
        raise UsageError(f"Cannot import the {what} {path!r} (working folder {Path.cwd()}): {error}") from error


def _with_arguments(cls: type, spec: Mapping[str, Any], what: str) -> Callable:
    """What builds the class as LightningCLI would, with its arguments checked and converted by their annotations."""
    from jsonargparse import ArgumentError  # training from Python does without it

    from lit_rlhf._patches.verbatim import VerbatimParser

    parser = VerbatimParser(exit_on_error=False)
    parser.add_class_arguments(cls, "init_args", fail_untyped=False, instantiate=False)
    try:
        parsed = parser.instantiate(parser.parse_object({"init_args": dict(spec.get("init_args") or {})}))
    except ArgumentError as error:
        raise UsageError(f"Cannot build the {what} {cls.__name__}: {error}") from error
    return partial(cls, **vars(parsed["init_args"]) if "init_args" in parsed else {}, **spec.get("dict_kwargs") or {})
