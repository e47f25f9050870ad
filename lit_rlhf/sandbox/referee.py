"""Runs tests that call a program's functions. It runs as a script inside a sandbox, and prints its verdict as JSON.

The program runs in a child, which is forked before the tests are read, and cannot look into its parent. A test's call
goes there over a pipe, as `remote.py` describes. So the program's code never runs beside the tests, and never takes
part in a comparison with an expected value.

Standard input holds the job: the fields of `FunctionTests`, the `readings` of the program, and whether the run
`goes_on` after a failed test. The verdict has the number of tests that `passed` and the first `failure`, which is null
only if there was none. If the tests fail before the program is loaded, it has only `broken`, with the reason.
"""

import copy
import ctypes
import io
import itertools
import json
import math
import os
import random
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NoReturn

from lit_rlhf.sandbox.remote import INSPECTIONS, Peer, Remote, is_refillable, refill

_PR_SET_DUMPABLE = 4
_LONGEST_FAILURE = 1000
_TOLERANCE = 1e-6  # A float in a result that is given as JSON may differ by this much, absolutely or relatively.
_HARMLESS_CLASSES = (io.StringIO, io.BytesIO, re.Pattern)  # Their attributes lead to no file, frame or variable.


class Program(Peer):
    """The side that runs the policy's code. Nothing that it does is trusted."""

    def perform(self, operation: str, operands: list) -> object:
        own_operations: dict[str, Callable] = {**INSPECTIONS, "load": self._load, "call": self._call}
        if operation in own_operations:
            return own_operations[operation](*operands)
        return super().perform(operation, operands)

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
            self.shared_names = dict(vars(module))
            exec(code, vars(module))
            return {name: vars(module)[name] for name in names if name in vars(module)}
        raise SyntaxError(f"{errors[0].msg}, in `{(errors[0].text or '').strip()}`")

    def _call(self, function: Callable, arguments: tuple, keywords: dict) -> tuple[object, dict, int | None]:
        """Return the result, the arguments that have changed by their position, and that of one which is the result."""
        given = [*arguments, *keywords.values()]
        before = [self.encode(each) for each in given]
        result = function(*arguments, **keywords)
        changed = {index: each for index, each in enumerate(given) if self.encode(each) != before[index]}
        position = next((index for index, each in enumerate(given) if each is result), None)
        return result, changed, position


class Referee(Peer):
    """The side that runs the tests."""

    may_inspect = True

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__(reading, writing)
        self._verdict = os.fdopen(os.dup(1), "w")
        self._job: dict[str, Any] = json.load(sys.stdin.buffer)
        self._passed: set[int] = set()
        self._failure: str | None = None
        self._latest_result: list[object] = []
        self._delayed_changes: list[tuple[object, object]] | None = None

    def judge(self) -> NoReturn:
        job = self._job
        variables: dict[str, Any] = {"__name__": "__main__", "_referee": self}
        try:
            exec(job["preamble"], variables)
            self.shared_names = dict(variables)
            exec(job["imports"], variables)
            tests = compile(job["tests"], "tests.py", "exec")
        except Exception as error:
            self._end(broken=_described(error))
        try:
            variables.update(self._load_program())
            exec(tests, variables)
        except BaseException as error:
            self._record_failure(_described(error))
        self._end(passed=len(self._passed), failure=self._failure)

    def _load_program(self) -> dict[str, object]:
        """Run the program, and return its value for each name that the tests take from it."""
        job = self._job
        names = job["names"] + job["alternatives"]
        defined = self.ask("load", job["preamble"], job["readings"], names)
        missing = [name for name in job["names"] if name not in defined]
        if missing and not any(name in defined for name in job["alternatives"]):
            raise NameError(f"The program does not define `{missing[0]}`.")
        return {name: defined.get(name) for name in names}

    def _record_failure(self, text: str) -> None:
        if self._failure is None:
            self._failure = text[:_LONGEST_FAILURE]

    def _end(self, **verdict: object) -> NoReturn:
        try:
            self._verdict.write(json.dumps(verdict))
            self._verdict.flush()
            os._exit(0)
        finally:
            os._exit(2)  # A test's `except` must not go on from here.

    def lost(self) -> NoReturn:
        self._record_failure("The program ended before it had answered.")
        self._end(passed=0, failure=self._failure)

    def perform(self, operation: str, operands: list) -> object:
        """Let the program use an object that a test has given it, but reach nothing else from there."""
        if operation in ("getattr", "setattr", "refill"):
            owner, name = operands[:2]
            is_the_tests_own = type(owner).__module__ == "__main__"
            if name.startswith("_") or not (is_the_tests_own or type(owner) in _HARMLESS_CLASSES):
                raise AttributeError(name)
        return super().perform(operation, operands)

    def call(self, function: Remote, arguments: tuple, keywords: dict) -> object:
        """Call the program, and make in the tests' own arguments the changes that it has made in its copies."""
        self._latest_result = []
        result, changed, position = self.ask("call", function, arguments, keywords)
        self._latest_result = [result]
        given = [*arguments, *keywords.values()]
        changes = [(given[index], contents) for index, contents in changed.items()]
        if self._delayed_changes is not None:
            self._delayed_changes += changes
            return result
        for argument, contents in changes:
            refill(argument, contents)
        if position is not None:
            return given[position]
        return result

    # The tests call the rest, as the files `rewards/code_*.py` have written them.

    @contextmanager
    def test(self, number: int, text: str) -> Iterator[None]:
        """Run one test, and record whether it passes."""
        self._latest_result = []
        try:
            yield
        except BaseException as error:  # pytest's own failures are no `Exception`.
            self._record_failure(self._describe_failure(text, error))
            if not self._job["goes_on"]:
                self._end(passed=0, failure=self._failure)
        else:
            self._passed.add(number)

    def _describe_failure(self, text: str, error: BaseException) -> str:
        if not isinstance(error, AssertionError):
            return f"{text}\n{_described(error)}"
        lines = [getattr(error, "__notes__", [text])[0]]
        for result in self._latest_result:
            with suppress(Exception):
                lines.append(f"The program returned {result!r:.300}.")
        return "\n".join(lines)

    @contextmanager
    def assertion(self, text: str) -> Iterator[None]:
        """Give a failed assertion its source, for the failure's text."""
        try:
            yield
        except AssertionError as error:
            error.add_note(text)
            raise

    @contextmanager
    def keeping_arguments(self) -> Iterator[None]:
        """Delay the program's changes to its arguments. Otherwise `f(x) == sorted(x)` would pass one that empties x."""
        outer = self._delayed_changes
        changes = self._delayed_changes = []
        try:
            yield
        finally:
            self._delayed_changes = outer
            for argument, contents in changes:
                refill(argument, contents)

    def on_copies(self, function: Callable, keeps_identity: bool, *originals: object) -> Callable:
        """Return a function that passes copies of these arguments, so that they keep their values for good.

        Args:
            keeps_identity: Whether a copy that comes back as the result stands for its original even if it has changed.
        """
        copies = {id(each): copy.copy(each) for each in originals if is_refillable(each)}

        def call(*arguments: object, **keywords: object) -> object:
            result = function(
                *(copies.get(id(each), each) for each in arguments),
                **{name: copies.get(id(each), each) for name, each in keywords.items()},
            )
            for original in originals:
                is_returned = id(original) in copies and result is copies[id(original)]
                if is_returned and (keeps_identity or self.encode(result) == self.encode(original)):
                    return original
            return result

        return call

    def run_function(self, function: Callable) -> None:
        """Run a test function as pytest does."""
        for keywords in _parameter_sets(function):
            function(**keywords)

    def run_method(self, test_class: Any, name: str) -> None:
        """Run a test method as unittest or pytest does."""
        unittest = sys.modules.get("unittest")
        if unittest and issubclass(test_class, unittest.TestCase):
            unittest.TestSuite([test_class(name)]).debug()
            return
        for keywords in _parameter_sets(getattr(test_class, name)):
            instance = test_class()
            method = getattr(instance, name)
            _call_hook(instance, "setup_method", method)
            method(**keywords)
            _call_hook(instance, "teardown_method", method)

    def json_cases(self) -> Iterator[tuple[int, list, list]]:
        """Yield the number, the arguments and the accepted results of each test that is given as JSON, as in APPS."""
        calls = json.loads(self._job["calls"])
        # Some rows wrap each result in a list.
        may_be_wrapped = all(isinstance(output, list) and len(output) == 1 for output in calls["outputs"])
        for number, output in enumerate(calls["outputs"]):
            accepted = [output]
            if may_be_wrapped and self._job["may_wrap_results"]:
                accepted += output
            yield number, calls["inputs"][number], accepted

    def check_json_case(self, function: Callable, arguments: list, accepted: list) -> None:
        with self.assertion(f"The arguments {arguments!r:.300} must give {accepted[-1]!r:.300}."):
            restored = _restored(arguments)
            if restored != arguments:  # JSON does not say which of the two is meant.
                with suppress(Exception):
                    if _is_accepted(function(*restored), [*accepted, *map(_unquoted, accepted)]):
                        return
            assert _is_accepted(function(*arguments), accepted)


def _parameter_sets(function: Callable) -> Iterator[dict[str, object]]:
    """Yield the keywords of each call that a test's `pytest.mark.parametrize` asks for. Without one, it is one call."""
    tables = [_table(*mark.args[:2]) for mark in getattr(function, "pytestmark", ()) if mark.name == "parametrize"]
    for rows in itertools.product(*tables):
        yield {name: value for row in rows for name, value in row.items()}


def _table(names: Any, rows: Any) -> list[dict[str, object]]:
    is_one_name = isinstance(names, str) and "," not in names
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    table = []
    for row in rows:
        values = row
        if type(row).__name__ == "ParameterSet":  # `pytest.param` makes it.
            values = row.values
        elif is_one_name:
            values = [row]
        table.append(dict(zip(names, values, strict=True)))
    return table


def _call_hook(instance: object, name: str, method: Callable) -> None:
    """Call one of pytest's hooks, which may or may not take the test's method."""
    hook = getattr(instance, name, None)
    if hook is not None:
        hook(*[method][: hook.__code__.co_argcount - 1])


def _restored(value: Any) -> Any:
    """Undo what APPS's JSON has done to some arguments: integer keys became strings, and strings got second quotes."""
    if isinstance(value, list):
        return list(map(_restored, value))
    if not isinstance(value, dict):
        return _unquoted(value)
    has_integer_keys = all(re.fullmatch(r"-?[0-9]+", key) for key in value)
    return {(int(key) if has_integer_keys else key): _restored(item) for key, item in value.items()}


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unquoted, value))
    if isinstance(value, str) and re.fullmatch(r'"[^"]*"', value):
        return value[1:-1]
    return value


def _is_accepted(result: object, accepted: list) -> bool:
    as_json = json.loads(json.dumps(result))  # Tuples become lists, and keys become strings.
    return any(_is_close(as_json, expected) for expected in accepted)


def _is_close(value: Any, expected: Any) -> bool:
    if value == expected:
        return True
    if isinstance(expected, float) and type(value) in (int, float):
        return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    if isinstance(expected, list) and isinstance(value, list):
        return len(value) == len(expected) and all(map(_is_close, value, expected))
    if isinstance(expected, dict) and isinstance(value, dict):
        return value.keys() == expected.keys() and all(_is_close(value[key], expected[key]) for key in expected)
    return False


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
