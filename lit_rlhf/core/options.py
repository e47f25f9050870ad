"""Constructors that spell out every option, their parents' included."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from lit_rlhf.core.errors import UsageError

Class = TypeVar("Class", bound=type)
_GIVEN = "_given_keywords"  # on an instance, while its constructor runs
_ARGS = "\n\nArgs:\n"


class UnknownOption(UsageError, TypeError):
    """A keyword that the class does not take."""


def with_options(cls: Class) -> Class:
    """Names the nearest option to a misspelt keyword, and adds the parents' options to the class's docstring."""
    init, names = vars(cls)["__init__"], _options(cls)

    @functools.wraps(init)
    def checked(self: object, *args: object, **kwargs: object) -> None:
        order = type(self).__mro__  # with several bases, a user's class may stand between this one and its parent
        between = order[order.index(cls) : order.index(cls.__mro__[1])]
        for name in kwargs:
            if not any(name in _options(each) for each in between):
                raise UnknownOption(_unknown(type(self), name))
        vars(self)[_GIVEN] = kwargs
        init(self, *args, **{name: value for name, value in kwargs.items() if name in names})
        vars(self).pop(_GIVEN, None)

    cls.__init__ = checked  # type: ignore[misc]
    described = {name: text for parent in reversed(cls.__mro__) for name, text in _described(parent).items()}
    summary = inspect.cleandoc(cls.__doc__ or "").partition(_ARGS)[0]
    cls.__doc__ = summary + _ARGS + "\n".join(described[name] for name in names if name in described)
    return cls


def options_of(part: type, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Of a constructor's `locals()`, the ones that `part` takes."""
    return {name: arguments[name] for name in _options(part)}


def passed_on(parent: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From a constructor's `locals()`, what `**kwargs` would hold, with the options whose default it changes.

    An option of the parent that the constructor leaves out keeps its default.
    """
    own, inherited = _options(arguments["__class__"]), _options(parent)
    given = {
        name: value for name, value in vars(arguments["self"])[_GIVEN].items() if name in inherited or name not in own
    }
    differ = [
        name
        for name, each in inherited.items()
        if each.kind != each.KEYWORD_ONLY or each.default != own.get(name, each).default
    ]
    return given | {name: arguments[name] for name in differ}


class OptionOf:
    """An option that is read and set on a module, and kept by the part that uses it."""

    def __init__(self, part: str) -> None:
        self.part = part

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else getattr(getattr(instance, self.part), self.name)

    def __set__(self, instance: object, value: object) -> None:
        if hasattr(instance, self.part):  # what is set before our constructor runs, that constructor replaces
            setattr(getattr(instance, self.part), self.name, value)


@functools.lru_cache(maxsize=64)
def _options(cls: type) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _described(cls: type) -> dict[str, str]:
    listed = inspect.cleandoc(cls.__doc__ or "").partition(_ARGS)[2]
    return {entry[1]: entry[0] for entry in re.finditer(r"(?m)^ {4}(\w+): .*(\n {8}.*)*", listed)}


def _unknown(called: type, keyword: str) -> str:
    ours = next(at for at, each in enumerate(called.__mro__) if each.__module__.startswith("lit_rlhf."))
    options = {name: each for parent in called.__mro__[: ours + 1] for name, each in _options(parent).items()}
    known = {name: name for name in options}
    for name, option in options.items():  # `temperature` is `sampling.temperature`
        for settings in filter(dataclasses.is_dataclass, get_args(option.annotation)):
            known = {field.name: f"{name}.{field.name}" for field in dataclasses.fields(settings)} | known
    initials = "".join(word[:1] for word in keyword.split("_"))  # `learning_rate` is `lr`
    nearest = initials if initials in options else difflib.get_close_matches(keyword, known, n=1, cutoff=0)[0]
    return f"{called.__name__} has no option `{keyword}`. The nearest is `{known[nearest]}`."
