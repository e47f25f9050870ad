"""A tool that runs the policy's Python code in a sandbox, with one interpreter for each episode."""

import re
from functools import partial
from typing import Any, NamedTuple

from lit_rlhf.core.concurrency import call, wait_for
from lit_rlhf.core.errors import require
from lit_rlhf.sandbox.pool import SandboxPool
from lit_rlhf.sandbox.runner import ProgramResult, RunsPrograms, Sandbox

_DESCRIPTION = """Run Python code, and return what it prints. Variables and files are kept between calls.

Args:
    code: The code. The value of its last expression is printed too.
"""
_LONG_OUTPUT = 200  # Past this many characters a traceback comes first, since a long reply loses its end.
_FENCED = re.compile(r"(?s)\s*```\w*\n(.*)```\s*")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")  # The address of an object differs from run to run.


class PythonTool:
    """Gives the policy a Python interpreter in a sandbox, as `tools=[PythonTool()]`. Its variables last for an episode.

    Args:
        sandbox: By default `Sandbox()`. Its `timeout` limits each call, in place of `tool_timeout`.
        timeout: Short for `sandbox=Sandbox(timeout=...)`.
        name: The name by which the policy calls it.
        max_concurrency: The calls that each rank runs at once. By default the machine runs one for each core.
    """

    def __init__(
        self,
        sandbox: Sandbox | RunsPrograms | None = None,
        *,
        timeout: float | None = None,
        name: str = "python",
        max_concurrency: int | None = None,
    ) -> None:
        self.pool = SandboxPool(sandbox, max_concurrency, timeout)
        require(hasattr(self.pool.sandbox, "interpreter"), "`PythonTool` needs a sandbox with an `interpreter` method.")
        self.__name__ = name
        self.__doc__ = _DESCRIPTION  # The policy reads this.

    def __call__(self, code: str) -> str:
        """Return what the policy would read for this code, as the first call of an episode."""
        interpreter = EpisodeInterpreter(self)
        try:
            return wait_for(interpreter.run(code)).text
        finally:
            wait_for(interpreter.close())


class CellOutput(NamedTuple):
    """What the policy reads after a call, and what the sandbox made of it."""

    text: str
    result: ProgramResult


class EpisodeInterpreter:
    """One episode's interpreter. It starts at the first call, and again after a call that has ended it."""

    def __init__(self, tool: PythonTool) -> None:
        self._pool = tool.pool
        self._interpreter: Any = None

    async def run(self, code: str) -> CellOutput:
        """Run a cell, or raise a `SandboxError`."""
        if fenced := _FENCED.fullmatch(code):
            code = fenced[1]
        if self._interpreter is None:
            self._interpreter = await self._pool.call(self._pool.sandbox.interpreter)
        result = await self._pool.result_of(partial(self._interpreter.run, code))
        parts = [result.stdout.rstrip("\n"), result.stderr.rstrip("\n")]
        if len(result.stdout) > _LONG_OUTPUT:
            parts.reverse()
        if result.limit or result.exit_code is not None:
            await self.close()
            cause = f"exceeded the limit on {result.limit}" if result.limit else f"ended with code {result.exit_code}"
            parts.insert(0, f"Error: the interpreter {cause}. Its variables and files are lost.")
        text = _ADDRESS.sub("", "\n".join(filter(None, parts)))
        return CellOutput(text or "(no output)", result)

    async def close(self) -> None:
        interpreter = self._interpreter
        self._interpreter = None
        if interpreter is not None:
            try:
                await call(interpreter.close)
            except Exception as error:  # The episode is complete, so it keeps its score.
                self._pool.failure(f"{type(error).__name__} in `close`: {error}")
