"""Prepares tests that are Python source for `sandbox/referee.py`, without running them.

It has three steps. It adds the calls that HumanEval's harness, pytest or unittest would make. It decides which of the
tests' names are the program's, and every other name, such as a helper or `math`, is then out of the program's reach.
Last, it has each test report to the referee, and protects the arguments that expected values are computed from.
"""

import ast
import builtins
import re
import symtable
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from itertools import chain
from typing import TypeGuard

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.rewards.code_arguments import protect_arguments

# Published tests use these without importing them, because their own solution or their harness does.
_COMMON_IMPORTS = {
    **{name: f"from collections import {name}" for name in ("Counter", "OrderedDict", "defaultdict", "deque")},
    **{name: f"from math import {name}" for name in ("inf", "isclose", "nan", "pi", "sqrt")},
    **{name: f"from typing import {name}" for name in ("Any", "Dict", "List", "Optional", "Tuple")},
    **{name: f"import {name}" for name in ("numpy", "pytest")},
    "Decimal": "from decimal import Decimal",
    "Fraction": "from fractions import Fraction",
    "deepcopy": "from copy import deepcopy",
    "np": "import numpy as np",
}
# Tests that use one of these would fail a right program, because that runs in another process.
_UNSUPPORTED = {
    "patch a module": r"\bmock\.patch\b|\bmock import .*\bpatch\b|\bmonkeypatch\.",
    "capture output": r"\bredirect_std(out|err)\b|\bsys\.std(in|out) *=[^=]|\bcap(sys|fd)\.|\.assertLogs\(",
    "use threads or asyncio": r"(?m)^[ \t]*(import|from) (asyncio|threading|concurrent)\b|\basync def ",
    "use a library's objects": r"(?m)^[ \t]*(import|from) (pandas|matplotlib|sklearn|torch|tensorflow)\b",
}
_FIXTURES = re.compile(r"@(pytest\.)?fixture\b|\bdef (setup_(function|class|module)|setUpModule)\(")
_SKIPPED = re.compile(r"(pytest\.mark\.(skip|xfail)|unittest\.(skip|expectedFailure))\b")
_HAS_EFFECTS_ON_IMPORT = ("antigravity", "this")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_LONGEST_TEXT = 300
_Definition = ast.FunctionDef | ast.ClassDef


@dataclass(frozen=True, kw_only=True)
class FunctionTests:
    """Tests that use what a program defines.

    Attributes:
        count: The number of tests.
        tests: Their source, in which each reports to the referee.
        imports: What they import. It runs before the program does.
        names: What the program must define, unless it defines one of the `alternatives`.
        prompt: The code that the program may continue.
        preamble: Its imports and definitions. The tests and the program each run their own copy.
        calls: The JSON of tests that are given as arguments and results.
        may_wrap_results: Whether those results may each be wrapped in a list, as in APPS.
    """

    count: int
    tests: str
    imports: str = ""
    names: tuple[str, ...]
    alternatives: tuple[str, ...] = ()
    prompt: str = ""
    preamble: str = ""
    calls: str = ""
    may_wrap_results: bool = False


@lru_cache(maxsize=1024)
def tests_from_source(sources: tuple[str, ...], entry_point: str, prompt_code: str) -> FunctionTests:
    """Return the tests that these pieces of source make up. Raise a `UsageError` if they cannot judge a program."""
    _require_supported("\n".join(sources))
    harness = _RemoveHarness()
    statements = [harness.visit(statement) for source in sources for statement in _statements_of(source)]
    _require_no_slips(statements)
    statements += _calls_of_uncalled_tests(statements, entry_point)
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    statements = [each for each in statements if each not in imports]

    prompt = _definitions_in_prompt(prompt_code)
    names, missing_imports = _divide_names([*imports, *statements], prompt, entry_point, harness.imported_names)

    count = _mark_tests(statements)
    require(count, "The tests hold no assertion.")
    protect_arguments(statements, names)
    return FunctionTests(
        count=count,
        tests=_source_of(statements),
        imports="\n".join([_source_of(imports), *missing_imports]),
        names=tuple(sorted(names)),
        prompt=prompt_code if prompt else "",
        preamble=_source_of(prompt),
    )


def _require_supported(source: str) -> None:
    for action, pattern in _UNSUPPORTED.items():
        if found := re.search(pattern, source):
            raise UsageError(
                f"The tests {action} (`{found[0].strip()}`), which cannot reach the program's own process."
            )
    require(not _FIXTURES.search(source), "The tests have fixtures, which are not run. Call a function in each test.")


def _require_no_slips(statements: list[ast.stmt]) -> None:
    """Refuse the typing mistakes by which a test is valid Python, and passes any program."""
    bodies = [statements, *(check.body for check in filter(_is_check, statements))]
    for statement in chain.from_iterable(bodies):
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            raise UsageError(f"The test `{_excerpt(statement)}` lacks its `assert`.")
    for node in _nodes(statements):
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple):
            raise UsageError(f"`{_excerpt(node)}` asserts a tuple, which is always true. Remove its parentheses.")


def _parse(source: str) -> list[ast.stmt]:
    with warnings.catch_warnings(action="ignore"):  # Old tests have invalid escapes in their strings.
        return ast.parse(source).body


def _statements_of(source: str) -> list[ast.stmt]:
    if source.lstrip("\r\n")[:1].isspace():
        source = textwrap.dedent(source)
    try:
        return _parse(source)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"The tests are not valid Python: {error}. They start with {source[:100]!r}.") from None


def _source_of(statements: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, statements))


def _nodes(trees: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for tree in trees for node in ast.walk(tree))


def _names_among(trees: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in _nodes(trees) if isinstance(node, ast.Name)}


def is_code(prompt: str) -> bool:
    """Return whether a prompt is the start of a program, and not a task in words."""
    return bool(_definitions_in_prompt(prompt))


def _definitions_in_prompt(prompt_code: str) -> list[ast.stmt]:
    """Return a prompt's code without its examples, and with a body for a function that it leaves open."""
    start = prompt_code.rstrip()
    for source in (prompt_code, f"{start} pass", f"{start}\n{' ' * 16}pass"):
        with suppress(SyntaxError, ValueError):
            statements = _parse(source)
            if any(isinstance(each, _Definition | ast.Import | ast.ImportFrom) for each in statements):
                return [each for each in statements if not _is_example(each)]
    return []


def _is_example(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return bool(_names_among([statement]) & {"print"})
    if isinstance(statement, ast.If):
        return "__name__" in _names_among([statement.test])
    return isinstance(statement, ast.Assert)


# The calls that a test runner would make


class _RemoveHarness(ast.NodeTransformer):
    """Removes what imports the module `solution` or starts a test runner, and notes the names that were imported."""

    def __init__(self) -> None:
        self.imported_names: set[str] = set()
        self._module_names: set[str] = set()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.module != "solution":
            return node
        self.imported_names.update(alias.name for alias in node.names)
        renamings = [f"{alias.asname} = {alias.name}" for alias in node.names if alias.asname]
        return _parse(f"if True: {'; '.join(renamings) or 'pass'}")[0]

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        self._module_names.update(alias.asname or alias.name for alias in node.names if alias.name == "solution")
        node.names = [alias for alias in node.names if alias.name != "solution"]
        return node if node.names else ast.Pass()

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in self._module_names:
            self.imported_names.add(node.attr)
            return ast.Name(node.attr, node.ctx)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if re.match(r"((sys\.)?exit\()?(unittest|pytest)\.main\(|(sys\.)?exit\(0?\)", ast.unparse(node)):
            return ast.Pass()
        return self.generic_visit(node)


def _calls_of_uncalled_tests(statements: list[ast.stmt], entry_point: str) -> list[ast.stmt]:
    """Return the calls that HumanEval's harness, pytest or unittest would make. Without them any program would pass."""
    referred_to = _names_among(statements)
    classes = {each.name: each for each in statements if isinstance(each, ast.ClassDef)}
    calls = []
    for definition in statements:
        if isinstance(definition, ast.ClassDef) and _is_test_class(definition, classes, referred_to):
            for method in _test_methods(definition, classes).values():
                _require_no_arguments(method, allowed=1)
                calls.append(f"_referee.run_method({definition.name}, {method.name!r})")
        if not isinstance(definition, ast.FunctionDef) or definition.name in referred_to:
            continue
        if definition.name == "check" or _is_test_function(definition):
            takes_candidate = definition.name in ("check", "test") or _required_arguments(definition) == ["candidate"]
            if entry_point and takes_candidate and len(_required_arguments(definition)) == 1:
                calls.append(f"{definition.name}({entry_point})")
            else:
                _require_no_arguments(definition, allowed=0)
                calls.append(f"_referee.run_function({definition.name})")
    return _statements_of("\n".join(calls))


def _is_test_class(definition: ast.ClassDef, classes: dict[str, ast.ClassDef], referred_to: set[str]) -> bool:
    """Return whether to run a class's tests. unittest's are always run, because its runners swallow failures."""
    if _is_skipped(definition):
        return False
    is_unittest = any("TestCase" in ast.unparse(base) for base in definition.bases)
    is_a_base = definition.name in _names_among(base for each in classes.values() for base in each.bases)
    return (is_unittest and not is_a_base) or definition.name not in referred_to


def _test_methods(definition: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> dict[str, ast.FunctionDef]:
    """Return a class's tests by name, with those that it inherits."""
    others = {name: each for name, each in classes.items() if name != definition.name}
    methods = {}
    for base in sorted(_names_among(definition.bases) & others.keys()):
        methods.update(_test_methods(others[base], others))
    return methods | {method.name: method for method in filter(_is_test_function, definition.body)}


def _is_test_function(statement: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    return isinstance(statement, ast.FunctionDef) and statement.name.startswith("test") and not _is_skipped(statement)


def _is_skipped(definition: _Definition) -> bool:
    return any(_SKIPPED.match(ast.unparse(decorator)) for decorator in definition.decorator_list)


def _required_arguments(function: ast.FunctionDef) -> list[str]:
    """Return the arguments that have no default, and that no `parametrize` fills."""
    filled = set()
    for decorator in function.decorator_list:
        if isinstance(decorator, ast.Call) and ast.unparse(decorator.func).endswith("parametrize") and decorator.args:
            filled.update(re.findall(r"\w+", ast.unparse(decorator.args[0])))
    arguments = function.args.args[: len(function.args.args) - len(function.args.defaults)]
    return [argument.arg for argument in arguments if argument.arg not in filled]


def _require_no_arguments(function: ast.FunctionDef, allowed: int) -> None:
    require(
        len(_required_arguments(function)) <= allowed,
        f"Nothing calls the tests' `{function.name}`, which takes arguments. pytest's fixtures are not run. If it "
        "takes the function that is tested, name that in the column `entry_point`.",
    )


# Which names are the program's


def _divide_names(
    statements: list[ast.stmt], prompt: list[ast.stmt], entry_point: str, imported: set[str]
) -> tuple[set[str], list[str]]:
    """Return the names that the tests take from the program, and imports for those that they take from libraries.

    Args:
        statements: The tests.
        prompt: The prompt's code.
        entry_point: The row's, or "".
        imported: The names that the tests import from the module `solution`.
    """
    own_names, used_names = _global_names(statements)
    targets = _targets(entry_point, prompt)
    if entry_point:
        require(own_names.isdisjoint(targets[:1]), f"The tests define `{entry_point}`, so no program would be tested.")
    helpers = _global_names(prompt)[0].difference(targets)
    unbound = used_names - own_names - helpers - {"_referee"}
    asked_for = unbound & {*targets, *imported}
    libraries = _library_imports(unbound - asked_for, statements)
    guessed = unbound - asked_for - libraries.keys() - set(dir(builtins))
    for name in guessed & _JSON_CONSTANTS.keys():
        raise UsageError(f"The tests use `{name}`, which in Python is `{_JSON_CONSTANTS[name]}`.")
    if entry_point and "*" not in imported:  # The program may still have to define classes, such as a tree's nodes.
        _require_no_missing_helper(name for name in guessed if not name[0].isupper())
    _require_no_missing_helper(guessed & _assertion_helpers(statements))

    names = asked_for | guessed
    if not names:  # The task's function has a name such as `sum` or `Counter`.
        names = _first_callee(statements, unbound)
    require(names, "The tests use no function or class that a program could define.")
    bases = _names_among(base for node in _nodes(statements) if isinstance(node, ast.ClassDef) for base in node.bases)
    require(bases.isdisjoint(names), "The tests derive a class from the program's, which is in another process.")
    return names, [line for name, line in libraries.items() if name not in names]


def _require_no_missing_helper(names: Iterable[str]) -> None:
    for name in sorted(names):
        raise UsageError(
            f"The tests use `{name}`, which neither they nor the column `prompt` define. Define it there. If the "
            f"program is to define it, start the tests with `from solution import {name}`."
        )


def _assertion_helpers(statements: list[ast.stmt]) -> set[str]:
    """Return the names that do the asserting, as `test` does in `test.assert_equals(...)`."""
    attributes = [node for node in _nodes(statements) if isinstance(node, ast.Attribute)]
    owners = {ast.unparse(node.value) for node in attributes if node.attr.startswith("assert")}
    return owners | {name for name in _names_among(statements) if name.startswith("assert") or name == "approx"}


def _targets(entry_point: str, prompt: list[ast.stmt]) -> list[str]:
    """Return the names that the task asks for: the entry point or the prompt's last definition, and its empty ones."""
    definitions = [statement for statement in prompt if isinstance(statement, _Definition)]
    targets = re.findall(r"^\w+", entry_point) or [definition.name for definition in definitions[-1:]]
    for definition in definitions:
        functions = [node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef)]
        if any(all(map(_is_placeholder, function.body)) for function in functions):
            targets.append(definition.name)
    return targets


def _is_placeholder(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Raise):
        return "NotImplementedError" in _names_among([statement])
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass)


def _global_names(statements: Sequence[ast.stmt]) -> tuple[set[str], set[str]]:
    """Return the global names that these statements bind, and those that they use."""
    try:
        tables = [symtable.symtable(_source_of(statements), "tests", "exec")]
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
            bound.update(_public_names(str(statement.module)))
    return bound, used


def _public_names(module_name: str) -> list[str]:
    """Return what `from module import *` binds. Only the standard library is imported here to find that out."""
    if module_name in sys.stdlib_module_names and module_name not in _HAS_EFFECTS_ON_IMPORT:
        with suppress(ImportError):
            import_module(module_name)
    module = sys.modules.get(module_name)
    return list(getattr(module, "__all__", dir(module)))


def _library_imports(unbound: set[str], statements: list[ast.stmt]) -> dict[str, str]:
    """Return an import for each name that the tests take from a library without importing it."""
    attributes = [node for node in _nodes(statements) if isinstance(node, ast.Attribute)]
    owners = {node.value.id for node in attributes if isinstance(node.value, ast.Name)}
    imports = {name: f"import {name}" for name in sorted(unbound & owners & sys.stdlib_module_names)}
    return imports | {name: line for name, line in _COMMON_IMPORTS.items() if name in unbound}


def _first_callee(statements: list[ast.stmt], unbound: set[str]) -> set[str]:
    """Return the name of the first function that the tests call and do not define. Built-in types come last."""
    helpers = [each for each in statements if isinstance(each, ast.FunctionDef) and not _is_test_function(each)]
    ordered = [each for each in statements if each not in helpers] + helpers
    calls = [node for node in _nodes(_parse(_source_of(ordered))) if isinstance(node, ast.Call)]
    calls.sort(key=lambda call: (call.end_lineno, call.end_col_offset))
    callees = [call.func.id for call in calls if isinstance(call.func, ast.Name) and call.func.id in unbound]
    callees.sort(key=lambda name: isinstance(getattr(builtins, name, None), type))
    return set(callees[:1])


# Reporting to the referee


def _mark_tests(statements: list[ast.stmt]) -> int:
    """Have each test report to the referee, and return their number.

    A test is a statement that asserts something or calls a function that does, at the top level or in `check`.
    """
    checks = list(filter(_is_check, statements))
    bodies = [statements, *(check.body for check in checks)]
    helpers = [each for body in bodies for each in body if isinstance(each, _Definition) and each not in checks]
    asserting: set[str] = set()
    while found := {each.name for each in helpers if each.name not in asserting and _asserts(each, asserting)}:
        asserting |= found  # One helper may call another.

    count = 0
    for body in bodies:
        for index, statement in enumerate(body):
            if not isinstance(statement, _Definition) and _asserts(statement, asserting):
                body[index] = _inside(f"_referee.test({count}, {_excerpt(statement)!r})", statement)
                count += 1
    statements[:] = map(_MarkAssertions().visit, statements)
    return count


def _is_check(statement: ast.stmt) -> TypeGuard[ast.FunctionDef]:
    return isinstance(statement, ast.FunctionDef) and statement.name == "check" and len(statement.args.args) == 1


def _asserts(statement: ast.stmt, asserting: set[str]) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Assert) and not (isinstance(node.test, ast.Constant) and node.test.value):
            return True
        if isinstance(node, ast.Attribute) and (node.attr.startswith("assert") or node.attr in ("raises", "fail")):
            return True
        if isinstance(node, ast.Name) and (node.id in asserting or node.id.startswith("assert_")):
            return True
        if isinstance(node, ast.Raise):
            return True
    return False


class _MarkAssertions(ast.NodeTransformer):
    """Gives each assertion its text, and keeps the program from changing what its expected value is computed from."""

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        conditions = [node.test]
        if isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And):  # The next may check the changes.
            conditions = node.test.values
        parts = [_keeping_arguments(ast.Assert(each, node.msg), ast.walk(each)) for each in conditions]
        return _inside(f"_referee.assertion({_excerpt(node)!r})", *parts)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return _keeping_arguments(node, [node.value])


def _keeping_arguments(statement: ast.stmt, expressions: Iterable[ast.AST]) -> ast.stmt:
    if any(map(_reuses_an_argument, expressions)):
        return _inside("_referee.keeping_arguments()", statement)
    return statement


def _reuses_an_argument(node: ast.AST) -> bool:
    """Return whether an expression is like `f(x) == sorted(x)` or `assertEqual(x, f(x))`."""
    operands = []
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
        operands = [node.left, node.comparators[0]]
    elif isinstance(node, ast.Call) and not ast.unparse(node.func).endswith(("assertIs", "assertIsNot")):
        operands = node.args[:2]
    if len(operands) < 2:
        return False
    for operand, other in (operands, operands[::-1]):
        calls = [each for each in ast.walk(operand) if isinstance(each, ast.Call)]
        arguments = _names_among(argument for call in calls for argument in (*call.args, *call.keywords))
        if not arguments:
            continue
        other_names = _names_among([other])
        # In `pop(x) == pop(x) + 1`, the second call must see what the first has done.
        is_called_again = _names_among(call.func for call in calls) <= other_names
        if arguments & other_names and not is_called_again:
            return True
    return False


def _inside(context: str, *statements: ast.stmt) -> ast.With:
    return ast.With([ast.withitem(ast.parse(context, mode="eval").body)], list(statements), lineno=0)


def _excerpt(statement: ast.stmt) -> str:
    """Return a statement for a failure's text. Where we have added the call of a test, that is the test's name."""
    text = ast.unparse(statement)
    if text.startswith("_referee.run_"):
        return ".".join(re.findall(r"\w+", text.partition("(")[2]))
    return text[:_LONGEST_TEXT]
