"""The errors that name a user's mistake. The command prints them without a traceback."""

from collections.abc import Collection


class UsageError(ValueError):
    """A setting, file or checkpoint that cannot be used. The message names the cause and the way out."""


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
