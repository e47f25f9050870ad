"""What a checkpoint keeps of a reward: the state that it has built up, and enough to tell whether it has changed."""

import functools
import inspect
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import nn

from lit_rlhf.core.redaction import without_secrets

_TAG = "lit_rlhf container"
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def _owner_of_state(function: Callable) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return owner if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict") else None


def _is_plain_module(owner: object) -> bool:
    return isinstance(owner, nn.Module) and type(owner).state_dict is nn.Module.state_dict


def state_of(function: Callable) -> Any:
    """Return the `state_dict` of a reward that has one, or else None. A model's weights are left out: none trains."""
    owner = _owner_of_state(function)
    if owner is None:
        return None
    state = owner.state_dict()
    if _is_plain_module(owner):
        weights = dict(owner.named_parameters(remove_duplicate=False))
        state = {name: value for name, value in state.items() if name not in weights}
    return _stored(state)


def load_state(function: Callable, state: object) -> None:
    owner = _owner_of_state(function)
    state = _restored(state)
    if _is_plain_module(owner):
        owner.load_state_dict(state, strict=False)
    elif owner is not None:
        owner.load_state_dict(state)


def _stored(value: object) -> object:
    """Spell the common containers that `weights_only` loading refuses as tuples that it takes."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return _TAG, "array", value.dtype.str, value.shape, _stored(value.ravel().tolist())
    if isinstance(value, deque):
        return _TAG, "deque", _stored(list(value)), value.maxlen
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return _TAG, "defaultdict", value.default_factory.__name__, _stored(dict(value))  # type: ignore[union-attr]
    return _map_items(_stored, value)


def _restored(value: Any) -> object:
    match value:
        case (str(tag), "array", dtype, shape, items) if tag == _TAG:
            return np.array(items, dtype=dtype).reshape(shape)
        case (str(tag), "deque", items, maxlen) if tag == _TAG:
            return deque(map(_restored, items), maxlen)
        case (str(tag), "defaultdict", factory, items) if tag == _TAG:
            return defaultdict(_FACTORIES[factory], {key: _restored(item) for key, item in items.items()})
    return _map_items(_restored, value)


def _map_items(convert: Callable[[object], object], value: Any) -> object:
    if type(value) in (dict, OrderedDict):
        return type(value)((key, convert(item)) for key, item in value.items())
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value


def settings_of(function: Callable) -> dict[str, Any]:
    """Return what a function was given: the keywords of a `partial`, its closure, or its object's attributes."""
    if isinstance(function, functools.partial):
        return settings_of(function.func) | function.keywords
    owner = getattr(function, "__self__", function)
    if not inspect.isfunction(owner):
        return dict(getattr(owner, "__dict__", {}))
    with suppress(ValueError):  # a cell is still empty
        return dict(inspect.getclosurevars(owner).nonlocals)
    return {}


def definition_of(function: Callable) -> str:
    """Return a function's name, with a digest of its source and of the plain values that it was given."""
    given = settings_of(function) if _owner_of_state(function) is None else {}  # or they would differ by its state
    while isinstance(function, functools.partial):
        function = function.func
    definition: Any = function if inspect.isroutine(function) else type(function)
    source = ""
    if not str(definition.__module__).startswith("lit_rlhf."):  # an upgrade is no change of the user's
        with suppress(OSError, TypeError):
            source = inspect.getsource(definition)
    digest = zlib.crc32(repr((source, _plain_values(given))).encode("utf-8", "replace"))
    return f"{definition.__qualname__} with the digest {digest:08x}"


def _plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return without_secrets({name: each for name, each in values.items() if isinstance(each, str | int | float)})
