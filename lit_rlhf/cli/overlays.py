"""Lets a data set and a single `{path: ...}` source replace each other whole.

jsonargparse would hand the earlier one's settings, such as `split` and `template`, to the later one.
"""

from inspect import signature
from pkgutil import resolve_name
from typing import Any

import yaml
from jsonargparse import Namespace

from lit_rlhf.formats.sources import Source


def forget_replaced_data(config: Namespace, overlay: str) -> None:
    """`overlay` is the YAML that is about to be applied to `config`. The parser reports any fault in it."""
    try:
        data = yaml.safe_load(overlay)["data"]
        given = dict(data.get("init_args", data))
    except (yaml.YAMLError, LookupError, TypeError, ValueError, AttributeError):
        return
    for name, value in given.items():
        earlier = config.get(f"data.init_args.{name}")
        if isinstance(value, dict) and isinstance(earlier, Namespace) and _is_of_another_kind(value, earlier):
            config.pop(f"data.init_args.{name}")


def _is_of_another_kind(value: dict[str, Any], earlier: Namespace) -> bool:
    kind = resolve_name(earlier["class_path"]) if "class_path" in earlier else Source
    if kind is Source:
        return not str(value.get("class_path", "Source")).endswith("Source")
    return "path" in value and "path" not in signature(kind).parameters
