"""Decides whether two blocking rewards may run at the same time, from the objects that their code names.

Rewards are written as if they were called one after another. A second one may read a cache that the first one fills, or
both may redirect `sys.stdout`. Side by side they would then give wrong scores, with no error. So where their code shows
any sign of that, they stay in order, which costs only time. Libraries' code is not searched.
"""

import dis
import functools
import inspect
import logging
import re
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

from lit_rlhf.rewards.calling import holds_sqlite

# Code that uses one of these names may change what any other code sees: the process, the random generators or files.
_PROCESS_WIDE_NAMES = frozenset(
    {"redirect_stdout", "redirect_stderr", "chdir", "exec", "alarm", "setitimer", "signal"}
    | {"seed", "manual_seed", "random", "rand", "randn", "randint", "choice", "shuffle"}
    | {"open", "write_text", "write_bytes", "touch", "mkdir", "makedirs", "rename", "unlink", "rmtree", "shutil"}
    | {"save", "savez", "savetxt", "dump", "to_csv", "to_json", "to_parquet", "to_pickle", "connect"}
    | {"subprocess", "run", "Popen", "check_call", "check_output", "system"}
)
_SAFE_TO_SHARE = (str, bytes, int, float, type(None), frozenset, range, re.Pattern, PurePath, logging.Logger)
_ITEMS_SEARCHED = 100  # This many of a list's or a dict's items are followed.
_MODULES_MADE_FOR_THREADS = ("threading", "_thread", "queue", "multiprocessing.synchronize")
_LIBRARY_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(PurePath(__file__).parents[1]))


@dataclass
class _Reach:
    """The state that a reward's code can reach.

    Attributes:
        read: The ids of the mutable objects that it may read.
        appended_to: The ids of those that it only adds to, as to a log.
        needs_the_process: Whether it must be the only reward that is running, or must have the calling thread.
    """

    read: set[int] = field(default_factory=set)
    appended_to: set[int] = field(default_factory=set)
    needs_the_process: bool = False


def are_independent(first: Callable, second: Callable) -> bool:
    """Return whether neither function can see what the other does."""
    one = _reach_of(first)
    other = _reach_of(second)
    if one.needs_the_process or other.needs_the_process:
        return False
    return one.read.isdisjoint(other.read | other.appended_to) and other.read.isdisjoint(one.appended_to)


def _reach_of(function: Callable) -> _Reach:
    reach = _Reach()
    visited: dict[int, object] = {}
    pending: list[object] = [function]
    while pending:
        value = pending.pop()
        if id(value) not in visited and not _is_safe_to_share(value):
            visited[id(value)] = value
            pending += _visit(value, reach)
    return reach


def _visit(value: object, reach: _Reach) -> list[object]:
    """Add a value to the reach, and return the values that it leads to."""
    if isinstance(value, FunctionType):
        if not _is_users(value):
            return [getattr(value, "__wrapped__", None)]
        return [*_named_by(value, reach), *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, type):
        members = list(vars(value).items()) if _is_users(value) else []
        return [*value.__bases__, *(member for name, member in members if _is_plain_member(name, member))]
    if isinstance(value, ModuleType):
        return []
    if inspect.isbuiltin(value):  # It may be a method, such as a dict's `get`.
        return [value.__self__]
    reach.read.add(id(value))
    reach.needs_the_process = reach.needs_the_process or holds_sqlite(value)
    if type(value) is dict:
        return list(islice(value.values(), _ITEMS_SEARCHED))
    if type(value) is list:
        return value[:_ITEMS_SEARCHED]
    return [type(value), *list(getattr(value, "__dict__", {}).values())]


def _named_by(function: FunctionType, reach: _Reach) -> Iterator[object]:
    """Yield the globals and closure variables that a function reads, and note what else its code does."""
    variables = _outer_variables(function)
    for code in _with_nested_code(function.__code__):
        reach.needs_the_process |= not _PROCESS_WIDE_NAMES.isdisjoint(code.co_names)
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if instruction.opname == "STORE_ATTR" and name in ("stdout", "stderr", "stdin"):
                reach.needs_the_process = True
            is_outer_variable = instruction.opname.endswith("_GLOBAL") or (
                instruction.opname.endswith("_DEREF") and name in function.__code__.co_freevars
            )
            if not is_outer_variable:
                continue
            value = variables.get(name)
            if not instruction.opname.startswith("LOAD"):  # It assigns to a `global` or a `nonlocal`.
                reach.needs_the_process = True
            elif _only_adds(instructions[index + 1 : index + 3]):
                reach.appended_to.add(id(value))
            elif isinstance(value, ModuleType) and _is_users(value):
                yield from (vars(value).get(attribute) for attribute in code.co_names)
            else:
                yield value


def _outer_variables(function: FunctionType) -> dict[str, object]:
    variables = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            variables[name] = cell.cell_contents
    return variables


def _with_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested_code(constant)


def _only_adds(following: list[dis.Instruction]) -> bool:
    """Return whether the instructions after a variable's name are `.append` or `[key] = ...`."""
    is_append = bool(following) and following[0].argval == "append"
    is_item_assignment = len(following) == 2 and following[1].opname == "STORE_SUBSCR"
    return is_append or is_item_assignment


def _is_safe_to_share(value: object) -> bool:
    return isinstance(value, _SAFE_TO_SHARE) or type(value).__module__ in _MODULES_MADE_FOR_THREADS


def _is_plain_member(name: str, member: object) -> bool:
    """Return whether a class's attribute is one that its author wrote, and not one that Python keeps."""
    return isinstance(member, FunctionType) or not name.startswith("__")


def _is_users(definition: FunctionType | type | ModuleType) -> bool:
    """Return whether a function, class or module is the user's own, and not a library's."""
    try:
        return not inspect.getfile(definition).startswith(_LIBRARY_FOLDERS)
    except (TypeError, OSError):  # It is built in, or is a class that was defined in a notebook.
        return getattr(definition, "__module__", None) == "__main__"
