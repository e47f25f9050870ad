"""The generated programming tasks: their words, their splits, and what their tests let pass."""

import random
import re

import pytest

from lit_rlhf import UsageError
from lit_rlhf.rewards import CodeReward
from lit_rlhf.tasks import ListFunctions

MISTAKES = [
    (r"return .*", "return 0"),
    (r"return .*", "return []"),
    (r"return .*", "return xs"),
    (r" if x [^)\]]*", ""),
    (r"xs\[.*?\]", "xs"),
    (r"xs\[:(\d)\]", r"xs[:\1 + 1]"),
    (r"xs\[-(\d):\]", r"xs[:\1]"),
    (r"xs\[(\d):\]", r"xs[\1 - 1:]"),
    (r" ([<>]) ([3-6])", r" \1= \2"),
    (r"(in xs[^ )]*)\)$", r"\1 if x < 10)"),
    (r"(return (\[|set|sorted).* in xs[^ ]*)([)\]])$", r"\1 if x != 0\3"),
    (r"== 0", "!= 0"),
    (r"x\*\*3", "x**2"),
    (r"x\*\*2|abs\(x\)|2 \* x", "x"),
    (r"max\(", "min("),
    (r"sorted\(", "list("),
    (r"(sorted|sum)\((.*)\)", r"\1(set(\2))"),
]


@pytest.fixture(scope="module")
def splits():
    return {split: list(ListFunctions(split)) for split in ("train", "validation", "test")}


def question(row):
    return row["prompt"][0]["content"]


def passes(code, tests):
    try:
        exec("\n".join([code, *tests]), {})
    except (AssertionError, ValueError):
        return False
    return True


def by_the_words(text, xs):
    """Do what the question says, without the generator's tables."""
    xs = eval(re.search(r" in (xs.*)\.", text)[1], {"xs": xs})
    conditions = {"even": "x % 2 < 1", "odd": "x % 2", "positive": "x >= 1", "negative": "x <= -1"}
    conditions |= {r"greater than (\d)": r"\1 < x", r"less than (\d)": r"\1 > x", r"multiples of (\d)": r"not x % \1"}
    for words, condition in conditions.items():
        if found := re.search(words, text):
            xs = list(filter(eval(f"lambda x: {found.expand(condition)}"), xs))
    changes = {"squares": lambda x: x * x, "cubes": lambda x: x * x * x, "absolute": abs, "doubles": lambda x: x + x}
    for word, change in changes.items():
        if word in text:
            xs = list(map(change, xs))
    results = {"sum": sum, "largest": max, "smallest": min, "list": list, "sorted": sorted, "set": set}
    return results[re.search(r"returns \w+ (\w+)", text)[1]](xs)


def test_the_tests_ask_for_what_the_words_say_and_the_solution_passes_them(splits):
    for row in (row for rows in splits.values() for row in rows):
        assert len(row["tests"]) >= 6 and passes(row["solution"], row["tests"]), row
        for test in row["tests"]:
            xs, expected = map(eval, re.fullmatch(r"assert f\((.*)\) == (.*)", test).groups())
            assert by_the_words(question(row), xs) == expected, (question(row), test)


@pytest.mark.parametrize(("pattern", "mistake"), MISTAKES)
def test_a_plausible_mistake_fails_every_task(splits, pattern, mistake):
    rows = [row for rows in splits.values() for row in rows if re.search(pattern, row["solution"])]
    assert len(rows) > 20
    assert [row for row in rows if passes(re.sub(pattern, mistake, row["solution"]), row["tests"])] == []


def test_no_two_tasks_are_one_function_even_with_other_numbers_or_seeds(splits):
    rng = random.Random(0)
    inputs = [rng.choices(range(-12, 13), k=9) for _ in range(60)]

    def results(row):
        names = {"max": lambda xs: max(xs, default=None), "min": lambda xs: min(xs, default=None)}
        exec(re.sub(r"(?<!\*\*)[3-6]", "4", row["solution"]), names)
        return repr([names["f"](xs) for xs in inputs])

    functions = {split: {results(row) for row in rows} for split, rows in splits.items()}
    assert len(set().union(*functions.values())) == sum(map(len, splits.values())) > 400
    other_seed = list(ListFunctions("test", seed=1))
    assert other_seed != splits["test"] and set(map(results, other_seed)) == functions["test"]


def test_a_size_takes_the_first_rows_and_bad_arguments_are_refused(splits):
    assert list(ListFunctions("test", size=5)) == splits["test"][:5]
    with pytest.raises(UsageError, match=f"only {len(splits['test'])} test rows"):
        ListFunctions("test", size=1000)
    with pytest.raises(UsageError, match="size"):
        ListFunctions(size=0)
    with pytest.raises(UsageError, match="split"):
        ListFunctions("dev")


@pytest.mark.slow
def test_code_reward_passes_the_solutions_and_fails_a_constant(sandbox):
    rows = list(ListFunctions("validation", size=8))
    tests = [row["tests"] for row in rows]
    constants = [f"def f(xs):\n    return {each[0].partition(' == ')[2]}" for each in tests]
    reward = CodeReward(sandbox)
    assert reward(completions=[f"```python\n{row['solution']}\n" for row in rows], tests=tests) == [1.0] * 8
    assert reward(completions=constants, tests=tests) == [0.0] * 8
