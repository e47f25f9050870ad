"""The errors that name a user's mistake, and checks that raise them. The command prints them without a traceback."""

import importlib
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

_ADVICE_PREFIX = "Memory ran out"
_OUT_OF_MEMORY_PHRASES = ("out of memory", "can't allocate memory", "not enough memory")

Settings = TypeVar("Settings")


class UsageError(ValueError):
    """A setting, file or checkpoint cannot be used. The message names the cause and what to do."""


class SamplerError(UsageError):
    """The sampler's servers are gone, or cannot be used. Every rank raises it, so the run can still be saved."""


def require(condition: object, message: str) -> None:
    """Raise a `UsageError` with this message unless the condition holds."""
    if not condition:
        raise UsageError(message)


def require_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of the choices."""
    if value not in choices:
        raise UsageError(f"`{setting}` is {value!r}; choose one of {', '.join(choices)}.")


def require_count(setting: str, value: object, minimum: int = 1) -> None:
    """Refuse anything but an integer of at least `minimum`."""
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise UsageError(f"`{setting}` must be a whole number of at least {minimum}, not {value!r}.")


def require_number(setting: str, value: object, *, positive: bool = False, at_most: float = math.inf) -> None:
    """Refuse anything but a finite number from 0 to `at_most`. With `positive`, refuse 0 too."""
    is_in_range = isinstance(value, int | float) and 0 <= value <= at_most and value != math.inf
    if is_in_range and not (positive and value == 0):
        return
    bounds = "above 0" if positive else "of at least 0"
    if at_most != math.inf:
        bounds += f" and at most {at_most:g}"
    raise UsageError(f"`{setting}` must be a number {bounds}, not {value!r}.")


def as_settings(setting: str, value: object, settings_class: type[Settings]) -> Settings:
    """Return an instance of a dataclass of settings, given either the instance or a dict of its fields."""
    if isinstance(value, settings_class):
        return value
    if not isinstance(value, Mapping):
        raise UsageError(f"`{setting}` takes a `{settings_class.__name__}` or a dict of its fields, not {value!r}.")
    try:
        return settings_class(**value)
    except TypeError as error:
        raise UsageError(f"`{setting}`: {error}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether this error says that a GPU or the host has run out of memory."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if not isinstance(error, RuntimeError):
        return False
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)


def advise_on_memory(error: BaseException, advice: str) -> None:
    """Add the setting to change to an out-of-memory error, unless code nearer to its cause already has."""
    if is_out_of_memory(error) and _ADVICE_PREFIX not in str(error):
        error.args = (f"{error}\n{_ADVICE_PREFIX} {advice}",)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    """Add this advice to any out-of-memory error that the block raises."""
    try:
        yield
    except Exception as error:
        advise_on_memory(error, advice)
        raise


def extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency. If it is missing, ask the user to install the package's extra of this name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"Install the extra `{name}`, as in pip install 'lit_rlhf[{name}]': {error}") from error
