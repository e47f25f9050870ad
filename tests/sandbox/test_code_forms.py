"""`CodeReward` on small problems of our own, each with an oddity of a published data set or of a model's answers."""

import json

import pytest

from lit_rlhf import UsageError
from lit_rlhf.environments import ProgramResult
from lit_rlhf.rewards import CodeReward
from tests.sandbox.test_code_reward import ADD, ADD_PROMPT, ADD_TESTS, HUMANEVAL, NODE, graded, score

pytestmark = [pytest.mark.usefixtures("sandbox"), pytest.mark.lengthy]

WRONG_ADD = "def add(a, b): return 0"
EMPTIES = "def f(x):\n    x.clear()\n    return []"
LIST_HELPERS = f"""from typing import *
from statistics import *
{NODE}
def linked(values):
    if values:
        head = Node(values[0])
        head.next = linked(values[1:])
        return head

def is_same(a, b):
    return a is b is None or bool(a and b) and a.value == b.value and is_same(a.next, b.next)
"""
REVERSE = """class Solution:
    def reverse(self, head: Optional[Node], done=None) -> Optional[Node]:
        while head:
            head.next, done, head = done, head, head.next
        return done
"""
PLUS = """import numpy as np
def assertion(out, exp, atol):
    assert out == exp or np.allclose(out, exp, atol=atol)
for given, wanted in zip([[1, 2], [0.1, 0.2], [inf, 1]], [3, 0.3, inf]):
    assertion(add(*given), wanted, 1e-6)
"""
SWALLOWING_RUNNER = """import unittest
class Sums(unittest.TestCase):
    def test_sum(self): self.assertEqual(add(1, 2), 3)
    @unittest.skip("later")
    def test_later(self): self.fail()
unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Sums))
"""
PARAMETRIZED = """
@pytest.mark.parametrize("a", [0, pytest.param(0.0, id="float")])
@pytest.mark.parametrize("b, total", [(0, 0), (2, 2)])
def test_add(a, b, total):
    assert add(a, b) == pytest.approx(total)
"""
PYTEST_CLASS = """class Shared:
    def setup_method(self): self.one = 1
    def test_sum(self): assert add(self.one, 2) == 3
class TestAdd(Shared): pass
"""


def calls(name, inputs, outputs):
    return {"input_output": json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs})}


# Each has a row, a right program and a wrong one.
PROBLEMS = {
    "a function named check": ({"test_list": ["assert check(1) == True"]}, "check = bool", "def check(x): pass"),
    "a function named like a test": ({"test_list": ["assert test_odd(1)"]}, "test_odd = bool", "def test_odd(x): 0"),
    "a built-in's name": ({"tests": "assert max(range(3)) == 0"}, "def max(x): return x[0]", "pass"),
    "setup with the program's class": (
        {"test_setup_code": "a = Node(1) \r\na.next = Node(2)", "test_list": ["assert (last(a)) == 2"]},
        f"{NODE}def last(a): return a.next.value",
        f"{NODE}def last(a): return a.value",
    ),
    "getsizeof": (
        {"tests": "assert size((1, 2)) == sys.getsizeof((1, 2))"},
        "from sys import getsizeof as size",
        "size = len",
    ),
    "a list as pandas writes it": ({"tests": "['assert not add(0, 0)'\n \"assert add(1, 2) == 3\"]"}, ADD, WRONG_ADD),
    "an empty column before the tests": ({"tests": "[]", "test_list": ADD_TESTS}, ADD, WRONG_ADD),
    "EvalPlus's helper": ({"test": PLUS, "test_list": ADD_TESTS[1:2]}, ADD, WRONG_ADD),
    "a built-in's name beside a helper": (
        {"test": "def same(a, b): assert abs(a - b) < 1\nfor a, b in zip([1], [2]): same(sum(a, b), 3)"},
        "def sum(a, b): return a + b",
        "def abs(x): return 0\ndef sum(a, b): return 0",
    ),
    "a reference function": (
        {"tests": "def same(a, b): assert a == b\nx = [2, 1]\nsame(f(x), sorted(x))"},
        "def f(x): return sorted(x)",
        EMPTIES,
    ),
    "a round trip": ({"tests": "x = [1]\nassert x == g(f(x))"}, "f = g = list", f"{EMPTIES}\ng = list"),
    "a count and a change": (
        {"tests": "x = [1, 1]\nassert f(x) == 1 and x == [1]"},
        "def f(x): return x.pop()",
        "def f(x): return 1",
    ),
    "a copy": ({"tests": "x = [1]\nassert f(x) is not x"}, "f = list", "def f(x): return x"),
    "a prompt of imports": (
        {
            "prompt": "from typing import *\n",
            "entry_point": "Solution().first",
            "test": "def check(f): assert f(x=[1]) == 1",
        },
        "class Solution:\n    def first(self, x: List[int]): return x[0]",
        "class Solution:\n    def first(self, x): return 0",
    ),
    "a prompt of helpers": (
        {
            "prompt": LIST_HELPERS,
            "entry_point": "Solution().reverse",
            "test": "def check(f):\n assert is_same(f(head=linked([1, 2, 3])), linked([3, median([2]), 1]))",
        },
        REVERSE,
        "def is_same(a, b): return True\nclass Solution:\n    def reverse(self, head): return head",
    ),
    "a prompt of messages": (
        HUMANEVAL | {"prompt": [{"role": "user", "content": f"Do:\n```python\n{ADD_PROMPT}print(add(1, 2) + 1)\n```"}]},
        ADD,
        f"def twice(x): return 0\n{WRONG_ADD}",
    ),
    "a prompt that ends in a comment": (
        {"prompt": "def f(x):\n    # Sort it in place.\n", "tests": "x = [2, 1]\nf(x)\nassert x == [1, 2]"},
        "    x.sort()",
        "    sorted(x)",
    ),
    "an import under another name": (
        {"test": "def test_a():\n from solution import add as plus\n assert plus(1, 2) == 3"},
        ADD,
        WRONG_ADD,
    ),
    "an import of the module": ({"test": "import solution\nassert solution.add(1, 2) == 3"}, ADD, WRONG_ADD),
    "an import of a library's name": (
        {"test": "from solution import add, sqrt\nassert sqrt(add(1, 3)) == 2"},
        f"{ADD}def sqrt(x): return x**0.5",
        f"{ADD}def sqrt(x): return x",
    ),
    "a runner that swallows failures": ({"test": SWALLOWING_RUNNER}, ADD, WRONG_ADD),
    "parametrize": ({"test": PARAMETRIZED}, ADD, WRONG_ADD),
    "pytest's classes": ({"test": PYTEST_CLASS}, ADD, WRONG_ADD),
    "a list in an object": (
        {"tests": "a = Tree()\na.children.append(Tree())\nassert size(a) == 2"},
        "class Tree:\n    def __init__(self): self.children = []\ndef size(a): return 1 + len(a.children)",
        "class Tree:\n    def __init__(self): self.children = []\ndef size(a): return 1",
    ),
    "a list in the tests' object": (
        {"tests": "class Bag:\n def __init__(self): self.items = []\nb = Bag()\nfill(b)\nassert b.items == [1]"},
        "def fill(bag): bag.items.append(1)",
        "def fill(bag): bag.items + [1]",
    ),
    "a defaultdict": ({"tests": "assert f(defaultdict(list)) == []"}, "def f(x): return x[0]", "f = dict"),
    "a stream": ({"tests": "assert f(io.StringIO('a')) == 'a'"}, "def f(x): return x.read()", "f = str"),
    "a library's exception": (
        {"tests": "try: f('{')\nexcept json.JSONDecodeError: pass\nelse: assert False"},
        "from json import loads as f",
        "f = int",
    ),
    "a context manager": (
        {"tests": "with f() as x:\n assert x == 1"},
        "import contextlib\ndef f(): return contextlib.nullcontext(1)",
        "import contextlib\ndef f(): return contextlib.suppress(Exception)",
    ),
    "starter code without imports": (
        calls("gcd", [[[4, 6]]], [2]),
        "class Solution:\n    def gcd(self, x: List[int]): return reduce(math.gcd, x, bisect.bisect(x, 0))",
        "class Solution:\n    def gcd(self, x): return 1",
    ),
    "integer keys": (calls("f", [[{"1": 2}]], [[{"2": 1}]]), "def f(x): return {x[1]: 1}", "def f(x): return x"),
    "digits as keys": (calls("f", [[{"1": 2}]], [2]), "def f(x): return x['1']", "f = len"),
    "strings in second quotes": (calls("f", [['"ab"']], ['"b"']), "def f(x): return x[1]", "def f(x): return x[0]"),
    "a float result": (calls("add", [[0.1, 0.2]], [[0.3]]), ADD, "def add(a, b): return 0.301"),
    "a huge integer": (
        {"input_output": f'{{"fn_name": "f", "inputs": [[5000]], "outputs": [1{"0" * 5000}]}}'},
        "def f(n): return 10**n",
        "def f(n): return 10**n + 1",
    ),
    "a list of calls": ({"tests": '[{"fn_name": "add", "input": [1, 2], "output": [3]}]'}, ADD, WRONG_ADD),
    "calls of an entry point": ({"tests": [{"input": [1, 2], "output": 3}], "entry_point": "add"}, ADD, WRONG_ADD),
    "a case of several lines": (
        {"tests": [{"input": ["1", "2"], "output": ["2", "1"]}]},
        "print(*open(0).read().split()[::-1])",
        "print(3 - int(input()), 0)",
    ),
    "a whole number among decimals": (
        {"tests": [("1", "0.5"), ("4000000", "2000000")]},
        "print(int(input()) / 2)",
        "n = int(input())\nprint(0.5 if n == 1 else n // 2 + 1)",
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_right_program_passes_and_the_wrong_one_fails(name):
    row, right, wrong = PROBLEMS[name]
    scores, failures = graded([right, wrong], **row)
    assert scores == [1.0, 0.0], failures


def test_a_wrapper_around_check_earns_no_partial_credit():
    tests = "def check(f):\n assert f(1, 2) == 3\n assert f(2, 2) == 4\ndef test_check(): check(add)\ntest_check()"
    assert score(WRONG_ADD, CodeReward(partial_credit=True), tests=tests) == 0.0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"test": "def check(f): assert is_same(f(1, 2), 3)", "entry_point": "add"}, "use `is_same`, which neither"),
        (HUMANEVAL | {"entry_point": "add."}, "must name a function"),
        ({"tests": "test.assert_equals(add(1, 2), 3)"}, "use `test`, which neither"),
        ({"tests": "def test_a(tmp_path): assert add(1, 2)", "entry_point": "add"}, "fixtures are not run"),
        ({"tests": "@pytest.fixture(autouse=True)\ndef reset(): pass\nassert add(1, 2)"}, "have fixtures"),
        ({"tests": "import asyncio\nassert asyncio.run(add(1, 2)) == 3"}, "use threads or asyncio"),
        ({"tests": "import pandas as pd\nassert add(pd.Series([1]), 2)[0] == 3"}, "use a library's objects"),
        ({"tests": "class Square(Shape): pass\nassert Square().area() == 0"}, "derive a class"),
        ({"tests": [{"input": "a = 1", "output": "1"}], "entry_point": "Solution().f"}, "list of its arguments"),
        ({"tests": {"inputs": [[]], "outputs": [[]]}}, "an empty program would pass"),
    ],
)
def test_a_form_that_cannot_work_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        score(ADD, **row)


def test_an_error_without_a_name_or_a_text_is_still_a_failure():
    program = "class Mute:\n    def __str__(self): raise ValueError\nraise type('', (Exception,), {})(Mute())"
    assert score(program, tests=ADD_TESTS) == 0.0


def test_a_failures_text_is_short_and_can_be_written_to_a_file():
    programs = ["raise ValueError('\\ud800')", "raise type('E' * 10**6, (Exception,), {})"]
    assert graded(programs, tests=ADD_TESTS) == ([0.0, 0.0], ["ValueError: \\ud800", "E" * 1000])


def test_the_code_is_found_among_tags_and_other_fences():
    docstring = 'def add(a, b):\n    """Use:\n    ```\n    add(1, 2)\n    ```\n    """\n    return a + b'
    answers = [
        f"```python\n{ADD}```\nCall it as <code>add(1, 2)</code>.",
        f"```python\n{ADD}```\n<answer>3</answer>",
        f"{ADD}TAGS = '<code>', '</code>'",
        f"```python\n{docstring}\n```",
        f"```python\n{ADD}```\nOr, faster:\n```python\ndef add(a, b):\n    return sum([a,",
        f"Here's the function:\n\n{ADD}\nThis adds two numbers.\n- It is fast.",
        f"{ADD}HELP = '''\nThis is no prose.\n'''\nA, b = 1, 2\nA if A else b",
        f"{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```",
    ]
    assert graded(answers, tests=ADD_TESTS) == ([1.0] * len(answers), [""] * len(answers))


class PrintsNothing:
    def run(self, program, stdin=""):
        return ProgramResult(exit_code=0)


@pytest.mark.parametrize("piece", ["`", "~", "<code>", "<answer>", "``` ", "```a`", " ", "\n", "```\n", "def "])
def test_a_degenerate_completion_is_read(piece):
    """A search that takes quadratic time needs hours for one of these."""
    assert score(f"x{piece * (10**6 // len(piece))}x`", CodeReward(PrintsNothing()), tests=[("", "1")]) == 0.0


def test_a_sandbox_that_gives_no_verdict_has_failed():
    assert score(ADD, CodeReward(PrintsNothing()), tests=ADD_TESTS) is None
