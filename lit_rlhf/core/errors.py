"""The errors that name a user's mistake. The command prints them without a traceback."""

import importlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")
_RAN_OUT = "Memory ran out"


class UsageError(ValueError):
    """A setting, file or checkpoint that cannot be used. The message names the cause and the way out."""


class SamplerError(UsageError):
    """The sampler's servers are gone, or cannot be used. Every rank raises it, so the run can still be saved."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_choice(setting: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"`{setting}` is {value!r}; choose one of {', '.join(choices)}.")


def require_count(setting: str, value: object, minimum: int = 1) -> None:
    whole = isinstance(value, int) and not isinstance(value, bool)
    if not whole or value < minimum:  # type: ignore[operator]
        raise UsageError(f"`{setting}` must be a whole number of at least {minimum}, not {value!r}.")


def require_number(setting: str, value: object, *, positive: bool = False, at_most: float = float("inf")) -> None:
    """Refuse anything but a finite number from 0 (excluded when `positive`) to `at_most`."""
    if isinstance(value, int | float) and 0 <= value <= at_most and value != float("inf") and (value or not positive):
        return
    bounds = ("above 0" if positive else "of at least 0") + (f" and at most {at_most:g}" if at_most < 1e308 else "")
    raise UsageError(f"`{setting}` must be a number {bounds}, not {value!r}.")


def as_settings(setting: str, value: object, kind: type[T]) -> T:
    """An instance of a dataclass of settings, from itself or from a dict of its fields."""
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        raise UsageError(f"`{setting}` takes a `{kind.__name__}` or a dict of its fields, not {value!r}.")
    try:
        return kind(**value)
    except TypeError as error:
        raise UsageError(f"`{setting}`: {error}") from error


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    named = type(error).__name__ == "OutOfMemoryError" or isinstance(error, MemoryError)
    return named or (isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases))


def advise_on_memory(error: BaseException, advice: str) -> None:
    """Add the setting to change to an out-of-memory error, unless code nearer to its cause already has."""
    if is_out_of_memory(error) and _RAN_OUT not in str(error):
        error.args = (f"{error}\n{_RAN_OUT} {advice}",)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advise_on_memory(error, advice)
        raise


def extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"Install the extra `{name}`, as in pip install 'lit_rlhf[{name}]': {error}") from error
