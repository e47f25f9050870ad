"""Reads a row's tests, in the forms in which data sets publish them.

Tests that call functions are parsed here and run by `sandbox/referee.py`. This file decides which of their names
are the program's. Every other name, such as a helper or `math`, is out of the program's reach.
"""

import ast
import builtins
import json
import re
import symtable
import sys
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeGuard

from lit_rlhf.core.errors import UsageError, require

TEST_COLUMNS = ("tests", "test", "test_list", "input_output")
CODE_CONTESTS_COLUMNS = ("public_tests", "private_tests", "generated_tests")
SETUP_COLUMNS = ("test_imports", "test_setup_code")

# Published tests use these without importing them, because their own solution does.
_COMMON_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"from math import {name}" for name in ("inf", "isclose", "pi", "sqrt")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "np": "import numpy as np",
}
_RUNNER = re.compile(r"\b(unittest|pytest)\.main\(")
_PATCHES = re.compile(r"\bmock\.patch\b|\bmock import .*\bpatch\b|\bredirect_stdout\b|\bsys\.std(in|out) =")
_LONGEST_TEXT = 300
_Definition = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True)
class StdioTests:
    """Pairs of a program's standard input and the output that it must print."""

    pairs: tuple[tuple[str, str], ...]


@dataclass(frozen=True, kw_only=True)
class FunctionTests:
    """Tests that use what a program defines.

    Attributes:
        count: The number of tests.
        tests: Their source, in which each reports to the referee.
        imports: What they import. It runs before the program does.
        names: What the program must define, unless it defines one of the `alternatives`.
        prompt: The code that the program may continue.
        preamble: The same in a form that runs. The tests and the program each get their own copy of its helpers.
        calls: The JSON of tests that are given as arguments and results.
    """

    count: int
    tests: str
    imports: str = ""
    names: tuple[str, ...]
    alternatives: tuple[str, ...] = ()
    prompt: str = ""
    preamble: str = ""
    calls: str = ""


def tests_of(row: Mapping[str, Any], column: str | None, prompt_code: str) -> StdioTests | FunctionTests | None:
    """Return a row's tests, or None if it has none. Raise a `UsageError` if they cannot be read."""
    names = [column] if column else TEST_COLUMNS
    cell = next((cell for name in names if (cell := _plain(row.get(name)))), None)
    if cell is None and column is None:
        parts = [_plain(row.get(name)) for name in CODE_CONTESTS_COLUMNS]
        pairs = [pair for part in parts if part for pair in _pairs_of(_parsed(part))]
        return StdioTests(tuple(pairs)) if pairs else None
    if cell is None:
        return None

    value = _parsed(cell)
    if isinstance(value, Mapping) and value.get("fn_name"):
        is_json = isinstance(cell, str) and '"fn_name"' in cell
        return _call_tests(value, cell if is_json else json.dumps(value))
    if isinstance(value, str):
        value = [value]
    if not (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        pairs = _pairs_of(value)
        return StdioTests(tuple(pairs)) if pairs else None
    setup = [_text_of(_parsed(_plain(row.get(name)) or "")) for name in SETUP_COLUMNS]
    entry_point = row.get("entry_point") or ""
    require(isinstance(entry_point, str), f"`entry_point` must name a function, and is {entry_point!r:.80}.")
    return _function_tests((*setup, *value), entry_point.strip(), prompt_code)


def _plain(cell: Any) -> Any:
    """Return a cell with lists in place of arrays, or None for a blank one."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, tuple):
        return list(cell)
    if cell != cell or (isinstance(cell, str) and not cell.strip()):
        return None
    return cell


def _parsed(cell: Any) -> Any:
    """Return the list or mapping that a text spells, as a CSV file's cells and APPS's do. Source stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(cell, parse_int=str, parse_float=str)  # APPS has integers that Python refuses to read.
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(cell.strip())
    return cell


# Standard input and output


def _pairs_of(value: Any) -> list[tuple[str, str]]:
    if isinstance(value, Mapping):
        inputs = value.get("inputs", value.get("input"))
        outputs = value.get("outputs", value.get("output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            require(len(inputs) == len(outputs), f"The tests have {len(inputs)} inputs and {len(outputs)} outputs.")
            return [(_text_of(given), _text_of(wanted)) for given, wanted in zip(inputs, outputs, strict=True)]
        if inputs is not None and outputs is not None:
            is_call = value.get("fn_name") or value.get("testtype") == "functional"
            require(not is_call, "Give tests of a function as one mapping of `fn_name`, `inputs` and `outputs`.")
            return [(_text_of(inputs), _text_of(outputs))]
    elif isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return [pair for item in value for pair in _pairs_of(item)]
    elif isinstance(value, list) and all(isinstance(item, list | tuple) and len(item) == 2 for item in value):
        return [(_text_of(given), _text_of(wanted)) for given, wanted in value]
    raise UsageError(
        f"The tests {value!r:.200} are in no known form. Give assertions, a `check` function with an `entry_point`, "
        "or a mapping of `inputs` and `outputs`."
    )


def _text_of(value: object) -> str:
    """Return a text that may be given as a list of its lines."""
    if isinstance(value, list):
        return "\n".join(map(str, value))
    return str(value).replace("\r\n", "\n")


def _call_tests(value: Mapping[str, Any], calls: str) -> FunctionTests | None:
    name = value["fn_name"]
    require(isinstance(name, str) and name.isidentifier(), f"`fn_name` is {name!r:.80}, which is no name.")
    count = len(_pairs_of({key: value.get(key) for key in ("inputs", "outputs")}))
    require(all(isinstance(each, list) for each in value["inputs"]), "With `fn_name`, each input is a list.")
    if not count:
        return None
    source = (
        f"for _number in range({count}):\n"
        f"    with _referee.test(_number, f'Test {{_number + 1}} of {name}'):\n"
        f"        _referee.check_call({name} or Solution().{name}, _number)"
    )
    return FunctionTests(count=count, tests=source, names=(name,), alternatives=("Solution",), calls=calls)


# Assertions


@lru_cache(maxsize=1024)
def _function_tests(sources: tuple[str, ...], entry_point: str, prompt_code: str) -> FunctionTests:
    require(
        not any(map(_PATCHES.search, sources)),
        "The tests patch a module or capture output, which cannot reach the program's own process.",
    )
    statements = [statement for source in sources for statement in _statements_of(source)]
    statements = [each for each in statements if not _is_for_a_test_runner(each)]
    statements += _calls_of_uncalled_tests(statements, entry_point)
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    statements = [each for each in statements if each not in imports]

    own_names, used_names = _names_in([*imports, *statements])
    prompt = _as_module(prompt_code)
    targets = _targets(entry_point, prompt)
    if entry_point:
        require(own_names.isdisjoint(targets[:1]), f"The tests define `{entry_point}`, so no program would be tested.")
    helpers = _names_in(prompt.body)[0].difference(targets)
    unbound = used_names - own_names - helpers
    libraries = _library_imports(unbound.difference(targets), statements)
    names = unbound - libraries.keys() - set(dir(builtins)).difference(targets)
    if not names:  # The task's function has a name such as `sum` or `Counter`.
        names = _first_callee(statements, unbound)
    require(names, "The tests use no function or class that a program could define.")

    count = _mark_tests(statements)
    require(count, "The tests hold no assertion.")
    import_lines = [*map(ast.unparse, imports), *(line for name, line in libraries.items() if name not in names)]
    return FunctionTests(
        count=count,
        tests="\n".join(ast.unparse(ast.fix_missing_locations(each)) for each in statements),
        imports="\n".join(import_lines),
        names=tuple(sorted(names)),
        prompt=prompt_code if prompt.body else "",
        preamble=ast.unparse(prompt),
    )


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Old tests have invalid escapes in their strings.
        return ast.parse(source)


def _statements_of(source: str) -> list[ast.stmt]:
    try:
        return _parse(textwrap.dedent(source) if source.lstrip("\r\n")[:1].isspace() else source).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The tests are not valid Python: {error}. They start with {source[:100]!r}.") from None


def _as_module(prompt_code: str) -> ast.Module:
    """Return a prompt that is code, with a body for a function that it leaves open. Any other prompt gives nothing."""
    for source in (prompt_code, f"{prompt_code.rstrip()} pass"):
        with suppress(SyntaxError, ValueError):
            module = _parse(source)
            if any(isinstance(statement, _Definition) for statement in module.body):
                return module
    return ast.Module([], [])


def _is_for_a_test_runner(statement: ast.stmt) -> bool:
    """Return whether a statement imports the solution, or starts pytest or unittest."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "solution"
    return isinstance(statement, ast.Expr | ast.If) and bool(_RUNNER.search(ast.unparse(statement)))


def _calls_of_uncalled_tests(statements: list[ast.stmt], entry_point: str) -> list[ast.stmt]:
    """Return the calls that HumanEval's harness, pytest or unittest would make. Without them any program would pass."""
    referred_to = _loaded_names(statements)
    calls = []
    for definition in statements:
        if not isinstance(definition, _Definition | ast.AsyncFunctionDef) or definition.name in referred_to:
            continue
        name = definition.name
        if isinstance(definition, ast.ClassDef):
            for method in filter(_is_test_function, definition.body):
                call = f"{name}().{method.name}()"
                if definition.bases:
                    call = f"__import__('unittest').TestSuite([{name}({method.name!r})]).debug()"
                calls.append(call)
        elif name == "check" or _is_test_function(definition):
            arguments = definition.args.args
            require(isinstance(definition, ast.FunctionDef), f"The test `{name}` is async. Have it use `asyncio.run`.")
            require(
                len(arguments) <= bool(entry_point),
                f"Nothing calls the tests' `{name}`, which takes arguments. If it takes the function that is tested, "
                "name that in the column `entry_point`.",
            )
            calls.append(f"{name}({entry_point if arguments else ''})")
    return _statements_of("\n".join(calls))


def _is_test_function(statement: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    return isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name.startswith("test")


def _targets(entry_point: str, prompt: ast.Module) -> list[str]:
    """Return the names that the task asks for: the entry point or the prompt's last definition, and its empty ones."""
    definitions = [statement for statement in prompt.body if isinstance(statement, _Definition)]
    targets = re.findall(r"^\w+", entry_point) or [definition.name for definition in definitions[-1:]]
    for definition in definitions:
        functions = [node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef)]
        if any(all(map(_does_nothing, function.body)) for function in functions):
            targets.append(definition.name)
    return targets


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass | ast.Raise)


def _names_in(statements: Sequence[ast.stmt]) -> tuple[set[str], set[str]]:
    """Return the global names that these statements bind, and those that they use."""
    try:
        tables = [symtable.symtable("\n".join(map(ast.unparse, statements)), "tests", "exec")]
    except SyntaxError as error:
        raise UsageError(f"The tests are not valid Python: {error.msg}.") from None
    bound = set()
    used = set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_global() and (symbol.is_assigned() or symbol.is_imported()):
                bound.add(symbol.get_name())
            if symbol.is_global() and symbol.is_referenced():
                used.add(symbol.get_name())
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            bound.update(dir(sys.modules.get(str(statement.module))))
    return bound, used


def _nodes(statements: Iterable[ast.AST]) -> Iterable[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def _loaded_names(statements: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _nodes(statements) if isinstance(node, ast.Name)}


def _library_imports(unbound: set[str], statements: list[ast.stmt]) -> dict[str, str]:
    """Return an import for each name that the tests take from a library without importing it."""
    owners = _loaded_names(
        node.value for node in _nodes(statements) if isinstance(node, ast.Attribute) and type(node.value) is ast.Name
    )
    imports = {name: f"import {name}" for name in sorted(unbound & owners & sys.stdlib_module_names)}
    return imports | {name: line for name, line in _COMMON_IMPORTS.items() if name in unbound}


def _first_callee(statements: list[ast.stmt], unbound: set[str]) -> set[str]:
    """Return the name of the first function that the tests call and do not define."""
    calls = [node for node in _nodes(statements) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset)):
        if isinstance(call.func, ast.Name) and call.func.id in unbound:
            return {call.func.id}
    return set()


def _mark_tests(statements: list[ast.stmt]) -> int:
    """Have each test report to the referee, and return their number.

    A test is a statement that asserts something or calls a function that does, at the top level or in `check`.
    """
    definitions = [statement for statement in statements if isinstance(statement, _Definition)]
    asserting: set[str] = set()
    for _ in definitions:  # One helper may call another.
        asserting |= {definition.name for definition in definitions if _asserts(definition, asserting)}
    bodies = [statements]
    for definition in definitions:
        if isinstance(definition, ast.FunctionDef) and definition.name == "check" and len(definition.args.args) == 1:
            bodies.append(definition.body)
            asserting.discard("check")
            inner = [each for each in definition.body if isinstance(each, _Definition)]
            asserting |= {each.name for each in inner if _asserts(each, asserting)}

    count = 0
    for body in bodies:
        for index, statement in enumerate(body):
            if not isinstance(statement, _Definition) and _asserts(statement, asserting):
                body[index] = _inside(f"_referee.test({count}, {_excerpt(statement)!r})", statement)
                count += 1
    for statement in statements:
        _MarkAssertions().visit(statement)
    return count


def _asserts(statement: ast.stmt, asserting: set[str]) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Assert) and not (isinstance(node.test, ast.Constant) and node.test.value):
            return True
        if isinstance(node, ast.Attribute) and node.attr.startswith(("assert", "raises")):
            return True
        if isinstance(node, ast.Raise) or (isinstance(node, ast.Name) and node.id in asserting):
            return True
    return False


class _MarkAssertions(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return _inside(f"_referee.assertion({_excerpt(node)!r})", node)


def _inside(context: str, statement: ast.stmt) -> ast.With:
    return ast.With([ast.withitem(ast.parse(context, mode="eval").body)], [statement])


def _excerpt(statement: ast.stmt) -> str:
    return ast.unparse(statement)[:_LONGEST_TEXT]
