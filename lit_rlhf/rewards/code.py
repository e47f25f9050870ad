"""The reward for a program that passes its row's tests. `code_tests.py` reads the tests, and a sandbox runs them."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from lit_rlhf.core.concurrency import run_together
from lit_rlhf.core.errors import require
from lit_rlhf.rewards.calling import UNSCORABLE, Content, Unusable, split_reasoning, text_of
from lit_rlhf.rewards.code_tests import (
    CODE_CONTESTS_COLUMNS,
    SETUP_COLUMNS,
    TEST_COLUMNS,
    FunctionTests,
    StdioTests,
    tests_of,
)
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.sandbox.pool import SandboxPool
from lit_rlhf.sandbox.runner import ProgramResult, RunsPrograms, SandboxError

_FENCED = re.compile(r"(?ms)(`{3,}|~{3,}(?=py))[ \t]*(\w*)[^\n`]*\n(.*?)(^[ \t]*\1|\1[ \t]*$|\Z)")
_ANSWER_TAGS = re.compile(r"(?s).*<(answer|code)>(.*?)</\1>")
_READS_INPUT = r"\binput\(|\bstdin\b|\bopen\(0"
_TOLERANCE = 1e-5  # A printed decimal may differ by this much, absolutely or relatively.


class CodeReward(Reward):
    """Runs a completion's Python code against its row's tests in a sandbox, and scores 1 if it passes all of them.

    The tests may be assertions, a `check` function with an `entry_point`, or pairs of standard input and output.

    Args:
        sandbox: By default `Sandbox()`. Give one to change its limits, or to run programs elsewhere.
        partial_credit: Score the share of tests that pass. A program that passes a limit still scores 0.
        column: The column that holds the tests. By default it is `tests`, or that of HumanEval, MBPP, APPS or
            CodeContests.
        max_concurrency: The programs that each rank runs at once. By default the machine runs one for each core.
        name: The reward is logged as `reward/<name>`.
        weight: Multiplies the score in the total. At 0 the reward is only logged.
    """

    def __init__(
        self,
        sandbox: RunsPrograms | None = None,
        *,
        partial_credit: bool = False,
        column: str | None = None,
        max_concurrency: int | None = None,
        name: str = "CodeReward",
        weight: float = 1.0,
    ) -> None:
        super().__init__(_CodeGrader(SandboxPool(sandbox, max_concurrency), partial_credit, column), name, weight)


class _Verdict(NamedTuple):
    score: float | None
    failure: str = ""
    limit: str | None = None


class _CodeGrader:
    """The reward function of `CodeReward`."""

    def __init__(self, pool: SandboxPool, partial_credit: bool, column: str | None) -> None:
        self._pool = pool
        self._partial_credit = partial_credit
        self._column = column
        self._test_columns = [column] if column else [*TEST_COLUMNS, *CODE_CONTESTS_COLUMNS]
        self.named_columns = [*self._test_columns, *SETUP_COLUMNS, "entry_point"]

    def setup(self, device: object) -> None:
        self._pool.check()

    async def __call__(
        self,
        completions: Sequence[Content],
        log_metric: Callable[[str, float], None],
        log_extra: Callable[[str, Sequence[object]], None],
        opens_reasoning: Sequence[bool] | None = None,
        logged_as: str = "CodeReward",
        **columns: Any,
    ) -> list[float | None]:
        if columns.keys().isdisjoint(self._test_columns):
            raise Unusable(f"`{logged_as}` needs a column `{self._test_columns[0]}`. Available: {', '.join(columns)}.")
        jobs = []
        for index, completion in enumerate(completions):
            row = {name: columns[name][index] for name in (*self.named_columns, "prompt") if name in columns}
            answer = split_reasoning(text_of(completion), bool(opens_reasoning and opens_reasoning[index])).answer
            jobs.append((answer, tests_of(row, self._column, _code_in_prompt(row))))
        distinct = list(dict.fromkeys(jobs))  # Late in a run, most of a group write the same program.
        by_job = dict(zip(distinct, await run_together(self._grade(*job) for job in distinct), strict=True))
        verdicts = [by_job[job] for job in jobs]

        log_extra(f"{logged_as}/failure", [re.sub(r" at 0x[0-9a-f]+", "", each.failure) for each in verdicts])
        log_extra(UNSCORABLE, [each.failure if each.score is None and each.failure else None for each in verdicts])
        for verdict in verdicts:
            log_metric(f"reward/{logged_as}/out_of_time", verdict.limit == "time")
            log_metric(f"reward/{logged_as}/sandbox_failed", verdict.score is None and bool(verdict.failure))
        return [verdict.score for verdict in verdicts]

    async def _grade(self, answer: str, tests: StdioTests | FunctionTests | None) -> _Verdict:
        if tests is None:
            return _Verdict(None)
        code = code_in(answer, _pattern_of_solution(tests))
        if not code.strip():
            return _Verdict(0.0, "The completion holds no code.")
        try:
            if isinstance(tests, StdioTests):
                return await self._run_on_inputs(code, tests)
            return await self._run_with_referee(code, tests)
        except SandboxError as error:
            return _Verdict(None, str(error))

    async def _run_on_inputs(self, code: str, tests: StdioTests) -> _Verdict:
        """Run the program once for each input. The expected outputs never enter the sandbox."""
        failures = []
        for given, expected in tests.pairs:
            result = await self._pool.run(code, given if given.endswith("\n") else f"{given}\n")
            if result.exit_code == 0 and _is_same_output(result.stdout, expected):
                continue
            outcome = f"The program printed {result.stdout!r:.300}." if result.exit_code == 0 else _crash_of(result)
            failures.append(f"The input {given!r:.300} must give {expected!r:.300}.\n{outcome}")
            if result.limit or not self._partial_credit:
                return _Verdict(0.0, failures[0], result.limit)
        return _Verdict(1 - len(failures) / len(tests.pairs), "".join(failures[:1]))

    async def _run_with_referee(self, code: str, tests: FunctionTests) -> _Verdict:
        job = asdict(tests) | {"readings": _readings_of(code, tests.prompt), "goes_on": self._partial_credit}
        result = await self._pool.run(_referee_source(), json.dumps(job))
        if result.exit_code == 1 and result.stderr:  # The referee writes there only until the program starts.
            raise self._pool.failure(f"The tests could not be started: {result.stderr.strip()[-1000:]}")
        if result.exit_code != 0:
            return _Verdict(0.0, _crash_of(result), result.limit)
        verdict = json.loads(result.stdout)
        require("broken" not in verdict, f"The tests fail before they reach a program: {verdict.get('broken')}")
        if not verdict["failure"]:
            return _Verdict(1.0)
        if not self._partial_credit:
            return _Verdict(0.0, verdict["failure"])
        return _Verdict(min(verdict["passed"], tests.count - 1) / tests.count, verdict["failure"])


@cache
def _referee_source() -> str:
    return files("lit_rlhf.sandbox").joinpath("referee.py").read_text("utf-8")


def _crash_of(result: ProgramResult) -> str:
    if result.limit:
        return f"The program passed the limit on {result.limit}."
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"The program ended with code {result.exit_code}. {last_line:.300}".strip()


def _is_same_output(printed: str, expected: str) -> bool:
    """Compare word by word, as contests do, so white space does not count."""
    words = printed.split()
    expected_words = expected.split()
    return len(words) == len(expected_words) and all(map(_is_same_word, words, expected_words))


def _is_same_word(word: str, expected: str) -> bool:
    if word != expected and "." in expected:
        with suppress(ValueError):
            return math.isclose(float(word), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return word == expected


# From text to code


def code_in(text: str, solution_pattern: str) -> str:
    """Return the last fenced block that looks like the solution, or the text itself if it has no block.

    An answer often ends with a block that only shows how to call the function, or what it prints.
    """
    text = text.replace("\r\n", "\n")
    if tagged := _ANSWER_TAGS.match(text):
        text = tagged[2]
    fences = list(_FENCED.finditer(f"{text}\n"))
    if not fences:
        return text.removesuffix("```")
    before = text[: fences[0].start()]
    _, language, _, closing = fences[0].groups()
    if not (language or closing) and before.strip() and not before.rstrip().endswith(":"):
        return before  # The prompt has opened the block, and this fence closes it.
    python = [fence[3] for fence in fences if fence[2].lower().startswith("py")]
    untagged = [fence[3] for fence in fences if not fence[2]]
    solutions = [block for block in (*untagged, *python) if re.search(solution_pattern, block)]
    if not solutions and re.search(solution_pattern, before):  # The fence is in a docstring.
        return text
    return textwrap.dedent((solutions or python or untagged or [""])[-1])


def _pattern_of_solution(tests: StdioTests | FunctionTests) -> str:
    if isinstance(tests, StdioTests):
        return _READS_INPUT
    return _definition_of(*tests.names, *tests.alternatives)


def _definition_of(*names: str) -> str:
    name = "|".join(map(re.escape, names))
    return rf"(?m)^[ \t]*((async )?def|class) +({name})\b|^({name}) *= *lambda"


def _code_in_prompt(row: Mapping[str, Any]) -> str:
    """Return the row's prompt, or the block in it that begins the entry point."""
    prompt = row.get("prompt")
    if not isinstance(prompt, str):
        return ""
    entry_point = row.get("entry_point")
    if not entry_point or not isinstance(entry_point, str):
        return prompt
    pattern = _definition_of(entry_point)
    code = code_in(prompt, pattern)
    return code if re.search(pattern, code) else prompt


def _readings_of(code: str, prompt: str) -> list[str]:
    """Return what the code may mean: a whole program, or the rest of the prompt, perhaps without its indentation."""
    if not prompt:
        return [code]
    start = prompt.rstrip()
    last_line = start.rpartition("\n")[2]
    indent = last_line.removesuffix(last_line.lstrip())
    if start.endswith(":"):
        indent += "    "
    return [code, prompt + code, f"{start}\n{indent}{code}", f"{start}\n{textwrap.indent(code, indent)}"]
