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

_TAG = "lit_rlhf container"  # It is the first item of a tuple that stands for another container.
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (int, float, list, set, dict)}


def has_state(function: Callable) -> bool:
    """Return whether a reward has a `state_dict` and a `load_state_dict`."""
    return _owner_of_state(function) is not None


def state_of(function: Callable) -> Any:
    """Return the `state_dict` of a reward that has one, or else None. A model's weights are left out: none trains."""
    owner = _owner_of_state(function)
    if owner is None:
        return None
    state = owner.state_dict()
    if _has_default_state_dict(owner):
        weights = dict(owner.named_parameters(remove_duplicate=False))
        state = {name: value for name, value in state.items() if name not in weights}
    return _encode(state)


def load_state(function: Callable, state: object) -> None:
    """Give a reward the state that `state_of` returned."""
    owner = _owner_of_state(function)
    state = _decode(state)
    if _has_default_state_dict(owner):
        owner.load_state_dict(state, strict=False)  # The weights were left out.
    elif owner is not None:
        owner.load_state_dict(state)


def definition_of(function: Callable) -> str:
    """Return a function's name, with a digest of its source and of the plain values that it was given.

    Checkpoints store this text. It depends on the class name of a built-in reward, and on the names and order of the
    attributes that hold a text or a number. Renaming one makes older runs report a changed reward when they resume.
    """
    settings = {}
    if _owner_of_state(function) is None:  # The attributes of a stateful reward change as it runs.
        settings = settings_of(function)
    definition: Any = _without_partials(function)
    if not inspect.isroutine(definition):
        definition = type(definition)
    source = ""
    if not str(definition.__module__).startswith("lit_rlhf."):  # An upgrade of this library is not the user's change.
        with suppress(OSError, TypeError):
            source = inspect.getsource(definition)
    digest = zlib.crc32(repr((source, _plain_values(settings))).encode("utf-8", "replace"))
    return f"{definition.__qualname__} with the digest {digest:08x}"


def settings_of(function: Callable) -> dict[str, Any]:
    """Return what a function was given: the keywords of a `partial`, its closure, or its object's attributes."""
    if isinstance(function, functools.partial):
        return settings_of(function.func) | function.keywords
    owner = getattr(function, "__self__", function)
    if not inspect.isfunction(owner):
        return dict(getattr(owner, "__dict__", {}))
    try:
        return dict(inspect.getclosurevars(owner).nonlocals)
    except ValueError:  # A variable of the closure has no value yet.
        return {}


def _plain_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that are texts or numbers, without secrets."""
    return without_secrets({name: value for name, value in settings.items() if isinstance(value, str | int | float)})


def _without_partials(function: Callable) -> Callable:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _owner_of_state(function: Callable) -> Any:
    """Return the callable itself, or the object of a bound method, if it can save and load a state. Else None."""
    function = _without_partials(function)
    owner = getattr(function, "__self__", function)
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        return owner
    return None


def _has_default_state_dict(owner: object) -> bool:
    """Return whether this is a module that does not override `state_dict`."""
    return isinstance(owner, nn.Module) and type(owner).state_dict is nn.Module.state_dict


def _encode(value: Any) -> object:
    """Replace the common containers that `torch.load(weights_only=True)` refuses by tagged tuples, which it takes."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return _TAG, "array", value.dtype.str, value.shape, _encode(value.ravel().tolist())
    if isinstance(value, deque):
        return _TAG, "deque", _encode(list(value)), value.maxlen
    if isinstance(value, defaultdict):
        factory: Any = value.default_factory
        if factory in _DEFAULT_FACTORIES.values():
            return _TAG, "defaultdict", factory.__name__, _encode(dict(value))
    return _map_items(_encode, value)


def _decode(value: Any) -> object:
    """Undo `_encode`."""
    match value:
        case (str(tag), "array", dtype, shape, items) if tag == _TAG:
            return np.array(items, dtype=dtype).reshape(shape)
        case (str(tag), "deque", items, maxlen) if tag == _TAG:
            return deque(map(_decode, items), maxlen)
        case (str(tag), "defaultdict", factory, items) if tag == _TAG:
            return defaultdict(_DEFAULT_FACTORIES[factory], {key: _decode(item) for key, item in items.items()})
    return _map_items(_decode, value)


def _map_items(convert: Callable[[object], object], value: Any) -> object:
    """Return a dict, list or tuple with each item converted. Any other value is returned as it is."""
    container = type(value)
    if container in (dict, OrderedDict):
        return container((key, convert(item)) for key, item in value.items())
    if container in (list, tuple):
        return container(map(convert, value))
    return value
