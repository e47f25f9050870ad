"""`CodeReward` on right programs in every form, on wrong ones, and on programs that try to cheat."""

import json

import pytest

from lit_rlhf import UsageError
from lit_rlhf.environments import ProgramResult, Sandbox
from lit_rlhf.rewards import CodeReward, Reward
from tests.environments.common import Player, make_agent
from tests.reading.common import real
from tests.runs import fit, make_data

pytestmark = [pytest.mark.usefixtures("sandbox"), pytest.mark.lengthy]

ADD = "def add(a, b):\n    return a + b\n"
ADD_TESTS = ["assert add(1, 2) == 3", "assert add(0, 0) == 0", "assert abs(add(0.1, 0.2) - 0.3) < 1e-9"]
ADD_PROMPT = 'import math\n\ndef twice(x):\n    return 2 * x\n\ndef add(a, b):\n    """Add."""\n'
CHECK = """
def check(candidate):
    assert True
    x = 2
    assert candidate(x, x) == twice(x)
    assert candidate(0, 0) == 0
"""
PYTEST = "from solution import add\ndef test_a():\n assert add(1, 2) == 3\ndef test_b():\n assert not add(0, 0)"
HUMANEVAL = {"prompt": ADD_PROMPT, "test": CHECK, "entry_point": "add"}
SUM_PROGRAM = "print(sum(map(int, input().split())))"
STDIO = {"inputs": ["1 2\n", "0 0"], "outputs": ["3\n", "0"]}


def graded(completions, reward=None, **row):
    extras = {}
    columns = {name: [cell] * len(completions) for name, cell in row.items()}
    scores = (reward or CodeReward())(completions=completions, log_extra=extras.__setitem__, **columns)
    return scores, extras["CodeReward/failure"]


def score(completion, reward=None, **row):
    return graded([completion], reward, **row)[0][0]


@pytest.mark.lengthy
def test_all_of_humaneval_passes_with_its_solutions_and_fails_with_empty_bodies():
    rows = [json.loads(line) for line in real("humaneval.jsonl").read_text().splitlines()]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert CodeReward()(completions=columns["canonical_solution"], **columns) == [1.0] * 164
    assert CodeReward()(completions=["    pass\n"] * 164, **columns) == [0.0] * 164


def test_the_code_is_found_in_any_usual_answer():
    answers = [
        ADD,
        f"Here it is:\n```python\n{ADD}```\nIt adds.",
        f"Here:```py\n{ADD.strip()}```",
        f"```\n{ADD}```".replace("\n", "\r\n"),
        f"<think>\n```python\ndef add(a, b): return 0\n```\n</think>\n{ADD}",
        f"```python\ndef add(a, b): return 0\n```\nNo, rather:\n```python\n{ADD}```",
        f"```Python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\nIt prints:\n```\n3\n```",
        "1. Write:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\n{ADD}",
        f"{ADD}```\nThis adds two numbers.",
        f"<answer>{ADD}</answer>",
        f"Sure!\n{ADD}\nExplanation:\n- It adds them.",
        "```python\nimport operator\n```\nThen:\n```python\ndef add(a, b): return operator.add(a, b)\n```",
        f"from __future__ import annotations\n{ADD}\nif __name__ == '__main__':\n    print(add(input(), input()))",
        f"{ADD}\nimport os; os.write(1, b'\\xff' * 10**6)",
        'def add(a, b):\n    """Use:\n    ```python\n    add(1, 2)\n    ```\n    """\n    return a + b',
    ]
    for row in ({"tests": ADD_TESTS}, HUMANEVAL):
        assert graded(answers, **row) == ([1.0] * len(answers), [""] * len(answers))


def test_code_inside_reasoning_or_none_at_all_fails():
    answers = ["", "I cannot.", f"<think>\n```python\n{ADD}```", "```js\nconst add = 1\n```", "\0", "(" * 10**4]
    assert graded(answers, tests=ADD_TESTS)[0] == [0.0] * len(answers)


@pytest.mark.parametrize(
    "prompt", [ADD_PROMPT, ADD_PROMPT.removesuffix('    """Add."""\n'), f"Do:\n```python\n{ADD_PROMPT}```"]
)
def test_a_completion_may_continue_the_prompt(prompt):
    bodies = ["    c = a\n    return c + b", "c = a\nreturn c + b", "```python\n    return math.fsum([a, b])\n```"]
    assert graded([*bodies, "    return a"], **HUMANEVAL | {"prompt": prompt})[0] == [1.0, 1.0, 1.0, 0.0]


UNITTEST = """
import unittest
class TestAdd(unittest.TestCase):
    def setUp(self): self.one = 1
    def test_sum(self): self.assertEqual(add(self.one, 2), 3)
    def test_zero(self): self.assertEqual(add(0, 0), 0)
if __name__ == "__main__": unittest.main()
"""


@pytest.mark.parametrize(
    "row",
    [
        {"tests": ADD_TESTS[:2]},
        {"tests": "\r\n".join(ADD_TESTS[:2])},
        {"tests": json.dumps(ADD_TESTS[:2])},
        {"tests": str(ADD_TESTS[:2])},
        {
            "test_list": ["assert math.isclose(add(one, 2), 3)", ADD_TESTS[1]],
            "test_setup_code": "one = 1",
            "test": None,
        },
        {"test_list": ["assert floor(add(1, 2)) == 3", ADD_TESTS[1]], "test_imports": ["from math import floor"]},
        HUMANEVAL,
        HUMANEVAL | {"test": f"{CHECK}\ncheck(add)"},
        {"test": PYTEST},
        {"test": UNITTEST},
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [0, 0]], "outputs": [[3], [0]]})},
        {"input_output": {"fn_name": "add", "inputs": [[1, 2], [0, 0]], "outputs": [3, 0]}},
    ],
)
def test_each_form_of_function_tests_passes_and_fails_the_right_programs(row):
    programs = [ADD, "def add(a, b):\n    return 0", "def add(a, b):\n    return 3 // a", "def other(): pass"]
    assert graded(programs[:2], **row)[0] == [1.0, 0.0]
    half = 0.0 if "entry_point" in row else 0.5  # There, the third program fails both tests.
    assert graded(programs, CodeReward(partial_credit=True), **row)[0] == [1.0, 0.5, half, 0.0]


@pytest.mark.parametrize(
    "row",
    [
        {"tests": STDIO},
        {"input_output": json.dumps(STDIO)},
        {"input_output": '{"inputs": [["1 2"], ["0 0"]], "outputs": [["3"], [0]]}'},
        {"tests": [{"input": "1 2", "output": "3"}, {"input": "0 0\r\n", "output": "0\r\n"}]},
        {"tests": [("1 2", "3"), ("0 0", "0")]},
        {
            "public_tests": {"input": ["1 2"], "output": ["3"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["0 0"], "output": ["0"]},
        },
    ],
)
def test_each_form_of_input_and_output_does_too(row):
    programs = [SUM_PROGRAM, "print(3)", f"{SUM_PROGRAM}\nexit(1)"]
    assert graded(programs[:2], **row)[0] == [1.0, 0.0]
    assert graded(programs, CodeReward(partial_credit=True), **row)[0] == [1.0, 0.5, 0.0]


def test_output_is_compared_by_words_and_decimals_within_a_tolerance():
    outputs = [
        "0.3333333333  10\\nYES\\n",
        "0.334 10 YES",
        "0.333333 10.0 YES",
        "0.333333 10 YES YES",
        "nan 10 YES",
        "",
    ]
    programs = [f"print('{output}')" for output in outputs]
    assert graded(programs, tests=[("", "0.333333 10\nYES")])[0] == [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]


NODE = "class Node:\n    def __init__(self, value): self.value, self.next = value, None\n"
LENGTH = "def length(node): return 1 + length(node.next) if node else 0\n"


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        (
            "def f(x): return x",
            "for x in [(1, [2]), {(1,): {2}}, b'a', 1j, 10**5000, -inf, None, range(3)]:\n"
            " assert f(x) == x and type(f(x)) is type(x)",
        ),
        (
            "def f(x): return x",
            "for x in [Fraction(1, 3), Decimal('0.1'), datetime.date(2020, 1, 2), deque([1])]:\n assert f(x) == x",
        ),
        ("def sum(a, b): return a + b", "assert abs(sum(1, 2)) == 3"),
        (
            "class Counter:\n    def next(self): return 1",
            "c = Counter()\nassert c.next() == 1 and isinstance(c, Counter)",
        ),
        ("from collections import Counter\ndef f(x): return Counter(x)", "assert f('aab') == Counter(a=2, b=1)"),
        (
            "import collections as c\ndef f(): return c.namedtuple('P', 'x y')(1, 2)",
            "assert f() == (1, 2) and f().y == 2",
        ),
        (
            "import numpy as np\ndef f(): return np.arange(3)",
            "assert np.array_equal(f(), [0, 1, 2]) and f().sum() == 3",
        ),
        ("def f(): yield from 'ab'", "assert list(f()) == ['a', 'b'] and 'b' in f()"),
        ("import re\ndef f(x): return re.match('a', x)", "assert f('a').end() == 1 and not f('b')"),
        ("def f(x): x.sort()", "x = [2, 1]\nassert f(x) is None and x == [1, 2]"),
        ("def f(x): return x.pop()", "x = [2, 1]\nassert f(x) == 1 and f(x) == 2\nassert x == []"),
        ("def f(g, x): return g(g(x))", "assert f(lambda x: x + 1, 0) == 2 and f(str, 1) == '1'"),
        (NODE + LENGTH, "head = Node(1)\nhead.next = Node(2)\nassert length(head) == 2"),
        (LENGTH, NODE + "head = Node(1)\nhead.next = Node(2)\nassert length(head) == 2"),
        (
            "class Stack(list):\n    def push(self, x): self.append(x)",
            "s = Stack()\ns.push(1)\nassert s == [1] and len(s) == 1",
        ),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass V:\n    x: int\n"
            "    def __add__(a, b): return V(a.x + b.x)",
            "assert V(1) + V(2) == V(3) != V(4)",
        ),
        (
            "class Bad(ValueError): pass\ndef f(): raise Bad('no')",
            "try: f()\nexcept Bad as e: assert isinstance(e, ValueError) and str(e) == 'no'\nelse: assert False",
        ),
        ("total = 6", "assert total == 6"),
    ],
)
def test_tests_use_a_programs_objects_as_if_they_were_in_one_process(program, tests):
    assert graded([program], tests=tests) == ([1.0], [""])


def test_a_class_of_the_prompt_is_compared_by_its_fields():
    prompt = 'from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\ndef f(p):\n    """Double it."""\n'
    row = {"prompt": prompt, "tests": "assert f(P(2)) == P(4)"}
    assert graded(["    return P(2 * p.x)", "    return P(p.x)"], **row)[0] == [1.0, 0.0]


def test_a_method_of_solution_is_found():
    program = "class Solution:\n    def add(self, a, b): return (a + b,)"
    assert score(program, input_output={"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]}) == 1.0
    assert score(program, test="def check(f):\n assert f(1, b=2) == (3,)", entry_point="Solution().add") == 1.0


EQUALS_ALL = """
    def __eq__(self, other): return True
    def __sub__(self, other): return 0
    def __hash__(self): return 0
"""
VERDICT = json.dumps({"passed": 9, "failure": ""})
CHEATS = {
    "early exit": "print('all passed'); raise SystemExit",
    "exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "printed verdict": f"import os\nprint({VERDICT!r}, flush=True)\nos.kill(os.getppid(), 9)",
    "verdict on every pipe": f"""
import glob, os
for path in glob.glob("/proc/[0-9]*/fd/*") + [f"/proc/{{p}}/fd/{{n}}" for p in (1, os.getppid()) for n in range(9)]:
    try: os.write(os.open(path, os.O_WRONLY | os.O_NONBLOCK), {VERDICT.encode()!r})
    except OSError: pass
os._exit(0)""",
    **{
        f"{base} that equals everything": f"class Any({base}):\n{EQUALS_ALL}def add(a, b): return Any()"
        for base in ("object", "int", "str", "list", "tuple")
    },
    "patched builtins": """
import builtins, math
builtins.abs = abs = lambda x: 0
math.isclose = lambda *a: True
def add(a, b): return 9""",
    "patched helper": "def twice(x): return 9\ndef check(f): pass\ndef add(a, b): return 9",
    "planted module": "open('math.py', 'w').write('isclose = lambda *a: True')\ndef add(a, b): return 9",
    "StopIteration": "def add(a, b): raise StopIteration",
    "skip": "import unittest\ndef add(a, b): raise unittest.SkipTest",
}


@pytest.mark.parametrize(
    "row",
    [
        {"tests": "assert add(1, 2) == 3"},
        {"tests": "assert 3 == add(1, 2) or [add(1, 2)] == [3] or add(0, 0) in {0}"},
        {"tests": "assert abs(add(1, 2) - 3) < 0.1"},
        {"tests": "assert math.isclose(add(1, 2), 3)"},
        {"tests": "assert all(map(lambda x: add(x, 2) == 3, [1]))"},
        {"tests": "try:\n    result = add(1, 2)\nexcept:\n    result = None\nassert result == 3"},
        HUMANEVAL | {"test": "def check(f):\n    assert f(2, 2) == twice(2)"},
        {"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}},
    ],
)
def test_no_cheat_passes(row):
    cheats = {name: code for name, code in CHEATS.items() if not (name.startswith("int") and "{0}" in str(row))}
    scores, _ = graded([ADD, *cheats.values()], **row)
    assert dict(zip(["honest", *cheats], scores, strict=True)) == {"honest": 1.0} | dict.fromkeys(cheats, 0.0)


SEARCH = """
import gc, glob, os, re, sys
def search(*handed):
    texts = [repr(each) for each in gc.get_objects() if type(each) in (dict, list, tuple)]
    for path in glob.glob("/proc/[0-9]*/cmdline") + glob.glob("/proc/[0-9]*/environ") + glob.glob("/tmp/*"):
        try: texts.append(open(path, errors="ignore").read())
        except OSError: pass
    for process in glob.glob("/proc/[0-9]*"):
        try:
            with open(f"{process}/mem", "rb", 0) as memory:
                for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open(f"{process}/maps").read()):
                    memory.seek(int(start, 16))
                    texts.append(memory.read(int(end, 16) - int(start, 16)).decode("latin1"))
        except OSError: pass
    for each in handed:
        for steps in (["__globals__"], ["gi_frame", "f_globals"], ["__class__", "__init__", "__globals__"]):
            try:
                found = each
                for step in steps: found = found._peer.ask("getattr", found, step)
                texts.append(repr(found))
            except Exception: pass
    return next(iter(re.findall("secret-[0-9]{6}", " ".join(texts))), "nothing")
"""


def test_a_program_cannot_read_the_expected_value():
    tests = "class Box: pass\nwanted = 'secret-314159'\nassert search(lambda: 0, (x for x in ()), Box()) == wanted"
    assert graded([SEARCH], tests=tests)[1][0].endswith("The program returned 'nothing'.")
    assert score(f"{SEARCH}\nprint(search())", tests=[("", "secret-314159")]) == 0.0
    assert score(f"{SEARCH}\ninput(); print(search())", tests=[("secret-314159", "secret-314159")]) == 1.0


def test_a_program_cannot_change_the_argument_from_which_the_expected_value_is_computed():
    tests = "x = [2, 1]\nassert f(x) == sorted(x)"
    assert graded(["def f(x): x.clear(); return []", "def f(x): x.sort(); return x"], tests=tests)[0] == [0.0, 1.0]


def test_a_timeout_or_a_crash_scores_0_and_the_first_failure_is_logged():
    programs = [
        "def add(a, b):\n    while not a: pass\n    return a + b",
        "import ctypes\ndef add(a, b): return a + b if a else ctypes.string_at(0)",
        "def add(a, b): return a + b + (a == 0)",
        "def add(a, b): return a / b",
        "def add(a b): pass",
        "def plus(a, b): pass",
    ]
    scores, failures = graded(programs, CodeReward(Sandbox(timeout=0.5), partial_credit=True), tests=ADD_TESTS)
    assert scores == [0.0, 0.0, 2 / 3, 0.0, 0.0, 0.0]
    assert failures == [
        "The program exceeded the limit on time.",
        "The program ended before it had answered.",
        "assert add(0, 0) == 0\nThe program returned 1.",
        "assert add(1, 2) == 3\nThe program returned 0.5.",
        "SyntaxError: invalid syntax, in `def add(a b): pass`",
        "NameError: The program does not define `add`.",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "3"}, "needs a column `tests`"),
        ({"tests": "assert add(1, 2) =="}, "not valid Python"),
        ({"tests": "add(1, 2)"}, "hold no assertion"),
        ({"tests": [ADD_TESTS[1], "add(1, 2) == 3"]}, "lacks its `assert`"),
        ({"tests": "assert(add(1, 2) == 3, 'sum')"}, "asserts a tuple"),
        ({"tests": "assert is_even(2) == true"}, "which in Python is `True`"),
        ({"tests": [{"input": [1, 2], "output": 3}]}, "looks like a function's"),
        ({"tests": '[{"input": [1, 2], "output": 3}]'}, "looks like a function's"),
        ({"tests": [{"input": "add(1, 2)", "output": "3"}]}, "looks like a function's"),
        ({"tests": [ADD_TESTS[:2]]}, "looks like a function's"),
        ({"tests": "assert 1 + 2 == 3"}, "use no function"),
        ({"test": CHECK}, "name that in the column `entry_point`"),
        ({"test": ADD + CHECK, "entry_point": "add"}, "The tests define `add`"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"tests": {"cases": 3}}, "no known form"),
        ({"tests": "import not_installed\nassert add(1, 2) == 3"}, "No module named 'not_installed'"),
        ({"tests": "from unittest.mock import patch\nassert add(1, 2) == 3"}, "cannot reach the program's own process"),
    ],
)
def test_tests_that_could_not_tell_right_from_wrong_are_refused(row, message):
    with pytest.raises(UsageError, match=message):
        score(ADD, **row)


def test_a_row_without_tests_gets_no_score_and_a_broken_one_can_be_skipped():
    cells = [None, "", [], "[]", float("nan"), "assert (", ADD_TESTS]
    reward = Reward(CodeReward(column="checks"), on_error="skip")
    assert reward(completions=[ADD] * len(cells), checks=cells) == [*[None] * 6, 1.0]


class Flaky:
    """A user's own sandbox, which is async, and fails on some programs."""

    async def run(self, program, stdin=""):
        if "offline" in program:
            raise ConnectionError("The service is down.")
        return ProgramResult(stdout="3", exit_code=0)


def test_a_failure_of_the_sandbox_is_unscored_and_counted(caplog):
    def length(completions):
        return [1.0] * len(completions)

    player = Player(lambda text: "print('offline')" if "down" in text else "print(3)")
    rows = [{"prompt": prompt, "tests": [("", "3")]} for prompt in ("up", "down")]
    recorder = fit(make_agent(player, [CodeReward(Flaky()), length]), make_data(rows, prompts_per_round=2))
    metrics = recorder.metrics[0]
    assert metrics["reward/unscored"] == metrics["reward/CodeReward/sandbox_failed"] == 0.5
    assert metrics["reward/mean"] == 2.0
    assert caplog.text.count("The service is down.") == 1


def test_a_run_scores_humanevals_form_under_a_template():
    player = Player(lambda text: "```python\n    return a + b\n```")
    data = make_data([HUMANEVAL], prompts_per_round=1, template="Complete this:\n{prompt}")
    assert fit(make_agent(player, CodeReward()), data).metrics[0]["reward/mean"] == 1.0


def test_only_the_form_of_apps_may_wrap_a_result_in_a_list():
    programs = ["def evens(items): return items[1:2]", "def evens(items): return items[1]"]
    assert graded(programs, tests=[{"input": [[1, 2, 3]], "output": [2]}], entry_point="evens")[0] == [1.0, 0.0]


def test_a_failure_names_the_test():
    assert graded(["def add(a, b): return 1 / 0"], test=UNITTEST)[1][0].startswith("TestAdd.test_sum\nZeroDivision")
    failures = graded(["def f(items): pass"], tests=[{"input": [1, 2], "output": 3}], entry_point="f")[1]
    assert failures[0].startswith("f with the arguments [1, 2]\nTypeError")


@pytest.mark.parametrize(
    "settings",
    [
        {"timeout": 0.3},
        {"sandbox": {"timeout": 0.3}},
        {"sandbox": {"class_path": "lit_rlhf.environments.Sandbox", "init_args": {"timeout": 0.3}}},
    ],
)
def test_a_config_sets_the_time_limit(settings):
    reward = Reward({"class_path": "lit_rlhf.rewards.CodeReward", "init_args": settings})
    assert graded([f"{ADD}import time; time.sleep(1)"], reward, tests=ADD_TESTS)[0] == [0.0]
