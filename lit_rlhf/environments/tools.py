"""A function as a tool: its schema, and the check of a call's arguments."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from types import UnionType
from typing import Any, NotRequired, Union, get_args, get_origin, get_type_hints

from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)
from typing_extensions import TypedDict, is_typeddict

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
                checked[name] = TypeAdapter(self.hints[name]).validate_json(
                    json.dumps(value), strict=True, extra="forbid"
                )
            except ValidationError as error:
                first = error.errors()[0]
                place = (
                    f" at {'.'.join(map(str, first['loc']))}"
                    if _is_structured(self.hints[name]) and first["loc"]
                    else ""
                )
                raise BadArguments(f"{wrong}{place}. {first['msg']}.") from None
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
    hints = get_type_hints(function if inspect.isroutine(function) else type(function).__call__)
    return {name: _for_pydantic(hint) for name, hint in hints.items()}


def _is_structured(hint: object) -> bool:
    """Return whether a hint holds a pydantic model, a TypedDict or a dataclass, which transformers cannot describe."""
    is_class = is_typeddict(hint) or is_dataclass(hint) or hasattr(hint, "model_json_schema")
    return is_class or any(map(_is_structured, get_args(hint)))


def _for_pydantic(hint: Any) -> Any:
    """Before Python 3.12, pydantic takes the TypedDict of `typing_extensions` only."""
    if is_typeddict(hint):
        fields = {name: _for_pydantic(each) for name, each in get_type_hints(hint).items()}
        fields |= {name: NotRequired[fields[name]] for name in hint.__optional_keys__}
        return TypedDict(hint.__name__, fields)  # type: ignore[operator]
    if not (get_args(hint) and _is_structured(hint)):
        return hint
    origin: Any = Union if get_origin(hint) is UnionType else get_origin(hint)
    return origin[tuple(map(_for_pydantic, get_args(hint)))]


def _structured_schema(hint: Any) -> dict[str, Any]:
    """Return pydantic's schema with its definitions written out, since chat templates follow no references."""
    from pydantic import TypeAdapter

    schema = TypeAdapter(hint).json_schema()
    definitions = schema.pop("$defs", {})

    def written_out(part: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [written_out(each, enclosing) for each in part]
        if not isinstance(part, dict):
            return part
        own = {key: written_out(each, enclosing) for key, each in part.items() if not _is_bookkeeping(key, each)}
        if not (name := str(part.get("$ref", "")).rpartition("/")[2]):
            return own
        return ({"type": "object"} if name in enclosing else written_out(definitions[name], (*enclosing, name))) | own

    return written_out(schema, ())


def _is_bookkeeping(key: str, value: object) -> bool:
    return key in ("title", "$ref") and isinstance(value, str)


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
        hints = {key: hint for key, hint in hints.items() if key not in bound}
        structured = {key: hint for key, hint in hints.items() if _is_structured(hint)}
        visible.__annotations__ = hints | dict.fromkeys(structured, dict)
        visible.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        schema = get_json_schema(visible)
        properties = schema["function"]["parameters"]["properties"]
        for key in structured.keys() & properties.keys():
            properties[key] = _structured_schema(structured[key]) | {"description": properties[key]["description"]}
        return schema
    except (
        DocstringParsingException,
        TypeHintParsingException,
        NameError,
        ValueError,
        TypeError,
        RecursionError,
    ) as error:
        cause = str(error).partition(" Supported type hints")[0]
        raise UsageError(
            f"The tool `{name}` needs type hints and a docstring, which tell the policy how to call it: {cause} A hint "
            "may be a JSON type, a Literal, an Enum, a pydantic model, a TypedDict or a dataclass, or a list, dict or "
            "union of those."
        ) from None
