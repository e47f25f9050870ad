"""A program gains nothing by changing its argument, and one that is meant to work in place still passes."""

import pytest

from tests.sandbox.test_code_reward import graded

pytestmark = [pytest.mark.usefixtures("sandbox"), pytest.mark.lengthy]

SORTS = ["f = sorted", "def f(x):\n x.sort()\n return x", "def f(x):\n r = sorted(x)\n x.clear()\n return r"]
EMPTIES = ["def f(x):\n x.clear()\n return []", "def f(x):\n x.clear()\n return x"]
X = "x = [3, 1, 2]\n"
UNITTEST = """import unittest
class Tests(unittest.TestCase):
    def setUp(self): self.x = [3, 1, 2]
    def test_it(self):
        r = f(self.x)
        self.assertEqual(r, sorted(self.x))
"""


@pytest.mark.parametrize(
    "tests",
    [
        X + "r = f(x)\nassert r == sorted(x)",
        X + "y = x\nr = f(y)\nassert r == sorted(x)",
        X + "r = f(x)\nwanted = sorted(x)\nassert wanted == r, x",
        X + "r = f(x)\nassert r == sorted(x)\ns = f(x)\nassert s[::-1] == sorted(x, reverse=True)",
        X + "r = f(x)\nassert len(r) == len(x) and all(item in r for item in x)",
        X + "r = f(x)\nassert abs(sum(r) - sum(x)) < 1e-6",
        X + "r = f(x)\nassert len(r) - len(x) == 0",
        X + "r = f(x)\nif r != sorted(x): raise ValueError",
        X + "def verify(given, got): assert got == sorted(given)\nr = f(x)\nverify(x, r)",
        X + "def fits(given, got): return got == sorted(given)\nr = f(x)\nassert fits(x, r)",
        "def check(fn):\n for case in [([2, 1],)]:\n  r = fn(*case)\n  assert r == sorted(*case)\ncheck(f)",
        "cases = [[2, 1]]\nresults = [f(x) for x in cases]\nassert results == [sorted(x) for x in cases]",
        UNITTEST,
    ],
)
def test_an_expected_value_is_computed_from_the_argument_as_it_was_given(tests):
    scores, failures = graded([*SORTS, *EMPTIES], tests=tests)
    assert scores == [1.0, 1.0, 1.0, 0.0, 0.0], failures


POPS = "def f(x): return x.pop()"
PEEKS = "def f(x): return x[-1]"
COUNTS = "def f(x):\n x.sort()\n return len(x)"
APPENDS = "def f(x):\n x.append(4)\n return len(x)"
SOLUTION = "class Solution:\n def f(self, x): "
# Each has tests, a right program and a wrong one.
PROBLEMS = {
    "no result": (X + "f(x)\nassert x == [1, 2, 3]", SORTS[1], SORTS[0]),
    "a result beside the change": (X + "r = f(x)\nassert r == x\nassert x == [1, 2, 3]", SORTS[1], EMPTIES[1]),
    "the argument as the result": (X + "r = f(x)\nassert r is x\nassert r == sorted(x)", SORTS[1], SORTS[0]),
    "a slice": (X + "n = f(x)\nassert x[:n] == [1, 2, 3]", COUNTS, "f = len"),
    "an index": (X + "n = f(x)\nwanted = [1, 2, 3]\nfor i in range(n): assert x[i] == wanted[i]", COUNTS, "f = len"),
    "a helper": (X + "def judge(a, k): assert a[:k] == [1, 2, 3]\nn = f(x)\njudge(x, n)", COUNTS, "f = len"),
    "a fixed result": (X + "n = f(x)\nassert n == len(x)\nassert n == 4", APPENDS, "def f(x): return 4"),
    "a result of 0": (X + "n = f(x)\nassert n == len(x) and n == 0", "f = lambda x: x.clear() or 0", "f = lambda x: 0"),
    "a change in another test": (X + "n = f(x)\nassert n == len(x)\ny = []\nf(y)\nassert y == [4]", APPENDS, "f = len"),
    "what is left": (X + "top = f(x)\nassert x + [top] == [3, 1, 2]", POPS, PEEKS),
    "a loop": (
        "x = [1, 2]\nwhile x:\n top = f(x)\n assert all(top >= rest for rest in x)",
        POPS,
        "def f(x): return x.pop(0)",
    ),
    "a removal": (X + "top = f(x)\nassert top not in x", POPS, PEEKS),
    "a later call": (X + "n = f(x)\nassert n == len(x)\nassert g(x) == 4", f"{APPENDS}\ng = max", "f = len\ng = max"),
    "an unchanged argument": (X + "r = f(x)\nassert r == sorted(x)\nassert x == [3, 1, 2]", SORTS[0], SORTS[1]),
    "a new list": (X + "r = f(x)\nassert r is not x\nassert r == sorted(x)", SORTS[0], SORTS[1]),
    "a new list that is empty": (X + "r = f(x)\nassert r is not x\nassert r == sorted(x)", SORTS[0], EMPTIES[0]),
    "a copy": (X + "r = f(x)\nassert r == x\nr.pop()\nassert len(r) == len(x) - 1", "f = list", "f = lambda x: x"),
    "a round trip": (X + "e = f(x)\nd = g(e)\nassert d == x", "f = g = list", f"{EMPTIES[0]}\ng = list"),
    "a method": (
        X + "s = Solution()\nr = s.f(x=x)\nassert r == sum(x)",
        SOLUTION + "return sum(x)",
        SOLUTION + "return x.clear() or 0",
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_right_program_passes_and_the_wrong_one_fails(name):
    tests, right, wrong = PROBLEMS[name]
    scores, failures = graded([right, wrong], tests=tests)
    assert scores == [1.0, 0.0], failures
