"""Constructors that spell out every option, their parents' included."""

import difflib
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from lit_rlhf.errors import UsageError

Class = TypeVar("Class", bound=type)
_ARGS = "\n\nArgs:\n"


class UnknownOption(UsageError, TypeError):
    """A keyword that the class does not take."""


def with_options(cls: Class) -> Class:
    """Names the nearest option to a misspelt keyword, and adds the parents' options to the class's docstring."""
    init, names = vars(cls)["__init__"], _names(cls)

    @functools.wraps(init)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        for name in [name for name in kwargs if name not in names]:
            raise UnknownOption(_unknown(type(self), name))
        init(self, *args, **kwargs)

    cls.__init__ = checked  # type: ignore[misc]
    described = {name: text for parent in reversed(cls.__mro__) for name, text in _described(parent).items()}
    summary = inspect.cleandoc(cls.__doc__ or "").partition(_ARGS)[0]
    cls.__doc__ = summary + _ARGS + "\n".join(described[name] for name in names if name in described)
    return cls


def options_of(parent: type, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Of a constructor's `locals()`, the ones to pass on."""
    return {name: arguments[name] for name in _names(parent)}


class OptionOf:
    """An option that is read and set on a module, and kept by the part that uses it."""

    def __init__(self, part: str) -> None:
        self.part = part

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else getattr(getattr(instance, self.part), self.name)

    def __set__(self, instance: object, value: object) -> None:
        if self.part in vars(instance):  # what is set before our constructor runs, that constructor replaces
            setattr(getattr(instance, self.part), self.name, value)


def _names(cls: type) -> list[str]:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _described(cls: type) -> dict[str, str]:
    listed = inspect.cleandoc(cls.__doc__ or "").partition(_ARGS)[2]
    return {entry[1]: entry[0] for entry in re.finditer(r"(?m)^ {4}(\w+): .*(\n {8}.*)*", listed)}


def _unknown(called: type, keyword: str) -> str:
    known = list(dict.fromkeys(name for parent in called.__mro__ for name in _names(parent)))
    initials = "".join(word[:1] for word in keyword.split("_"))  # `learning_rate` is `lr`
    nearest = [initials] if initials in known else difflib.get_close_matches(keyword, known, n=1, cutoff=0)
    return f"{called.__name__} has no option `{keyword}`. The nearest is `{nearest[0]}`."
