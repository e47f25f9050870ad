"""A run's tools and environments: their schemas, the check of a call's arguments, and which of them a row gets."""

import functools
import inspect
import json
import logging
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass, replace
from types import UnionType
from typing import Any, NotRequired, TypeAlias, Union, get_args, get_origin, get_type_hints

from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)
from typing_extensions import TypedDict, is_typeddict

from lit_rlhf.core.concurrency import Worker
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.core.text import for_display
from lit_rlhf.environments.base import Environment
from lit_rlhf.environments.threads import run
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN
from lit_rlhf.rewards.calling import Keywords, name_of
from lit_rlhf.rewards.importing import resolve, resolve_factory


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


log = logging.getLogger(__name__)

# Plain `dict`, before `Callable`: jsonargparse would otherwise make the one instance that a `class_path` names.
ToolsSpec: TypeAlias = list[str | dict | Callable] | dict
EnvironmentSpec: TypeAlias = str | dict | Callable


@dataclass(frozen=True)
class Task:
    """What the episodes of one kind are played with."""

    tools: dict[str, Tool]
    factory: Callable[[], Any] | None = None
    kind: type | None = None  # of the factory's instances
    _reported: set[str] = field(default_factory=set, compare=False, repr=False)

    def report_first_exception(self, tool: str, error: Exception) -> None:
        """Print a tool's first exception. The policy reads every one, but nobody else would learn of a bug."""
        if tool not in self._reported:
            self._reported.add(tool)
            trace = for_display("".join(traceback.format_exception(error)))
            log.warning(
                "The tool `%s` failed. The policy is told, and further errors are only counted.\n%s", tool, trace
            )

    @property
    def is_dialogue(self) -> bool:
        return self.kind is not None and issubclass(self.kind, Environment)

    @property
    def scores(self) -> bool:
        return self.is_dialogue or hasattr(self.kind, "get_reward")

    @functools.cached_property
    def reset_keywords(self) -> Keywords:
        return Keywords(_method(self.kind, "reset"))

    @property
    def takes_seed(self) -> bool:
        """TRL passes a class no `seed`, so one of its style has to name it."""
        return "seed" in self.reset_keywords.named or (self.is_dialogue and self.reset_keywords.takes_all)

    @functools.cached_property
    def closes(self) -> bool:
        return _closes(self.kind)


PLAYING: ContextVar[Task | None] = ContextVar("playing", default=None)  # inside a tool or an environment


class Tasks:
    """The options are those of the modules. A run that mixes no tasks has one, whose name is empty."""

    def __init__(
        self,
        tools: ToolsSpec | None = None,
        environment_factory: EnvironmentSpec | None = None,
        *,
        max_turns: int | None = None,
        tool_timeout: float | None = 60.0,
        max_reply_chars: int = 10_000,
    ) -> None:
        if max_turns is not None:
            require_count("max_turns", max_turns)
        if tool_timeout is not None:
            require_number("tool_timeout", tool_timeout, positive=True)
        require_count("max_reply_chars", max_reply_chars)
        self.max_turns, self.tool_timeout, self.max_reply_chars = max_turns, tool_timeout, max_reply_chars
        names = [*_by_task(environment_factory), *_by_task(tools)]
        require(all(isinstance(name, str) and name for name in names), f"The names of tasks are text, unlike {names}.")
        self.by_name: dict[str, Task] = {
            name: self._task(_for_task(tools, name), _for_task(environment_factory, name))
            for name in dict.fromkeys(names or [""])
        }

    def __bool__(self) -> bool:
        """Whether episodes have turns at all."""
        return any(task.tools or task.factory for task in self.by_name.values())

    @property
    def scores(self) -> bool:
        return any(task.scores for task in self.by_name.values())

    @property
    def has_environment(self) -> bool:
        return any(task.factory for task in self.by_name.values())

    @property
    def names(self) -> list[str]:
        return [name for name in self.by_name if name]

    @property
    def is_calling(self) -> bool:
        """Whether the code that asks is one of these tools or environments."""
        return any(task is PLAYING.get() for task in self.by_name.values())

    def blank_rows(self) -> list[dict[str, str]]:
        """A row for each task, if their environments can all write the prompt."""
        has_all = all(task.factory for task in self.by_name.values())
        return [{TASK_COLUMN: name} if name else {} for name in self.by_name] if has_all else []

    def assign(self, record: Record, label: str) -> Record:
        """With its task's name and tools. A row's own `tools` choose among the functions."""
        name = "" if "" in self.by_name else record.columns.get(TASK_COLUMN) or label
        require(
            isinstance(name, str) and name in self.by_name,
            f"its task is {name or None!r}. Name one of {', '.join(self.by_name)} in an `{TASK_COLUMN}` column, or as "
            "the `label` of its source.",
        )
        task, own = self.by_name[name], [schema["function"]["name"] for schema in record.tools]
        unknown = [each for each in own if each not in task.tools]
        require(not unknown, f"it offers the tools {unknown}, for which `tools` has no function.")
        offered = [
            tool.schema for tool in task.tools.values() if not own or (not tool.function and tool.name not in own)
        ]
        unread = () if task.factory else tuple(key for key in record.unread if key != TASK_COLUMN)
        tools = [*record.tools, *offered]
        return replace(record, task=name, tools=tools, unread=unread, needs_prompt=not task.factory)

    def _task(self, functions: object, environment: object) -> Task:
        require(functions is None or isinstance(functions, list | tuple), "`tools` takes a list of functions.")
        tools = [Tool.of(each, each) for each in (resolve(spec, "tool") for spec in functions or ())]  # type: ignore[attr-defined]
        require(not isinstance(environment, Environment), _NOT_AN_INSTANCE)
        factory = None if environment is None else resolve_factory(environment, "environment")
        kind = factory and self._kind(factory)
        if kind and issubclass(kind, Environment):
            require(hasattr(kind, "step"), f"The environment {kind.__name__} needs a method `step(self, message)`.")
        elif kind:
            require(hasattr(kind, "reset"), f"The environment {kind.__name__} needs a method `reset(self, **row)`.")
            own = {"reset", "get_reward", *["close"] * _closes(kind)}
            methods = (name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name not in own)
            try:
                tools += [Tool.of(_method(kind, name), None) for name in methods if not name.startswith("_")]
            except UsageError as error:
                raise UsageError(f"{_METHODS_ARE_TOOLS.format(kind.__name__)} {error}") from None
        names = [tool.name for tool in tools]
        require(len(set(names)) == len(names), f"Two tools have the same name, among {', '.join(names)}.")
        return Task(dict(zip(names, tools, strict=True)), factory, kind or None)

    def _kind(self, factory: Callable) -> type:
        """A function has to be called once, to show what it makes."""
        inner = factory.func if isinstance(factory, functools.partial) else factory
        if inspect.isclass(inner):
            return inner
        with Worker() as worker:
            try:
                instance = run(factory, self.tool_timeout, worker)
                if _closes(type(instance)):
                    run(instance.close, self.tool_timeout, worker)
            except Exception as error:
                raise UsageError(f"`environment_factory` failed: {type(error).__name__}: {error}") from error
        return type(instance)


_METHODS_ARE_TOOLS = "Each public method of {} is a tool. For a `step` that answers turns, subclass `Environment`."
_NOT_AN_INSTANCE = (
    "`environment_factory` makes an instance for each episode. Give the class, or with arguments "
    "`functools.partial(TheClass, ...)`."
)


def _by_task(given: object) -> Mapping[str, object]:
    return given if isinstance(given, Mapping) and "class_path" not in given else {}


def _for_task(given: object, name: str) -> object:
    """What is not given by task holds for all."""
    return _by_task(given).get(name) if _by_task(given) else given or None


def _method(kind: type | None, name: str) -> Callable:
    """As an instance has it, without `self`."""
    function = getattr(kind, name)
    return functools.partial(function, None) if inspect.isfunction(inspect.getattr_static(kind, name)) else function


def _closes(kind: type | None) -> bool:
    """A `close` that needs arguments is a tool like any other."""
    return callable(getattr(kind, "close", None)) and not Keywords(_method(kind, "close")).required
