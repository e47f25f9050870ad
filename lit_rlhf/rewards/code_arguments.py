"""Finds the calls whose result the tests compare with something that they compute from an argument afterwards.

A program that empties `x` would pass `r = f(x); assert r == sorted(x)`, so such a call gets a copy of `x`. But
`n = f(x); assert x[:n] == [1, 2]` tests a function that works in place, and needs `x` itself. To tell the two apart,
this follows each result and each argument through the tests' variables to the assertions. A call stays as it is
wherever the tests show that they expect a change.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import or_

_OPERATORS_OF_CALLS: dict[str, type[ast.cmpop]] = {
    "assertIs": ast.Is,
    "assertIsNot": ast.IsNot,
    "assertIn": ast.In,
    "assertNotIn": ast.NotIn,
    "assertNotEqual": ast.NotEq,
    "assertLess": ast.Lt,
    "assertGreater": ast.Gt,
    "assertLessEqual": ast.LtE,
    "assertGreaterEqual": ast.GtE,
}
_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.Is: ast.IsNot,
    ast.In: ast.NotIn,
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
}
_OPPOSITES |= {opposite: operator for operator, opposite in _OPPOSITES.items()}
_EQUALITIES = ("equal", "equals", "close")  # As in `assertListEqual`, `np.array_equal` and `math.isclose`.


@dataclass(eq=False)
class _Argument:
    """A variable, or a part of one, that one call passes to the program.

    Attributes:
        function: The name of what is called.
        is_compared: Whether an assertion compares the call's result with something that is computed from it.
        needs_changes: Whether the tests may rely on what this call changes.
        is_identity_tested: Whether they assert that the result is another object.
    """

    call: ast.Call
    expression: ast.expr
    function: str
    is_compared: bool = False
    needs_changes: bool = False
    is_identity_tested: bool = False


@dataclass(frozen=True)
class _Origin:
    """What a value was computed from: the results of these calls, and these arguments after their calls."""

    results: frozenset[ast.Call] = frozenset()
    arguments: frozenset[_Argument] = frozenset()

    def __or__(self, other: "_Origin") -> "_Origin":
        return _Origin(self.results | other.results, self.arguments | other.arguments)


def protect_arguments(statements: list[ast.stmt], program_names: set[str]) -> None:
    """Rewrite the calls that must not change an argument, so that the referee gives the program a copy of it."""
    flow = _Flow(statements, program_names)
    flow.run(statements)
    for earlier, later in reversed(flow.passed_again):
        if later.needs_changes or not later.is_compared:  # It may be tested on what the earlier call has left.
            earlier.needs_changes = True
    for argument in flow.arguments:
        if argument.is_compared and not argument.needs_changes and argument.function not in flow.in_place:
            call = argument.call
            method = ast.Attribute(ast.Name("_referee"), "on_copies")
            call.func = ast.Call(
                method, [call.func, ast.Constant(argument.is_identity_tested), argument.expression], []
            )


class _Flow:
    """Reads tests once from top to bottom, and notes what they do with the program's arguments and results.

    Attributes:
        in_place: The functions of which some test looks at an argument for its own sake.
        passed_again: Pairs of an earlier and a later call's argument that are the same variable.
    """

    def __init__(self, statements: list[ast.stmt], program_names: set[str]) -> None:
        self.arguments: list[_Argument] = []
        self.in_place: set[str] = set()
        self.passed_again: list[tuple[_Argument, _Argument]] = []
        self._helpers = {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
        self._program_names = set(program_names)
        self._variables: dict[str, _Origin] = {}
        self._latest_argument: dict[str, _Argument] = {}
        self._owners: dict[str, list[ast.expr]] = {}  # After `for x in cases`, a change of `x` is one of `cases`.
        self._calls: dict[ast.Call, list[_Argument]] = {}
        self._is_in_helper = False

    def run(self, statements: Iterable[ast.AST]) -> None:
        for statement in statements:
            self._run_one(statement)

    def _run_one(self, statement: ast.AST) -> None:
        match statement:
            case ast.FunctionDef():
                self._run_function(statement)
            case ast.Assert(test=condition):
                self._assert(condition)
            case ast.Return(value=ast.expr() as condition) if self._is_in_helper:
                self._assert(condition)
            case ast.If(test=condition, body=[*_, ast.Raise() | ast.Return(value=ast.Constant(value=False))]):
                self._assert(condition, is_negated=True)
                self.run(statement.orelse)
            case ast.Assign(targets=targets, value=value):
                self._assign(targets, value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign([target], value)
            case ast.AugAssign(target=target, value=value):
                self._add_to(target, self._origin(value))
            case ast.For(target=target, iter=values):
                self._assign([target], values)
                self.run([*statement.body, *statement.orelse])
            case ast.While(test=condition):
                self.run([condition, *statement.body, *statement.orelse])
                self._expect_changes(self._origin(condition))  # As in `while heap: pop(heap)`.
            case ast.Expr(value=ast.Call() as call):
                self._run_call(call)
            case ast.expr():
                self._origin(statement)
            case _:
                self.run(ast.iter_child_nodes(statement))

    def _run_function(self, function: ast.FunctionDef) -> None:
        """Read a test or a helper. A parameter that it calls is the program, as `candidate` is."""
        parameters = {each.arg for each in function.args.args}
        callees = [node.func for node in ast.walk(function) if isinstance(node, ast.Call)]
        called = {callee.id for callee in callees if isinstance(callee, ast.Name)}
        self._program_names |= parameters & called
        outer = self._variables
        self._variables = {name: origin for name, origin in outer.items() if name not in parameters}
        self.run(function.body)
        self._variables = outer
        self._latest_argument = {}
        self._owners = {}

    def _run_call(self, call: ast.Call) -> None:
        """Read a call whose result is not used. It may assert something, or add to a container."""
        is_assertion = _last_name(call.func).startswith("assert") or _variable_of(call.func) in self._helpers
        if is_assertion:
            self._assert(call)
            return
        origin = self._origin(call)
        if isinstance(call.func, ast.Attribute) and call not in self._calls:
            self._add_to(call.func.value, origin)

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        origin = self._origin(value)
        callee = value.func if isinstance(value, ast.Call) else value
        may_be_callable = _variable_of(callee) in self._program_names and not origin.arguments
        for target in targets:
            if isinstance(target, ast.Subscript):
                self._add_to(target, origin)
                continue
            for node in ast.walk(target):
                if isinstance(getattr(node, "ctx", None), ast.Store) and (name := _variable_of(node)):
                    self._variables[name] = origin
                    self._latest_argument.pop(name, None)
                    self._owners[name] = _owners_of(value)
                    if may_be_callable and not getattr(value, "args", None):  # As in `s = Solution()`.
                        self._program_names.add(name)

    def _add_to(self, container: ast.expr, origin: _Origin) -> None:
        name = _variable_of(container)
        if name:
            self._variables[name] = self._variables.get(name, _Origin()) | origin

    # Where a value comes from

    def _origin(self, node: ast.AST) -> _Origin:
        if isinstance(node, ast.Constant):
            return _Origin()
        if isinstance(node, ast.Call) and _variable_of(node.func) in self._program_names:
            return self._call_program(node)
        if isinstance(node, ast.Subscript):  # In `x[:n]`, the result `n` only says where to look.
            return self._origin(node.value)
        if isinstance(node, ast.Name | ast.Attribute) and _variable_of(node) in self._variables:
            return self._variables[_variable_of(node)]
        self._bind_loops(node)
        return self._joined(ast.iter_child_nodes(node))

    def _joined(self, nodes: Iterable[ast.AST]) -> _Origin:
        origin = _Origin()
        for node in nodes:
            origin |= self._origin(node)
        return origin

    def _bind_loops(self, node: ast.AST) -> None:
        for loop in getattr(node, "generators", ()):
            self._assign([loop.target], loop.iter)

    def _call_program(self, call: ast.Call) -> _Origin:
        inputs = self._joined([call.func, *call.args, *call.keywords])
        if call not in self._calls:
            self._calls[call] = []
            for expression in [*call.args, *(keyword.value for keyword in call.keywords)]:
                self._note_argument(call, expression)
        return _Origin(inputs.results | {call})

    def _note_argument(self, call: ast.Call, expression: ast.expr) -> None:
        name = _variable_of(expression)
        if not name or any(isinstance(node, ast.Call) for node in ast.walk(expression)):
            return
        argument = _Argument(call, expression, _last_name(call.func))
        self.arguments.append(argument)
        self._calls[call].append(argument)
        if name in self._latest_argument:
            self.passed_again.append((self._latest_argument[name], argument))
        self._latest_argument[name] = argument
        for holder in [expression, *self._owners.get(name, ())]:
            self._add_to(holder, _Origin(arguments=frozenset([argument])))

    # What an assertion shows

    def _assert(self, condition: ast.expr, *, is_negated: bool = False) -> None:
        match condition:
            case ast.BoolOp(values=conditions):
                for each in conditions:
                    self._assert(each, is_negated=is_negated)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                self._assert(operand, is_negated=not is_negated)
            case ast.Compare(left=first, ops=operators, comparators=others):
                for operator, (left, right) in zip(operators, pairwise([first, *others]), strict=True):
                    kind = type(operator)
                    self._compare(left, _OPPOSITES.get(kind, kind) if is_negated else kind, right)
            case ast.Call(func=ast.Name(id="all" | "any"), args=[ast.GeneratorExp() | ast.ListComp() as items]):
                self._bind_loops(items)
                self._assert(items.elt, is_negated=is_negated)
            case ast.Call(func=ast.Name(id=name)) if name in self._helpers and not self._is_in_helper:
                self._assert_by_helper(self._helpers[name], condition)
            case ast.Call(func=function, args=[inner, *_]) if _last_name(function) in ("assertTrue", "assertFalse"):
                self._assert(inner, is_negated=_last_name(function) == "assertFalse")
            case ast.Call(func=function, args=[left, right, *_]) if operator_kind := _operator_of(function):
                self._compare(left, operator_kind, right)
            case _:
                self._note_use(self._origin(condition), is_comparison=False)

    def _assert_by_helper(self, helper: ast.FunctionDef, call: ast.Call) -> None:
        """Read a helper's body again, with what this call passes to it."""
        given = dict(zip((each.arg for each in helper.args.args), call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        origins = {name: self._origin(value) for name, value in given.items()}
        joined = reduce(or_, origins.values(), _Origin())
        if not joined.results:
            self._expect_changes(joined)
        if not (joined.results and joined.arguments):
            return
        outer = self._variables
        self._variables = outer | origins
        self._is_in_helper = True
        self.run(helper.body)
        self._is_in_helper = False
        self._variables = outer

    def _compare(self, left: ast.expr, operator: type[ast.cmpop], right: ast.expr) -> None:
        left_origin = self._origin(left)
        right_origin = self._origin(right)
        both = left_origin | right_origin
        related = [argument for argument in both.arguments if argument.call in both.results]
        if operator is ast.IsNot:
            for argument in related:
                argument.is_identity_tested = True
            return
        for side, other, other_origin in ((left, right, right_origin), (right, left, left_origin)):
            if operator is ast.Eq and other_origin == _Origin() and not _is_trivial(side, other):
                self._note_fixed_value(side, both)
                return
        is_plain_comparison = operator in (ast.Eq, ast.LtE, ast.GtE)
        is_membership = operator is ast.In and not left_origin.results  # As in `all(item in r for item in x)`.
        is_tolerance = operator is ast.Lt and right_origin == _Origin()  # As in `abs(r - sum(x)) < 1e-6`.
        self._note_use(both, is_comparison=is_plain_comparison or is_membership or is_tolerance)

    def _note_fixed_value(self, expression: ast.expr, origin: _Origin) -> None:
        """Note an assertion such as `x + [r] == [1, 2]` or `r == 3`, which no change of an argument helps to pass."""
        self._expect_changes(origin)
        if isinstance(expression, ast.Name):
            for call in origin.results:
                for argument in self._calls[call]:
                    argument.needs_changes = True

    def _note_use(self, origin: _Origin, *, is_comparison: bool) -> None:
        if not origin.results:
            self._expect_changes(origin)
        for argument in origin.arguments:
            if argument.call in origin.results and is_comparison:
                argument.is_compared = True
            elif argument.call in origin.results:  # `r is x`, `r in x` and `r not in x` may be about the change.
                argument.needs_changes = True

    def _expect_changes(self, origin: _Origin) -> None:
        self.in_place.update(argument.function for argument in origin.arguments)


def _variable_of(node: ast.AST) -> str:
    """Return the variable that an expression such as `cases[0]`, `self.items` or `Solution().f` starts from, or ""."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return f"self.{name}"
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Starred(value=inner) | ast.Call(func=inner):
            return _variable_of(inner)
    return ""


def _owners_of(value: ast.expr) -> list[ast.expr]:
    """Return the containers that a variable is, or is a part of, if it is assigned this value or loops over it."""
    match value:
        case ast.Call(func=ast.Name(id="zip" | "enumerate"), args=containers):
            return containers
        case ast.Call() | ast.Subscript(slice=ast.Slice()):
            return []
    return [value]


def _last_name(function: ast.expr) -> str:
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _operator_of(function: ast.expr) -> type[ast.cmpop] | None:
    """Return the comparison that a library's function makes of its first two arguments."""
    name = _last_name(function)
    if name in _OPERATORS_OF_CALLS:
        return _OPERATORS_OF_CALLS[name]
    if name.lower().endswith(_EQUALITIES):
        return ast.Eq
    return None


def _is_trivial(expression: ast.expr, expected: ast.expr) -> bool:
    """Return whether an expected value says nothing by itself, as in `len(r) - len(x) == 0` or `ok == True`."""
    if not isinstance(expected, ast.Constant):
        return False
    is_a_difference = isinstance(expression, ast.BinOp) and isinstance(expression.op, ast.Sub)
    return isinstance(expected.value, bool) or (is_a_difference and expected.value == 0)
