"""A run's tools and environments: which of them a row gets, their schemas, and the check of a call's arguments."""

import functools
import inspect
import json
import logging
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

from lit_rlhf.core.concurrency import PoolThread, call, wait_for
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.core.text import for_display
from lit_rlhf.environments.base import Environment
from lit_rlhf.environments.command import AgentCommand
from lit_rlhf.reading.formatting import PromptFormat
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN
from lit_rlhf.rewards.calling import Keywords, name_of
from lit_rlhf.rewards.importing import CallableSpec, resolve, resolve_factory

log = logging.getLogger(__name__)

# A plain `dict` comes before `Callable`, or jsonargparse would make the one instance that a `class_path` names.
ToolsSpec: TypeAlias = list[str | dict | Callable] | dict
EnvironmentSpec: TypeAlias = str | dict | Callable
AgentSpec: TypeAlias = CallableSpec

_MAX_REPLY_CHARS = 10_000

# The task whose tool or environment is running the present code, if any.
CURRENT_TASK: ContextVar["Task | None"] = ContextVar("current task", default=None)

_SCHEMA_ERRORS = (DocstringParsingException, TypeHintParsingException, NameError, ValueError, TypeError, RecursionError)


class Tasks:
    """All the tasks of a run, by name. A run that mixes no tasks has one, whose name is empty.

    The options are those of the modules. It is false if the run has no tools, environments or agent.
    """

    def __init__(
        self,
        tools: ToolsSpec | None = None,
        environment_factory: EnvironmentSpec | None = None,
        *,
        agent: AgentSpec | None = None,
        max_turns: int | None = None,
        tool_timeout: float | None = 60.0,
        tool_workers: int = 0,
        max_reply_chars: int = _MAX_REPLY_CHARS,
    ) -> None:
        if max_turns is not None:
            require_count("max_turns", max_turns)
        if tool_timeout is not None:
            require_number("tool_timeout", tool_timeout, positive=True)
        require_count("tool_workers", tool_workers, minimum=0)
        require_count("max_reply_chars", max_reply_chars)
        require(tools or not tool_workers, "`tool_workers` runs the functions of `tools`, and there are none.")
        self.max_turns = max_turns
        self.tool_timeout = tool_timeout
        self.tool_workers = tool_workers
        self.max_reply_chars = max_reply_chars
        self.agent: Callable | None = None
        if agent is not None:
            require(
                not tools and not environment_factory and max_reply_chars == _MAX_REPLY_CHARS,
                "An `agent` runs its own tools. Leave out `tools`, `environment_factory` and `max_reply_chars`.",
            )
            require(
                not (isinstance(agent, functools.partial) and inspect.isclass(agent.func)),
                "`agent` is called for each episode, and this one would only make an object. Give the object itself, "
                'as in `agent=TextArena("TicTacToe-v0")`. An environment for one player is an `environment_factory`.',
            )
            self.agent = resolve(agent, "agent")
            require(
                self.agent_keywords.takes("base_url") and self.agent_keywords.takes("api_key"),
                "The `agent` must take `base_url` and `api_key`, and give both to its client.",
            )

        names = [*_by_task(environment_factory), *_by_task(tools)]
        require(all(isinstance(name, str) and name for name in names), f"The names of tasks are text, unlike {names}.")
        self.by_name: dict[str, Task] = {}
        for name in dict.fromkeys(names or [""]):
            self.by_name[name] = self._make_task(name, _for_task(tools, name), _for_task(environment_factory, name))

    def __bool__(self) -> bool:
        return self.agent is not None or any(task.tools or task.factory for task in self.by_name.values())

    @functools.cached_property
    def agent_keywords(self) -> Keywords:
        assert self.agent is not None
        return Keywords(self.agent)

    def require_format_reaches_agent(self, prompt_format: PromptFormat) -> None:
        """Refuse options of the data that an agent would never see. It writes its requests itself."""
        if self.agent is None:
            return
        require(not prompt_format.prefill, "An `agent` writes its own requests, so `prefill` would have no effect.")
        for option in ("system_prompt", "template"):
            require(
                not getattr(prompt_format, option) or self.agent_keywords.takes("prompt"),
                f"`{option}` shapes the keyword `prompt`, which the agent does not take. Have it take that, or leave "
                f"`{option}` out.",
            )

    @property
    def names(self) -> list[str]:
        return [name for name in self.by_name if name]

    @property
    def scores(self) -> bool:
        """Whether an environment gives rewards of its own."""
        return any(task.scores for task in self.by_name.values())

    @property
    def has_environment(self) -> bool:
        return any(task.factory for task in self.by_name.values())

    @property
    def steps_use_global_generators(self) -> bool:
        """Whether an environment or the agent declares that it seeds the global random generators in an episode."""
        classes = [task.environment_class for task in self.by_name.values()]
        return any(getattr(each, "steps_use_global_generators", False) for each in [*classes, self.agent])

    @property
    def is_calling(self) -> bool:
        """Whether the code that asks is one of these tools or environments."""
        return any(task is CURRENT_TASK.get() for task in self.by_name.values())

    def blank_rows(self) -> list[dict[str, str]]:
        """Return an empty row for each task if every task's environment can write the prompt, and otherwise none."""
        if not all(task.factory or self._agent_needs_no_row for task in self.by_name.values()):
            return []
        return [{TASK_COLUMN: name} for name in self.names] or [{}]

    @property
    def _agent_needs_no_row(self) -> bool:
        return self.agent is not None and set(self.agent_keywords.required) <= {"base_url", "api_key", "model", "seed"}

    def assign(self, record: Record, label: str) -> Record:
        """Return the record with its task's name and tools. A row's own `tools` choose among the functions."""
        if self.agent is not None:  # It may read any column, `tools` among them.
            require(not record.prefill, "its prompt ends with the start of a reply, which an `agent` is not given.")
            if isinstance(self.agent, AgentCommand):
                prompt = {"prompt": record.prompt} if record.template is None else {}
                self.agent.require_passable({**record.columns, **prompt})
            needs_prompt = "prompt" in self.agent_keywords.required
            return replace(record, task="", tools=(), unread=(), needs_prompt=needs_prompt)
        name = ""
        if self.names:
            name = record.columns.get(TASK_COLUMN) or label
        require(
            isinstance(name, str) and name in self.by_name,
            f"its task is {name or None!r}. Name one of {', '.join(self.by_name)} in an `{TASK_COLUMN}` column, or as "
            "the `label` of its source.",
        )
        task = self.by_name[name]
        chosen_by_row = [schema["function"]["name"] for schema in record.tools]
        unknown = [tool_name for tool_name in chosen_by_row if tool_name not in task.tools]
        require(not unknown, f"it offers the tools {unknown}, for which `tools` has no function.")

        schemas = list(record.tools)
        for tool in task.tools.values():
            is_method = tool.function is None
            if not chosen_by_row or (is_method and tool.name not in chosen_by_row):
                schemas.append(tool.schema)
        unread: tuple = ()  # An environment's `reset` may read any column.
        if not task.factory:
            unread = tuple(key for key in record.unread if key != TASK_COLUMN)
        return replace(record, task=name, tools=schemas, unread=unread, needs_prompt=not task.factory)

    def _make_task(self, name: str, functions: Any, environment: object) -> "Task":
        require(functions is None or isinstance(functions, list | tuple), "`tools` takes a list of functions.")
        require(
            not isinstance(environment, Environment),
            "`environment_factory` makes an instance for each episode. Give the class, or with arguments "
            "`functools.partial(TheClass, ...)`.",
        )
        tools = []
        for spec in functions or ():
            function = resolve(spec, "tool")
            tools.append(Tool.of(function, function))
        factory = None
        environment_class = None
        if environment is not None:
            factory = resolve_factory(environment, "environment")
            environment_class = self._class_made_by(factory)
            tools += _tools_of_class(environment_class)
        names = [tool.name for tool in tools]
        require(len(set(names)) == len(names), f"Two tools have the same name, among {', '.join(names)}.")
        return Task(name, dict(zip(names, tools, strict=True)), factory, environment_class)

    def _class_made_by(self, factory: Callable) -> type:
        """Return the class of a factory's environments. A function has to be called once to show it."""
        inner = factory.func if isinstance(factory, functools.partial) else factory
        if inspect.isclass(inner):
            return inner
        thread = PoolThread.take()
        try:
            environment = wait_for(call(factory, timeout=self.tool_timeout, thread=thread))
            if _has_close(type(environment)):
                wait_for(call(environment.close, timeout=self.tool_timeout, thread=thread))
        except Exception as error:
            raise UsageError(f"`environment_factory` failed: {type(error).__name__}: {error}") from error
        finally:
            thread.give_back()
        return type(environment)


@dataclass(frozen=True)
class Task:
    """The tools and the environment with which the episodes of one kind are played."""

    name: str
    tools: dict[str, "Tool"]
    factory: Callable[[], Any] | None = None
    environment_class: type | None = None
    _reported: set[str] = field(default_factory=set, compare=False, repr=False)

    def report_once(self, subject: str, heading: str, trace: str) -> None:
        """Log a traceback, unless one has been logged for this subject."""
        if subject not in self._reported:
            self._reported.add(subject)
            log.warning("%s\n%s", heading, for_display(trace))

    @property
    def is_dialogue(self) -> bool:
        """Whether the environment answers turns with `step`, unlike a class in TRL's style, whose methods are tools."""
        return self.environment_class is not None and issubclass(self.environment_class, Environment)

    @property
    def scores(self) -> bool:
        return self.is_dialogue or hasattr(self.environment_class, "get_reward")

    @functools.cached_property
    def reset_keywords(self) -> Keywords:
        return Keywords(_without_self(self.environment_class, "reset"))

    @property
    def takes_seed(self) -> bool:
        """Whether `reset` gets a `seed`. TRL passes none, so a class in its style has to name it."""
        return "seed" in self.reset_keywords.named or (self.is_dialogue and self.reset_keywords.takes_all)

    @functools.cached_property
    def closes(self) -> bool:
        return _has_close(self.environment_class)


def _by_task(setting: object) -> Mapping[str, object]:
    """Return a setting's value for each task, or nothing if it has one value for all."""
    if isinstance(setting, Mapping) and "class_path" not in setting:
        return setting
    return {}


def _for_task(setting: object, name: str) -> object:
    if _by_task(setting):
        return _by_task(setting).get(name)
    return setting or None


def _tools_of_class(environment_class: type) -> list["Tool"]:
    """Check an environment's class, and return those of its methods that are tools."""
    class_name = environment_class.__name__
    if issubclass(environment_class, Environment):
        require(
            hasattr(environment_class, "step"), f"The environment {class_name} needs a method `step(self, message)`."
        )
        return []
    require(hasattr(environment_class, "reset"), f"The environment {class_name} needs a method `reset(self, **row)`.")
    reserved = {"reset", "get_reward"}
    if _has_close(environment_class):
        reserved.add("close")
    methods = [name for name, _ in inspect.getmembers(environment_class, inspect.isfunction)]
    public = [name for name in methods if name not in reserved and not name.startswith("_")]
    try:
        return [Tool.of(_without_self(environment_class, name), None) for name in public]
    except UsageError as error:
        raise UsageError(
            f"Each public method of {class_name} is a tool. For a `step` that answers turns, subclass `Environment`. "
            f"{error}"
        ) from None


def _without_self(environment_class: type | None, name: str) -> Callable:
    """Return a method with the signature that it has on an instance."""
    function = getattr(environment_class, name)
    if inspect.isfunction(inspect.getattr_static(environment_class, name)):
        return functools.partial(function, None)
    return function


def _has_close(environment_class: type | None) -> bool:
    """Return whether the class has a `close()` to call. One that needs arguments is a tool like any other."""
    if not callable(getattr(environment_class, "close", None)):
        return False
    return not Keywords(_without_self(environment_class, "close")).required


class BadArguments(Exception):
    """A call's arguments do not fit its tool. The message is for the policy."""


@dataclass(frozen=True)
class Tool:
    """A function that the policy may call."""

    schema: dict[str, Any]
    hints: dict[str, Any]
    function: Callable | None  # It is None for a method of the episode's environment.

    @classmethod
    def of(cls, described: Callable, function: Callable | None) -> "Tool":
        """Return the tool whose signature and docstring are those of `described`."""
        inner, _ = _unwrap_partial(described)
        return cls(schema_of(described), _type_hints(inner), function)

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def checked(self, arguments: Mapping[str, object]) -> dict[str, Any]:
        """Return a copy of the arguments in the types that the function names, such as an Enum or a tuple."""
        parameters = self.schema["function"]["parameters"]
        for name in arguments:
            if name not in parameters["properties"]:
                known = ", ".join(parameters["properties"]) or "none"
                raise BadArguments(f"{self.name} has no argument {name!r}. It takes: {known}.")
        for name in parameters.get("required", ()):
            if name not in arguments:
                raise BadArguments(f"{self.name} needs the argument {name!r}.")
        return {name: self._checked_argument(name, value) for name, value in arguments.items()}

    def _checked_argument(self, name: str, value: object) -> Any:
        from pydantic import TypeAdapter, ValidationError  # Training without tools does not import it.

        complaint = f"the argument {name!r} of {self.name} is wrong"
        try:
            checked = TypeAdapter(self.hints[name]).validate_json(json.dumps(value), strict=True, extra="forbid")
        except ValidationError as error:
            first = error.errors()[0]
            if _is_structured(self.hints[name]) and first["loc"]:
                complaint += f" at {'.'.join(map(str, first['loc']))}"
            raise BadArguments(f"{complaint}. {first['msg']}.") from None
        choices = self.schema["function"]["parameters"]["properties"][name].get("enum")  # A docstring may list some.
        if choices is not None and value is not None and value not in choices:
            raise BadArguments(f"{complaint}. Input should be one of {choices}.")
        return checked


def schema_of(function: Callable) -> dict[str, Any]:
    """Return a tool's JSON schema, as transformers makes it. What a `partial` has bound is hidden from the policy."""
    try:
        return _schema_of(function)
    except _SCHEMA_ERRORS as error:
        cause = str(error).partition(" Supported type hints")[0]
        raise UsageError(
            f"The tool `{name_of(function)}` needs type hints and a docstring, which tell the policy how to call it: "
            f"{cause} A hint may be a JSON type, a Literal, an Enum, a pydantic model, a TypedDict or a dataclass, or "
            "a list, dict or union of those."
        ) from None


def _schema_of(function: Callable) -> dict[str, Any]:
    inner, bound = _unwrap_partial(function)
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in bound and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters.append(parameter)
    hints = {name: hint for name, hint in _type_hints(inner).items() if name not in bound}
    structured = {name: hint for name, hint in hints.items() if _is_structured(hint)}

    def as_the_policy_sees_it() -> None: ...

    as_the_policy_sees_it.__name__ = name_of(function)
    as_the_policy_sees_it.__doc__ = _with_args_section(inspect.getdoc(inner) or "", parameters)
    as_the_policy_sees_it.__annotations__ = hints | dict.fromkeys(structured, dict)
    as_the_policy_sees_it.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    schema = get_json_schema(as_the_policy_sees_it)
    properties = schema["function"]["parameters"]["properties"]
    for name in structured.keys() & properties.keys():
        properties[name] = _structured_schema(structured[name]) | {"description": properties[name]["description"]}
    return schema


def _with_args_section(docstring: str, parameters: list[inspect.Parameter]) -> str:
    """Add the `Args:` that transformers demands, if a docstring has none."""
    if not docstring or not parameters or "Args:" in docstring:
        return docstring
    summary, returns, result = docstring.partition("Returns:")
    listed = "".join(f"    {parameter.name}: {parameter.name}\n" for parameter in parameters)
    return f"{summary.strip()}\n\nArgs:\n{listed}\n{returns}{result}"


def _unwrap_partial(function: Callable) -> tuple[Callable, set[str]]:
    """Return the function inside any `partial`, and the keywords that have been bound."""
    bound: set[str] = set()
    while isinstance(function, functools.partial):
        bound |= function.keywords.keys()
        function = function.func
    return function, bound


def _type_hints(function: Callable) -> dict[str, Any]:
    if not inspect.isroutine(function):
        function = type(function).__call__
    return {name: _for_pydantic(hint) for name, hint in get_type_hints(function).items()}


def _is_structured(hint: object) -> bool:
    """Return whether a hint holds a pydantic model, a TypedDict or a dataclass, which transformers cannot describe."""
    is_class = is_typeddict(hint) or is_dataclass(hint) or hasattr(hint, "model_json_schema")
    return is_class or any(map(_is_structured, get_args(hint)))


def _for_pydantic(hint: Any) -> Any:
    """Return the hint with the TypedDict of `typing_extensions`, which pydantic needs before Python 3.12."""
    if is_typeddict(hint):
        fields = {name: _for_pydantic(inner) for name, inner in get_type_hints(hint).items()}
        fields |= {name: NotRequired[fields[name]] for name in hint.__optional_keys__}
        return TypedDict(hint.__name__, fields)  # type: ignore[operator]
    if not (get_args(hint) and _is_structured(hint)):
        return hint
    origin: Any = get_origin(hint)
    if origin is UnionType:
        origin = Union
    return origin[tuple(map(_for_pydantic, get_args(hint)))]


def _structured_schema(hint: Any) -> dict[str, Any]:
    """Return pydantic's schema with its definitions written out, since chat templates follow no references."""
    from pydantic import TypeAdapter

    schema = TypeAdapter(hint).json_schema()
    definitions = schema.pop("$defs", {})

    def written_out(part: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(part, list):
            return [written_out(item, enclosing) for item in part]
        if not isinstance(part, dict):
            return part
        kept = {key: written_out(value, enclosing) for key, value in part.items() if not _is_bookkeeping(key, value)}
        reference = str(part.get("$ref", "")).rpartition("/")[2]
        if not reference:
            return kept
        if reference in enclosing:  # The type contains itself.
            return {"type": "object"} | kept
        return written_out(definitions[reference], (*enclosing, reference)) | kept

    return written_out(schema, ())


def _is_bookkeeping(key: str, value: object) -> bool:
    return key in ("title", "$ref") and isinstance(value, str)
