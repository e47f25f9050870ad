"""A function as a tool: its schema, and the check of a call's arguments."""

import functools
import inspect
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

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
}


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    function: Callable | None  # None for a method of the episode's environment

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def objection(self, arguments: Mapping[str, object]) -> str:
        """Why the arguments do not fit the schema; empty if they do."""
        parameters = self.schema["function"]["parameters"]
        known = parameters["properties"]
        if surplus := [name for name in arguments if name not in known]:
            return f"{self.name} has no argument {surplus[0]!r}. It takes: {', '.join(known) or 'none'}."
        if missing := [name for name in parameters.get("required", ()) if name not in arguments]:
            return f"{self.name} needs the argument {missing[0]!r}."
        for name, value in arguments.items():
            kind, may_be_none = str(known[name].get("type")), known[name].get("nullable")
            if kind in _JSON_TYPES and type(value) not in _JSON_TYPES[kind] and not (value is None and may_be_none):
                return f"the argument {name!r} of {self.name} must be of type {kind}."
        return ""


def schema_of(function: Callable) -> dict[str, Any]:
    """By `get_json_schema`. What a `partial` has bound is hidden from the policy, and `Args:` may be left out."""
    name, inner = name_of(function), function
    bound = set[str]()
    while isinstance(inner, functools.partial):
        bound |= inner.keywords.keys()
        inner = inner.func
    try:
        given = inspect.signature(function).parameters.values()
        parameters = [p for p in given if p.name not in bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        hints = get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__)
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
