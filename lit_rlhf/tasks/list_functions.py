"""One-line functions of a list of integers, with tests for CodeReward."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.tasks.rows import SPLITS, Rows, Split, split_of

_HELD_OUT_ONE_IN = 5
_RANDOM_TESTS = 6
_TRIES = 500  # Two programs that agree on this many inputs count as one.


class _Step(NamedTuple):
    """A part of a task, in English and in Python. `{k}` stands for its number, and `{rest}` for the steps before it."""

    words: str
    code: str
    apply: Callable[[Any, int], Any]
    k: int = 0


# The first slice, filter and map change nothing. A slice is asked for in Python, because a small model hardly ever
# writes one for "the first 4 items", and so would get no reward to learn from.
_SLICES = (
    _Step("in xs", "xs", lambda xs, k: xs),
    _Step("in xs[:{k}]", "xs[:{k}]", lambda xs, k: xs[:k]),
    _Step("in xs[-{k}:]", "xs[-{k}:]", lambda xs, k: xs[-k:]),
    _Step("in xs[{k}:]", "xs[{k}:]", lambda xs, k: xs[k:]),
)
_FILTERS = (
    _Step("the numbers {rest}", "{rest}", lambda x, k: True),
    _Step("the even numbers {rest}", "{rest} if x % 2 == 0", lambda x, k: x % 2 == 0),
    _Step("the odd numbers {rest}", "{rest} if x % 2 != 0", lambda x, k: x % 2 != 0),
    _Step("the positive numbers {rest}", "{rest} if x > 0", lambda x, k: x > k),
    _Step("the negative numbers {rest}", "{rest} if x < 0", lambda x, k: x < k),
    _Step("the numbers greater than {k} {rest}", "{rest} if x > {k}", lambda x, k: x > k),
    _Step("the numbers less than {k} {rest}", "{rest} if x < {k}", lambda x, k: x < k),
    _Step("the multiples of {k} {rest}", "{rest} if x % {k} == 0", lambda x, k: x % k == 0),
)
_MAPS = (
    _Step("{rest}", "x for x in {rest}", lambda x, k: x),
    _Step("the squares of {rest}", "x**2 for x in {rest}", lambda x, k: x**2),
    _Step("the cubes of {rest}", "x**3 for x in {rest}", lambda x, k: x**3),
    _Step("the absolute values of {rest}", "abs(x) for x in {rest}", lambda x, k: abs(x)),
    _Step("the doubles of {rest}", "2 * x for x in {rest}", lambda x, k: 2 * x),
)
_RESULTS = (
    _Step("the sum of {rest}", "sum({rest})", lambda xs, k: sum(xs)),
    _Step("the largest of {rest}", "max({rest})", lambda xs, k: max(xs)),
    _Step("the smallest of {rest}", "min({rest})", lambda xs, k: min(xs)),
    _Step("a list of {rest}", "[{rest}]", lambda xs, k: xs),
    _Step("a sorted list of {rest}", "sorted({rest})", lambda xs, k: sorted(xs)),
    _Step("the set of {rest}", "set({rest})", lambda xs, k: set(xs)),
)
_CHOICES = (_SLICES, _FILTERS, _MAPS, _RESULTS)
_IDLE_STEPS = (_SLICES[0], _FILTERS[0], _MAPS[0])
# A policy that has learnt to filter tends to add such a condition where none is asked for.
_NEEDLESS_CONDITIONS = (lambda x: x != 0, lambda x: x < 10, lambda x: x > -10)
_Program = tuple[_Step, ...]  # One step from each of `_CHOICES`.


class ListFunctions(Rows[dict[str, Any]]):
    """Tasks such as "the sum of the squares of the odd numbers in xs", with a chat `prompt`, `tests` and a `solution`.

    A task takes one or two of a slice, a filter and a map, and then forms a result such as a sum or a sorted list.
    Its tests are chosen to fail near misses, such as a wrong step, a number that is off by 1, or a needless filter.

    Args:
        split: train, validation or test. All have the same steps, but no two share a combination of them, not even
            with other numbers.
        size: The number of rows. By default there is one for each of the split's combinations.
        seed: Chooses the numbers in the tasks, the tests and the order of the rows.
    """

    def __init__(self, split: Split = "train", *, size: int | None = None, seed: int = 0) -> None:
        require_choice("split", split, SPLITS)
        if size is not None:
            require_count("size", size)
        rng = random.Random(derive_seed(seed, split))
        combinations = list(_combinations(split))
        rng.shuffle(combinations)
        self._rows = list(itertools.islice(_rows_of(combinations, rng), size))
        require(size in (None, len(self)), f"`size` is {size}, but there are only {len(self)} {split} rows.")


def _combinations(split: Split) -> Iterator[_Program]:
    for steps in itertools.product(*_CHOICES):
        idle_count = sum(step in _IDLE_STEPS for step in steps)
        key = derive_seed(*(step.code for step in steps))
        if idle_count in (1, 2) and split_of(key, _HELD_OUT_ONE_IN) == split and not _hides_its_bound(steps):
            yield steps


def _hides_its_bound(steps: _Program) -> bool:
    """Tell whether this is like "the largest square of the numbers less than 4", which hardly depends on the 4."""
    _, condition, change, result = steps
    drops_signs = change.code.startswith(("x**2", "abs"))
    return "than {k}" in condition.words and drops_signs and result.code.startswith(("max", "min"))


def _rows_of(combinations: list[_Program], rng: random.Random) -> Iterator[dict[str, Any]]:
    for steps in combinations:
        program = tuple(_with_number(step, rng) for step in steps)
        # A step can be needless, as in "the absolute values of the positive numbers". That task is a simpler one.
        if any(_telling_input(program, simpler, [], rng) is None for simpler in _without_a_step(program)):
            continue
        words = code = ""
        for step in program:
            words = step.words.format(k=step.k, rest=words)
            code = step.code.format(k=step.k, rest=code)
        yield {
            "prompt": [{"role": "user", "content": f"Write a Python function f(xs) that returns {words}."}],
            "tests": [f"assert f({xs}) == {_run(program, xs)}" for xs in _test_inputs(program, rng)],
            "solution": f"def f(xs):\n    return {code}",
        }


def _with_number(step: _Step, rng: random.Random) -> _Step:
    if "{k}" in step.words:
        return step._replace(k=rng.randint(3, 6))
    return step


def _run(program: _Program, xs: list[int]) -> object:
    """Return the program's result, or None if it selects no number. The tasks do not say what to do then."""
    part, condition, change, result = program
    values = [change.apply(x, change.k) for x in part.apply(xs, part.k) if condition.apply(x, condition.k)]
    if not values:
        return None
    return result.apply(values, result.k)


# Tests that tell a program from its near misses


def _test_inputs(program: _Program, rng: random.Random) -> list[list[int]]:
    """Return a few random inputs, and one more for each near miss that those would let pass."""
    inputs = list(itertools.islice(_random_inputs(program, rng), _RANDOM_TESTS))
    for wrong in _near_misses(program, rng):
        xs = _telling_input(program, wrong, inputs, rng)
        if xs is not None and xs not in inputs:
            inputs.append(xs)
    return inputs


def _random_inputs(program: _Program, rng: random.Random) -> Iterator[list[int]]:
    while True:
        xs = rng.choices(range(-12, 13), k=rng.randint(1, 10))
        if _run(program, xs) is not None:
            yield xs


def _telling_input(program: _Program, other: _Program, known: list[list[int]], rng: random.Random) -> list[int] | None:
    """Return an input on which two programs differ, if possible one of `known`."""
    for xs in itertools.chain(known, itertools.islice(_random_inputs(program, rng), _TRIES)):
        if _run(program, xs) != _run(other, xs):
            return xs
    return None


def _without_a_step(program: _Program) -> Iterator[_Program]:
    for index, idle in enumerate(_IDLE_STEPS):
        if program[index] != idle:
            yield _replaced(program, index, idle)


def _near_misses(program: _Program, rng: random.Random) -> Iterator[_Program]:
    """Yield the programs with one other step, with a number that is off by 1 (`>=` for `>`), or that lose values."""
    for index, step in enumerate(program):
        others = [_with_number(other, rng) for other in _CHOICES[index] if other.code != step.code]
        for other in (*others, step._replace(k=step.k - 1), step._replace(k=step.k + 1)):
            yield _replaced(program, index, other)
    part, condition, change, result = program
    yield part, condition, change, _without_repeats(result)
    for needless in _NEEDLESS_CONDITIONS:
        yield part, _also_requiring(condition, needless), change, result


def _without_repeats(result: _Step) -> _Step:
    return result._replace(apply=lambda xs, k: result.apply(list(dict.fromkeys(xs)), k))


def _also_requiring(condition: _Step, other: Callable[[int], bool]) -> _Step:
    return condition._replace(apply=lambda x, k: condition.apply(x, k) and other(x))


def _replaced(program: _Program, index: int, step: _Step) -> _Program:
    return (*program[:index], step, *program[index + 1 :])
