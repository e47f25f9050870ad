"""Runs tests that call a program's functions. It runs as a script inside a sandbox, and prints its verdict as JSON.

The program runs in a child, which is forked before the tests are read, and cannot look into its parent. A test's call
goes there over a pipe. Plain data comes back as a copy. Any other object stays behind, and the tests get a `Remote` for
it. So the program's code never runs beside the tests, and never takes part in a comparison with an expected value.
"""

import builtins
import collections
import ctypes
import json
import operator
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
_TYPES = (bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict, range, type(None))
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
# These classes of the standard library are rebuilt from the arguments that their `__reduce__` gives.
_VALUE_CLASSES = {
    "builtins": ("complex", "range", "slice"),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
}
_WITH_ANY_OPERAND = ("getitem", "setitem", "delitem", "neg", "abs")
_WITH_ITS_OWN_KIND = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "and", "or", "lt", "le", "gt", "ge")
_CONVERSIONS: dict[str, Callable] = {
    each.__name__: each for each in (bool, int, float, str, repr, len, hash, iter, next)
}
_OPERATIONS: dict[str, Callable] = {
    **{name: getattr(operator, f"__{name}__") for name in (*_WITH_ANY_OPERAND, *_WITH_ITS_OWN_KIND, "eq")},
    **_CONVERSIONS,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": getattr,
    "setattr": setattr,
    "isinstance": isinstance,
}


class Remote:
    """Stands for an object of the other process. It is compared with plain data only by its contents, on this side."""

    __slots__ = ("_number", "_peer")
    _peer: "Peer"
    _number: int

    def __init__(self, peer: "Peer", number: int) -> None:
        object.__setattr__(self, "_peer", peer)
        object.__setattr__(self, "_number", number)

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._peer.call(self, arguments, keywords)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") and name not in ("__name__", "__doc__", "__dict__"):  # Libraries would act on these.
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._peer.ask("setattr", self, name, value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Remote):
            return self is other or self._peer.ask("eq", self, other) is True
        class_name, contents = self._peer.ask("contents", self)
        if class_name == type(other).__name__ and type(other).__module__ == "__main__":  # The prompt defines it.
            copy = object.__new__(type(other))
            vars(copy).update(contents)
            return bool(other == copy)
        return class_name is None and type(contents) in (list, dict, set) and bool(other == contents)

    def __contains__(self, item: object) -> bool:
        return any(each == item for each in self._peer.ask("iter", self))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Remote) and bool(self._peer.ask("isinstance", instance, self))

    def __deepcopy__(self, memo: dict) -> object:
        return self._peer.ask("deepcopy", self)


def _forwarding(operation: str) -> Callable:
    def method(self: Remote, *operands: object) -> object:
        if operation in _WITH_ITS_OWN_KIND and not isinstance(operands[0], Remote):
            return NotImplemented  # In `abs(result - 0.5) < 1e-6`, the program would learn the expected value.
        return self._peer.ask(operation, self, *operands)

    return method


for _operation in (*_WITH_ANY_OPERAND, *_WITH_ITS_OWN_KIND, *_CONVERSIONS):
    setattr(Remote, f"__{_operation}__", _forwarding(_operation))


class Peer:
    """One end of the pipes between the tests and the program. Each side may ask the other while it waits."""

    def __init__(self, reading: int, writing: int) -> None:
        self._incoming = os.fdopen(reading, "rb")
        self._outgoing = os.fdopen(writing, "wb")
        self._exported: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # By the `id` of an exported object.
        self._remotes: dict[int, Remote] = {}
        self._errors: dict[str, type[Exception]] = {}  # The other side's own exception classes, by name.

    def lost(self) -> NoReturn:
        """End this process, because the other has ended or has sent nonsense."""
        os._exit(1)

    def perform(self, operation: str, operands: list) -> object:
        return _OPERATIONS[operation](*operands)

    def call(self, function: Remote, arguments: tuple, keywords: dict) -> object:
        return self.ask("call", function, arguments, keywords)

    def ask(self, operation: str, *operands: object) -> Any:
        self._send(operation, self.encode(list(operands)))
        kind, value = self.serve()
        if kind == "return":
            return value
        error_class, arguments = value
        error = error_class(*arguments)
        if isinstance(error, StopIteration) and operation != "next":  # It would end a test's `all(map(...))` early.
            raise RuntimeError("The program raised StopIteration.")
        raise error

    def serve(self) -> tuple[str, Any]:
        """Answer the other side's requests, until it returns or raises."""
        while True:
            try:
                kind, encoded = json.loads(self._incoming.readline())
                value = self.decode(encoded)
                is_error = kind == "raise" and issubclass(value[0], Exception)
            except Exception:
                self.lost()
            if kind == "return" or is_error:
                return kind, value
            try:
                reply = ("return", self.encode(self.perform(kind, value)))
            except Exception as error:
                reply = ("raise", self.encode([type(error), list(error.args)]))
            self._send(*reply)

    def _send(self, kind: str, encoded: object) -> None:
        try:
            self._outgoing.write(json.dumps([kind, encoded]).encode() + b"\n")
            self._outgoing.flush()
        except OSError:
            self.lost()

    def encode(self, value: Any) -> object:
        """Return a value as JSON. A list there stands for a tag and its parts."""
        kind = type(value)
        if kind is Remote:
            return ["yours", value._number]  # noqa: SLF001
        if value is None or isinstance(value, str | int | float):
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self.encode, value)]
        if kind in _MAPPINGS.values() or kind is collections.defaultdict:
            name = "dict" if kind is collections.defaultdict else kind.__name__
            return [name, *([self.encode(key), self.encode(item)] for key, item in value.items())]
        if isinstance(value, tuple):
            return ["namedtuple", kind.__name__, getattr(value, "_fields", ()), *map(self.encode, value)]
        if kind in (bytes, bytearray):
            return [kind.__name__, value.hex()]
        if kind is complex:
            return ["value", "builtins", "complex", value.real, value.imag]
        if kind.__name__ in _VALUE_CLASSES.get(kind.__module__, ()):
            return ["value", kind.__module__, kind.__name__, *map(self.encode, value.__reduce__()[1])]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return ["array", self.encode(value.tolist())] if value.ndim else self.encode(value.tolist())
        if kind is type and value in _TYPES:
            return ["type", _TYPES.index(value)]
        if kind is type and issubclass(value, Exception):
            return ["error", *(each.__name__ for each in value.__mro__)]
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._exported[number] = value
        return ["mine", number]

    def decode(self, encoded: Any) -> Any:
        """Undo `encode`. Whatever the other side has sent, this makes only plain data."""
        match encoded:
            case None | str() | int() | float():
                return encoded
            case ["yours", int(number)]:
                return self._exported[number]
            case ["mine", int(number)]:
                return self._remotes.setdefault(number, Remote(self, number))
            case [str(name), *items] if name in _COLLECTIONS:
                return _COLLECTIONS[name](map(self.decode, items))
            case [str(name), *pairs] if name in _MAPPINGS:
                return _MAPPINGS[name]({self.decode(key): self.decode(item) for key, item in pairs})
            case ["namedtuple", _, [], *items]:
                return tuple(map(self.decode, items))
            case ["namedtuple", str(name), fields, *items]:
                return collections.namedtuple(name, fields, rename=True)(*map(self.decode, items))
            case ["bytes" | "bytearray" as name, str(digits)]:
                return getattr(builtins, name).fromhex(digits)
            case ["value", str(module), str(name), *arguments] if name in _VALUE_CLASSES[module]:
                return getattr(import_module(module), name)(*map(self.decode, arguments))
            case ["array", items]:
                return import_module("numpy").array(self.decode(items))
            case ["type", int(index)]:
                return _TYPES[index]
            case ["error", *names]:
                return self._error_class(names)
        raise ValueError("This is no encoded value.")

    def _error_class(self, names: list[str]) -> type[Exception]:
        """Return the built-in exception of the first name, or else a stand-in that derives from those of the others."""
        name, *bases = names
        built_in = getattr(builtins, name, None)
        if isinstance(built_in, type) and issubclass(built_in, Exception):
            return built_in
        if name not in self._errors:
            self._errors[name] = type(name, (self._error_class(bases),), {})
        return self._errors[name]


class Program(Peer):
    """The side that runs the policy's code. Nothing that it does is trusted."""

    def perform(self, operation: str, operands: list) -> object:
        if operation == "load":
            return self._load(*operands)
        if operation == "contents":
            return _contents_of(*operands)
        if operation == "deepcopy":
            return import_module("copy").deepcopy(*operands)
        if operation != "call":
            return super().perform(operation, operands)
        given = [*operands[1], *operands[2].values()]
        before = [self.encode(each) for each in given]
        result = super().perform(operation, operands)
        return result, {index: each for index, each in enumerate(given) if self.encode(each) != before[index]}

    def _load(self, preamble: str, readings: list[str], names: list[str]) -> dict[str, object]:
        """Run the first reading of the code that compiles, and return what it defines of these names."""
        module = ModuleType("solution")  # Under this name, an example below `if __name__ == "__main__"` does not run.
        sys.modules["solution"] = module
        errors = []
        for reading in readings:
            try:
                code = compile(reading, "solution.py", "exec")
            except SyntaxError as error:
                errors.append(error)
                continue
            exec(preamble, vars(module))
            exec(code, vars(module))
            return {name: vars(module)[name] for name in names if name in vars(module)}
        raise SyntaxError(str(errors[0]))


def _contents_of(value: object) -> tuple[str | None, object]:
    """Return the items of a container of the program's own class, or else a class's name and its attributes."""
    for kind in (list, dict, set):
        if isinstance(value, kind):
            return None, kind(value)
    if isinstance(value, collections.abc.Set):
        return None, set(value)
    return type(value).__name__, dict(getattr(value, "__dict__", {}))


class Referee(Peer):
    """The side that runs the tests."""

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(reading, writing)
        self._verdict = os.fdopen(os.dup(1), "w")
        self._passed: set[int] = set()
        self._failure = ""
        self._latest_result: list[object] = []
        self._changes: list[tuple[Any, object]] | None = None  # Inside an assertion, these wait for its end.
        self._job: dict[str, Any] = json.load(sys.stdin.buffer)

    def judge(self) -> NoReturn:
        job = self._job
        variables: dict[str, Any] = {"__name__": "__main__", "_referee": self}
        try:
            exec(job["preamble"], variables)
            exec(job["imports"], variables)
        except Exception as error:
            self._end(broken=_described(error))
        try:
            defined = self.ask("load", job["preamble"], job["readings"], job["names"] + job["alternatives"])
            missing = [name for name in job["names"] if name not in defined]
            if missing and not any(name in defined for name in job["alternatives"]):
                raise NameError(f"The program does not define `{missing[0]}`.")
            for name in job["names"] + job["alternatives"]:
                variables[name] = defined.get(name)
            exec(job["tests"], variables)
        except BaseException as error:
            self._failure = self._failure or _described(error)
        self._end(passed=len(self._passed), failure=self._failure)

    def _end(self, **verdict: object) -> NoReturn:
        self._verdict.write(json.dumps(verdict))
        self._verdict.flush()
        os._exit(0)

    def lost(self) -> NoReturn:
        self._end(passed=0, failure=self._failure or "The program ended before it had answered.")

    def perform(self, operation: str, operands: list) -> object:
        """Let the program use an object that a test has given it, but reach nothing else from there."""
        if operation in ("getattr", "setattr"):
            owner, name = operands[:2]
            if type(owner).__module__ != "__main__" or name.startswith("_"):
                raise AttributeError(name)
        return super().perform(operation, operands)

    def call(self, function: Remote, arguments: tuple, keywords: dict) -> object:
        """Call the program, and make in the tests' own arguments the changes that it has made in its copies."""
        self._apply_changes()
        self._latest_result = []
        result, changed = self.ask("call", function, arguments, keywords)
        self._latest_result = [result]
        given = [*arguments, *keywords.values()]
        changes = [(given[index], new) for index, new in changed.items()]
        if self._changes is not None and result is not None:
            # Otherwise `assert f(items) == sorted(items)` would pass a function that empties its argument.
            self._changes += changes
        else:
            _apply(changes)
        return result

    def _apply_changes(self) -> None:
        if self._changes:
            _apply(self._changes)
            self._changes = []

    # The tests call these, as `rewards/code_tests.py` has rewritten them.

    @contextmanager
    def assertion(self, text: str) -> Iterator[None]:
        outer = self._changes
        self._changes = []
        try:
            yield
        except AssertionError as error:
            error.add_note(text)
            raise
        finally:
            _apply(self._changes)
            self._changes = outer

    @contextmanager
    def test(self, number: int, text: str) -> Iterator[None]:
        self._latest_result = []
        try:
            yield
        except Exception as error:
            self._failure = self._failure or self._describe_failure(text, error)
            if not self._job["goes_on"]:
                self._end(passed=0, failure=self._failure)
        else:
            self._passed.add(number)

    def _describe_failure(self, text: str, error: Exception) -> str:
        if not isinstance(error, AssertionError):
            return f"{text}\n{_described(error)}"
        lines = [getattr(error, "__notes__", [text])[0]]
        for result in self._latest_result:
            with suppress(Exception):
                lines.append(f"The program returned {result!r:.300}.")
        return "\n".join(lines)

    def check_call(self, function: Callable, number: int) -> None:
        """Run a test whose arguments and result are JSON, as in APPS."""
        if isinstance(self._job["calls"], str):
            self._job["calls"] = json.loads(self._job["calls"])
        calls = self._job["calls"]
        arguments = calls["inputs"][number]
        accepted = [calls["outputs"][number]]
        if all(isinstance(output, list) and len(output) == 1 for output in calls["outputs"]):
            accepted += accepted[0]  # Some sets wrap each result in a list.
        call_text = f"The arguments {arguments!r:.300} must give {accepted[-1]!r:.300}."
        with self.assertion(call_text):
            assert json.loads(json.dumps(function(*arguments))) in accepted


def _apply(changes: list[tuple[Any, Any]]) -> None:
    for original, new in changes:
        if isinstance(original, dict | set):
            original.clear()
            original.update(new)
        elif isinstance(original, list | bytearray | collections.deque):
            original.clear()
            original.extend(new)
        elif type(original).__module__ == "numpy":
            original[...] = new


def _described(error: BaseException) -> str:
    with suppress(Exception):
        return f"{type(error).__name__}: {error!s:.300}"
    return type(error).__name__


def _silence_streams() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)


def main() -> None:
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:  # The child can then read none of its memory.
        raise OSError("prctl(PR_SET_DUMPABLE) failed.")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.set_int_max_str_digits(0)
    from_program, to_referee = os.pipe()
    from_referee, to_program = os.pipe()
    if os.fork() == 0:
        os.close(from_program)
        os.close(to_program)
        _silence_streams()
        random.seed(1)
        try:
            Program(from_referee, to_referee).serve()
        finally:
            os._exit(1)
    os.close(from_referee)
    os.close(to_referee)
    referee = Referee(from_program, to_program)
    _silence_streams()
    random.seed(0)
    referee.judge()


if __name__ == "__main__":
    main()
