"""A run's `tools` and `environment_factory`: which of them each row gets."""

import functools
import inspect
import logging
import traceback
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from lit_rlhf.environments.base import Environment
from lit_rlhf.environments.threads import run
from lit_rlhf.environments.tools import Tool
from lit_rlhf.errors import UsageError, require, require_count, require_number
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import TASK_COLUMN
from lit_rlhf.rewards.calling import Keywords
from lit_rlhf.rewards.importing import resolve, resolve_factory
from lit_rlhf.text import for_display
from lit_rlhf.threads import Worker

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
