"""Keeps stored import paths working when our internal modules move.

A checkpoint or a saved config may name one of our classes or functions by the module that defined it at the time, as
in `lit_rlhf.data.sources.Source`. One rule covers every move: a path under `lit_rlhf.` that ends in a public name
stands for that name's public path, here `lit_rlhf.Source`. We apply the rule when we read, and also when we store.
"""

import importlib
import re
from functools import cache
from typing import Any

import yaml

# The modules whose `__all__` users may rely on. A name that two of them export gets the path of the first.
PUBLIC_MODULES = (
    "lit_rlhf",
    "lit_rlhf.callbacks",
    "lit_rlhf.data.examples",
    "lit_rlhf.environments",
    "lit_rlhf.functional",
    "lit_rlhf.rewards",
    "lit_rlhf.strategies",
    "lit_rlhf.tasks",
)
_OUR_IMPORT_PATH = re.compile(r"(?P<module>lit_rlhf(\.\w+)+)[.:](?P<name>\w+)")


def public_path(text: str) -> str:
    """Return the public path for which an internal import path stands. Any other text is returned as it is.

    The module that the text names is never imported, so it need not exist any more.
    """
    match = _OUR_IMPORT_PATH.fullmatch(text)
    if match is None or match["module"] in PUBLIC_MODULES:
        return text
    return _public_paths_by_name().get(match["name"], text)


def with_public_paths(settings: object) -> Any:
    """Return a copy of nested dicts and lists in which each string has been through `public_path`."""
    if isinstance(settings, str):
        return public_path(settings)
    if isinstance(settings, list):
        return [with_public_paths(item) for item in settings]
    if isinstance(settings, dict):
        return {key: with_public_paths(value) for key, value in settings.items()}
    return settings


def yaml_with_public_paths(text: str) -> str:
    """Return a YAML text in which each string has been through `public_path`. All other characters stay the same."""
    try:
        scalars = [token for token in yaml.scan(text, yaml.SafeLoader) if isinstance(token, yaml.ScalarToken)]
    except yaml.YAMLError:  # Whoever parses the text reports this.
        return text
    for scalar in reversed(scalars):  # Going backwards keeps the positions of the remaining ones valid.
        path = public_path(scalar.value)
        if path != scalar.value:
            start = scalar.start_mark.index
            end = scalar.end_mark.index
            text = text[:start] + text[start:end].replace(scalar.value, path) + text[end:]
    return text


@cache
def _public_paths_by_name() -> dict[str, str]:
    paths: dict[str, str] = {}
    for module in PUBLIC_MODULES:
        for name in importlib.import_module(module).__all__:
            paths.setdefault(name, f"{module}.{name}")
    return paths
