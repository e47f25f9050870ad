"""Finds a row's tests, and reads them in the forms in which data sets publish them.

They are pairs of standard input and output, a function's arguments and results, or Python source, which
`code_assertions.py` prepares.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.rewards.code_assertions import FunctionTests, tests_from_source

TEST_COLUMNS = ("tests", "test", "test_list", "input_output")
CODE_CONTESTS_COLUMNS = ("public_tests", "private_tests", "generated_tests")
SETUP_COLUMNS = ("test_imports", "test_setup_code")

# The starter code of APPS and TACO uses names such as `List` without importing them, as LeetCode's does.
_STARTER_IMPORTS = """
from typing import *
from bisect import *
from collections import *
from heapq import *
from itertools import *
from functools import cache, cmp_to_key, lru_cache, reduce
from math import ceil, comb, cos, exp, fabs, factorial, floor, gcd, inf, log, log2, sin, sqrt, tan
import bisect, collections, functools, heapq, itertools, math, random, re, string, sys
"""
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMPY_STRINGS = re.compile(rf"\[(?:\s*+(?:{_STRING}))++\]")  # pandas writes a list into a CSV file without commas.
_ENTRY_POINT = re.compile(r"\w+((\(.*\))?\.\w+)*")  # It may be a method, as in `Solution().add`.
_CALL = re.compile(r"assert .*|[A-Za-z_]\w+\(.*\)")
_DECIMAL = re.compile(r"\.|[0-9][eE]-[0-9]")


@dataclass(frozen=True)
class StdioTests:
    """Pairs of a program's standard input and the output that it must print."""

    pairs: tuple[tuple[str, str], ...]

    @cached_property
    def decimal_positions(self) -> set[int]:
        """The positions of the words that are decimals in some output. Another output may have `2` for 2.0 there."""
        outputs = [output for _, output in self.pairs if _DECIMAL.search(output)]
        return {index for output in outputs for index, word in enumerate(output.split()) if _DECIMAL.search(word)}


Tests = StdioTests | FunctionTests


def tests_of(row: Mapping[str, Any], column: str | None, prompt_code: str) -> Tests | None:
    """Return a row's tests, or None if it has none. Raise a `UsageError` if they cannot be read."""
    entry_point = _plain(row.get("entry_point")) or ""
    is_a_name = isinstance(entry_point, str) and _ENTRY_POINT.fullmatch(entry_point.strip())
    require(is_a_name or not entry_point, f"`entry_point` must name a function, and is {entry_point!r:.80}.")
    entry_point = entry_point.strip()
    for name in [column] if column else TEST_COLUMNS:
        cell = _plain(row.get(name))
        value = _parsed(cell)
        if not value:
            continue
        if isinstance(value, str):
            value = [value]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            setup = [_text_of(_parsed(_plain(row.get(each))) or "") for each in SETUP_COLUMNS]
            return tests_from_source((*setup, *value), entry_point, prompt_code)
        function_name = _function_name(value) or entry_point.rpartition(".")[2]
        if function_name:
            return _call_tests(function_name, cell)
        if isinstance(value, list):
            _require_no_calls(cell)
        return _stdio_tests(_cases_of(value))
    if column:
        return None
    parts = [_parsed(_plain(row.get(name))) for name in CODE_CONTESTS_COLUMNS]
    return _stdio_tests([case for part in parts if part for case in _cases_of(part)])


def _plain(cell: Any) -> Any:
    """Return a cell with lists in place of arrays, or None for a blank one."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, tuple):
        return list(cell)
    if isinstance(cell, Mapping):
        return {key: _plain(item) for key, item in cell.items()}
    if cell != cell or (isinstance(cell, str) and not cell.strip()):
        return None
    return cell


def _parsed(cell: Any, *, reads_numbers: bool = False) -> Any:
    """Return the list or mapping that a text spells, as a CSV file's cells and APPS's do. Source stays as it is.

    By default JSON's numbers stay text, because APPS has integers that are too long for Python to read.
    """
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    text = cell.strip()
    with suppress(ValueError):
        return json.loads(text) if reads_numbers else json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError, SyntaxError):
        if _NUMPY_STRINGS.fullmatch(text):
            return list(map(ast.literal_eval, re.findall(_STRING, text)))
        return ast.literal_eval(text)
    return cell


def _cases_of(value: Any) -> list[tuple[Any, Any]]:
    """Return the input and the output of each test, from two parallel lists or from a list of cases."""
    if isinstance(value, Mapping):
        inputs = value.get("inputs", value.get("input"))
        outputs = value.get("outputs", value.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            require(len(inputs) == len(outputs), f"The tests have {len(inputs)} inputs and {len(outputs)} outputs.")
            return list(zip(inputs, outputs, strict=True))
        return [_one_case(value)]
    if isinstance(value, list):
        return list(map(_one_case, value))
    raise _unknown_form(value)


def _one_case(case: Any) -> tuple[Any, Any]:
    if isinstance(case, list | tuple) and len(case) == 2:
        return case[0], case[1]
    if isinstance(case, Mapping):
        require(
            case.get("testtype") != "functional",
            "Give tests of a function as one mapping of `fn_name`, `inputs` and `outputs`.",
        )
        for given, expected in (("input", "output"), ("inputs", "outputs")):
            if given in case and expected in case:
                return case[given], case[expected]
    raise _unknown_form(case)


def _unknown_form(value: object) -> UsageError:
    return UsageError(
        f"The tests {value!r:.200} are in no known form. Give assertions, a `check` function with an `entry_point`, "
        "or a mapping of `inputs` and `outputs`."
    )


def _require_no_calls(cell: Any) -> None:
    """Refuse a list of cases that look like a function's. As standard input, they would fail every right program."""
    try:
        inputs = [given for given, _ in _cases_of(_parsed(cell, reads_numbers=True))]
    except UsageError:  # The caller reports it.
        return
    are_arguments = all(
        isinstance(given, list | tuple) and not all(isinstance(each, str) for each in given) for given in inputs
    )
    are_calls = all(isinstance(given, str) and _CALL.fullmatch(given.strip()) for given in inputs)
    require(
        not (are_arguments or are_calls),
        f"The input {inputs[0]!r:.80} looks like a function's. For lists of arguments, name the function in the column "
        "`entry_point`. For calls, give a flat list of assertions. If it is standard input, give one mapping of "
        "`inputs` and `outputs`.",
    )


def _stdio_tests(cases: list[tuple[Any, Any]]) -> StdioTests | None:
    if not cases:
        return None
    pairs = tuple((_text_of(given), _text_of(expected)) for given, expected in cases)
    require(any(output.strip() for _, output in pairs), "The tests expect no output, so an empty program would pass.")
    return StdioTests(pairs)


def _text_of(value: object) -> str:
    """Return a text that may be given as a list of its lines, each of which may be a list of its words."""
    if value is None:
        return ""
    if not isinstance(value, list):
        return str(value).replace("\r\n", "\n")
    lines = [" ".join(map(str, line)) if isinstance(line, list) else str(line) for line in value]
    return "\n".join(line.rstrip("\r\n") for line in lines)


def _function_name(value: Any) -> Any:
    """Return the `fn_name` of the tests, or of the first of them."""
    if isinstance(value, list):
        value = value[0]
    if isinstance(value, Mapping):
        return value.get("fn_name")
    return None


def _call_tests(name: Any, cell: Any) -> FunctionTests | None:
    """Return tests that give a function's arguments and results. It may also be a method of a class `Solution`."""
    require(isinstance(name, str) and name.isidentifier(), f"`fn_name` is {name!r:.80}, which is no name.")
    value = _parsed(cell)
    cases = _cases_of(value)
    if not cases:
        return None
    require(
        all(isinstance(arguments, list | tuple) for arguments, _ in cases),
        f"The tests are of the function `{name}`, as `fn_name` or `entry_point` says, so each input must be a list "
        f"of its arguments. The first is {cases[0][0]!r:.80}.",
    )
    source = (
        "for _number, *_case in _referee.json_cases():\n"
        f"    with _referee.test(_number, f'{name} with the arguments {{_case[0]!r:.300}}'):\n"
        f"        _referee.check_json_case({name} or Solution().{name}, *_case)"
    )
    return FunctionTests(
        count=len(cases),
        tests=source,
        names=(name,),
        alternatives=("Solution",),
        preamble=f"{_STARTER_IMPORTS}globals().pop({name!r}, None)",  # The library's `gcd` is not the program's.
        calls=_calls_as_json(cell),
        may_wrap_results=bool(_function_name(value)),
    )


def _calls_as_json(cell: Any) -> str:
    """Return the JSON of `inputs` and `outputs`. A cell that is in this form stays as it is, with its long integers."""
    if isinstance(cell, str) and cell.lstrip().startswith("{") and '"inputs"' in cell and '"outputs"' in cell:
        return cell
    inputs, outputs = zip(*_cases_of(_parsed(cell, reads_numbers=True)), strict=True)
    try:
        return json.dumps({"inputs": inputs, "outputs": outputs})
    except (TypeError, ValueError) as error:
        raise UsageError(f"A function's arguments and results must be JSON: {error}. Write assertions.") from None
