"""An agent that is a program of its own."""

import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from lit_rlhf.chat.messages import as_json
from lit_rlhf.core.errors import UsageError, require, require_count
from lit_rlhf.core.redaction import SECRET

LOOPBACK = "127.0.0.1"
MAX_OUTPUT_BYTES = 1_000_000  # Of each of standard output and standard error, this much of the end is kept.
_MAX_ARGUMENT_BYTES = 2**17 - 1  # This is Linux's limit.
_SHOWN_ERROR_CHARS = 4_000
_SECONDS_BETWEEN_CHECKS = 0.005
_SUPERVISOR = Path(__file__).with_name("supervisor.py")

_PLACEHOLDER = re.compile(r"\{\{(?P<literal>\w+)\}\}|\{(?P<name>[^\W\d]\w*)\}")
_SHELL = r"(ba|da|z|k|fi)?sh"
# These are interpreters, each with the option after which it takes a script.
_SCRIPT_OPTIONS = {
    _SHELL: r"-[a-z]*c[eilux]*",
    r"(python|pypy)[\d.]*": r"-[a-zA-Z]*c",
    r"node|bun|perl|ruby": r"-[a-z]*[eE]|--eval",
}
_PYTHON_OPTIONS_WITH_A_VALUE = ("-W", "-X")
# Clients would send these to our server, or take them in place of the episode's key.
_OTHER_CREDENTIALS = (
    *("OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_CUSTOM_HEADERS", "OPENAI_PROXY"),
    *("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_PROXY"),
)


class CommandFailed(RuntimeError):
    """An agent's command has exited with a status other than 0."""


@dataclass(eq=False)
class CommandRun:
    """One call of an `AgentCommand`, and the end of what its program has written so far.

    Attributes:
        is_queued: Whether it waits because `max_processes` copies of the program are running.
    """

    program: str
    api_key: str = field(repr=False)
    is_queued: bool = True
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)

    def output(self) -> str:
        return self._text_of(self.stdout)

    def last_words(self) -> str:
        """Return the end of standard error, or of standard output if that is all that the program has written."""
        return (self._text_of(self.stderr) or self.output())[-_SHOWN_ERROR_CHARS:]

    def _text_of(self, written: bytearray) -> str:
        return bytes(written).decode(errors="replace").replace(self.api_key, SECRET).strip()


_open_runs: set[CommandRun] = set()


def open_runs(api_key: object) -> list[CommandRun]:
    """Return the calls of commands that an episode has made and that have not ended. Any thread may ask."""
    return [run for run in _open_runs.copy() if run.api_key == api_key]


class AgentCommand:
    """Runs a program once for each episode, as the `agent` of `GRPO` or `PPO`.

    The program finds the server, its key and the model in the usual environment variables of OpenAI's and Anthropic's
    clients. Its standard output is the agent's result. Without a reward, the last line of that is the score: a number,
    or a JSON object with a number for each role. When the episode ends, every process that it started is killed.

    Args:
        command: The program and its arguments. No shell reads them. `{name}` stands for a column of the row, or for
            `prompt`, `seed`, `model`, `base_url` or `api_key`.
        stdin: The program's standard input, with the same placeholders. It suits text that is too long for an argument.
        max_processes: How many copies of the program each rank runs at once.
    """

    def __init__(self, command: list[str], *, stdin: str = "", max_processes: int = 32) -> None:
        require(hasattr(os, "posix_spawnp"), "`AgentCommand` needs Linux, macOS or WSL.")
        require(
            isinstance(command, list | tuple) and command and all(isinstance(each, str | Path) for each in command),
            f'`command` must be a list of strings, such as ["my-agent", "--task", "{{prompt}}"], not {command!r}.',
        )
        require(isinstance(stdin, str), f'`stdin` must be a string, such as "{{prompt}}", not {stdin!r}.')
        require_count("max_processes", max_processes)
        self.command = [str(argument) for argument in command]
        self.stdin = stdin
        self.max_processes = max_processes
        _require_no_text_as_code(self.command)

        # An agent is given the keywords that its signature names.
        names = dict.fromkeys(["base_url", "api_key", "model", *_names_in(*self.command, stdin)])
        try:
            keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        except ValueError as error:
            raise UsageError(f"`command` has a placeholder that cannot be used: {error}. Rename the column.") from None
        self.__signature__ = inspect.Signature(keywords)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.command!r})"

    async def __call__(self, *, base_url: str, api_key: str, model: str, **columns: object) -> str:
        """Run the program for one episode, and return its standard output without the white space around it."""
        values = {"base_url": base_url, "api_key": api_key, "model": model, **columns}
        program = self.command[0]
        require(shutil.which(program), f"The agent's program {program!r} is not found, or is not executable.")
        self.require_passable(values)
        arguments = [_filled(template, values) for template in self.command]
        run = CommandRun(program, api_key)
        _open_runs.add(run)
        try:
            async with self._slots():
                run.is_queued = False
                process = _start(arguments, _filled(self.stdin, values), _environment(base_url, api_key, model))
                await _read_until_exit(process, run)
        finally:
            _open_runs.remove(run)
        if process.returncode != 0:
            raise CommandFailed(f"{program} exited with status {process.returncode}. It wrote:\n{run.last_words()}")
        return run.output()

    @staticmethod
    def score_in(output: str) -> object:
        """Return the score, or the scores by role, that the last line of a program's output gives."""
        last_line = output.rpartition("\n")[2]
        with suppress(ValueError, RecursionError):
            return json.loads(last_line)
        raise UsageError(
            "Without a reward, the last line that the command prints must be its score: a number, or a JSON object "
            f"with a number for each role. It is {last_line[:200]!r}."
        )

    def _slots(self) -> asyncio.Semaphore:
        semaphores = _semaphores.setdefault(asyncio.get_running_loop(), WeakKeyDictionary())
        return semaphores.setdefault(self, asyncio.Semaphore(self.max_processes))

    def require_passable(self, values: Mapping[str, object]) -> None:
        """Refuse a value that would not reach the program as the text that it is. Missing values are not checked."""
        follows_separator = False  # Whether only placeholders have come since a "--".
        for template in self.command:
            names = _names_in(template)
            if not names:
                follows_separator = template == "--"
            if not names or not all(name in values for name in names):
                continue
            argument = _filled(template, values)
            require(
                "\0" not in argument,
                f"{template!r} gets text with a NUL character, which no argument can hold. Pass it as `stdin`.",
            )
            size = len(argument.encode(errors="replace"))
            require(
                size <= _MAX_ARGUMENT_BYTES,
                f"{template!r} gets {size:,} bytes, and an argument holds {_MAX_ARGUMENT_BYTES:,}. Pass it as `stdin`.",
            )
            looks_like_option = argument.startswith("-") and not template.startswith("-") and not _is_number(argument)
            require(
                follows_separator or not looks_like_option,
                f"{template!r} gets {argument[:40]!r}, which the agent's program could take for an option. Join it to "
                f'its option, as in "--task={template}", put "--" before it, or pass it as `stdin`.',
            )


# A semaphore belongs to one event loop, and cannot be copied or pickled with its command.
_semaphores: WeakKeyDictionary[asyncio.AbstractEventLoop, WeakKeyDictionary[AgentCommand, asyncio.Semaphore]]
_semaphores = WeakKeyDictionary()


def _names_in(*templates: str) -> list[str]:
    return [match["name"] for template in templates for match in _PLACEHOLDER.finditer(template) if match["name"]]


def _require_no_text_as_code(command: Sequence[str]) -> None:
    """Refuse a placeholder through which a row would choose the program, or become part of a script."""
    require(not _names_in(command[0]), f"The program of `command` cannot be a placeholder, as {command[0]!r} is.")
    script_option = None
    for previous, argument in pairwise(command):
        for interpreter, option in _SCRIPT_OPTIONS.items():
            if re.fullmatch(interpreter, Path(previous).name):
                script_option = option
        is_script = script_option and (
            re.fullmatch(script_option, previous) or _is_joined_script(script_option, argument)
        )
        require(
            not (is_script and _names_in(argument)),
            f"{argument!r} is a script, so a row's text in it would run as code. Pass the text after the script, as "
            'in ["sh", "-c", \'my-agent "$1"\', "sh", "{prompt}"]. For braces that are part of the script, write '
            "{{name}}.",
        )
        is_option = argument.startswith("-") or previous in _PYTHON_OPTIONS_WITH_A_VALUE
        if not is_option and script_option != _SCRIPT_OPTIONS[_SHELL]:
            script_option = None  # This is the script's name, and later options are the script's own.


def _is_joined_script(option: str, argument: str) -> bool:
    """Return whether an argument holds both the option and its script, as in `-cprint(1)`. Shells have no such form."""
    return option != _SCRIPT_OPTIONS[_SHELL] and re.match(option, argument) is not None


def _filled(template: str, values: Mapping[str, object]) -> str:
    """Return the template with the text of each placeholder's value. Braces in that text stay as they are."""

    def replacement(match: re.Match[str]) -> str:
        name = match["name"]
        if not name:
            return f"{{{match['literal']}}}"
        require(
            name in values,
            f"The command has {match[0]}, but the row has no such column. For text, write {{{match[0]}}}.",
        )
        return _as_text(values[name])

    return _PLACEHOLDER.sub(replacement, template)


def _as_text(value: object) -> str:
    """Return text as it is, a conversation of one user's message as that message's text, and anything else as JSON."""
    match value:
        case str() | Path():
            return str(value)
        case [{"role": "user", "content": str(text)}]:
            return text
    return as_json(value)


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-\d+(\.\d+)?", text))


def _environment(base_url: str, api_key: str, model: str) -> dict[str, str]:
    """Return our environment variables, changed so that the common clients and frameworks call our server."""
    root_url = base_url.removesuffix("/v1")  # Anthropic's clients add the version themselves.
    environment = {name: value for name, value in os.environ.items() if name not in _OTHER_CREDENTIALS}
    environment |= proxy_exemption()
    environment |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url)
    environment |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), root_url)
    environment |= dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key)
    environment |= dict.fromkeys(("OPENAI_MODEL", "OPENAI_DEFAULT_MODEL", "ANTHROPIC_MODEL"), model)
    # The Agents SDK would otherwise send each episode to OpenAI as a trace, with our key.
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    return environment


def proxy_exemption() -> dict[str, str]:
    """Return the environment variables that keep requests to loopback away from a proxy, if one is set."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.pop("no", "")
    if not proxies or exempt.strip() == "*":
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}".lstrip(","))


def _start(arguments: list[str], stdin: str, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start the program under its supervisor, in a session that the terminal's Ctrl-C does not reach."""
    supervisor = [sys.executable, "-I", "-S", str(_SUPERVISOR), str(os.getpid())]
    with tempfile.TemporaryFile() as file:  # Unlike a pipe, a file does not need the program to read it.
        file.write(stdin.encode())
        file.seek(0)
        return subprocess.Popen(
            supervisor + arguments,
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )


async def _read_until_exit(process: subprocess.Popen[bytes], run: CommandRun) -> None:
    """Read a process's standard output and error into `run`. If this is cancelled, it ends the process."""
    reading = asyncio.gather(_read_pipe(process.stdout, run.stdout), _read_pipe(process.stderr, run.stderr))
    try:
        await asyncio.shield(reading)  # A program that cleans up after SIGTERM may still write.
    except BaseException:
        process.terminate()
        raise
    finally:
        while process.poll() is None:  # asyncio's own way to wait takes a thread for each process.
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        reading.cancel()
        reading.add_done_callback(lambda _: reading.cancelled() or reading.exception())  # Or asyncio would log it.


async def _read_pipe(pipe: IO[bytes] | None, kept: bytearray) -> None:
    """Read a pipe until it is closed, and leave the last `MAX_OUTPUT_BYTES` of it in `kept`."""
    reader = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    transport, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    try:
        while chunk := await reader.read(MAX_OUTPUT_BYTES):
            kept += chunk
            del kept[:-MAX_OUTPUT_BYTES]
    finally:
        transport.close()
