"""A function as a tool: its schema, and the check of a call's arguments."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_type_hints

from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from lit_rlhf.errors import UsageError
from lit_rlhf.rewards.calling import name_of


class BadArguments(Exception):
    """Its message is for the policy."""


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    hints: dict[str, Any]
    function: Callable | None  # None for a method of the episode's environment

    @classmethod
    def of(cls, described: Callable, function: Callable | None) -> "Tool":
        return cls(schema_of(described), _hints(_unbound(described)[0]), function)

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def checked(self, arguments: Mapping[str, object]) -> dict[str, Any]:
        """A copy in the types that the function names, such as an Enum or a tuple."""
        from pydantic import TypeAdapter, ValidationError  # training without tools does without it

        parameters = self.schema["function"]["parameters"]
        known, checked = parameters["properties"], {}
        if surplus := [name for name in arguments if name not in known]:
            raise BadArguments(f"{self.name} has no argument {surplus[0]!r}. It takes: {', '.join(known) or 'none'}.")
        if missing := [name for name in parameters.get("required", ()) if name not in arguments]:
            raise BadArguments(f"{self.name} needs the argument {missing[0]!r}.")
        for name, value in arguments.items():
            wrong = f"the argument {name!r} of {self.name} is wrong"
            try:
                checked[name] = TypeAdapter(self.hints[name]).validate_json(json.dumps(value), strict=True)
            except ValidationError as error:
                raise BadArguments(f"{wrong}. {error.errors()[0]['msg']}.") from None
            if value is not None and value not in known[name].get("enum", [value]):  # a docstring may list choices
                raise BadArguments(f"{wrong}. Input should be one of {known[name]['enum']}.")
        return checked


def _unbound(function: Callable) -> tuple[Callable, set[str]]:
    """What is inside any `partial`, and the keywords that it has bound."""
    bound = set[str]()
    while isinstance(function, functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _hints(function: Callable) -> dict[str, Any]:
    return get_type_hints(function if inspect.isroutine(function) else type(function).__call__)


def schema_of(function: Callable) -> dict[str, Any]:
    """By `get_json_schema`. What a `partial` has bound is hidden from the policy, and `Args:` may be left out."""
    name, (inner, bound) = name_of(function), _unbound(function)
    try:
        given = inspect.signature(function).parameters.values()
        parameters = [p for p in given if p.name not in bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        hints = _hints(inner)
        described = inspect.getdoc(inner) or ""
        if described and parameters and "Args:" not in described:
            summary, returns, result = described.partition("Returns:")
            listed = "".join(f"    {each.name}: {each.name}\n" for each in parameters)
            described = f"{summary.strip()}\n\nArgs:\n{listed}\n{returns}{result}"

        def visible() -> None: ...

        visible.__name__, visible.__doc__ = name, described
        visible.__annotations__ = {key: hint for key, hint in hints.items() if key not in bound}
        visible.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return get_json_schema(visible)
    except (DocstringParsingException, TypeHintParsingException, NameError, ValueError) as error:
        raise UsageError(
            f"The tool `{name}` needs type hints and a docstring, which tell the policy how to call it: {error}"
        ) from None
