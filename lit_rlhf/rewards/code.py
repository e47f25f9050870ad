"""The reward for a program that passes its row's tests. `code_tests.py` reads the tests, and a sandbox runs them."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

from lit_rlhf.core.concurrency import call, run_together
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import without_addresses
from lit_rlhf.formats.rows import normalize_name
from lit_rlhf.reading.code_tasks import CodeTasks
from lit_rlhf.rewards.calling import UNSCORABLE, Content, Unusable, split_reasoning, text_of
from lit_rlhf.rewards.code_assertions import FunctionTests, is_code
from lit_rlhf.rewards.code_tests import CODE_CONTESTS_COLUMNS, SETUP_COLUMNS, TEST_COLUMNS, StdioTests, Tests, tests_of
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.sandbox.pool import SandboxPool
from lit_rlhf.sandbox.runner import ProgramResult, RunsPrograms, Sandbox, SandboxError

_OPENING_FENCE = re.compile(r"(?<![`~])(?P<fence>`{3,}+|~{3,}+(?=py))[ \t]*+(?P<language>\w*+)[^`~]*+$")
# No statement starts like a sentence of several words, or of one.
_SENTENCE = re.compile(r"[A-Z][a-z]*+('[a-z]++)? (?!(if|in|and|or) )[a-z`]\w*+[ `:.]|[A-Z][a-z]++(!(?!=)|[:.]\s*+$)")
_IMPORT = re.compile(r"(from [\w.]++ )?import [\w., *]++")
_READS_INPUT = r"\binput\(|\bstdin\b|\bopen\(0"
_TOLERANCE = 1e-5  # A printed decimal may differ by this much, absolutely or relatively.


class CodeReward(Reward):
    """Runs a completion's Python code against its row's tests in a sandbox, and scores 1 if it passes all of them.

    The tests may be assertions, a `check` function with an `entry_point`, or pairs of standard input and output.

    Args:
        sandbox: By default `Sandbox()`. Give one to change its limits, or to run programs elsewhere.
        timeout: Short for `sandbox=Sandbox(timeout=...)`.
        partial_credit: Score the share of tests that pass. A program that exceeds a limit still scores 0.
        column: The column that holds the tests. By default it is `tests`, or that of HumanEval, MBPP, APPS or
            CodeContests.
        max_concurrency: The programs that each rank runs at once. By default the machine runs one for each core.
        name: The reward is logged as `reward/<name>`.
        weight: Multiplies the score in the total. At 0 the reward is only logged.
    """

    def __init__(
        self,
        sandbox: Sandbox | RunsPrograms | None = None,
        *,
        timeout: float | None = None,
        partial_credit: bool = False,
        column: str | None = None,
        max_concurrency: int | None = None,
        name: str = "CodeReward",
        weight: float = 1.0,
    ) -> None:
        pool = SandboxPool(sandbox, max_concurrency, timeout)
        super().__init__(_CodeGrader(pool, partial_credit, column), name, weight)


class _Verdict(NamedTuple):
    score: float | None
    failure: str = ""
    limit: str | None = None


class _CodeGrader:
    """The reward function of `CodeReward`."""

    fails_empty_text = True
    is_rule_based = True

    def __init__(self, pool: SandboxPool, partial_credit: bool, column: str | None) -> None:
        self._pool = pool
        self._partial_credit = partial_credit
        self._column = column
        self._test_columns = [column] if column else [*TEST_COLUMNS, *CODE_CONTESTS_COLUMNS]
        self.named_columns = [*self._test_columns, *SETUP_COLUMNS, "entry_point", "prompt"]

    def setup(self, device: object) -> None:
        self._pool.check()

    def has_tests(self, columns: Mapping[str, Any]) -> bool:
        """Return whether one of these columns is for tests."""
        return not set(map(normalize_name, columns)).isdisjoint(map(normalize_name, self._test_columns))

    def cells_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the cells that this reward reads. As in the data module, names match in any case and spacing."""
        filled = {normalize_name(key): cell for key, cell in row.items() if cell is not None}
        cells = {}
        for name in self.named_columns:
            cells[name] = row.get(name)
            if cells[name] is None:
                cells[name] = filled.get(normalize_name(name))
        return cells

    def tests_in(self, cells: Mapping[str, Any]) -> Tests | None:
        return tests_of(cells, self._column, _code_in_prompt(cells))

    async def __call__(
        self,
        completions: Sequence[Content],
        log_metric: Callable[[str, float], None],
        log_extra: Callable[[str, Sequence[object]], None],
        opens_reasoning: Sequence[bool] | None = None,
        logged_as: str = "CodeReward",
        **columns: Any,
    ) -> list[float | None]:
        if not self.has_tests(columns):
            raise Unusable(f"`{logged_as}` needs a column `{self._test_columns[0]}`. Available: {', '.join(columns)}.")
        used_names = set(map(normalize_name, self.named_columns))
        used_columns = {name: list(column) for name, column in columns.items() if normalize_name(name) in used_names}
        jobs = []
        tests_by_row: dict[tuple[int, ...], Tests | None] = {}  # A group shares its cells, which may hold megabytes.
        for index, completion in enumerate(completions):
            row = {name: column[index] for name, column in used_columns.items()}
            cells = tuple(map(id, row.values()))
            if cells not in tests_by_row:
                # Long tests take seconds to prepare, which must not hold up the event loop.
                tests_by_row[cells] = await call(partial(self.tests_in, self.cells_of(row)))
            answer = split_reasoning(text_of(completion), bool(opens_reasoning and opens_reasoning[index])).answer
            jobs.append((answer, tests_by_row[cells]))
        distinct = list(dict.fromkeys(jobs))  # Late in a run, most of a group write the same program.
        by_job = dict(zip(distinct, await run_together(self._grade(*job) for job in distinct), strict=True))
        verdicts = [by_job[job] for job in jobs]

        log_extra(f"{logged_as}/failure", [_for_the_log(each.failure) for each in verdicts])
        log_extra(UNSCORABLE, [each.failure if each.score is None and each.failure else None for each in verdicts])
        for verdict in verdicts:
            log_metric(f"reward/{logged_as}/out_of_time", verdict.limit == "time")
            log_metric(f"reward/{logged_as}/sandbox_failed", verdict.score is None and bool(verdict.failure))
        return [verdict.score for verdict in verdicts]

    async def _grade(self, answer: str, tests: Tests | None) -> _Verdict:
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
            if result.exit_code == 0 and _is_same_output(result.stdout, expected, tests):
                continue
            outcome = f"The program printed {result.stdout!r:.300}." if result.exit_code == 0 else _crash_of(result)
            failures.append(f"The input {given!r:.300} must give {expected!r:.300}.\n{outcome}")
            if result.limit or not self._partial_credit:
                return _Verdict(0.0, failures[0], result.limit)
        return _Verdict(1 - len(failures) / len(tests.pairs), "".join(failures[:1]))

    async def _run_with_referee(self, code: str, tests: FunctionTests) -> _Verdict:
        job = asdict(tests) | {"readings": _readings_of(code, tests), "goes_on": self._partial_credit}
        result = await self._pool.run(_referee_source(), json.dumps(job))
        if result.exit_code == 1 and result.stderr:  # The referee writes there only until the program starts.
            raise self._pool.failure(f"The tests could not be started: {result.stderr.strip()[-1000:]}")
        if result.exit_code != 0:
            return _Verdict(0.0, _crash_of(result), result.limit)
        try:
            verdict = json.loads(result.stdout)
        except ValueError:
            raise self._pool.failure(f"It gave {result.stdout!r:.300} in place of the tests' verdict.") from None
        require("broken" not in verdict, f"The tests fail before they reach a program: {verdict.get('broken')}")
        if verdict["failure"] is None:
            return _Verdict(1.0)
        if not self._partial_credit:
            return _Verdict(0.0, verdict["failure"])
        return _Verdict(min(verdict["passed"], tests.count - 1) / tests.count, verdict["failure"])


def code_tasks_of(rewards: Iterable[Reward]) -> CodeTasks | None:
    """Return what the data module needs to read the rows of these rewards, or None if none is a `CodeReward`."""
    graders = []
    strict_graders = []
    for reward in rewards:
        if isinstance(reward.fn, _CodeGrader):
            graders.append(reward.fn)
            if reward.on_error == "raise":
                strict_graders.append(reward.fn)
    if not graders:
        return None
    return CodeTasks(
        has_tests=partial(_has_tests, graders), check_tests=partial(_check_tests, strict_graders), is_code=is_code
    )


def _has_tests(graders: list[_CodeGrader], row: Mapping[str, Any]) -> bool:
    return any(grader.has_tests(row) for grader in graders)


def _check_tests(graders: list[_CodeGrader], row: Mapping[str, Any]) -> int:
    """Raise if a row's tests cannot be used. Return the characters that were read."""
    characters = 0
    for grader in graders:
        cells = grader.cells_of(row)
        try:
            grader.tests_in(cells)
        except UsageError as error:
            advice = 'To leave such rows unscored, use Reward(CodeReward(), on_error="skip").'
            raise UsageError(f"`CodeReward` cannot use the row. {error} {advice}") from None
        characters += len(str(cells))
    return characters


@cache
def _referee_source() -> str:
    """Return `referee.py` as one script, with the module that it imports. A sandbox may not have this package."""
    folder = files("lit_rlhf.sandbox")
    remote = folder.joinpath("remote.py").read_text("utf-8")
    lines = [
        "import sys",
        "sys.modules['lit_rlhf.sandbox.remote'] = remote = type(sys)('remote')",
        f"exec({remote!r}, vars(remote))",
        folder.joinpath("referee.py").read_text("utf-8"),
    ]
    return "\n".join(lines)


def _for_the_log(failure: str) -> str:
    """Remove memory addresses, which differ between runs, and the lone surrogates that a file cannot hold."""
    return without_addresses(failure).encode(errors="backslashreplace").decode()


def _crash_of(result: ProgramResult) -> str:
    if result.limit:
        return f"The program exceeded the limit on {result.limit}."
    last_line = result.stderr.strip().rpartition("\n")[2]
    return f"The program ended with code {result.exit_code}. {last_line:.300}".strip()


def _is_same_output(printed: str, expected: str, tests: StdioTests) -> bool:
    """Compare word by word, as contests do, so white space does not count."""
    expected_words = expected.split()
    words = printed.split(maxsplit=len(expected_words))
    if len(words) != len(expected_words):
        return False
    for position, (word, expected_word) in enumerate(zip(words, expected_words, strict=True)):
        if word != expected_word and not (position in tests.decimal_positions and _is_close(word, expected_word)):
            return False
    return True


def _is_close(word: str, expected: str) -> bool:
    if word.lstrip("-").isdigit() and expected.lstrip("-").isdigit():  # Two integers must be equal.
        return False
    with suppress(ValueError):
        is_finite = math.isfinite(float(word))
        return is_finite and math.isclose(float(word), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return False


# From text to code


class _Block(NamedTuple):
    language: str
    code: str
    first_line: int  # That of its opening fence.
    is_closed: bool


def code_in(text: str, solution_pattern: str) -> str:
    """Return the last fenced block that looks like the solution, or the text's code if it has no block.

    An answer often ends with a block that only shows how to call the function, or with a second version that is
    cut off. This runs on the event loop, so its time must stay linear in the length of any text.
    """
    lines = _inside_tags(text.replace("\r\n", "\n"), solution_pattern).split("\n")
    blocks = list(_blocks_in(lines))
    if not blocks:
        return _without_prose(lines, solution_pattern)
    candidates = [block for block in blocks if block.language.startswith("py") or not block.language]
    candidates.sort(key=lambda block: (block.is_closed, bool(block.language)))  # The best comes last.
    solutions = [block for block in candidates if re.search(solution_pattern, block.code)]
    if solutions:
        solution = solutions[-1]
        earlier = [block.code for block in candidates if block.first_line < solution.first_line]
        return "\n".join(map(textwrap.dedent, [*filter(_holds_only_imports, earlier), solution.code]))

    first = blocks[0]
    fence_line = lines[first.first_line]
    before = "\n".join([*lines[: first.first_line], fence_line.partition("```")[0]])
    has_solution_before = re.search(solution_pattern, before)
    if has_solution_before and fence_line[0].isspace():  # The fence is in a docstring.
        return "\n".join(lines)
    is_lone_fence = not first.language and not first.is_closed
    if has_solution_before or (is_lone_fence and before.strip() and not before.rstrip().endswith(":")):
        # The prompt has opened a block that this fence closes, or the code has no fence of its own.
        return _without_prose(before.split("\n"), solution_pattern)
    if not candidates:
        return ""
    return textwrap.dedent(candidates[-1].code)


def _holds_only_imports(code: str) -> bool:
    return all(_IMPORT.fullmatch(line.strip()) for line in code.split("\n") if line.strip())


def _without_prose(lines: list[str], solution_pattern: str) -> str:
    """Return the code of a text without fences, in which sentences may come before and after it."""
    parts: list[list[str]] = [[]]
    is_in_string = False
    for line in lines:
        if not is_in_string and _SENTENCE.match(line):
            parts.append([])
            continue
        parts[-1].append(line)
        if (line.count('"""') + line.count("'''")) % 2:
            is_in_string = not is_in_string
    pieces = ["\n".join(part) for part in parts if any(part)]
    solutions = [piece for piece in pieces if re.search(solution_pattern, piece)]
    if solutions:
        return solutions[-1]
    return "".join(pieces[:1])


def _inside_tags(text: str, solution_pattern: str) -> str:
    """Return what the last `<answer>` or `<code>` element holds, unless the solution is outside it."""
    for tag in ("answer", "code"):
        head, _, after = text.rpartition(f"</{tag}>")
        before, opening, inside = head.rpartition(f"<{tag}>")
        is_solution_outside = re.search(solution_pattern, before + after) and not re.search(solution_pattern, inside)
        if opening and not is_solution_outside:
            text = inside
    return text


def _blocks_in(lines: list[str]) -> Iterator[_Block]:
    """Yield the fenced blocks. Unlike in Markdown, a fence may follow text or code on its line."""
    numbered = enumerate(lines)
    for first_line, line in numbered:
        opening = _OPENING_FENCE.search(line)
        if not opening:
            continue
        fence = opening["fence"]
        nested_indent = _indent_of(line) + 4  # A fence that is indented so far is in a docstring.
        code = []
        is_closed = False
        for _, inner in numbered:
            if inner.lstrip().startswith(fence):
                is_closed = _indent_of(inner) < nested_indent
            elif inner.rstrip().endswith(fence):
                code.append(inner.rstrip().removesuffix(fence))
                is_closed = True
            if is_closed:
                break
            code.append(inner)
        yield _Block(opening["language"].lower(), "\n".join(code), first_line, is_closed)


def _indent_of(line: str) -> int:
    return len(line) - len(line.lstrip())


def _pattern_of_solution(tests: Tests) -> str:
    if isinstance(tests, StdioTests):
        return _READS_INPUT
    return _definition_of(*tests.names, *tests.alternatives)


def _definition_of(*names: str) -> str:
    name = "|".join(map(re.escape, names))
    return rf"(?m)^[ \t]*+((async )?def|class) ++({name})\b|^({name}) *+= *+lambda"


def _code_in_prompt(row: Mapping[str, Any]) -> str:
    """Return the row's prompt, or the block in it that begins the entry point. Of messages, the last one counts."""
    prompt = row.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], Mapping):
        prompt = prompt[-1].get("content")
    if not isinstance(prompt, str):
        return ""
    entry_point = row.get("entry_point")
    if not entry_point or not isinstance(entry_point, str):
        return prompt
    pattern = _definition_of(re.split(r"\W", entry_point.strip())[0])
    code = code_in(prompt, pattern)
    return code if re.search(pattern, code) else prompt


def _readings_of(code: str, tests: FunctionTests) -> list[str]:
    """Return what the code may mean, the likeliest first: a whole program, or the rest of the prompt's function."""
    if not tests.prompt:
        return [code]
    start = tests.prompt.rstrip()
    last_line = start.rpartition("\n")[2]
    indent = last_line[: _indent_of(last_line)]
    if start.endswith(":"):
        indent += "    "
    # A completion is stripped, so its first line has lost its indentation. A fenced body has lost all of it.
    continuations = [f"{start}\n{indent}{code}", f"{start}\n{textwrap.indent(code, indent)}"]
    if code[0].isspace() or not tests.prompt.endswith("\n"):
        continuations.insert(0, tests.prompt + code)
    names = "|".join(map(re.escape, tests.names))
    binds_a_name = re.search(rf"(?m)^((async )?def |class |from .* )?({names})\b *+([(:=]|$)", code)
    if binds_a_name:
        return [code, *continuations]
    return [*continuations, code]
